"""The on-disk cache of prepared data, keyed by a hash of its settings and inputs."""
