"""Prepares and caches a captioner's captions, regions and graphs."""
