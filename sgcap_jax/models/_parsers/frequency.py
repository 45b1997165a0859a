"""The frequency baseline (Zellers et al. 2018)."""

from collections.abc import Iterable

import flax.linen as nn
import jax.numpy as jnp

from sgcap_jax._pytrees import Params
from sgcap_jax.models._parsers import counting, layers
from sgcap_jax.models._parsers.protocol import Parser
from sgcap_jax.structs import Candidates, Parse, SceneGraph

_MIN_COUNT = 1e-12


class FrequencyBaseline(Parser):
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
    dropout: after those two.
  """

  inputs: str = "labels"
  pool_size: int = 7
  fc_width: int = 4096
  dropout: float = 0.5

  @property
  def reads_pixels(self) -> bool:
    return "pixels" in layers.input_names(self.inputs, ("labels", "pixels"))

  @nn.compact
  def __call__(self, candidates: Candidates) -> Parse:
    labels, logits, deltas = candidates.labels, None, None
    if self.reads_pixels:
      pool = layers.BoxFeatures(self.pool_size, self.fc_width, self.dropout)
      x = pool(candidates.features, candidates.boxes)  # type: ignore[arg-type]
      logits = layers.class_logits(x, self.num_classes)
      deltas = layers.box_deltas(x, self.num_classes)
      labels = jnp.where(labels > 0, labels, logits[:, 1:].argmax(axis=1) + 1)
    n = counting.stored(self)[*labels[candidates.pairs.T]]
    return Parse(jnp.log(jnp.maximum(n, _MIN_COUNT)), logits, deltas)

  @nn.nowrap
  def initial_params(
    self, params: Params, graphs: Iterable[SceneGraph], fc_layers: Params
  ) -> Params:
    n = counting.count(graphs, self.num_classes, self.num_predicates)
    n[..., 0] += 1
    return params | {"counts": n.ravel()}
