"""Imports Grain without letting it configure the program's root logger."""

from sgcap_jax._runtime import terminal

with terminal.root_logger_kept():
  import grain as grain
