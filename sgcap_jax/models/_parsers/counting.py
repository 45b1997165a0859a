"""Counts of predicates by the classes of their subject and object.

n[s, o, p] is how often (s, p, o) is annotated, and n[s, o, none] is the ordered pairs
of boxes with those classes, related or not. Class 0 stands for any class.
"""

from collections.abc import Iterable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sgcap_jax.models._parsers.protocol import Parser
from sgcap_jax.structs import SceneGraph


def count(graphs: Iterable[SceneGraph], classes: int, predicates: int) -> np.ndarray:
  """Returns the [classes, classes, predicates] counts n of graphs without padding."""
  n = np.zeros((classes, classes, predicates))
  for graph in graphs:
    labels = np.asarray(graph.labels)
    np.add.at(n, (*labels[graph.pairs.T], graph.predicates), 1)
    np.add.at(n[..., 0], (labels[:, None], labels), 1 - np.eye(len(labels)))
  n[0] = n.sum(axis=0)
  n[:, 0] = n.sum(axis=1)
  return n.astype(np.float32)


def stored(parser: Parser) -> Array:
  """Declares a parser's untrained parameter `counts`, and returns it as n."""
  shape = parser.num_classes, parser.num_classes, parser.num_predicates
  # Flat, since weight decay spares vectors.
  counts = parser.param("counts", nn.initializers.ones, int(np.prod(shape)))
  return jax.lax.stop_gradient(counts).reshape(shape)


def in_graph(
  graph: SceneGraph, subjects: Array, objects: Array, predicates: int
) -> Array:
  """Returns one padded graph's [E, predicates] share of n, for two [E] classes."""
  is_subject, is_object = (
    ((labels[:, None] == graph.labels) | (labels[:, None] == 0)) & graph.object_mask
    for labels in (subjects, objects)
  )  # [E, N]
  i, j = graph.pairs.T
  matches = is_subject[:, i] & is_object[:, j] & graph.relation_mask
  n = matches.astype(jnp.float32) @ jax.nn.one_hot(graph.predicates, predicates)
  pairs = is_subject.sum(1) * is_object.sum(1) - (is_subject & is_object).sum(1)
  return n.at[:, 0].add(pairs)
