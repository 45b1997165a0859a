"""The region proposal network of Faster R-CNN (Ren et al. 2015)."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sgcap_jax import _boxes

_NMS_IOU = 0.7


class AnchorScores(NamedTuple):
  """The objectness logits and box deltas of one image's A anchors."""

  anchors: np.ndarray  # [A, 4]
  logits: Array  # [A, 2] background and object
  deltas: Array  # [A, 4]


class ProposalNetwork(nn.Module):
  """Scores and regresses the anchors of each cell of one [rows, columns, D] map.

  Attributes:
    sizes: square roots of the anchors' areas, as fractions of the image's side.
    ratios: the anchors' heights over their widths.
    width: the channels of the 3 x 3 convolution.
    min_side: a proposal with a shorter side than this is dropped.
    before_nms: how many of the best proposals go into NMS.
  """

  sizes: tuple[float, ...]
  ratios: tuple[float, ...] = (0.5, 1, 2)
  width: int = 512
  min_side: float = 0
  before_nms: int = 6000

  @nn.compact
  def __call__(self, features: Array) -> AnchorScores:
    cells = _boxes.grid(*features.shape[:2])
    centres = (cells[:, None, :2] + cells[:, None, 2:]) / 2
    sides = np.array(
      [(size / r**0.5, size * r**0.5) for size in self.sizes for r in self.ratios],
      np.float32,
    )
    anchors = np.concatenate([centres - sides / 2, centres + sides / 2], axis=-1)

    def head(name: str, numbers: int) -> Array:
      small = nn.initializers.normal(0.01)
      layer = nn.Dense(numbers * len(sides), kernel_init=small, name=name)
      return layer(x).reshape(-1, numbers)

    x = nn.relu(nn.Conv(self.width, (3, 3), name="conv")(features))
    return AnchorScores(anchors.reshape(-1, 4), head("scores", 2), head("deltas", 4))

  def propose(self, features: Array, count: int) -> tuple[Array, Array, Array]:
    """Returns [count, 4] boxes, best first, with their probabilities and mask."""
    anchors, logits, deltas = self(features)
    boxes = _boxes.decode(deltas, anchors)
    is_wide = (boxes[:, 2:] - boxes[:, :2]).min(axis=1) >= self.min_side
    log_odds = jnp.where(is_wide, logits[:, 1] - logits[:, 0], -jnp.inf)
    log_odds, best = jax.lax.top_k(log_odds, min(self.before_nms, len(log_odds)))
    kept, mask = _boxes.nms(boxes[best], log_odds, _NMS_IOU, count)
    return boxes[best[kept]], nn.sigmoid(log_odds[kept]), mask
