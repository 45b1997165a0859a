"""Turns annotated images into fixed-shape batches for a parser."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from etils.epath import Path

from sgcap_jax.data._batches.batching import Batched
from sgcap_jax.data._graphs import graphs
from sgcap_jax.data._images import photos
from sgcap_jax.data._records import AnnotatedImage, Fields, PlacedImage
from sgcap_jax.structs import GraphBatch, SceneGraph


def numbering(names: Sequence[str]) -> graphs.Encode:
  """Returns a function that numbers these names from 1, and any other name 0."""
  numbers = {name: number for number, name in enumerate(names, 1)}
  return lambda labels: [numbers.get(label, 0) for label in labels]


def _is_upright(image: AnnotatedImage, path: Path) -> bool:
  """Tells whether the boxes were drawn on the photograph as its EXIF tag turns it."""
  if not isinstance(image, PlacedImage):
    return False
  (width, height), (stored_width, stored_height) = image.size, photos.stored_size(path)
  is_as_stored = (width - height) * (stored_width - stored_height) > 0
  return not (is_as_stored and photos.lies_on_its_side(path))


class GraphBatches(Batched[GraphBatch]):
  """A parser's batches: graphs padded to the split's largest, and any photographs."""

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
    # If every weight is 1, batches leave them out and the loss does not compute them.
    self._has_weights = any(
      image.unstated_weight != 1 or (image.graph.relation_scores != 1).any()
      for image in images
    )

  def __len__(self) -> int:
    return len(self.images)

  def load(self, index: np.ndarray, epoch: np.ndarray | int = 0) -> GraphBatch:
    batch = self.load_graphs(index)
    if self._paths is None:
      return batch
    pixels: Fields = {"pixels": np.stack([self.pixels(position) for position in index])}
    return dataclasses.replace(batch, **pixels)

  def load_graphs(self, index: np.ndarray) -> GraphBatch:
    drawn = [self.images[position].graph for position in index]
    batch: Fields = dict(
      index=index.astype(np.int32),
      pixels=None,
      graph=graphs.stack(drawn, *self._encoders, self._objects, self._relations),
    )
    if self._has_weights:
      batch["pair_weights"] = np.stack([self._pair_weights(x) for x in index])
    return GraphBatch(**batch)

  def _pair_weights(self, position: int) -> np.ndarray:
    """Returns [N, N] weights. A pair with several relations weighs their best score."""
    image = self.images[position]
    weights = np.full((self._objects,) * 2, image.unstated_weight, np.float32)
    related = tuple(image.graph.pairs.T)
    weights[related] = 0
    np.maximum.at(weights, related, image.graph.relation_scores)
    return weights

  def photo(self, position: int) -> tuple[Path, bool]:
    """Returns an image's file, and whether to turn it as its EXIF tag says."""
    assert self._paths is not None
    image = self.images[position]
    return (path := self._paths[image.image_id]), _is_upright(image, path)

  def pixels(self, position: int) -> np.ndarray:
    """Reads an image's photograph as [S, S, 3] bytes."""
    path, is_upright = self.photo(position)
    decoding = photos.Decoding(self._size, self._rules, is_upright)
    return decoding.read(path, lambda x: photos.squash(x, self._size, self._size))

  def graphs(self) -> Iterator[SceneGraph]:
    """Yields each image's graph, without padding."""
    for graph in (image.graph for image in self.images):
      sizes = len(graph.labels), len(graph.predicates)
      stacked = graphs.stack([graph], *self._encoders, *sizes)
      yield SceneGraph(**{k: v[0] for k, v in vars(stacked).items() if v is not None})
