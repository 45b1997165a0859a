"""Extracts a captioner's inputs, region features and scene graphs, from photographs."""

import dataclasses
import functools
import io
import itertools
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import BinaryIO, NamedTuple, TypeVar, cast

import jax
import numpy as np
from etils.epath import Path
from PIL import Image

from sgcap_jax._errors import UserError
from sgcap_jax._pipeline.config import configs
from sgcap_jax._pipeline.config.sections import Sources
from sgcap_jax._pipeline.runs.grounder import Grounder
from sgcap_jax._pipeline.runs.parser import RunningParser
from sgcap_jax._pipeline.sources import regions, scene_graphs
from sgcap_jax._pipeline.sources.grounded import GroundedGraphs
from sgcap_jax._pipeline.sources.owl_boxes import OwlDetector, OwlPass
from sgcap_jax._pipeline.sources.source import Inputs, Source
from sgcap_jax._pytrees import PyTree
from sgcap_jax._runtime import prefetching
from sgcap_jax._runtime.prefetching import grain
from sgcap_jax.data._graphs.retrieval import GraphIndex
from sgcap_jax.data._images import photos
from sgcap_jax.data._records import Graph, Record, graph_from_record
from sgcap_jax.data._store import digests

Bytes = bytes | bytearray | memoryview
Photo = str | os.PathLike[str] | Bytes | BinaryIO | Image.Image | np.ndarray | jax.Array
Records = dict[Source | None, Sequence[Record | None]]  # each step's, image by image
T = TypeVar("T")


class Resized(NamedTuple):
  """A photograph, resized once for each source of regions or graphs."""

  size: tuple[int, int]  # the original width and height, after EXIF rotation
  pixels: dict[Source, PyTree]


@dataclasses.dataclass(frozen=True, eq=False)
class Perceived:
  """What the vision networks found in a photograph. `captioner.perceive` makes it.

  A captioner takes it in place of the photograph, and then runs no vision network.

  Attributes:
    size: the width and height of the upright photograph.
    graph: its scene graph, as a `data.Graph`.
    regions: the arrays `features`, `boxes` and `whole`; None if the model reads none.
    made_by: a hash of the networks and settings that found them.
  """

  size: tuple[int, int]
  graph: Graph
  regions: Record | None = dataclasses.field(repr=False)
  made_by: str


Given = Photo | Perceived


def _batch_size() -> int:
  """Chooses a batch size. On a CPU, a large batch only delays the first results."""
  return 16 if jax.default_backend() == "cpu" else 64


