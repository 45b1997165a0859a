"""Turns the images of a split into fixed-shape batches."""

import abc
import copy
import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Generic, Self, TypeVar

import jax
import numpy as np
from numpy.typing import DTypeLike

from sgcap_jax._runtime.quiet_imports import grain
from sgcap_jax._text.vocabulary import EOS, Vocabulary
from sgcap_jax.data._batches.focuses import Focuses
from sgcap_jax.data._graphs import graphs
from sgcap_jax.data._io import arguments
from sgcap_jax.data._records import Fields, Graph, Record
from sgcap_jax.structs import Batch, Regions

if TYPE_CHECKING:  # Importing a store would import TFDS.
  from sgcap_jax.data._store.store import Store

B = TypeVar("B")
_ALL = slice(None)


@dataclasses.dataclass
class StoredExample:
  """One image's captions and graph from the stores. Its features stay on disk."""

  image_id: str
  captions: list[str]  # as written
  tokens: list[str]  # the captions, tokenised and joined by spaces
  graph: Graph | None
  regions_row: int | None
  file_name: str = ""


class Batched(abc.ABC, Generic[B]):
  """Reads a split in batches, in several orders. Each host loads only its `rows`."""

  @abc.abstractmethod
  def __len__(self) -> int: ...

  @abc.abstractmethod
  def load(self, index: np.ndarray, epoch: np.ndarray | int = 0) -> B: ...

  def batches(
    self, batch_size: int, shuffle: bool = False, seed: int = 0
  ) -> Iterator[B]:
    """Makes one pass, with each image exactly once. The last batch may be shorter.

    The same `seed` gives the same order, so pass the epoch's number.
    """
    arguments.check_count("batch_size", batch_size)
    order = np.arange(len(self))
    if shuffle:
      np.random.default_rng(seed).shuffle(order)
    starts = range(0, len(self), batch_size)
    return (self.load(order[start : start + batch_size]) for start in starts)

  def shuffled(
    self, batch_size: int, seed: int, rows: slice = _ALL
  ) -> grain.MapDataset[B]:
    """Returns endless shuffled batches. The n-th depends only on the seed and n."""
    order = grain.MapDataset.range(len(self)).shuffle(seed).repeat()
    with_epoch = order.map_with_index(lambda i, index: (index, i // len(self)))
    return with_epoch.batch(batch_size).map(lambda x: self.load(x[0][rows], x[1][rows]))

  def in_order(self, batch_size: int, rows: slice = _ALL) -> grain.MapDataset[B]:
    """Makes one pass in full batches. Repeats of the last image fill the last batch."""
    places = np.arange(math.ceil(len(self) / batch_size) * batch_size)
    indices = np.minimum(places, len(self) - 1).reshape(-1, batch_size)
    return grain.MapDataset.source(list(indices[:, rows])).map(self.load)


class CaptionBatches(Batched[Batch]):
  """Batches of captions and graphs held in memory, and of regions read when needed.

  Args:
    tokens: each image's captions, tokenised and joined by spaces.
    scene_graphs: each image's graph, already cut to the limits. Empty without graphs.
    words: the vocabulary of the captions.
    labels: the vocabulary of the graphs' objects and predicates.
    max_captions: K. An image that has more captions shows the next K in each epoch.
    max_length: T, the length to which a caption with its EOS is cut.
    max_objects: N, the number of objects to which a graph is padded.
    max_relations: E, the same for relations.
  """

  def __init__(
    self,
    tokens: Sequence[Sequence[str]],
    scene_graphs: Sequence[Graph],
    *,
    words: Vocabulary,
    labels: Vocabulary,
    max_captions: int,
    max_length: int,
    max_objects: int,
    max_relations: int,
  ) -> None:
    self._tokens, self._words, self._slots = tokens, words, max_captions
    self._counts = np.array([len(texts) for texts in tokens])
    self._starts = np.cumsum(self._counts) - self._counts
    # There is one spare row, in case the last image has no captions and points to it.
    self._captions = np.zeros((self._counts.sum() + 1, max_length), np.int32)
    for row, text in enumerate(text for texts in tokens for text in texts):
      ids = [*words.encode(text.split()), EOS][:max_length]
      self._captions[row, : len(ids)] = ids
    self._graphs = None
    if scene_graphs:
      layout = labels.encode, labels.encode, max_objects, max_relations
      self._graphs = graphs.stack(scene_graphs, *layout, for_captioner=True)
    self._reads_regions = True
    self._focuses: Focuses | None = None

  @abc.abstractmethod
  def _read_regions(self, index: np.ndarray) -> Regions | None: ...

  def __len__(self) -> int:
    return len(self._counts)

  def load(self, index: np.ndarray, epoch: np.ndarray | int = 0) -> Batch:
    """Loads the batch of the images at these positions."""
    counts, slots = self._counts[index, None], np.arange(self._slots)
    offset = np.where(counts > self._slots, np.reshape(epoch, (-1, 1)) * self._slots, 0)
    rows = self._starts[index, None] + (slots + offset) % np.maximum(counts, 1)
    batch: Fields = dict(
      index=index.astype(np.int32),
      regions=self.load_regions(index),
      graph=jax.tree.map(lambda x: x[index], self._graphs),
      captions=self._captions[rows] * (slots < counts)[..., None],
    )
    if self._focuses:
      positions = np.where(slots < counts, rows, -1)
      batch["focus"] = self._focuses.load(positions, np.broadcast_to(epoch, len(index)))
    return Batch(**batch)

  def references(self) -> list[list[list[int]]]:
    """Returns each image's whole captions as ids, for `metrics.CiderD.from_references`.

    They have no EOS, and all words outside the vocabulary are the one word UNK.
    """
    return [[self._words.encode(x.split()) for x in texts] for texts in self._tokens]

  def load_regions(self, index: np.ndarray) -> Regions | None:
    """Loads only the `regions` of the batch that `load` gives."""
    return self._read_regions(index) if self._reads_regions else None

  def without_regions(self) -> Self:
    """Returns a copy whose batches lack `regions`, for a trainer that caches them."""
    light: Self = copy.copy(self)
    light._reads_regions = False
    return light


class Batches(CaptionBatches):
  """Batches of a prepared split, whose regions are read from their store."""

  has_stored_regions = True

  def __init__(
    self,
    examples: Sequence[StoredExample],
    regions: "Store | None",
    *,
    words: Vocabulary,
    labels: Vocabulary,
    max_length: int,
    max_objects: int,
    max_relations: int,
  ) -> None:
    self.examples, self._store = examples, regions
    tokens = [example.tokens for example in examples]
    super().__init__(
      tokens,
      [example.graph for example in examples if example.graph is not None],
      words=words,
      labels=labels,
      # A few COCO images have a sixth caption; it is not worth a slot for every image.
      max_captions=int(np.quantile([*map(len, tokens)], 0.99, method="higher")),
      max_length=max_length,
      max_objects=max_objects,
      max_relations=max_relations,
    )

  def with_focuses(self, focuses: Focuses) -> Self:
    """Returns a copy for training, whose batches give captions a `focus`."""
    focused: Self = copy.copy(self)
    focused._focuses = focuses
    return focused

  def _read_regions(self, index: np.ndarray) -> Regions | None:
    if (store := self._store) is None:
      return None
    rows = (self.examples[i].regions_row for i in index)
    records = (store[row] for row in rows if row is not None)
    return stack_regions(records, len(index), store.fingerprint.settings)


def stack_regions(
  records: Iterable[Record],
  images: int,
  settings: Record,
  dtype: DTypeLike = np.float16,
) -> Regions:
  """Pads and stacks records to the `count` of regions and `width` in `settings`."""
  shape, width = (images, settings["count"]), settings["width"]
  arrays: Fields = dict(
    features=np.empty((*shape, width), dtype),
    boxes=np.zeros((*shape, 4), np.float32),
    mask=np.zeros(shape, bool),
    whole=np.zeros((images, width), dtype),
  )
  for row, record in zip(range(images), records, strict=True):
    count = len(record["boxes"])
    arrays["features"][row, :count] = record["features"]
    arrays["features"][row, count:] = 0
    arrays["boxes"][row, :count] = record["boxes"]
    arrays["mask"][row, :count] = True
    arrays["whole"][row] = record["whole"]
  return Regions(**arrays)
