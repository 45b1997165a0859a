"""What a grounder learns from captions, on the boxes of a made-up detector."""

import functools
import types
import zlib

import numpy as np
import pytest
from etils.epath import Path

from sgcap_jax import UserError, data, vision
from sgcap_jax._pipeline.prepare import fit_grounder
from sgcap_jax._pipeline.runs.grounder import Grounder
from sgcap_jax._pipeline.sources.grounded import GroundedGraphs
from sgcap_jax._pipeline.sources.owl_boxes import boxes_to_record
from sgcap_jax._pipeline.sources.source import Inputs
from sgcap_jax.data._graphs import weak_labels
from sgcap_jax.data._records import graph_from_record
from sgcap_jax.structs import Totals

WIDTH, BOXES, IMAGES = 128, 8, 150
SOFA, ON_SOFA = [0.1, 0.5, 0.7, 0.95], [0.2, 0.3, 0.4, 0.6]
FAR = [0.8, 0.05, 0.98, 0.3]


@functools.cache
def vector(word):
  x = np.random.default_rng(zlib.crc32(word.encode())).standard_normal(WIDTH)
  return x / np.linalg.norm(x)


def embed(labels):
  return np.array([vector(label) for label in labels], np.float32)


def detected(rng, *objects):
  """Each object is a box, and the words whose queries it is near."""
  boxes = np.tile(np.float32([0, 0, 0.05, 0.05]), (BOXES, 1))
  embeddings = rng.normal(0, 0.01, (BOXES, WIDTH))
  for row, (box, words) in enumerate(objects):
    boxes[row] = np.add(box, rng.uniform(-0.01, 0.01, 4))
    embeddings[row] += sum(weight * vector(word) for word, weight in words.items())
  shifts, scales = np.full((2, BOXES), [[-0.65], [12]], np.float32)
  return vision.OwlBoxes(boxes, embeddings.astype(np.float32), shifts, scales)


def pet(kind, colour):
  """The detector is a little surer of "animal" than of the kind."""
  return {kind: 0.55, "animal": 0.58, colour: 0.3}


@pytest.fixture(scope="module")
def grounder(lengthy):
  """A pet is on a sofa, and another is far off. One caption in ten says "animal"."""
  rng, images, stated = np.random.default_rng(0), [], []
  for number in range(IMAGES):
    kind, other = rng.permutation(["dog", "cat"])
    colour = rng.choice(["black", "white"])
    far = pet(rng.choice([kind, other]), "grey")
    images.append(
      detected(
        rng,
        (FAR, far),
        (SOFA, {"sofa": 0.6}),
        (ON_SOFA, {**pet(kind, colour), kind: 0.57}),
      )
    )
    captions = [
      f"A {colour} {kind} is sitting on a sofa.",
      f"The {kind} sits on the sofa.",
    ]
    stated.append(
      weak_labels.stated(captions + ["An animal on a sofa."] * (number % 5 == 0))
    )
  wholes = rng.normal(size=(IMAGES, 4)).astype(np.float32)
  examples = fit_grounder.TrainingImages(
    stated, np.arange(IMAGES) % 3, wholes, images.__getitem__
  )
  return fit_grounder.fit(examples, embed, 0.67, {})


def graph_of(grounder, *objects, fold=None):
  limits = dict(source="grounded", max_objects=12, max_relations=16, attributes=True)
  sources = types.SimpleNamespace(
    graphs=types.SimpleNamespace(limits=(12, 16), **limits),
    detector=types.SimpleNamespace(threshold=0.67),
  )
  boxes = boxes_to_record(detected(np.random.default_rng(1), *objects))
  source = GroundedGraphs(sources, None, None, grounder)
  (record,) = source([Inputs(None, boxes, np.zeros(4))], [fold])
  return graph_from_record(record)


def test_boxes_get_the_captions_names_colours_and_relations(grounder):
  nearly = np.add(ON_SOFA, 0.02)
  graph = graph_of(
    grounder,
    *[(ON_SOFA, pet("dog", "white")), (nearly, {"animal": 0.6}), (SOFA, {"sofa": 0.6})],
    *[(FAR, pet("dog", "black")), ([0.8, 0.7, 0.9, 0.9], {"cat": 0.25})],
  )
  assert sorted(graph.labels) == ["dog", "dog", "sofa"]
  assert graph.triples() == [("dog", "sit on", "sofa")]
  near = graph.pairs[0, 0]
  np.testing.assert_allclose(graph.boxes[near], ON_SOFA, atol=0.02)
  colours = {
    i == near: graph.attributes[i] for i, x in enumerate(graph.labels) if x == "dog"
  }
  assert colours == {True: ["white"], False: ["black"]}
  assert grounder.synonyms["animal"][0] in ("cat", "dog")


