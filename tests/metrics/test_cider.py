"""CIDEr-D on the device against pycocoevalcap."""

import jax
import numpy as np
import pytest
from pycocoevalcap.cider.cider import Cider

from sgcap_jax import UserError
from sgcap_jax._pipeline.captioning import assembly
from sgcap_jax._text.tokenizers import PtbTokenizer
from sgcap_jax._text.vocabulary import EOS, Vocabulary
from sgcap_jax.data._captions import captions
from sgcap_jax.data._captions.formats import coco
from sgcap_jax.metrics import CiderD, _cider


def on_device(candidates, references, count_eos=False, room=None):
  cider = CiderD.from_references(references, count_eos)
  tokens = np.zeros(
    (len(candidates), 1, room or max(map(len, candidates)) + 1), np.int32
  )
  for row, caption in zip(tokens[:, 0], candidates, strict=True):
    row[: len(caption) + 1] = [*caption, EOS][: len(row)]
  scores = jax.jit(CiderD.__call__)(cider, tokens, np.arange(len(tokens)))
  return np.asarray(scores)[:, 0]


def official(candidates, references):
  def text(caption):
    return " ".join(map(str, caption))

  truths = {i: [*map(text, image)] for i, image in enumerate(references)}
  results = {i: [text(caption)] for i, caption in enumerate(candidates)}
  return Cider().compute_score(truths, results)[1]


def encoded(candidates, references):
  tokenize = PtbTokenizer().split
  texts = [*candidates, *(text for image in references for text in image)]
  words = Vocabulary.count((word for text in texts for word in tokenize(text)), 1)
  return (
    [words.encode(tokenize(text)) for text in candidates],
    [[words.encode(tokenize(text)) for text in image] for image in references],
  )


def random_corpus(seed):
  """Few words, so that n-grams repeat; ids up to the largest; empty captions."""
  rng = np.random.default_rng(seed)
  words = [65535, *rng.integers(4, 65535, rng.integers(1, 9))]

  def caption():
    return rng.choice(words, rng.integers(14)).tolist()

  references = [[caption() for _ in range(rng.integers(1, 7))] for _ in range(30)]
  return [
    image[0] if rng.random() < 0.2 else caption() for image in references
  ], references


def test_known_values():
  corpus = encoded(
    ["a man riding a red bike", "dog dog"],
    [
      ["a man riding a bike", "a man rides a red bike"],
      ["a dog on a sofa", "the dog sleeps"],
    ],
  )
  np.testing.assert_allclose(on_device(*corpus), [5.109566, 0.674310], atol=2e-6)


@pytest.mark.parametrize("longest", [29, 30, 32, 33, 70, 700])
def test_long_captions_score_as_in_pycocoevalcap(longest):
  """N-grams are counted in words of 32 bits, and may lie across two."""
  rng = np.random.default_rng(longest)
  captions = [
    [rng.integers(4, 12, n).tolist() for n in (longest, longest - 2, 5)]
    for _ in range(6)
  ]
  corpus = [[4, *image[0][3:]] for image in captions], captions
  np.testing.assert_allclose(on_device(*corpus), official(*corpus), atol=1e-5, rtol=0)


@pytest.mark.parametrize("seed", range(5))
def test_random_captions_score_as_in_pycocoevalcap(seed):
  corpus = random_corpus(seed)
  np.testing.assert_allclose(on_device(*corpus), official(*corpus), atol=1e-5, rtol=0)


@pytest.mark.parametrize("images", [1, 3, 7])
def test_n_grams_of_every_image_weigh_nothing(images):
  corpus = [[4, 5]] * images, [[[4, 5], [4, 5, 6 + i]] for i in range(images)]
  np.testing.assert_allclose(on_device(*corpus), official(*corpus), atol=1e-5)


def test_the_reward_counts_eos_as_a_word_unless_the_sample_was_cut():
  candidates, references = random_corpus(0)
  expected = official(
    [[*caption, EOS][:8] for caption in candidates],
    [[[*caption, EOS] for caption in image] for image in references],
  )
  found = on_device(candidates, references, count_eos=True, room=8)
  np.testing.assert_allclose(found, expected, atol=1e-5, rtol=0)


def test_real_captions_score_as_in_pycocoevalcap(real_data):
  folder = real_data / "metric_checks" / "karpathy_test"
  results = coco.read_results(folder / "er_san_vis.json")
  truths = captions.read_references(folder / "captions_val2014.json")
  corpus = encoded(results.values(), [truths[image_id] for image_id in results])
  np.testing.assert_allclose(on_device(*corpus), official(*corpus), atol=1e-5, rtol=0)


def test_the_table_finds_its_own_keys_and_no_others():
  rng = np.random.default_rng(0)
  keys = rng.permutation(np.unique(rng.integers(1, 2**64, 40_000, np.uint64)))
  values = rng.random(20_000, np.float32)
  table = _cider._NgramTable.build(keys[:20_000], values)
  found = table.get((keys >> 32).astype(np.uint32), keys.astype(np.uint32))
  np.testing.assert_array_equal(found, np.pad(values, (0, len(keys) - 20_000)))


def test_too_many_words_are_refused():
  with pytest.raises(UserError, match="65,535"):
    CiderD.from_references([[[65536]]])


@pytest.mark.parametrize("images", [5, 6])
def test_validations_batches_give_the_mean_over_all_images(monkeypatch, images):
  monkeypatch.setattr(assembly, "_SCORED_AT_ONCE", 4)
  captions = np.random.default_rng(0).integers(4, 8, (images, 3, 6))
  cider = CiderD.from_references(captions[:, 1:].tolist(), count_eos=False)
  score = jax.jit(CiderD.__call__)
  expected = score(cider, captions[:, :1], np.arange(images))
  assert np.ptp(expected) > 0.1
  mean = assembly._mean_score(score, cider, captions[:, 0])
  assert mean == pytest.approx(expected.mean())
