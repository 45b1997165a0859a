"""Backbones: their common interface, loading one by name, and their grid features.

To add a family, write a file like `_vit.py`, with a Flax module that returns `Maps`
and a function that converts a PyTorch state dict, and add a row to `FAMILIES`.
"""

import functools
import logging
import os
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import NamedTuple, TypeAlias, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from etils.epath import Path
from flax import struct
from jax import Array
from PIL import Image

from sgcap_jax import _boxes
from sgcap_jax._boxes import Boxes
from sgcap_jax._errors import UserError
from sgcap_jax._pytrees import Params
from sgcap_jax._runtime import compiling, storage
from sgcap_jax.data._images import photos as photos_lib
from sgcap_jax.structs import Regions
from sgcap_jax.vision import _per_image, _smolvlm, _vit, _weights
from sgcap_jax.vision._convnets import FullyConnected, resnet_from_torch, vgg_from_torch
from sgcap_jax.vision._maps import Maps, roi_mean
from sgcap_jax.vision._per_image import PerImage
from sgcap_jax.vision._weights import StateDict

_log = logging.getLogger(__name__)
TINY = "tiny"
_SMALLEST_BATCH = (1, 32, 32, 3)


class Backbone(struct.PyTreeNode):
  """A frozen network with its weights, as `load_backbone` returns it.

  It is a pytree, so pass it to compiled functions as an argument. `describe`,
  `describe_cells` and `describe_whole` pool one image's last map. A family with a head
  of its own overrides them, as VGG-16 does to give fc7.

  `regions.network.target` names a class method that returns one: by default `load`, or
  that of your own subclass. It receives `regions.backbone` if it takes `weights`.

  Attributes:
    module: maps [B, H, W, 3] pixels in [0, 1] to `Maps`.
    params: the module's parameters.
    fully_connected: the parameters of fc6 and fc7 if the network has them, or None.
  """

  module: nn.Module = struct.field(pytree_node=False)
  params: Params
  fully_connected: Params = None

  @classmethod
  def load(cls, weights: str) -> "Backbone":
    """Loads a pretrained network of any family that `load_backbone` knows."""
    if cls is not Backbone:  # The result would lack the subclass's overrides.
      raise UserError(
        f"{cls.__name__} needs a `load` of its own. To start from pretrained weights, "
        "give it the `module` and `params` of `vision.load_backbone(weights)`."
      )
    return load(weights)

  def resize(self, image: Image.Image, side: int) -> np.ndarray:
    """Returns the [H, W, 3] uint8 pixels of an upright RGB image, for `image_size`.

    Keep the whole picture, since boxes are fractions of it.
    """
    return photos_lib.squash(image, side, side)

  def __call__(self, pixels: Array | np.ndarray) -> Maps:
    """Computes the feature maps of [B, H, W, 3] uint8 pixels."""
    return cast(Maps, self.module.apply({"params": self.params}, pixels / 255))

  def image_maps(self, pixels: Array | np.ndarray) -> Maps:
    """Computes the feature maps of one [H, W, 3] image, without a batch axis."""
    return jax.tree.map(lambda x: x[0], self(pixels[None]))

  def describe(self, maps: Maps, boxes: Boxes) -> Array:
    """Returns [R, D] features of [R, 4] boxes, given one image's maps."""
    return roi_mean(maps.last, boxes)

  def describe_cells(self, maps: Maps) -> Array:
    """Returns [R, D] features of the cells of one image's last map, row by row."""
    return maps.last.reshape(-1, maps.last.shape[-1])

  def describe_whole(self, maps: Maps) -> Array:
    """Returns the [D] feature of the whole image, given its maps."""
    return maps.last.mean(axis=(0, 1)) if maps.pooled is None else maps.pooled

  def convolutions(self) -> "Backbone":
    """Returns the backbone without its head, to save memory where only maps count."""
    return Backbone(self.module, self.params)


class VGGBackbone(Backbone):
  """A backbone whose feature for a box, a cell or the whole image is fc7."""

  def describe(self, maps: Maps, boxes: Boxes) -> Array:
    variables = {"params": self.fully_connected}
    return jnp.asarray(FullyConnected().apply(variables, maps.fine, boxes))

  def describe_cells(self, maps: Maps) -> Array:
    return self.describe(maps, _boxes.grid(*maps.last.shape[:2]))

  def describe_whole(self, maps: Maps) -> Array:
    return self.describe(maps, _boxes.WHOLE)[0]


