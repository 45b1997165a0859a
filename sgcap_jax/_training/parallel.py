"""Runs per-device functions on all devices, each on its share of a batch."""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import grain
import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from sgcap_jax._errors import check_choice

AXIS = "images"
_PREFETCH = grain.ReadOptions(num_threads=2, prefetch_buffer_size=4)
# How far the host may run ahead. With no limit, XLA's collectives deadlock on CPUs.
_MAX_QUEUED_CALLS = 8


class Mapped:
  """A compiled function whose calls return at once, unless too many are waiting."""

  def __init__(self, compiled: Any, is_update: bool) -> None:
    self._compiled, self._is_update, self.lower = compiled, is_update, compiled.lower
    self._queued: collections.deque[Any] = collections.deque()

  def __call__(self, state: Any, constants: Any, batch: Any) -> Any:
    if len(self._queued) == _MAX_QUEUED_CALLS:
      jax.block_until_ready(self._queued.popleft())
    result = self._compiled(state, constants, batch)
    self._queued.append(result[1] if self._is_update else result)
    return result


class Parallel:
  """Data parallelism by `shard_map` or by `pmap`, with the same results."""

  def __init__(self, mode: str = "shard_map", devices: Sequence[Any] = ()) -> None:
    check_choice("train.parallel", mode, ("shard_map", "pmap"))
    self._mode = mode
    self.devices = list(devices or jax.devices())
    self._mesh = Mesh(np.array(self.devices), (AXIS,), axis_types=(AxisType.Auto,))
    self.replicated = NamedSharding(self._mesh, PartitionSpec())
    self.sharded = NamedSharding(self._mesh, PartitionSpec(AXIS))

  def replicate(self, tree: Any) -> Any:
    return jax.device_put(tree, self.replicated)

  def shard(self, batch: Any) -> Any:
    """Puts [B, ...] arrays on the devices as [devices, B / devices, ...]."""
    split = jax.tree.map(
      lambda x: x.reshape(len(self.devices), -1, *x.shape[1:]), batch
    )
    return jax.device_put(split, self.sharded)

  def prefetch(
    self, batches: grain.MapDataset[Any], place: Callable[[Any], Any] | None = None
  ) -> Iterator[Any]:
    """Reads batches in the background, and shards them unless `place` does that."""
    return iter(batches.map(place or self.shard).to_iter_dataset(_PREFETCH))

  def map(self, function: Callable[..., Any], *, is_update: bool) -> Mapped:
    """Compiles `function(state, constants, batch)`, of which only the batch is sharded.

    An update returns the same (state, metrics) on every device, and takes over the old
    state's buffers. Otherwise the results keep the shape of a sharded batch.
    """
    return Mapped(self._compile(function, is_update), is_update)

  def _compile(
    self, function: Callable[..., Any], is_update: bool
  ) -> Callable[..., Any]:
    donated = (0,) if is_update else ()
    if self._mode == "pmap":
      return jax.pmap(
        function,
        AXIS,
        in_axes=(None, None, 0),
        out_axes=None if is_update else 0,
        devices=self.devices,
        donate_argnums=donated,
      )

    def per_device(state: Any, constants: Any, batch: Any) -> Any:
      result = function(state, constants, jax.tree.map(lambda x: x[0], batch))
      return result if is_update else jax.tree.map(lambda x: x[None], result)

    shared, split = PartitionSpec(), PartitionSpec(AXIS)
    # With check_vma, autodiff would sum the gradients over devices a second time.
    mapped = jax.shard_map(
      per_device,
      mesh=self._mesh,
      in_specs=(shared, shared, split),
      out_specs=shared if is_update else split,
      check_vma=False,
    )
    return jax.jit(mapped, donate_argnums=donated)
