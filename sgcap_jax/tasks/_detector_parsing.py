"""Runs a parser on OWL-ViT's boxes, in place of a backbone's map and proposals."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sgcap_jax import _boxes
from sgcap_jax._pytrees import PyTree
from sgcap_jax.structs import Detected
from sgcap_jax.tasks._parsing import Objects, Parsing
from sgcap_jax.vision import Backbone, Maps, Owl, OwlBoxes

_DUPLICATE_IOU = 0.7
_HEADS = 6  # A box's row starts with its four corners, its shift and its scale.


class DetectorBackbone(Backbone):
  """Presents OWL-ViT's K best boxes as a [1, K, 6 + D] map, to be cached as maps are."""

  @classmethod
  def of(cls, owl: Owl) -> "DetectorBackbone":
    return cls(owl.module, owl.params)

  def __call__(self, pixels: Array | np.ndarray) -> Maps:
    every_box: PyTree = self.module.apply({"params": self.params}, pixels / 255)
    best = jax.vmap(lambda x: x.best(self.module.vit.trained_side))(every_box)
    boxes, embeddings, shifts, scales = best
    columns = boxes, shifts[..., None], scales[..., None], embeddings
    rows = jnp.concatenate(columns, axis=-1)[:, None]
    return Maps(rows, rows)

  def convolutions(self) -> Backbone:
    return self


@dataclasses.dataclass(frozen=True)
class DetectorParsing(Parsing):
  """A parser whose candidates and features are a detector's, queried for its classes.

  An image's `features` are a `Detected`. `frozen` has the classes' [C, D] `queries` in
  place of `proposals`.
  """

  @property
  def finds_objects(self) -> bool:
    return True

  def from_maps(self, frozen: PyTree, maps: Array) -> Detected:
    rows, (mean, deviation) = maps[:, 0], frozen["channels"][:, _HEADS:]
    boxes = OwlBoxes(rows[..., :4], rows[..., _HEADS:], rows[..., 4], rows[..., 5])
    logits, embeddings = boxes.logits(frozen["queries"]), boxes.embeddings - mean
    return Detected(boxes.boxes, embeddings / deviation, logits.max(axis=-1), logits)

  def propose(self, frozen: PyTree, features: PyTree) -> Objects:
    return self.candidates(frozen, features, self.proposal_count)

  def candidates(self, frozen: PyTree, features: PyTree, count: int) -> Objects:
    """Keeps the detector's `count` surest distinct boxes, without labels."""
    kept, mask = _boxes.nms(features.boxes, features.objectness, _DUPLICATE_IOU, count)
    scores = jax.nn.sigmoid(features.objectness[kept])
    return Objects(features.boxes[kept], jnp.zeros(count, jnp.int32), scores, mask)
