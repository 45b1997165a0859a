"""Parsers built on predicate counts: the frequency baseline, and `Fusion`."""

from collections.abc import Iterable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sgcap_jax import _boxes
from sgcap_jax._pytrees import Params
from sgcap_jax.models import _parser
from sgcap_jax.models._layers import Dropout
from sgcap_jax.structs import Candidates, Parse, SceneGraph

_FUSED = (*_parser.INPUTS, "rivals")
_MIN_COUNT = 1e-12
_APART = 1000  # With `overlap`, boxes apart are this much likelier to be unrelated.
_PAIR_SMOOTHING, _CLASS_SMOOTHING = 30, 300  # a and b, in pairs of boxes
_SAMPLES = 8  # points along each side of a box, of which its feature is the mean
_PIXEL_GAIN = 0.1  # At 1, the network memorises the training pairs by their pixels.


class FrequencyBaseline(_parser.Parser):
  """Predicts predicates by their counts in the training graphs (Zellers et al. 2018).

    P(p | s, o) = n[s, o, p] / sum_p n[s, o, p]

  n[s, o, none] is 1 plus the ordered pairs of boxes with those classes, related or
  not. For a label that is not known, the counts of all classes are summed.

  Attributes:
    num_classes: object classes, with the background.
    num_predicates: predicates, with "none".
    inputs: `labels`; or `labels,pixels`, which also learns to find and name objects.
    pool_size: with pixels, the RoIAlign bins along each side of a box.
    fc_width: with pixels, the width of fc6 and fc7.
    dropout: the rate after fc6 and fc7.
    overlap: whether pairs of boxes that do not touch come last, as in FREQ+OVERLAP.
  """

  inputs: str = "labels"
  pool_size: int = 7
  fc_width: int = 4096
  dropout: float = 0.5
  overlap: bool = False

  @property
  def reads_pixels(self) -> bool:
    return "pixels" in _parser.input_names(self.inputs, ("labels", "pixels"))

  @nn.compact
  def __call__(self, candidates: Candidates) -> Parse:
    labels = candidates.labels
    logits = deltas = None
    if self.reads_pixels:
      pool = _parser.BoxFeatures(self.pool_size, self.fc_width, self.dropout)
      x = pool(candidates, candidates.boxes)
      logits = _parser.class_logits(x, self.num_classes, candidates)
      deltas = _parser.box_deltas(x, self.num_classes)
      labels = _parser.fill_labels(labels, logits)
    n = stored_counts(self)[*labels[candidates.pairs.T]]
    if self.overlap:
      touch = _boxes.intersection(*candidates.boxes[candidates.pairs.T]) > 0
      n = n.at[:, 0].multiply(jnp.where(touch, 1, _APART))
    return Parse(jnp.log(jnp.maximum(n, _MIN_COUNT)), logits, deltas)

  @nn.nowrap
  def initial_params(
    self, params: Params, graphs: Iterable[SceneGraph], fc_layers: Params
  ) -> Params:
    n = count_predicates(graphs, self.num_classes, self.num_predicates)
    n[..., 0] += 1
    return params | {"counts": n.ravel()}


def count_predicates(
  graphs: Iterable[SceneGraph], classes: int, predicates: int
) -> np.ndarray:
  """Counts the predicates of unpadded graphs, by their subject's and object's class.

  n[s, o, p] is how often (s, p, o) is annotated, and n[s, o, 0] counts the ordered
  pairs of boxes with those classes, related or not. Class 0 stands for any class.
  """
  n = np.zeros((classes, classes, predicates))
  for graph in graphs:
    labels = np.asarray(graph.labels)
    np.add.at(n, (*labels[graph.pairs.T], graph.predicates), 1)
    np.add.at(n[..., 0], (labels[:, None], labels), 1 - np.eye(len(labels)))
  n[0] = n.sum(axis=0)
  n[:, 0] = n.sum(axis=1)
  return n.astype(np.float32)


