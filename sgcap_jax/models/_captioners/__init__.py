"""Captioners that wrap other captioners."""
