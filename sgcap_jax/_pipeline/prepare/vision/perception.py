"""Everything that a captioner's config computes from a photograph."""

from collections.abc import Sequence
from typing import NamedTuple

from etils.epath import Path
from PIL import Image

from sgcap_jax._pipeline.config.sources import Sources
from sgcap_jax._pipeline.parsing.trained import TrainedParser
from sgcap_jax._pipeline.prepare.vision import backbone, label_names, regions
from sgcap_jax._pipeline.prepare.vision.detector import Detector
from sgcap_jax._pipeline.prepare.vision.extractor import Extractor
from sgcap_jax._pipeline.prepare.vision.graphs import GraphMaker, sure_objects
from sgcap_jax._pipeline.prepare.vision.retriever import Retriever
from sgcap_jax._pipeline.prepare.vision.running_parser import RunningParser
from sgcap_jax._pytrees import PyTree
from sgcap_jax.data._graphs import graphs
from sgcap_jax.data._graphs.retrieval import GraphIndex
from sgcap_jax.data._images import photos
from sgcap_jax.data._records import Graph, Record
from sgcap_jax.vision import _detr

_SAW_COCO = (
  "DETR's published weights were trained on the boxes of COCO's train2017, which has "
  "most of Karpathy's validation and test images, but not on their captions."
)


class Resized(NamedTuple):
  """A photograph as each network takes it, which is small however large it was."""

  size: tuple[int, int]  # its full upright width and height
  detector: PyTree
  regions: PyTree
  graphs: PyTree


def check_settings(sources: Sources) -> None:
  """Finds the mistakes that need not wait for a parser to be trained."""
  label_names.parse(sources.graphs.label_map)
  if sources.detects_regions:
    _detr.class_names(sources.detector.weights, "detector.weights")
  elif sources.runs_backbone:
    backbone.load(sources.regions)


class Perception:
  """The networks that read photographs, shared by `prepare` and `caption`."""

  def __init__(
    self,
    sources: Sources,
    trained: TrainedParser | None,
    cache_dir: Path | None,
    index: GraphIndex | None = None,
  ) -> None:
    self._sources, count, parser = sources, sources.regions.count, None
    if trained:
      parser = RunningParser(trained, sources.parser.regions.backbone, cache_dir)
    detects_objects = sources.detects_objects(bool(parser and parser.reads_pixels))

    self.detector: Detector | None = None
    if sources.detects_regions or detects_objects:
      settings = sources.detector
      self.detector = Detector(settings.weights, settings.image_size, count, cache_dir)
    self.regions: Extractor | None = self.detector if sources.detects_regions else None
    if sources.regions_in_parser_boxes:
      assert parser is not None
      self.regions = regions.InBoxes(sources.regions, cache_dir, parser)
    elif sources.runs_backbone:
      self.regions = regions.Grid(sources.regions, cache_dir)

    self.graphs: GraphMaker | None = None
    if detects_objects:
      relater = parser if sources.parses_relations else None
      self.graphs = GraphMaker(sources, self.detector, relater)
    elif sources.computes_graphs:
      self.graphs = GraphMaker(sources, None, parser)
    self.retriever: Retriever | None = None
    if index and self.regions:
      self.retriever = Retriever(sources, index, self.regions.settings)
    sides = [x.side for x in (self.detector, self.regions, self.graphs) if x]
    rules = photos.PixelRules.of(sources.data)
    self.decoding = photos.Decoding(max(sides, default=None), rules)

  def notes(self) -> list[str]:
    notes = [_SAW_COCO] if self.detector else []
    if self.graphs and (classes := self.graphs.classes):
      if renamed := self.graphs.settings["graphs.label_map"]:
        notes.append(f"The parser reads the detector's labels so: {renamed}.")
      if unmapped := [name for name in classes if not classes[name] and name != "n/a"]:
        notes.append(
          f"The parser has no class for {len(unmapped)} labels, and goes by their "
          f"boxes unless graphs.label_map names one: {', '.join(unmapped)}."
        )
    return notes

  def load(self, photo: Path | Image.Image) -> Resized:
    """A photograph for `extract`, decoded as for the stores."""
    if isinstance(photo, Image.Image):
      image = photos.upright(photo, rules=self.decoding.rules)
      return self._resized(photos.Photo(image, image.size))
    photos.refuse_raw(photo)
    return self.decoding.decode(photo, self._resized)

  def _resized(self, photo: photos.Photo) -> Resized:
    regions = None if self.regions is self.detector else self.regions
    networks = self.detector, regions, self.graphs
    return Resized(photo.size, *(x and x.resize(photo.image) for x in networks))

  def extract(self, images: Sequence[Resized]) -> tuple[list[Record], list[Graph]]:
    """The images' regions, if they are needed, and their graphs.

    Where no graph is used, one has DETR's objects, or is empty.
    """
    settings = self._sources.graphs
    limits = settings.max_objects, settings.max_relations
    detections = (
      list(self.detector(x.detector for x in images)) if self.detector else []
    )
    found = []
    if self.regions:
      is_detr = self.regions is self.detector
      found = detections if is_detr else list(self.regions(x.regions for x in images))
    if self.retriever:
      return found, list(self.retriever(found))
    if maker := self.graphs:
      given = detections if maker.detector else [None] * len(images)
      made = maker(zip((x.graphs for x in images), given, strict=True))
      return found, [graphs.keep_best(Graph(**x), *limits) for x in made]
    threshold = self._sources.detector.threshold
    objects = [sure_objects(x, threshold, limits[0]) for x in detections]
    return found, objects or [Graph.empty()] * len(images)
