"""Trains the proposal network on a frozen backbone (Ren et al. 2015)."""

from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from sgcap_jax import _boxes
from sgcap_jax._pytrees import Params, PyTree
from sgcap_jax.structs import GraphBatch, SceneGraph, Totals
from sgcap_jax.tasks._parsing import Parsing
from sgcap_jax.tasks._subsampling import masked_mean, subsample
from sgcap_jax.tasks._task import example_keys
from sgcap_jax.vision._proposals import AnchorScores

_POSITIVE_IOU, _NEGATIVE_IOU, _RECALL_IOU = 0.7, 0.3, 0.5
_SMOOTH_BELOW = 1 / 9  # The anchors' box loss is quadratic below this error.


def label_anchors(
  anchors: np.ndarray, truth: SceneGraph, border_anchors: bool = False
) -> tuple[Array, Array, Array]:
  """Returns [A] masks of positive and negative anchors, and their nearest true boxes.

  An anchor that crosses the border is neither, unless `border_anchors` is set.
  """
  inside: PyTree = ((anchors >= -1e-6) & (anchors <= 1 + 1e-6)).all(1) | border_anchors
  overlap = _boxes.iou(anchors[:, None], truth.boxes)
  overlap *= inside[:, None] & truth.object_mask
  is_best = (overlap >= overlap.max(axis=0) - 1e-6) & (overlap > 0)
  positive = is_best.any(axis=1) | (overlap.max(axis=1) >= _POSITIVE_IOU)
  negative = inside & ~positive & (overlap.max(axis=1) < _NEGATIVE_IOU)
  return positive, negative, truth.boxes[overlap.argmax(axis=1)]


def anchor_loss(
  scored: AnchorScores,
  truth: SceneGraph,
  key: Array,
  count: int,
  border_anchors: bool = False,
) -> Array:
  """Averages over sampled anchors the cross-entropy plus, if positive, smooth L1."""
  positive, negative, nearest = label_anchors(scored.anchors, truth, border_anchors)
  drawn, mask = subsample(key, positive, negative, count)
  positive, anchors = positive[drawn], jnp.asarray(scored.anchors)[drawn]
  class_loss = optax.softmax_cross_entropy_with_integer_labels(
    scored.logits[drawn], positive.astype(jnp.int32)
  )
  errors = scored.deltas[drawn] - _boxes.encode(nearest[drawn], anchors)
  box_loss = optax.huber_loss(errors, delta=_SMOOTH_BELOW).sum(axis=1) / _SMOOTH_BELOW
  return masked_mean(class_loss + positive * box_loss, mask)


class Proposals:
  """The task that trains a parser's region proposal network (Ren et al. 2015).

  The loss is the mean over sampled anchors of the cross-entropy of object against
  background plus, on positive anchors, the smooth L1 loss of the box. It is validated
  on recall: the share of true boxes that a candidate overlaps with an IoU of 0.5.

  Args:
    parsing: has the proposal network, whose parameters are trained.
    frozen: the `backbone` and its `channels`, as `Parsing` describes them.
    anchors: how many are sampled from each image, at most half of them positive.
    border_anchors: whether to learn from those that cross the image's border too.
  """

  score_name = "recall of the true boxes"

  def __init__(
    self, parsing: Parsing, frozen: PyTree, anchors: int, border_anchors: bool = False
  ) -> None:
    self._parsing = parsing
    self._anchors, self._border_anchors = anchors, border_anchors
    self.constants = frozen

  def loss(
    self, params: Params, constants: PyTree, batch: GraphBatch, key: Array, epoch: Array
  ) -> dict[str, Totals]:
    """Returns `loss`, counted in images."""
    network = self._parsing.proposals
    assert network is not None

    def image_loss(features: Array, truth: SceneGraph, key: Array) -> Array:
      scored = cast(AnchorScores, network.apply({"params": params}, features))
      return anchor_loss(scored, truth, key, self._anchors, self._border_anchors)

    features = self._parsing.batch_features(constants, batch)
    losses = jax.vmap(image_loss)(features, batch.graph, example_keys(key, batch.index))
    return {"loss": Totals(losses.sum(), jnp.int32(losses.shape[0]))}

  def predict(self, params: Params, constants: PyTree, batch: GraphBatch) -> Array:
    """Returns the [B] recall of each image's true boxes."""
    parsing = self._parsing

    def recall(features: Array, truth: SceneGraph) -> Array:
      objects = parsing.candidates({"proposals": params}, features, parsing.max_objects)
      overlap = _boxes.iou(truth.boxes[:, None], objects.boxes) * objects.mask
      return masked_mean(overlap.max(1) >= _RECALL_IOU, truth.object_mask)

    return jax.vmap(recall)(parsing.batch_features(constants, batch), batch.graph)

  def score(self, predictions: np.ndarray) -> float:
    """Returns the mean recall over the images."""
    return float(predictions.mean())
