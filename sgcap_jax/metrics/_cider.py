"""CIDEr-D (Vedantam et al. 2015) on token ids, exact and on the device."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from sgcap_jax._errors import UserError
from sgcap_jax._text.vocabulary import EOS, PAD
from sgcap_jax.metrics import _ngrams

_SIGMA = 6
_CHUNK = 2**18  # tokens whose n-grams are unpacked at a time
References: TypeAlias = Sequence[Sequence[Sequence[int]]]


class DocumentFrequencies(NamedTuple):
  """In how many images' captions each n-gram occurs: all that CIDEr-D's weights need.

  Attributes:
    ngrams: [G] those of two images or more, as uint64 with 16 bits for each word id.
    counts: [G] images.
    images: [] how many there are in all.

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
    return _survey(references, count_eos=True)[0]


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

  _references: Array  # [I, R, L] padded with PAD
  _norms: Array  # [I, R, 4] |w_r|
  _counts: Array  # [I] references
  _idf: _ngrams.NgramTable  # less `_unseen_idf`, for n-grams of two images or more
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
    frequencies, captions, norms = _survey(references, count_eos)
    tokens = np.zeros((len(captions), max(1, *map(len, captions))), np.uint16)
    for row, caption in zip(tokens, captions, strict=True):
      row[: len(caption)] = caption
    counts = np.array([len(image) for image in references])

    def by_image(rows: np.ndarray) -> Array:
      padded = np.zeros((len(counts), counts.max(), rows.shape[1]), rows.dtype)
      padded[np.arange(counts.max()) < counts[:, None]] = rows
      return jnp.asarray(padded)

    per_image = by_image(tokens), by_image(norms), jnp.asarray(counts)
    return cls(*per_image, *_idf(frequencies), count_eos)

  @classmethod
  def from_frequencies(cls, frequencies: DocumentFrequencies) -> "CiderD":
    """Makes one without references, for `pairwise` alone. It counts EOS as a word."""
    none = jnp.zeros((0, 0, 0), jnp.uint16), jnp.zeros((0, 0, 4)), jnp.zeros(0, int)
    return cls(*none, *_idf(frequencies), True)

  @property
  def ngrams(self) -> int:
    """How many n-grams have a stored weight: those of two images or more."""
    return len(self._idf.values) - self._idf.window

  def __call__(self, captions: Array, images: Array) -> Array:
    """Returns [B, K] scores.

    Args:
      captions: [B, K, T] word ids, then EOS, then PAD.
      images: [B] each image's index in the references.
    """
    compare = jax.vmap(jax.vmap(self._similarities, in_axes=(0, None, None)))
    found = compare(
      self._words(captions), self._references[images], self._norms[images]
    )
    return 10 * found.sum(axis=-1) / jnp.maximum(self._counts[images, None], 1)

  def pairwise(self, captions: Array, references: Array) -> Array:
    """Returns the [B, K, N] score of each caption against each other caption alone.

    Args:
      captions: [B, K, T] word ids, then EOS, then PAD.
      references: [B, N, L] likewise.
    """
    captions, references = self._words(captions), self._words(references)
    norms = jax.vmap(jax.vmap(lambda x: self._weigh(x)[2]))(references)

    def compare(one_of_each: Array) -> Array:
      return jax.vmap(self._similarities)(one_of_each, references, norms)

    # A few at a time, as each compares all its positions with all of theirs.
    return 10 * jax.lax.map(compare, captions.swapaxes(0, 1), batch_size=8).swapaxes(
      0, 1
    )

  def _words(self, captions: Array) -> Array:
    return captions if self._count_eos else jnp.where(captions == EOS, PAD, captions)

  def _weigh(self, caption: Array) -> tuple[Array, Array, Array]:
    """Returns the [4, T] counts and squared idf of a caption's n-grams, and [4] |w|."""
    high, low, is_real = _ngrams.pack(caption)
    own = _ngrams.occurrences(caption, caption)
    idf = jnp.where(is_real, self._unseen_idf + self._idf.get(high, low), 0)
    return own, idf**2, jnp.sqrt(jnp.sum(own * idf**2, axis=-1))

  def _similarities(
    self, caption: Array, references: Array, reference_norms: Array
  ) -> Array:
    """Returns the [R] similarities of one [T] caption to [R, L] references."""
    # Sums run over positions, so each term is divided by its n-gram's own count.
    own, idf_squared, norm = self._weigh(caption)
    theirs = jax.vmap(functools.partial(_ngrams.occurrences, caption))(references)
    clipped = jnp.minimum(own, theirs) * theirs / jnp.maximum(own, 1)
    overlap = jnp.sum(clipped * idf_squared, axis=-1)  # [R, 4]
    norms = norm * reference_norms
    similarity = overlap / jnp.where(norms > 0, norms, 1)

    def bigrams(tokens: Array) -> Array:
      return jnp.maximum(jnp.sum(tokens != PAD, axis=-1) - 1, 0)

    penalty = jnp.exp(
      -((bigrams(caption) - bigrams(references)) ** 2) / (2 * _SIGMA**2)
    )
    return similarity.mean(axis=-1) * penalty


