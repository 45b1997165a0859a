"""Reads `metrics.jsonl`, the training log in a run's folder."""

import json
from typing import Any

from etils.epath import Path

from sgcap_jax._errors import UserError

FILE = "metrics.jsonl"
Row = dict[str, Any]  # A step's `stage`, `step`, and metrics by name.


def read(workdir: Path) -> list[Row]:
  """Returns the logged rows in order, or an empty list if nothing has been logged."""
  path = workdir / FILE
  lines = path.read_bytes().splitlines() if path.exists() else []
  rows = []
  for number, line in enumerate(lines, 1):
    try:
      rows.append(row := json.loads(line))
      is_valid = isinstance(row["stage"], str) and isinstance(row["step"], int)
    except (ValueError, KeyError, TypeError):
      is_valid = False
    if not is_valid:
      raise UserError(
        f"Line {number} of {path} is not as a run wrote it. Delete that line."
      )
  return rows
