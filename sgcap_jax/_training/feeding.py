"""Brings training batches to the devices, and keeps features there if they fit."""

import dataclasses
import logging
from collections.abc import Iterator
from typing import Any, Protocol, runtime_checkable

import grain
import jax
import jax.numpy as jnp
import numpy as np

from sgcap_jax._training.parallel import Parallel

_log = logging.getLogger(__name__)
_MEMORY_SHARE = 0.4  # of a device; the rest is left to the model


class Data(Protocol):
  def __len__(self) -> int: ...

  def shuffled(self, batch_size: int, seed: int) -> grain.MapDataset[Any]: ...

  def in_order(self, batch_size: int) -> grain.MapDataset[Any]: ...


@runtime_checkable
class WithRegions(Protocol):
  """Data whose batches have `regions`, which are large and the same in every epoch."""

  def without_regions(self) -> Data: ...

  def load_regions(self, index: np.ndarray) -> Any: ...


class Feeder:
  """Gives the same batches whether or not the features are resident.

  They stay as they pass through in the first epoch, so training starts at once.

  Args:
    data: the training split.
    parallel: the devices, each of which would hold all the features.
    batch_size: over all of them.
    resident: whether they do; None for where they fit on an accelerator.
  """

  def __init__(
    self, data: Data, parallel: Parallel, batch_size: int, resident: bool | None
  ) -> None:
    self._data: Any = data
    self._parallel, self._batch_size = parallel, batch_size
    self._table: Any = None  # [images, ...]
    self._is_held = np.zeros(len(data), bool)
    one = data.load_regions(np.zeros(1, int)) if isinstance(data, WithRegions) else None
    size = len(data) * sum(x.nbytes for x in jax.tree.leaves(one))
    if resident is None:
      memory = parallel.devices[0].memory_stats() or {}
      resident = size <= _MEMORY_SHARE * memory.get("bytes_limit", 0)
    if resident and size:
      _log.info("Keeping %.1f GB of features on each device.", size / 1e9)
      self._table = jax.tree.map(
        lambda x: jnp.zeros(
          (len(data), *x.shape[1:]), x.dtype, device=parallel.replicated
        ),
        one,
      )
    self._keep = jax.jit(_keep, donate_argnums=0, out_shardings=parallel.replicated)
    self._fetch = jax.jit(_fetch, out_shardings=parallel.sharded)

  def batches(self, seed: int, start: int, stop: int) -> Iterator[Any]:
    """The sharded batches of the steps from `start` to before `stop`."""
    data, size, parallel = self._data, self._batch_size, self._parallel
    if self._table is None:
      yield from parallel.prefetch(data.shuffled(size, seed)[start:stop])
      return

    def load(batch: Any) -> Any:
      # A row is marked once its write is queued, so a later read comes after it.
      if not self._is_held[batch.index].all():
        batch = dataclasses.replace(batch, regions=data.load_regions(batch.index))
      return batch.index, parallel.shard(batch)

    light = data.without_regions().shuffled(size, seed)[start:stop]
    for index, batch in parallel.prefetch(light, load):
      if batch.regions is None:
        batch = dataclasses.replace(
          batch, regions=self._fetch(self._table, batch.index)
        )
      else:
        # Waiting keeps the queue short, as `Parallel.map` does.
        table = jax.block_until_ready(self._table)
        self._table = self._keep(table, batch.index, batch.regions)
        self._is_held[index] = True
      yield batch


def _keep(table: Any, index: Any, rows: Any) -> Any:
  return jax.tree.map(lambda x, new: x.at[index].set(new), table, rows)


def _fetch(table: Any, index: Any) -> Any:
  return jax.tree.map(lambda x: x[index], table)
