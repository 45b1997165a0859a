"""The parsers that pass messages between objects and their relations.

Li and Jiang 2019 use `MessagePassing`, and Wang et al. 2019 use `FactorizableNet`.
"""

import functools
from collections.abc import Iterable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sgcap_jax import _boxes
from sgcap_jax._errors import check_choice
from sgcap_jax._pytrees import Params, PyTree
from sgcap_jax.models import _parser
from sgcap_jax.models._layers import Dropout, unit_embedding
from sgcap_jax.structs import Candidates, Parse, SceneGraph

_POOLINGS = ("gated", "gated_mean", "mean", "max")
_CLUSTER_IOU = 0.5


class GRU(nn.Module):
  """The parser's GRU (Li and Jiang 2019, eqs. 12-15). Each term has its own weights.

    z, r = sigmoid(W x + U h)
    h <- (1 - z) h + z tanh(W x + U (r h))

  Flax's `GRUCell` differs: it applies r after U.
  """

  @nn.compact
  def __call__(self, x: Array, h: Array) -> Array:
    """Updates [..., H] states h, given [..., H] inputs x."""
    width = h.shape[-1]
    gates, candidate = jnp.split(nn.Dense(3 * width, name="W")(x), [2 * width], -1)
    gates += nn.Dense(2 * width, use_bias=False, name="U_gates")(h)
    z, r = jnp.split(nn.sigmoid(gates), 2, axis=-1)
    candidate += nn.Dense(width, use_bias=False, name="U")(r * h)
    return (1 - z) * h + z * jnp.tanh(candidate)


