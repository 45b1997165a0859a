"""Runs a parser on a backbone's features and proposals, and ranks its triples."""

import dataclasses
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sgcap_jax import _boxes
from sgcap_jax._pytrees import Params, PyTree
from sgcap_jax.metrics import _recall
from sgcap_jax.models import Parser
from sgcap_jax.structs import Candidates, GraphBatch, Parse, SceneGraph
from sgcap_jax.vision._proposals import ProposalNetwork

# Deltas are learned in these units, which bring them to about unit variance.
DELTA_SCALE = np.array([0.1, 0.1, 0.2, 0.2], np.float32)
_CANDIDATE_IOU = 0.3


class Objects(NamedTuple):
  """One image's padded boxes, with their classes and confidences."""

  boxes: Array  # [N, 4]
  labels: Array  # [N]; 0 where not known
  scores: Array  # [N]
  mask: Array  # [N]


class Ranked(NamedTuple):
  """A scene graph, best relation first, with its probabilities."""

  graph: SceneGraph
  object_scores: Array  # [N]
  relation_scores: Array  # [E]


def all_pairs(mask: Array) -> tuple[Array, Array]:
  """Returns the [N (N - 1), 2] ordered pairs of different objects, and their mask."""
  pairs = np.argwhere(~np.eye(len(mask), dtype=bool)).astype(np.int32)
  return jnp.asarray(pairs), mask[pairs].all(axis=1)


