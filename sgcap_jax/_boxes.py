"""Arithmetic on (left, top, right, bottom) boxes."""

import jax.numpy as jnp
import numpy as np
from jax import Array


def union(a: Array, b: Array) -> Array:
  """The smallest boxes [..., 4] that hold both."""
  low, high = jnp.minimum(a, b), jnp.maximum(a, b)
  return jnp.concatenate([low[..., :2], high[..., 2:]], axis=-1)


def area(boxes: np.ndarray) -> np.ndarray:
  return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def grid(rows: int, columns: int) -> np.ndarray:
  """The [rows * columns, 4] cells that tile the unit square, row by row."""
  top, left = np.mgrid[:rows, :columns].reshape(2, -1)
  cells = [left / columns, top / rows, (left + 1) / columns, (top + 1) / rows]
  return np.stack(cells, axis=-1).astype(np.float32)
