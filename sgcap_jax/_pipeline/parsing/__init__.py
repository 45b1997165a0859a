"""Trains, scores and stores scene-graph parsers."""
