"""Reads Grain's datasets in background threads, one for each core."""

import os
from collections.abc import Iterator
from typing import TypeVar

from sgcap_jax._runtime import terminal

# Other modules import Grain from here, so that it leaves the root logger alone.
with terminal.root_logger_kept():
  import grain as grain

T = TypeVar("T")
_MOST_THREADS = 16  # More threads would only queue for Python's global lock.


def threads() -> int:
  """Chooses the number of threads from the cores that this process may use."""
  has_affinity = hasattr(os, "sched_getaffinity")  # Only Linux has it.
  cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
  return min(max(cores, 2), _MOST_THREADS)


def in_background(items: grain.MapDataset[T], ahead: int = 4) -> Iterator[T]:
  """Yields the items in order, while threads read at least `ahead` of them early."""
  options = grain.ReadOptions(threads(), max(ahead, threads()))
  return iter(items.to_iter_dataset(options))
