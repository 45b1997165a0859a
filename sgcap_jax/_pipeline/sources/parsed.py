"""Scene graphs of detected objects, related by a parser or by their boxes' geometry."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from etils.epath import Path
from PIL import Image

from sgcap_jax import _boxes
from sgcap_jax._errors import UserError
from sgcap_jax._pipeline.config.sections import ParserSettings, Sources
from sgcap_jax._pipeline.runs import networks
from sgcap_jax._pipeline.runs.parser import TrainedParser
from sgcap_jax._pipeline.sources.detector import Detector, match_labels, parse_label_map
from sgcap_jax._pipeline.sources.source import Inputs, Source
from sgcap_jax._pytrees import PyTree
from sgcap_jax.data._batches.batching import numbering
from sgcap_jax.data._graphs import graphs
from sgcap_jax.data._images import photos
from sgcap_jax.data._records import Graph, Record, graph_to_record
from sgcap_jax.data._store import digests
from sgcap_jax.structs import Parse
from sgcap_jax.tasks._parsing import Objects, Parsing, Ranked
from sgcap_jax.vision import _backbones
from sgcap_jax.vision._per_image import PerImage

_KEY = "parser.regions.backbone"
_INSIDE_SHARE, _OVERLAP_IOU = 0.9, 0.5
_DIRECTIONS = np.array([["left of", "right of"], ["above", "below"]])


def backbone_files_hash(
  name: str, cache_dir: Path | None, key: str = "regions.backbone"
) -> str:
  """Hashes a pretrained backbone's files. One that has no files is known by name."""
  files = _backbones.locate(name, key)
  return digests.joined(files, cache_dir) if files else name


class RunningParser:
  """A parser with its backbone, for one image at a time.

  Its methods take `weights` as an argument, so that they are not compiled in.

  Args:
    settings: the parser's.
    load: returns the trained parser. It is called at the first need of the weights.
      Without it, sources can be built and checked, but not run.
    moved_backbone: a folder that stands in for its backbone, if the weights match.
    cache_dir: where the hashes of files are remembered, if anywhere.
  """

  def __init__(
    self,
    settings: ParserSettings,
    load: Callable[[], TrainedParser] | None = None,
    moved_backbone: str = "",
    cache_dir: Path | None = None,
  ) -> None:
    self._backbone, self._load = settings.regions.backbone, load
    self._moved_backbone, self._cache_dir = moved_backbone, cache_dir
    self.side = settings.regions.image_size if networks.reads_pixels(settings) else 0

  @classmethod
  def loaded(
    cls, trained: TrainedParser, sources: Sources, cache_dir: Path | None = None
  ) -> "RunningParser":
    """Wraps a finished parser for a captioner with these sources."""
    moved_backbone = sources.parser["regions"]["backbone"]
    return cls(trained.settings, lambda: trained, moved_backbone, cache_dir)

  @functools.cached_property
  def trained(self) -> TrainedParser:
    assert self._load is not None
    return self._load()

  @property
  def parsing(self) -> Parsing:
    return self.trained.parsing

  @functools.cached_property
  def weights(self) -> PyTree:
    weights = {"parser": self.trained.params["relations"], **self.trained.frozen}
    if self.side:
      weights["backbone"] = _backbones.load(self.backbone_name(), _KEY).convolutions()
    return jax.device_put(weights)

  def backbone_name(self) -> str:
    """Returns where the parser's backbone is now, and refuses changed weights."""
    moved, learned_on = self._moved_backbone, self.trained.backbone
    is_local = Path(moved).is_absolute() and Path(moved).exists()
    if is_local and backbone_files_hash(moved, self._cache_dir) == learned_on:
      return moved
    if backbone_files_hash(self._backbone, self._cache_dir, _KEY) != learned_on:
      raise UserError(
        f"{self._backbone} is not the backbone that the parser learned on: its weights "
        f"have changed. Set {_KEY} to where the earlier ones are now."
      )
    return self._backbone

  def pretrained(self) -> dict[str, str]:
    return {_KEY: self._backbone} if self.side else {}

  def resize(self, image: Image.Image) -> np.ndarray | None:
    return photos.squash(image, self.side, self.side) if self.side else None

  def _features(self, weights: PyTree, pixels: PyTree) -> PyTree:
    return None if pixels is None else self.parsing.features(weights, pixels[None])[0]

  def propose(self, weights: PyTree, pixels: PyTree, count: int) -> Objects:
    return self.parsing.candidates(weights, self._features(weights, pixels), count)

  def detect(self, weights: PyTree, pixels: PyTree) -> tuple[Objects, Parse]:
    features = self._features(weights, pixels)
    return self.parsing.detect(weights["parser"], weights, features)

  def parse(self, weights: PyTree, pixels: PyTree, objects: Objects) -> Parse:
    return self.parsing.parse(
      weights["parser"], self._features(weights, pixels), objects
    )


