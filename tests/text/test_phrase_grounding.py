"""A caption's phrases find the objects that they name."""

import pytest

from sgcap_jax._text import grounding

LABELS = ["dog", "man", "dog", "tennis racket", "grass", "dog"]
ATTRIBUTES = [["black"], [], ["brown"], [], ["green"], []]


@pytest.mark.parametrize(
  ("caption", "expected"),
  [
    ("a dog on the green grass", [("a dog", 0), ("the green grass", 4)]),
    ("a brown dog and a black dog", [("a brown dog", 2), ("a black dog", 0)]),
    ("a dog next to a dog", [("a dog", 0), ("a dog", 2)]),
    ("two dogs with a cat", [("two dogs", 0), ("two dogs", 2)]),
    ("a group of dogs", [("dogs", 0), ("dogs", 2), ("dogs", 5)]),
    ("a black and white dog", [("a black and white dog", 0)]),
    ("a person holding a racket", [("a person", 1), ("a racket", 3)]),
    ("a man and a person", [("a man", 1)]),
    ("a man without a dog", [("a man", 1)]),
    ("a hot dog on a plate", []),
    ("", []),
  ],
)
def test_phrases_and_their_objects(caption, expected):
  assert grounding.ground(caption, LABELS, ATTRIBUTES, {"person": ["man"]}) == expected


def test_a_graph_without_objects_grounds_nothing():
  assert grounding.ground("a dog", [], [], {}) == []


def test_a_caption_may_have_capitals_punctuation_and_possessives():
  caption = "A man's hat lies on a sofa. The Dog, too."
  assert grounding.ground(caption, ["dog", "sofa", "man"], [[]] * 3, {}) == [
    ("A man's", 2),
    ("a sofa", 1),
    ("The Dog", 0),
  ]


def test_an_attribute_inside_a_label_tells_objects_apart():
  labels = ["red circle", "green circle"]
  assert grounding.ground("a green circle", labels, [(), ()], {}) == [
    ("a green circle", 1)
  ]
