"""CHAIR, the diversity of several captions, and the tuples of graphs."""

import math

import numpy as np
import pytest
import runs
from pycocoevalcap.cider.cider_scorer import CiderScorer

from sgcap_jax import UserError, data, metrics
from sgcap_jax._pipeline.captioning import grounding
from sgcap_jax.data._batches.batching import StoredExample
from sgcap_jax.metrics import _chair


@pytest.mark.parametrize(
  ("caption", "classes"),
  [
    ("Two women eat hot dogs.", ["person", "hot dog"]),
    ("a baby elephant and a baby", ["elephant", "person"]),
    ("buses by the train tracks", ["bus"]),
    ("teddy bears, knives and wine glasses", ["teddy bear", "knife", "wine glass"]),
    ("a dog's frisbees", ["dog", "frisbee"]),
  ],
)
def test_the_classes_that_a_caption_names(caption, classes):
  assert _chair.classes_named(caption) == classes


def test_chair_counts_captions_and_mentions():
  results = {1: "a man and a dog and a puppy", 2: "a cat on a sofa", 3: "the sky"}
  references = {1: "a person", 2: ["a kitten", "an animal"], 3: "a kite"}
  found = metrics.chair(results, references, {1: [], 2: ["couch"], 3: []})
  assert found == {"CHAIRs": 1 / 3, "CHAIRi": 2 / 5}
  with pytest.raises(UserError, match="no entry for images 3"):
    metrics.chair(results, references, {1: [], 2: []})


def stored(name, caption, graph=None):
  return StoredExample(name, [caption], [caption], graph, None, name)


def test_a_run_has_chair_where_cocos_instances_cover_its_images(real_data):
  root = real_data / "specimens/coco2017"
  content = runs.read(root / "annotations/instances_val2017.json")
  examples = [stored(x["file_name"], "it is there") for x in content["images"]]
  people = {x["image_id"] for x in content["annotations"] if x["category_id"] == 1}
  captions = {x.image_id: "a man" for x in examples}
  share = pytest.approx(1 - len(people) / len(examples))
  assert 0 < len(people) < len(examples)
  assert grounding.scores(examples, captions, root) == dict(CHAIRs=share, CHAIRi=share)
  assert grounding.scores([*examples, stored("new.jpg", "it is")], captions, root) == {}


def test_a_graphs_tuples_are_matched_in_their_base_forms():
  relations = [("dogs", "sitting on", "sofa"), ("lamp", "near", "sofa")]
  graph = data.Graph.from_relations(["dogs", "sofa", "lamp"], relations)
  example = stored("a", "a dog sits on a sofa in a room with a door", graph)
  assert grounding.scores([example], {}, None)["graph_tuples"] == {
    "objects": {"precision": 2 / 3, "recall": 2 / 4},
    "triples": {"precision": 1 / 2, "recall": 1 / 3},
  }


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
