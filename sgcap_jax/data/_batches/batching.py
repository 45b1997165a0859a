"""Turns the images of a split into fixed-shape batches, for a captioner or a parser."""

import abc
import copy
import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Generic, NamedTuple, Self, TypeVar

import jax
import numpy as np
from etils.epath import Path
from numpy.typing import DTypeLike

from sgcap_jax._runtime.prefetching import grain
from sgcap_jax._text.focus import word_forms
from sgcap_jax._text.subwords import Subwords
from sgcap_jax._text.vocabulary import EOS, Vocabulary
from sgcap_jax.data._batches.focuses import Focuses
from sgcap_jax.data._batches.graph_only import GraphOnly
from sgcap_jax.data._graphs import graphs
from sgcap_jax.data._images import photos
from sgcap_jax.data._io import arguments
from sgcap_jax.data._records import AnnotatedImage, Fields, Graph, Record
from sgcap_jax.structs import Batch, GraphBatch, Regions, SceneGraph

if TYPE_CHECKING:  # Importing `Store` at run time would import TFDS.
  from sgcap_jax.data._store.store import Store

B = TypeVar("B")
_ALL = slice(None)


@dataclasses.dataclass
class StoredExample:
  """One prepared image's captions and graph. Its region features stay on disk."""

  image_id: str
  captions: list[str]  # the captions as they were written
  tokens: list[str]  # the captions, tokenised and joined by spaces
  graph: Graph | None
  regions_row: int | None
  file_name: str = ""

  def texts_for(self, vocabulary: Vocabulary) -> list[str]:
    """Returns the captions as a model learns them: as written, if it has sub-words."""
    return self.captions if isinstance(vocabulary, Subwords) else self.tokens


class Shapes(NamedTuple):
  """The sizes of a batch's padded axes. They are 0 for absent graphs or regions."""

  captions: int
  length: int
  objects: int
  relations: int
  regions: int = 0
  width: int = 0


class Batched(abc.ABC, Generic[B]):
  """The base class of batch loaders.

  In multi-host runs, the methods' `rows` argument selects this host's part of a batch.
  """

  @abc.abstractmethod
  def __len__(self) -> int: ...

  @abc.abstractmethod
  def load(self, index: np.ndarray, epoch: np.ndarray | int = 0) -> B: ...

  def batches(
    self, batch_size: int, shuffle: bool = False, seed: int = 0
  ) -> Iterator[B]:
    """Makes one pass, with each image exactly once. The last batch may be shorter.

    To shuffle each epoch differently, pass the epoch number as `seed`.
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
    """Returns endless shuffled batches. Batch n depends only on `seed` and n."""
    order = grain.MapDataset.range(len(self)).shuffle(seed).repeat()
    with_epoch = order.map_with_index(lambda i, index: (index, i // len(self)))
    return with_epoch.batch(batch_size).map(lambda x: self.load(x[0][rows], x[1][rows]))

  def in_order(self, batch_size: int, rows: slice = _ALL) -> grain.MapDataset[B]:
    """Returns one unshuffled pass. The last batch is padded by repeating an image."""
    places = np.arange(math.ceil(len(self) / batch_size) * batch_size)
    indices = np.minimum(places, len(self) - 1).reshape(-1, batch_size)
    return grain.MapDataset.source(list(indices[:, rows])).map(self.load)


class CaptionBatches(Batched[Batch]):
  """Loads captioner batches. Captions and graphs stay in memory; regions load lazily.

  Args:
    tokens: each image's captions, tokenised and joined by spaces.
    scene_graphs: each image's graph, truncated to fit `shapes`, or an empty list.
    words: the vocabulary of the captions.
    labels: the vocabulary of the graphs' objects and predicates.
    shapes: the padded sizes. Longer captions are truncated. An image with more than
      `shapes.captions` captions cycles through them from epoch to epoch.
  """

  def __init__(
    self,
    tokens: Sequence[Sequence[str]],
    scene_graphs: Sequence[Graph],
    words: Vocabulary,
    labels: Vocabulary,
    shapes: Shapes,
  ) -> None:
    self._tokens, self._words, self._shapes = tokens, words, shapes
    self._counts = np.array([len(texts) for texts in tokens])
    self._starts = np.cumsum(self._counts) - self._counts
    # One spare row keeps indexing in bounds if the last image has no captions.
    self._captions = np.zeros((self._counts.sum() + 1, shapes.length), np.int32)
    for row, text in enumerate(text for texts in tokens for text in texts):
      ids = [*words.encode(text.split()), EOS][: shapes.length]
      self._captions[row, : len(ids)] = ids
    self._graphs = None
    if scene_graphs:
      limits = shapes.objects, shapes.relations
      self._graphs = stack_graphs(scene_graphs, words, labels, limits)
    self._reads_regions = True
    self._focuses: Focuses | None = None
    self._graph_only: GraphOnly | None = None

  @abc.abstractmethod
  def _read_regions(self, index: np.ndarray) -> Regions | None: ...

  def __len__(self) -> int:
    return len(self._counts)

  def load(self, index: np.ndarray, epoch: np.ndarray | int = 0) -> Batch:
    """Loads the batch of the images with these indices."""
    counts = self._counts[index, None]
    slots = np.arange(k := self._shapes.captions)
    offset = np.where(counts > k, np.reshape(epoch, (-1, 1)) * k, 0)
    rows = self._starts[index, None] + (slots + offset) % np.maximum(counts, 1)
    batch: Fields = dict(
      index=index.astype(np.int32),
      regions=self.load_regions(index),
      graph=jax.tree.map(lambda x: x[index], self._graphs),
      captions=self._captions[rows] * (slots < counts)[..., None],
    )
    epochs = np.broadcast_to(epoch, len(index))
    positions = np.where(slots < counts, rows, -1)
    if self._focuses:
      batch["focus"] = self._focuses.load(positions, epochs)
    if self._graph_only:
      return self._graph_only.apply(Batch(**batch), positions, epochs)
    return Batch(**batch)

  def references(self) -> list[list[list[int]]]:
    """Returns each image's captions as token ids, for `metrics.CiderD.from_references`.

    The captions are not truncated and have no EOS. Unknown words become UNK.
    """
    return [[self._words.encode(x.split()) for x in texts] for texts in self._tokens]

  def load_regions(self, index: np.ndarray) -> Regions | None:
    """Loads only the region features of the images with these indices."""
    return self._read_regions(index) if self._reads_regions else None

  def without_regions(self) -> Self:
    """Returns a copy whose batches lack `regions`, for a trainer that caches them."""
    light: Self = copy.copy(self)
    light._reads_regions = False
    return light


class Batches(CaptionBatches):
  """Loads captioner batches for one split, with region features from the disk cache."""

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
    tokens = [example.texts_for(words) for example in examples]
    scene_graphs = [example.graph for example in examples if example.graph is not None]
    # Pad to the 99th percentile of captions per image, and not to the maximum, since
    # only a few COCO images have a sixth caption.
    captions = int(np.quantile([*map(len, tokens)], 0.99, method="higher"))
    shapes = Shapes(captions, max_length, max_objects, max_relations)
    super().__init__(tokens, scene_graphs, words, labels, shapes)

  def with_focuses(self, focuses: Focuses) -> Self:
    """Returns a copy whose batches include `focus`, what each caption is to mention."""
    focused: Self = copy.copy(self)
    focused._focuses = focuses
    return focused

  def with_graph_only(self, graph_only: GraphOnly) -> Self:
    """Returns a copy in which each epoch marks some of the images `graph_only`."""
    marked: Self = copy.copy(self)
    marked._graph_only = graph_only
    return marked

  def _read_regions(self, index: np.ndarray) -> Regions | None:
    if (store := self._store) is None:
      return None
    rows = (self.examples[i].regions_row for i in index)
    records = (store[row] for row in rows if row is not None)
    return stack_regions(records, len(index), store.fingerprint.settings)


def stack_graphs(
  scene_graphs: Sequence[Graph],
  words: Vocabulary,
  labels: Vocabulary,
  limits: tuple[int, int],
  is_cut: bool = True,
) -> SceneGraph:
  """Stacks graphs into a batch for a captioner.

  It fills their `text` if the vocabulary is of sub-words, and otherwise their `names`.
  If `is_cut`, a text loses its last phrases until it fits in `subwords.GRAPH_TOKENS`.
  """
  stacked = graphs.stack(scene_graphs, labels.encode, labels.encode, *limits, True)
  if not isinstance(words, Subwords):
    named = [graph.labels for graph in scene_graphs]
    names: Fields = {"names": word_forms(words).encode_names(named, limits[0])}
    return dataclasses.replace(stacked, **names)
  text: Fields = {"text": words.graphs(map(graphs.phrases, scene_graphs), is_cut)}
  return dataclasses.replace(stacked, **text)


def stack_regions(
  records: Iterable[Record],
  images: int,
  settings: Record,
  dtype: DTypeLike = np.float16,
) -> Regions:
  """Stacks images' regions, padded to `settings["count"]` regions per image."""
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


