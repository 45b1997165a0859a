"""The tasks that train a parser: first its proposal network, and then the rest."""

import dataclasses
from typing import NamedTuple, cast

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
from sgcap_jax.tasks._task import example_keys
from sgcap_jax.vision._proposals import AnchorScores

_POSITIVE_IOU, _NEGATIVE_IOU, _RECALL_IOU = 0.7, 0.3, 0.5
_SMOOTH_BELOW = 1 / 9  # The anchors' box loss is quadratic below this error.
_FOREGROUND_IOU = 0.5
CUTOFF = 50  # Parsers are validated and compared on R@50.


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
  return _masked_mean(class_loss + positive * box_loss, mask)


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

  def init(self, key: Array, features: Array) -> Params:
    """Initialises the proposal network's parameters, for feature maps like this one."""
    assert self._parsing.proposals is not None
    return self._parsing.proposals.init(key, features)["params"]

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
      return _masked_mean(overlap.max(1) >= _RECALL_IOU, truth.object_mask)

    return jax.vmap(recall)(parsing.batch_features(constants, batch), batch.graph)

  def score(self, predictions: np.ndarray) -> float:
    """Returns the mean recall over the images."""
    return float(predictions.mean())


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
    as_annotated: whether to learn how often pairs are really annotated, for ranking a
      detector's many boxes. No proposals are then sampled, and `predicate_loss` is a
      sum divided by `pairs`, so that a crowded image's pairs weigh as much as others.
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
  as_annotated: bool = False
  score_name = "mean R@50"

  def loss(
    self, params: Params, constants: PyTree, batch: GraphBatch, key: Array, epoch: Array
  ) -> dict[str, Totals]:
    """Returns `loss` and its terms, counted in images, and each sown `loss/<name>`."""

    def image_losses(
      features: PyTree, truth: SceneGraph, key: Array, weights: Array | None
    ) -> tuple[dict[str, Array], _bound.Sown]:
      draw_key, hide_key, dropout_key = jax.random.split(key, 3)
      proposed = None
      if self.parsing.finds_objects and not self.as_annotated:
        proposed = self.parsing.propose(constants, features)
      candidates, targets = self.draw(truth, proposed, features, draw_key, weights)
      candidates, labels_hidden = self._hide_labels(candidates, hide_key)
      rngs = {"dropout": dropout_key}
      parse, variables = self.parsing.model.apply(
        {"params": params}, candidates, rngs=rngs, mutable=_bound.LOSSES
      )
      losses = self._losses(parse, candidates, targets, labels_hidden)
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
    features: PyTree,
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
    self, candidates: Candidates, key: Array
  ) -> tuple[Candidates, Array | bool]:
    """Hides some of the labels, or all, from a parser that reads them.

    It also returns whether all were hidden, since only then is there a class loss.
    """
    model = self.parsing.model
    if not model.learns_from_labels:
      return candidates, True
    one_key, all_key = jax.random.split(key)
    labels_hidden = jax.random.bernoulli(all_key) & model.reads_pixels
    hidden = jax.random.bernoulli(one_key, self.hidden_labels, candidates.labels.shape)
    labels = jnp.where(hidden | labels_hidden, 0, candidates.labels)
    return dataclasses.replace(candidates, labels=labels), labels_hidden

  def _losses(
    self,
    parse: Parse,
    candidates: Candidates,
    targets: RelationTargets,
    labels_hidden: Array | bool,
  ) -> dict[str, Array]:
    weighted = targets.predicates * self._weights(self.predicate_counts)
    pair_nll = optax.softmax_cross_entropy(parse.predicate_logits, weighted)
    if targets.pair_weights is not None:
      pair_nll *= targets.pair_weights
    predicate_loss = _masked_mean(pair_nll, candidates.pair_mask)
    if self.as_annotated:
      predicate_loss *= candidates.pair_mask.sum() / self.pairs
    if parse.class_logits is None or parse.deltas is None:
      return {"loss": self.predicate_weight * predicate_loss}

    logits, classes = parse.class_logits, targets.classes
    class_nll = optax.softmax_cross_entropy_with_integer_labels(logits, classes)
    class_nll *= self._weights(self.class_counts)[classes]
    errors = parse.deltas[jnp.arange(len(classes)), classes] - targets.deltas
    l1 = (optax.huber_loss(errors) if self.smooth_boxes else jnp.abs(errors)).sum(1)
    class_loss = _masked_mean(class_nll, candidates.object_mask & labels_hidden)
    box_loss = _masked_mean(l1 * (classes > 0), candidates.object_mask)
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
    return ranks_of_batch(self.parsing, params, constants, batch).recalls().mean(axis=1)

  def score(self, predictions: np.ndarray) -> float:
    """Returns the mean recall over the images."""
    return float(predictions.mean())


class RankedRelations(Relations):
  """Works like `Relations`, but predicts the ranks from which every score follows.

  Validation and the final scoring can then share one compiled program.
  """

  def predict(self, params: Params, constants: PyTree, batch: GraphBatch) -> PyTree:
    return ranks_of_batch(self.parsing, params, constants, batch)

  def score(self, predictions: PyTree) -> float:
    return super().score(predictions.recalls())


class Ranks(NamedTuple):
  """The places of images' true triples among a parser's predictions."""

  places: Array  # [B, 2 * modes, E] with the graph constraint, then without, by mode
  predicates: Array  # [B, E]
  mask: Array  # [B, E]; False for padding

  def recalls(self) -> Array:
    """Returns each image's graph-constrained R@50 in each mode, as [B, modes]."""
    mask = self.mask[:, None]
    hits = (self.places[:, ::2] < CUTOFF) & mask
    return hits.sum(axis=2) / mask.sum(axis=2).clip(1)


def ranks_of_batch(
  parsing: Parsing, params: Params, frozen: PyTree, batch: GraphBatch
) -> Ranks:
  """Ranks a batch's ground-truth triples among the parser's predictions."""
  ranks, graph = parsing.ranks(params, frozen, batch), batch.graph
  places = jnp.concatenate([ranks[mode] for mode in parsing.modes], axis=1)
  return Ranks(places, graph.predicates, graph.relation_mask)


def subsample(
  key: Array, positive: Array, negative: Array, count: int, first: Array | bool = False
) -> tuple[Array, Array]:
  """Samples up to `count` entries, at most half positive. Returns positions and a mask.

  Args:
    key: the random key.
    positive: [N] mask of the positive entries.
    negative: [N] mask of the entries that fill the remaining places.
    count: the length of the result, unless N is less.
    first: [N] mask of entries that go before the others of their kind.
  """
  priority = jax.random.uniform(key, positive.shape) / 2 + first
  half = min(-(-count // 2), len(positive))
  best = jax.lax.top_k(jnp.where(positive, priority, -1), half)[1]
  taken = jnp.zeros_like(positive).at[best].set(True) & positive
  priority = jnp.where(taken, 2, jnp.where(negative & ~positive, priority, -1))
  priority, chosen = jax.lax.top_k(priority, min(count, len(positive)))
  return chosen, priority >= 0


def _masked_mean(values: Array, weights: Array) -> Array:
  """Returns the weighted mean of the values, or zero if all the weights are zero."""
  total = jnp.where(weights > 0, values * weights, 0).sum()
  return total / jnp.maximum(weights.sum(), 1e-9)
