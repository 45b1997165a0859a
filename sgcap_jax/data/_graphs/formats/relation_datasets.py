"""Reads scene graphs from VRD, and from COCO-style JSON files with relations."""

import collections
import dataclasses
import io
import json
import re
from collections.abc import Iterator
from typing import TypeVar

from etils.epath import Path

from sgcap_jax._errors import UserError
from sgcap_jax._runtime import storage
from sgcap_jax.data._graphs.formats import visual_genome
from sgcap_jax.data._graphs.formats.graph_format import GraphFiles, GraphFormat
from sgcap_jax.data._images import photo_files, photos
from sgcap_jax.data._io import arguments, boxes, fields, limits, names
from sgcap_jax.data._io.listing import Place
from sgcap_jax.data._records import AnnotatedImage, Graph, Json

T = TypeVar("T")
_VRD_SPLITS = ("train", "test")
_VRD_ANNOTATIONS = tuple(f"annotations_{split}.json" for split in _VRD_SPLITS)
_VRD_SUBFOLDER = "json_dataset"
PHOTO_FOLDERS = (
  *visual_genome.PHOTO_FOLDERS,
  *(f"{top}sg_{split}_images" for top in ("", "sg_dataset/") for split in _VRD_SPLITS),
)
_RELATIONS = "rel_annotations"
# This matches a JSON object whose first key is a name like "images", not an image id.
_NAMED_KEYS = re.compile(r'\s*\{\s*"(?![0-9])')
_CHUNK = 2**22
_Rows = list[tuple[str, object]]  # (location for error messages, row) pairs


class Vrd(GraphFormat):
  """Reads Visual Relationship Detection (Lu et al. 2016)."""

  name = "VRD"
  needed_files = (*_VRD_ANNOTATIONS, "objects.json", "predicates.json")
  optional_files = tuple(f"{split}_image_metadata.json" for split in _VRD_SPLITS)
  files_for_parsers = "annotations_{train,test}.json, objects.json and predicates.json"

  @staticmethod
  def detect(place: Place) -> list[Path]:
    if place.is_file:
      return [place.path] if place.path.name in _VRD_ANNOTATIONS else []
    train = _VRD_ANNOTATIONS[0]
    return Place(place.path / _VRD_SUBFOLDER).named(train) or place.named(train)

  def images(self) -> list[AnnotatedImage]:
    """Reads the graphs. Image sizes come from VRD's metadata files or the photos."""
    folder = self.files.graphs[0].parent
    root = folder.parent if folder.name == _VRD_SUBFOLDER else folder
    photo_paths = photo_files.by_stem(root / x for x in PHOTO_FOLDERS)
    self.classes, self.predicates = (
      fields.label_list(fields.entries(storage.read_json(path), str(path)), str(path))
      for path in (folder / "objects.json", folder / "predicates.json")
    )
    images = []
    for split in _VRD_SPLITS:
      path = folder / f"annotations_{split}.json"
      size_file = folder / f"{split}_image_metadata.json"
      listed = storage.read_json(size_file) if size_file.is_file() else {}
      listed = fields.as_object(listed, str(size_file))
      # Match sizes by file stem, since VRD lists one photograph as both .jpg and .gif.
      sizes = {names.stem(file): size for file, size in listed.items()}
      for file in (annotations := fields.as_object(storage.read_json(path), str(path))):
        stem, where, graph = names.stem(file), f"{path}, image {file:.100}", None
        with self.issues.record():
          if not (relations := fields.listed(annotations, file, "relations", where)):
            size = [1.0, 1.0]
          elif stem in sizes:
            size = fields.size(sizes[stem], f"{size_file}, image {file}")
          elif stem in photo_paths:
            size = photos.stored_size(photo_paths[stem][-1])
          else:
            raise UserError(
              f"{where}: its size is not known. Put its photograph in "
              f"sg_{split}_images/, or list it in {size_file} as "
              f'{{"{file}": {{"width": W, "height": H}}}}.'
            )
          graph = self._parse_graph(relations, size, where)
        images.append(AnnotatedImage(stem, stem, graph, split=split, where=where))
    return images

  def _parse_graph(self, entries: list[Json], size: list[float], where: str) -> Graph:
    """Parses a graph. VRD has no object ids, so (class, box) identifies an object."""
    positions: dict[tuple[str, tuple[float, ...]], int] = {}

    def position(entry: Json, role: str, at: str) -> int:
      item, at = fields.field(entry, role, dict, at), f"{at}.{role}"
      box = boxes.corners(item, "bbox", at, ("top", "bottom", "left", "right"))
      label = self.classes[fields.index(item, "category", len(self.classes), at)]
      return positions.setdefault((label, box), len(positions))

    relations = []
    for number, entry in enumerate(entries):
      at = f"{where}[{number}]"
      subject, target = (position(entry, role, at) for role in ("subject", "object"))
      predicate = fields.index(entry, "predicate", len(self.predicates), at)
      relations.append((subject, self.predicates[predicate], target))
    limits.check(len(positions), "boxes", where)
    fractions = boxes.clipped([box for _, box in positions], size, where, self.issues)
    return Graph.certain([label for label, _ in positions], fractions, relations)


