"""Makes scene graphs from detected objects, by retrieval, or with a user's code."""

import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence

import jax.numpy as jnp
import numpy as np
from PIL import Image

from sgcap_jax import _boxes, _targets
from sgcap_jax._errors import UserError, some
from sgcap_jax._pipeline.config.sections import GraphSettings, Sources
from sgcap_jax._pipeline.runs import own_code
from sgcap_jax._pipeline.runs.parser import RunningParser
from sgcap_jax._pipeline.sources.owl_boxes import OwlDetector
from sgcap_jax._pipeline.sources.regions import Detector
from sgcap_jax._pipeline.sources.source import Inputs, Source
from sgcap_jax._pytrees import PyTree
from sgcap_jax.data._batches.batching import numbering
from sgcap_jax.data._graph_source import GraphSource
from sgcap_jax.data._graphs import graphs
from sgcap_jax.data._graphs.retrieval import GraphIndex
from sgcap_jax.data._io import fields
from sgcap_jax.data._io.issues import DataIssues
from sgcap_jax.data._records import Graph, Record, checked_graph, graph_to_record
from sgcap_jax.data._store import digests
from sgcap_jax.tasks._parsing import Objects, Ranked
from sgcap_jax.vision import PerImage

_INSIDE_SHARE, _OVERLAP_IOU = 0.9, 0.5
_DIRECTIONS = np.array([["left of", "right of"], ["above", "below"]])
# These are the names that VRD and Visual Genome have for COCO's classes, best first.
_OTHER_NAMES = {
  "airplane": ("plane",),
  "backpack": ("bag",),
  "baseball bat": ("bat",),
  "baseball glove": ("glove",),
  "bicycle": ("bike",),
  "cell phone": ("phone",),
  "couch": ("sofa",),
  "dining table": ("table",),
  "eye glasses": ("glasses",),
  "fire hydrant": ("hydrant",),
  "handbag": ("purse", "bag"),
  "person": ("man", "people"),
  "potted plant": ("plant",),
  "refrigerator": ("fridge",),
  "skis": ("ski",),
  "sports ball": ("ball",),
  "stop sign": ("sign",),
  "street sign": ("sign",),
  "suitcase": ("luggage", "bag"),
  "teddy bear": ("bear",),
  "tennis racket": ("racket",),
  "traffic light": ("light",),
  "tv": ("television", "monitor", "screen"),
  "wine glass": ("glass", "cup"),
}
_MAKER_KEY = "graphs.maker"


def relate(objects: Graph) -> Graph:
  """Adds a spatial relation to each pair of objects, with the smaller as subject.

  The predicate is `overlapping` if the IoU is high, `inside` if the subject lies mostly
  within the other box, and otherwise a direction such as `left of`. Pairs of confident,
  nearby objects score highest.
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
  """Returns a relationless graph of up to `most` detections that reach `threshold`."""
  count = min(most, int((detections["scores"] >= threshold).sum()))
  graph = Graph.certain(detections["labels"][:count], detections["boxes"][:count], [])
  return dataclasses.replace(graph, object_scores=detections["scores"][:count])


def match_labels(
  names: Iterable[str], classes: Collection[str], label_map: str = ""
) -> dict[str, str | None]:
  """Maps each of the detector's names to a parser's class, or to None.

  `label_map` holds the user's own choices, as `name=class,name=class`.
  """
  matches: dict[str, str | None] = {}
  for name in names:
    options = (name, *_OTHER_NAMES.get(name, ()))
    matches[name] = next((option for option in options if option in classes), None)
  for name, target in parse_label_map(label_map).items():
    problem = f"graphs.label_map has '{name}={target}'"
    if name not in matches:
      raise UserError(f"{problem}, but the detector's labels are {some(matches, 100)}.")
    if target not in classes:
      raise UserError(f"{problem}, but the parser's classes are {some(classes, 200)}.")
    matches[name] = target
  return matches


def parse_label_map(label_map: str) -> dict[str, str]:
  pairs: dict[str, str] = {}
  for entry in filter(str.strip, label_map.split(",")):
    name, has_sign, target = map(fields.clean_label, entry.partition("="))
    problem = f"graphs.label_map has {entry.strip()!r}"
    if not has_sign or "=" in target:
      raise UserError(f"{problem}. Write it as 'person=man,cell phone=phone'.")
    if pairs.setdefault(name, target) != target:
      raise UserError(f"{problem} and '{name}={pairs[name]}'. Keep one.")
  return pairs


class ParsedGraphs(Source):
  """Builds scene graphs from the objects that a detector or a parser finds.

  Args:
    sources: the captioner's settings.
    detector: finds the objects; None if the parser finds them.
    parser: the scene-graph parser; None for spatial relations between detected objects.
  """

  kind = "graphs"

  def __init__(
    self,
    sources: Sources,
    detector: Detector | OwlDetector | None,
    parser: RunningParser | None,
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

  def example_input(self) -> PyTree:
    objects = self._as_objects(Graph.empty()) if self._detector else None
    return super().example_input(), objects

  def __call__(self, images: Iterable[Inputs]) -> Iterator[Record]:
    keep = functools.partial(
      sure_objects, threshold=self._threshold, most=self._limits[0]
    )
    detected = (
      (pixels, keep(record) if record else None) for pixels, record, _ in images
    )
    made: Iterator[Graph] = (objects for _, objects in detected if objects)
    if self.parser:
      for_network, for_labels = itertools.tee(detected)
      answers = self.network(
        (pixels, objects and self._as_objects(objects))
        for pixels, objects in for_network
      )
      made = map(self._as_graph, answers, (objects for _, objects in for_labels))
    if self._graphs.source == "spatial":
      made = map(relate, made)
    return (graph_to_record(graphs.keep_best(graph, *self._limits)) for graph in made)

  def _as_objects(self, graph: Graph) -> Objects:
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
    return self.parser.trained.parsing.rank(
      objects, parse, most_relations, distinct=parser_detects
    )

  def _as_graph(self, ranked: PyTree, detected: Graph | None) -> Graph:
    """Converts the parser's padded arrays of ids to a `Graph`.

    If a detector found the objects (`detected`), they keep the detector's labels.
    """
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


def network_settings(regions: Record) -> Record:
  """Returns the region settings that affect an image's global feature vector."""
  return {key: x for key, x in regions.items() if key not in ("count", "parser")}


