"""Readers of scene graphs. Related formats share a file."""
