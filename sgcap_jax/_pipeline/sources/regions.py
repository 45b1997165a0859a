"""Extracts region features from a backbone's grid, a parser's boxes, or DETR."""

import functools
import hashlib
import math
from collections.abc import Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from etils.epath import Path
from PIL import Image

from sgcap_jax import _targets
from sgcap_jax._errors import UserError
from sgcap_jax._pipeline.config.sections import (
  DTYPE_KEY,
  DetectorSettings,
  RegionSettings,
)
from sgcap_jax._pipeline.runs.parser import RunningParser, backbone_files_hash
from sgcap_jax._pipeline.sources.source import Inputs, Source
from sgcap_jax._pytrees import PyTree
from sgcap_jax._runtime import hardware
from sgcap_jax.data._images import photos
from sgcap_jax.data._records import Record
from sgcap_jax.data._store import digests
from sgcap_jax.vision import (
  Backbone,
  PerImage,
  _detr,
  _owl,
  _weights,
  grid_extractor,
  grid_regions,
)

_BACKBONE_KEY, _NETWORK_KEY = "regions.backbone", "regions.network"
_PROJECTIONS, _DECIMALS = 2, 2
_BOXES = np.array([[0.1, 0.2, 0.6, 0.9], [0.5, 0, 1, 0.4]], np.float32)
DETECTOR_KEY = "detector.weights"
_ASPECTS = (2 / 3, 1, 3 / 2)  # DETR is compiled once for each shape.


def dtype_setting(dtype: str) -> Record:
  """Returns what a store's settings say of its precision, which is nothing if full."""
  return {} if dtype == "float32" else {DTYPE_KEY: dtype}


def load_backbone(regions: RegionSettings) -> Backbone:
  spec, weights = regions.network, regions.backbone
  return _targets.build_instance(spec, _NETWORK_KEY, Backbone, weights=weights)


def backbone_hash(regions: RegionSettings, cache_dir: Path | None) -> str:
  """Hashes a built-in backbone's files, or a custom one's weights and outputs."""
  if not regions.has_own_backbone:
    return backbone_files_hash(regions.backbone, cache_dir)
  # Running on the CPU gives the same hash with or without an accelerator.
  with jax.default_device(hardware.cpu_for(_NETWORK_KEY)):
    backbone, weights = load_backbone(regions), hashlib.sha256()
    for array in jax.tree.leaves(backbone):
      weights.update(np.asarray(array).tobytes())
    outputs = _probe(backbone, regions.image_size)
  # The import path is left out, so that moving the class does not change the hash.
  arguments = {**regions.network, "target": None}
  return digests.of_value([arguments, weights.hexdigest(), outputs])


@jax.jit
def _features(backbone: Backbone, pixels: np.ndarray) -> list[jax.Array]:
  maps = backbone.image_maps(pixels)
  in_boxes = backbone.describe(maps, _BOXES)
  return [backbone.describe_cells(maps), backbone.describe_whole(maps), in_boxes]


def _probe(backbone: Backbone, side: int) -> list[list[float]]:
  """Summarises the backbone's features of a fixed image, to detect edits of its code.

  The numbers are rounded coarsely enough to agree between machines.
  """
  rng = np.random.RandomState(0)  # Its stream is the same in every version of NumPy.
  blocks = rng.randint(0, 192, (8, 8, 3)).repeat(30, 0).repeat(40, 1)
  image = Image.fromarray((blocks + rng.randint(0, 64, blocks.shape)).astype(np.uint8))
  summaries = []
  for features in _features(backbone, backbone.resize(image, side)):
    x = np.asarray(features, np.float64).ravel()
    norm = np.linalg.norm(x) + 1e-30
    numbers = [np.log(norm), *rng.randn(_PROJECTIONS, len(x)) @ x / norm]
    summaries.append((np.round(numbers, _DECIMALS) + 0).tolist())
  return summaries


class Grid(Source):
  """Extracts one region for each position in the backbone's last feature map."""

  program = "regions"

  def __init__(self, regions: RegionSettings, cache_dir: Path | None) -> None:
    self._regions, self._cache_dir, self.side = regions, cache_dir, regions.image_size

  @functools.cached_property
  def _backbone(self) -> Backbone:
    return load_backbone(self._regions)

  @functools.cached_property
  def network(self) -> PerImage:
    return grid_extractor(self._backbone, self._regions.dtype)

  @functools.cached_property
  def settings(self) -> Record:
    side = self._regions.image_size
    pixels = self._backbone.resize(Image.new("RGB", (side, side)), side)
    count, width = jax.eval_shape(grid_regions, self._backbone, pixels)[0].shape
    return dtype_setting(self._regions.dtype) | {
      "regions.source": "grid",
      "regions.image_size": side,
      _BACKBONE_KEY: backbone_hash(self._regions, self._cache_dir),
      "count": count,
      "width": width,
    }

  def pretrained(self) -> dict[str, str]:
    return (
      {} if self._regions.has_own_backbone else {_BACKBONE_KEY: self._regions.backbone}
    )

  def check(self) -> None:
    self.resize(Image.new("RGB", (self.side, self.side)))

  def resize(self, image: Image.Image) -> PyTree:
    return self._backbone.resize(image, self._regions.image_size)

  def __call__(self, images: Iterable[Inputs]) -> Iterator[Record]:
    outputs = self.network(image.pixels for image in images)
    return (_region_record(_BACKBONE_KEY, *output) for output in outputs)


