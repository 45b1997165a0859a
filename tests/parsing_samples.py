"""Small inputs for parsers, and box arithmetic in plain Python."""

import itertools

import jax
import numpy as np

from sgcap_jax.structs import Candidates, SceneGraph

CLASSES, PREDICATES = 5, 4


def iou(a, b):
  width = max(0, min(a[2], b[2]) - max(a[0], b[0]))
  height = max(0, min(a[3], b[3]) - max(a[1], b[1]))
  areas = sum((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b))
  return width * height / (areas - width * height)


def random_boxes(seed, count):
  corners = np.sort(0.9 * np.random.default_rng(seed).random((count, 2, 2)), axis=1)
  return (corners.reshape(-1, 4) + np.array([0, 0, 0.1, 0.1])).astype(np.float32)


def truth_of(labels, boxes, triples, pad=0):
  """A graph from (subject, predicate, object) triples. Its padding is not zeros."""
  rows = np.array([*triples, *[(1, 1, 0)] * pad], np.int32).reshape(-1, 3)
  graph = SceneGraph(
    labels=np.array([*labels, *[1] * pad]),
    boxes=np.float32([*boxes, *[[0.6, 0, 0.9, 0.3]] * pad]),
    object_mask=np.arange(len(labels) + pad) < len(labels),
    pairs=rows[:, ::2],
    predicates=rows[:, 1],
    relation_mask=np.arange(len(rows)) < len(triples),
  )
  return jax.device_put(graph)


def candidates(objects=4, pad=0):
  """The first objects, and their pairs, are the same whatever the padding."""
  rng, every = np.random.default_rng(0), range(objects + pad)
  pairs = np.array(sorted(itertools.permutations(every, 2), key=max))
  asked = Candidates(
    features=rng.random((5, 6, 3)),
    boxes=random_boxes(0, 12)[every],
    labels=rng.integers(CLASSES, size=12)[every],
    scores=rng.random(12)[every],
    object_mask=np.array(every) < objects,
    pairs=pairs,
    pair_mask=pairs.max(axis=1) < objects,
  )
  return jax.device_put(asked)
