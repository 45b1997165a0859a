"""Draws a focus for each training caption, from what that caption states."""

import array
import base64
import functools
import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from etils.epath import Path

from sgcap_jax._text.focus import FocusWords
from sgcap_jax._text.tuples import caption_tuples
from sgcap_jax._text.vocabulary import Vocabulary
from sgcap_jax.data._store import digests

_log = logging.getLogger(__name__)
_VERSION = 3  # of the cache. Raise it when `caption_tuples` changes.
_TRIPLE_WEIGHT = 4  # against an object's 1, so that about two focuses in three are one


class Stated(NamedTuple):
  """The objects and triples of captions."""

  names: list[str]  # the first is empty
  rows: np.ndarray  # [M, 4] a caption's position, and then its three parts' in `names`

  @classmethod
  def of(cls, captions: Sequence[str]) -> "Stated":
    """An attribute goes before its object: "red car"."""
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
  def cached(cls, captions: Sequence[str], data_dir: Path) -> "Stated":
    def compute() -> tuple[list[str], str]:
      _log.info("Finding what each of %d training captions states.", len(captions))
      names, rows = cls.of(captions)
      return names, base64.b64encode(rows.tobytes()).decode()

    key = "stated", _VERSION, digests.of_value(captions)
    names, rows = digests.remembered(data_dir, key, compute)
    return cls(names, np.frombuffer(base64.b64decode(rows), "<i4").reshape(-1, 4))


class Focuses:
  """Gives a share of the captions a focus, drawn anew in each epoch.

  Args:
    stated: by these captions. What has an end outside the vocabulary is left out.
    captions: how many there are.
    words: the vocabulary.
    share: of the captions that state anything.
    seed: with the epoch and a caption's position, it decides the draw.
  """

  def __init__(
    self, stated: Stated, captions: int, words: Vocabulary, share: float, seed: int
  ) -> None:
    encoder = FocusWords(words)
    ends, predicates = (
      np.stack([encoder._part(name.split(), is_predicate) for name in stated.names])
      for is_predicate in (False, True)
    )
    self._parts = np.stack([ends, predicates, ends])  # [3, names, L, F]
    is_usable = ends[:, -1, 0] != 0
    is_usable[0] = True
    rows = stated.rows[is_usable[stated.rows[:, 1::2]].all(axis=1)]
    self._names = np.vstack([rows[:, 1:], np.zeros(3, np.int32)])  # The last is none.
    weights = np.where(rows[:, 2] == 0, 1, _TRIPLE_WEIGHT)
    self._ends = np.cumsum(weights)
    self._totals = np.bincount(rows[:, 0], weights, captions + 1)
    self._share, self._seed = share, seed
    self._drawn = functools.lru_cache(4)(self._draw)

  def load(self, positions: np.ndarray, epochs: np.ndarray) -> np.ndarray:
    """The [B, K, 3, L, F] focuses of [B, K] captions in [B] epochs; -1 has none."""
    chosen = np.empty_like(positions)
    for epoch in np.unique(epochs).tolist():
      chosen[epochs == epoch] = self._drawn(epoch)[positions[epochs == epoch]]
    return self._parts[np.arange(3), self._names[chosen]]

  def _draw(self, epoch: int) -> np.ndarray:
    """Each caption's row of `_names`."""
    totals = self._totals
    coin, point = np.random.default_rng([self._seed, epoch]).random((2, len(totals)))
    places = np.cumsum(totals) - totals + np.floor(point * totals)
    rows = np.searchsorted(self._ends, places, side="right")
    return np.where((coin < self._share) & (totals > 0), rows, -1)