@dataclasses.dataclass(frozen=True)
class Parsing:
  """A scene-graph parser and how it is run: proposals, detection and ranking.

  Methods take one image unless they say otherwise. `features` is its [rows, columns, D]
  feature map, and objects are a named tuple of [N, 4] `boxes` and [N] `labels`,
  `scores` and `mask`.

  `frozen` is a dict of the `backbone`, the mean and deviation of its `channels`, and
  the parameters of the `proposals`. It is empty for a parser that reads no pixels.

  Attributes:
    model: the parser.
    proposals: the proposal network, if the parser reads pixels.
    proposal_count: how many proposals are kept.
    max_objects: the most boxes that the parser relates in one image.
    object_nms: the IoU above which NMS merges detections of one class; 1 for never.
    triple_nms: likewise for equal triples, if both their boxes overlap so.
  """

  model: Parser
  proposals: ProposalNetwork | None = None
  proposal_count: int = 300
  max_objects: int = 50
  object_nms: float = 1
  triple_nms: float = 1

  def init(self, key: Array, features: PyTree = None) -> Params:
    """Initialises the parser's parameters, for feature maps like this one."""
    two = jnp.ones(2, bool)
    boxes, labels, scores = jnp.ones((2, 4)), two.astype(int), jnp.ones(2)
    features = jax.tree.map(jnp.asarray, features)
    example = Candidates(boxes, labels, scores, two, *all_pairs(two), features)
    return self.model.init(key, example)["params"]

  @property
  def finds_objects(self) -> bool:
    """Whether the parser finds and names boxes, or is always given them."""
    return self.proposals is not None

  @property
  def modes(self) -> tuple[str, ...]:
    """The evaluation modes that apply: all three with pixels, else PredCls alone."""
    return ("PredCls", "SGCls", "SGGen") if self.finds_objects else ("PredCls",)

  def features(self, frozen: PyTree, pixels: Array | None) -> PyTree:
    """Maps a batch's [B, S, S, 3] pixels, if any, to [B, rows, columns, D] features."""
    if pixels is None:
      return None
    return self.from_maps(frozen, frozen["backbone"](pixels).fine)

  def batch_features(self, frozen: PyTree, batch: GraphBatch) -> PyTree:
    """Returns a batch's features, from its cached maps or else from its pixels."""
    if batch.features is None:
      return self.features(frozen, batch.pixels)
    return self.from_maps(frozen, batch.features) if frozen else batch.features

  def from_maps(self, frozen: PyTree, maps: Array) -> PyTree:
    """Standardises the backbone's [B, rows, columns, D] maps, which gives features."""
    mean, deviation = frozen["channels"]
    return (maps - mean) / deviation

  def propose(self, frozen: PyTree, features: Array) -> Objects:
    """Proposes `proposal_count` boxes without labels, best first."""
    assert self.proposals is not None
    network = self.proposals.bind({"params": frozen["proposals"]})
    boxes, scores, mask = network.propose(features, self.proposal_count)
    return Objects(boxes, jnp.zeros(len(boxes), jnp.int32), scores, mask)

  def candidates(self, frozen: PyTree, features: Array, count: int) -> Objects:
    """Keeps the best `count` proposals after a stricter NMS, at an IoU of 0.3."""
    boxes, labels, scores, mask = self.propose(frozen, features)
    live = jnp.where(mask, scores, -jnp.inf)
    kept, mask = _boxes.nms(boxes, live, _CANDIDATE_IOU, count)
    return Objects(boxes[kept], labels[kept], scores[kept], mask)

  def parse(self, params: Params, features: PyTree, objects: Objects) -> Parse:
    """Runs the parser on N objects and all their N (N - 1) ordered pairs."""
    candidates = Candidates(*objects, *all_pairs(objects.mask), features)
    return cast(Parse, self.model.apply({"params": params}, candidates))

  def detect(
    self, params: Params, frozen: PyTree, features: Array
  ) -> tuple[Objects, Parse]:
    """Detects and parses `max_objects` objects, each with its best class and box."""
    objects = self.candidates(frozen, features, self.max_objects)
    parse = self.parse(params, features, objects)
    boxes, labels, scores, mask = _classified(objects, parse)
    assert parse.deltas is not None
    deltas = parse.deltas[jnp.arange(len(labels)), labels]
    boxes = _boxes.decode(deltas * DELTA_SCALE, boxes)
    return self.without_repeats(Objects(boxes, labels, scores, mask)), parse

  def without_repeats(self, objects: Objects) -> Objects:
    """Masks the objects that `object_nms` merges into a better one of their class."""
    if self.object_nms >= 1:
      return objects
    boxes, labels, scores, mask = objects
    live = jnp.where(mask, scores, -jnp.inf)
    kept, is_kept = _boxes.nms(boxes, live, self.object_nms, len(boxes), labels)
    return objects._replace(mask=jnp.zeros_like(mask).at[kept].max(is_kept))

  def rank(
    self,
    objects: Objects,
    parse: Parse,
    count: int,
    constrained: bool = True,
    distinct: bool = False,
  ) -> Ranked:
    """Ranks triples by P(subject) P(predicate) P(object), without "none".

    Args:
      objects: the boxes, with the labels and scores to use.
      parse: the parser's answer for all their pairs.
      count: the most triples to give.
      constrained: whether a pair offers its best predicate only.
      distinct: whether to apply `triple_nms`.

    Returns:
      A named tuple of the `graph`, [N] `object_scores` and [E] `relation_scores`.
    """
    pairs, pair_mask = all_pairs(objects.mask)
    log_probs = jax.nn.log_softmax(parse.predicate_logits)[:, 1:]
    log_probs += jnp.log(objects.scores[pairs]).sum(axis=1, keepdims=True)
    log_probs = jnp.where(pair_mask[:, None], log_probs, -jnp.inf)
    flat = log_probs.max(axis=1) if constrained else log_probs.ravel()
    suppresses = distinct and self.triple_nms < 1
    pool = min(10 * count if suppresses else count, len(flat))
    scores, best = jax.lax.top_k(flat, pool)
    if constrained:
      pairs, predicates = pairs[best], log_probs[best].argmax(axis=1) + 1
    else:
      pairs = pairs[best // log_probs.shape[1]]
      predicates = best % log_probs.shape[1] + 1
    mask = scores > -jnp.inf

    if suppresses:
      same = objects.labels[:, None] == objects.labels
      same &= _boxes.iou(objects.boxes[:, None], objects.boxes) > self.triple_nms

      def repeats(best: Array) -> Array:
        return same[pairs, pairs[best]].all(axis=1) & (predicates == predicates[best])

      kept, mask = _boxes.take_greedily(scores, repeats, min(count, pool))
      pairs, predicates, scores = pairs[kept], predicates[kept], scores[kept]
    nodes = objects.labels, objects.boxes, objects.mask
    graph = SceneGraph(*nodes, pairs, predicates, mask)
    return Ranked(graph, objects.scores, jnp.exp(scores))

  def ranks(
    self, params: Params, frozen: PyTree, batch: GraphBatch
  ) -> dict[str, Array]:
    """Finds, by mode, the [B, 2, E] rank of each true triple of a batch.

    The first row is with the graph constraint, and the second without.
    """

    def image_ranks(features: Array | None, truth: SceneGraph) -> dict[str, Array]:
      sure = jnp.ones(len(truth.labels))
      known = (truth.boxes, truth.labels, sure, truth.object_mask)
      objects = Objects(*(x[: self.max_objects] for x in known))
      answers = {"PredCls": (objects, self.parse(params, features, objects))}
      if self.finds_objects:
        assert features is not None
        unnamed = objects._replace(labels=jnp.zeros_like(objects.labels))
        parse = self.parse(params, features, unnamed)
        answers["SGCls"] = _classified(unnamed, parse), parse
        answers["SGGen"] = self.detect(params, frozen, features)

      def ranks_in(mode: str, constrained: bool) -> Array:
        count = max(_recall.CUTOFFS)
        ranked = self.rank(*answers[mode], count, constrained, distinct=mode == "SGGen")
        return _recall.ranks(truth, ranked.graph)

      return {m: jnp.stack([ranks_in(m, True), ranks_in(m, False)]) for m in answers}

    return jax.vmap(image_ranks)(self.batch_features(frozen, batch), batch.graph)


def _classified(objects: Objects, parse: Parse) -> Objects:
  """Labels each box with its likeliest foreground class, and that probability."""
  assert parse.class_logits is not None
  probs = jax.nn.softmax(parse.class_logits)[:, 1:]
  return objects._replace(labels=probs.argmax(axis=1) + 1, scores=probs.max(axis=1))
