"""Tests what the images whose regions are hidden teach."""

import dataclasses

import numpy as np
import pytest

from sgcap_jax import data
from sgcap_jax._text.vocabulary import EOS
from sgcap_jax.data._batches.batching import Batches, StoredExample
from sgcap_jax.data._batches.focuses import CaptionTuples, Focuses
from sgcap_jax.data._batches.graph_only import Excerpts, GraphOnly


def graph_of(*names, pairs=()):
  labels = [name.split()[-1] for name in names]
  relations = [(subject, "near", target) for subject, target in pairs]
  graph = data.Graph.certain(labels, np.zeros((len(names), 4)), relations)
  return dataclasses.replace(graph, attributes=[name.split()[:-1] for name in names])


def excerpts_of(caption, *names, pairs=()):
  graph = graph_of(*names, pairs=pairs)
  excerpts = Excerpts.find(CaptionTuples.parse([caption]), [caption], [graph])
  return {
    ", ".join(excerpts.names[i] for i in focus if i): " ".join(caption.split()[:length])
    for _, *focus, length in excerpts.rows
  }


def test_a_caption_stops_short_of_the_first_noun_that_nothing_accounts_for():
  caption = "two men riding horses on a beach near a pier"
  assert excerpts_of(caption, "man") == {
    "horses": "two men riding horses",
    "men, ride, horses": "two men riding horses",
    "horses, on, beach": "two men riding horses on a beach",
  }
  for pairs, end in [([], "horses"), ([(0, 1)], "beach"), ([(0, 1), (2, 1)], "pier")]:
    excerpts = excerpts_of(caption, "man", "beach", "pier", pairs=pairs)
    assert excerpts["men, ride, horses"].endswith(end)


def test_a_focus_has_the_adjectives_that_the_graph_lacks():
  caption = "a brown dog on a red sofa"
  assert "brown dog, on, red sofa" in excerpts_of(caption)
  assert "dog, on, red sofa" in excerpts_of(caption, "brown dog", "blue sofa")


@pytest.mark.parametrize(
  ("caption", "expected"),
  [
    ("a cat is sleeping", {"cat": "a cat is sleeping"}),
    ("a cat on a sofa", {"cat, on, sofa": "a cat on a sofa"}),  # not "a cat"
    ("a cat in a box of toys", {}),  # not "a cat in a box"
    ("a cat on a man 's lap", {}),
    ("a plate of food", {}),  # It does not say (food, on, plate) in that order.
    ("", {}),
  ],
)
def test_no_excerpt_is_a_fragment(caption, expected):
  assert excerpts_of(caption) == expected


def test_the_cache_notices_another_graph(tmp_path):
  captions = ["a dog on a sofa in a room"]
  stated = CaptionTuples.parse(captions)
  for pairs in ([], [(0, 1)], []):
    graph = graph_of("dog", "room", pairs=pairs)
    cached = Excerpts.cached(stated, captions, [graph], tmp_path)
    np.testing.assert_equal(cached, Excerpts.find(stated, captions, [graph]))


def test_a_marked_image_has_only_excerpts_and_the_others_stay_whole():
  images = [["a plate of food", "a dog on a sofa by a lamp"], ["a plate of food"]]
  captions, graph = [text for texts in images for text in texts], graph_of("dog")
  words = data.Vocabulary(sorted({*" ".join(captions).split()}))
  examples = [StoredExample("", texts, texts, graph, None) for texts in images]
  sizes = dict(max_length=10, max_objects=1, max_relations=1)
  stated = CaptionTuples.parse(captions)
  whole = Batches(examples, None, words=words, labels=words, **sizes)
  whole = whole.with_focuses(Focuses(stated, 3, words, 0.3, seed=0))
  excerpts = Excerpts.find(stated, captions, [graph] * 3)
  focuses = Focuses(excerpts.focuses, 3, words, 1, seed=0)
  batches = whole.with_graph_only(GraphOnly(2, 0.5, 0, focuses, excerpts.lengths))

  taught = []
  for epoch in range(100):
    batch, plain = (x.load(np.arange(2), epoch) for x in (batches, whole))
    shown = ~batch.graph_only
    assert shown[1]  # None of its captions has an excerpt.
    np.testing.assert_equal(batch.captions[shown], plain.captions[shown])
    np.testing.assert_equal(batch.focus[shown], plain.focus[shown])
    if not shown[0]:
      assert not batch.captions[0, 0].any() and not batch.focus[0, 0].any()
      caption, focus = batch.captions[0, 1], batch.focus[0, 1, :, -1, 0]
      assert caption[caption > 0][-1] == EOS
      said = " ".join(words.tokens[i] for i in focus if i)
      taught.append((said, words.decode(caption)))
  assert 35 < len(taught) < 65
  assert {*taught} == {
    ("sofa", "a dog on a sofa"),
    ("dog on sofa", "a dog on a sofa"),
    ("sofa by lamp", "a dog on a sofa by a lamp"),
  }
