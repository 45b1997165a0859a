"""Readers for the caption file formats. `caption_formats` picks one for each file."""
