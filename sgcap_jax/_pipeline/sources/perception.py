"""Lists the sources of regions and graphs, and runs a photograph through a run's."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from etils.epath import Path
from PIL import Image

from sgcap_jax._pipeline.config.sections import Sources
from sgcap_jax._pipeline.sources import own, regions
from sgcap_jax._pipeline.sources.detector import Detector, detector_hash
from sgcap_jax._pipeline.sources.parsed import ParsedGraphs, RunningParser, sure_objects
from sgcap_jax._pipeline.sources.retrieved import RetrievedGraphs
from sgcap_jax._pipeline.sources.source import Inputs, Source
from sgcap_jax._pytrees import PyTree
from sgcap_jax.data._graphs.retrieval import GraphIndex
from sgcap_jax.data._images import photos
from sgcap_jax.data._records import Graph, Record, graph_from_record


class Resized(NamedTuple):
  """A photograph, reduced to the pixels that each source reads."""

  size: tuple[int, int]  # its full upright width and height
  pixels: dict[Source, PyTree]


class Perception:
  """The sources that a captioner's settings name, shared by `prepare` and `caption`.

  Args:
    settings: the captioner's.
    parser: None if the settings need none.
    cache_dir: where the hashes of weights' files are remembered, if anywhere.
    index: that of `graphs.source=captions`, once it exists.

  Attributes:
    regions: the source of the regions; None if they are imported or unused.
    graphs: likewise, the source of the graphs.
    steps: these two and the sources that they read, in the order in which they run.
  """

  def __init__(
    self,
    settings: Sources,
    parser: RunningParser | None = None,
    cache_dir: Path | None = None,
    index: GraphIndex | None = None,
  ) -> None:
    self.settings, self.parser = settings, parser
    self.cache_dir, self.index = cache_dir, index
    make_regions = REGION_SOURCES.get(settings.regions.source)
    self.regions: Source | None = make_regions(self) if make_regions else None
    make_graphs = GRAPH_SOURCES.get(settings.graphs.source)
    self.graphs: Source | None = make_graphs(self) if make_graphs else None
    steps = [self.graphs and self.graphs.reads, self.regions, self.graphs]
    self.steps = [*dict.fromkeys(filter(None, steps))]
    self.side = max((source.side for source in self.steps), default=0)
    self.decoding = photos.Decoding(self.side, settings.data.pixel_rules)

  @functools.cached_property
  def detector(self) -> Detector:
    """The one detector that the regions and the graphs share."""
    settings = self.settings
    return Detector(settings.detector, settings.regions.count, self.cache_dir)

  def load(self, photo: Path | Image.Image) -> Resized:
    """Decodes a photograph for `extract`, exactly as for the stores."""
    if isinstance(photo, Image.Image):
      image = photos.upright(photo, rules=self.decoding.rules)
      return self._resized(photos.Photo(image, image.size))
    return self.decoding.decode(photo, self._resized)

  def _resized(self, photo: photos.Photo) -> Resized:
    return Resized(photo.size, {x: x.resize(photo.image) for x in self.steps})

  def extract(self, images: Sequence[Resized]) -> list[tuple[Record | None, Graph]]:
    """Returns each image's regions and its graph.

    For a run that uses no graphs, the graph has DETR's objects, or is empty.
    """
    records: dict[Source | None, Sequence[Record | None]] = {None: [None] * len(images)}
    for source in self.steps:
      pixels = (image.pixels[source] for image in images)
      records[source] = list(source(map(Inputs, pixels, records[source.reads])))
    regions = records[self.regions]
    if self.graphs:
      graphs = [graph_from_record(x) for x in records[self.graphs] if x]
    elif isinstance(self.regions, Detector):
      limits = self.settings.detector.threshold, self.settings.graphs.max_objects
      graphs = [sure_objects(x, *limits) for x in regions if x]
    else:
      graphs = [Graph.empty()] * len(images)
    return list(zip(regions, graphs, strict=True))


def _grid(run: Perception) -> Source:
  return regions.Grid(run.settings.regions, run.cache_dir)


def _in_parsers_boxes(run: Perception) -> Source:
  assert run.parser is not None
  return regions.InBoxes(run.settings.regions, run.cache_dir, run.parser)


def _parsed(run: Perception) -> Source:
  settings, parser = run.settings, run.parser
  if not settings.detects_objects(bool(parser and parser.side)):
    return ParsedGraphs(settings, None, parser)
  parser = parser if settings.parses_relations else None
  return ParsedGraphs(settings, run.detector, parser)


def _retrieved(run: Perception) -> Source:
  features = run.regions if run.settings.uses_regions else _grid(run)
  return RetrievedGraphs(run.settings.graphs, run.index, features)


# These are by `regions.source` and `graphs.source`, where `files` and `none` compute
# nothing. A new source is a module beside this one, and an entry here.
REGION_SOURCES: dict[str, Callable[[Perception], Source]] = {
  "grid": _grid,
  "detr": lambda run: run.detector,
  "rpn": _in_parsers_boxes,
  "parser": _in_parsers_boxes,
}
GRAPH_SOURCES: dict[str, Callable[[Perception], Source]] = {
  "parser": _parsed,
  "spatial": _parsed,
  "captions": _retrieved,
  "own": lambda run: own.OwnGraphs(run.settings.graphs),
}
# A source's settings hold these keys as a hash of the weights or code that they name.
HASHED_KEYS: dict[str, Callable[[Sources, Path], str]] = {
  "regions.backbone": lambda x, cache_dir: regions.backbone_hash(x.regions, cache_dir),
  "detector.weights": lambda x, cache_dir: detector_hash(x.detector, cache_dir),
  "graphs.maker": lambda x, _: own.maker_hash(x.graphs),
}
