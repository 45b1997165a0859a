"""Reads Grain's datasets in background threads, one for each core."""

import os
from collections.abc import Iterator
from typing import TypeVar

from sgcap_jax._runtime import terminal

# Importing Grain would configure the root logger, so other modules import it from here.
with terminal.root_logger_kept():
  import grain as grain

T = TypeVar("T")
_MOST_THREADS = 16  # More threads would only queue for Python's global lock.


def threads() -> int:
  """Returns the number of reader threads: one per available core, from 2 to 16."""
  has_affinity = hasattr(os, "sched_getaffinity")  # Only Linux has it.
  cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
  return min(max(cores, 2), _MOST_THREADS)


def in_background(items: grain.MapDataset[T], ahead: int = 4) -> Iterator[T]:
  """Yields `items` in order, while threads prefetch at least `ahead` of them."""
  options = grain.ReadOptions(threads(), max(ahead, threads()))
  return iter(items.to_iter_dataset(options))
