"""Runs OWL-ViT on photographs before any query, and then names its boxes."""

import functools
from collections.abc import Iterable, Iterator, Sequence

import jax
import numpy as np
from etils.epath import Path
from PIL import Image

from sgcap_jax import _boxes
from sgcap_jax._pipeline.config.sections import DetectorSettings
from sgcap_jax._pipeline.runs.parser import RunningParser
from sgcap_jax._pipeline.sources.regions import (
  DETECTOR_KEY,
  detector_hash,
  dtype_setting,
)
from sgcap_jax._pipeline.sources.source import Inputs, Source
from sgcap_jax._pytrees import PyTree
from sgcap_jax.data._records import Record
from sgcap_jax.data._store import digests
from sgcap_jax.metrics import _chair
from sgcap_jax.vision import Owl, OwlBoxes, PerImage, _owl, _per_image

_DUPLICATE_IOU = 0.5
# OWL-ViT gives a clear object a probability of about 0.15, where DETR gives nearly 1.
# Its logits are rescaled, so that one `detector.threshold` suits both.
GAIN, SHIFT = 2.0, 4.0


class OwlPass(Source):
  """Keeps OWL-ViT's likeliest boxes with their embeddings, which serve any queries."""

  kind = "boxes"
  program = "detector"

  def __init__(
    self, detector: DetectorSettings, dtype: str, cache_dir: Path | None
  ) -> None:
    self._detector, self._dtype, self._cache_dir = detector, dtype, cache_dir
    self.side = detector.image_size

  @functools.cached_property
  def _tower(self) -> Owl:
    return _owl.load(self._detector.weights, DETECTOR_KEY)

  @functools.cached_property
  def _layout(self) -> _owl.Layout:
    return _owl.layout(self._detector.weights, DETECTOR_KEY)

  @functools.cached_property
  def network(self) -> PerImage:
    side = self._tower.module.vit.trained_side
    return _per_image.with_matmuls_in(
      self._dtype, lambda owl, pixels: owl(pixels).best(side), self._tower
    )

  @functools.cached_property
  def settings(self) -> Record:
    patches = max(1, round(self.side / self._layout.patch)) ** 2
    return dtype_setting(self._dtype) | {
      DETECTOR_KEY: detector_hash(self._detector, self._cache_dir),
      "detector.image_size": self.side,
      "count": min(_owl.KEPT, patches),
      "width": self._layout.query_width,
    }

  def queries(self, labels: Sequence[str]) -> np.ndarray:
    """Returns the [Q, D] embeddings that find these labels among the boxes."""
    return _owl.label_queries(labels, self._detector.weights, DETECTOR_KEY)

  def pretrained(self) -> dict[str, str]:
    return {DETECTOR_KEY: self._detector.weights}

  def notes(self) -> list[str]:
    return [
      "OWL-ViT's published weights were trained on the boxes of Visual Genome, which "
      "has some of COCO's validation and test images, but not on their captions."
    ]

  def check(self) -> None:
    _owl.locate(self._detector.weights, DETECTOR_KEY)

  def resize(self, image: Image.Image) -> np.ndarray:
    return self._tower.resize(image, self.side)

  def __call__(self, images: Iterable[Inputs]) -> Iterator[Record]:
    return map(boxes_to_record, self.network(image.pixels for image in images))


def boxes_to_record(boxes: OwlBoxes) -> Record:
  features = np.asarray(boxes.embeddings, np.float16)
  whole = features.mean(axis=0, dtype=np.float32).astype(np.float16)
  fields = {name: getattr(boxes, name) for name in ("boxes", "shifts", "scales")}
  return {"features": features, "whole": whole, **fields}


def boxes_from_record(record: Record | None) -> OwlBoxes:
  assert record is not None
  embeddings = record["features"].astype(np.float32)
  return OwlBoxes(record["boxes"], embeddings, record["shifts"], record["scales"])


class OwlDetector(Source):
  """Stands in for DETR: it keeps OWL-ViT's `count` best distinct boxes, with labels.

  Args:
    boxes: the source of the boxes.
    count: the most that are kept.
    parser: the one that will relate the objects, if any.
  """

  kind = "detections"

  def __init__(self, boxes: OwlPass, count: int, parser: RunningParser | None) -> None:
    self.reads, self._boxes, self._count, self._parser = boxes, boxes, count, parser

  @functools.cached_property
  def names(self) -> list[str]:
    """The labels that it looks for: the parser's classes, or else COCO's 80."""
    return self._parser.trained.classes if self._parser else sorted(_chair.CLASSES)

  @functools.cached_property
  def settings(self) -> Record:
    labels = {"labels": digests.of_value(self.names), "count": self._count}
    return {"regions.source": "detr", **self._boxes.settings, **labels}

  @functools.cached_property
  def network(self) -> PerImage:
    return PerImage(self._detect, self._boxes.queries(self.names))

  def _detect(self, queries: jax.Array, boxes: OwlBoxes) -> PyTree:
    logits = boxes.logits(queries)
    kept, mask = _boxes.nms(boxes.boxes, logits.max(1), _DUPLICATE_IOU, self._count)
    scores = jax.nn.sigmoid(GAIN * logits[kept].max(1) + SHIFT)
    return kept, mask, logits[kept].argmax(1), scores

  def __call__(self, images: Iterable[Inputs]) -> Iterator[Record]:
    records = [image.record for image in images if image.record]
    answers = self.network(map(boxes_from_record, records))
    for record, (kept, mask, labels, scores) in zip(records, answers, strict=True):
      yield {
        "features": record["features"][kept[mask]],
        "boxes": record["boxes"][kept[mask]],
        "whole": record["whole"],
        "labels": [self.names[label] for label in labels[mask]],
        "scores": scores[mask],
      }
