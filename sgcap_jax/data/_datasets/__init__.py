"""The built-in data sets: COCO, its subsets, and the demo's synthetic scenes."""
