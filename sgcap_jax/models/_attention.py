"""Additive attention over a padded set."""

from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

_FEW_ITEMS = 16  # Up to here, a weighted sum is cheaper than launching a matmul.


class Items(NamedTuple):
  """A padded set of vectors: regions, graph nodes or triples."""

  values: Array  # [N, D]
  mask: Array  # [N] true on real items

  def mean(self) -> Array:
    """[D] mean of the real items; zero if there are none."""
    total = jnp.sum(self.values, axis=0, where=self.mask[:, None])
    return total / jnp.maximum(self.mask.sum(), 1).astype(total.dtype)


class KeyedItems(NamedTuple):
  """Items with their keys W z_i, which do not change from word to word."""

  values: Array  # [N, D]
  keys: Array  # [N, A]
  mask: Array  # [N]


class Attention(nn.Module):
  """Att(Z, q) = sum_i softmax_i(w' activation(W z_i + U q)) z_i.

  Li and Jiang 2019 use tanh, and Wang et al. 2019 ReLU.
  """

  width: int
  activation: Callable[[Array], Array] = jnp.tanh

  def setup(self) -> None:
    self.key = nn.Dense(self.width)
    self.query = nn.Dense(self.width, use_bias=False)
    self.w = self.param("w", nn.initializers.normal(self.width**-0.5), (self.width,))

  def prepare(self, items: Items) -> KeyedItems:
    """Computes the keys. Call it once for each image."""
    values = jnp.where(items.mask[:, None], items.values, 0)
    return KeyedItems(values, self.key(values), items.mask)

  def __call__(self, items: KeyedItems, query: Array) -> Array:
    """Pools [N, D] items into [D] for a [Q] query; zero if there are none."""
    # As a sum and not a matmul, it fuses with the activation.
    terms = self.activation(items.keys + self.query(query)) * self.w
    weights = jax.nn.softmax(terms.sum(axis=-1, dtype=jnp.float32), where=items.mask)
    self.sow("intermediates", "weights", weights)
    weights = weights.astype(items.values.dtype)
    if len(weights) <= _FEW_ITEMS:
      return jnp.sum(weights[:, None] * items.values, axis=0)
    return weights @ items.values

  def choose(self, contexts: list[Array], query: Array) -> Array:
    """The second level: attention over [D] contexts that change with every word."""
    items = Items(jnp.stack(contexts), jnp.ones(len(contexts), bool))
    return self(self.prepare(items), query)
