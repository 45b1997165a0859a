"""Regions whose features come from the backbone that the `regions` section names."""

import functools
import hashlib
from collections.abc import Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from etils.epath import Path
from PIL import Image

from sgcap_jax import _targets
from sgcap_jax._pipeline.config.sections import RegionSettings
from sgcap_jax._pipeline.sources.parsed import RunningParser, backbone_files_hash
from sgcap_jax._pipeline.sources.source import Inputs, Source, region_record
from sgcap_jax._pytrees import PyTree
from sgcap_jax._runtime import hardware
from sgcap_jax.data._records import Record
from sgcap_jax.data._store import digests
from sgcap_jax.vision import Backbone, grid_regions
from sgcap_jax.vision._per_image import PerImage

_KEY, _NETWORK_KEY = "regions.backbone", "regions.network"
_PROJECTIONS, _DECIMALS = 2, 2
_BOXES = np.array([[0.1, 0.2, 0.6, 0.9], [0.5, 0, 1, 0.4]], np.float32)


def load_backbone(regions: RegionSettings) -> Backbone:
  spec, weights = regions.network, regions.backbone
  return _targets.build_instance(spec, _NETWORK_KEY, Backbone, weights=weights)


def backbone_hash(regions: RegionSettings, cache_dir: Path | None) -> str:
  """Hashes a pretrained network by its files, and a user's own by what it computes."""
  if not regions.has_own_backbone:
    return backbone_files_hash(regions.backbone, cache_dir)
  # The CPU computes it, so that it is the same on a machine with an accelerator.
  with jax.default_device(hardware.cpu_for(_NETWORK_KEY)):
    backbone, weights = load_backbone(regions), hashlib.sha256()
    for array in jax.tree.leaves(backbone):
      weights.update(np.asarray(array).tobytes())
    outputs = _probe(backbone, regions.image_size)
  arguments = {**regions.network, "target": None}  # Moving a class is no change.
  return digests.of_value([arguments, weights.hexdigest(), outputs])


@jax.jit
def _features(backbone: Backbone, pixels: np.ndarray) -> list[jax.Array]:
  maps = backbone.image_maps(pixels)
  in_boxes = backbone.describe(maps, _BOXES)
  return [backbone.describe_cells(maps), backbone.describe_whole(maps), in_boxes]


def _probe(backbone: Backbone, side: int) -> list[list[float]]:
  """Summarises the features of a fixed image, so that an edit of the code shows.

  The numbers are rounded far above the differences between machines.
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
  """One region for each cell of the backbone's last feature map."""

  program = "regions"

  def __init__(self, regions: RegionSettings, cache_dir: Path | None) -> None:
    self._regions, self._cache_dir, self.side = regions, cache_dir, regions.image_size

  @functools.cached_property
  def _backbone(self) -> Backbone:
    return load_backbone(self._regions)

  @functools.cached_property
  def network(self) -> PerImage:
    return PerImage(grid_regions, self._backbone)

  @functools.cached_property
  def settings(self) -> Record:
    side = self._regions.image_size
    pixels = self._backbone.resize(Image.new("RGB", (side, side)), side)
    count, width = jax.eval_shape(grid_regions, self._backbone, pixels)[0].shape
    return {
      "regions.source": "grid",
      "regions.image_size": side,
      _KEY: backbone_hash(self._regions, self._cache_dir),
      "count": count,
      "width": width,
    }

  def pretrained(self) -> dict[str, str]:
    return {} if self._regions.has_own_backbone else {_KEY: self._regions.backbone}

  def check(self) -> None:
    self.resize(Image.new("RGB", (self.side, self.side)))

  def resize(self, image: Image.Image) -> PyTree:
    return self._backbone.resize(image, self._regions.image_size)

  def __call__(self, images: Iterable[Inputs]) -> Iterator[Record]:
    outputs = self.network(image.pixels for image in images)
    return (region_record(_KEY, *output) for output in outputs)


class InBoxes(Grid):
  """Regions in a parser's best proposals (`rpn`) or its best objects (`parser`)."""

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
