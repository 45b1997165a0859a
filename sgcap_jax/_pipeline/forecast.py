"""Logs the time and the disk that the rest of a run needs, and checks the disk."""

import collections
import itertools
import logging
import os
import pathlib
import shutil
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import jax
from etils.epath import Path

from sgcap_jax._errors import UserError
from sgcap_jax._runtime import hosts, storage
from sgcap_jax.data._records import Record

_log = logging.getLogger(__name__)
T = TypeVar("T")
_MINUTE, _HOUR, _DAY = 60, 3600, 86400
# A timing ends after so many images or steps, or else after so many seconds.
_TIMED_IMAGES, _SECONDS_OF_IMAGES = 256, 30
_TIMED_STEPS, _SECONDS_OF_STEPS = 20, 90  # The first few steps touch new memory.


class Part(NamedTuple):
  """A part of a run that is still to come. It writes its bytes into its folder."""

  name: str
  seconds: float | None  # None until it can be timed
  bytes: int = 0
  folder: Path | None = None


class Forecast:
  """The forecast of a job that ends with extraction. Training has a subclass."""

  def later_parts(self, regions: Record | None, images_left: int) -> list[Part]:
    """The parts after extraction.

    Args:
      regions: the `count` and `width` of an image's regions, if it has any.
      images_left: the passes of a network over a photograph that are still to be made.
    """
    return []

  def check_disk(self, regions: Record | None, extraction: Sequence[Part]) -> None:
    """Refuses a run whose features and checkpoints do not fit."""
    check_disk([*extraction, *self.later_parts(regions, 0)])


def check_disk(parts: Sequence[Part]) -> None:
  """Refuses parts that together need more than one of their disks has free."""
  hosts.on_leader(lambda: _check_disk(parts))


def _check_disk(parts: Sequence[Part]) -> None:
  by_disk = collections.defaultdict(list)
  for part in parts:
    if part.bytes and part.folder and not storage.is_remote(part.folder):
      folder = pathlib.Path(part.folder)
      existing = next(x for x in (folder, *folder.parents) if x.exists())
      by_disk[os.stat(existing).st_dev].append((part, existing))
  for on_disk in by_disk.values():
    free = shutil.disk_usage(on_disk[0][1]).free
    if sum(part.bytes for part, _ in on_disk) > free:
      needs = (f"{size(x.bytes)} for {x.name} in {x.folder}" for x, _ in on_disk)
      raise UserError(
        f"This run needs {', '.join(needs)}, but that disk has only {size(free)} free. "
        "Free some space, put data.dir or --workdir on another disk, or lower "
        "data.max_images."
      )


def report(parts: Sequence[Part]) -> None:
  """Logs a line for each part, and names `:small` if a CPU would need days."""
  timed = [part.seconds for part in parts if part.seconds is not None]
  rows = [*parts]
  if len(parts) > 1 and len(timed) == len(parts):
    rows.append(Part("in all", sum(timed), sum(part.bytes for part in parts)))
  lines = [
    f"  {row.name:<16}{duration(row.seconds):>14}"
    + (f"{size(row.bytes):>10} of disk" if row.bytes else "")
    for row in rows
  ]
  _log.info("At this speed, what is left will take about:\n%s", "\n".join(lines))
  if sum(timed) > _DAY and jax.default_backend() == "cpu":
    _log.warning(
      "This run would take %s on this CPU. configs/coco.py:small and "
      "configs/flickr.py:small are sized for a CPU, and take over the features that "
      "are stored by then. --config.data.max_images=6000 shortens every part.",
      duration(sum(timed)),
    )


def duration(seconds: float | None) -> str:
  if seconds is None:
    return "not yet timed"
  if seconds >= 2 * _DAY:
    return f"{seconds / _DAY:.1f} days"
  if seconds >= 2 * _HOUR:
    return f"{seconds / _HOUR:.1f} h"
  return (
    f"{seconds / _MINUTE:.0f} min" if seconds >= 2 * _MINUTE else f"{seconds:.0f} s"
  )


def size(count: int) -> str:
  return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.3g} MB"


class ImageTimer:
  """Calls `on_timed` once, with the seconds for an image and the images done so far."""

  def __init__(self, on_timed: Callable[[float, int], None]) -> None:
    self._on_timed: Callable[[float, int], None] | None = on_timed
    self._images, self._start = 0, 0.0

  def timed(self, records: Iterable[T]) -> Iterator[T]:
    """Yields the records. The clock starts after the first, which compiles."""
    for record in records:
      self._start = self._start if self._images else time.monotonic()
      seconds, images = time.monotonic() - self._start, self._images
      self._images += 1
      if self._on_timed and (seconds > _SECONDS_OF_IMAGES or images == _TIMED_IMAGES):
        on_timed, self._on_timed = self._on_timed, None
        on_timed(seconds / images, self._images)
      yield record


class StepTimer:
  """Gives the median time of a stage's first steps, which no validation can skew."""

  def __init__(self) -> None:
    self._ends: list[float] = []
    self._is_done = False

  def tick(self) -> float | None:
    """Notes the end of a step. Returns the seconds for one, at the call that knows."""
    if self._is_done:
      return None
    self._ends.append(time.monotonic())
    steps, seconds = len(self._ends) - 1, self._ends[-1] - self._ends[0]
    if steps < _TIMED_STEPS and (steps < 3 or seconds < _SECONDS_OF_STEPS):
      return None
    self._is_done = True
    return statistics.median(b - a for a, b in itertools.pairwise(self._ends))
