"""Visual Genome (Krishna et al. 2017): its list of images, and its graphs."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from etils.epath import Path

from sgcap_jax._errors import UserError
from sgcap_jax.data._graphs.formats.graph_format import GraphFiles, GraphFormat
from sgcap_jax.data._io import boxes, fields, limits, names, streams
from sgcap_jax.data._io.issues import DataIssues
from sgcap_jax.data._io.listing import Place
from sgcap_jax.data._records import AnnotatedImage, Graph, Json, Record

GRAPHS, RELATIONSHIPS = "scene_graphs.json", "relationships.json"
IMAGE_DATA, OBJECTS, ATTRIBUTES = "image_data.json", "objects.json", "attributes.json"
PHOTO_FOLDERS = ("images", "VG_100K", "VG_100K_2")
_AttributesById = dict[str, Sequence[str]]
_Unpack = Callable[[], "_Objects"]


def _entries(path: Path | None, issues: DataIssues) -> Iterator[tuple[str, Json, str]]:
  """Yields (image id, entry, location for errors) from a JSON list of images."""
  seen, file = set(), str(path)
  for position, entry in streams.json_items(path, list) if path else ():
    with issues.record():
      where = f"{file}, entry {position}"
      if (image_id := _id(entry, "image_id", where)) in seen:
        raise UserError(f"{where} repeats image {image_id}. Keep one entry.")
      seen.add(image_id)
      yield image_id, entry, f"{file}, image {image_id}"


def read_image_data(path: Path | None) -> dict[str, Record]:
  """Maps image ids to `coco_id`, `stem`, `width` and `height` from image_data.json."""
  images = {}
  for image_id, image, where in _entries(path, DataIssues()):
    in_coco = image.get("coco_id") not in (None, "", -1)
    url = fields.name(image, "url", where) if image.get("url") else image_id
    images[image_id] = {
      "coco_id": fields.identifier(image, "coco_id", where) if in_coco else None,
      "stem": names.stem(url),
      **{side: image.get(side) for side in ("width", "height")},
    }
  return images


def _id(record: Json, key: str, where: str) -> str:
  """Reads the id under `key`, or under "id" as in Visual Genome's first release."""
  return fields.identifier(record, fields.first_key(record, key, "id"), where)


@dataclasses.dataclass
class _Objects:
  """Collects one image's objects. `positions` maps each object id to its index."""

  issues: DataIssues
  labels: list[str] = dataclasses.field(default_factory=list)
  pixels: list[Sequence[float]] = dataclasses.field(default_factory=list)
  positions: dict[str, int] = dataclasses.field(default_factory=dict)
  attributes: _AttributesById = dataclasses.field(default_factory=dict)

  def add_all(self, entry: Json, where: str) -> "_Objects":
    """Adds `entry["objects"]`, and makes their `merged_object_ids` aliases for them."""
    merged = {}
    for item in fields.listed(entry, "objects", "boxes", where):
      if (object_id := _id(item, "object_id", where)) in self.positions:
        at = f"{where}, object {object_id}"
        self.issues.note("repeats of an object id: left out", at)
      elif self.add(object_id, item, where) and item.get("merged_object_ids"):
        for old in fields.listed(item, "merged_object_ids", "boxes", where):
          merged[_id({"id": old}, "id", where)] = self.positions[object_id]
    self.positions = merged | self.positions
    return self

  def add(self, object_id: str, item: Json, where: str) -> bool:
    """Adds one object. Returns False if it is left out for having no name."""
    at = f"{where}, object {object_id}"
    left, top, right, bottom = box = boxes.from_corner_and_size(item, at)
    if left > right or top > bottom:
      raise UserError(f"{at} has a negative size: w={item['w']}, h={item['h']}.")
    if "name" not in item:
      item = item | {"name": next(iter(fields.field(item, "names", list, at)), "")}
    if not (label := fields.label(item, "name", at, may_be_empty=True)):
      self.issues.note("objects without a name: left out", at)
      return False
    self.positions[object_id] = len(self.labels)
    self.labels.append(label)
    self.pixels.append(box)
    if attributes := fields.attributes(item, at, self.issues):
      self.attributes[object_id] = attributes
    return True

  def attributes_with(self, more: _AttributesById) -> list[Sequence[str]]:
    """Lists each object's attributes, followed by any that `more` has for it."""
    rows: list[Sequence[str]] = [()] * len(self.labels)
    for object_id, attributes in (*self.attributes.items(), *more.items()):
      if (i := self.positions.get(object_id)) is not None:
        rows[i] = tuple(dict.fromkeys((*rows[i], *attributes)))
    return rows

  def pack(self) -> _Unpack:
    """Packs the objects into arrays to save memory. Returns a function to unpack."""
    issues, labels, attributes = self.issues, self.labels, self.attributes
    pixels = np.array(self.pixels)
    ids = np.array([x.encode() for x in self.positions])
    rows = np.array([*self.positions.values()], np.int16)

    def unpack() -> _Objects:
      positions = dict(zip(map(bytes.decode, ids.tolist()), rows.tolist(), strict=True))
      return _Objects(issues, labels, pixels.tolist(), positions, attributes)

    return unpack


