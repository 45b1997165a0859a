"""Matmuls that leave out the rows of finished captions, although shapes are fixed."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

# Compiling takes time, so a matrix gets one compiled row count per this many weights.
_WEIGHTS_PER_COUNT = 2**18
_MOST_COUNTS = 16
# Over all times, about as many rows are live in every batch. Coarse counts would waste
# the same share of every step.
_FEWEST_OVER_TIME = 8
_ROW_BLOCK = 8  # floats in a vector register
_FEW_ROWS = 96  # For this many rows or fewer, a CPU computes (W @ x.T).T faster.


def multiply_live(
  x: Array, matrix: Array, alive: Array, *, transposed: bool, share: bool = False
) -> Array:
  """Computes x @ matrix for the live rows. A dead row gets some other row's result.

  Shapes are fixed at compile time, so the matmul is compiled for a few row counts, and
  runs with the least that holds the live rows. It may be called for one row under
  `vmap`, and still sees all of them.

  Args:
    x: [..., inputs].
    matrix: [inputs, outputs].
    alive: true on the rows to compute. Its axes are the leading ones of `x`.
    transposed: the matrix is [outputs, inputs], which is faster for few rows.
    share: equal rows along the last axis of `alive` are multiplied once.
  """

  def matmul(x: Array, matrix: Array) -> Array:
    return jnp.inner(x, matrix) if transposed else x @ matrix

  if _row_counts(matrix.size) < 2:
    return matmul(x, matrix)

  @jax.custom_batching.custom_vmap
  def multiply_rows(x: Array, matrix: Array, alive: Array) -> Array:
    def multiply_block(x: Array) -> Array:
      if transposed and len(x) <= _FEW_ROWS:
        return jax.lax.optimization_barrier(jnp.inner(matrix, x)).T
      return matmul(x, matrix)

    if alive.ndim == 0:
      return matmul(x, matrix)
    counts = _row_counts(matrix.size, alive)
    return _on_live_rows(multiply_block, x, alive, counts, share)

  @multiply_rows.def_vmap
  def _(size: int, batched: list[bool], *args: Array) -> tuple[Array, bool]:
    x, matrix, alive = (
      a if is_batched else jnp.broadcast_to(a, (size, *a.shape))
      for a, is_batched in zip(args, batched, strict=True)
    )
    if batched[1]:  # In a mapped ensemble, each member has its own matrix.
      return jax.lax.map(lambda xs: multiply_rows(*xs), (x, matrix, alive)), True
    return multiply_rows(x, args[1], alive), True

  return multiply_rows(x, matrix, alive)


def outer_sum(x: Array, y: Array, alive: Array) -> Array:
  """Computes x.T @ y over all leading axes, given that y is zero in the dead rows."""
  counts = _row_counts(x.shape[-1] * y.shape[-1], alive)
  x, y, alive = _rows(x, alive), _rows(y, alive), alive.ravel()
  x = jax.vmap(jnp.where, (0, 0, None))(alive, x, 0)  # A dead row may hold anything.

  def matmul(x: Array, y: Array) -> Array:
    return x.reshape(-1, x.shape[-1]).T @ y.reshape(-1, y.shape[-1])

  if counts < 2:
    return matmul(x, y)
  return _on_enough_rows(lambda i: matmul(_take(x, i), _take(y, i)), alive, counts)


def _row_counts(weights: int, alive: Array | None = None) -> int:
  """Returns how many row counts to compile for a matrix with this many weights.

  `alive` marks the [B, K] rows of a step, or the [T, B, K] rows of all times.
  """
  counts = weights // _WEIGHTS_PER_COUNT
  if counts > 1 and alive is not None and alive.ndim > 2:
    counts = max(counts, _FEWEST_OVER_TIME)
  return min(_MOST_COUNTS, counts)


def _on_live_rows(
  matmul: Callable[[Array], Array], x: Array, alive: Array, counts: int, share: bool
) -> Array:
  """Applies `matmul` to the live rows; with `share`, to equal ones only once."""
  positions = jnp.arange(alive.size)
  source = _first_equal(x, alive) if share else positions
  needed = alive.ravel() & (source == positions)
  place = jnp.maximum(jnp.cumsum(needed) - 1, 0)[source]
  rows = _rows(x, alive)

  def multiply_chosen(chosen: Array) -> Array:
    y = matmul(_take(rows, chosen).reshape(-1, x.shape[-1]))
    return _take(y.reshape(len(chosen), -1), place)

  return _on_enough_rows(multiply_chosen, needed, counts).reshape(*x.shape[:-1], -1)


def _first_equal(x: Array, alive: Array) -> Array:
  """Finds, for each row, the flat position of its image's first equal live row."""
  size = alive.shape[-1]
  groups = x.reshape(alive.size // size, size, -1)
  same = (groups[:, :, None] == groups[:, None]).all(-1) & alive.reshape(-1, 1, size)
  first = jnp.argmax(same | jnp.eye(size, dtype=bool), axis=-1)
  return (first + size * jnp.arange(len(groups))[:, None]).ravel()


def _on_enough_rows(
  function: Callable[[Array], Array], needed: Array, counts: int
) -> Array:
  """Calls `function` on the needed rows' positions, padded to one of `counts` sizes."""
  rows = len(needed)
  step = _ROW_BLOCK * -(-rows // (_ROW_BLOCK * counts))
  order = jnp.argsort(~needed, stable=True)

  def on_first(width: int) -> Array:
    return function(order[:width])

  branches = [functools.partial(on_first, w) for w in (*range(step, rows, step), rows)]
  return jax.lax.switch((needed.sum() - 1) // step, branches)


def _rows(x: Array, alive: Array) -> Array:
  return x.reshape(alive.size, *x.shape[alive.ndim :])


def _take(x: Array, rows: Array) -> Array:
  """Returns `x[rows]` with positions clipped. It traces faster than indexing does."""
  axes = jax.lax.GatherDimensionNumbers(tuple(range(1, x.ndim)), (0,), (0,))
  return jax.lax.gather(x, rows[:, None], axes, (1, *x.shape[1:]), mode="clip")
