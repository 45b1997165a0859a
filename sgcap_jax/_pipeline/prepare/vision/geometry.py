"""Relations from the geometry of boxes alone."""

import dataclasses

import numpy as np

from sgcap_jax import _boxes
from sgcap_jax.data._records import Graph

_INSIDE_SHARE, _OVERLAP_IOU = 0.9, 0.5
_DIRECTIONS = np.array([["left of", "right of"], ["above", "below"]])


def relate(objects: Graph) -> Graph:
  """Gives each two objects one relation, whose subject is the smaller.

  It is `overlapping` if the boxes are much the same, `inside` if the subject nearly
  is, and otherwise its main direction. Sure objects that are close score highest.
  """
  boxes, area = objects.boxes, _boxes.area(objects.boxes)
  pairs = np.argsort(area, kind="stable")[np.transpose(np.triu_indices(len(area), 1))]
  (a, b), (area_a, area_b) = boxes[pairs.T], area[pairs.T]
  sides = np.minimum(a[:, 2:], b[:, 2:]) - np.maximum(a[:, :2], b[:, :2])
  shared, gap = sides.clip(0).prod(axis=1), np.linalg.norm(sides.clip(max=0), axis=1)
  offset = a[:, :2] + a[:, 2:] - b[:, :2] - b[:, 2:]
  axis = np.abs(offset).argmax(axis=1)
  is_past = offset[np.arange(len(pairs)), axis] > 0
  predicates = np.select(
    [
      shared > _OVERLAP_IOU * (area_a + area_b - shared),
      shared > _INSIDE_SHARE * area_a,
    ],
    ["overlapping", "inside"],
    _DIRECTIONS[axis, is_past.astype(int)],
  )
  scores = objects.object_scores[pairs].prod(axis=1) * np.exp(-gap)
  return dataclasses.replace(
    objects,
    pairs=pairs.astype(np.int32),
    predicates=predicates.tolist(),
    relation_scores=scores.astype(np.float32),
  )
