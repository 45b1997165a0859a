"""Word vectors for graph labels: read from a file, or trained by gensim."""

import dataclasses
import hashlib
from collections.abc import Iterable, Sequence

import numpy as np
from etils.epath import Path

from sgcap_jax._errors import UserError, some
from sgcap_jax._text import vector_files

# Small corpora need more passes: train on about this many words, within bounds.
_WORDS_TO_TRAIN_ON = 3_000_000
_MIN_EPOCHS, _MAX_EPOCHS = 3, 30
# With fewer words than this in all, the vectors hardly leave one shared direction.
_FEWEST_WORDS, _MAX_EPOCHS_FOR_FEWEST = 500_000, 1000
_ROWS_FOR_NORM = 10_000


@dataclasses.dataclass(frozen=True)
class WordVectors:
  """Some rows of a table of word vectors."""

  words: list[str]
  vectors: np.ndarray  # [len(words), W]
  mean_norm: float  # of the first rows of the table that these came from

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


def read(path: Path, words: Iterable[str], key: str = "vectors.file") -> WordVectors:
  """Reads these words from the word2vec or GloVe file that the setting `key` names."""
  wanted = sorted(set(words))
  rows, vectors = vector_files.read(path, wanted, _ROWS_FOR_NORM)
  if not rows:
    raise UserError(f"{key}: {path} has no word of any label: {some(wanted)}.")
  return WordVectors(list(rows), vectors[list(rows.values())], _mean_norm(vectors))


def _mean_norm(vectors: np.ndarray) -> float:
  return float(np.linalg.norm(vectors[:_ROWS_FOR_NORM], axis=1).mean())


def train(sentences: Sequence[Sequence[str]], width: int, seed: int) -> WordVectors:
  """Trains skip-gram word2vec, with one worker so that it repeats exactly."""
  from gensim import models

  words = max(1, sum(map(len, sentences)))
  epochs = min(max(_WORDS_TO_TRAIN_ON // words, _MIN_EPOCHS), _MAX_EPOCHS)
  table = models.Word2Vec(
    sentences,
    vector_size=width,
    sg=1,
    min_count=1,
    epochs=max(epochs, min(_FEWEST_WORDS // words, _MAX_EPOCHS_FOR_FEWEST)),
    seed=seed,
    workers=1,
  ).wv
  return WordVectors(list(table.index_to_key), table.vectors, _mean_norm(table.vectors))
