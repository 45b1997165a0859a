"""Reads users' own graphs, from JSON Lines or from the triples in a caption file."""

import collections
import contextlib
import json
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from etils.epath import Path

from sgcap_jax._errors import UserError, some
from sgcap_jax.data._captions import caption_formats, captions
from sgcap_jax.data._captions.formats import coco, columns, table, triples
from sgcap_jax.data._graphs.formats.graph_format import GraphFormat
from sgcap_jax.data._io import boxes, fields, names, streams
from sgcap_jax.data._io.issues import DataIssues
from sgcap_jax.data._io.listing import Place
from sgcap_jax.data._records import AnnotatedImage, Graph, Json


class GraphLines(GraphFormat):
  """Reads this package's graph format: JSON Lines with one image per line."""

  name = "JSON Lines"
  files_for_parsers = "graphs.jsonl or {train,val,test}.jsonl (docs/features.md)"

  @staticmethod
  def detect(place: Place) -> list[Path]:
    """Finds the JSON Lines files that are not tables of captions."""
    paths = [place.path] if place.is_file else place.ending(".jsonl")
    paths = [path for path in paths if path.suffix.lower() in columns.JSON_LINES]
    return [path for path in paths if not table.has_columns(path)]

  def images(self) -> Iterator[AnnotatedImage]:
    for path, split in self.files.splits().items():
      for where, entry in streams.json_lines(path, self.issues):
        image = None
        with self.issues.record():
          key = fields.first_key(entry, "image_id", "file_name")
          name = fields.identifier(entry, key, where)
          image = AnnotatedImage.with_any_id(name, names.stem(name), None, where)
          photo_key = fields.first_key(entry, "file_name", key)
          image.file_name = image.photo = fields.identifier(entry, photo_key, where)
          image.folders = path.parent, path.parent / "images"
          image.split, image.coco_id = split, names.coco_id(image.photo)
          image.size = fields.size(entry, where) if "width" in entry else (1, 1)
          image.graph = self._parse_graph(entry, image.size, where)
        if image:
          yield image

  def _parse_graph(self, entry: Json, size: Sequence[float], where: str) -> Graph:
    def score(item: Json, at: str) -> float:
      return fields.number(item, "score", at) if "score" in item else 1

    labels, attributes, corners, scores = [], [], [], []
    for at, item in fields.rows(entry, "objects", where, "boxes"):
      labels.append(fields.label(item, "label", at))
      attributes.append(fields.attributes(item, at, self.issues))
      scores.append(score(item, at))
      if "box" in item:
        corners.append(boxes.corners(item, "box", at))
      elif misnamed := [key for key in item if "box" in key.lower()]:
        raise UserError(
          f"{at} has {misnamed[0]!r:.40}. Call it 'box': left, top, right, bottom."
        )
    if 0 < len(corners) < len(labels):
      raise UserError(f"{where}: give every object a box, or none.")
    fractions = (
      boxes.checked(corners, size, where) if corners else boxes.whole(len(labels))
    )

    relations = []
    for at, item in fields.rows(entry, "relations", where, "relations"):
      s, o = (fields.index(item, key, len(labels), at) for key in ("subject", "object"))
      relations.append((s, fields.label(item, "predicate", at), o))
      scores.append(score(item, at))
    graph = Graph.certain(labels, fractions, relations, attributes)
    graph.object_scores[:] = scores[: len(labels)]
    graph.relation_scores[:] = scores[len(labels) :]
    return graph


def lines(graphs: Iterable[tuple[str, Graph]]) -> Iterator[str]:
  """Yields a JSON line for each (image id, graph) pair. Floats round-trip exactly."""
  for image_id, graph in graphs:
    objects = [
      {"label": label, "box": [*map(_shortest, box)], "score": _shortest(score)}
      | ({"attributes": list(attributes)} if attributes else {})
      for label, box, score, attributes in zip(
        graph.labels, graph.boxes, graph.object_scores, graph.attributes, strict=True
      )
    ]
    relations = [
      {"subject": s, "predicate": predicate, "object": o, "score": _shortest(score)}
      for (s, o), predicate, score in zip(
        graph.pairs.tolist(), graph.predicates, graph.relation_scores, strict=True
      )
    ]
    entry = dict(image_id=coco.json_id(image_id), objects=objects, relations=relations)
    yield json.dumps(entry) + "\n"


def _shortest(number: np.floating) -> float:
  """Converts a float32 to the float with the fewest digits that rounds back to it."""
  return float(str(number))


class TriplesTable(GraphFormat):
  """Reads graphs from the (subject, predicate, object) triples in a caption file."""

  name = "table"
  has_boxes = False

  @staticmethod
  def detect(place: Place) -> list[Path]:
    """Accepts a JSON file that has triples, and any non-JSON file.

    Non-JSON files are not checked here, so that reading them can say what is wrong.
    """
    if place.suffix != ".json":
      return [place.path] if place.is_file else []
    with contextlib.suppress(UserError):
      images = captions.read_images(place.path, DataIssues(skips=True))
      return [place.path] if any(image.triples for image in images) else []
    return []

  def images(self) -> Iterator[AnnotatedImage]:
    rows_by_image = collections.defaultdict(list)
    for path in self.files.graphs:
      if not caption_formats.probe(path):
        raise UserError(
          f"{path} is no table with the columns file_name, caption and triples. "
          + fields.OTHER_GRAPHS
        )
      # Problems in this file are not logged here, since the caption reader logs them.
      for row in captions.read_images(path, DataIssues(self.issues.skips)):
        rows_by_image[row.image_id, row.file_name].append(row)
    if not any(row.triples for rows in rows_by_image.values() for row in rows):
      files = some(self.files.graphs)
      raise UserError(
        f"{files} has no triples. Add a column of triples, or name graphs.files."
      )
    # Image ids collide if each split's file numbers its images from 0. In that case,
    # file names identify the images.
    has_distinct_ids = len({i for i, _ in rows_by_image}) == len(rows_by_image)
    for (image_id, name), rows in rows_by_image.items():
      graph = triples.as_graph([triple for row in rows for triple in row.triples])
      key = image_id if has_distinct_ids else name
      yield AnnotatedImage.with_any_id(key, name, graph, rows[0].where)
