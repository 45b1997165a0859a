"""VG150 (Xu et al. 2017): `VG-SGG.h5`, its dictionaries, and `image_data.json`."""

from typing import Any

import h5py
import numpy as np
from etils.epath import Path

from sgcap_jax import _files
from sgcap_jax._data.formats import fields, visual_genome
from sgcap_jax._data.records import AnnotatedImage, Annotations, Graph
from sgcap_jax._errors import UserError

VARIANTS = tuple(
  (f"VG-SGG{tag}.h5", f"VG-SGG-dicts{tag}.json", visual_genome.IMAGE_DATA)
  for tag in ("", "-with-attri")
)
_CORRUPT = ("1592", "1722", "4616", "4617")  # They have no row.
_SPLITS = {0: "train", 1: "val", 2: "test"}
_SCALE = 1024  # of an image's longer side
_ARRAYS = (
  *("split", "labels", "boxes_1024", "relationships", "predicates"),
  *(f"img_to_{end}_{kind}" for kind in ("box", "rel") for end in ("first", "last")),
)
# In a true join, few images have a box that overshoots them by this share.
_OVERSHOOT, _MOST_OVERSHOOTING = 0.1, 0.05


def read(path: Path, dictionaries: Path, image_data: Path) -> Annotations:
  """The file has no ids: row i is entry i of `image_data`, without the corrupt four."""
  content = _files.read_json(dictionaries)
  classes, predicates = (
    _names(content, key, dictionaries) for key in ("idx_to_label", "idx_to_predicate")
  )
  try:
    with h5py.File(_files.local(path)) as file:
      arrays = {name: file[name][()] for name in _ARRAYS}
  except (OSError, KeyError) as error:
    raise UserError(f"{path} is not VG150's HDF5 file: {error}.") from error
  entries = visual_genome.read_image_data(image_data)
  if len(entries) != len(arrays["split"]):
    entries = {i: entry for i, entry in entries.items() if i not in _CORRUPT}
  if len(entries) != len(arrays["split"]):
    raise UserError(
      f"{path} has {len(arrays['split']):,} images and {image_data} {len(entries):,}. "
      "They are joined by position, so use Visual Genome's whole file, in its order."
    )
  for key, names in (("labels", classes), ("predicates", predicates)):
    arrays[key] = arrays[key].ravel()
    if ((arrays[key] < 1) | (arrays[key] > len(names))).any():
      raise UserError(f"{path} has {key} that {dictionaries} does not name.")

  images, overshooting = [], 0
  for row, (image_id, entry) in enumerate(entries.items()):
    size = fields.size(entry, f"{image_data}, image {image_id}")
    where = f"{path}, row {row}"
    graph = _parse_graph(arrays, row, size, classes, predicates, where)
    overshooting += bool((graph.boxes > 1 + _OVERSHOOT).any())
    graph.boxes = graph.boxes.clip(0, 1)
    if (split := _SPLITS.get(int(arrays["split"][row]))) is None:
      raise UserError(f"{where}: split is {arrays['split'][row]}, not 0, 1 or 2.")
    stem = visual_genome.photo_stem(image_id, entry)
    images.append(AnnotatedImage(image_id, stem, graph, entry["coco_id"], split))
  if overshooting > _MOST_OVERSHOOTING * len(images):
    raise UserError(
      f"In {overshooting:,} of {len(images):,} images, the boxes of {path} reach far "
      f"past the size in {image_data}. Use Visual Genome's own file, in its order."
    )
  return Annotations(images, classes, predicates)


def _names(content: Any, key: str, path: Path) -> list[str]:
  names = fields.field(content, key, dict, str(path))
  count, where = len(names) - ("0" in names), f"{path}, {key}"
  listed = [fields.field(names, str(i), str, where) for i in range(1, count + 1)]
  return fields.label_list(listed, where)


def _parse_graph(
  arrays: dict[str, np.ndarray],
  row: int,
  size: list[float],
  classes: list[str],
  predicates: list[str],
  where: str,
) -> Graph:
  def span(kind: str, *names: str) -> slice:
    first, last = (arrays[f"img_to_{end}_{kind}"][row] for end in ("first", "last"))
    if last >= min(len(arrays[name]) for name in names):
      raise UserError(f"{where}: img_to_last_{kind} is past the end of the file.")
    return slice(first, last + 1) if first >= 0 else slice(0, 0)

  objects = span("box", "labels", "boxes_1024")
  relations = span("rel", "relationships", "predicates")
  centres, sides = np.split(arrays["boxes_1024"][objects], 2, axis=1)
  corners = np.concatenate([centres - sides // 2, centres - sides // 2 + sides], axis=1)
  pairs = arrays["relationships"][relations] - objects.start
  if ((pairs < 0) | (pairs >= len(corners))).any():
    raise UserError(f"{where} has a relation to a box of another image.")
  names = (predicates[p - 1] for p in arrays["predicates"][relations])
  return Graph.certain(
    [classes[label - 1] for label in arrays["labels"][objects]],
    corners * (max(size) / _SCALE) / (size + size),
    [(s, name, o) for (s, o), name in zip(pairs.tolist(), names, strict=True)],
  )