class Perception:
  """Extracts regions and scene graphs from photographs, for training and inference.

  Args:
    settings: the sections of the captioner's config that choose its inputs.
    parser: the scene-graph parser; None if the settings need none.
    cache_dir: where the hashes of weight files are cached, if anywhere.
    index: the retrieval index for `graphs.source=captions`, once it is built.
    grounder: likewise, the networks for `graphs.source=grounded`.

  Attributes:
    regions: the source of the regions; None if they are imported or unused.
    graphs: likewise, the source of the graphs.
    steps: all the sources to run, in order, with any that `graphs` takes input from.
    has_boxes: whether the objects of its graphs have real boxes.
  """

  def __init__(
    self,
    settings: Sources,
    parser: RunningParser | None = None,
    cache_dir: Path | None = None,
    index: GraphIndex | None = None,
    grounder: Grounder | None = None,
  ) -> None:
    self.settings, self.parser = settings, parser
    self.cache_dir, self.index, self.grounder = cache_dir, index, grounder
    make_regions = REGION_SOURCES.get(settings.regions.source)
    self.regions: Source | None = make_regions(self) if make_regions else None
    make_graphs = GRAPH_SOURCES.get(settings.graphs.source)
    self.graphs: Source | None = make_graphs(self) if make_graphs else None
    steps = (
      *_inputs_of(self.graphs),
      *_inputs_of(self.regions),
      self.regions,
      self.graphs,
    )
    self.steps = [*dict.fromkeys(filter(None, steps))]
    self.has_boxes = self.graphs.has_boxes if self.graphs else True

  @property
  def decoding(self) -> photos.Decoding:
    """How files are decoded, so that each step has all the pixels that it reads."""
    side = max((source.side for source in self.steps), default=0)
    return photos.Decoding(side, self.settings.data.pixel_rules)

  @functools.cached_property
  def boxes(self) -> OwlPass:
    """The one pass of OWL-ViT that the regions and the graphs share."""
    return OwlPass(self.settings.detector, self.settings.regions.dtype, self.cache_dir)

  @functools.cached_property
  def detector(self) -> regions.Detector | OwlDetector:
    """The one detector of labelled objects that the regions and the graphs share."""
    settings, count = self.settings.detector, self.settings.regions.count
    if not configs.names_owl(settings.weights):
      return regions.Detector(settings, count, self.cache_dir)
    parser = self.parser if self.settings.parses_relations else None
    return OwlDetector(self.boxes, count, parser)

  @functools.cached_property
  def _key(self) -> str:
    return digests.of_value([[x.settings for x in self.steps], self.decoding.rules])

  def batches(self, photo: Given | Iterable[Given]) -> Iterator[list[Perceived]]:
    """Yields the regions and graphs of one or several photographs, in batches."""
    loaded = map(
      self._accept, cast(Iterable[Given], [photo] if is_one(photo) else photo)
    )
    while batch := list(itertools.islice(loaded, _batch_size())):
      unseen = [x for x in batch if isinstance(x, Resized)]
      seen = iter(self.extract(unseen) if unseen else ())
      yield [next(seen) if isinstance(x, Resized) else x for x in batch]

  def stream(
    self, files: Sequence[Path], describe: Callable[[dict[int, Perceived]], Iterable[T]]
  ) -> Iterator[T | UserError]:
    """Yields one result per file, in order, or a `UserError` if a file cannot load.

    `describe` turns a batch of extracted regions and graphs, by their files' positions,
    into the results. Background threads decode the files ahead of time.
    """

    def load(file: Path) -> Resized | UserError:
      if file.is_dir():
        return UserError(f"The folder {file} has no photographs, or cannot be read.")
      try:
        return self.load(file)
      except UserError as error:
        # Return a new error, since the old traceback would keep the pixels in memory.
        return UserError(str(error))

    size = _batch_size()
    source = grain.MapDataset.source(files).map(load)
    loaded: Iterator[Resized | UserError] = prefetching.in_background(source, size)
    numbered = enumerate(loaded)
    while batch := dict(itertools.islice(numbered, size)):
      readable = {i: x for i, x in batch.items() if isinstance(x, Resized)}
      results: Iterator[T] = iter(())
      if readable:
        seen = self.extract([*readable.values()])
        results = iter(describe(dict(zip(readable, seen, strict=True))))
      yield from (
        next(results) if isinstance(x, Resized) else x for x in batch.values()
      )

  def _accept(self, photo: Given) -> Resized | Perceived:
    """Loads a photograph, or passes on a `Perceived` (its precomputed features).

    Raises if the `Perceived` was computed with other networks or settings.
    """
    if not isinstance(photo, Perceived):
      return load_photo(photo, self.load)
    if photo.made_by != self._key:
      raise UserError(
        "This photograph was perceived by a model with other vision networks or "
        "settings. Give this model the photograph itself."
      )
    return photo

  def load(self, photo: Path | Image.Image) -> Resized:
    """Decodes and resizes a photograph exactly as data preparation does."""
    if isinstance(photo, Image.Image):
      image = photos.upright(photo, rules=self.decoding.rules)
      return self.resize(photos.Photo(image, image.size))
    return self.decoding.decode(photo, self.resize)

  def resize(self, photo: photos.Photo) -> Resized:
    return Resized(photo.size, {x: x.resize(photo.image) for x in self.steps})

  def extract(self, images: Sequence[Resized]) -> list[Perceived]:
    """Computes each image's region features and scene graph.

    If the run uses no graphs, a graph holds only the detector's objects, or without
    a detector is empty.
    """
    return self._perceived(images, self._records(images))

  def _records(self, images: Sequence[Resized]) -> Records:
    """Runs every step on the images."""
    records: Records = {None: [None] * len(images)}
    for source in self.steps:
      pixels = (image.pixels[source] for image in images)
      wholes = (
        record["whole"] if record else None for record in records[source.context]
      )
      records[source] = list(source(map(Inputs, pixels, records[source.reads], wholes)))
    return records

  def _perceived(self, images: Sequence[Resized], records: Records) -> list[Perceived]:
    features = records[self.regions]
    if self.graphs:
      graphs = [graph_from_record(x) for x in records[self.graphs] if x]
    elif self.regions and self.regions.kind == "detections":
      limits = self.settings.detector.threshold, self.settings.graphs.max_objects
      graphs = [scene_graphs.sure_objects(x, *limits) for x in features if x]
    else:
      graphs = [Graph.empty()] * len(images)
    parts = zip(images, graphs, features, strict=True)
    return [Perceived(image.size, graph, x, self._key) for image, graph, x in parts]


