"""Captions and parses photographs with a trained model, without its data."""
