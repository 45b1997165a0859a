"""Makes a scene graph of a caption's tuples, where the detector finds their boxes."""

from collections.abc import Callable, Sequence

import numpy as np
import scipy

from sgcap_jax import _boxes
from sgcap_jax._pipeline.sources.owl_boxes import GAIN, SHIFT
from sgcap_jax._text import english
from sgcap_jax._text.tuples import Tuple, caption_tuples
from sgcap_jax.data._graphs.graphs import MOST_ATTRIBUTES
from sgcap_jax.data._records import Graph
from sgcap_jax.vision import OwlBoxes

_SAME_BOX = 0.7  # Two nouns do not get boxes with a higher IoU.
_NESTED = 0.6  # Nor does one noun get two boxes that share this much of the smaller.
_SIZE_WEIGHT = 0.5  # A caption's man is more likely the large one than one behind him.
_MOST_OF_A_PLURAL = 4
_FURTHER_MARGIN = 1.0  # A plural's further boxes are within so many logits of its best.


def nouns(caption: str) -> list[str]:
  """Lists the labels of the objects that a caption states."""
  return [english.as_label(x[0]) for x in caption_tuples(caption) if len(x) == 1]


def stated_graph(
  caption: str, boxes: OwlBoxes, query: Callable[[str], np.ndarray], threshold: float
) -> Graph:
  """Returns the caption's objects that have a box, with their attributes and relations.

  Args:
    caption: of the photograph.
    boxes: the detector's, in that photograph.
    query: gives the detector's query for one of the caption's `nouns`.
    threshold: the least score of an object.
  """
  tuples = caption_tuples(caption)
  logits = {
    x[0]: np.asarray(boxes.logits(query(english.as_label(x[0]))[None]))[:, 0]
    for x in tuples
    if len(x) == 1
  }
  all_boxes, objects = np.asarray(boxes.boxes), list[tuple[str, int, float]]()
  for noun in sorted(logits, key=lambda x: -logits[x].max()):
    scores = scipy.special.expit(GAIN * logits[noun] + SHIFT)
    is_free = (scores >= threshold) & (_boxes.area(all_boxes) > 0)
    for _, row, _ in objects:
      is_free &= np.asarray(_boxes.iou(all_boxes, all_boxes[row])) <= _SAME_BOX
    rows = _best_boxes(all_boxes, logits[noun], is_free, _count(noun, tuples))
    objects += [(noun, row, scores[row]) for row in rows]

  def places(noun: str) -> list[int]:
    return [i for i, (other, _, _) in enumerate(objects) if other == noun]

  kept = all_boxes[[row for _, row, _ in objects]].reshape(-1, 4)
  centres = kept.reshape(-1, 2, 2).mean(axis=1)
  relations = [
    (s, predicate, min(others, key=lambda o: abs(centres[o] - centres[s]).sum()))
    for subject, predicate, target in (x for x in tuples if len(x) == 3)
    for s in places(subject)
    if (others := [o for o in places(target) if o != s])
  ]
  graph = Graph.certain(
    [english.as_label(noun) for noun, _, _ in objects],
    kept,
    relations,
    [_attributes(noun, tuples) for noun, _, _ in objects],
  )
  graph.object_scores[:] = [score for _, _, score in objects]
  graph.relation_scores[:] = graph.object_scores[graph.pairs].min(axis=1)
  return graph


def _best_boxes(
  boxes: np.ndarray, logits: np.ndarray, is_free: np.ndarray, count: int
) -> list[int]:
  """Picks up to `count` free boxes, of different objects, best first."""
  rows: list[int] = []
  areas = _boxes.area(boxes)
  logits = logits + _SIZE_WEIGHT * np.log(np.maximum(areas, 1e-9))
  while is_free.any() and len(rows) < count:
    rows.append(row := int(np.where(is_free, logits, -np.inf).argmax()))
    shared = np.asarray(_boxes.intersection(boxes, boxes[row]))
    is_free = is_free & (shared <= _NESTED * np.minimum(areas, areas[row]))
    is_free &= logits >= logits[rows[0]] - _FURTHER_MARGIN
  return rows


def _count(noun: str, tuples: Sequence[Tuple]) -> int:
  """Returns the most boxes of a noun: one, the number that counts it, or a few."""
  counts = (int(x[1]) for x in tuples if x[:-1] == (noun,) and x[1].isdecimal())
  return next(counts, _MOST_OF_A_PLURAL) if english.is_plural(noun) else 1


def _attributes(noun: str, tuples: Sequence[Tuple]) -> list[str]:
  """Lists a noun's attributes, without those that count it."""
  stated = (x[1] for x in tuples if x[:-1] == (noun,))
  return [x for x in stated if not x.isdecimal() and x != "group of"][:MOST_ATTRIBUTES]