@dataclasses.dataclass(eq=False)
class RetrievedGraphs(Source):
  """Builds an image's scene graph from the captions of similar training images.

  `index` searches the training images. It is None until their features are computed.
  """

  graphs: GraphSettings
  index: GraphIndex | None
  reads: Source | None = None
  kind = "graphs"
  has_boxes = False
  is_per_photo = False

  @property
  def settings(self) -> Record:
    assert self.index is not None
    return graph_settings(self.graphs) | {"index": self.index.checksum}

  def __call__(
    self, images: Iterable[Inputs], barred: Sequence[np.ndarray] = ()
  ) -> Iterator[Record]:
    """Yields a retrieved scene graph for each image.

    `barred` gives, for each image, the rows of the index that it must not retrieve.
    """
    assert self.index is not None
    features = np.array([regions["whole"] for _, regions, _ in images if regions])
    return (graph_record(x, self.graphs) for x in self.index.graphs(features, barred))


def maker_hash(settings: GraphSettings) -> str:
  """Hashes the code and the arguments of `graphs.maker`, but not its module's name."""
  code = own_code.hash_of(_targets.resolve(settings.maker, _MAKER_KEY))
  return digests.of_value([code, {**settings.maker, "target": None}])


class OwnGraphs(Source):
  """Calls the user's `GraphSource` on each photograph, and validates the graph."""

  kind = "graphs"

  def __init__(self, settings: GraphSettings) -> None:
    self._graphs, kind = settings, _targets.resolve(settings.maker, _MAKER_KEY)
    if not (isinstance(kind, type) and issubclass(kind, GraphSource)):
      raise UserError(f"{_MAKER_KEY}.target should be a subclass of data.GraphSource.")
    self.side, self.has_boxes = kind.side, kind.has_boxes

  @functools.cached_property
  def _maker(self) -> GraphSource:
    return _targets.build_instance(self._graphs.maker, _MAKER_KEY, GraphSource)

  @functools.cached_property
  def settings(self) -> Record:
    return graph_settings(self._graphs) | {_MAKER_KEY: maker_hash(self._graphs)}

  def resize(self, image: Image.Image) -> Image.Image:
    image = image.copy()  # Other sources read the same image.
    image.thumbnail((self.side, self.side))
    return image

  def __call__(self, images: Iterable[Inputs]) -> Iterator[Record]:
    name = self._graphs.maker["target"]
    for photo, *_ in images:
      if not isinstance(graph := self._maker(photo), Graph):
        raise UserError(f"{name} should return a data.Graph, not {graph!r:.80}.")
      graph = checked_graph(graph, f"In a graph from {name}, ")
      graph = graphs.without_repeats(graph, str(name), DataIssues())
      yield graph_record(graph, self._graphs)


def graph_settings(settings: GraphSettings) -> Record:
  """Returns the `graphs.*` settings that determine a cached graph's contents."""
  keys = ("source", "max_objects", "max_relations", "attributes")
  return {f"graphs.{key}": getattr(settings, key) for key in keys}


def graph_record(graph: Graph, settings: GraphSettings) -> Record:
  """Trims a graph to the size limits, drops unused attributes, and serialises it."""
  if not settings.attributes:
    graph = dataclasses.replace(graph, attributes=())
  return graph_to_record(graphs.keep_best(graph, *settings.limits))
