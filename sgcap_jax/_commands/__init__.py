"""The `sgcap` subcommands. Each calls the Python API and prints the result.

Each imports only what it needs, to start quickly.
"""

from sgcap_jax._commands.photos import caption, parse, serve
from sgcap_jax._commands.runs import (
  check,
  compare,
  evaluate,
  export,
  prepare,
  report,
  score,
  submit,
  table,
  train,
)

__all__ = [
  "caption",
  "check",
  "compare",
  "evaluate",
  "export",
  "parse",
  "prepare",
  "report",
  "score",
  "serve",
  "submit",
  "table",
  "train",
]
