"""Measures how much several captions of one image differ from each other."""

import collections
import math
from collections.abc import Sequence

import numpy as np

from sgcap_jax._errors import UserError, some
from sgcap_jax._text.tokenizers import Tokenizer
from sgcap_jax.metrics import _inputs
from sgcap_jax.metrics._inputs import Captions

Ngram = tuple[str, ...]


def diversity(
  results: Captions, references: Captions, *, tokenizer: Tokenizer | None = None
) -> dict[str, float]:
  """Measures the diversity of each image's captions, and gives the means over images.

  Args:
    results: two or more captions by image id.
    references: the true captions by image id, by which self-CIDEr weighs n-grams.
    tokenizer: by default `UnicodeTokenizer`.

  Returns:
    `Div_1` and `Div_2`: the distinct words, and bigrams, over the number of words
    (Shetty et al. 2017). `self_CIDEr`: -log_m(sqrt(l_1) / sum_i sqrt(l_i)), for the
    eigenvalues l of the m captions' CIDEr with each other (Wang and Chan 2019). It is 0
    for m copies, and 1 for captions of four words or more that share none.

  Example:
    results = {1: ["a dog runs", "a dog sits"], 2: ["a cat", "one black cat"]}
    print(metrics.diversity(results, {1: "a dog is running", 2: "the black cat"}))
  """
  split = _inputs.tokenizer_or_default(tokenizer).split
  several = _inputs.caption_lists(results)
  if few := [i for i, texts in several.items() if len(texts) < 2]:
    raise UserError(f"Diversity needs two captions of each image, unlike {some(few)}.")
  frequencies = collections.Counter[Ngram]()
  for texts in _inputs.references_of(references, several).values():
    truths = map(split, texts)
    frequencies.update({x for y in truths for n in range(1, 5) for x in _ngrams(y, n)})
  rows = []
  for texts in several.values():
    captions = [*map(split, texts)]
    words = max(1, sum(map(len, captions)))
    distinct = ({x for y in captions for x in _ngrams(y, n)} for n in (1, 2))
    self_cider = _self_cider(captions, frequencies, len(several))
    rows.append([*(len(x) / words for x in distinct), self_cider])
  div_1, div_2, self_cider = np.mean(rows, 0).tolist()
  return {"Div_1": div_1, "Div_2": div_2, "self_CIDEr": self_cider}


def _ngrams(words: Sequence[str], n: int) -> list[Ngram]:
  return list(zip(*(words[i:] for i in range(n)), strict=False))


def _self_cider(
  captions: Sequence[Sequence[str]],
  frequencies: collections.Counter[Ngram],
  images: int,
) -> float:
  kernel = np.zeros((len(captions),) * 2)
  for n in range(1, 5):
    counts = [collections.Counter(_ngrams(words, n)) for words in captions]
    rarity = {x: math.log(images / max(1, frequencies[x])) for y in counts for x in y}
    vectors = np.array([[y[x] * idf for x, idf in rarity.items()] for y in counts])
    vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    kernel += vectors @ vectors.T
  roots = np.sqrt(np.linalg.eigvalsh(kernel).round(12).clip(0))
  return math.log(roots.sum() / roots[-1], len(captions)) if roots[-1] else 0.0
