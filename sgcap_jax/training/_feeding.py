"""Feeds training batches to the devices, and caches region features there."""

import dataclasses
import logging
import math
from collections.abc import Iterator
from typing import Protocol, cast, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np

from sgcap_jax._pytrees import PyTree
from sgcap_jax._runtime import hardware, hosts
from sgcap_jax._runtime.parallel import AXIS, Data, Parallel

_log = logging.getLogger(__name__)
_MEMORY_SHARE = 0.4  # Cached features may take this share of a device's memory.


@runtime_checkable
class WithRegions(Protocol):
  """Data whose region features are precomputed, and so can be cached across epochs.

  A `data.Dataset` does not qualify: its examples may be augmented on every read.
  """

  has_stored_regions: bool

  def without_regions(self) -> Data: ...

  def load_regions(self, index: np.ndarray) -> PyTree: ...


class Feeder:
  """Prefetches shuffled batches to the devices, and may cache region features there.

  The cache fills during the first full epoch, so training starts at once. Later epochs
  gather features by image index, and read none from disk. The batches are the same.

  Args:
    data: the training split.
    parallel: the devices, each of which would hold all the features.
    batch_size: the examples in a batch, over all devices.
    resident: whether to cache; None caches where the features fit on an accelerator.
  """

  def __init__(
    self, data: Data, parallel: Parallel, batch_size: int, resident: bool | None
  ) -> None:
    self._data = data
    self._parallel = parallel
    self._batch_size = batch_size
    self._table: PyTree = None  # [images, ...] the cached features
    self._is_full = False
    one = data.load_regions(np.zeros(1, int)) if isinstance(data, WithRegions) else None
    size = len(data) * sum(x.nbytes for x in jax.tree.leaves(one))
    if resident is None:
      memory = hardware.memory_limit(parallel.own_devices[0]) or 0
      resident = all(hosts.gather(size <= _MEMORY_SHARE * memory))
    if resident and size:
      _log.info("Keeping %.1f GB of features on each device.", size / 1e9)

      def zeros(x: np.ndarray) -> PyTree:
        return jnp.zeros((len(data), *x.shape[1:]), x.dtype)

      self._table = jax.jit(
        lambda: jax.tree.map(zeros, one), out_shardings=parallel.replicated
      )()
    self._keep = parallel.map(keep, is_update=True)
    self._fetch = parallel.map(fetch, is_update=False)

  def batches(self, seed: int, start: int, stop: int) -> Iterator[PyTree]:
    """Yields the sharded batches of the steps from `start` to before `stop`."""
    size, parallel, images = self._batch_size, self._parallel, len(self._data)

    def read(data: Data, start: int, stop: int) -> Iterator[PyTree]:
      batches = data.shuffled(size, seed, parallel.own_rows(size))
      return parallel.prefetch(batches[start:stop], size) if start < stop else iter(())

    if self._table is None:
      yield from read(self._data, start, stop)
      return
    if not self._is_full:
      # The step at which the cache is full is computed, so that all hosts agree on it.
      whole_epoch_ends = (math.ceil(start * size / images) + 1) * images
      full_at = math.ceil(whole_epoch_ends / size)
      for batch in read(self._data, start, min(stop, full_at)):
        self._table, _ = self._keep(self._table, None, (batch.index, batch.regions))
        yield batch
      start, self._is_full = full_at, full_at <= stop
    for batch in read(cast(WithRegions, self._data).without_regions(), start, stop):
      regions = self._fetch(self._table, None, batch.index)
      yield dataclasses.replace(batch, regions=regions)


def keep(table: PyTree, constants: None, batch: PyTree) -> PyTree:
  """Writes every device's (image indices, features) `batch` into the cache `table`."""
  index, rows = jax.lax.all_gather(batch, AXIS, tiled=True)
  return jax.tree.map(lambda x, new: x.at[index].set(new), table, rows), index


def fetch(table: PyTree, constants: None, index: PyTree) -> PyTree:
  return jax.tree.map(lambda x: x[index], table)
