"""The feature maps that every backbone returns, and what backbones share."""

from typing import NamedTuple

import numpy as np
from jax import Array

from sgcap_jax._boxes import Boxes, roi_align

IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)


class Maps(NamedTuple):
  """A backbone's two feature maps, with or without a leading batch axis.

  Attributes:
    fine: [..., H / 16, W / 16, C] the map that proposals and parsers read.
    last: [..., H / 32, W / 32, D] the final map, whose cells are the grid's regions.
    pooled: [..., D] the network's own vector for the whole image, if it has one.
  """

  fine: Array
  last: Array
  pooled: Array | None = None


def standardize(pixels: Array) -> Array:
  """Normalises [..., 3] colours in [0, 1] by ImageNet's mean and standard deviation."""
  return (pixels - IMAGENET_MEAN) / IMAGENET_STD


def roi_mean(features: Array, boxes: Boxes) -> Array:
  """Returns the [R, C] mean of each box's 7 x 7 RoIAlign bins in a [H, W, C] map."""
  return roi_align(features, boxes, size=1, samples=14)[:, 0, 0]
