"""Graphs and captions as the commands print them, and printed graphs read back."""

import dataclasses
import difflib
import re
import unicodedata
from collections.abc import Collection, Mapping
from typing import Any

from sgcap_jax._errors import UserError, some
from sgcap_jax._text.tuples import caption_tuples
from sgcap_jax.data._captions.formats import triples as typed_triples
from sgcap_jax.data._graphs import graphs
from sgcap_jax.data._io import boxes, fields
from sgcap_jax.data._io.issues import DataIssues
from sgcap_jax.data._records import Graph, Json

Entries = list[dict[str, Any]]
_LONGEST_FOCUS = 200  # characters
Size = tuple[int, int]  # width and height


@dataclasses.dataclass(frozen=True)
class Description:
  """What was found in a photograph.

  Attributes:
    caption: in lower case, without punctuation.
    objects: best first, each with its `label`, `attributes`, `score` and `box`: left,
      top, right and bottom in pixels of the upright photograph, or None if it has none.
    triples: best first, each with its `subject`, `predicate`, `object` and `score`,
      and the `pair` of their positions in `objects`.
  """

  caption: str
  objects: Entries
  triples: Entries


@dataclasses.dataclass(frozen=True)
class RankedDescription(Description):
  """A `Description` with the several captions that a `count` asks for.

  Attributes:
    captions: best first, each with its `caption` and `log_prob`. Beam search ranks them
      with `decode.length_penalty`, which `log_prob` leaves out, and consensus by votes.
  """

  captions: Entries


def printed(graph: Graph, size: Size, has_boxes: bool) -> dict[str, Entries]:
  """A `Description`'s objects and triples."""
  pixels = (graph.boxes.astype(float) * (size + size)).round(1).tolist()
  objects = [
    {
      "label": label,
      "attributes": list(own),
      "score": round(float(score), 4),
      "box": box if has_boxes else None,
    }
    for label, own, score, box in zip(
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
  return {"objects": objects, "triples": triples}


def read(given: Mapping[str, Json], size: Size) -> Graph:
  """The graph of what `printed` gave, perhaps edited, in the order of its lists."""
  if not isinstance(given, Mapping) or not {"objects", "triples"} & given.keys():
    raise UserError(
      f"graph should have `objects` or `triples`, but is {fields.shown(given)}."
    )
  lists = {"objects": [], "triples": [], **given}
  labels, attributes, fractions, scores = [], [], [], []
  for number, item in enumerate(fields.listed(lists, "objects", "boxes", "graph")):
    where = f"graph, objects[{number}]"
    item = {"label": item} if isinstance(item, str) else item
    labels.append(fields.label(item, "label", where))
    attributes.append(fields.attributes(item, where, issues := DataIssues()))
    if issues.handled:
      raise UserError(f"{where}: its attributes should be a list of words.")
    fractions.append(boxes.whole(1)[0])
    if item.get("box") is not None:
      fractions[-1] = boxes.checked([boxes.corners(item, "box", where)], size, where)[0]
    scores.append(_score(item, where))
  relations, of_relations = [], []
  for number, item in enumerate(fields.listed(lists, "triples", "relations", "graph")):
    relations.append(_relation(item, labels, where := f"graph, triples[{number}]"))
    of_relations.append(_score(item, where))
  added = len(labels) - len(fractions)
  fractions += list(boxes.whole(added))
  graph = Graph.certain(labels, fractions, relations, attributes + [()] * added)
  graph.object_scores[: len(scores)], graph.relation_scores[:] = scores, of_relations
  return graph


def _score(item: Json, where: str) -> float:
  """What has no score is certain."""
  is_given = isinstance(item, Mapping) and item.get("score") is not None
  score = fields.number(item, "score", where) if is_given else 1
  if not 0 <= score <= 1:
    raise UserError(f"{where}: its score is {score}, but should be from 0 to 1.")
  return score


def _relation(item: Json, labels: list[str], where: str) -> tuple[int, str, int]:
  """Without a `pair`, an end that is not among the `labels` is added to them."""
  match typed_triples.parse([item], where):
    case [(subject, predicate, target)]:
      pair = item.get("pair") if isinstance(item, dict) else None
    case _:
      raise UserError(f"{where} needs a subject, a predicate and an object.")
  pair = pair if isinstance(pair, list | tuple) and len(pair) == 2 else (None, None)

  def position(label: str, stated: Json) -> int:
    found = [i for i, other in enumerate(labels) if other == label]
    if stated in found:
      return found[found.index(stated)]
    if not found and stated is None:
      labels.append(label)
      return len(labels) - 1
    if len(found) != 1:
      raise UserError(
        f"{where} names {label!r}, and {len(found)} objects have that label. Give its "
        "`pair` their positions in `objects`, or mend the labels."
      )
    return found[0]

  return position(subject, pair[0]), predicate, position(target, pair[1])


def read_focus(given: Json) -> tuple[str, ...]:
  """An object's words, or a triple's three parts, as they are typed or printed."""
  if isinstance(given, Mapping) and "label" in given:
    return (fields.label(given, "label", "focus"),)
  if not isinstance(given, str):
    return typed_triples.parse([given], "focus")[0]
  if len(given) > _LONGEST_FOCUS:
    raise UserError(f"A focus has at most {_LONGEST_FOCUS} characters.")
  text = unicodedata.normalize("NFKC", given).strip().strip("()[]<>")
  parts = [part for part in re.split(r"[,|;\t]|-+>|→", text) if part.strip()]
  if len(parts) == 1:  # Perhaps a phrase, as in "a dog on a sofa".
    stated = [x for x in caption_tuples(text) if len(x) == 3]
    return stated[0] if len(stated) == 1 else (text,)
  if len(parts) != 3:
    raise UserError(
      f"The focus {fields.shown(given)} has {len(parts)} parts. Give one object, as in "
      "'red car', or one triple, as in 'dog, on, sofa'."
    )
  return tuple(parts)


def check_fits(graph: Graph, known: Collection[str], limits: tuple[int, int]) -> None:
  """Refuses a graph of which a captioner would read only a part."""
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