def relate(objects: Graph) -> Graph:
  """Gives each two objects one relation, whose subject is the smaller.

  It is `overlapping` if the boxes are much the same, `inside` if the subject nearly
  is, and otherwise its main direction. Sure objects that are close score highest.
  """
  boxes, area = objects.boxes, _boxes.area(objects.boxes)
  pairs = np.argsort(area, kind="stable")[np.transpose(np.triu_indices(len(area), 1))]
  (a, b), (area_a, area_b) = boxes[pairs.T], area[pairs.T]
  sides = np.minimum(a[:, 2:], b[:, 2:]) - np.maximum(a[:, :2], b[:, :2])
  shared, gap = sides.clip(0).prod(axis=1), np.linalg.norm(sides.clip(max=0), axis=1)
  offset = a[:, :2] + a[:, 2:] - b[:, :2] - b[:, 2:]
  axis = np.abs(offset).argmax(axis=1)
  is_past = offset[np.arange(len(pairs)), axis] > 0
  predicates = np.select(
    [
      shared > _OVERLAP_IOU * (area_a + area_b - shared),
      shared > _INSIDE_SHARE * area_a,
    ],
    ["overlapping", "inside"],
    _DIRECTIONS[axis, is_past.astype(int)],
  )
  scores = objects.object_scores[pairs].prod(axis=1) * np.exp(-gap)
  return dataclasses.replace(
    objects,
    pairs=pairs.astype(np.int32),
    predicates=predicates.tolist(),
    relation_scores=scores.astype(np.float32),
  )


def sure_objects(detections: Record, threshold: float, most: int) -> Graph:
  """Makes a graph without relations of the detections that reach the threshold."""
  count = min(most, int((detections["scores"] >= threshold).sum()))
  graph = Graph.certain(detections["labels"][:count], detections["boxes"][:count], [])
  return dataclasses.replace(graph, object_scores=detections["scores"][:count])


