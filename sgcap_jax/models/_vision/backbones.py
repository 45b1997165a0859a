"""Frozen networks that turn pixels into a grid of features."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import safetensors.numpy
from jax import Array

from sgcap_jax._errors import UserError
from sgcap_jax.models._vision import resnet

TINY = "tiny"
_WEIGHTS_FILE = "model.safetensors"


class TinyBackbone(nn.Module):
  """Two random convolutions, enough to tell flat colours and simple shapes apart."""

  @nn.compact
  def __call__(self, pixels: Array) -> Array:
    x = nn.relu(nn.Conv(16, (3, 3), 2)(1 - pixels))
    x = nn.relu(nn.Conv(32, (3, 3), 2)(x))
    return nn.max_pool(x, (4, 4), (4, 4))


@dataclasses.dataclass(frozen=True)
class Backbone:
  module: nn.Module
  params: Any
  weights: Path | None  # None if they are drawn from a fixed seed

  def grid_shape(self, image_size: int) -> tuple[int, ...]:
    """Rows, columns and width of the features of a square image."""
    pixels = jax.ShapeDtypeStruct((1, image_size, image_size, 3), np.float32)
    return jax.eval_shape(self.module.apply, {"params": self.params}, pixels).shape[1:]


def load(name: str) -> Backbone:
  """`tiny`, or a ResNet-50 by its Hugging Face name, folder or safetensors file."""
  if name == TINY:
    pixels = np.zeros((1, 16, 16, 3), np.float32)
    params = jax.jit(TinyBackbone().init)(jax.random.key(0), pixels)["params"]
    return Backbone(TinyBackbone(), params, None)
  path = _find_weights(name)
  try:
    module, params = resnet.from_torch(safetensors.numpy.load_file(path))
    pixels = np.zeros((1, 32, 32, 3), np.float32)
    expected = jax.eval_shape(module.init, jax.random.key(0), pixels)["params"]
    if jax.tree.map(np.shape, expected) != jax.tree.map(np.shape, params):
      raise ValueError("its layers have other names or shapes")
  except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
    raise UserError(
      f"regions.backbone: {path} is not a ResNet-50 in timm's layout ({error})."
    ) from error
  return Backbone(module, params, path)


def _find_weights(name: str) -> Path:
  local = Path(name).expanduser()
  for path in (local, local / _WEIGHTS_FILE):
    if path.is_file():
      return path
  os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
  import huggingface_hub

  try:
    return Path(huggingface_hub.hf_hub_download(name, _WEIGHTS_FILE))
  except Exception as error:  # The hub's client raises many kinds.
    raise UserError(
      f"regions.backbone is {name!r}, which is neither a folder with {_WEIGHTS_FILE} "
      f"nor to be had from Hugging Face: {str(error).splitlines()[0]}"
    ) from error
