"""Helpers that all file formats share for reading and validating users' data."""