def test_a_box_that_many_nouns_fit_is_less_sure(grounder):
  def score(words):
    (only,) = graph_of(grounder, (SOFA, words)).object_scores
    return only

  assert score({"sofa": 0.6}) > score({"sofa": 0.6, "dog": 0.55, "cat": 0.55})


def test_a_pet_beside_the_sofa_is_not_on_it(grounder):
  beside = [0.72, 0.4, 0.92, 0.7]
  graph = graph_of(grounder, (beside, pet("dog", "white")), (SOFA, {"sofa": 0.6}))
  assert sorted(graph.labels) == ["dog", "sofa"] and graph.triples() == []


@pytest.mark.parametrize(
  ("predicate", "subjects"), [("ride", [2]), ("ride on", [2]), ("on", [2, 1])]
)
def test_a_horse_has_one_rider(predicate, subjects):
  sources = types.SimpleNamespace(
    graphs=None, detector=types.SimpleNamespace(threshold=0)
  )
  source = GroundedGraphs(
    sources, None, None, types.SimpleNamespace(predicates=[predicate])
  )
  objects = types.SimpleNamespace(
    boxes=np.array([SOFA, ON_SOFA, ON_SOFA]), labels=[1, 2, 2]
  )
  triples = np.array([[1, 0], [2, 0]]), np.zeros(2, int), np.array([0.7, 0.8])
  assert [x[0] for x in source._relations(objects, triples)] == subjects


def test_an_image_without_objects_has_an_empty_graph(grounder):
  assert graph_of(grounder).labels == []


def test_each_fold_has_its_own_networks_and_a_file_keeps_them(grounder, tmp_path):
  objects = (ON_SOFA, pet("cat", "black")), (SOFA, {"sofa": 0.6})
  (file := Path(tmp_path) / "grounder").write_bytes(grounder.to_bytes())
  first, second = (graph_of(grounder, *objects, fold=n).relation_scores for n in (0, 1))
  assert first != second
  assert graph_of(Grounder.read(file), *objects, fold=0).relation_scores == first
  file.write_bytes(file.read_bytes()[:-9])
  with pytest.raises(UserError, match="Restore it"):
    Grounder.read(file)


def test_no_network_sees_the_images_of_its_fold():
  folds = np.arange(30) % 3

  class Recorder:
    constants = ()

    def loss(self, params, constants, batch, key, epoch):
      return {"loss": Totals((params * batch).sum(), np.int32(1))}

  def init(fold, batch):
    return np.zeros(30, np.float32)

  recipe = fit_grounder._Recipe(4, 4, 2, 1, 0.1, 0)
  trained = fit_grounder._fit_folds(
    "", Recorder(), init, lambda rows: np.eye(30)[rows].sum(0), folds, recipe
  )
  np.testing.assert_array_equal(trained != 0, folds != np.arange(3)[:, None])


def test_a_stated_triple_goes_to_the_pair_that_touches():
  boxes = [FAR, SOFA, ON_SOFA]
  objects = data.Graph.from_relations(["dog", "sofa", "dog"], boxes=boxes)
  logits = np.array([[0, -6, -0.5], [-6, 0, -6], [-1, -6, -1.2]])
  stated = weak_labels.stated(
    ["A black puppy on a sofa.", "A puppy near a lamp in the day."]
  )
  matched = weak_labels.match(
    stated, objects, logits, {"dog": 0, "sofa": 1, "puppy": 2}
  )
  assert ("day",) not in stated
  assert matched.graph.pairs.tolist() == [[2, 1]] and matched.graph.predicates == ["on"]
  assert matched.attributes[matched.objects["puppy"]] == {"black": 0.5}


def test_captions_without_nouns_are_refused():
  examples = fit_grounder.TrainingImages([{}], np.zeros(1), np.zeros((1, 4)), None)
  with pytest.raises(UserError, match="name no object"):
    fit_grounder.fit(examples, embed, 0.5, {})


@pytest.mark.parametrize(
  ("examples", "expected"),
  [(68, (16, 100)), (300, (18, 100)), (3200, (32, 600))],
)
def test_few_examples_make_smaller_batches_and_not_more_epochs(examples, expected):
  assert fit_grounder._RELATIONS.fitted(examples) == expected
