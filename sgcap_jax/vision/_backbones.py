"""The table of backbone families, and the loading of a backbone by name.

To add a family, write a file like `_resnet.py`, with a Flax module that returns `Maps`
and a function from a PyTorch state dict to a `Backbone`, and add a row to `FAMILIES`.
"""

import logging
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from etils.epath import Path
from jax import Array

from sgcap_jax._errors import UserError
from sgcap_jax._runtime import storage
from sgcap_jax.vision import _resnet, _vgg, _vit_weights, _weights
from sgcap_jax.vision._maps import Backbone, Maps
from sgcap_jax.vision._weights import StateDict

_log = logging.getLogger(__name__)


class Family(NamedTuple):
  name: str
  markers: tuple[str, ...]  # tensors, of which its state dicts have one
  convert: Callable[..., Backbone]  # takes the state dict, and each file's JSON or None
  files: tuple[str, ...] = ()  # beside the weights


FAMILIES = (
  Family(
    "SigLIP, CLIP, DINOv2, ViT",
    _vit_weights.MARKERS,
    _vit_weights.backbone,
    _vit_weights.FILES,
  ),
  Family("ResNet", ("conv1.weight",), _resnet.backbone),
  Family("VGG-16", ("features.0.weight",), _vgg.backbone),
)
TINY = "tiny"
_SMALLEST_BATCH = (1, 32, 32, 3)


class TinyBackbone(nn.Module):
  """Three random convolutions, enough to tell flat colours and simple shapes apart.

  Its maps have the strides 4 and 16. The first also has each cell's surroundings.
  """

  @nn.compact
  def __call__(self, pixels: Array) -> Maps:
    x = nn.relu(nn.Conv(16, (3, 3), 2)(1 - pixels))
    x = nn.relu(nn.Conv(32, (3, 3), 2)(x))
    around = nn.Conv(32, (3, 3), kernel_dilation=4)(
      nn.avg_pool(x, (3, 3), padding="SAME")
    )
    fine = jnp.concatenate([x, around], axis=-1)
    return Maps(fine, nn.max_pool(x, (4, 4), (4, 4)))


def load_backbone(name: str | os.PathLike[str]) -> Backbone:
  """Loads a pretrained SigLIP, CLIP, DINOv2, ViT, ResNet or VGG-16.

  The Transformers are read as `transformers` saves them, and the others as timm or
  torchvision do. None needs PyTorch.

  Args:
    name: a Hugging Face name such as `google/siglip-base-patch16-224`, which is
      downloaded once and may end in `@REVISION`; a folder with `model.safetensors` and,
      for a Transformer, its `config.json` and `preprocessor_config.json`; or that
      weights file. `tiny` is a small network with fixed random weights, for tests and
      drawn scenes. Its strides are 4 and 16.

  Example:
    backbone = vision.load_backbone("tiny")
    maps = backbone(np.zeros((2, 64, 64, 3), np.uint8))
    assert maps.last.shape == (2, 4, 4, 32)
  """
  check_preprocessor(os.fspath(name), "The backbone")
  return load(os.fspath(name), key="The backbone")


def check_preprocessor(name: str, key: str) -> None:
  """Refuses a SigLIP on disk that does not say how its photographs are resized.

  SigLIP resizes bicubically and SigLIP 2 bilinearly, under one `model_type`. `load`
  takes such a folder for the first, as the runs that were trained on it require.
  """
  place = Path(name).expanduser()
  folder = place.parent if place.is_file() else place
  model, preprocessor = (folder / file for file in _vit_weights.FILES)
  if not model.is_file() or preprocessor.is_file():
    return
  with storage.parsing(model):
    is_siglip = str(_settings(model).get("model_type")).startswith("siglip")
  if is_siglip:
    raise UserError(
      f"{key} is {name}, but there is no {preprocessor}, to say how this SigLIP "
      "resizes photographs. Copy that file from where its weights came from."
    )


def locate(name: str, key: str = "regions.backbone") -> list[Path]:
  """Finds all its files, weights first. `tiny` has none: it comes from a fixed seed."""
  if name == TINY:
    return []
  path = _weights.find(name, key)
  with _reading(name, path, key) as tensors:
    files = _family(tensors).files
  return [path, *filter(None, (_weights.beside(name, key, file) for file in files))]


def load(name: str, key: str = "regions.backbone") -> Backbone:
  """Loads a backbone as `load_backbone` does. Errors name the setting `key`."""
  if name == TINY:
    tiny, pixels = TinyBackbone(), np.zeros(_SMALLEST_BATCH, np.float32)
    return Backbone(tiny, jax.jit(tiny.init)(jax.random.key(0), pixels)["params"])
  path = _weights.find(name, key)
  with _reading(name, path, key) as tensors:
    files = {x: _weights.beside(name, key, x) for x in _family(tensors).files}
    backbone = from_torch(tensors, *(x and _settings(x) for x in files.values()))
  if missing := [file for file, place in files.items() if not place]:
    _log.warning(
      "%s has no %s, so its family's settings are assumed. A model that was trained "
      "with that file, or by the backbone's name, needs it.",
      *(name, missing[0]),
    )
  return backbone


def from_torch(tensors: StateDict, *settings: _vit_weights.Json | None) -> Backbone:
  """Converts a state dict, given the contents of its family's other files."""
  backbone = _family(tensors).convert(tensors, *settings)
  _weights.check_fit(backbone.module, backbone.params, _SMALLEST_BATCH)
  return backbone


def _reading(name: str, path: Path, key: str) -> AbstractContextManager[StateDict]:
  *others, last = (family.name for family in FAMILIES)
  return _weights.reading(path, f"{key} is {name}", f"a {', '.join(others)} or {last}")


def _family(tensors: StateDict) -> Family:
  for family in FAMILIES:
    if any(marker in tensors for marker in family.markers):
      return family
  raise ValueError("its tensors have other names")


def _settings(file: Path) -> _vit_weights.Json:
  if not isinstance(settings := storage.read_json(file), dict):
    raise ValueError(f"{file.name} holds no settings")
  return settings
