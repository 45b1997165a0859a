"""Trains a parser on boxes and pairs that are drawn from each image."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from sgcap_jax import _boxes
from sgcap_jax._pytrees import Params, PyTree
from sgcap_jax.decoding import _bound
from sgcap_jax.structs import Candidates, GraphBatch, Parse, SceneGraph, Totals
from sgcap_jax.tasks._parsing import DELTA_SCALE, Objects, Parsing, all_pairs
from sgcap_jax.tasks._subsampling import masked_mean, subsample
from sgcap_jax.tasks._task import example_keys

_FOREGROUND_IOU = 0.5
_VALIDATION_CUTOFF = 50


class RelationTargets(NamedTuple):
  """The ground truth of sampled boxes and pairs."""

  classes: Array  # [N]
  deltas: Array  # [N, 4]
  predicates: Array  # [E, P]; a pair with several shares its weight among them
  pair_weights: Array | None  # [E]; None for 1


@dataclasses.dataclass
class Relations:
  """The task that trains a scene-graph parser, on boxes and pairs sampled from images.

  The loss is the mean over images of

    class_loss + predicate_weight * predicate_loss + box_weight * box_loss

  A parser that reads no pixels has the middle term alone. It is validated on
  graph-constrained R@50, averaged over the parser's modes.

  `predicate_loss` is the mean over the sampled pairs of their cross-entropy, each times
  its weight in `GraphBatch.pair_weights`. A pair of weight 0 is never sampled, and one
  with a box that matches no annotated object weighs 1.

  Attributes:
    parsing: has the parser, whose parameters are trained.
    constants: `frozen`, as `Parsing` describes it.
    class_counts: [C] how often each class occurs in the training graphs.
    predicate_counts: [P] how often each predicate occurs in them.
    boxes: how many are sampled from each image, at most half of them objects if there
      are proposals. Those in a relation come first.
    pairs: how many pairs of them are sampled, at most half of them related.
    background_iou: a proposal is background below this IoU, and an object from 0.5.
    hidden_labels: the share of labels that a parser which reads them is not told.
    predicate_weight: the weight of the predicates' cross-entropy.
    box_weight: the weight of the box regression loss.
    smooth_boxes: whether the box loss is smooth L1 in place of L1.
    balance: classes and predicates are weighted by their count to minus this power.
  """

  parsing: Parsing
  constants: PyTree
  class_counts: np.ndarray
  predicate_counts: np.ndarray
  boxes: int
  pairs: int
  background_iou: float
  hidden_labels: float
  predicate_weight: float
  box_weight: float
  smooth_boxes: bool
  balance: float
  score_name = "mean R@50"

  def loss(
    self, params: Params, constants: PyTree, batch: GraphBatch, key: Array, epoch: Array
  ) -> dict[str, Totals]:
    """Returns `loss` and its terms, counted in images, and each sown `loss/<name>`."""

    def image_losses(
      features: Array | None, truth: SceneGraph, key: Array, weights: Array | None
    ) -> tuple[dict[str, Array], _bound.Sown]:
      draw_key, hide_key, dropout_key = jax.random.split(key, 3)
      proposed = None if features is None else self.parsing.propose(constants, features)
      asked, targets = self.draw(truth, proposed, features, draw_key, weights)
      asked, labels_hidden = self._hide_labels(asked, hide_key)
      rngs = {"dropout": dropout_key}
      parse, variables = self.parsing.model.apply(
        {"params": params}, asked, rngs=rngs, mutable=_bound.LOSSES
      )
      losses = self._losses(parse, asked, targets, labels_hidden)
      return losses, _bound.collect_losses(variables)

    features = self.parsing.batch_features(constants, batch)
    keys = example_keys(key, batch.index)
    per_image = features, batch.graph, keys, batch.pair_weights
    losses, sown = jax.vmap(image_losses)(*per_image)
    images = jnp.int32(keys.shape[0])
    totals = {name: Totals(x.sum(), images) for name, x in losses.items()}
    return totals | jax.tree.map(jnp.sum, sown)

  def draw(
    self,
    truth: SceneGraph,
    proposed: Objects | None,
    features: Array | None,
    key: Array,
    pair_weights: Array | None = None,
  ) -> tuple[Candidates, RelationTargets]:
    """Samples one image's true and proposed boxes, related ones first; then pairs."""
    box_key, pair_key = jax.random.split(key)
    n, num_predicates = len(truth.labels), self.parsing.model.num_predicates
    table = jnp.zeros((n, n, num_predicates), bool)  # by subject, object and predicate
    table = table.at[*truth.pairs.T, truth.predicates].max(truth.relation_mask)
    table &= ~jnp.eye(n, dtype=bool)[..., None]
    if pair_weights is not None:
      table &= pair_weights[..., None] > 0
    is_related = table.any(axis=(0, 2)) | table.any(axis=(1, 2))

    boxes, scores, mask = truth.boxes, jnp.ones(n), truth.object_mask
    match = jnp.arange(n)  # the annotated object that each box overlaps most
    if proposed is None:
      is_object = mask
      drawn, mask = subsample(box_key, mask & False, mask, self.boxes, is_related)
    else:
      overlap = _boxes.iou(proposed.boxes[:, None], truth.boxes) * truth.object_mask
      best = overlap.max(axis=1)
      boxes = jnp.concatenate([boxes, proposed.boxes])
      scores = jnp.concatenate([scores, proposed.scores])
      match = jnp.concatenate([match, overlap.argmax(axis=1)])
      is_object = jnp.concatenate([mask, proposed.mask & (best >= _FOREGROUND_IOU)])
      is_background = jnp.pad(proposed.mask & (best < self.background_iou), (n, 0))
      first = is_object & is_related[match]
      drawn, mask = subsample(box_key, is_object, is_background, self.boxes, first)
    boxes, match, is_object = boxes[drawn], match[drawn], is_object[drawn] & mask
    labels = jnp.where(is_object, truth.labels[match], 0)

    pairs, pair_mask = all_pairs(mask)
    is_labelled = table.any(axis=-1)[*match[pairs.T]] & is_object[pairs].all(axis=1)
    weights = None
    if pair_weights is not None:
      annotated = jnp.asarray(pair_weights)[*match[pairs.T]]
      weights = jnp.where(is_object[pairs].all(axis=1), annotated, 1)
      pair_mask &= weights > 0
    chosen, pair_mask = subsample(pair_key, is_labelled, pair_mask, self.pairs)
    pairs, is_labelled = pairs[chosen], is_labelled[chosen, None]
    stated = table[*match[pairs.T]]
    predicates = jnp.where(is_labelled, stated, jnp.arange(num_predicates) == 0)
    targets = RelationTargets(
      labels,
      _boxes.encode(truth.boxes[match], boxes) / DELTA_SCALE,
      predicates / predicates.sum(axis=1, keepdims=True),
      None if weights is None else weights[chosen],
    )
    objects = Objects(boxes, labels, scores[drawn], mask)
    return Candidates(*objects, pairs, pair_mask, features, truth), targets

  def _hide_labels(
    self, asked: Candidates, key: Array
  ) -> tuple[Candidates, Array | bool]:
    """Hides some of the labels, or all, from a parser that reads them.

    It also returns whether the parser can read none, as the class loss requires.
    """
    model = self.parsing.model
    if not model.learns_from_labels:
      return asked, True
    one_key, all_key = jax.random.split(key)
    labels_hidden = jax.random.bernoulli(all_key) & model.reads_pixels
    hidden = jax.random.bernoulli(one_key, self.hidden_labels, asked.labels.shape)
    labels = jnp.where(hidden | labels_hidden, 0, asked.labels)
    return dataclasses.replace(asked, labels=labels), labels_hidden

  def _losses(
    self,
    parse: Parse,
    asked: Candidates,
    targets: RelationTargets,
    labels_hidden: Array | bool,
  ) -> dict[str, Array]:
    weighted = targets.predicates * self._weights(self.predicate_counts)
    pair_nll = optax.softmax_cross_entropy(parse.predicate_logits, weighted)
    if targets.pair_weights is not None:
      pair_nll *= targets.pair_weights
    predicate_loss = masked_mean(pair_nll, asked.pair_mask)
    if parse.class_logits is None or parse.deltas is None:
      return {"loss": self.predicate_weight * predicate_loss}

    logits, classes = parse.class_logits, targets.classes
    class_nll = optax.softmax_cross_entropy_with_integer_labels(logits, classes)
    class_nll *= self._weights(self.class_counts)[classes]
    errors = parse.deltas[jnp.arange(len(classes)), classes] - targets.deltas
    l1 = (optax.huber_loss(errors) if self.smooth_boxes else jnp.abs(errors)).sum(1)
    class_loss = masked_mean(class_nll, asked.object_mask & labels_hidden)
    box_loss = masked_mean(l1 * (classes > 0), asked.object_mask)
    loss = class_loss + self.predicate_weight * predicate_loss
    return {
      "loss": loss + self.box_weight * box_loss,
      "class_loss": class_loss,
      "predicate_loss": predicate_loss,
      "box_loss": box_loss,
    }

  def _weights(self, counts: np.ndarray) -> Array:
    """Weights classes by count ** -balance, scaled to a mean of 1. Class 0 weighs 1."""
    weights = np.maximum(counts, 1.0) ** -self.balance
    weights /= np.average(weights, weights=counts)
    return jnp.asarray(weights, jnp.float32).at[0].set(1)

  def predict(self, params: Params, constants: PyTree, batch: GraphBatch) -> Array:
    """Returns each image's graph-constrained R@50, as a [B] mean over the modes."""
    places = jnp.stack(list(self.parsing.ranks(params, constants, batch).values()))
    hits = (places[:, :, 0] < _VALIDATION_CUTOFF).mean(axis=0)
    return jax.vmap(masked_mean)(hits, batch.graph.relation_mask)

  def score(self, predictions: np.ndarray) -> float:
    """Returns the mean recall over the images."""
    return float(predictions.mean())
