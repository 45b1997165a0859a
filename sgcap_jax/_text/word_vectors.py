"""Word vectors for graph labels, through gensim."""

import dataclasses
import hashlib
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from sgcap_jax._errors import UserError, some

# Small corpora need more passes: train on about this many words, within bounds.
_WORDS_TO_TRAIN_ON = 3_000_000
_MIN_EPOCHS, _MAX_EPOCHS = 3, 30


@dataclasses.dataclass(frozen=True)
class WordVectors:
  words: list[str]
  vectors: np.ndarray  # [len(words), W]
  mean_norm: float  # of the whole table that these came from

  def for_labels(self, labels: Sequence[str]) -> np.ndarray:
    """[len(labels), W] the mean of each label's known words.

    A label with none (GoogleNews lacks "of") gets a vector drawn from its spelling.
    """
    rows = dict(zip(self.words, self.vectors, strict=True))

    def vector(label: str) -> np.ndarray:
      if known := [rows[word] for word in label.split() if word in rows]:
        return np.mean(known, axis=0)
      seed = np.frombuffer(hashlib.sha256(label.encode()).digest(), "<u4")
      # The legacy generator's stream is frozen, so stored models keep their inputs.
      draw = np.random.RandomState(seed).standard_normal(self.vectors.shape[1])
      return draw * self.mean_norm / np.linalg.norm(draw)

    return np.array([vector(label) for label in labels], np.float32)


def read(path: Path, words: Iterable[str]) -> WordVectors:
  """The given words from a word2vec file (text, or `.bin`) or a GloVe file."""
  from gensim import models, utils

  try:
    with utils.open(str(path), "rb") as file:
      has_header = re.fullmatch(rb"\d+ \d+\s*", file.readline(100)) is not None
    table = models.KeyedVectors.load_word2vec_format(
      str(path),
      binary=has_header and ".bin" in map(str.lower, path.suffixes),
      no_header=not has_header,
    )
  except (OSError, ValueError, EOFError, TypeError) as error:
    raise UserError(
      f"vectors.file: cannot read {path} as word2vec or GloVe vectors "
      f"({error!s:.200}). Text must be UTF-8 without blank lines; a binary file's "
      "name must end in .bin."
    ) from error
  if marked := [word for word in table.index_to_key[:1] if word.startswith("\ufeff")]:
    table.key_to_index[marked[0][1:]] = 0  # The byte-order mark is no part of the word.
  wanted = sorted(set(words))
  kept = [word for word in wanted if word in table]
  if not kept:
    raise UserError(f"vectors.file: {path} has no word of any label: {some(wanted)}.")
  table.fill_norms()
  if not np.isfinite(table.norms).all():
    raise UserError(f"vectors.file: {path} holds numbers that are not finite.")
  return WordVectors(kept, table[kept], float(table.norms.mean()))


def train(sentences: Sequence[Sequence[str]], width: int, seed: int) -> WordVectors:
  """Skip-gram word2vec. One worker, so that it repeats exactly."""
  from gensim import models

  epochs = _WORDS_TO_TRAIN_ON // max(1, sum(map(len, sentences)))
  table = models.Word2Vec(
    sentences,
    vector_size=width,
    sg=1,
    min_count=1,
    epochs=min(max(epochs, _MIN_EPOCHS), _MAX_EPOCHS),
    seed=seed,
    workers=1,
  ).wv
  mean_norm = float(np.linalg.norm(table.vectors, axis=1).mean())
  return WordVectors(list(table.index_to_key), table.vectors, mean_norm)
