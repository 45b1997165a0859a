"""CIDEr-D (Vedantam et al. 2015) on token ids, exact and on the device."""

import functools
import itertools
import operator
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from sgcap_jax._errors import UserError
from sgcap_jax._text.vocabulary import EOS, PAD

_SIGMA = 6
_CHUNK = 2**18  # N-grams are extracted from this many tokens at a time, to save memory.
_MAX_ORDER = 4
_MAX_TOKEN = 2**16 - 1
_BITS = 32
_STARTS = _BITS - (_MAX_ORDER - 1)  # This many whole n-grams fit in one 32-bit mask.
_MOST_UNROLLED_MASKS = 4  # Above this, a loop compiles far more quickly.
A = TypeVar("A", np.ndarray, Array)
References: TypeAlias = Sequence[Sequence[Sequence[int]]]


class DocumentFrequencies(NamedTuple):
  """The number of images in whose captions each n-gram occurs, for CIDEr-D's weights.

  Attributes:
    ngrams: [G] the n-grams that occur in two images or more, as uint64 with 16 bits for
      each word id.
    counts: [G] the number of images in which each occurs.
    images: [] the number of images in all.

  Example:
    frequencies = metrics.DocumentFrequencies.of(references)
    cider = metrics.CiderD.from_frequencies(frequencies)
    scores = cider.pairwise(batch.captions, batch.captions)
  """

  ngrams: np.ndarray
  counts: np.ndarray
  images: np.ndarray

  @classmethod
  def of(cls, references: References) -> "DocumentFrequencies":
    """Counts each image's captions, given as word ids. Each gets an EOS."""
    return _count_references(references, count_eos=True)[0]


@struct.dataclass
class _NgramTable:
  """A hash table from packed n-grams to numbers. Look-ups compare whole keys."""

  starts: Array  # [2 ** bits] the first row of each bucket
  high: Array  # [rows + window] the upper 32 bits of each key
  low: Array
  values: Array
  bits: int = struct.field(pytree_node=False)
  window: int = struct.field(pytree_node=False)  # the size of the fullest bucket

  @classmethod
  def build(cls, keys: np.ndarray, values: np.ndarray) -> "_NgramTable":
    """Builds a table from distinct 64-bit keys, with its rows sorted by bucket."""
    high, low = (keys >> 32).astype(np.uint32), keys.astype(np.uint32)
    bits = max(1, len(keys).bit_length())
    buckets = _bucket(high, low, bits)
    sizes = np.bincount(buckets, minlength=2**bits)
    window = max(1, int(sizes.max()))
    order = np.argsort(buckets)
    starts = (np.cumsum(sizes) - sizes).astype(np.int32)

    def column(x: np.ndarray) -> Array:
      return jax.device_put(np.pad(x[order], (0, window)))

    numbers = column(values.astype(np.float32))
    return cls(jax.device_put(starts), column(high), column(low), numbers, bits, window)

  def get(self, high: Array, low: Array) -> Array:
    """Returns the value of each key, or 0 where the table has none."""
    starts = self.starts[_bucket(high, low, self.bits)]
    rows = starts[..., None] + jnp.arange(self.window)
    is_match = (self.high[rows] == high[..., None]) & (self.low[rows] == low[..., None])
    return jnp.sum(jnp.where(is_match, self.values[rows], 0), axis=-1)


