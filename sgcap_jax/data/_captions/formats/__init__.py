"""The readers of the formats of captions, which `caption_formats` chooses between."""
