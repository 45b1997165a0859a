"""Makes scene graphs with boxes, by networks that learned from captions."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from jax import Array

from sgcap_jax import _boxes
from sgcap_jax._pipeline.config.sections import Sources
from sgcap_jax._pipeline.runs.grounder import Grounder, fold_shares
from sgcap_jax._pipeline.sources import scene_graphs
from sgcap_jax._pipeline.sources.owl_boxes import OwlPass, boxes_from_record
from sgcap_jax._pipeline.sources.source import Inputs, Source
from sgcap_jax._pytrees import PyTree
from sgcap_jax._text import english
from sgcap_jax.data._records import Graph, Record
from sgcap_jax.tasks import _grounding
from sgcap_jax.tasks._grounding import Seen, Triples
from sgcap_jax.tasks._parsing import Objects
from sgcap_jax.tasks._predicates import Predicates, exclusive_acts
from sgcap_jax.vision import PerImage

_LEAST_ATTRIBUTE, _LEAST_RELATION = 0.15, 0.59
_LEAST_COLOUR, _COLOUR_SHARE = 0.05, 0.55
_INPUT_KEYS = (
  *("detector.weights", "detector.image_size"),
  *("regions.backbone", "regions.image_size"),
)


class _Answer(NamedTuple):
  """The networks' answer for one image. What they could not learn is None."""

  objects: Objects
  attributes: Array | None  # [N, A] probabilities
  triples: Triples | None


class GroundedGraphs(Source):
  """Names OWL-ViT's boxes, gives them attributes and relates them.

  Args:
    sources: the captioner's settings.
    boxes: the source of the boxes.
    backbone: its vector for the whole image helps to choose names and attributes.
    grounder: None until it has been trained on what those see in the training images.
  """

  kind = "graphs"
  is_per_photo = False

  def __init__(
    self, sources: Sources, boxes: OwlPass, backbone: Source, grounder: Grounder | None
  ) -> None:
    self.reads, self.context, self._trained = boxes, backbone, grounder
    self.boxes, self.backbone = boxes, backbone
    self._graphs, self._threshold = sources.graphs, sources.detector.threshold

  @property
  def _grounder(self) -> Grounder:
    assert self._trained is not None
    return self._trained

  @functools.cached_property
  def input_settings(self) -> Record:
    """The settings of the two vision networks, which a grounder is trained for."""
    settings = self.boxes.settings | self.backbone.settings
    return {key: settings[key] for key in _INPUT_KEYS}

  @functools.cached_property
  def settings(self) -> Record:
    learned = {
      "detector.threshold": self._threshold,
      "grounder": self._grounder.checksum,
    }
    return scene_graphs.graph_settings(self._graphs) | self.input_settings | learned

  @functools.cached_property
  def network(self) -> PerImage:
    return PerImage(self._answer, (self._grounder.params, self._grounder.tables))

  def _answer(self, weights: PyTree, inputs: tuple[Seen, Array]) -> _Answer:
    (params, tables), (seen, shares), grounder = weights, inputs, self._grounder
    found = _grounding.find_objects(
      params["mentions"], tables, seen, shares, self._threshold
    )
    attributes = triples = None
    if params.get("attributes"):
      attributes = _grounding.describe(
        params["attributes"], tables, found, seen.whole, shares
      )
    if params.get("relations"):
      parsing = _grounding.relation_parsing(
        len(grounder.nouns), len(grounder.predicates)
      )
      probabilities = _grounding.relate(parsing, params["relations"], found, shares)
      triples = _grounding.likeliest_triples(
        Predicates(grounder.predicates), found.objects, probabilities
      )
    return _Answer(found.objects, attributes, triples)

  def __call__(
    self, images: Iterable[Inputs], folds: Iterable[int | None] | None = None
  ) -> Iterator[Record]:
    """Yields each image's graph. `folds` has that of each training image, else None."""
    shares = map(fold_shares, itertools.repeat(None) if folds is None else folds)
    seen = (Seen(boxes_from_record(x.record), _as_float32(x.whole)) for x in images)
    for answer in self.network(zip(seen, shares, strict=False)):
      yield scene_graphs.graph_record(self._as_graph(answer), self._graphs)

  def _as_graph(self, answer: PyTree) -> Graph:
    """Converts the networks' answer to a graph, and leaves out what is unsure."""
    boxes, labels, scores, mask = answer.objects
    names = [self._grounder.nouns[label - 1] for label in labels[mask]]
    relations = (
      self._relations(answer.objects, answer.triples) if answer.triples else {}
    )
    attributes = [] if answer.attributes is None else answer.attributes[mask]
    described = [
      self._attributes(x, name) for x, name in zip(attributes, names, strict=False)
    ]
    graph = Graph.certain(names, boxes[mask], list(relations), described)
    graph.object_scores[:] = scores[mask]
    graph.relation_scores[:] = list(relations.values())
    return graph

  def _attributes(self, probabilities: np.ndarray, label: str) -> list[str]:
    """Lists an object's colour, if one stands out, and its likeliest other attribute.

    Captions seldom give a colour, so it is judged against the other colours.
    """
    likely = dict(zip(self._grounder.attributes, probabilities.tolist(), strict=True))
    likely.pop(label, None)
    colours = {
      word: likely.pop(word) for word in sorted(english.COLOURS & likely.keys())
    }
    least_colour = max(_LEAST_COLOUR, _COLOUR_SHARE * sum(colours.values()))
    return _best(colours, least_colour) + _best(likely, _LEAST_ATTRIBUTE)

  def _relations(
    self, objects: PyTree, triples: PyTree
  ) -> dict[tuple[int, str, int], float]:
    """Keeps the likely triples, with their scores, unless a better one excludes them.

    An object is related to one larger object of each label at most, since an umbrella
    is held by one of the people near it. Likewise a horse has one rider.
    """
    (pairs, predicates, scores), areas = triples, _boxes.area(objects.boxes)
    relations, taken = {}, set[tuple[int, int | str]]()
    for row in np.argsort(-scores)[: (scores >= _LEAST_RELATION).sum()]:
      subject, target = pairs[row].tolist()
      predicate = self._grounder.predicates[predicates[row]]
      smaller, larger = sorted((subject, target), key=lambda i: (areas[i], i))
      claims = {(smaller, objects.labels[larger])}
      claims |= {(target, act) for act in exclusive_acts(predicate)}
      if taken.isdisjoint(claims):
        taken |= claims
        relations[subject, predicate, target] = scores[row]
    return relations


def _as_float32(whole: np.ndarray | None) -> PyTree:
  return np.asarray(whole, np.float32)


def _best(probabilities: dict[str, float], least: float) -> list[str]:
  """Lists the likeliest word, if it reaches `least`."""
  return sorted(
    (x for x, p in probabilities.items() if p >= least), key=probabilities.__getitem__
  )[-1:]