class ViTBackbone(Backbone):
  """A backbone whose box features are means of its patches' tokens."""

  resample: Image.Resampling = struct.field(False, default=Image.Resampling.BICUBIC)

  def resize(self, image: Image.Image, side: int) -> np.ndarray:
    """Squashes by the model's own filter, to the nearest whole number of patches."""
    return _vit.squash(image, side, self.module.patch, self.resample)

  def describe(self, maps: Maps, boxes: Boxes) -> Array:
    return roi_mean(maps.fine, boxes)


class SmolVlmBackbone(Backbone):
  """A backbone whose cells are the tokens that SmolVLM's language model reads."""

  resample: Image.Resampling = struct.field(False, default=Image.Resampling.LANCZOS)

  def resize(self, image: Image.Image, side: int) -> np.ndarray:
    """Resizes to the model's own tile, since it gives false captions at other sizes."""
    return _smolvlm.tile(image, cast(_smolvlm.SmolVlmTower, self.module), self.resample)


def _smolvlm_backbone(tensors: StateDict, *settings: _vit.Settings | None) -> Backbone:
  module, params, resample = _smolvlm.from_torch(tensors, *settings)
  return SmolVlmBackbone(module, params, resample=resample)


def _vit_backbone(tensors: StateDict, *settings: _vit.Settings | None) -> Backbone:
  module, params, resample = _vit.from_torch(tensors, *settings)
  return ViTBackbone(module, params, resample=resample)


class Family(NamedTuple):
  """A kind of pretrained backbone: how to recognise and to convert its weights."""

  name: str
  markers: tuple[str, ...]  # Each of its state dicts has one of these tensors.
  convert: Callable[..., Backbone]  # takes the state dict, and each file's JSON or None
  files: tuple[str, ...] = ()  # the settings files beside its weights


FAMILIES = (
  Family("SmolVLM", _smolvlm.MARKERS, _smolvlm_backbone, _vit.FILES),
  Family("SigLIP, CLIP, DINOv2, ViT", _vit.MARKERS, _vit_backbone, _vit.FILES),
  Family("ResNet", ("conv1.weight",), lambda x: Backbone(*resnet_from_torch(x))),
  Family("VGG-16", ("features.0.weight",), lambda x: VGGBackbone(*vgg_from_torch(x))),
)


class TinyBackbone(nn.Module):
  """Three random convolutions, enough to tell flat colours and simple shapes apart.

  Its maps have the strides 4 and 16. The first also has each cell's surroundings.
  """

  @nn.compact
  def __call__(self, pixels: Array) -> Maps:
    x = nn.relu(nn.Conv(16, (3, 3), 2)(1 - pixels))
    x = nn.relu(nn.Conv(32, (3, 3), 2)(x))
    blurred = nn.avg_pool(x, (3, 3), padding="SAME")
    around = nn.Conv(32, (3, 3), kernel_dilation=4)(blurred)
    fine = jnp.concatenate([x, around], axis=-1)
    return Maps(fine, nn.max_pool(x, (4, 4), (4, 4)))


def load_backbone(name: str | os.PathLike[str]) -> Backbone:
  """Loads a pretrained SigLIP, CLIP, DINOv2, ViT, ResNet, VGG-16 or SmolVLM's tower.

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
  assumes bicubic for such a folder, since existing runs were trained that way.
  """
  place = Path(name).expanduser()
  folder = place.parent if place.is_file() else place
  model, preprocessor = (folder / file for file in _vit.FILES)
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
  """Finds a backbone's files, weights first. `tiny` has none: it comes from a seed."""
  if name == TINY:
    return []
  path = _weights.find(name, key)
  with _reading(name, path, key) as tensors:
    files = _family(tensors).files
  return [path, *filter(None, (_weights.beside(name, key, file) for file in files))]


def load(name: str, key: str = "regions.backbone") -> Backbone:
  """Loads a backbone as `load_backbone` does. Errors name the setting `key`."""
  if name == TINY:
    return Backbone(TinyBackbone(), jax.device_put(_tiny_params()))
  path = _weights.find(name, key)
  with _reading(name, path, key) as tensors:
    files = {x: _weights.beside(name, key, x) for x in _family(tensors).files}
    backbone = from_torch(tensors, *(x and _settings(x) for x in files.values()))
  if missing := [file for file, place in files.items() if not place]:
    _log.warning(
      "The backbone %s has no %s, so default settings are assumed. Add that file if "
      "the model was trained with it, or with the backbone from Hugging Face.",
      name,
      missing[0],
    )
  return backbone


@functools.cache
def _tiny_params() -> Params:
  init, pixels = compiling.brief(TinyBackbone().init), np.zeros(_SMALLEST_BATCH, "f4")
  return jax.device_get(init(jax.random.key(0), pixels)["params"])


