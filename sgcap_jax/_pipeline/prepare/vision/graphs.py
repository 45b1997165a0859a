"""Scene graphs of photographs: objects from DETR or a parser, and their relations."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator

import jax.numpy as jnp
import numpy as np
from PIL import Image

from sgcap_jax._pipeline.config.sources import Sources
from sgcap_jax._pipeline.prepare.vision import geometry, label_names
from sgcap_jax._pipeline.prepare.vision.detector import Detector
from sgcap_jax._pipeline.prepare.vision.extractor import Extractor
from sgcap_jax._pipeline.prepare.vision.running_parser import RunningParser
from sgcap_jax._pytrees import PyTree
from sgcap_jax.data._batches.graph_batching import numbering
from sgcap_jax.data._graphs import graphs
from sgcap_jax.data._records import Graph, Record
from sgcap_jax.tasks._parsing import Objects, Ranked
from sgcap_jax.vision._per_image import PerImage


def sure_objects(detections: Record, threshold: float, most: int) -> Graph:
  """A detector's best objects, as a graph without relations."""
  count = min(most, int((detections["scores"] >= threshold).sum()))
  graph = Graph.certain(detections["labels"][:count], detections["boxes"][:count], [])
  return dataclasses.replace(graph, object_scores=detections["scores"][:count])


class GraphMaker(Extractor):
  """Makes graphs from pairs of the parser's pixels and the detector's record.

  Args:
    sources: of a captioner.
    detector: the source of the objects; None if they are the parser's own.
    parser: None if the objects are the detector's and the relations spatial.
  """

  kind = "graphs"

  def __init__(
    self, sources: Sources, detector: Detector | None, parser: RunningParser | None
  ) -> None:
    self.detector, self.parser = detector, parser
    self.side = parser.side if parser else 0
    self._is_spatial = not sources.parses_relations
    self._limits = sources.graphs.max_objects, sources.graphs.max_relations
    self._threshold = sources.detector.threshold
    keys = ("graphs.source", "graphs.max_objects", "graphs.max_relations")
    self.settings = {key: sources[key] for key in keys}
    self.classes: dict[str, str | None] = {}  # the parser's, by the detector's name
    if detector:
      self.settings |= {
        k: v for k, v in detector.settings.items() if k != "regions.source"
      }
      self.settings["detector.threshold"] = self._threshold
    if parser:
      self.settings["parser"] = parser.digest
      self.network = PerImage(self._ranked, parser.weights)
    if detector and parser:
      known = parser.trained.classes
      self.classes = label_names.match(detector.names, known, sources.graphs.label_map)
      renamed = (f"{a}={b}" for a, b in self.classes.items() if b and a != b)
      self.settings["graphs.label_map"] = ",".join(renamed)

  def resize(self, image: Image.Image) -> PyTree:
    return self.parser.resize(image) if self.parser else None

  def __call__(self, inputs: Iterable[PyTree]) -> Iterator[Record]:
    given = (
      (pixels, found and sure_objects(found, self._threshold, self._limits[0]))
      for pixels, found in inputs
    )
    made: Iterator[Graph] = (graph for _, graph in given)
    if self.parser:
      ahead, behind = itertools.tee(given)
      answers = self.network(
        (x, graph and self.as_objects(graph)) for x, graph in ahead
      )
      made = map(self._as_graph, answers, (graph for _, graph in behind))
    if self._is_spatial:
      made = map(geometry.relate, made)
    return (vars(graphs.keep_best(graph, *self._limits)) for graph in made)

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
    is_own = objects is None
    if is_own:
      objects, parse = self.parser.detect(weights, pixels)
      places = jnp.argsort(jnp.where(objects.mask, -objects.scores, 1)).argsort()
      objects = objects._replace(mask=objects.mask & (places < most_objects))
    else:
      parse = self.parser.parse(weights, pixels, objects)
    return self.parser.parsing.rank(objects, parse, most_relations, distinct=is_own)

  def _as_graph(self, ranked: PyTree, given: Graph | None) -> Graph:
    """Objects keep the detector's names."""
    assert self.parser is not None
    trained, graph = self.parser.trained, ranked.graph
    labels = [trained.classes[i - 1] for i in graph.labels]
    if given:
      labels[: len(given.labels)] = given.labels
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
