"""The one training loop and its parts. It knows tasks, not models."""
