"""Factorizable Net (Li et al. 2018), the parser of Wang et al. 2019, as released."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from sgcap_jax import _boxes
from sgcap_jax.models import _parser
from sgcap_jax.structs import Candidates, Parse

_CLUSTER_IOU = 0.5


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
    return Parse(predicates, _parser.class_logits(nn.relu(o), self.num_classes), deltas)
