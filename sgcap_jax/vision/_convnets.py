"""Convolutional backbones: ResNet and VGG-16, with timm's or torchvision's weights."""

import flax.linen as nn
import numpy as np
from jax import Array

from sgcap_jax import _boxes
from sgcap_jax._boxes import Boxes
from sgcap_jax._pytrees import Params
from sgcap_jax.vision import _weights
from sgcap_jax.vision._maps import Maps, standardize
from sgcap_jax.vision._weights import StateDict

_BATCH_NORM_EPSILON = 1e-5
# Each row has a stage's width, and its convolutions' places in PyTorch's `features`.
_VGG_STAGES = (
  (64, (0, 2)),
  (128, (5, 7)),
  (256, (10, 12, 14)),
  (512, (17, 19, 21)),
  (512, (24, 26, 28)),
)


class ResNet(nn.Module):
  """ResNet (He et al. 2016) without its classifier, for inference.

  Batch normalisation is frozen, so it is folded into each convolution.
  `load_backbone` gives one with pretrained weights.

  Attributes:
    depths: how many blocks each stage has.
    bottleneck: true for ResNet-50 and 101, false for ResNet-18.
  """

  depths: tuple[int, ...] = (3, 4, 6, 3)
  bottleneck: bool = True

  @nn.compact
  def __call__(self, pixels: Array) -> Maps:
    """Maps [B, H, W, 3] pixels in [0, 1] to the outputs of the last two stages."""

    def conv(name: str, x: Array, width: int, size: int, stride: int = 1) -> Array:
      return nn.Conv(width, (size, size), stride, padding=size // 2, name=name)(x)

    x = nn.relu(conv("conv1", standardize(pixels), 64, 7, 2))
    x = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
    stages = []
    for stage, depth in enumerate(self.depths):
      width = 64 * 2**stage
      for block in range(depth):
        name = f"layer{stage + 1}.{block}"
        stride = 2 if stage > 0 and block == 0 else 1
        if self.bottleneck:
          y = nn.relu(conv(f"{name}.conv1", x, width, 1))
          y = nn.relu(conv(f"{name}.conv2", y, width, 3, stride))
          y = conv(f"{name}.conv3", y, 4 * width, 1)
        else:
          y = nn.relu(conv(f"{name}.conv1", x, width, 3, stride))
          y = conv(f"{name}.conv2", y, width, 3)
        if x.shape != y.shape:
          x = conv(f"{name}.downsample.0", x, y.shape[-1], 1, stride)
        x = nn.relu(x + y)
      stages.append(x)
    return Maps(*stages[-2:])


def resnet_from_torch(tensors: StateDict) -> tuple[ResNet, Params]:
  """Converts a PyTorch state dict to the ResNet that it describes, and its weights."""
  params = {}
  for key, kernel in tensors.items():
    if kernel.ndim != 4:
      continue
    name = key.removesuffix(".weight")
    norm = name.replace("conv", "bn").replace("downsample.0", "downsample.1")
    variance = tensors[f"{norm}.running_var"]
    scale = tensors[f"{norm}.weight"] / np.sqrt(variance + _BATCH_NORM_EPSILON)
    params[name] = {
      "kernel": kernel.transpose(2, 3, 1, 0) * scale,
      "bias": tensors[f"{norm}.bias"] - tensors[f"{norm}.running_mean"] * scale,
    }
  depths = tuple(
    sum(name.startswith(f"layer{stage}.") and name.endswith("conv1") for name in params)
    for stage in (1, 2, 3, 4)
  )
  return ResNet(depths, bottleneck="layer1.0.conv3" in params), params


class VGG16(nn.Module):
  """The convolutions of VGG-16 (Simonyan and Zisserman 2015)."""

  @nn.compact
  def __call__(self, pixels: Array) -> Maps:
    """Maps [B, H, W, 3] pixels in [0, 1] to conv5_3 and pool5."""
    pooled = standardize(pixels)
    for width, places in _VGG_STAGES:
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


def vgg_from_torch(tensors: StateDict) -> tuple[VGG16, Params, Params]:
  """Converts a state dict to the network, its parameters, and those of fc6 and fc7."""

  def layer(name: str, kernel: np.ndarray) -> dict[str, np.ndarray]:
    return {"kernel": kernel, "bias": tensors[f"{name}.bias"]}

  names = (f"features.{place}" for _, places in _VGG_STAGES for place in places)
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