class InBoxes(Grid):
  """Extracts regions at a parser's top proposals (`rpn`) or detections (`parser`)."""

  def __init__(
    self, regions: RegionSettings, cache_dir: Path | None, parser: RunningParser
  ) -> None:
    super().__init__(regions, cache_dir)
    self._parser, self.side = parser, max(self.side, parser.side)

  @functools.cached_property
  def network(self) -> PerImage:
    return PerImage(self._describe, (self._backbone, self._parser.weights))

  @functools.cached_property
  def settings(self) -> Record:
    return super().settings | {
      "regions.source": self._regions.source,
      "count": self._regions.count,
      "parser": self._parser.trained.digest,
    }

  def pretrained(self) -> dict[str, str]:
    return self._parser.pretrained() | super().pretrained()

  def resize(self, image: Image.Image) -> PyTree:
    return super().resize(image), self._parser.resize(image)

  def _describe(self, constants: PyTree, pixels: PyTree) -> PyTree:
    backbone, parser_weights = constants
    backbone_pixels, parser_pixels = pixels
    count = self._regions.count
    if self._regions.source == "rpn":
      objects = self._parser.propose(parser_weights, parser_pixels, count)
    else:
      objects, _ = self._parser.detect(parser_weights, parser_pixels)
    best = jnp.argsort(jnp.where(objects.mask, -objects.scores, 1))[:count]
    maps, boxes = backbone.image_maps(backbone_pixels), objects.boxes[best]
    features = backbone.describe(maps, boxes)
    return features, boxes, objects.mask[best], backbone.describe_whole(maps)


def detector_hash(settings: DetectorSettings, cache_dir: Path | None) -> str:
  """Hashes the files of the weights that `detector.weights` names."""
  name = settings.weights
  if _owl.is_owl(name, DETECTOR_KEY):
    return digests.joined(_owl.locate(name, DETECTOR_KEY), cache_dir)
  files = [
    _weights.find(name, DETECTOR_KEY),
    _weights.find(name, DETECTOR_KEY, _detr.CONFIG),
  ]
  return digests.joined(files, cache_dir)


class Detector(Source):
  """Runs DETR, and keeps its top `count` distinct boxes, however low their scores."""

  kind = "detections"
  program = "detector"

  def __init__(
    self, settings: DetectorSettings, count: int, cache_dir: Path | None
  ) -> None:
    self._name, self._size, self._count = settings.weights, settings.image_size, count
    self._hash = functools.partial(detector_hash, settings, cache_dir)
    self.side = max(self._shape(max(_ASPECTS)))

  @functools.cached_property
  def names(self) -> list[str]:
    return _detr.class_names(self._name, DETECTOR_KEY)

  @functools.cached_property
  def settings(self) -> Record:
    return {
      "regions.source": "detr",
      DETECTOR_KEY: self._hash(),
      "detector.image_size": self._size,
      "count": self._count,
      "width": _detr.feature_width(
        _weights.find(self._name, DETECTOR_KEY), DETECTOR_KEY
      ),
    }

  @functools.cached_property
  def network(self) -> PerImage:
    module, params = _detr.load(self._name, DETECTOR_KEY)
    return PerImage(functools.partial(_detr.detect, module, self._count), params)

  def pretrained(self) -> dict[str, str]:
    return {DETECTOR_KEY: self._name}

  def notes(self) -> list[str]:
    return [
      "DETR's published weights were trained on the boxes of COCO's train2017, which "
      "has most of Karpathy's validation and test images, but not on their captions."
    ]

  def check(self) -> None:
    _detr.class_names(self._name, DETECTOR_KEY)

  def resize(self, image: Image.Image) -> np.ndarray:
    """Resizes to about `image_size`**2 pixels, at the nearest ratio in `_ASPECTS`."""
    aspect = min(_ASPECTS, key=lambda a: abs(math.log(a * image.height / image.width)))
    return photos.squash(image, *self._shape(aspect))

  def _shape(self, aspect: float) -> list[int]:
    return [32 * round(self._size * aspect**power / 32) for power in (-0.5, 0.5)]

  def __call__(self, images: Iterable[Inputs]) -> Iterator[Record]:
    for regions, labels, scores in self.network(image.pixels for image in images):
      record = _region_record(DETECTOR_KEY, *regions)
      count = len(record["boxes"])
      names = [self.names[label] for label in labels[:count]]
      yield record | {"labels": names, "scores": scores[:count]}


def _region_record(
  key: str, features: np.ndarray, boxes: np.ndarray, mask: np.ndarray, whole: np.ndarray
) -> Record:
  """Drops padded regions and casts features to float16. `key` is named in errors."""
  if not all(np.all(np.abs(x) < np.finfo(np.float16).max) for x in (features, whole)):
    raise UserError(f"The network in {key} gives features that are not finite.")
  return {
    "features": features[mask].astype(np.float16),
    "boxes": boxes[mask],
    "whole": whole.astype(np.float16),
  }