def from_torch(tensors: StateDict, *settings: _vit.Settings | None) -> Backbone:
  """Converts a state dict of any family, given the contents of its settings files."""
  backbone = _family(tensors).convert(tensors, *settings)
  pixels = backbone.resize(Image.new("RGB", (_STRIDE, _STRIDE)), _STRIDE)
  _weights.check_fit(backbone.module, backbone.params, (1, *pixels.shape))
  return backbone


def _reading(name: str, path: Path, key: str) -> AbstractContextManager[StateDict]:
  *others, last = (family.name for family in FAMILIES)
  return _weights.reading(path, f"{key} is {name}", f"a {', '.join(others)} or {last}")


def _family(tensors: StateDict) -> Family:
  for family in FAMILIES:
    if any(marker in tensors for marker in family.markers):
      return family
  raise ValueError("its tensors' names match no known network")


def _settings(file: Path) -> _vit.Settings:
  if not isinstance(settings := storage.read_json(file), dict):
    raise ValueError(f"{file.name} holds no settings")
  return settings


Photo: TypeAlias = str | os.PathLike[str] | Image.Image | np.ndarray | Array
_STRIDE = 32  # pixels along the side of a cell


def grid_regions(
  backbone: Backbone, pixels: Array | np.ndarray
) -> tuple[Array, Array, Array, Array]:
  """Computes the grid regions of one image. It works under `jax.jit` and `jax.vmap`.

  Args:
    backbone: from `load_backbone`.
    pixels: [H, W, 3] uint8.

  Returns:
    The fields of a `structs.Regions`, in order: the [R, D] features and [R, 4] boxes of
    the cells, row by row; an [R] mask, all true; and the whole image's [D] feature.
  """
  maps = backbone.image_maps(pixels)
  boxes = jnp.asarray(_boxes.grid(*maps.last.shape[:2]))
  mask = jnp.ones(len(boxes), bool)
  return backbone.describe_cells(maps), boxes, mask, backbone.describe_whole(maps)


def grid_extractor(backbone: Backbone, dtype: str = "float32") -> PerImage:
  """Compiles `grid_regions` for many images, with its matmuls in `dtype`.

  Args:
    backbone: from `load_backbone`.
    dtype: `float32`, `bfloat16`, or `auto` for the second where it is faster.

  Example:
    extract = vision.grid_extractor(vision.load_backbone("tiny"), "bfloat16")
    (features, boxes, mask, whole), *_ = extract([np.zeros((32, 32, 3), np.uint8)])
  """
  return _per_image.with_matmuls_in(dtype, grid_regions, backbone)


def grid_features(
  backbone: Backbone, photos: Iterable[Photo], image_size: int = 224
) -> list[Regions]:
  """Extracts grid features from photographs, as `regions.source=grid` does in a run.

  Each photograph is turned upright by its EXIF tag and resized to a square. They go
  through the network one at a time, on one device, and nothing is stored.

  Args:
    backbone: from `load_backbone`.
    photos: paths, Pillow images or [H, W, 3] uint8 arrays, of any sizes.
    image_size: the square's side in pixels. At 224, most give 7 x 7 regions.

  Returns:
    For each photograph, a `structs.Regions` of NumPy arrays. Its features are float32,
    where a run stores them as float16.

  Example:
    backbone = vision.load_backbone("tiny")  # or "timm/resnet50.a1_in1k"
    (grid,) = vision.grid_features(backbone, ["photo.jpg"], image_size=64)
    assert grid.features.shape == (16, 32) and grid.boxes.shape == (16, 4)
  """
  is_one_array = getattr(photos, "ndim", None) == 3
  if is_one_array or isinstance(photos, str | os.PathLike | Image.Image):
    raise UserError(
      "grid_features takes a list of photographs. Put this one in a list."
    )
  if image_size < _STRIDE:
    raise UserError(f"image_size is {image_size}, and must be at least {_STRIDE}.")
  backbone = jax.device_put(backbone)
  resized = (_pixels(backbone, photo, image_size) for photo in photos)
  return [jax.device_get(_extract(backbone, pixels)) for pixels in resized]


@jax.jit
def _extract(backbone: Backbone, pixels: np.ndarray) -> Regions:
  # A run extracts features at this precision too, whatever the user's setting.
  with jax.default_matmul_precision("highest"):
    return Regions(*grid_regions(backbone, pixels))


def _pixels(backbone: Backbone, photo: Photo, side: int) -> np.ndarray:
  """Decodes and resizes a photograph to [H, W, 3] uint8, exactly as a run does."""
  if isinstance(photo, str | os.PathLike):
    image = photos_lib.Decoding(side).load(Path(photo).expanduser()).image
  else:
    image = photos_lib.upright(photos_lib.as_image(photo))
  return backbone.resize(image, side)
