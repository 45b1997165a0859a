"""ResNet (He et al. 2016) for inference, with timm's and torchvision's weights."""

import flax.linen as nn
import numpy as np
from jax import Array

from sgcap_jax._pytrees import Params
from sgcap_jax.vision._maps import Maps, standardize
from sgcap_jax.vision._weights import StateDict

_BATCH_NORM_EPSILON = 1e-5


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


def from_torch(tensors: StateDict) -> tuple[ResNet, Params]:
  """Returns the network that a state dict describes, and its parameters."""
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