def stored_counts(parser: _parser.Parser) -> Array:
  """Declares the parser's untrained parameter that holds `count_predicates`' table."""
  shape = parser.num_classes, parser.num_classes, parser.num_predicates
  # The parameter is flat, because weight decay leaves vectors alone.
  counts = parser.param("counts", nn.initializers.ones, int(np.prod(shape)))
  return jax.lax.stop_gradient(counts).reshape(shape)


def counts_in_graph(
  graph: SceneGraph, subjects: Array, objects: Array, predicates: int
) -> Array:
  """Returns what one padded graph adds to `count_predicates` for E class pairs."""
  is_subject, is_object = (
    ((labels[:, None] == graph.labels) | (labels[:, None] == 0)) & graph.object_mask
    for labels in (subjects, objects)
  )  # [E, N]
  i, j = graph.pairs.T
  matches = is_subject[:, i] & is_object[:, j] & graph.relation_mask
  n = matches.astype(jnp.float32) @ jax.nn.one_hot(graph.predicates, predicates)
  pairs = is_subject.sum(1) * is_object.sum(1) - (is_subject & is_object).sum(1)
  return n.at[:, 0].add(pairs)


class Fusion(_parser.Parser):
  """A frequency prior (Zellers et al. 2018), and a network that corrects it.

  The prior smooths the `FrequencyBaseline`'s counts n of a pair of classes (s, o)
  towards those of each class alone, with a = 30 and b = 300:

    P(p | s) ~ n[s, any, p] + b P(p), and likewise P(p | o)
    Q(p)     ~ P(p | s) P(p | o) / P(p)
    P_ij(p)  ~ n[s, o, p] + a Q(p)

  In training, an image's own graph is left out of n. Otherwise the prior would know
  each answer, and the network would learn to correct nothing. With label embeddings
  l_i, box features v_i and the pair's geometry g_ij:

    x_ij      = W [P_ij; g_ij] + W_s [l_i; v_i / 10] + W_o [l_j; v_j / 10]
    logits_ij = log P_ij + W_2 relu(W_1 relu(x_ij))

  With `rivals`, g_ij also tells how much more i overlaps j than the other boxes of j's
  class, and the reverse: a shirt is worn by the man whom it overlaps most.

  With pixels, a box's class is read from its pixels and its place alone, and stands in
  for a label that is not given.

  Attributes:
    num_classes: object classes, with the background.
    num_predicates: predicates, with "none".
    inputs: any of `pixels`, `labels`, `geometry` and `rivals`, with commas between.
      The prior reads the labels in any case.
    hidden: H, the width of a pair's layers.
    fc_width: with pixels, the width of a box's hidden layer.
    dropout: the rate on box features and after each hidden layer but the last.
  """

  inputs: str = "pixels,labels,geometry"
  hidden: int = 128
  fc_width: int = 512
  dropout: float = 0.3

  @property
  def reads_pixels(self) -> bool:
    return "pixels" in _parser.input_names(self.inputs, _FUSED)

  @property
  def learns_from_labels(self) -> bool:
    return not self.reads_pixels  # With pixels, it predicts any missing label itself.

  @nn.compact
  def __call__(self, candidates: Candidates) -> Parse:
    inputs = _parser.input_names(self.inputs, _FUSED)
    boxes, labels = candidates.boxes, candidates.labels
    i, j = candidates.pairs.T
    nodes = jnp.zeros((len(boxes), 2 * self.hidden))  # as a subject, then as an object
    logits = deltas = None
    if self.reads_pixels:
      v = self._box_features(candidates)  # [N, fc_width]
      logits = _parser.class_logits(v, self.num_classes, candidates)
      deltas = _parser.box_deltas(v, self.num_classes)
      labels = _parser.fill_labels(labels, logits)
      read = nn.Dense(2 * self.hidden, kernel_init=nn.initializers.zeros, name="pixels")
      nodes += _PIXEL_GAIN * read(v)
    if "labels" in inputs:
      small = nn.initializers.normal(0.1)
      shape = self.num_classes, 2 * self.hidden
      nodes += nn.Embed(*shape, embedding_init=small, name="labels")(labels)

    prior = self._prior(labels[i], labels[j], candidates.counted)  # [E, P]
    edges = [_prior_features(prior)]
    if "geometry" in inputs:
      edges.append(_parser.pair_geometry(boxes[i], boxes[j]))
    if "rivals" in inputs:
      shares = _shares_among_rivals(candidates, labels)
      edges.append(2 * jnp.stack([shares[i, j], shares[j, i]], axis=1) - 1)
    subjects, objects = jnp.split(nodes, 2, axis=1)
    x = nn.Dense(self.hidden, name="W")(jnp.concatenate(edges, axis=1))
    x = Dropout(self.dropout)(nn.relu(x + subjects[i] + objects[j]))  # [E, H]
    x = nn.relu(nn.Dense(self.hidden, name="W_1")(x))
    head = nn.Dense(self.num_predicates, kernel_init=nn.initializers.zeros, name="W_2")
    return Parse(jnp.log(prior) + head(x), logits, deltas)

  @nn.nowrap
  def _box_features(self, candidates: Candidates) -> Array:
    """Computes each box's [N, fc_width] vector, from its mean feature and geometry."""
    boxes = candidates.boxes
    means = _parser.roi_bins(candidates, boxes, 1, _SAMPLES)[:, 0, 0]
    x = nn.Dense(self.fc_width, name="box")(Dropout(self.dropout)(means))
    geometry = _parser.box_geometry(boxes)
    x += nn.Dense(self.fc_width, use_bias=False, name="place")(geometry)
    return Dropout(self.dropout)(nn.relu(x))

  @nn.nowrap
  def _prior(
    self, subjects: Array, objects: Array, left_out: SceneGraph | None
  ) -> Array:
    """Returns the [E, P] prior P_ij for E pairs of classes, not counting `left_out`."""
    table, any_class = stored_counts(self), jnp.zeros_like(subjects)

    def n(s: Array, o: Array) -> Array:
      counts = table[s, o]
      if left_out is None:
        return counts
      excess = counts_in_graph(left_out, s, o, table.shape[2])
      return jnp.maximum(counts - excess, 0)

    base = _normalized(n(any_class[:1], any_class[:1]) + 1)
    given_subject = _normalized(n(subjects, any_class) + _CLASS_SMOOTHING * base)
    given_object = _normalized(n(any_class, objects) + _CLASS_SMOOTHING * base)
    joint = _normalized(given_subject * given_object / base)
    return _normalized(n(subjects, objects) + _PAIR_SMOOTHING * joint)

  @nn.nowrap
  def initial_params(
    self, params: Params, graphs: Iterable[SceneGraph], fc_layers: Params
  ) -> Params:
    n = count_predicates(graphs, self.num_classes, self.num_predicates)
    return params | {"counts": n.ravel()}


def _shares_among_rivals(candidates: Candidates, labels: Array) -> Array:
  """Returns [N, N]: box j's share of box i's overlap with all the boxes of j's class.

  An overlap is a share of the smaller box, plus 0.01, times the score of j.
  """
  boxes, areas = candidates.boxes, _boxes.area(candidates.boxes)
  smaller = jnp.minimum(areas[:, None], areas).clip(1e-6)
  overlap = _boxes.intersection(boxes[:, None], boxes) / smaller + 0.01
  is_other = candidates.object_mask & ~jnp.eye(len(boxes), dtype=bool)
  weights = jnp.where(is_other, overlap * candidates.scores, 0)
  return weights / (weights @ (labels[:, None] == labels)).clip(1e-9)


def _normalized(x: Array) -> Array:
  return x / x.sum(axis=1, keepdims=True)


def _prior_features(prior: Array) -> Array:
  """Rescales an [E, P] prior as inputs: whether a pair is related, and if so how."""
  related = prior[:, 1:].sum(axis=1, keepdims=True)
  parts = [jnp.log(related) / 2 + 1.5, 3 * jnp.sqrt(prior[:, 1:] / related)]
  return jnp.concatenate(parts, axis=1)
