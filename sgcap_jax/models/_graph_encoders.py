"""Encodes a scene graph for a captioner: as nodes by a GCN, or as triples."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from sgcap_jax import _boxes
from sgcap_jax._errors import UserError, check_choice
from sgcap_jax.models._attention import Items
from sgcap_jax.models._layers import LSTMState, unit_embedding
from sgcap_jax.structs import SceneGraph

_SUBJ, _OBJ, _SUBJ_REVERSED, _OBJ_REVERSED = range(4)


class GCNLayer(nn.Module):
  """One gated graph convolution (Wang et al. 2019, section 2.2).

  It follows Marcheggiani and Titov 2017. For edges u -> v of type l and direction d:

    g_uv = sigmoid(w_d' h_u + c_l)
    h'_v = ReLU(sum_u g_uv (W_d h_u + b_l))

  A triple (s, p, o) has the forward edges s -> p (subj) and p -> o (obj), and their
  reverses. Every node has a self loop. That has neither bias, as in Marcheggiani and
  Titov's code, although Wang et al. count it as a fifth type of edge.
  """

  gated: bool

  @nn.compact
  def __call__(self, h: Array, subjects: Array, objects: Array) -> Array:
    """Updates [N + E, H] nodes, objects first.

    Args:
      h: [N + E, H] the nodes.
      subjects: [E, N] one-hot subject of each relation; all zero for padding.
      objects: [E, N] one-hot object of each relation, likewise.
    """
    n, width = subjects.shape[1], h.shape[-1]
    dense = functools.partial(
      nn.Dense, use_bias=False, kernel_init=nn.initializers.glorot_normal()
    )
    directions = ("forward", "reverse", "self")
    sent = {d: dense(width, name=d)(h) for d in directions}
    b = self.param("b", nn.initializers.zeros, (4, width))
    if self.gated:
      gate = {d: dense(1, name=f"{d}_gate")(h) for d in directions}
      c = self.param("c", nn.initializers.ones, (4,))

    def message(direction: str, edge_type: int, senders: slice) -> Array:
      g = nn.sigmoid(gate[direction][senders] + c[edge_type]) if self.gated else 1
      return g * (sent[direction][senders] + b[edge_type])

    object_rows, relation_rows = slice(None, n), slice(n, None)
    to_objects = objects.T @ message("forward", _OBJ, relation_rows)
    to_objects += subjects.T @ message("reverse", _SUBJ_REVERSED, relation_rows)
    to_relations = subjects @ message("forward", _SUBJ, object_rows)
    to_relations += objects @ message("reverse", _OBJ_REVERSED, object_rows)
    to_self = (nn.sigmoid(gate["self"]) if self.gated else 1) * sent["self"]
    return nn.relu(to_self + jnp.concatenate([to_objects, to_relations]))


class GatedGCN(nn.Module):
  """Encodes each object and each relation as a node, from learned label embeddings.

  It is the edge-gated GCN of Wang et al. 2019 (section 2.2). Padded relations send no
  messages. An object starts as its label's embedding plus the mean of its attributes'.

  With `scored`, a node's first vector e is modulated by its score s (FiLM, Perez et al.
  2018), so that a guess counts for less than a certainty:

    h = e (1 + gamma z) + beta z,  z = 1/2 + ln(max(s, 0.01)) / 4

  Attributes:
    num_labels: size of the vocabulary of labels.
    hidden: width H of embeddings and layers.
    layers: the number of graph convolutions, each with its own weights.
    gated: if false, every gate is 1.
    scored: whether it reads the graph's `scores`.

  Example:
    num_labels = 1 + int(max(graph.labels.max(), graph.predicates.max()))
    gcn = models.GatedGCN(num_labels, hidden=16)
    nodes, _ = gcn.init_with_output(jax.random.key(0), graph)
    assert nodes.values.shape == (len(graph.labels) + len(graph.pairs), 16 + 4)
  """

  num_labels: int
  hidden: int = 1024
  layers: int = 2
  gated: bool = True
  scored: bool = False

  @nn.compact
  def __call__(self, graph: SceneGraph) -> Items:
    """Returns [N + E, H + 4] nodes f_j with their boxes; a relation's is the union."""
    embed = unit_embedding(self.num_labels, self.hidden, name="embed")
    h = embed(jnp.concatenate([graph.labels, graph.predicates]))
    if graph.attributes is not None:
      attributes = _mean_of_attributes(embed(graph.attributes), graph)
      h = h.at[: len(graph.labels)].add(attributes)
    if self.scored:
      gamma = self.param("gamma", nn.initializers.constant(1.5), (self.hidden,))
      beta = self.param("beta", nn.initializers.normal(1.0), (self.hidden,))
      scores = jnp.ones(len(h)) if graph.scores is None else graph.scores
      z = 0.5 + jnp.log(jnp.clip(scores, 0.01, 1))[:, None] / 4
      h = h * (1 + gamma * z) + beta * z
    ends = jax.nn.one_hot(graph.pairs.T, len(graph.labels), dtype=h.dtype)
    subjects, objects = ends * graph.relation_mask[:, None]
    for layer in range(self.layers):
      h = GCNLayer(self.gated, name=f"layer{layer}")(h, subjects, objects)
    boxes = jnp.concatenate([graph.boxes, _boxes.union(*graph.boxes[graph.pairs.T])])
    mask = jnp.concatenate([graph.object_mask, graph.relation_mask])
    return Items(jnp.concatenate([h, boxes], axis=-1), mask)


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
      vectors = vectors + _mean_of_attributes(graph.attribute_vectors, graph)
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


def _mean_of_attributes(vectors: Array, graph: SceneGraph) -> Array:
  """Averages each object's [N, A, W] attribute vectors; zero if it has none."""
  assert graph.attributes is not None
  mask = graph.attributes[..., None] != 0
  return jnp.where(mask, vectors, 0).sum(axis=1) / jnp.maximum(mask.sum(axis=1), 1)
