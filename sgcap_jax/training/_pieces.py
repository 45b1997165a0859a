"""Sums a function over a device's share of a batch, in pieces and without padding."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from sgcap_jax._pytrees import PyTree


class Pieces(NamedTuple):
  """How a batch is cut up.

  Attributes:
    most: the pieces that each device's share is cut into, at most.
    axis: the mapped axis of the devices, if there is one.
    batch_size: the examples on all devices together. They come first, and any further
      rows are padding. None if there is no padding.
  """

  most: int
  axis: str | None
  batch_size: int | None

  @property
  def _devices(self) -> int:
    return jax.lax.axis_size(self.axis) if self.axis else 1

  @property
  def is_whole(self) -> bool:
    """Whether every device computes all its rows at once."""
    return self.most == 1 and (self.batch_size or 0) % self._devices == 0

  def sum(self, function: Callable[[PyTree], PyTree], batch: PyTree) -> PyTree:
    """Adds up `function` over this device's pieces. It never sees a row of padding.

    A piece with fewer examples takes a branch compiled for that many. So any task is
    exact without a mask, but `function` must have no collective.
    """
    if self.is_whole:
      return function(batch)
    rows = len(jax.tree.leaves(batch)[0])
    examples = self._examples(rows)
    count, size = examples.shape[1], int(examples.max())

    def cut(x: Array) -> Array:
      padding = [(0, count * size - rows)] + [(0, 0)] * (x.ndim - 1)
      return jnp.pad(x, padding).reshape(count, size, *x.shape[1:])

    pieces = jax.tree.map(cut, batch)
    shapes = jax.eval_shape(function, jax.tree.map(lambda x: x[0], pieces))
    zeros = optax.tree.zeros_like(shapes)

    def of_first(length: int, piece: PyTree) -> PyTree:
      return function(jax.tree.map(lambda x: x[:length], piece)) if length else zeros

    lengths = np.unique(examples)
    branches = [functools.partial(of_first, int(length)) for length in lengths]
    device = jax.lax.axis_index(self.axis) if self.axis else 0
    choices = jnp.asarray(np.searchsorted(lengths, examples))[device]

    def add(total: PyTree, step: tuple[Array, PyTree]) -> tuple[PyTree, None]:
      choice, piece = step
      return optax.tree.add(total, jax.lax.switch(choice, branches, piece)), None

    return jax.lax.scan(add, zeros, (choices, pieces))[0]

  def _examples(self, rows: int) -> np.ndarray:
    """The [devices, pieces] number of examples in each piece."""
    size, starts = -(-rows // self.most), rows * np.arange(self._devices)
    on_device = np.clip((self.batch_size or rows * self._devices) - starts, 0, rows)
    return np.clip(on_device[:, None] - np.arange(0, rows, size), 0, size)
