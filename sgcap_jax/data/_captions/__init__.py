"""Finds and reads captions, and assigns each image to train, val or test."""
