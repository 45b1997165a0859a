"""Samples a focus for each training caption: one object or triple that it mentions."""

import array
import base64
import functools
import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from etils.epath import Path

from sgcap_jax._text.focus import word_forms
from sgcap_jax._text.subwords import Subwords
from sgcap_jax._text.tuples import caption_tuples
from sgcap_jax._text.vocabulary import Vocabulary
from sgcap_jax.data._store import digests

_log = logging.getLogger(__name__)
_CACHE_VERSION = 3  # Increase it when `caption_tuples` or `Excerpts.find` changes.
# A triple is this many times as likely to be sampled as an object. About 2/3 of the
# samples are then triples.
_TRIPLE_WEIGHT = 4


class CaptionTuples(NamedTuple):
  """The objects and triples that a list of captions mention, encoded as integers."""

  names: list[str]  # the distinct nouns and predicates; index 0 is "", for padding
  rows: np.ndarray  # [M, 4] a caption's index, then three indices into `names`

  @classmethod
  def parse(cls, captions: Sequence[str]) -> "CaptionTuples":
    """Parses the captions. An attribute is put before its object, as in "red car"."""
    names, rows = {"": 0}, array.array("i")
    for position, caption in enumerate(captions):
      for parts in caption_tuples(caption):
        if len(parts) == 2 and parts[1].isalpha():
          parts = (f"{parts[1]} {parts[0]}",)
        if len(parts) != 2:
          ids = (names.setdefault(x, len(names)) for x in (*parts, "", "")[:3])
          rows.extend([position, *ids])
    return cls(list(names), np.array(rows, "<i4").reshape(-1, 4))

  @classmethod
  def cached(cls, captions: Sequence[str], data_dir: Path) -> "CaptionTuples":
    def compute() -> CaptionTuples:
      _log.info("Finding the objects and triples of %d captions.", len(captions))
      return cls.parse(captions)

    names, numbers = remembered_table(data_dir, "stated", captions, compute)
    return cls(names, numbers.reshape(-1, 4))


def remembered_table(
  data_dir: Path,
  kind: str,
  inputs: object,
  compute: Callable[[], tuple[list[str], np.ndarray]],
) -> tuple[list[str], np.ndarray]:
  """Caches the names and the rows that `compute` makes of `inputs`. Rows come flat."""

  def as_json() -> tuple[list[str], str]:
    names, rows = compute()
    return names, base64.b64encode(rows.astype("<i4").tobytes()).decode()

  key = kind, _CACHE_VERSION, digests.of_value(inputs)
  names, rows = digests.remembered(data_dir, key, as_json)
  return names, np.frombuffer(base64.b64decode(rows), "<i4")


class Focuses:
  """Samples a caption's focus, an object or triple that it mentions, in each epoch.

  Args:
    tuples: the captions' objects and triples. Those with unknown nouns are dropped.
    count: the number of captions.
    words: the vocabulary, or a pretrained captioner's sub-words.
    share: the probability that a caption gets a focus, if it has any candidate.
    seed: determines the samples, together with the epoch and the caption's index.
  """

  def __init__(
    self, tuples: CaptionTuples, count: int, words: Vocabulary, share: float, seed: int
  ) -> None:
    self._encode, is_usable = _encoder(tuples.names, words)
    rows = tuples.rows
    self._tuples = np.vstack([rows[:, 1:], np.zeros(3, np.int32)])  # -1 means no focus.
    weights = np.where(rows[:, 2] == 0, 1, _TRIPLE_WEIGHT)
    weights *= is_usable[rows[:, 1::2]].all(axis=1)
    self._cumulative_weights = np.cumsum(weights)
    self._caption_weights = np.bincount(rows[:, 0], weights, count + 1)
    self._share, self._seed = share, seed
    self._drawn = functools.lru_cache(4)(self._draw)

  def load(self, positions: np.ndarray, epochs: np.ndarray) -> np.ndarray:
    """Returns the word ids of the object or triple sampled for each caption.

    `positions` is [B, K] caption indices, with -1 for padding. `epochs` is [B], each
    image's epoch. The result is [B, K, 3, L, F]: subject, predicate and object, each
    with L words in F inflected forms. With sub-words it is [B, K, F] tokens.
    """
    return self.encode(self.choose(positions, epochs))

  def choose(self, positions: np.ndarray, epochs: np.ndarray) -> np.ndarray:
    """Returns the [B, K] rows of the tuples that `load` samples, with -1 for none."""
    chosen = np.empty_like(positions)
    for epoch in np.unique(epochs).tolist():
      chosen[epochs == epoch] = self._drawn(epoch)[positions[epochs == epoch]]
    return chosen

  def encode(self, rows: np.ndarray) -> np.ndarray:
    """Encodes [B, K] rows of the tuples as focuses."""
    return self._encode(self._tuples[rows])

  def _draw(self, epoch: int) -> np.ndarray:
    """Samples each caption's row of the tuples, or -1."""
    totals = self._caption_weights
    coin, point = np.random.default_rng([self._seed, epoch]).random((2, len(totals)))
    places = np.cumsum(totals) - totals + np.floor(point * totals)
    rows = np.searchsorted(self._cumulative_weights, places, side="right")
    return np.where((totals > 0) & (coin < self._share), rows, -1)


def _encoder(
  names: Sequence[str], words: Vocabulary
) -> tuple[Callable[[np.ndarray], np.ndarray], np.ndarray]:
  """Returns the function that encodes [B, K, 3] indices into `names` as focuses.

  It also marks the names that the vocabulary can say as nouns.
  """
  if isinstance(words, Subwords):

    def as_text(tuples: np.ndarray) -> np.ndarray:
      parts = ([names[i] for i in row if i] for row in tuples.reshape(-1, 3))
      return words.focuses(parts).reshape(*tuples.shape[:2], -1)

    return as_text, np.ones(len(names), bool)
  forms = word_forms(words)
  nouns, predicates = (
    np.stack([forms.encode_part(x.split(), is_predicate) for x in names])
    for is_predicate in (False, True)
  )
  parts = np.stack([nouns, predicates, nouns])  # [3, names, L, F]
  is_usable = nouns[:, -1, 0] != 0
  is_usable[0] = True
  return lambda tuples: parts[np.arange(3), tuples], is_usable
