"""Formats graphs and captions for output, and parses users' graphs and topics."""

import dataclasses
import difflib
import itertools
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence

import jax
import numpy as np

from sgcap_jax._errors import UserError, some
from sgcap_jax._pipeline.runs.grounder import Grounder
from sgcap_jax._text import english, grounding, notebooks, phrases
from sgcap_jax._text.focus import refuse_denial
from sgcap_jax._text.phrases import Phrase
from sgcap_jax._text.tuples import caption_tuples
from sgcap_jax.data._captions.formats import triples as typed_triples
from sgcap_jax.data._graphs import graphs
from sgcap_jax.data._io import arguments, boxes, fields
from sgcap_jax.data._io.issues import DataIssues
from sgcap_jax.data._records import Graph, Json, Record, checked_graph

Entries = list[Record]
Size = tuple[int, int]  # width and height
_LONGEST_FOCUS = 200  # characters
_ADVICE = "Give one object, as in 'red car', or one triple, as in 'dog, on, sofa'."


@dataclasses.dataclass(frozen=True)
class Description:
  """A photograph's caption and scene graph.

  Attributes:
    caption: in lower case and without punctuation, unless the model is pretrained.
    text: the caption for people to read, with the case and punctuation of the training
      captions.
    objects: best first, each with its `label`, `attributes`, `score` and `box`: left,
      top, right and bottom in pixels of the upright photograph, or None if it has none.
    triples: best first, each with its `subject`, `predicate`, `object` and `score`,
      and the `pair` of their indices in `objects`.
    grounding: the caption's noun phrases that name an object, in order, each with its
      `words` and the index of that `object`. A plural has an entry for each object.
  """

  caption: str
  text: str = dataclasses.field(default="", kw_only=True)
  objects: Entries
  triples: Entries
  grounding: Entries = dataclasses.field(default_factory=list, kw_only=True)

  def _repr_html_(self) -> str:
    phrases = [(x["words"], x["object"]) for x in self.grounding]
    others = [x["text"] for x in getattr(self, "captions", [])[1:]]
    captions = notebooks.caption_html(text_of(vars(self)), phrases)
    captions += "".join(map(notebooks.caption_html, others))
    return notebooks.block(captions + _graph_html(self.objects, self.triples))


@dataclasses.dataclass(frozen=True)
class RankedDescription(Description):
  """A `Description` with several ranked captions, returned when `count` is given.

  Attributes:
    captions: best first, each with its `caption`, `text` and `log_prob`. The order may
      differ from `log_prob`'s: beam search adds a length penalty, and consensus
      decoding ranks captions by their agreement with other captions.
  """

  captions: Entries


class PrintedGraph(dict[str, Entries]):
  """A dict of `objects` and `triples` that shows itself in a notebook."""

  def _repr_html_(self) -> str | None:
    try:
      return notebooks.block(_graph_html(self["objects"], self["triples"]))
    except (LookupError, TypeError):  # An edit may have added an entry in a short form.
      return None


def _graph_html(objects: Entries, triples: Entries) -> str:
  labels, attributes = ([x[key] for x in objects] for key in ("label", "attributes"))
  relations = [(x["pair"][0], x["predicate"], x["pair"][1]) for x in triples]
  return notebooks.graph_html(labels, attributes, relations)


def text_of(parts: Mapping[str, Json]) -> str:
  """Returns a description's `text`, or its `caption` if that has other words."""
  caption, text = (str(parts.get(key, "")) for key in ("caption", "text"))
  letters = [[*filter(str.isalnum, x.casefold())] for x in (caption, text)]
  return text if letters[0] == letters[1] or not caption else caption


def printed(graph: Graph, size: Size, has_boxes: bool) -> PrintedGraph:
  """Converts a graph to a `Description`'s objects and triples."""
  pixels = (graph.boxes.astype(float) * (size + size)).round(1).tolist()
  objects = [
    {
      "label": label,
      "attributes": list(attributes),
      "score": round(float(score), 4),
      "box": box if has_boxes else None,
    }
    for label, attributes, score, box in zip(
      graph.labels, graph.attributes, graph.object_scores, pixels, strict=True
    )
  ]
  relations = graph.pairs.tolist(), graph.predicates, graph.relation_scores
  triples = [
    {
      "subject": graph.labels[s],
      "predicate": predicate,
      "object": graph.labels[o],
      "score": round(float(score), 4),
      "pair": [s, o],
    }
    for (s, o), predicate, score in zip(*relations, strict=True)
  ]
  return PrintedGraph(objects=objects, triples=triples)


def grounded(caption: str, graph: Graph, grounder: Grounder | None) -> Entries:
  """Ties an English caption's phrases to objects, as a `Description`'s `grounding`."""
  if not (graph.labels and english.is_english(caption)):
    return []
  synonyms = grounder.synonyms if grounder else {}
  pairs = grounding.ground(caption, graph.labels, graph.attributes, synonyms)
  return [{"words": words, "object": position} for words, position in pairs]


