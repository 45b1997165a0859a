"""Trains the proposal network on a frozen backbone (Ren et al. 2015)."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from sgcap_jax import _boxes
from sgcap_jax._pytrees import Params, PyTree
from sgcap_jax.structs import GraphBatch, SceneGraph, Totals
from sgcap_jax.tasks import _subsampling
from sgcap_jax.tasks._parsing import Parsing
from sgcap_jax.tasks._task import example_keys
from sgcap_jax.vision._proposals import AnchorScores

_POSITIVE_IOU, _NEGATIVE_IOU, _FOUND_IOU = 0.7, 0.3, 0.5
_SMOOTH_BELOW = 1 / 9


def label_anchors(
  anchors: PyTree, truth: SceneGraph, border_anchors: bool = False
) -> tuple[Array, Array, Array]:
  """[A] masks of positive and negative anchors, and the [A, 4] nearest true boxes.

  An anchor that crosses the border is neither, unless `border_anchors` is set.
  """
  inside = ((anchors >= -1e-6) & (anchors <= 1 + 1e-6)).all(axis=1) | border_anchors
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
  """The mean over sampled anchors of cross-entropy plus, if positive, smooth L1."""
  positive, negative, nearest = label_anchors(scored.anchors, truth, border_anchors)
  drawn, mask = _subsampling.draw(key, positive, negative, count)
  positive, anchors = positive[drawn], jnp.asarray(scored.anchors)[drawn]
  class_loss = optax.softmax_cross_entropy_with_integer_labels(
    scored.logits[drawn], positive.astype(jnp.int32)
  )
  errors = scored.deltas[drawn] - _boxes.encode(nearest[drawn], anchors)
  box_loss = optax.huber_loss(errors, delta=_SMOOTH_BELOW).sum(axis=1) / _SMOOTH_BELOW
  return _subsampling.masked_mean(class_loss + positive * box_loss, mask)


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

  def __init__(
    self, parsing: Parsing, frozen: PyTree, anchors: int, border_anchors: bool = False
  ) -> None:
    self._parsing, self._sampling = parsing, (anchors, border_anchors)
    self.constants = frozen

  def loss(
    self, params: Params, constants: PyTree, batch: GraphBatch, key: Array, epoch: Array
  ) -> dict[str, Totals]:
    """Returns `loss`, counted in images."""

    def of_image(features: Array, truth: SceneGraph, key: Array) -> Array:
      scored = self._parsing.proposals.apply({"params": params}, features)  # type: ignore
      return anchor_loss(scored, truth, key, *self._sampling)  # type: ignore[arg-type]

    features = self._parsing.batch_features(constants, batch)
    losses = jax.vmap(of_image)(features, batch.graph, example_keys(key, batch.index))
    return {"loss": Totals(losses.sum(), jnp.int32(losses.shape[0]))}

  def predict(self, params: Params, constants: PyTree, batch: GraphBatch) -> Array:
    """Returns the [B] recall of each image's true boxes."""
    parsing = self._parsing

    def found(features: Array, truth: SceneGraph) -> Array:
      objects = parsing.candidates({"proposals": params}, features, parsing.max_objects)
      overlap = _boxes.iou(truth.boxes[:, None], objects.boxes) * objects.mask
      return _subsampling.masked_mean(overlap.max(1) >= _FOUND_IOU, truth.object_mask)

    return jax.vmap(found)(parsing.batch_features(constants, batch), batch.graph)

  def score(self, predictions: np.ndarray) -> float:
    """Returns the mean recall over the images."""
    return float(predictions.mean())
