"""Runs a function of one image on many, with few compilations."""

import collections
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from sgcap_jax._training.parallel import AXIS, mesh_of


def batch_size() -> int:
  """Over this host's devices."""
  return _per_device() * jax.local_device_count()


def _per_device() -> int:
  """A CPU gains nothing from a batch."""
  return 1 if jax.default_backend() == "cpu" else 16


class PerImage:
  """Compiles `function(constants, inputs)` once for each shape of the inputs.

  Batches are spread over this host's devices. Each device's is always full, so an
  image's result depends neither on its company nor on the number of devices.
  """

  def __init__(self, function: Callable[[Any, Any], Any], constants: Any) -> None:
    def batched(constants: Any, inputs: Any) -> Any:
      with jax.default_matmul_precision("highest"):
        return jax.vmap(function, in_axes=(None, 0))(constants, inputs)

    @functools.cache
    def on(devices: int) -> tuple[Any, Any]:
      mesh = mesh_of(jax.local_devices()[:devices])
      shared, split = PartitionSpec(), PartitionSpec(AXIS)
      mapped = jax.shard_map(
        batched, mesh=mesh, in_specs=(shared, split), out_specs=split, check_vma=False
      )
      return jax.jit(mapped), jax.device_put(constants, NamedSharding(mesh, shared))

    self._on = on

  def __call__(self, inputs: Sequence[Any]) -> list[Any]:
    by_shape = collections.defaultdict(list)
    for position, one in enumerate(inputs):
      by_shape[tuple(map(np.shape, jax.tree.leaves(one)))].append(position)
    devices = jax.local_device_count() if len(inputs) > _per_device() else 1
    (compiled, constants), size = self._on(devices), devices * _per_device()
    results: dict[int, Any] = {}
    for positions in by_shape.values():
      for start in range(0, len(positions), size):
        chosen = positions[start : start + size]
        filled = (inputs[position] for position in np.resize(chosen, size))
        batch = jax.tree.map(lambda *rows: np.stack(rows), *filled)
        found = jax.device_get(compiled(constants, batch))
        for row, position in enumerate(chosen):
          results[position] = jax.tree.map(operator.itemgetter(row), found)
    return [results[position] for position in range(len(inputs))]
