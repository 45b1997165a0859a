"""COCO's JSON with `rel_annotations`, as SGG-Benchmark and SGG-Annotate write it.

A file is one split, and its ids mean nothing outside it.
"""

import collections
import io
import json
import re
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

from etils.epath import Path

from sgcap_jax._errors import UserError
from sgcap_jax._runtime import storage
from sgcap_jax.data._graphs.formats import visual_genome
from sgcap_jax.data._graphs.formats.graph_format import (
  GraphFiles,
  GraphFormat,
  Place,
  PlacedImage,
  SizeOf,
)
from sgcap_jax.data._io import arguments, boxes, fields, limits, names
from sgcap_jax.data._io.issues import DataIssues
from sgcap_jax.data._records import Annotations, Graph

T = TypeVar("T")
_RELATIONS = "rel_annotations"
_START = re.compile(r'\s*\{\s*"(?![0-9])')  # An object, and not one by image id.
_CHUNK = 2**22
_BACKGROUND = "__background__"
_Rows = list[tuple[str, object]]  # records, each with its place for messages


class _Labels(NamedTuple):
  classes: dict[str, str]  # by id
  predicates: dict[str, str]


def detect(place: Place) -> list[Path]:
  """The files with relations in the folder, or in a folder for each split."""
  if place.is_file:
    return (
      [place.path] if place.suffix == ".json" and _has_relations(place.path) else []
    )
  folders = [place, *(Place(x) for x in place.inside if names.split_of_word(x.name))]
  return [x for folder in folders for x in folder.ending(".json") if _has_relations(x)]


def _has_relations(path: Path) -> bool:
  """Whether it has the key, found unparsed: it may follow hundreds of megabytes."""
  with storage.open_binary(path) as raw:
    encoding = json.detect_encoding(raw.read(4))
    raw.seek(0)
    file = io.TextIOWrapper(raw, encoding, "replace")
    if not _START.match(text := file.read(_CHUNK)):
      return False
    while f'"{_RELATIONS}"' not in text:
      if not (more := file.read(_CHUNK)):
        return False
      text = text[-len(_RELATIONS) - 2 :] + more
  return True


def read(files: GraphFiles, issues: DataIssues, size_of: SizeOf) -> Annotations:
  """Reads the graphs. Visual Genome's get their COCO ids from `image_data.json`."""
  genome = visual_genome.entries_beside(files)
  images: list[tuple[str, PlacedImage]] = []
  classes: list[str] = []
  predicates: list[str] = []
  for path, split in files.splits().items():
    content = storage.read_json(path)
    labels = _Labels(*(_names(content, f"{x}categories", path) for x in ("", "rel_")))
    classes += labels.classes.values()
    predicates += labels.predicates.values()
    for image in _parse_images(content, labels, path, issues):
      image.split = split
      in_genome = genome.get(names.canonical_id(image.stem), {})
      image.coco_id = image.coco_id or in_genome.get("coco_id")
      images.append((path.parent.name, image))
  homes = collections.defaultdict(set)
  for folder, image in images:
    homes[image.image_id].add(folder)
  for folder, image in images:
    if len(homes[image.image_id]) > 1:
      image.image_id, image.stem, image.file_name = (
        f"{folder}/{x}" for x in (image.image_id, image.stem, image.file_name)
      )
    elif names.without_suffix(image.photo).isdecimal():
      image.file_name = None  # Visual Genome's 7.jpg is not COCO's 000000000007.jpg.
  return Annotations(
    [image for _, image in images],
    *([*dict.fromkeys(x)] for x in (classes, predicates)),
  )


def _complete(files: GraphFiles) -> GraphFiles:
  is_nested = _is_in_subfolder(files.graphs[0])
  return files.with_beside((), [visual_genome.IMAGE_DATA], or_above=is_nested)


def _is_in_subfolder(path: Path) -> bool:
  return bool(names.split_of_word(path.parent.name))


def _rows(content: object, key: str, path: Path) -> Iterator[tuple[str, object]]:
  for number, row in enumerate(fields.field(content, key, list, file := str(path))):
    yield f"{file}, {key}[{number}]", row


