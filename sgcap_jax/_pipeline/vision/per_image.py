"""Runs a function of one image on many, with few compilations."""

import collections
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np


def batch_size() -> int:
  """A CPU gains nothing from a batch."""
  return 1 if jax.default_backend() == "cpu" else 16


class PerImage:
  """Compiles `function(constants, inputs)` once for each shape of the inputs.

  Batches are always full, so an image's result does not depend on its company.
  """

  def __init__(self, function: Callable[[Any, Any], Any], constants: Any) -> None:
    def batched(constants: Any, inputs: Any) -> Any:
      with jax.default_matmul_precision("highest"):
        return jax.vmap(function, in_axes=(None, 0))(constants, inputs)

    self._compiled = jax.jit(batched)
    self._constants = jax.device_put(constants)

  def __call__(self, inputs: Sequence[Any]) -> list[Any]:
    by_shape = collections.defaultdict(list)
    for position, one in enumerate(inputs):
      by_shape[tuple(map(np.shape, jax.tree.leaves(one)))].append(position)
    size = batch_size()
    results: dict[int, Any] = {}
    for positions in by_shape.values():
      for start in range(0, len(positions), size):
        chosen = positions[start : start + size]
        filled = (inputs[position] for position in np.resize(chosen, size))
        batch = jax.tree.map(lambda *rows: np.stack(rows), *filled)
        found = jax.device_get(self._compiled(self._constants, batch))
        for row, position in enumerate(chosen):
          results[position] = jax.tree.map(operator.itemgetter(row), found)
    return [results[position] for position in range(len(inputs))]
