"""Cleaned subsets of Visual Genome, which keep its image ids: VG150, GQA and MSDN."""

from collections.abc import Iterator

import numpy as np
from etils.epath import Path

from sgcap_jax._errors import UserError
from sgcap_jax._runtime import storage
from sgcap_jax.data._graphs.formats.graph_format import GraphFiles, GraphFormat
from sgcap_jax.data._graphs.formats.relation_datasets import CocoRelations
from sgcap_jax.data._graphs.formats.visual_genome import IMAGE_DATA, read_image_data
from sgcap_jax.data._io import arguments, arrays, boxes, fields, limits, names, streams
from sgcap_jax.data._io.listing import Place
from sgcap_jax.data._records import AnnotatedImage, Graph, Json, Record

_IMAGES_WITHOUT_A_ROW = ("1592", "1722", "4616", "4617")  # Their photos are corrupt.
_VG150_SPLITS = {0: "train", 1: "val", 2: "test"}
_VG150_LONG_SIDE = 1024  # Boxes are scaled as if the image's longer side were this.
_ROW_BOUNDS = [f"img_to_{end}_{x}" for x in ("box", "rel") for end in ("first", "last")]
# The column counts of VG150's arrays, which have a row per image, box or relation.
_VG150_WIDTHS = {
  "image": dict.fromkeys(["split", *_ROW_BOUNDS], 1),
  "box": {"labels": 1, "boxes_1024": 4},
  "rel": {"predicates": 1, "relationships": 2},
}
_ATTRIBUTES_PER_BOX = 10
_MOST_NUMBERS = 10**8  # The largest array of the VG150 release has 11 million numbers.
# If more than this fraction of the images have boxes far outside the image, then
# image_data.json does not match the HDF5 file, and reading fails.
_MOST_OVERSHOOTING = 0.05
_CATEGORIES = "categories.json"