def _inputs_of(source: Source | None) -> list[Source]:
  """Lists the sources that must run before `source`, in order."""
  direct = filter(None, [source.reads, source.context] if source else [])
  return [step for x in direct for step in (*_inputs_of(x), x)]


def _grid(run: Perception) -> Source:
  return regions.Grid(run.settings.regions, run.cache_dir)


def _in_parsers_boxes(run: Perception) -> Source:
  assert run.parser is not None
  return regions.InBoxes(run.settings.regions, run.cache_dir, run.parser)


def _parsed(run: Perception) -> Source:
  settings, parser = run.settings, run.parser
  if not settings.detects_objects(bool(parser and parser.side)):
    return scene_graphs.ParsedGraphs(settings, None, parser)
  parser = parser if settings.parses_relations else None
  return scene_graphs.ParsedGraphs(settings, run.detector, parser)


def _grounded(run: Perception) -> Source:
  backbone = run.regions if isinstance(run.regions, regions.Grid) else _grid(run)
  return GroundedGraphs(run.settings, run.boxes, backbone, run.grounder)


def _retrieved(run: Perception) -> Source:
  features = run.regions if run.settings.uses_regions else _grid(run)
  return scene_graphs.RetrievedGraphs(run.settings.graphs, run.index, features)


# These tables map `regions.source` and `graphs.source` to factories. `files` and `none`
# compute nothing. To add a source, subclass `Source` and add an entry here.
REGION_SOURCES: dict[str, Callable[[Perception], Source]] = {
  "grid": _grid,
  "detr": lambda run: run.detector,
  "rpn": _in_parsers_boxes,
  "parser": _in_parsers_boxes,
}
GRAPH_SOURCES: dict[str, Callable[[Perception], Source]] = {
  "grounded": _grounded,
  "parser": _parsed,
  "spatial": _parsed,
  "captions": _retrieved,
  "own": lambda run: scene_graphs.OwnGraphs(run.settings.graphs),
}
# For these config keys, `Source.settings` holds a hash of the named weights or code.
HASHED_KEYS: dict[str, Callable[[Sources, Path], str]] = {
  "regions.backbone": lambda x, cache_dir: regions.backbone_hash(x.regions, cache_dir),
  "detector.weights": lambda x, cache_dir: regions.detector_hash(x.detector, cache_dir),
  "graphs.maker": lambda x, _: scene_graphs.maker_hash(x.graphs),
}


def is_one(photo: object) -> bool:
  """Tells whether `photo` is a single photograph rather than a collection."""
  if isinstance(photo, np.ndarray | jax.Array):
    return photo.ndim != 4
  is_file = isinstance(photo, str | os.PathLike | Bytes) or hasattr(photo, "read")
  return is_file or not isinstance(photo, Iterable)


def load_photo(photo: Photo, decode: Callable[[Path | Image.Image], T]) -> T:
  """Converts `photo` to a path or a Pillow image, and calls `decode` on the result."""
  if isinstance(photo, str | os.PathLike):
    return decode(Path(photo).expanduser())
  if isinstance(photo, io.TextIOBase):
    raise UserError("The photograph's file is open as text. Open it with 'rb'.")
  if hasattr(photo, "read"):
    if isinstance(photo, io.IOBase) and photo.seekable():
      photo.seek(0)  # A buffer that was just written is at its end.
    photo = photo.read()
  if not isinstance(photo, Bytes):
    return decode(photos.as_image(photo))
  # Bytes go through a temporary file, so that they decode exactly as a file does.
  with tempfile.NamedTemporaryFile() as file:
    file.write(photo)
    file.flush()
    try:
      return decode(Path(file.name))
    except UserError as error:
      raise UserError(str(error).replace(file.name, "in these bytes")) from error