def _idf(frequencies: DocumentFrequencies) -> tuple[_ngrams.NgramTable, Array]:
  # Rounded as the device will add them, so an n-gram of every image weighs exactly 0.
  offsets = -np.log(frequencies.counts.astype(float))
  table = _ngrams.NgramTable.build(frequencies.ngrams, offsets)
  return table, jnp.float32(np.log(float(frequencies.images)))


def _survey(
  references: References, count_eos: bool
) -> tuple[DocumentFrequencies, list[list[int]], np.ndarray]:
  """Returns the frequencies, and every caption's tokens and [4] norms."""
  end = [EOS] if count_eos else []
  captions = [[*caption, *end] for image in references for caption in image]
  if max(max(caption, default=0) for caption in captions) > _ngrams.MAX_TOKEN:
    raise UserError(
      f"CIDEr-D on the device takes at most {_ngrams.MAX_TOKEN:,} distinct words. "
      "Raise data.min_count."
    )
  # End to end, since padding would make every caption as costly as the longest.
  tokens = np.fromiter(itertools.chain.from_iterable(captions), np.uint16)
  caption_of = np.repeat(np.arange(len(captions)), [*map(len, captions)])
  images = len(references)
  image_of = np.repeat(np.arange(images), [len(image) for image in references])
  keys, counts, norms = [], [], []
  for order in range(_ngrams.MAX_ORDER):
    grams, frequency, norm = _count(tokens, caption_of, image_of, order, np.log(images))
    keys.append(grams[frequency > 1])
    counts.append(frequency[frequency > 1].astype(np.int32))
    norms.append(norm)
  frequencies = DocumentFrequencies(
    np.concatenate(keys), np.concatenate(counts), np.array(images, np.int32)
  )
  return frequencies, captions, np.stack(norms, axis=1).astype(np.float32)


def _count(
  tokens: np.ndarray,
  caption_of: np.ndarray,
  image_of: np.ndarray,
  order: int,
  unseen_idf: float,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
  """Returns one order's distinct n-grams, their df, and each caption's norm |w|."""
  keys, rows = [np.zeros(0, np.uint64)], [np.zeros(0, int)]
  for start in range(0, len(tokens) - order, _CHUNK):
    part = slice(start, start + _CHUNK + order)
    owners = caption_of[part]
    starts = np.flatnonzero(owners[: len(owners) - order] == owners[order:])
    high, low, is_real = (x[order] for x in _ngrams.pack(tokens[part], np))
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
  return (
    grams,
    frequency,
    np.sqrt(np.bincount(row, weights**2, minlength=len(image_of))),
  )
