"""DETR's objects and their features, and the names that a parser has for them."""

import functools
import math
from collections.abc import Collection, Iterable, Iterator

import numpy as np
from etils.epath import Path
from PIL import Image

from sgcap_jax._errors import UserError, some
from sgcap_jax._pipeline.config.sections import DetectorSettings
from sgcap_jax._pipeline.sources.source import Inputs, Source, region_record
from sgcap_jax.data._images import photos
from sgcap_jax.data._io import fields
from sgcap_jax.data._records import Record
from sgcap_jax.data._store import digests
from sgcap_jax.vision import _detr, _weights
from sgcap_jax.vision._per_image import PerImage

_KEY = "detector.weights"
_ASPECTS = (2 / 3, 1, 3 / 2)  # DETR is compiled once for each shape.


def detector_hash(settings: DetectorSettings, cache_dir: Path | None) -> str:
  """Hashes the files of the weights that `detector.weights` names."""
  name = settings.weights
  files = [_weights.find(name, _KEY), _weights.find(name, _KEY, _detr.CONFIG)]
  return digests.joined(files, cache_dir)


class Detector(Source):
  """Finds DETR's `count` best boxes, however unsure, without near-duplicates."""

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
    return _detr.class_names(self._name, _KEY)

  @functools.cached_property
  def settings(self) -> Record:
    return {
      "regions.source": "detr",
      _KEY: self._hash(),
      "detector.image_size": self._size,
      "count": self._count,
      "width": _detr.feature_width(_weights.find(self._name, _KEY), _KEY),
    }

  @functools.cached_property
  def network(self) -> PerImage:
    module, params = _detr.load(self._name, _KEY)
    return PerImage(functools.partial(_detr.detect, module, self._count), params)

  def pretrained(self) -> dict[str, str]:
    return {_KEY: self._name}

  def notes(self) -> list[str]:
    return [
      "DETR's published weights were trained on the boxes of COCO's train2017, which "
      "has most of Karpathy's validation and test images, but not on their captions."
    ]

  def check(self) -> None:
    _detr.class_names(self._name, _KEY)

  def resize(self, image: Image.Image) -> np.ndarray:
    """Squashes an image to about `image_size` squared pixels, in the nearest shape."""
    aspect = min(_ASPECTS, key=lambda a: abs(math.log(a * image.height / image.width)))
    return photos.squash(image, *self._shape(aspect))

  def _shape(self, aspect: float) -> list[int]:
    return [32 * round(self._size * aspect**power / 32) for power in (-0.5, 0.5)]

  def __call__(self, images: Iterable[Inputs]) -> Iterator[Record]:
    for regions, labels, scores in self.network(image.pixels for image in images):
      record = region_record(_KEY, *regions)
      count = len(record["boxes"])
      names = [self.names[label] for label in labels[:count]]
      yield record | {"labels": names, "scores": scores[:count]}


# These are the names that VRD and Visual Genome have for COCO's classes, best first.
_OTHER_NAMES = {
  "airplane": ("plane",),
  "backpack": ("bag",),
  "baseball bat": ("bat",),
  "baseball glove": ("glove",),
  "bicycle": ("bike",),
  "cell phone": ("phone",),
  "couch": ("sofa",),
  "dining table": ("table",),
  "eye glasses": ("glasses",),
  "fire hydrant": ("hydrant",),
  "handbag": ("purse", "bag"),
  "person": ("man", "people"),
  "potted plant": ("plant",),
  "refrigerator": ("fridge",),
  "skis": ("ski",),
  "sports ball": ("ball",),
  "stop sign": ("sign",),
  "street sign": ("sign",),
  "suitcase": ("luggage", "bag"),
  "teddy bear": ("bear",),
  "tennis racket": ("racket",),
  "traffic light": ("light",),
  "tv": ("television", "monitor", "screen"),
  "wine glass": ("glass", "cup"),
}


def match_labels(
  names: Iterable[str], classes: Collection[str], label_map: str = ""
) -> dict[str, str | None]:
  """Maps each of the detector's names to a parser's class, or to None.

  `label_map` holds the user's own choices, as `name=class,name=class`.
  """
  matches: dict[str, str | None] = {}
  for name in names:
    options = (name, *_OTHER_NAMES.get(name, ()))
    matches[name] = next((option for option in options if option in classes), None)
  for name, target in parse_label_map(label_map).items():
    problem = f"graphs.label_map has '{name}={target}'"
    if name not in matches:
      raise UserError(f"{problem}, but the detector's labels are {some(matches, 100)}.")
    if target not in classes:
      raise UserError(f"{problem}, but the parser's classes are {some(classes, 200)}.")
    matches[name] = target
  return matches


def parse_label_map(label_map: str) -> dict[str, str]:
  pairs: dict[str, str] = {}
  for entry in filter(str.strip, label_map.split(",")):
    name, has_sign, target = map(fields.clean_label, entry.partition("="))
    problem = f"graphs.label_map has {entry.strip()!r}"
    if not has_sign or "=" in target:
      raise UserError(f"{problem}. Write it as 'person=man,cell phone=phone'.")
    if pairs.setdefault(name, target) != target:
      raise UserError(f"{problem} and '{name}={pairs[name]}'. Keep one.")
  return pairs