@struct.dataclass
class CiderD:
  """CIDEr-D of token ids against the references of I images, as a pytree.

  For a caption c, a reference r, and the n-grams g of each order from 1 to 4:

    w(g)  = count(g) (ln I - ln max(1, df(g)))
    sim   = sum_g min(w_c(g), w_r(g)) w_r(g) / (|w_c| |w_r|) exp(-(L_c - L_r)^2 / 72)
    score = 10 mean(sim), over references and orders

  df(g) counts the images whose references hold g, and L counts bigrams. Make one with
  `from_references`, and call it inside or outside `jax.jit`.

  Example:
    cider = metrics.CiderD.from_references(references)
    scores = cider(batch.captions, batch.index)
    assert scores.shape == batch.captions.shape[:2]
  """

  _references: Array  # [I, R, L] token ids, padded with PAD
  _norms: Array  # [I, R, 4] each reference's |w_r|, for each order
  _counts: Array  # [I] each image's number of references
  _idf: _NgramTable  # IDF minus `_unseen_idf`, for n-grams in two or more images
  _unseen_idf: Array
  _count_eos: bool = struct.field(pytree_node=False)

  @classmethod
  def from_references(cls, references: References, count_eos: bool = True) -> "CiderD":
    """Counts document frequencies, once.

    Args:
      references: for each image, its captions as word ids below 65,536, without EOS.
      count_eos: treats EOS as a word, as a reward should: otherwise captions that
        stop at "with a" are not penalised. Evaluation leaves it out.
    """
    frequencies, captions, norms = _count_references(references, count_eos)
    tokens = np.zeros((len(captions), max(1, *map(len, captions))), np.uint16)
    for row, caption in zip(tokens, captions, strict=True):
      row[: len(caption)] = caption
    counts = np.array([len(image) for image in references])

    def by_image(rows: np.ndarray) -> Array:
      padded = np.zeros((len(counts), counts.max(), rows.shape[1]), rows.dtype)
      padded[np.arange(counts.max()) < counts[:, None]] = rows
      return jax.device_put(padded)

    per_image = by_image(tokens), by_image(norms), jax.device_put(counts)
    return cls(*per_image, *_idf(frequencies), count_eos)

  @classmethod
  def from_frequencies(cls, frequencies: DocumentFrequencies) -> "CiderD":
    """Makes a scorer without references, for `pairwise`. It counts EOS as a word."""
    none = jnp.zeros((0, 0, 0), jnp.uint16), jnp.zeros((0, 0, 4)), jnp.zeros(0, int)
    return cls(*none, *_idf(frequencies), True)

  @property
  def ngrams(self) -> int:
    """The number of n-grams with a stored weight, which occur in two images or more."""
    return len(self._idf.values) - self._idf.window

  def __call__(self, captions: Array, images: Array) -> Array:
    """Returns [B, K] scores.

    Args:
      captions: [B, K, T] word ids, then EOS, then PAD.
      images: [B] each image's index in the references.
    """
    compare = jax.vmap(jax.vmap(self._similarities, in_axes=(0, None, None)))
    similarities = compare(
      self._words(captions), self._references[images], self._norms[images]
    )
    return 10 * similarities.sum(axis=-1) / jnp.maximum(self._counts[images, None], 1)

  def pairwise(self, captions: Array, references: Array) -> Array:
    """Returns the [B, K, N] score of each caption against each other caption alone.

    Args:
      captions: [B, K, T] word ids, then EOS, then PAD.
      references: [B, N, L] word ids, in the same form.
    """
    captions, references = self._words(captions), self._words(references)
    norms = jax.vmap(jax.vmap(lambda x: self._weigh(x)[2]))(references)

    def compare(one_of_each: Array) -> Array:
      return jax.vmap(self._similarities)(one_of_each, references, norms)

    # Only a few captions are compared at once, to bound the memory.
    similarities = jax.lax.map(compare, captions.swapaxes(0, 1), batch_size=8)
    return 10 * similarities.swapaxes(0, 1)

  def _words(self, captions: Array) -> Array:
    return captions if self._count_eos else jnp.where(captions == EOS, PAD, captions)

  def _weigh(self, caption: Array) -> tuple[Array, Array, Array]:
    """Returns the [4, T] counts and squared IDFs of n-grams, and [4] TF-IDF norms."""
    high, low, is_real = _pack_ngrams(caption)
    own_counts = _count_occurrences(caption, caption)
    idf = jnp.where(is_real, self._unseen_idf + self._idf.get(high, low), 0)
    return own_counts, idf**2, jnp.sqrt(jnp.sum(own_counts * idf**2, axis=-1))

  def _similarities(
    self, caption: Array, references: Array, reference_norms: Array
  ) -> Array:
    """Returns the [R] similarities of one [T] caption to [R, L] references."""
    # The sum visits an n-gram once per occurrence, so divide each term by that count.
    own_counts, idf_squared, norm = self._weigh(caption)
    their_counts = jax.vmap(functools.partial(_count_occurrences, caption))(references)
    clipped = (
      jnp.minimum(own_counts, their_counts) * their_counts / jnp.maximum(own_counts, 1)
    )
    overlap = jnp.sum(clipped * idf_squared, axis=-1)  # [R, 4]
    norms = norm * reference_norms
    similarity = overlap / jnp.where(norms > 0, norms, 1)

    def bigrams(tokens: Array) -> Array:
      return jnp.maximum(jnp.sum(tokens != PAD, axis=-1) - 1, 0)

    length_gap = bigrams(caption) - bigrams(references)
    penalty = jnp.exp(-(length_gap**2) / (2 * _SIGMA**2))
    return similarity.mean(axis=-1) * penalty


def _idf(frequencies: DocumentFrequencies) -> tuple[_NgramTable, Array]:
  # Both logs are rounded the same way, so an n-gram in every image gets an IDF of 0.
  offsets = -np.log(frequencies.counts.astype(float))
  table = _NgramTable.build(frequencies.ngrams, offsets)
  return table, jnp.float32(np.log(float(frequencies.images)))


def _count_references(
  references: References, count_eos: bool
) -> tuple[DocumentFrequencies, list[list[int]], np.ndarray]:
  """Returns document frequencies, and each reference's tokens and [4] TF-IDF norms."""
  end = [EOS] if count_eos else []
  captions = [[*caption, *end] for image in references for caption in image]
  if max(max(caption, default=0) for caption in captions) > _MAX_TOKEN:
    raise UserError(
      f"CIDEr-D on the device takes at most {_MAX_TOKEN:,} distinct words. "
      "Raise data.min_count."
    )
  # Captions are concatenated, since padding would make each as costly as the longest.
  tokens = np.fromiter(itertools.chain.from_iterable(captions), np.uint16)
  caption_of = np.repeat(np.arange(len(captions)), [*map(len, captions)])
  images = len(references)
  image_of = np.repeat(np.arange(images), [len(image) for image in references])
  keys, counts, norms = [], [], []
  for order in range(_MAX_ORDER):
    grams, frequency, norm = _count_ngrams(
      tokens, caption_of, image_of, order, np.log(images)
    )
    keys.append(grams[frequency > 1])
    counts.append(frequency[frequency > 1].astype(np.int32))
    norms.append(norm)
  frequencies = DocumentFrequencies(
    np.concatenate(keys), np.concatenate(counts), np.array(images, np.int32)
  )
  return frequencies, captions, np.stack(norms, axis=1).astype(np.float32)


