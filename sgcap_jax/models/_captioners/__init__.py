"""The captioner protocol and the models that follow it."""