def _names(content: object, key: str, path: Path) -> dict[str, str]:
  """The names by id. A bare name's id is its position, from 1."""
  found: dict[str, str] = {}
  for number, (where, row) in enumerate(_rows(content, key, path), 1):
    row = {"id": number} | (row if isinstance(row, dict) else {"name": row})
    if (label_id := fields.identifier(row, "id", where)) in found:
      raise UserError(f"{where} repeats the id {label_id}. Give each name its own.")
    found[label_id] = fields.label(row, "name", where)
  return {label_id: name for label_id, name in found.items() if name != _BACKGROUND}


def _parse_images(
  content: object, labels: _Labels, path: Path, issues: DataIssues
) -> Iterator[PlacedImage]:
  objects, relations = (
    _by_image(content, key, "image_id", path, issues)
    for key in ("annotations", _RELATIONS)
  )
  tops = path.parents[: 1 + _is_in_subfolder(path)]
  folders = [folder for top in tops for folder in (top, top / "images")]
  entries = _by_image(content, "images", "id", path, issues)
  for image_id, ((where, _), *_) in (objects | relations).items():
    if image_id not in entries:
      issues.refuse(f"{where} is of image {image_id}, which 'images' does not list.")
  for image_id, ((where, entry), *repeats) in entries.items():
    name, graph, size = None, None, []
    with issues.record():
      name = names.clean_path(fields.name(entry, "file_name", where))
      where += f" ({name})"
      if repeats:
        raise UserError(f"{where} has the id of {repeats[0][0]}. Give each its own.")
      own = objects.get(image_id, []), relations.get(image_id, [])
      size = fields.size(entry, where)
      graph = _parse_graph(*own, labels, size, where, issues)
    if name:
      yield PlacedImage(
        name,
        names.stem(name),
        graph,
        names.coco_id(name),
        where=where,
        file_name=name,
        folders=folders,
        photo=name,
        size=size,
      )


def _by_image(
  content: object, key: str, id_key: str, path: Path, issues: DataIssues
) -> dict[str, _Rows]:
  found = collections.defaultdict(list)
  for where, row in _rows(content, key, path):
    with issues.record():
      found[fields.identifier(row, id_key, where)].append((where, row))
  return found


def _parse_graph(
  objects: _Rows,
  relations: _Rows,
  labels: _Labels,
  size: list[float],
  where: str,
  issues: DataIssues,
) -> Graph:
  limits.check(len(objects), "boxes", where)
  limits.check(len(relations), "relations", where)
  positions: dict[str, int] = {}
  classes, pixels = [], []
  for at, row in objects:
    if (object_id := fields.identifier(row, "id", at)) in positions:
      raise UserError(f"{at} repeats the id {object_id}. Give each box its own.")
    positions[object_id] = len(positions)
    classes.append(_look_up(row, "category_id", labels.classes, "'categories'", at))
    pixels.append(_corners(row, at))
  triples = [
    (
      _look_up(row, "subject_id", positions, "that image's boxes", at),
      _look_up(row, "predicate_id", labels.predicates, "'rel_categories'", at),
      _look_up(row, "object_id", positions, "that image's boxes", at),
    )
    for at, row in relations
  ]
  if pixels and max(map(max, pixels)) <= 1 + arguments.OVERSHOOT and min(size) > 2:
    raise UserError(f"{where} has boxes that are fractions, but should be pixels.")
  return Graph.certain(classes, boxes.clipped(pixels, size, where, issues), triples)


def _look_up(row: object, key: str, known: dict[str, T], among: str, where: str) -> T:
  if (value := fields.identifier(row, key, where)) not in known:
    raise UserError(f"{where}: {key} is {value}, which is not an id among {among}.")
  return known[value]


def _corners(row: object, where: str) -> tuple[float, ...]:
  box = fields.field(row, "bbox", list, where)
  if len(box) == 4:
    corners = boxes.from_corner_and_size(dict(zip("xywh", box, strict=True)), where)
    if min(box[2:]) >= 0:
      return corners
  raise UserError(
    f"{where}: bbox is {fields.shown(box)}, but must be [left, top, width, height]."
  )


FORMAT = GraphFormat(
  "SGG-Benchmark",
  detect,
  read,
  _complete,
  for_parsers="{train,val,test}/_annotations.coco.json, with rel_annotations",
)