class GraphBatches(Batched[GraphBatch]):
  """Loads batches of padded graphs and optional images, for a scene-graph parser."""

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
    # If every loss weight is 1, batches omit `pair_weights`, which saves computation.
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
    """Returns an [N, N] loss weight for each pair of objects in one image.

    A related pair gets its highest relation score, and others `image.unstated_weight`.
    """
    image = self.images[position]
    weights = np.full((self._objects,) * 2, image.unstated_weight, np.float32)
    related = tuple(image.graph.pairs.T)
    weights[related] = 0
    np.maximum.at(weights, related, image.graph.relation_scores)
    return weights

  def photo(self, position: int) -> tuple[Path, bool]:
    """Returns an image's path, and whether to apply its EXIF rotation."""
    assert self._paths is not None
    image = self.images[position]
    return (path := self._paths[image.image_id]), _is_upright(image, path)

  def pixels(self, position: int) -> np.ndarray:
    """Reads an image's photograph as a square [S, S, 3] uint8 array."""
    path, is_upright = self.photo(position)
    decoding = photos.Decoding(self._size, self._rules, is_upright)
    return decoding.read(path, lambda x: photos.squash(x, self._size, self._size))

  def graphs(self) -> Iterator[SceneGraph]:
    """Yields each image's graph, without padding."""
    for graph in (image.graph for image in self.images):
      sizes = len(graph.labels), len(graph.predicates)
      stacked = graphs.stack([graph], *self._encoders, *sizes)
      yield jax.tree.map(lambda x: x[0], stacked)


def numbering(names: Sequence[str]) -> graphs.Encode:
  """Returns a function that encodes labels: `names[i]` as i + 1, and others as 0."""
  numbers = {name: number for number, name in enumerate(names, 1)}
  return lambda labels: [numbers.get(label, 0) for label in labels]


def _is_upright(image: AnnotatedImage, path: Path) -> bool:
  """Tells whether the boxes were annotated after applying the photo's EXIF rotation."""
  if not image.size:
    return False
  (width, height), (stored_width, stored_height) = image.size, photos.stored_size(path)
  is_as_stored = (width - height) * (stored_width - stored_height) > 0
  return not (is_as_stored and photos.lies_on_its_side(path))
