"""Draws a fixed number of anchors, boxes or pairs to learn from."""

import jax
import jax.numpy as jnp
from jax import Array


def subsample(
  key: Array, positive: Array, negative: Array, count: int, first: Array | bool = False
) -> tuple[Array, Array]:
  """Samples up to `count` entries, at most half positive. Returns positions and a mask.

  Args:
    key: the random key.
    positive: [N] mask of the positive entries.
    negative: [N] mask of the entries that fill the remaining places.
    count: the length of the result, unless N is less.
    first: [N] mask of entries that go before the others of their kind.
  """
  priority = jax.random.uniform(key, positive.shape) / 2 + first
  half = min(-(-count // 2), len(positive))
  best = jax.lax.top_k(jnp.where(positive, priority, -1), half)[1]
  taken = jnp.zeros_like(positive).at[best].set(True) & positive
  priority = jnp.where(taken, 2, jnp.where(negative & ~positive, priority, -1))
  priority, chosen = jax.lax.top_k(priority, min(count, len(positive)))
  return chosen, priority >= 0


def masked_mean(values: Array, weights: Array) -> Array:
  """Returns the weighted mean of the values, or zero if all the weights are zero."""
  total = jnp.where(weights > 0, values * weights, 0).sum()
  return total / jnp.maximum(weights.sum(), 1e-9)
