"""Reading users' JSON, and writing files that are never seen half-written."""

import contextlib
import json
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sgcap_jax._errors import UserError


def read_json(path: Path) -> Any:
  try:
    return json.loads(path.read_bytes())
  except OSError as error:
    raise UserError(f"Cannot read {path}: {error.strerror}.") from error
  except (ValueError, RecursionError) as error:
    raise UserError(f"{path} is not one JSON value in Unicode: {error}.") from error


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
  """Yields a scratch path that takes the place of `path` if the block succeeds."""
  path.parent.mkdir(parents=True, exist_ok=True)
  scratch = path.with_name(f".{uuid.uuid4().hex}.partial{path.suffix}")
  try:
    yield scratch
    scratch.replace(path)
  finally:
    scratch.unlink(missing_ok=True)


def write_json(path: Path, value: Any, indent: int | None = 1) -> None:
  with replacing(path) as scratch:
    scratch.write_text(json.dumps(value, indent=indent, allow_nan=False) + "\n")
