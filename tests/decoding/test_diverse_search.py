"""Diverse beam search and consensus, against plain Python and pycocoevalcap."""

import collections

import equations
import jax
import numpy as np
import pytest
import samples
from pycocoevalcap.cider.cider_scorer import CiderScorer
from samples import unpadded

from sgcap_jax import decoding, metrics
from sgcap_jax._text.vocabulary import BOS, EOS, NUM_SPECIAL, PAD

VOCAB, LENGTH = 12, 5


def diverse_by_hand(rows, groups, size, diversity):
  def log_prob(caption):
    pairs = enumerate(zip((BOS, *caption), caption, strict=False))
    return sum(equations.log_softmax(rows[t, a])[b] for t, (a, b) in pairs)

  def score(caption):
    return log_prob(caption) / ((5 + len(caption)) / 6) ** 0.7

  live, finished = [[()] for _ in range(groups)], [[] for _ in range(groups)]
  for t in range(LENGTH):
    taken = collections.Counter()
    for group in range(groups):
      grown = [(*c, w) for c in live[group] for w in (EOS, *range(NUM_SPECIAL, VOCAB))]
      steered = sorted((log_prob(c) - diversity * taken[c[-1]], c) for c in grown)
      kept = [c for _, c in steered[-size:]]
      taken.update(c[-1] for c in kept)
      finished[group] += [c for c in kept if c[-1] == EOS or t + 1 == LENGTH]
      live[group] = [c for c in kept if c[-1] != EOS]
  found = []
  for own in finished:
    found += sorted(set(own).difference(found), key=score)[-1:]
  return sorted(((score(c), c) for c in found), reverse=True)


@pytest.mark.parametrize(("groups", "size", "diversity"), [(4, 1, 0.4), (3, 2, 1.5)])
def test_diverse_beam_search_agrees_with_plain_python(groups, size, diversity):
  @jax.jit
  def search(rows):
    decoder = decoding.Decoder(samples.Table(VOCAB, LENGTH), {"rows": rows})
    encoded = decoder, decoder.encode(*samples.inputs("", 0))
    options = dict(max_length=LENGTH, beam_size=size, length_penalty=0.7)
    found = decoding.diverse_beam_search(
      *encoded, groups=groups, diversity=diversity, **options
    )
    return *found, decoding.beam_search(*encoded, **options)[0]

  for seed in range(12):
    rows = np.random.default_rng(seed).normal(0, 1.5, (LENGTH, VOCAB, VOCAB))
    tokens, scores, plain = (x[-1] for x in jax.device_get(search(rows.astype("f"))))
    expected = diverse_by_hand(rows, groups, size, diversity)
    expected += [(-np.inf, ())] * (groups - len(expected))
    assert [*map(unpadded, tokens)] == [caption for _, caption in expected]
    np.testing.assert_allclose(scores, [score for score, _ in expected], atol=1e-4)
    assert unpadded(plain) in map(unpadded, tokens)


def official_similarity(corpus):
  """pycocoevalcap's score of one caption against one other, with a corpus's df."""

  def text(tokens):
    return " ".join(map(str, tokens))

  counted = CiderScorer()
  for image in corpus:
    counted += (None, [text([*caption, EOS]) for caption in image])
  counted.compute_doc_freq()

  def similarity(caption, reference):
    scorer = CiderScorer(text(caption), [text(reference)])
    scorer.document_frequency = counted.document_frequency
    scorer.crefs *= len(corpus)  # Their number is its count of images.
    return scorer.compute_cider()[0]

  return similarity


def test_consensus_ranks_by_the_official_cider_against_the_others():
  rng = np.random.default_rng(0)
  corpus = [[rng.integers(4, 11, 6).tolist() for _ in range(2)] for _ in range(12)]
  similarity = official_similarity(corpus)
  cider = metrics.CiderD.from_frequencies(metrics.DocumentFrequencies.of(corpus))
  rank = jax.jit(lambda *captions: decoding.consensus(cider.pairwise, *captions))
  for seed in range(3):
    drawn = samples.captions(seed, rng.integers(2, 8, (2, 11)), 7)
    drawn[:, 5], drawn[:, 0], drawn[0, 7] = drawn[:, 4], drawn[:, 3], PAD
    found = jax.device_get(rank(drawn[:, 2:], drawn[:, :2]))
    for tokens, scores, own in zip(*found, drawn, strict=True):
      expected = {}
      for caption in filter(None, map(unpadded, own)):
        others = [*filter(None, map(unpadded, own[2:]))]
        if caption in others:
          others.remove(caption)
        expected[caption] = np.mean([similarity(caption, other) for other in others])
      count = len(expected)
      ranked = dict(zip(map(unpadded, tokens[:count]), scores, strict=False))
      assert ranked == pytest.approx(expected, abs=1e-5)
      assert (np.diff(scores[:count]) <= 0).all() and scores[0] > scores[count - 1]
      assert (tokens[count:] == PAD).all() and (scores[count:] == -np.inf).all()
