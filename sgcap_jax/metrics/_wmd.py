"""Word Mover's Distance as a caption metric (Kilickaya et al. 2017), through gensim."""

import math

from etils.epath import Path

from sgcap_jax._errors import UnavailableError
from sgcap_jax._text import word_vectors
from sgcap_jax._text.english import STOP_WORDS
from sgcap_jax.metrics._measures import Measure, Tokenized


def measure(references: Tokenized, results: Tokenized, file: Path | None) -> Measure:
  """Scores exp(-d), where d is the Word Mover's Distance to the nearest reference.

  Vectors keep their lengths. Normalised ones would hold every score above exp(-2).
  """
  if file is None:
    raise UnavailableError("it needs word vectors: --vectors, or evaluate.vectors")
  from gensim import models

  texts = (x for side in (references, results) for own in side.values() for x in own)
  wanted = {word for text in texts for word in text.split()} - STOP_WORDS
  rows, vectors = word_vectors.read_rows(file, wanted, first=1)
  if not rows:
    raise UnavailableError(f"{file} has no word of these captions")
  table = models.KeyedVectors(vectors.shape[1])
  table.add_vectors(list(rows), vectors[list(rows.values())])

  def similarity(*texts: str) -> float:
    a, b = ([word for word in text.split() if word in rows] for text in texts)
    if not (a and b):
      return 0.0
    distance = table.wmdistance(a, b, norm=False)
    # gensim gives infinity if all the words have one vector.
    return math.exp(-distance) if math.isfinite(distance) else 1.0

  scores = [max(similarity(*results[i], x) for x in references[i]) for i in results]
  return Measure.mean("WMD", scores)
