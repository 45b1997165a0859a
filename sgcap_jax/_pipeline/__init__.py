"""The commands: each reads the config and wires the other packages together."""