GivenGraph = Mapping[str, Json] | Description | Graph
_LISTS = ("objects", "triples", "relations")
# The commands' output has these extra keys. Ignoring them lets it be used as input.
_IGNORED_KEYS = (
  "image_id",
  "file_name",
  "file",
  "caption",
  "text",
  "captions",
  "grounding",
  "drawing",
  "photo",
)
_OBJECT_KEYS = ("label", "attributes", "score", "box")
_RELATION_KEYS = ("subject", "predicate", "object", "score", "pair")
_DEPTH = 4  # the nesting depth of a graph's JSON, down to an object's box


def read_graph(given: GivenGraph, size: Size) -> Graph:
  """Parses a user's scene graph for a photograph of `size`, keeping its order.

  Boxes are in pixels if the graph has the key `triples`, and in fractions of the image
  if it has `relations`. If the graph states a `width` and `height`, its boxes are in
  pixels of an image of that size instead.
  """
  if isinstance(given, Graph):
    return checked_graph(given, "graph.")
  if isinstance(given, Description):
    given = dataclasses.asdict(given)
  entry = _as_json(given, _DEPTH)
  if not isinstance(entry, dict) or entry.keys().isdisjoint(_LISTS):
    raise UserError(
      "graph should have `objects`, `triples` or `relations`, but is "
      f"{fields.shown(given)}."
    )
  _check_keys(entry, (*_LISTS, "width", "height", *_IGNORED_KEYS), "graph")
  if "triples" in entry and "relations" in entry:
    raise UserError("graph has both `triples` and `relations`. Give only one of them.")
  key = "relations" if "relations" in entry else "triples"
  frame = [1.0, 1.0] if key == "relations" else list(map(float, size))
  if "width" in entry or "height" in entry:
    frame = fields.size(entry, "graph")
  entry = {"objects": [], key: [], **entry}

  labels, attributes, fractions, object_scores = [], [], [], []
  for number, item in enumerate(fields.listed(entry, "objects", "boxes", "graph")):
    where = f"graph, objects[{number}]"
    item = {"label": item} if isinstance(item, str) else item
    _check_keys(item, _OBJECT_KEYS, where)
    labels.append(fields.label(item, "label", where))
    attributes.append(fields.attributes(item, where, issues := DataIssues()))
    if issues.handled:
      raise UserError(f"{where}: its attributes should be a list of words.")
    fractions.append(_box(item, frame, where))
    object_scores.append(_score(item, where))
  relations, relation_scores = [], []
  for number, item in enumerate(fields.listed(entry, key, "relations", "graph")):
    where = f"graph, {key}[{number}]"
    _check_keys(item, _RELATION_KEYS, where)
    relations.append(_relation(item, labels, where))
    relation_scores.append(_score(item, where))
  added = len(labels) - len(fractions)
  fractions += list(boxes.whole(added))
  graph = Graph.certain(labels, fractions, relations, attributes + [()] * added)
  graph.object_scores[: len(object_scores)] = object_scores
  graph.relation_scores[:] = relation_scores
  return graph


def _as_json(value: object, depth: int) -> Json:
  """Converts arrays, tuples and mappings to plain JSON types, `depth` levels deep."""
  if isinstance(value, np.generic | np.ndarray | jax.Array):
    return value.tolist()
  if depth and isinstance(value, Mapping):
    return {key: _as_json(x, depth - 1) for key, x in value.items()}
  if depth and isinstance(value, list | tuple):
    return [_as_json(x, depth - 1) for x in value]
  return value


def _check_keys(item: Json, known: Collection[str], where: str) -> None:
  if isinstance(item, dict) and (unknown := [key for key in item if key not in known]):
    raise UserError(
      f"{where} has the unknown key {fields.shown(unknown[0])}. Its keys may be: "
      f"{', '.join(known)}."
    )


def _box(item: Json, frame: list[float], where: str) -> np.ndarray:
  """Reads an object's box, as fractions of the width and height in `frame`.

  An object without a box gets one that covers the whole image.
  """
  if item.get("box") is None:
    return boxes.whole(1)[0]
  return boxes.checked([boxes.corners(item, "box", where)], frame, where)[0]


def _score(item: Json, where: str) -> float:
  """Reads an entry's score, which is 1 if it has none."""
  is_given = isinstance(item, dict) and item.get("score") is not None
  score = fields.number(item, "score", where) if is_given else 1
  if not 0 <= score <= 1:
    raise UserError(f"{where}: its score is {score}, but should be from 0 to 1.")
  return score