class MessagePassing(_parser.Parser):
  """The iterative message passing parser of Xu et al. 2017.

  Nodes h_i [N, H] and edges e_ij [E, H] take one GRU step on their inputs, and then
  `rounds` of:

    m_ij = sigmoid(w1'[h_i; e_ij]) h_i + sigmoid(w2'[h_j; e_ij]) h_j
    e_ij <- GRU_edge(m_ij, e_ij)
    m_i  = sum_j sigmoid(w3'[h_i; e_ij]) e_ij + sum_j sigmoid(w4'[h_i; e_ji]) e_ji
    h_i  <- GRU_node(m_i, h_i)

  Attributes:
    num_classes: object classes, with the background.
    num_predicates: predicates, with "none".
    inputs: any of `pixels`, `labels` and `geometry`, with commas between.
    hidden: H, the width of both GRUs.
    rounds: how often messages are passed; all rounds share their weights.
    pooling: `gated` as above; `gated_mean` divides m_i by the node's edges, so that
      it holds for any number of them; `mean` and `max` have no gates.
    pool_size: RoIAlign bins along each side of a box.
    fc_width: the width of fc6 and fc7. At 4096, with 7 bins, they start from VGG-16's.
    dropout: the rate after those, and after the layers that read labels and geometry.
    classifies: with pixels, whether it names the objects too, or only relates them.
  """

  inputs: str = "pixels"
  hidden: int = 512
  rounds: int = 2
  pooling: str = "gated"
  pool_size: int = 7
  fc_width: int = 4096
  dropout: float = 0.5
  classifies: bool = True

  @property
  def reads_pixels(self) -> bool:
    return self.classifies and "pixels" in _parser.input_names(self.inputs)

  @property
  def learns_from_labels(self) -> bool:
    return "labels" in _parser.input_names(self.inputs)

  @nn.compact
  def __call__(self, candidates: Candidates) -> Parse:
    check_choice("The parser's pooling", self.pooling, _POOLINGS)
    node_gru, edge_gru = GRU(name="node_gru"), GRU(name="edge_gru")
    gates = [nn.Dense(1, name=f"w{number}") for number in (1, 2, 3, 4)]
    subjects, objects = _parser.one_hot_ends(candidates)

    def gated(gate: int, node: Array, edge: Array, message: Array) -> Array:
      if not self.pooling.startswith("gated"):
        return message
      return nn.sigmoid(gates[gate](jnp.concatenate([node, edge], -1))) * message

    x_nodes, x_edges = self._inputs(candidates)
    h = node_gru(x_nodes, jnp.zeros_like(x_nodes))  # [N, H]
    e = edge_gru(x_edges, jnp.zeros_like(x_edges))  # [E, H]
    for _ in range(self.rounds):
      h_i, h_j = subjects @ h, objects @ h
      e = edge_gru(self._pool_ends(gated(0, h_i, e, h_i), gated(1, h_j, e, h_j)), e)
      outgoing, incoming = gated(2, h_i, e, e), gated(3, h_j, e, e)
      h = node_gru(self._pool_edges(outgoing, incoming, subjects, objects), h)

    predicates = nn.Dense(self.num_predicates, name="predicates")(e)
    if not self.reads_pixels:
      return Parse(predicates)
    logits = _parser.class_logits(h, self.num_classes, candidates)
    return Parse(predicates, logits, _parser.box_deltas(h, self.num_classes))

  @nn.nowrap
  def _inputs(self, candidates: Candidates) -> tuple[Array, Array]:
    """Returns the [N, H] inputs of the nodes, and the [E, H] inputs of the edges."""
    boxes, (i, j) = candidates.boxes, candidates.pairs.T
    nodes, edges = [], []
    if self.learns_from_labels:
      table = unit_embedding(self.num_classes, self.hidden // 2, name="labels")
      labels = table(candidates.labels)
      nodes, edges = [labels], [labels[i], labels[j]]
    if "geometry" in _parser.input_names(self.inputs):
      nodes.append(_parser.box_geometry(boxes))
      edges.append(_parser.pair_geometry(boxes[i], boxes[j]))

    def joined(name: str, parts: list[Array], boxes: Array) -> Array:
      read = []
      if parts:
        layer = nn.Dense(2 * self.hidden, name=f"{name}_facts")
        read.append(Dropout(self.dropout)(nn.relu(layer(jnp.concatenate(parts, -1)))))
      if "pixels" in _parser.input_names(self.inputs):
        sizes = self.pool_size, self.fc_width, self.dropout
        pool = _parser.BoxFeatures(*sizes, name=f"{name}_pixels")
        read.append(pool(candidates, boxes))
      return nn.Dense(self.hidden, name=f"{name}_input")(jnp.concatenate(read, -1))

    unions = _boxes.union(boxes[i], boxes[j])
    return joined("node", nodes, boxes), nn.relu(joined("edge", edges, unions))

  @nn.nowrap
  def _pool_ends(self, from_subject: Array, from_object: Array) -> Array:
    """Pools the [E, H] messages of each edge's two nodes into its input m_ij."""
    if self.pooling == "max":
      return jnp.maximum(from_subject, from_object)
    return (from_subject + from_object) / (2 if self.pooling == "mean" else 1)

  @nn.nowrap
  def _pool_edges(
    self, outgoing: Array, incoming: Array, subjects: Array, objects: Array
  ) -> Array:
    """Pools edges' [E, H] messages into each node's input m_i; 0 without edges."""
    incidence = (subjects + objects).T  # [N, E]
    degree = incidence.sum(axis=1, keepdims=True)
    if self.pooling == "max":
      best = jnp.where(incidence[..., None] > 0, outgoing, -jnp.inf).max(axis=1)
      return jnp.where(degree > 0, best, 0)
    total = subjects.T @ outgoing + objects.T @ incoming
    return total if self.pooling == "gated" else total / jnp.maximum(degree, 1)

  @nn.nowrap
  def initial_params(
    self, params: Params, graphs: Iterable[SceneGraph], fc_layers: Params
  ) -> Params:
    def shapes(tree: Params) -> PyTree:
      return jax.tree.map(np.shape, tree)

    if fc_layers is None or shapes(params.get("node_pixels")) != shapes(fc_layers):
      return params
    return params | {"node_pixels": fc_layers, "edge_pixels": fc_layers}


def cluster(candidates: Candidates, count: int) -> tuple[Array, Array]:
  """Clusters the pairs into subgraphs, by NMS on their union boxes.

  Each box that is kept is a subgraph, and holds the pairs that it suppresses. A pair
  that is left over after `count` joins the subgraph that it overlaps most.

  Returns:
    The [count, 4] boxes of the subgraphs, and the [E] subgraph index of each pair.
  """
  unions = _boxes.union(*candidates.boxes[candidates.pairs.T])
  scores = candidates.scores[candidates.pairs].prod(axis=1)
  kept, mask = _boxes.take_greedily(
    jnp.where(candidates.pair_mask, scores, -jnp.inf),
    lambda best: _boxes.iou(unions, unions[best]) >= _CLUSTER_IOU,
    count,
  )
  overlap = jnp.where(mask, _boxes.iou(unions[:, None], unions[kept]), -1)
  return unions[kept], jnp.minimum(overlap, _CLUSTER_IOU).argmax(axis=1)


class FactorizableNet(_parser.Parser):
  """The Factorizable Net parser of Li et al. 2018, as in its released code.

  Objects o_i [N, H] and subgraph maps S_k [K, X, H], of X = pool_size^2 cells x, take
  one round of spatial-weighted message passing:

    p = softmax over (k with i, x) of <A relu(o_i), B relu(S_k[x])> / sqrt(H / 2)
    o_i += W relu(sum p S_k[x])
    q = softmax over i in k of <C relu(S_k[x]), D relu(o_i)> / sqrt(H / 2)
    S_k[x] += W' relu(sum q o_i)

  Spatial-sensitive relation inference then reads the predicate of a pair (i, j) in
  subgraph k from the [X, H / 2] map

    Z[x] = W_s relu(o_i) + W_o relu(o_j) + W_r relu(S_k[x])

  Attributes:
    num_classes: object classes, with the background.
    num_predicates: predicates, with "none".
    hidden: H, the width of objects and of cells.
    pool_size: RoIAlign bins along each side of a box.
    subgraphs: K, the most that an image has.
  """

  hidden: int = 512
  pool_size: int = 7
  subgraphs: int = 256

  @nn.compact
  def __call__(self, candidates: Candidates) -> Parse:
    def dense(name: str, x: Array, shrink: int = 1) -> Array:
      return nn.Dense(self.hidden // shrink, name=name)(nn.relu(x))

    pooled = functools.partial(_parser.roi_bins, candidates, size=self.pool_size)
    count = min(self.subgraphs, len(candidates.pairs))
    boxes, subgraph_index = cluster(candidates, count)
    incidence = jnp.asarray(sum(_parser.one_hot_ends(candidates)))  # [E, N]
    member = incidence.T @ jax.nn.one_hot(subgraph_index, count) > 0  # [N, K]

    o = pooled(candidates.boxes).reshape(len(member), -1)
    o = dense("object2", nn.Dense(self.hidden, name="object1")(o))  # [N, H]
    s = nn.relu(nn.Conv(self.hidden, (3, 3), name="subgraph1")(pooled(boxes)))
    s = nn.Conv(self.hidden, (3, 3), name="subgraph2")(s)
    s = s.reshape(count, -1, self.hidden)  # [K, X, H]
    deltas = _parser.box_deltas(nn.relu(o), self.num_classes)

    def weights(objects: Array, cells: Array, over: tuple[int, ...]) -> Array:
      match = jnp.einsum("nh,kxh->nkx", objects, cells) / (self.hidden / 2) ** 0.5
      return jax.nn.softmax(match, axis=over, where=member[..., None])

    p = weights(dense("A", o, 2), dense("B", s, 2), over=(1, 2))
    q = weights(dense("D", o, 2), dense("C", s, 2), over=(0,))
    o, s = (
      o + dense("W_objects", jnp.einsum("nkx,kxh->nh", p, s)),
      s + dense("W_subgraphs", jnp.einsum("nkx,nh->kxh", q, o)),
    )

    i, j = candidates.pairs.T
    z = (dense("W_s", o, 2)[i] + dense("W_o", o, 2)[j])[:, None]
    z = dense("bottleneck", z + dense("W_r", s, 2)[subgraph_index], 4)  # [E, X, H / 4]
    z = dense("relation", z.reshape(len(z), -1))
    predicates = nn.Dense(self.num_predicates, name="predicates")(nn.relu(z))
    logits = _parser.class_logits(nn.relu(o), self.num_classes, candidates)
    return Parse(predicates, logits, deltas)
