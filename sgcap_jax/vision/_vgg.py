"""VGG-16 (Simonyan and Zisserman 2015), with timm's and torchvision's weights."""

import flax.linen as nn
import numpy as np
from jax import Array

from sgcap_jax import _boxes
from sgcap_jax._boxes import Boxes
from sgcap_jax._pytrees import Params
from sgcap_jax.vision import _weights
from sgcap_jax.vision._maps import Maps, standardize
from sgcap_jax.vision._weights import StateDict

# The width of each stage, and its convolutions' places in PyTorch's `features`.
_STAGES = (
  (64, (0, 2)),
  (128, (5, 7)),
  (256, (10, 12, 14)),
  (512, (17, 19, 21)),
  (512, (24, 26, 28)),
)


class VGG16(nn.Module):
  """Maps pixels [B, H, W, 3] in [0, 1] to conv5_3 and pool5."""

  @nn.compact
  def __call__(self, pixels: Array) -> Maps:
    pooled = standardize(pixels)
    for width, places in _STAGES:
      x = pooled
      for place in places:
        x = nn.relu(nn.Conv(width, (3, 3), name=f"features.{place}")(x))
      pooled = nn.max_pool(x, (2, 2), (2, 2))
    return Maps(x, pooled)


class FullyConnected(nn.Module):
  """Maps conv5_3 [H, W, 512] and boxes [R, 4] to fc7 [R, 4096].

  A box is resampled to 14 x 14 and goes through pool5, so the whole of a 224-pixel
  image gets exactly the fc7 that the classifier computes.
  """

  @nn.compact
  def __call__(self, features: Array, boxes: Boxes) -> Array:
    x = nn.max_pool(_boxes.roi_align(features, boxes, 14, samples=1), (2, 2), (2, 2))
    x = nn.relu(nn.Dense(4096, name="fc6")(x.reshape(len(x), -1)))
    return nn.relu(nn.Dense(4096, name="fc7")(x))


def from_torch(tensors: StateDict) -> tuple[VGG16, Params, Params]:
  """Converts a state dict to the network, its parameters, and those of fc6 and fc7."""

  def layer(name: str, kernel: np.ndarray) -> dict[str, np.ndarray]:
    return {"kernel": kernel, "bias": tensors[f"{name}.bias"]}

  names = (f"features.{place}" for _, places in _STAGES for place in places)
  convolutions = {
    name: layer(name, tensors[f"{name}.weight"].transpose(2, 3, 1, 0)) for name in names
  }
  fc6, fc7 = "pre_logits.fc1", "pre_logits.fc2"  # timm's names
  if f"{fc6}.weight" not in tensors:
    fc6, fc7 = "classifier.0", "classifier.3"  # torchvision's names
  channels_last = tensors[f"{fc6}.weight"].reshape(-1, 512, 7, 7).transpose(2, 3, 1, 0)
  fully_connected = {
    "fc6": layer(fc6, channels_last.reshape(7 * 7 * 512, -1)),
    "fc7": layer(fc7, tensors[f"{fc7}.weight"].squeeze().T),
  }
  _weights.check_fit(FullyConnected(), fully_connected, (2, 2, 512), (1, 4))
  return VGG16(), convolutions, fully_connected
