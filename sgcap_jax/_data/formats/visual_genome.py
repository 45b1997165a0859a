"""Visual Genome's `scene_graphs.json` and `image_data.json`."""

import collections
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
from etils.epath import Path

from sgcap_jax import _files
from sgcap_jax._data.formats import fields
from sgcap_jax._data.records import AnnotatedImage, Graph
from sgcap_jax._errors import UserError

_log = logging.getLogger(__name__)
GRAPHS, IMAGE_DATA = "scene_graphs.json", "image_data.json"
PHOTO_FOLDERS = ("images", "VG_100K", "VG_100K_2")


def read_image_data(path: Path) -> dict[str, dict[str, Any]]:
  """Entries by Visual Genome id. Their `coco_id` is text, or None."""
  images = {}
  for position, image in enumerate(fields.entries(_files.read_json(path), str(path))):
    where = f"{path}, entry {position}"
    key = "id" if isinstance(image, dict) and "image_id" not in image else "image_id"
    image_id = fields.identifier(image, key, where)
    if image_id in images:
      raise UserError(f"{where} repeats image {image_id}. Keep one entry.")
    in_coco = image.get("coco_id") is not None
    coco_id = fields.identifier(image, "coco_id", where) if in_coco else None
    images[image_id] = image | {"coco_id": coco_id}
  return images


def photo_stem(image_id: str, entry: dict[str, Any]) -> str:
  return Path(str(entry.get("url") or image_id)).stem


def read_graphs(path: Path, image_data: Path) -> dict[str, Graph]:
  """Graphs by COCO id. Of two for one photograph, the one with more relations."""
  found: dict[str, Graph] = {}
  dropped: collections.Counter[str] = collections.Counter()
  for image in _read(path, image_data, dropped, coco_only=True):
    graph, coco_id = _without_repeats(image.graph, dropped), str(image.coco_id)
    if coco_id in found:
      dropped["second graphs of one COCO image"] += 1
      graph = max(found[coco_id], graph, key=lambda g: len(g.predicates))
    found[coco_id] = graph
  _report(path, dropped)
  if not found:
    raise UserError(f"No graph in {path} has a coco_id in {image_data}.")
  return found


def read_annotated(path: Path, image_data: Path) -> list[AnnotatedImage]:
  dropped: collections.Counter[str] = collections.Counter()
  images = list(_read(path, image_data, dropped, coco_only=False))
  _report(path, dropped)
  return images


def _read(
  path: Path, image_data: Path, dropped: collections.Counter[str], coco_only: bool
) -> Iterator[AnnotatedImage]:
  images, seen = read_image_data(image_data), set()
  for position, entry in enumerate(fields.entries(_files.read_json(path), str(path))):
    image_id = fields.identifier(entry, "image_id", f"{path}, entry {position}")
    if image_id not in images:
      raise UserError(f"{path} has image {image_id}, but {image_data} does not.")
    if image_id in seen:
      raise UserError(f"{path}, entry {position} repeats image {image_id}. Keep one.")
    seen.add(image_id)
    image = images[image_id]
    if coco_only and image["coco_id"] is None:
      dropped["graphs without a coco_id"] += 1
      continue
    size = fields.size(image, f"{image_data}, image {image_id}")
    graph = _parse_graph(entry, size, f"{path}, image {image_id}", dropped)
    yield AnnotatedImage(image_id, photo_stem(image_id, image), graph, image["coco_id"])


def _report(path: Path, dropped: collections.Counter[str]) -> None:
  for what, count in dropped.items():
    _log.info("%s: left out %d %s.", path, count, what)


def _without_repeats(graph: Graph, dropped: collections.Counter[str]) -> Graph:
  relations: dict[tuple[int, str, int], None] = {}
  for (s, o), predicate in zip(graph.pairs.tolist(), graph.predicates, strict=True):
    if s == o:
      dropped["relations of an object to itself"] += 1
    elif (s, predicate, o) in relations:
      dropped["repeated relations"] += 1
    else:
      relations[s, predicate, o] = None
  return Graph.certain(graph.labels, graph.boxes, list(relations))


def _parse_graph(
  entry: Any, size: list[float], where: str, dropped: collections.Counter[str]
) -> Graph:
  labels: list[str] = []
  boxes = []
  positions: dict[str, int] = {}
  for item in fields.field(entry, "objects", list, where):
    object_id = fields.identifier(item, "object_id", f"{where}, an object")
    at = f"{where}, object {object_id}"
    x, y, w, h = (fields.number(item, key, at) for key in "xywh")
    if min(w, h) < 0:
      raise UserError(f"{at} has a negative size: w={w}, h={h}.")
    names = [item["name"]] if "name" in item else fields.field(item, "names", list, at)
    label = fields.clean_label(names[0]) if names and isinstance(names[0], str) else ""
    if not label:
      dropped["objects without a name"] += 1
    elif object_id in positions:
      dropped["repeats of an object id"] += 1
    else:
      positions[object_id] = len(labels)
      labels.append(label)
      boxes.append((x, y, x + w, y + h))

  relations = []
  for position, item in enumerate(fields.field(entry, "relationships", list, where)):
    at = f"{where}, relationships[{position}]"
    predicate = fields.clean_label(fields.field(item, "predicate", str, at))
    subject = positions.get(fields.identifier(item, "subject_id", at))
    target = positions.get(fields.identifier(item, "object_id", at))
    if subject is None or target is None:
      dropped["relations to an absent object"] += 1
    elif not predicate:
      dropped["relations without a predicate"] += 1
    else:
      relations.append((subject, predicate, target))
  fractions = np.clip(np.reshape(boxes, (-1, 4)) / (size + size), 0, 1)
  return Graph.certain(labels, fractions, relations)
