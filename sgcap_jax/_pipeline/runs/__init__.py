"""Reads and writes the files of a training run."""
