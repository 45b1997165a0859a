"""Tells cheaply whether files have changed, and notes which ones a job depends on."""

import contextlib
import os
from collections.abc import Iterable, Iterator

_watching: list[set[str]] = []


def of(name: str) -> list[int]:
  """Returns numbers that change when a local file or folder is written.

  The last is its ctime, which reveals even an overwrite that keeps the size and mtime,
  as `cp -p` and `rsync -t` can.
  """
  status = os.stat(name)
  return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def note(names: Iterable[str]) -> None:
  """Tells any `watching` block that its results depend on these files."""
  if _watching:
    _watching[-1].update(names)


@contextlib.contextmanager
def watching() -> Iterator[set[str]]:
  """Yields a set that collects the files that any thread notes during the block."""
  _watching.append(names := set[str]())
  try:
    yield names
  finally:
    _watching.pop()
