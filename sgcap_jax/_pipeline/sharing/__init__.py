"""Exports a run, with its model card."""
