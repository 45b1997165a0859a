"""Runs a parser on OWL-ViT's boxes, in place of a backbone's map and proposals."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from sgcap_jax import _boxes
from sgcap_jax._pytrees import Params, PyTree
from sgcap_jax.models._naming import AnnotatedNames
from sgcap_jax.structs import Detected, GraphBatch, Parse, SceneGraph, Totals
from sgcap_jax.tasks._parsing import Objects, Parsing
from sgcap_jax.vision import Backbone, Maps, Owl, OwlBoxes

# Annotators draw several boxes around one thing, under several names. So only boxes
# that are nearly the same are merged.
_DUPLICATE_IOU = 0.85
_MATCH_IOU = 0.5
_HEADS = 6  # A box's row starts with its four corners, its shift and its scale.


class DetectorBackbone(Backbone):
  """Presents OWL-ViT's K best boxes as a [1, K, 6 + D] map, so that they are cached."""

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

  An image's `features` are a `Detected`. `frozen` has the classes' [C, D] `queries`
  too, and its `proposals` are the parameters of `AnnotatedNames`, once that is trained.
  """

  @property
  def finds_objects(self) -> bool:
    return True

  def from_maps(self, frozen: PyTree, maps: Array) -> Detected:
    rows, (mean, deviation) = maps[:, 0], frozen["channels"][:, _HEADS:]
    boxes = OwlBoxes(rows[..., :4], rows[..., _HEADS:], rows[..., 4], rows[..., 5])
    logits, embeddings = boxes.logits(frozen["queries"]), boxes.embeddings - mean
    detected = Detected(
      boxes.boxes, embeddings / deviation, logits.max(axis=-1), logits
    )
    if "proposals" not in frozen:
      return detected
    logits = _corrected(frozen["proposals"], detected)
    return dataclasses.replace(detected, objectness=logits.max(-1), class_logits=logits)

  def propose(self, frozen: PyTree, features: PyTree) -> Objects:
    return self.candidates(frozen, features, self.proposal_count)

  def candidates(self, frozen: PyTree, features: PyTree, count: int) -> Objects:
    """Keeps the detector's `count` surest distinct boxes, with their labels."""
    kept, mask = _boxes.nms(features.boxes, features.objectness, _DUPLICATE_IOU, count)
    labels = features.class_logits[kept].argmax(axis=1) + 1
    scores = jax.nn.sigmoid(features.objectness[kept])
    return Objects(features.boxes[kept], labels, scores, mask)

  def detect(
    self, params: Params, frozen: PyTree, features: PyTree
  ) -> tuple[Objects, Parse]:
    """Parses the detector's `max_objects` best objects, with its labels and scores."""
    objects = self.candidates(frozen, features, self.max_objects)
    return self.without_repeats(objects), self.parse(params, features, objects)


def _corrected(params: Params, detected: Detected) -> PyTree:
  """Applies `AnnotatedNames` to a batch, which gives [B, K, C] logits."""
  return jax.vmap(lambda x: AnnotatedNames().apply({"params": params}, x))(detected)


@dataclasses.dataclass
class DetectorProposals:
  """The task that teaches a detector's boxes the names that annotators would give them.

  The loss is binary cross-entropy over boxes and classes. A box has a class if it
  overlaps a true box of that class by an IoU of 0.5.

  Attributes:
    parsing: has the detector's boxes.
    constants: `frozen`, as `DetectorParsing` describes it, without `proposals`.
  """

  parsing: Parsing
  constants: PyTree
  score_name = "recall of the true boxes with their classes"

  def init(self, key: Array, features: Detected) -> Params:
    return AnnotatedNames().init(key, features)["params"]

  def loss(
    self, params: Params, constants: PyTree, batch: GraphBatch, key: Array, epoch: Array
  ) -> dict[str, Totals]:
    """Returns `loss`, counted in images."""
    detected = self.parsing.batch_features(constants, batch)
    logits, truth = _corrected(params, detected), batch.graph
    classes = jax.nn.one_hot(truth.labels - 1, logits.shape[-1])  # [B, N, C]
    targets = jnp.minimum(jax.vmap(_matches)(detected.boxes, truth) @ classes, 1)
    losses = optax.sigmoid_binary_cross_entropy(logits, targets)
    return {"loss": Totals(losses.sum(), jnp.int32(len(logits)))}

  def predict(self, params: Params, constants: PyTree, batch: GraphBatch) -> Array:
    """Returns the [B] share of true boxes that a box matches, by its best class."""

    def recall(detected: Detected, truth: SceneGraph) -> Array:
      assert detected.class_logits is not None
      is_named = detected.class_logits.argmax(axis=1)[:, None] + 1 == truth.labels
      is_found = (_matches(detected.boxes, truth) & is_named).any(axis=0)
      return is_found.sum() / jnp.maximum(truth.object_mask.sum(), 1)

    frozen = {**constants, "proposals": params}
    return jax.vmap(recall)(self.parsing.batch_features(frozen, batch), batch.graph)

  def score(self, predictions: np.ndarray) -> float:
    """Returns the mean recall over the images."""
    return float(predictions.mean())


def _matches(boxes: Array, truth: SceneGraph) -> Array:
  """Marks the [K, N] pairs of a detected box and a true one that it stands for."""
  return (_boxes.iou(boxes[:, None], truth.boxes) >= _MATCH_IOU) & truth.object_mask
