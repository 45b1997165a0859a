"""Runs `sgcap` on `generated_coco`, with generated outputs for SigLIP and OWL-ViT.

The outputs have the real networks' shapes, and are the vectors of a photograph's
objects with noise. So like images have like captions, and a detector's query for a noun
finds that noun's box.
"""

import functools
import zlib
from collections.abc import Iterable, Iterator, Sequence
from unittest import mock

import numpy as np
from PIL import Image

from benchmarks import generated_coco
from sgcap_jax import _boxes, main
from sgcap_jax._pipeline.sources.owl_boxes import OwlPass, boxes_to_record
from sgcap_jax._pipeline.sources.regions import Grid
from sgcap_jax._pipeline.sources.source import Inputs, Source
from sgcap_jax._pytrees import PyTree
from sgcap_jax.data._records import Record
from sgcap_jax.vision import OwlBoxes

# With these, an object's box has a logit of about 2 for its noun, and -9 for others.
_SHIFT, _SCALE, _NOISE = -0.8, 11.0, 0.2


@functools.cache
def _vector(text: str, width: int) -> np.ndarray:
  """Returns a random unit vector, which is always the same for one text."""
  rng = np.random.default_rng(zlib.crc32(text.encode()))
  return _unit(rng.standard_normal(width, np.float32))


def _unit(vectors: np.ndarray) -> np.ndarray:
  return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def _objects(pixels: np.ndarray, width: int) -> tuple[np.ndarray, np.random.Generator]:
  """Returns the vectors of a photograph's objects, and a generator that it seeds."""
  nouns = (generated_coco.NOUNS[x] for x in generated_coco.objects_in(pixels))
  rng = np.random.default_rng(zlib.crc32(pixels.tobytes()))
  return np.stack([_vector(noun, width) for noun in nouns]), rng


def grid(source: Grid, images: Iterable[Inputs]) -> Iterator[Record]:
  """Yields regions in which each cell has one of the image's objects."""
  count, width = source.settings["count"], source.settings["width"]
  boxes = _boxes.grid(side := round(count**0.5), side)
  for image in images:
    vectors, rng = _objects(image.pixels, width)
    cells = rng.choice(vectors, count) * width**0.5
    cells += _NOISE * rng.standard_normal(width, np.float32)
    yield {"features": cells, "boxes": boxes, "whole": cells.mean(axis=0)}


def detections(source: OwlPass, images: Iterable[Inputs]) -> Iterator[Record]:
  """Yields boxes of which the first have the image's objects, and the rest nothing."""
  count, width = source.settings["count"], source.settings["width"]
  for image in images:
    vectors, rng = _objects(image.pixels, width)
    embeddings = _unit(rng.random((count, width), np.float32) - 0.5)
    embeddings[: len(vectors)] = _unit(vectors + _NOISE * embeddings[: len(vectors)])
    corners = rng.uniform(0, 0.6, (count, 2))
    boxes = np.hstack([corners, corners + rng.uniform(0.15, 0.4, (count, 2))])
    arrays: PyTree = boxes, embeddings, np.full(count, _SHIFT), np.full(count, _SCALE)
    yield boxes_to_record(OwlBoxes(*arrays))


def queries(source: OwlPass, labels: Sequence[str]) -> np.ndarray:
  return np.stack([_vector(label, source.settings["width"]) for label in labels])


def _unresized(source: Source, image: Image.Image) -> np.ndarray:
  return np.asarray(image)


if __name__ == "__main__":
  with (
    mock.patch.multiple(Grid, __call__=grid, resize=_unresized),
    mock.patch.multiple(
      OwlPass, __call__=detections, resize=_unresized, queries=queries
    ),
  ):
    main.run_and_exit()
