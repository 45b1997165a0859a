"""Parses subject-predicate-object triples in table cells, and builds scene graphs."""

import re
from collections.abc import Iterable

from sgcap_jax._errors import UserError
from sgcap_jax.data._io import boxes, fields, limits
from sgcap_jax.data._records import Graph, Json, Triple

_ROLES = ("subject", "predicate", "object")
_LONE_OBJECT = re.compile(r"\(([^(),|]+)\)")  # as in the FACTUAL data: `( tram )`
_SEPARATOR = re.compile(r"[;\n\r]|(?<=[)>])\s*,?\s*(?=[(<])")


def parse(value: Json, where: str) -> list[Triple]:
  """Parses `man, riding, horse; horse, on, beach; (sun)`, or a list of triples."""
  if isinstance(value, str):
    value = [text for text in _SEPARATOR.split(value) if text.strip()]
  if not isinstance(value, list | tuple):
    value = [value]
  limits.check(len(value), "relations", where)
  return [_parse_one(item, where) for item in value]


def _parse_one(item: Json, where: str) -> Triple:
  parts = item
  if isinstance(item, str) and (alone := _LONE_OBJECT.fullmatch(item.strip())):
    parts = words if len(words := alone[1].split()) == 3 else [alone[1]]
  elif isinstance(item, str):
    text = item.strip().strip("()<>")
    parts = text.split("|" if "|" in text else "," if "," in text else None)
    if "|" not in text and [len(part.split()) for part in parts] == [3] * 3:
      raise UserError(
        f"{where}: {fields.shown(item)} could be one triple or three. Put ; between "
        "triples, or | between the parts of one."
      )
    parts = parts if len(parts) == 3 else None
  if isinstance(parts, list | tuple) and len(parts) == 1:
    return (fields.label({"object": parts[0]}, "object", where),)
  if isinstance(parts, list | tuple) and len(parts) == 3:
    parts = dict(zip(_ROLES, parts, strict=True))
  if not isinstance(parts, dict):
    raise UserError(
      f"{where}: {fields.shown(item)} is not a triple. Write them as "
      "'man, riding, horse; horse, next to, tree'."
    )
  subject, predicate, target = (fields.label(parts, role, where) for role in _ROLES)
  return subject, predicate, target


def as_graph(triples: Iterable[Triple]) -> Graph:
  """Builds a scene graph from triples, with one node for each distinct object name.

  A triple that repeats a name, such as `dog, next to, dog`, gets a second node.
  """
  positions: dict[tuple[str, bool], int] = {}
  relations = []
  for subject, *relation in dict.fromkeys(triples):
    if not relation:
      positions.setdefault((subject, False), len(positions))
      continue
    predicate, target = relation
    ends = (subject, False), (target, target == subject)
    start, end = (positions.setdefault(key, len(positions)) for key in ends)
    relations.append((start, predicate, end))
  labels = [label for label, _ in positions]
  return Graph.certain(labels, boxes.whole(len(labels)), relations)
