"""An exact table from n-grams of token ids to numbers, for use on the device."""

import itertools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

MAX_ORDER = 4
MAX_TOKEN = 2**16 - 1
_BITS = 32
_STARTS = _BITS - (MAX_ORDER - 1)  # of the n-grams that lie within one word of bits
_MOST_UNROLLED = 4  # words of bits. A loop over more compiles far more quickly.


def pack(tokens: Any, xp: Any = jnp) -> tuple[Any, Any, Any]:
  """Packs the n-grams that start at each position into two 32-bit words.

  A token takes 16 bits, and 0 stands for none, so every n-gram has its own key.

  Args:
    tokens: [..., T] ids, padded at the end with 0.
    xp: `jax.numpy` or `numpy`.

  Returns:
    The high words, the low words and a mask, each [..., 4, T]: orders 1 to 4.
  """
  length = tokens.shape[-1]
  padding = [(0, 0)] * (tokens.ndim - 1) + [(0, MAX_ORDER - 1)]
  padded = xp.pad(tokens.astype(np.uint32), padding)
  a, b, c, d = (padded[..., i : i + length] for i in range(MAX_ORDER))
  ab, none = a << 16 | b, xp.zeros_like(a)
  high = xp.stack([a << 16, ab, ab, ab], axis=-2)
  low = xp.stack([none, none, c << 16, c << 16 | d], axis=-2)
  return high, low, xp.stack([a, b, c, d], axis=-2) != 0


def occurrences(caption: Array, tokens: Array) -> Array:
  """Counts how often each n-gram of a [T] caption is in [L] tokens. Returns [4, T].

  Bit j of a place says that its token is the j-th of `tokens`. An n-gram starts at j if
  that holds for n places in a row, each one bit further on.
  """
  length, counts = len(caption), jnp.zeros((MAX_ORDER, len(caption)), jnp.uint32)
  caption = jnp.pad(caption, (0, MAX_ORDER - 1))

  def add(counts: Array, part: Array) -> tuple[Array, None]:
    is_same = (caption[:, None] == part) & (part != 0)
    same = jnp.sum(is_same << jnp.arange(len(part), dtype=jnp.uint32), axis=-1)
    shifted = (same[n : n + length] >> n for n in range(MAX_ORDER))
    runs = jnp.stack(list(itertools.accumulate(shifted, operator.and_)))
    return counts + jax.lax.population_count(runs & (2**_STARTS - 1)), None

  firsts = np.arange(0, len(tokens), _STARTS)
  if len(firsts) > _MOST_UNROLLED:
    parts = jnp.pad(tokens, (0, _BITS))[firsts[:, None] + np.arange(_BITS)]
    return jax.lax.scan(add, counts, parts)[0].astype(jnp.float32)
  for first in firsts:
    counts, _ = add(counts, tokens[first : first + _BITS])
  return counts.astype(jnp.float32)


def _bucket(high: Any, low: Any, bits: int) -> Any:
  mixed = high * np.uint32(0x9E3779B1)
  mixed = (mixed ^ (mixed >> 15) ^ low) * np.uint32(0x85EBCA6B)
  return ((mixed ^ (mixed >> 13)) * np.uint32(0xC2B2AE35)) >> (32 - bits)


@struct.dataclass
class NgramTable:
  """A hash table, sorted by bucket. A look-up compares whole keys, so none collide."""

  starts: Array  # [2 ** bits] the first row of each bucket
  high: Array  # [rows + window]
  low: Array
  values: Array
  bits: int = struct.field(pytree_node=False)
  window: int = struct.field(pytree_node=False)  # the size of the fullest bucket

  @classmethod
  def build(cls, keys: np.ndarray, values: np.ndarray) -> "NgramTable":
    """Builds it from distinct 64-bit keys: the high word, then the low."""
    high, low = (keys >> 32).astype(np.uint32), keys.astype(np.uint32)
    bits = max(1, len(keys).bit_length())
    buckets = _bucket(high, low, bits)
    sizes = np.bincount(buckets, minlength=2**bits)
    window, order = max(1, int(sizes.max())), np.argsort(buckets)
    starts = (np.cumsum(sizes) - sizes).astype(np.int32)

    def column(x: np.ndarray) -> Array:
      return jnp.asarray(np.pad(x[order], (0, window)))

    numbers = column(values.astype(np.float32))
    return cls(jnp.asarray(starts), column(high), column(low), numbers, bits, window)

  def get(self, high: Array, low: Array) -> Array:
    """Returns the value of each key, or 0 where the table has none."""
    starts = self.starts[_bucket(high, low, self.bits)]
    rows = starts[..., None] + jnp.arange(self.window)
    found = (self.high[rows] == high[..., None]) & (self.low[rows] == low[..., None])
    return jnp.sum(jnp.where(found, self.values[rows], 0), axis=-1)
