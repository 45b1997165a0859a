"""Made-up batches, to test and time a captioner without data."""

# The structs' fields are typed as JAX arrays, and here they get NumPy's.
# mypy: disable-error-code="arg-type"

import numpy as np

from sgcap_jax._text.vocabulary import EOS, NUM_SPECIAL
from sgcap_jax.structs import Batch, Regions, SceneGraph

_CAPTIONS = 5


def random_batch(
  images: int,
  *,
  words: int = 100,
  labels: int = 50,
  length: int = 12,
  regions: int = 6,
  width: int = 16,
  objects: int = 5,
  relations: int = 4,
) -> Batch:
  """Returns a synthetic padded batch, the same on every call, for tests and timing.

  Words and labels follow Zipf's law, and all else is uniform. Each image has five
  captions. Its graph carries no label vectors.

  Args:
    images: B, the number of images.
    words: the size of the vocabulary, with its four special tokens.
    labels: the size of the graphs' vocabulary, with its special tokens.
    length: T, the tokens of a caption.
    regions: R, the regions of an image.
    width: D, the width of a region's features.
    objects: N, the objects of a graph.
    relations: E, the relations of a graph.

  Example:
    batch = data.random_batch(2, regions=6, width=16)
    assert batch.regions.features.shape == (2, 6, 16)
  """
  rng = np.random.default_rng(0)

  def zipf(size: int, *shape: int) -> np.ndarray:
    weights = 1 / np.arange(1, size - NUM_SPECIAL + 1)
    drawn = rng.choice(len(weights), (images, *shape), p=weights / weights.sum())
    return (NUM_SPECIAL + drawn).astype(np.int32)

  def boxes(count: int) -> np.ndarray:
    corners = np.sort(rng.random((images, count, 2, 2), np.float32), axis=2)
    return corners.reshape(images, count, 4)

  def mask(count: int) -> np.ndarray:
    return np.arange(count) <= rng.integers(count // 2, count, (images, 1))

  ends = rng.integers(length // 2, length, (images, _CAPTIONS, 1))
  time = np.arange(length)
  object_mask = mask(objects)
  captions = np.where(time == ends, EOS, zipf(words, _CAPTIONS, length) * (time < ends))
  features = rng.random((images, regions, width), np.float32).astype(np.float16)
  real_objects = object_mask.sum(axis=1).reshape(images, 1, 1)
  grid = Regions(features, boxes(regions), mask(regions), whole=features[:, 0])
  graph = SceneGraph(
    labels=zipf(labels, objects),
    boxes=boxes(objects),
    object_mask=object_mask,
    pairs=rng.integers(0, real_objects, (images, relations, 2), np.int32),
    predicates=zipf(labels, relations),
    relation_mask=mask(relations),
  )
  return Batch(np.arange(images, dtype=np.int32), grid, graph, captions)
