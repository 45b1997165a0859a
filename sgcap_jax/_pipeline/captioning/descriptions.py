"""Graphs and captions as the commands print them."""

import dataclasses
from typing import Any

from sgcap_jax.data._records import Graph

Entries = list[dict[str, Any]]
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