def _relation(item: Json, labels: list[str], where: str) -> tuple[int, str, int]:
  """Parses a relation into (subject index, predicate, object index).

  A label that is not yet in `labels` is appended, unless the relation has a `pair`.
  """
  if isinstance(item, list) and len(item) == 3:
    item = dict(zip(_RELATION_KEYS, item, strict=False))
  pair: Json = [None, None]
  if isinstance(item, dict):
    pair = pair if item.get("pair") is None else item["pair"]
    if not isinstance(pair, list) or len(pair) != 2:
      raise UserError(f"{where}: its pair should be two positions in `objects`.")
    for side, role in enumerate(("subject", "object")):
      if arguments.is_integer(item.get(role)):
        pair[side] = fields.index(item, role, len(labels), where)
        item[role] = labels[pair[side]]
  match typed_triples.parse([item], where):
    case [(subject, predicate, target)]:
      first = _position(subject, pair[0], labels, where)
      return first, predicate, _position(target, pair[1], labels, where)
  raise UserError(f"{where} needs a subject, a predicate and an object.")


def _position(label: str, stated: Json, labels: list[str], where: str) -> int:
  matches = [i for i, other in enumerate(labels) if other == label]
  if stated in matches:
    return int(stated)
  if not matches and stated is None:
    labels.append(label)
    return len(labels) - 1
  if len(matches) != 1:
    raise UserError(
      f"{where} names {label!r}, and {len(matches)} objects have that label. Give its "
      "`pair` their positions in `objects`, or mend the labels."
    )
  return matches[0]


def check_fits(graph: Graph, known: Collection[str], limits: tuple[int, int]) -> None:
  """Raises if `graph` exceeds the size `limits` or has a label outside `known`."""
  for what, count, most in (
    ("objects", len(graph.labels), limits[0]),
    ("triples", len(graph.predicates), limits[1]),
    (
      "attributes of one object",
      max(map(len, graph.attributes), default=0),
      graphs.MOST_ATTRIBUTES,
    ),
  ):
    if count > most:
      raise UserError(f"graph has {count} {what}, and this run reads at most {most}.")
  for label in graphs.all_labels([graph]):
    if label not in known:
      nearest = difflib.get_close_matches(label, sorted(known), 5, cutoff=0)
      raise UserError(
        f"graph has {label!r}, which this run does not know. The nearest labels are "
        f"{some(nearest, 5)}."
      )


def read_focus(given: Json) -> tuple[str, ...]:
  """Parses a caption's desired topic into (object,) or (subject, predicate, object)."""
  if isinstance(given, Mapping) and "label" in given:
    return (fields.label(given, "label", "focus"),)
  if not isinstance(given, str):
    return typed_triples.parse([given], "focus")[0]
  if len(given) > _LONGEST_FOCUS:
    raise UserError(f"A focus has at most {_LONGEST_FOCUS} characters.")
  text = unicodedata.normalize("NFKC", given).strip().strip("()[]<>")
  refuse_denial(text)
  parts = [part for part in re.split(r"[,|;\t]|-+>|→", text) if part.strip()]
  if len(parts) == 1:
    return _split_phrase(text)
  if len(parts) != 3:
    raise UserError(
      f"The focus {fields.shown(given)} has {len(parts)} parts. {_ADVICE}"
    )
  return tuple(parts)


def _split_phrase(text: str) -> tuple[str, ...]:
  """Makes "two black dogs on a sofa" into "2 black dogs", "on" and "sofa"."""
  stated = caption_tuples(text)
  triples = [x for x in stated if len(x) == 3]
  if len(triples) > 1:
    raise UserError(
      f"The focus {fields.shown(text)} states {len(triples)} triples. {_ADVICE}"
    )
  if not triples:
    return (text,)
  subject, predicate, target = triples[0]
  nouns = phrases.split(text)
  if any(x.text == "by" for x in nouns) and not predicate.endswith("by"):
    nouns.reverse()  # A passive names its subject last.
  first = next(x for x in nouns if x.text == subject)
  last = next(x for x in reversed(nouns) if x.text == target)
  # An attribute may be separated from its noun, as in "the dog on the sofa is black".
  attached = {(x.text, attribute) for x in nouns for attribute in x.attributes}
  apart = [x for x in stated if len(x) == 2 and x not in attached]
  return _described(first, apart), predicate, _described(last, apart)


def _described(noun: Phrase, apart: Sequence[tuple[str, ...]]) -> str:
  """Writes a noun after its count and attributes: "several black and white dogs"."""
  words = [noun.determiner] if noun.determiner in english.COUNTS else []
  attributes = [*noun.attributes, *(x for owner, x in apart if owner == noun.text)]
  for before, attribute in itertools.pairwise(["", *attributes]):
    words += ["and"] * ({before, attribute} <= english.COLOURS) + [attribute]
  return " ".join([*words, noun.text])