class ParsedGraphs(Source):
  """Relates the objects that a detector or a parser finds in a photograph.

  Args:
    sources: the captioner's.
    detector: the source of the objects; None if they are the parser's own.
    parser: None if the objects are the detector's and the relations are spatial.
  """

  kind = "graphs"

  def __init__(
    self, sources: Sources, detector: Detector | None, parser: RunningParser | None
  ) -> None:
    self.reads, self._detector, self.parser = detector, detector, parser
    self.side = parser.side if parser else 0
    self.program = "graphs" if parser else None
    self._graphs, self._limits = sources.graphs, sources.graphs.limits
    self._threshold = sources.detector.threshold

  @functools.cached_property
  def classes(self) -> dict[str, str | None]:
    """The parser's class for each of the detector's labels, if it has one."""
    if not (self._detector and self.parser):
      return {}
    known = self.parser.trained.classes
    return match_labels(self._detector.names, known, self._graphs.label_map)

  @functools.cached_property
  def settings(self) -> Record:
    keys = ("source", "max_objects", "max_relations")
    settings = {f"graphs.{key}": getattr(self._graphs, key) for key in keys}
    if self._detector:
      settings |= self._detector.settings | {"detector.threshold": self._threshold}
      del settings["regions.source"]
    if self.parser:
      settings["parser"] = self.parser.trained.digest
    if self._detector and self.parser:
      renamed = (f"{a}={b}" for a, b in self.classes.items() if b and a != b)
      settings["graphs.label_map"] = ",".join(renamed)
    return settings

  @functools.cached_property
  def network(self) -> PerImage:
    assert self.parser is not None
    return PerImage(self._ranked, self.parser.weights)

  def pretrained(self) -> dict[str, str]:
    return self.parser.pretrained() if self.parser else {}

  def notes(self) -> list[str]:
    notes = []
    if renamed := self.settings.get("graphs.label_map"):
      notes.append(f"The parser reads the detector's labels so: {renamed}.")
    if unmapped := [x for x in self.classes if not self.classes[x] and x != "n/a"]:
      notes.append(
        f"The parser has no class for {len(unmapped)} labels, and goes by their "
        f"boxes unless graphs.label_map names one: {', '.join(unmapped)}."
      )
    return notes

  def check(self) -> None:
    parse_label_map(self._graphs.label_map)

  def resize(self, image: Image.Image) -> PyTree:
    return self.parser.resize(image) if self.parser else None

  def trace(self, device: jax.Device, memory: int | None) -> jax.stages.Traced:
    objects = self.as_objects(Graph.empty()) if self._detector else None
    pixels = self.resize(Image.new("RGB", (640, 480)))
    return self.network.trace((pixels, objects), device, memory)

  def __call__(self, images: Iterable[Inputs]) -> Iterator[Record]:
    keep = functools.partial(
      sure_objects, threshold=self._threshold, most=self._limits[0]
    )
    detected = ((pixels, keep(record) if record else None) for pixels, record in images)
    made: Iterator[Graph] = (objects for _, objects in detected if objects)
    if self.parser:
      for_network, for_labels = itertools.tee(detected)
      answers = self.network(
        (pixels, objects and self.as_objects(objects))
        for pixels, objects in for_network
      )
      made = map(self._as_graph, answers, (objects for _, objects in for_labels))
    if self._graphs.source == "spatial":
      made = map(relate, made)
    return (graph_to_record(graphs.keep_best(graph, *self._limits)) for graph in made)

  def as_objects(self, graph: Graph) -> Objects:
    assert self.parser is not None
    classes = [self.classes[name] or "" for name in graph.labels]
    labels = np.array(numbering(self.parser.trained.classes)(classes), np.int32)
    arrays = graph.boxes, labels, graph.object_scores, np.ones(len(labels), bool)
    spare = (0, max(2, self._limits[0]) - len(labels))
    return Objects(*(np.pad(x, [spare] + [(0, 0)] * (x.ndim - 1)) for x in arrays))  # type: ignore

  def _ranked(self, weights: PyTree, inputs: PyTree) -> Ranked:
    assert self.parser is not None
    (pixels, objects), (most_objects, most_relations) = inputs, self._limits
    parser_detects = objects is None
    if parser_detects:
      objects, parse = self.parser.detect(weights, pixels)
      places = jnp.argsort(jnp.where(objects.mask, -objects.scores, 1)).argsort()
      objects = objects._replace(mask=objects.mask & (places < most_objects))
    else:
      parse = self.parser.parse(weights, pixels, objects)
    return self.parser.parsing.rank(
      objects, parse, most_relations, distinct=parser_detects
    )

  def _as_graph(self, ranked: PyTree, detected: Graph | None) -> Graph:
    """Names a ranked graph's parts. Detected objects keep the detector's names."""
    assert self.parser is not None
    trained, graph = self.parser.trained, ranked.graph
    labels = [trained.classes[i - 1] for i in graph.labels]
    if detected:
      labels[: len(detected.labels)] = detected.labels
    padded = Graph(
      labels,
      graph.boxes,
      ranked.object_scores,
      graph.pairs,
      [trained.predicates[i - 1] for i in graph.predicates],
      ranked.relation_scores,
    )
    return graphs.select(
      padded, np.flatnonzero(graph.object_mask), np.flatnonzero(graph.relation_mask)
    )