class CocoRelations(GraphFormat):
  """Reads COCO's JSON with `rel_annotations`, from SGG-Benchmark or SGG-Annotate.

  Each file holds one split, and ids are unique only within a file.
  """

  name = "SGG-Benchmark"
  files_for_parsers = "{train,val,test}/_annotations.coco.json, with rel_annotations"

  @staticmethod
  def detect(place: Place) -> list[Path]:
    if place.is_file:
      paths = [place.path] if place.suffix == ".json" else []
    else:
      splits = (Place(x) for x in place.children if names.split_of_word(x.name))
      paths = [path for folder in (place, *splits) for path in folder.ending(".json")]
    return list(filter(_has_relations, paths))

  @classmethod
  def with_side_files(cls, files: GraphFiles) -> GraphFiles:
    or_above = bool(names.split_of_word(files.graphs[0].parent.name))
    return files.with_beside((), [visual_genome.IMAGE_DATA], or_above)

  def images(self) -> list[AnnotatedImage]:
    """Reads the graphs. Visual Genome's images get COCO ids from `image_data.json`."""
    image_data = self.files.beside.get(visual_genome.IMAGE_DATA)
    genome = visual_genome.read_image_data(image_data)
    images: list[tuple[str, AnnotatedImage]] = []
    folders_by_id = collections.defaultdict(set)
    for path, split in self.files.splits().items():
      for image in self._read_file(path):
        image.split = split
        in_genome = genome.get(names.canonical_id(image.stem), {})
        image.coco_id = image.coco_id or in_genome.get("coco_id")
        images.append((path.parent.name, image))
        folders_by_id[image.image_id].add(path.parent.name)
    for folder, image in images:
      if len(folders_by_id[image.image_id]) > 1:
        image.image_id, image.stem, image.file_name = (
          f"{folder}/{x}" for x in (image.image_id, image.stem, image.file_name)
        )
      elif names.without_suffix(image.photo).isdecimal():
        # Keep Visual Genome's 7.jpg from matching COCO's 000000000007.jpg by name.
        image.file_name = None
    return [image for _, image in images]

  def _read_file(self, path: Path) -> Iterator[AnnotatedImage]:
    content = storage.read_json(path)
    self._class_by_id = _names_by_id(content, "categories", path)
    self._predicate_by_id = _names_by_id(content, "rel_categories", path)
    self.classes = [*dict.fromkeys([*self.classes, *self._class_by_id.values()])]
    predicates = *self.predicates, *self._predicate_by_id.values()
    self.predicates = [*dict.fromkeys(predicates)]
    objects = self._rows_by_image(content, "annotations", "image_id", path)
    relations = self._rows_by_image(content, _RELATIONS, "image_id", path)
    entries = self._rows_by_image(content, "images", "id", path)
    for image_id, ((where, _), *_) in (objects | relations).items():
      if image_id not in entries:
        self.issues.refuse(f"{where} is of image {image_id}, which 'images' lacks.")
    tops = path.parents[: 2 if names.split_of_word(path.parent.name) else 1]
    folders = [folder for top in tops for folder in (top, top / "images")]
    for image_id, ((where, entry), *repeats) in entries.items():
      name, graph, size = None, None, []
      with self.issues.record():
        name = names.clean_path(fields.name(entry, "file_name", where))
        where += f" ({name})"
        if repeats:
          raise UserError(f"{where} has the id of {repeats[0][0]}. Give each its own.")
        size = fields.size(entry, where)
        graph = self._parse_graph(objects[image_id], relations[image_id], size, where)
      if name:
        image = AnnotatedImage(name, names.stem(name), graph, names.coco_id(name))
        yield dataclasses.replace(
          image, where=where, file_name=name, folders=folders, photo=name, size=size
        )

  def _rows_by_image(
    self, content: object, key: str, id_key: str, path: Path
  ) -> collections.defaultdict[str, _Rows]:
    by_image = collections.defaultdict(list)
    for where, row in fields.rows(content, key, path):
      with self.issues.record():
        by_image[fields.identifier(row, id_key, where)].append((where, row))
    return by_image

  def _parse_graph(
    self, objects: _Rows, relations: _Rows, size: list[float], where: str
  ) -> Graph:
    limits.check(len(objects), "boxes", where)
    limits.check(len(relations), "relations", where)
    positions: dict[str, int] = {}
    labels, pixels = [], []
    for at, row in objects:
      if (object_id := fields.identifier(row, "id", at)) in positions:
        raise UserError(f"{at} repeats the id {object_id}. Give each box its own.")
      positions[object_id] = len(positions)
      labels.append(_look_up(row, "category_id", self._class_by_id, "'categories'", at))
      pixels.append(_corners(row, at))
    triples = [
      (
        _look_up(row, "subject_id", positions, "that image's boxes", at),
        _look_up(row, "predicate_id", self._predicate_by_id, "'rel_categories'", at),
        _look_up(row, "object_id", positions, "that image's boxes", at),
      )
      for at, row in relations
    ]
    if pixels and max(map(max, pixels)) <= 1 + arguments.OVERSHOOT and min(size) > 2:
      raise UserError(f"{where} has boxes that are fractions, but should be pixels.")
    fractions = boxes.clipped(pixels, size, where, self.issues)
    return Graph.certain(labels, fractions, triples)


def _has_relations(path: Path) -> bool:
  """Tells whether a JSON file contains "rel_annotations", without a slow full parse."""
  with storage.open_binary(path) as raw:
    encoding = json.detect_encoding(raw.read(4))
    raw.seek(0)
    file = io.TextIOWrapper(raw, encoding, "replace")
    if not _NAMED_KEYS.match(text := file.read(_CHUNK)):
      return False
    while f'"{_RELATIONS}"' not in text:
      if not (more := file.read(_CHUNK)):
        return False
      text = text[-len(_RELATIONS) - 2 :] + more
  return True


def _names_by_id(content: object, key: str, path: Path) -> dict[str, str]:
  """Maps category ids to names. A category without an id gets its 1-based index."""
  by_id: dict[str, str] = {}
  for number, (where, row) in enumerate(fields.rows(content, key, path), 1):
    row = {"id": number} | (row if isinstance(row, dict) else {"name": row})
    if (label_id := fields.identifier(row, "id", where)) in by_id:
      raise UserError(f"{where} repeats the id {label_id}. Give each name its own.")
    by_id[label_id] = fields.label(row, "name", where)
  return {i: name for i, name in by_id.items() if name != "__background__"}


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
