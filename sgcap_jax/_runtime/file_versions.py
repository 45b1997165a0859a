"""Tells cheaply whether files have changed, and notes which ones a job depends on."""

import contextlib
import os
import pathlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple


class Watched(NamedTuple):
  """What a job has depended on."""

  files: set[str]
  places: dict[str, str]  # each path as it was typed, with where its links then led


_watching: list[Watched] = []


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
    _watching[-1].files.update(names)


def resolve(name: str) -> str:
  """Expands ~ and follows links, and tells any `watching` block where they led."""
  place = str(pathlib.Path(name).expanduser().resolve())
  if _watching:
    _watching[-1].places.setdefault(name, place)
  return place


@contextlib.contextmanager
def watching() -> Iterator[Watched]:
  """Collects the files that any thread notes or resolves during the block."""
  _watching.append(watched := Watched(set(), {}))
  try:
    yield watched
  finally:
    _watching.pop()
