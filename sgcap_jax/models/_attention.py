"""Attention over padded sets: additive for LSTMs, multi-head for the Transformer."""

from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

_FEW_ITEMS = 16  # Up to this many, a weighted sum is cheaper than launching a matmul.
_MASKED = -1e30  # It is finite so that a GPU's softmax is one kernel, and not three.


class Items(NamedTuple):
  """A padded set of vectors: regions, graph nodes or triples.

  Attributes:
    values: [N, D] the vectors.
    mask: [N] true on real items.
  """

  values: Array
  mask: Array

  def mean(self) -> Array:
    """Returns the [D] mean of the real items; zero if there are none."""
    total = jnp.sum(self.values, axis=0, where=self.mask[:, None])
    return total / jnp.maximum(self.mask.sum(), 1).astype(total.dtype)


class KeyedItems(NamedTuple):
  """Items with their attention keys, as `Attention.prepare` returns them.

  Attributes:
    values: [N, D] the vectors z_i; zero on padding.
    keys: [N, A] W z_i + b, which do not change from word to word.
    mask: [N] true on real items.
  """

  values: Array
  keys: Array
  mask: Array


class Attention(nn.Module):
  """Additive attention, which pools a padded set of vectors z_i for a query q.

    Att(Z, q) = sum_i softmax_i(w' activation(W z_i + b + U q)) z_i

  With tanh it is the attention of Li and Jiang 2019 (among eqs. 17-25), and with ReLU
  that of Wang et al. 2019 (section 2.3). Neither paper has the bias b. Each call sows
  its [N] softmax as `weights` in the collection `intermediates`.

  Attributes:
    width: A, the width of the keys W z_i + b and of U q.
    activation: is applied to the sum of the two.

  Example:
    attention = models.Attention(width=8)
    items, query = models.Items(regions.features, regions.mask), jnp.ones(5)

    def pool(module):
      return module(module.prepare(items), query)

    context, _ = attention.init_with_output(jax.random.key(0), method=pool)
    assert context.shape == regions.features.shape[1:]
  """

  width: int
  activation: Callable[[Array], Array] = jnp.tanh

  def setup(self) -> None:
    self.key = nn.Dense(self.width)
    self.query = nn.Dense(self.width, use_bias=False)
    self.w = self.param("w", nn.initializers.normal(self.width**-0.5), (self.width,))

  def prepare(self, items: Items) -> KeyedItems:
    """Computes the [N, A] keys of [N, D] items. Call it once for each image."""
    values = jnp.where(items.mask[:, None], items.values, 0)
    return KeyedItems(values, self.key(values), items.mask)

  def __call__(self, items: KeyedItems, query: Array) -> Array:
    """Pools [N, D] items into [D] for a [Q] query; zero if there are none."""
    scores = self._score(self.activation(items.keys + self.query(query)))
    scores += jnp.where(items.mask, 0, _MASKED)  # An empty set's values are all zero.
    is_pair = len(scores) == 2  # Its softmax is a sigmoid, which needs fewer kernels.
    weights = nn.sigmoid(scores - scores[::-1]) if is_pair else nn.softmax(scores)
    self.sow("intermediates", "weights", weights * items.mask)
    return self._pool(weights.astype(items.values.dtype), items.values)

  # On a CPU, `decoding` puts matmuls of its own in place of the next two methods.
  def _score(self, terms: Array) -> Array:
    # The product with w is a sum and not a matmul, so it fuses with the activation.
    return jnp.sum(terms * self.w, axis=-1, dtype=jnp.float32)

  def _pool(self, weights: Array, values: Array) -> Array:
    if len(weights) <= _FEW_ITEMS:
      return jnp.sum(weights[:, None] * values, axis=0)
    return weights @ values

  def choose(self, contexts: list[Array], query: Array) -> Array:
    """Pools [D] contexts into one for a [Q] query: Li and Jiang's second level.

    The contexts change with every word, so their keys are computed here.
    """
    items = Items(jnp.stack(contexts), jnp.ones(len(contexts), bool))
    return self(self.prepare(items), query)


class KeyValues(NamedTuple):
  """S sets of at most N items, as `MultiHeadAttention.prepare` returns them.

  Attributes:
    keys: [S x heads, N, H / heads].
    values: likewise; zero on padding.
    mask: [S, N] true on real items.
  """

  keys: Array
  values: Array
  mask: Array


