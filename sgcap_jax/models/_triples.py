"""Li and Jiang's (2019) embeddings of (subject, predicate, object) triples."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from sgcap_jax._errors import UserError, check_choice
from sgcap_jax.models._attention import Items
from sgcap_jax.models._layers import LSTMState, mean_of_attributes
from sgcap_jax.structs import SceneGraph


class TripleEncoder(nn.Module):
  """Pools the three frozen word vectors of each of a graph's best triples.

  It gives the relationship features r_j of Li and Jiang 2019. The graph must have its
  `label_vectors` [N, W] and `predicate_vectors` [E, W]. The mean of an object's
  `attribute_vectors` is added to its own.

  Attributes:
    pooling: `mean`, elementwise `max`, or the last state of an `lstm`.
    count: the paper's N. A triple with the labels of a better one is skipped.

  Example:
    encoder = models.TripleEncoder(pooling="mean", count=2)
    triples = encoder.apply({}, graph)  # Only the `lstm` pooling has parameters.
    assert triples.values.shape[1] == graph.label_vectors.shape[1]
  """

  pooling: str = "mean"
  count: int = 10

  @nn.compact
  def __call__(self, graph: SceneGraph) -> Items:
    """Returns [min(count, E), W] vectors r_j."""
    check_choice("The triple encoder's pooling", self.pooling, ("mean", "max", "lstm"))
    if graph.label_vectors is None or graph.predicate_vectors is None:
      raise UserError("The triple encoder needs the word vectors of the labels.")
    best, mask = _best_distinct(graph, self.count)
    self.sow("intermediates", "triple_relations", best)
    vectors = graph.label_vectors
    if graph.attribute_vectors is not None:
      vectors = vectors + mean_of_attributes(graph.attribute_vectors, graph)
    subjects, objects = vectors[graph.pairs[best].T]
    predicates = graph.predicate_vectors[best]
    slots = jnp.stack([subjects, predicates, objects])  # [3, count, W]
    if self.pooling == "mean":
      return Items(slots.mean(axis=0), mask)
    if self.pooling == "max":
      return Items(slots.max(axis=0), mask)

    width = slots.shape[-1]
    recurrent_gates = nn.Dense(4 * width, use_bias=False, name="recurrent_gates")
    state = LSTMState.zeros(width, slots.dtype)
    for word_gates in nn.Dense(4 * width, name="word_gates")(slots):
      state = state.update(word_gates + recurrent_gates(state.h))
    return Items(state.h, mask)


def _best_distinct(graph: SceneGraph, count: int) -> tuple[Array, Array]:
  """Returns indices and a mask of the first `count` relations with distinct labels."""
  labels = jnp.column_stack([graph.labels[graph.pairs], graph.predicates])  # [E, 3]
  same = (labels[:, None] == labels[None]).all(axis=-1) & graph.relation_mask
  is_first = graph.relation_mask & ~jnp.tril(same, -1).any(axis=1)
  best = jnp.argsort(~is_first, stable=True)[:count]
  return best, is_first[best]
