"""Networks that name the objects in boxes, and the relations between them."""
