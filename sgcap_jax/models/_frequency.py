"""The frequency baseline (Zellers et al. 2018), and the counts that `Fusion` shares."""

from collections.abc import Iterable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sgcap_jax._pytrees import Params
from sgcap_jax.models import _parser
from sgcap_jax.structs import Candidates, Parse, SceneGraph

_MIN_COUNT = 1e-12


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
  """

  inputs: str = "labels"
  pool_size: int = 7
  fc_width: int = 4096
  dropout: float = 0.5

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
      logits = _parser.class_logits(x, self.num_classes)
      deltas = _parser.box_deltas(x, self.num_classes)
      labels = _parser.fill_labels(labels, logits)
    n = stored_counts(self)[*labels[candidates.pairs.T]]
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
