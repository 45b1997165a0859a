"""Graphs of a caption's own tuples, on boxes whose logits the tests choose."""

import numpy as np

from sgcap_jax._pipeline.sources.stated_graphs import stated_graph
from sgcap_jax.vision import OwlBoxes

NOUNS = ["dog", "sofa", "cat", "man", "woman"]


def graph_of(caption, *detections):
  """Each detection is a box, and its logits by noun."""
  boxes, logits = zip(*detections, strict=True)
  embeddings = np.array([[x.get(noun, -9.0) for noun in NOUNS] for x in logits])
  count = len(boxes)
  seen = OwlBoxes(np.array(boxes), embeddings, np.zeros(count), np.ones(count))
  return stated_graph(caption, seen, lambda x: np.eye(len(NOUNS))[NOUNS.index(x)], 0.1)


LEFT, RIGHT, LOW = (0, 0, 0.3, 0.5), (0.6, 0, 1, 0.5), (0, 0.4, 1, 1)


def test_what_the_detector_does_not_find_is_left_out_with_its_relations():
  caption = "A brown dog next to a cat on a sofa."
  graph = graph_of(caption, (LEFT, {"dog": -1}), (LOW, {"sofa": -2}))
  assert graph.labels == ["dog", "sofa"] and graph.attributes[0] == ["brown"]
  np.testing.assert_allclose(graph.boxes, [LEFT, LOW])
  assert not graph.triples()
  graph = graph_of(caption, (LEFT, {"dog": -1}), (RIGHT, {"cat": -2}))
  assert graph.triples() == [("dog", "next to", "cat")]
  assert graph.relation_scores[0] == graph.object_scores[1] < graph.object_scores[0]


def test_a_plural_gets_a_box_for_each_object_and_a_singular_one():
  part = (0, 0, 0.2, 0.3)
  dogs = [(LEFT, {"dog": -1}), (part, {"dog": -1.1}), (RIGHT, {"dog": -1.2})]
  graph = graph_of("Two dogs on a sofa.", *dogs, (LOW, {"sofa": -2}))
  np.testing.assert_allclose(graph.boxes, [LEFT, RIGHT, LOW])
  assert graph.triples() == [("dog", "on", "sofa")] * 2 and not any(graph.attributes)
  assert graph_of("A dog.", *dogs).labels == ["dog"]


def test_the_man_in_front_is_preferred_to_a_surer_one_far_behind():
  far = (0.9, 0, 1, 0.1)
  graph = graph_of("A man.", (far, {"man": -1}), (LOW, {"man": -2}))
  np.testing.assert_allclose(graph.boxes, [LOW])


def test_an_object_has_no_more_attributes_than_a_captioner_takes_back():
  graph = graph_of("A large old red white blue dog.", (LEFT, {"dog": -1}))
  assert graph.attributes == [["large", "old", "red", "white"]]


def test_a_box_has_one_name():
  both = {"man": -1, "woman": -1.5}
  graph = graph_of("A woman and a man.", (LEFT, both), (RIGHT, {"woman": -2}))
  assert graph.labels == ["man", "woman"]
  np.testing.assert_allclose(graph.boxes, [LEFT, RIGHT])


def test_a_caption_without_objects_has_an_empty_graph():
  assert not graph_of("Собака.", (LEFT, {"dog": -1})).labels
