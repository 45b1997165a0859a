"""Turns annotated images into fixed-shape batches for a parser."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from etils.epath import Path

from sgcap_jax.data._batches.batching import Batched
from sgcap_jax.data._graphs import graphs
from sgcap_jax.data._graphs.formats.graph_format import PlacedImage
from sgcap_jax.data._images import photos
from sgcap_jax.data._records import AnnotatedImage, Fields
from sgcap_jax.structs import GraphBatch, SceneGraph


def numbering(names: Sequence[str]) -> graphs.Encode:
  """Numbers a parser's classes or predicates from 1. Any other name is 0."""
  numbers = {name: number for number, name in enumerate(names, 1)}
  return lambda labels: [numbers.get(label, 0) for label in labels]


def _is_upright(image: AnnotatedImage, path: Path) -> bool:
  """Whether its boxes were drawn after the turn that the EXIF tag asks for."""
  if not isinstance(image, PlacedImage):
    return False
  (width, height), (stored_width, stored_height) = image.size, photos.stored_size(path)
  is_as_stored = (width - height) * (stored_width - stored_height) > 0
  return not (is_as_stored and photos.lies_on_its_side(path))


class GraphBatches(Batched[GraphBatch]):
  """A parser's batches: whole graphs padded to the largest, and photographs."""

  def __init__(
    self,
    images: Sequence[AnnotatedImage],
    classes: Sequence[str],
    predicates: Sequence[str],
    paths: Mapping[str, Path] | None,
    image_size: int,
    rules: photos.PixelRules = photos.DEFAULT_RULES,
  ) -> None:
    self.images = images
    self._paths, self._size, self._rules = paths, image_size, rules
    self._encoders = numbering(classes), numbering(predicates)
    self._objects = max(2, *(len(image.graph.labels) for image in images))
    self._relations = max(len(image.graph.predicates) for image in images)

  def __len__(self) -> int:
    return len(self.images)

  def load(self, index: np.ndarray, epoch: np.ndarray | int = 0) -> GraphBatch:
    batch = self.load_graphs(index)
    if self._paths is None:
      return batch
    pixels: Fields = {"pixels": np.stack([self.pixels(position) for position in index])}
    return dataclasses.replace(batch, **pixels)

  def load_graphs(self, index: np.ndarray) -> GraphBatch:
    """The batch without its photographs."""
    drawn = [self.images[position].graph for position in index]
    batch: Fields = dict(
      index=index.astype(np.int32),
      pixels=None,
      graph=graphs.stack(drawn, *self._encoders, self._objects, self._relations),
    )
    return GraphBatch(**batch)

  def photo(self, position: int) -> tuple[Path, bool]:
    """An image's file, and whether it is turned by its EXIF tag."""
    assert self._paths is not None
    image = self.images[position]
    return (path := self._paths[image.image_id]), _is_upright(image, path)

  def pixels(self, position: int) -> np.ndarray:
    """An image's [S, S, 3] bytes."""
    path, is_upright = self.photo(position)
    decoding = photos.Decoding(self._size, self._rules, is_upright)
    return decoding.read(path, lambda x: photos.squash(x, self._size, self._size))

  def graphs(self) -> Iterator[SceneGraph]:
    """Each image's graph, without padding."""
    for graph in (image.graph for image in self.images):
      sizes = len(graph.labels), len(graph.predicates)
      stacked = graphs.stack([graph], *self._encoders, *sizes)
      yield SceneGraph(**{k: v[0] for k, v in vars(stacked).items() if v is not None})