class MultiHeadAttention(nn.Module):
  """Multi-head attention to padded sets (Vaswani et al. 2017, eq. 1, section 3.2.2).

    head_i = softmax(q_i K_i' / sqrt(H / heads)) V_i
    y      = W_O [head_1; head_2; ...]

  Each set has heads of its own, so several are attended to apart in the same matmuls.
  The heads of an empty set give zeros.

  Attributes:
    width: H.
    heads: how many each set has, which must divide H.

  Example:
    attention = models.MultiHeadAttention(width=8, heads=2)
    items = models.Items(regions.features, regions.mask)

    def attend(module):
      return module(module.prepare(items), jnp.ones(8))

    (y, weights), _ = attention.init_with_output(jax.random.key(0), method=attend)
    assert y.shape == (8,) and weights.shape == (1, *regions.mask.shape)
  """

  width: int
  heads: int

  @nn.compact
  def prepare(self, *sets: Items) -> KeyValues:
    """Projects each set's [N, D] items to keys and values. Call it once an image."""
    longest = max(len(x.mask) for x in sets)
    parts, masks = [], []
    for number, (values, mask) in enumerate(sets):
      project = nn.Dense(2 * self.width, name=f"key_value{number}")
      is_real = mask[:, None]
      padding = 0, longest - len(mask)
      both = jnp.where(is_real, project(jnp.where(is_real, values, 0)), 0)
      parts.append(_by_head(jnp.pad(both, (padding, (0, 0))), 2, self.heads))
      masks.append(jnp.pad(mask, padding))
    keys, values = jnp.concatenate(parts, axis=1)
    return KeyValues(keys, values, jnp.stack(masks))

  @nn.compact
  def __call__(self, sets: KeyValues, x: Array) -> tuple[Array, Array]:
    """Attends for an [H] query, or for [T, H] queries.

    Returns:
      The result, of their shape; and the mean weights of each set's heads, [S, N] or
      [S, T, N].
    """
    count = len(sets.mask)
    mask = jnp.expand_dims(sets.mask, range(1, x.ndim))
    queries = nn.Dense(count * self.width, name="query")(x)
    y, weights = _attend(queries, sets.keys, sets.values, mask.repeat(self.heads, 0))
    weights = weights.reshape(count, self.heads, *weights.shape[1:]).mean(axis=1)
    return nn.Dense(self.width, name="out")(y), weights * mask


class CausalAttention(nn.Module):
  """Self-attention over a caption's words so far: all at once, or one with a cache.

  The cache is an ordinary pytree, which a captioner keeps in its `state`. So beam
  search reorders it, and no Flax collection but `params` is needed.

  Attributes:
    width: H.
    heads: how many it has, which must divide H.

  Example:
    attention, x = models.CausalAttention(width=8, heads=2), jnp.eye(3, 8)
    at_once, variables = attention.init_with_output(jax.random.key(0), x)
    cache = attention.empty_cache(length=3)
    for t in range(3):
      cache, y = attention.apply(variables, cache, t, x[t], method="step")
    assert jnp.allclose(y, at_once[2], atol=1e-2)
  """

  width: int
  heads: int

  def setup(self) -> None:
    self.qkv, self.out = nn.Dense(3 * self.width), nn.Dense(self.width)

  def __call__(self, x: Array) -> Array:
    """Maps [T, H] words to [T, H]. Each attends to itself and those before it."""
    queries, rest = jnp.split(self.qkv(x), [self.width], axis=-1)
    is_past = jnp.tri(x.shape[0], dtype=bool)
    keys, values = _by_head(rest, 2, self.heads)
    return self.out(_attend(queries, keys, values, is_past)[0])

  @nn.nowrap
  def empty_cache(self, length: int) -> Array:
    """Returns [2, heads, length, H / heads] zeros, for the keys and the values."""
    return jnp.zeros((2, self.heads, length, self.width // self.heads))

  def step(self, cache: Array, t: Array, x: Array) -> tuple[Array, Array]:
    """Reads the [H] word at position t. Returns the new cache and the [H] result.

    Past the end of the cache, the result is NaN.
    """
    query, rest = jnp.split(self.qkv(x), [self.width], axis=-1)
    positions = jnp.arange(length := cache.shape[2])
    # With a position for each caption, an update by index would become a scatter.
    entry = _by_head(rest[None], 2, self.heads)
    cache = jnp.where((positions == t)[:, None], entry, cache)
    y, _ = _attend(query, cache[0], cache[1], positions <= t)
    return cache, jnp.where(t < length, self.out(y), jnp.nan)


def _by_head(x: Array, parts: int, heads: int) -> Array:
  """Maps [N, parts x H] to [parts, heads, N, H / heads]."""
  return x.reshape(x.shape[0], parts, heads, -1).transpose(1, 2, 0, 3)


def _attend(
  queries: Array, keys: Array, values: Array, mask: Array
) -> tuple[Array, Array]:
  """Computes dot-product attention, and returns it with its [heads, ..., N] weights."""
  heads, _, size = keys.shape
  q = queries.reshape(*queries.shape[:-1], heads, size) * size**-0.5
  scores = jnp.einsum("...hd,hnd->h...n", q, keys)
  weights = jax.nn.softmax(jnp.where(mask, scores, _MASKED))
  y = jnp.einsum("h...n,hnd->...hd", weights, values)
  return y.reshape(queries.shape), weights
