"""Computes region features and scene graphs from photographs."""
