"""Word vectors for graph labels, through gensim."""

import dataclasses
import hashlib
import io
import re
import tempfile
from collections.abc import Collection, Iterable, Sequence

import numpy as np
from etils.epath import Path

from sgcap_jax import _files
from sgcap_jax._errors import UserError, some

# Small corpora need more passes: train on about this many words, within bounds.
_WORDS_TO_TRAIN_ON = 3_000_000
_MIN_EPOCHS, _MAX_EPOCHS = 3, 30
_ROWS_FOR_NORM = 10_000


@dataclasses.dataclass(frozen=True)
class WordVectors:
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


def read(path: Path, words: Iterable[str]) -> WordVectors:
  """The given words from a word2vec file (text or binary) or a GloVe file."""
  from gensim import models, utils

  wanted = sorted(set(words))
  try:
    local = _files.local(path)
    with utils.open(str(local), "rb") as file, tempfile.TemporaryDirectory() as folder:
      # word2vec writes both kinds under any name, and gensim cannot tell them apart.
      binary = re.search(rb"[\0-\x08]", file.read(4096)) is not None
      file.seek(0)
      source = local if binary else Path(folder, "needed.txt")
      if not binary:
        source.write_text(_needed_rows(file, set(wanted)), encoding="utf-8")
      table = models.KeyedVectors.load_word2vec_format(str(source), binary=binary)
  except (OSError, ValueError, EOFError) as error:
    raise UserError(
      f"vectors.file: cannot read {path} as word2vec or GloVe vectors: {error!s:.200}. "
      "Text must be UTF-8, with spaces between the numbers."
    ) from error
  kept = [word for word in wanted if word in table]
  if not kept:
    raise UserError(f"vectors.file: {path} has no word of any label: {some(wanted)}.")
  if not np.isfinite(table.vectors.sum()):
    raise UserError(f"vectors.file: {path} holds numbers that are not finite.")
  return WordVectors(kept, table[kept], _mean_norm(table.vectors))


def _needed_rows(file: io.BufferedReader, words: Collection[str]) -> str:
  """A text file's first rows and those of `words`, as clean word2vec text.

  gensim would parse every number, spread a lone one over a whole vector, and pass over
  rows beyond the header's count.
  """
  lines = enumerate(io.TextIOWrapper(file, "utf-8-sig"), 1)
  rows, count, promised, width = [], 0, None, None
  for number, line in lines:
    # Only spaces and tabs divide: some of GloVe's words hold no-break spaces.
    fields = list(filter(None, line.rstrip("\n").replace("\t", " ").split(" ")))
    if not fields:
      continue
    if width is None and len(fields) == 2 and "".join(fields).isdecimal():
      promised, width = map(int, fields)
      continue
    width = width or max(1, len(fields) - 1)
    if len(fields) != width + 1:
      raise ValueError(f"line {number} is not a word and {width} numbers")
    count += 1
    if count <= _ROWS_FOR_NORM or fields[0] in words:
      rows.append(" ".join(fields))
  if not rows or promised not in (None, count):
    raise ValueError(f"it has {count} rows and should have {promised or 'some'}")
  return "\n".join([f"{len(rows)} {width}", *rows])


def _mean_norm(vectors: np.ndarray) -> float:
  return float(np.linalg.norm(vectors[:_ROWS_FOR_NORM], axis=1).mean())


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
  return WordVectors(list(table.index_to_key), table.vectors, _mean_norm(table.vectors))
