"""Readers of other projects' file formats, one to a file."""