class Vg150(GraphFormat):
  """Reads VG150 (Xu et al. 2017). HDF5 row n matches entry n of `image_data.json`."""

  name = "VG150"
  files_for_parsers = f"VG-SGG.h5, VG-SGG-dicts.json and {IMAGE_DATA}"

  @staticmethod
  def detect(place: Place) -> list[Path]:
    if place.suffix in (".h5", ".hdf5"):
      return [place.path]
    return place.named("VG-SGG.h5", "VG-SGG-with-attri.h5")[:1]

  @classmethod
  def with_side_files(cls, files: GraphFiles) -> GraphFiles:
    variant = "-with-attri" if "attri" in files.graphs[0].name else ""
    return files.with_beside([f"VG-SGG-dicts{variant}.json", IMAGE_DATA], ())

  def images(self) -> list[AnnotatedImage]:
    (path,), (dictionaries, image_data) = self.files.graphs, self.files.beside.values()
    content = storage.read_json(dictionaries)
    self.classes = _numbered_names(content, "idx_to_label", dictionaries)
    self.predicates = _numbered_names(content, "idx_to_predicate", dictionaries)
    self._attribute_names = []
    if "idx_to_attribute" in content:
      self._attribute_names = _numbered_names(content, "idx_to_attribute", dictionaries)
    self._arrays = _read_vg150_arrays(path)

    images = []
    self._overshooting = 0
    for row, (image_id, entry) in enumerate(self._entries(path, image_data).items()):
      where = f"{path}, row {row} (image {image_id})"
      graph = split = None
      with self.issues.record():
        if (number := self._arrays["split"][row, 0]) not in _VG150_SPLITS:
          raise UserError(f"{where}: split is {number}, not 0, 1 or 2.")
        size = fields.size(entry, f"{image_data}, image {image_id}")
        graph = self._parse_graph(row, size, where)
        split = _VG150_SPLITS[number]
      stem, coco_id = entry["stem"], entry["coco_id"]
      images.append(AnnotatedImage(image_id, stem, graph, coco_id, split, where))
    if self._overshooting > _MOST_OVERSHOOTING * len(images):
      raise UserError(
        f"In {self._overshooting:,} of {len(images):,} images, the boxes of {path} "
        f"reach far past the size in {image_data}. Use Visual Genome's own file, in "
        "its order."
      )
    return images

  def _entries(self, path: Path, image_data: Path) -> dict[str, Record]:
    """Reads the entries of `image_data.json` that have a row in the HDF5 file."""
    entries = read_image_data(image_data)
    rows = len(self._arrays["split"])
    if len(entries) != rows:
      for image_id in filter(entries.__contains__, _IMAGES_WITHOUT_A_ROW):
        where = f"{image_data}, image {image_id}"
        self.issues.note("corrupt images, which have no row", where)
        del entries[image_id]
    if len(entries) != rows:
      raise UserError(
        f"{path} has {rows:,} images and {image_data} has {len(entries):,}. They are "
        "joined by position, so use Visual Genome's whole file, in its order."
      )
    return entries

  def _parse_graph(self, row: int, size: list[float], where: str) -> Graph:
    data = self._arrays

    def rows_of(kind: str, limit: str) -> slice:
      first, last = (int(data[f"img_to_{x}_{kind}"][row, 0]) for x in ("first", "last"))
      if last >= len(data[next(iter(_VG150_WIDTHS[kind]))]) or last < first - 1:
        raise UserError(
          f"{where}: img_to_last_{kind} is past the end, or before the first row."
        )
      limits.check(last + 1 - first, limit, where)
      return slice(first, last + 1) if first >= 0 else slice(0, 0)

    def look_up(key: str, rows: slice, choices: list[str]) -> list[str]:
      numbers = arrays.indices(data[key][rows, 0], 1, len(choices), f"{where}: {key}")
      return [choices[number - 1] for number in numbers]

    objects, relations = rows_of("box", "boxes"), rows_of("rel", "relations")
    centres, sides = np.split(data["boxes_1024"][objects], 2, axis=1)
    if (sides < 0).any():
      raise UserError(f"{where} has a box of negative size.")
    corners = np.hstack([centres - sides // 2, centres - sides // 2 + sides])
    pairs = data["relationships"][relations] - objects.start
    if ((pairs < 0) | (pairs >= len(corners))).any():
      raise UserError(f"{where} has a relation to a box of another image.")
    predicates = look_up("predicates", relations, self.predicates)
    triples = [(s, p, o) for (s, o), p in zip(pairs.tolist(), predicates, strict=True)]
    labels = look_up("labels", objects, self.classes)
    pixels = corners * (max(size) / _VG150_LONG_SIDE)
    self._overshooting += bool((pixels[:, 2:] / size > 1 + arguments.OVERSHOOT).any())
    words = self._attribute_names
    attributes = [
      [words[x - 1] for x in numbers if 0 < x <= len(words)]
      for numbers in (data["attributes"][objects] if "attributes" in data else ())
    ]
    fractions = boxes.clipped(pixels, size, where, self.issues)
    return Graph.certain(labels, fractions, triples, attributes)


def _read_vg150_arrays(path: Path) -> dict[str, np.ndarray]:
  data = {}
  local = storage.local(path)
  kind = "VG150's HDF5 file"
  with arrays.decoding(str(path), kind), arrays.open_hdf5(local) as file:
    for group, widths in _VG150_WIDTHS.items():
      if group == "box" and "attributes" in file:
        widths = widths | {"attributes": _ATTRIBUTES_PER_BOX}
      rows = len(arrays.dataset(file, next(iter(widths)), str(path)))
      for name, width in widths.items():
        stored, where = arrays.dataset(file, name, str(path)), f"{path}: {name}"
        if stored.size > _MOST_NUMBERS or stored.dtype.kind not in "fiu":
          raise UserError(f"{where} should hold numbers, {_MOST_NUMBERS:,} at most.")
        array = arrays.numbers(stored[()].reshape(-1, width), (rows, width), where)
        data[name] = arrays.indices(array, -(2**30), 2**30, where)
  return data


def _numbered_names(content: Json, key: str, path: Path) -> list[str]:
  """Converts `content[key]`, such as {"1": "cat", "2": "dog"}, to a list of names."""
  by_number = fields.field(content, key, dict, str(path))
  count = len(by_number) - ("0" in by_number)
  where = f"{path}, {key}"
  listed = [fields.field(by_number, str(i), str, where) for i in range(1, count + 1)]
  return fields.label_list(listed, where)


class Gqa(GraphFormat):
  """Reads GQA's scene graphs (Hudson and Manning 2019)."""

  name = "GQA"
  optional_files = (IMAGE_DATA,)
  files_for_parsers = "{train,val}_sceneGraphs.json"

  @staticmethod
  def detect(place: Place) -> list[Path]:
    return place.with_keys("objects", "width") or place.ending("scenegraphs.json")

  def images(self) -> Iterator[AnnotatedImage]:
    genome = read_image_data(self.files.beside.get(IMAGE_DATA))
    for path, split in self.files.splits().items():
      for key, entry in streams.json_items(path, dict):
        image_id, where = names.canonical_id(key), f"{path}, image {key:.40}"
        graph = None
        with self.issues.record():
          graph = self._parse_graph(entry, where)
        coco_id = genome.get(image_id, {}).get("coco_id")
        yield AnnotatedImage(image_id, key, graph, coco_id, split, where)

  def _parse_graph(self, entry: Json, where: str) -> Graph:
    objects = fields.field(entry, "objects", dict, where)
    limits.check(len(objects), "boxes", where)
    positions = {names.canonical_id(key): i for i, key in enumerate(objects)}
    labels, attributes, pixels, relations = [], [], [], []
    for subject, (key, item) in enumerate(objects.items()):
      at = f"{where}, object {key:.40}"
      labels.append(fields.label(item, "name", at))
      attributes.append(fields.attributes(item, at, self.issues))
      left, top, right, bottom = boxes.from_corner_and_size(item, at)
      if left >= right or top >= bottom:
        self.issues.note("boxes of no size or less: kept, with no area", at)
      pixels.append((left, top, max(left, right), max(top, bottom)))
      # Accept both a list of relations (as in GQA's files) and a dict (as in its docs).
      if isinstance(item.get("relations"), dict):
        item = {"relations": list(item["relations"].values())}
      for relation in fields.field(item, "relations", list, at):
        if (target := fields.identifier(relation, "object", at)) not in positions:
          raise UserError(f"{at} has a relation to object {target}, which is absent.")
        predicate = fields.label(relation, "name", at)
        relations.append((subject, predicate, positions[target]))
    limits.check(len(relations), "relations", where)
    fractions = boxes.clipped(pixels, fields.size(entry, where), where, self.issues)
    return Graph.certain(labels, fractions, relations, attributes)


class Msdn(GraphFormat):
  """Reads the MSDN subset of Visual Genome (Li et al. 2017)."""

  name = "MSDN"
  optional_files = (_CATEGORIES, IMAGE_DATA)
  files_for_parsers = f"train.json, test.json and {_CATEGORIES}"

  @staticmethod
  def detect(place: Place) -> list[Path]:
    if place.named(_CATEGORIES):
      paths = place.named("train.json", "test.json")
      return [path for path in paths if not CocoRelations.detect(Place(path))]
    return place.with_keys("path", "relationships")

  def images(self) -> Iterator[AnnotatedImage]:
    self._genome = read_image_data(self.files.beside.get(IMAGE_DATA))
    if file := self.files.beside.get(_CATEGORIES):
      content = storage.read_json(file)
      self.classes, self.predicates = (
        [*map(_with_spaces, fields.labels_under(content, key, str(file)))]
        for key in ("object", "predicate")
      )
    self._known = {"class": set(self.classes), "predicate": set(self.predicates)}
    return (x for path in self.files.graphs for x in self._read_file(path))

  def _read_file(self, path: Path) -> Iterator[AnnotatedImage]:
    split = next((x for x in ("train", "test") if path.name.startswith(x)), None)
    for position, entry in streams.json_items(path, list):
      where = f"{path}, entry {position}"
      stem = graph = None
      with self.issues.record():
        # The image's id in Visual Genome is the stem of "path", and not "id".
        stem = names.stem(fields.name(entry, "path", where))
        image_id, where = names.canonical_id(stem), f"{where} (image {stem})"
        in_genome = self._genome.get(image_id, {})
        if not (sized := entry if "width" in entry else in_genome):
          raise UserError(f"{where} has no size. Put {IMAGE_DATA} beside the file.")
        graph = self._parse_graph(entry, fields.size(sized, where), where)
      if stem:
        coco_id = names.coco_id(stem) or in_genome.get("coco_id")
        yield AnnotatedImage(image_id, stem, graph, coco_id, split, where)

  def _parse_graph(self, entry: Json, size: list[float], where: str) -> Graph:
    def label(item: Json, key: str, at: str) -> str:
      name = _with_spaces(fields.label(item, key, at))
      if self._known[key] and name not in self._known[key]:
        raise UserError(f"{at}: the {key} {name!r} is not in {_CATEGORIES}.")
      return name

    labels, pixels, relations = [], [], []
    for at, item in fields.rows(entry, "objects", where, "boxes"):
      labels.append(label(item, "class", at))
      pixels.append(boxes.corners(item, "box", at))
    for at, item in fields.rows(entry, "relationships", where, "relations"):
      s, o = (fields.index(item, key, len(labels), at) for key in ("sub_id", "obj_id"))
      relations.append((s, label(item, "predicate", at), o))
    fractions = boxes.clipped(pixels, size, where, self.issues)
    return Graph.certain(labels, fractions, relations)


def _with_spaces(label: str) -> str:
  return " ".join(label.replace("_", " ").split()) or label