class VisualGenome(GraphFormat):
  """Reads `scene_graphs.json`, or `relationships.json` and any `objects.json`."""

  name = "Visual Genome"
  attributes_file = ATTRIBUTES
  files_for_parsers = f"{GRAPHS} or {RELATIONSHIPS}, and {IMAGE_DATA}"

  @staticmethod
  def detect(place: Place) -> list[Path]:
    if place.with_keys("path"):  # Only files of the MSDN data set have a "path" key.
      return []
    return place.with_keys("relationships") or place.named(GRAPHS, RELATIONSHIPS)[:1]

  @classmethod
  def with_side_files(cls, files: GraphFiles) -> GraphFiles:
    has_objects = "objects" in streams.first_keys(files.graphs[0])
    return files.with_beside([IMAGE_DATA], () if has_objects else [OBJECTS])

  def images(self) -> Iterator[AnnotatedImage]:
    path, beside = self.files.graphs[0], self.files.beside
    images = read_image_data(beside[IMAGE_DATA])
    attributes = self._read_attributes(beside.get(ATTRIBUTES))
    packed_objects = self._read_objects(beside.get(OBJECTS))
    for image_id, entry, where in _entries(path, self.issues):
      if (image := images.get(image_id)) is None:
        why = f"{path} has image {image_id}, but {beside[IMAGE_DATA]} does not."
        self.issues.refuse(why)
        continue
      graph = None
      objects = _Objects(self.issues)
      with self.issues.record():
        size = fields.size(image, f"{beside[IMAGE_DATA]}, image {image_id}")
        if image_id in packed_objects:
          if not (unpack := packed_objects.pop(image_id)):
            raise UserError(f"{where}: its record in {beside[OBJECTS]} is bad.")
          objects = unpack()
        elif "objects" in entry:
          objects.add_all(entry, where)
        graph = self._parse_graph(entry, objects, size, where)
        graph.attributes = objects.attributes_with(attributes.pop(image_id, {}))
      coco_id = image["coco_id"]
      yield AnnotatedImage(image_id, image["stem"], graph, coco_id, where=where)

  def _read_attributes(self, path: Path | None) -> dict[str, _AttributesById]:
    """Reads `attributes.json`, if given, as attributes by image id and object id."""
    by_image = {}
    for image_id, entry, where in _entries(path, self.issues):
      with self.issues.record():
        pairs = (
          (_id(item, "object_id", where), fields.attributes(item, where, self.issues))
          for item in fields.listed(entry, "attributes", "boxes", where)
        )
        by_image[image_id] = {object_id: words for object_id, words in pairs if words}
    return by_image

  def _read_objects(self, path: Path | None) -> dict[str, _Unpack | None]:
    """Reads `objects.json`, if given, into compact arrays to save memory.

    Returns an unpacking function for each image id, or None for an invalid entry.
    """
    packed: dict[str, _Unpack | None] = {}
    for image_id, entry, where in _entries(path, self.issues):
      packed[image_id] = None
      with self.issues.record():
        packed[image_id] = _Objects(self.issues).add_all(entry, where).pack()
    return packed

  def _parse_graph(
    self, entry: Json, objects: _Objects, size: list[float], where: str
  ) -> Graph:
    had_objects = bool(objects.labels)

    def position(item: Json, role: str, at: str) -> int | None:
      if not isinstance(item.get(role), dict):
        return objects.positions.get(fields.identifier(item, f"{role}_id", at))
      is_new = (object_id := _id(item[role], "object_id", at)) not in objects.positions
      if is_new and objects.add(object_id, item[role], where) and had_objects:
        self.issues.note("objects that only a relation lists: added", at)
      return objects.positions.get(object_id)

    relations = []
    for at, item in fields.rows(entry, "relationships", where, "relations"):
      predicate = fields.label(item, "predicate", at, may_be_empty=True)
      subject, target = position(item, "subject", at), position(item, "object", at)
      if subject is None or target is None:
        self.issues.note("relations to an absent object: left out", at)
      elif not predicate:
        self.issues.note("relations without a predicate: left out", at)
      else:
        relations.append((subject, predicate, target))
    limits.check(len(objects.labels), "boxes", where)
    fractions = boxes.clipped(objects.pixels, size, where, self.issues)
    return Graph.certain(objects.labels, fractions, relations)
