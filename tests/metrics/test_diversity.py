"""The diversity of an image's captions."""

import math

import numpy as np
import pytest
from pycocoevalcap.cider.cider_scorer import CiderScorer

from sgcap_jax import UserError, metrics


def test_diversity_at_its_ends():
  references = {1: "x", 2: "y"}
  same = metrics.diversity(dict.fromkeys(references, ["a b c d"] * 3), references)
  assert same == pytest.approx({"Div_1": 4 / 12, "Div_2": 3 / 12, "self_CIDEr": 0})
  apart = dict.fromkeys(references, ("a b c d", "e f g h i"))
  expected = {"Div_1": 1, "Div_2": 7 / 9, "self_CIDEr": 1}
  assert metrics.diversity(apart, references) == pytest.approx(expected)
  with pytest.raises(UserError, match="two captions of each image, unlike 2"):
    metrics.diversity(apart | {2: "a"}, references)


def test_self_cider_follows_the_reference_scorers_similarities():
  """Among captions of one length that repeat no word, CIDEr-D is CIDEr."""
  rng, words = np.random.default_rng(0), [*"abcdefg"]
  texts = [[" ".join(rng.permutation(words)[:5]) for _ in range(3)] for _ in range(6)]
  corpus = CiderScorer()
  for own in texts:
    corpus += (own[0], own[:2])
  corpus.compute_doc_freq()
  kernels = np.zeros((6, 3, 3))
  for a, b in np.ndindex(3, 3):
    scorer = CiderScorer()
    for own in texts:
      scorer += (own[a], [own[b]])
    scorer.document_frequency = corpus.document_frequency
    kernels[:, a, b] = scorer.compute_cider()
  roots = np.sqrt(np.linalg.eigvalsh(kernels).clip(0))
  expected = np.mean(-np.log(roots[:, -1] / roots.sum(axis=1)) / math.log(3))
  found = metrics.diversity(
    dict(enumerate(texts)), {i: x[:2] for i, x in enumerate(texts)}
  )
  assert found["self_CIDEr"] == pytest.approx(expected)