def _count_ngrams(
  tokens: np.ndarray,
  caption_of: np.ndarray,
  image_of: np.ndarray,
  order: int,
  unseen_idf: float,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
  """Counts the n-grams of length `order` + 1 in the concatenated captions `tokens`.

  Returns the distinct n-grams, their document frequencies, and each caption's norm.
  """
  keys, rows = [np.zeros(0, np.uint64)], [np.zeros(0, int)]
  for start in range(0, len(tokens) - order, _CHUNK):
    part = slice(start, start + _CHUNK + order)
    owners = caption_of[part]
    starts = np.flatnonzero(owners[: len(owners) - order] == owners[order:])
    high, low, is_real = (x[order] for x in _pack_ngrams(tokens[part], np))
    starts = starts[is_real[starts]]
    keys.append(high[starts].astype(np.uint64) << 32 | low[starts])
    rows.append(owners[starts])
  grams, gram_of = np.unique(np.concatenate(keys), return_inverse=True)

  def distinct(owners: np.ndarray, grams: np.ndarray) -> tuple[np.ndarray, ...]:
    pairs, counts = np.unique(owners << 32 | grams, return_counts=True)
    return pairs >> 32, pairs & 0xFFFFFFFF, counts

  row, gram, count = distinct(np.concatenate(rows), gram_of)
  frequency = np.bincount(distinct(image_of[row], gram)[1], minlength=len(grams))
  weights = count * (unseen_idf - np.log(frequency[gram]))
  norms = np.sqrt(np.bincount(row, weights**2, minlength=len(image_of)))
  return grams, frequency, norms


def _pack_ngrams(tokens: A, xp: ModuleType = jnp) -> tuple[A, A, A]:
  """Packs the n-grams that start at each position into two 32-bit integers.

  A token takes 16 bits, and unused slots are 0, so no two n-grams share a key.

  Args:
    tokens: [..., T] ids, padded at the end with 0.
    xp: `jax.numpy` or `numpy`.

  Returns:
    The high halves, the low halves and a mask, each [..., 4, T] for orders 1 to 4.
  """
  length = tokens.shape[-1]
  padding = [(0, 0)] * (tokens.ndim - 1) + [(0, _MAX_ORDER - 1)]
  padded = xp.pad(tokens.astype(np.uint32), padding)
  a, b, c, d = (padded[..., i : i + length] for i in range(_MAX_ORDER))
  ab = a << 16 | b
  none = xp.zeros_like(a)
  high = xp.stack([a << 16, ab, ab, ab], axis=-2)
  low = xp.stack([none, none, c << 16, c << 16 | d], axis=-2)
  return high, low, xp.stack([a, b, c, d], axis=-2) != 0


def _count_occurrences(caption: Array, tokens: Array) -> Array:
  """Returns [4, T] counts of each n-gram of the [T] `caption` in the [L] `tokens`.

  Each position of the caption gets a mask, whose bit j says that `tokens[j]` is the
  same token. An n-gram occurs at j if n masks in a row have the bits j to j + n - 1.
  """
  length, counts = len(caption), jnp.zeros((_MAX_ORDER, len(caption)), jnp.uint32)
  caption = jnp.pad(caption, (0, _MAX_ORDER - 1))

  def add(counts: Array, part: Array) -> tuple[Array, None]:
    is_same = (caption[:, None] == part) & (part != 0)
    same = jnp.sum(is_same << jnp.arange(len(part), dtype=jnp.uint32), axis=-1)
    shifted = (same[n : n + length] >> n for n in range(_MAX_ORDER))
    runs = jnp.stack(list(itertools.accumulate(shifted, operator.and_)))
    return counts + jax.lax.population_count(runs & (2**_STARTS - 1)), None

  firsts = np.arange(0, len(tokens), _STARTS)
  if len(firsts) > _MOST_UNROLLED_MASKS:
    parts = jnp.pad(tokens, (0, _BITS))[firsts[:, None] + np.arange(_BITS)]
    return jax.lax.scan(add, counts, parts)[0].astype(jnp.float32)
  for first in firsts:
    counts, _ = add(counts, tokens[first : first + _BITS])
  return counts.astype(jnp.float32)


def _bucket(high: A, low: A, bits: int) -> A:
  mixed = high * np.uint32(0x9E3779B1)
  mixed = (mixed ^ (mixed >> 15) ^ low) * np.uint32(0x85EBCA6B)
  return ((mixed ^ (mixed >> 13)) * np.uint32(0xC2B2AE35)) >> (32 - bits)
