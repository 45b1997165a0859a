"""Visual Genome's `scene_graphs.json` and `image_data.json`."""

import collections
import logging
from pathlib import Path
from typing import Any

import numpy as np

from sgcap_jax import _files
from sgcap_jax._data.formats import fields
from sgcap_jax._data.records import Graph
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


def read_graphs(path: Path, image_data: Path) -> dict[str, Graph]:
  """Graphs by COCO id. Of two for one photograph, the one with more relations."""
  images = read_image_data(image_data)
  graphs: dict[str, Graph] = {}
  dropped: collections.Counter[str] = collections.Counter()
  for position, entry in enumerate(fields.entries(_files.read_json(path), str(path))):
    image_id = fields.identifier(entry, "image_id", f"{path}, entry {position}")
    if image_id not in images:
      raise UserError(f"{path} has image {image_id}, but {image_data} does not.")
    image = images[image_id]
    coco_id = image["coco_id"]
    if coco_id is None:
      dropped["graphs without a coco_id"] += 1
      continue
    where = f"{image_data}, image {image_id}"
    size = [fields.number(image, side, where) for side in ("width", "height")]
    if min(size) <= 0:
      raise UserError(f"{where}: width and height should be positive: {size}.")
    graph = _parse_graph(entry, size, f"{path}, image {image_id}", dropped)
    if coco_id in graphs:
      dropped["second graphs of one COCO image"] += 1
      graph = max(graphs[coco_id], graph, key=lambda g: len(g.predicates))
    graphs[coco_id] = graph
  for what, count in dropped.items():
    _log.info("%s: left out %d %s.", path, count, what)
  if not graphs:
    raise UserError(f"No graph in {path} has a coco_id in {image_data}.")
  return graphs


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
    label = _clean(names[0]) if names and isinstance(names[0], str) else ""
    if not label:
      dropped["objects without a name"] += 1
    elif object_id in positions:
      dropped["repeats of an object id"] += 1
    else:
      positions[object_id] = len(labels)
      labels.append(label)
      boxes.append((x, y, x + w, y + h))

  relations: dict[tuple[int, str, int], None] = {}
  for position, item in enumerate(fields.field(entry, "relationships", list, where)):
    at = f"{where}, relationships[{position}]"
    predicate = _clean(fields.field(item, "predicate", str, at))
    subject = positions.get(fields.identifier(item, "subject_id", at))
    target = positions.get(fields.identifier(item, "object_id", at))
    if subject is None or target is None:
      dropped["relations to an absent object"] += 1
    elif not predicate:
      dropped["relations without a predicate"] += 1
    elif subject == target:
      dropped["relations of an object to itself"] += 1
    elif (subject, predicate, target) in relations:
      dropped["repeated relations"] += 1
    else:
      relations[subject, predicate, target] = None
  fractions = np.clip(np.reshape(boxes, (-1, 4)) / (size + size), 0, 1)
  return Graph.certain(labels, fractions, list(relations))


def _clean(label: str) -> str:
  return " ".join(label.lower().split())
