"""Recall of triples (Xu et al. 2017), and mean recall (Chen et al. 2019)."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from sgcap_jax import _boxes
from sgcap_jax.structs import SceneGraph

CUTOFFS = (20, 50, 100)
_MISSED = np.iinfo(np.int32).max
_MATCH_IOU = 0.5


def ranks(truth: SceneGraph, predicted: SceneGraph) -> Array:
  """Returns, for each true triple, the index of the first predicted triple to match.

  A match needs all three labels, and IoU >= 0.5 for both boxes. A miss gets `_MISSED`.
  """
  same = truth.labels[:, None] == predicted.labels
  same &= _boxes.iou(truth.boxes[:, None], predicted.boxes) >= _MATCH_IOU
  matches = same[truth.pairs[:, None], predicted.pairs].all(axis=-1)
  matches &= truth.predicates[:, None] == predicted.predicates
  matches &= truth.relation_mask[:, None] & predicted.relation_mask
  return jnp.where(matches.any(axis=1), matches.argmax(axis=1), _MISSED)


class Recall:
  """Accumulates scene-graph recall over images. `num_predicates` includes "none"."""

  def __init__(self, num_predicates: int) -> None:
    # Column 0, the unused predicate "none", holds the recall over all predicates.
    self._recalls = np.zeros((len(CUTOFFS), num_predicates))
    self._images = np.zeros(num_predicates, int)

  def add(self, places: np.ndarray, predicates: np.ndarray) -> None:
    """Adds one image. `places` has the rank at which each true triple was predicted."""
    belongs = predicates[:, None] == np.arange(len(self._images))
    belongs[:, 0] = True
    hits = places < np.array(CUTOFFS)[:, None]
    totals = belongs.sum(axis=0)
    self._recalls += hits.astype(float) @ belongs / np.maximum(totals, 1)
    self._images += totals > 0

  def scores(self) -> dict[str, float]:
    """Returns R@K and mR@K. In mR@K, a predicate that no image has counts as 0."""
    means = self._recalls / np.maximum(self._images, 1)
    kinds = {"R": means[:, 0], "mR": means[:, 1:].mean(axis=1)}
    return {
      f"{kind}@{cutoff}": float(value)
      for kind, values in kinds.items()
      for cutoff, value in zip(CUTOFFS, values, strict=True)
    }
