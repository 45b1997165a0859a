"""Infrastructure for all commands: devices, hosts, signals and file storage."""
