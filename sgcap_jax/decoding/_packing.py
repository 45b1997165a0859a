"""Lays the real tokens of a batch end to end, in shapes that their count does not set.

Rows (captions) are sorted by falling length, and tokens stored by time, then row. So
the rows still alive at any time are the first ones, and their tokens are neighbours.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from sgcap_jax._text.vocabulary import PAD

# Each entry costs a compilation of the code that it runs.
_ROW_SHARES = (1, 0.5, 0.2)
_TOKEN_SHARES = (0.5, 0.75, 1)


class Packing:
  """The layout of one batch of [B, K, T] captions. C = B * K * T is its capacity."""

  def __init__(self, captions: Array) -> None:
    self.images, self.slots, length = captions.shape
    self.rows = self.images * self.slots
    self.capacity = self.rows * length
    lengths = (captions != PAD).sum(axis=-1).ravel()
    self.order = jnp.argsort(-lengths, stable=True)  # [rows] longest first
    self.alive = (lengths > jnp.arange(length)[:, None]).sum(axis=1)  # [T] rows
    ends = jnp.cumsum(self.alive)
    self.starts, self.count = ends - self.alive, ends[-1]

    position = jnp.arange(self.capacity)
    self.is_real = position < self.count
    time = jnp.minimum((position[:, None] >= ends).sum(axis=1), length - 1)
    row = self.order[jnp.where(self.is_real, position - self.starts[time], 0)]
    self._source = (row // self.slots, row % self.slots, time)

  def pack(self, tokens: Array | None) -> Any:
    """Maps [B, K, T] to [C]. Entries past the count are copies of others."""
    return None if tokens is None else tokens[self._source]

  def phases(self) -> list[tuple[int, Array, Array]]:
    """(width, first time, end time) of stretches in which `width` rows are enough."""
    widths = sorted({max(1, round(s * self.rows)) for s in _ROW_SHARES}, reverse=True)
    ends = [(self.alive > narrower).sum() for narrower in [*widths[1:], 0]]
    return list(zip(widths, [jnp.int32(0), *ends[:-1]], ends, strict=True))

  def read(self, tree: Any, t: Array | int, width: int) -> Any:
    """The tokens of the first `width` rows at time t. Finished rows read others'."""
    return jax.tree.map(
      lambda x: jax.lax.dynamic_slice_in_dim(x, self.starts[t], width), tree
    )

  def write(self, tree: Any, t: Array, rows: Any) -> Any:
    """Stores the tokens of the rows that are alive at time t."""

    def write(x: Array, new: Array) -> Array:
      new = self.if_alive(t, new, self.read(x, t, len(new)))
      return jax.lax.dynamic_update_slice_in_dim(x, new, self.starts[t], 0)

    return jax.tree.map(write, tree, rows)

  def if_alive(self, t: Array, rows: Array, otherwise: Array | int) -> Array:
    alive = jnp.arange(len(rows)) < self.alive[t]
    return jnp.where(alive.reshape(-1, *[1] * (rows.ndim - 1)), rows, otherwise)

  def zeros(self, rows: Any) -> Any:
    """[C, ...] room for all the tokens of arrays shaped like [width, ...] `rows`."""
    return jax.tree.map(
      lambda x: jnp.zeros((self.capacity, *x.shape[1:]), x.dtype), rows
    )

  def on_real_tokens(self, function: Callable[..., Any], *packed: Any) -> Any:
    """Runs `function` on the shortest of a few prefixes that holds every real token.

    It returns two pytrees: of sums over its tokens, and of arrays with an entry for
    each. The second comes back padded with zeros to the capacity.
    """

    def on_prefix(size: int) -> Any:
      sums, entries = function(*jax.tree.map(lambda x: x[:size], packed))
      return sums, jax.tree.map(lambda x: pad_rows(x, self.capacity), entries)

    sizes = sorted({max(1, round(share * self.capacity)) for share in _TOKEN_SHARES})
    branches = [functools.partial(on_prefix, size) for size in sizes]
    return jax.lax.switch((self.count > jnp.array(sizes)).sum(), branches)


def pad_rows(x: Array, rows: int) -> Array:
  return jnp.pad(x, [(0, rows - len(x))] + [(0, 0)] * (x.ndim - 1))
