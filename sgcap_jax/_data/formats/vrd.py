"""Visual Relationship Detection (Lu et al. 2016)."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from etils.epath import Path
from PIL import Image

from sgcap_jax import _files
from sgcap_jax._data.formats import fields
from sgcap_jax._data.records import AnnotatedImage, Annotations, Graph
from sgcap_jax._errors import UserError

SPLITS = ("train", "test")
FILES = (*(f"annotations_{s}.json" for s in SPLITS), "objects.json", "predicates.json")
SIZE_FILES = tuple(f"{split}_image_metadata.json" for split in SPLITS)
PHOTO_FOLDERS = tuple(
  f"{top}sg_{split}_images" for top in ("", "sg_dataset/") for split in SPLITS
)


def read(folder: Path, photos: Mapping[str, Path]) -> Annotations:
  """Sizes come from the metadata files, or else from `photos`, by file stem."""
  classes, predicates = (_names(folder / name) for name in FILES[2:])
  images = []
  for split, name, size_name in zip(SPLITS, FILES, SIZE_FILES, strict=False):
    path, size_file = folder / name, folder / size_name
    listed = _by_file_name(size_file) if size_file.is_file() else {}
    # By stem, since one photograph is a .jpg here and a .gif there.
    sizes = {Path(file).stem: size for file, size in listed.items()}
    for file, relations in _by_file_name(path).items():
      stem, where = Path(file).stem, f"{path}, image {file}"
      if not isinstance(relations, list):
        raise UserError(f"{where} should hold a list: {relations!r:.60}.")
      if not relations:
        size = [1.0, 1.0]
      elif stem in sizes:
        size = fields.size(sizes[stem], f"{size_file}, image {file}")
      elif stem in photos:
        with photos[stem].open("rb") as stream, Image.open(stream) as photo:
          size = list(photo.size)
      else:
        raise UserError(
          f"{where}: its size is not known. Put its photograph in sg_{split}_images/, "
          f'or list it in {size_file} as {{"{file}": {{"width": W, "height": H}}}}.'
        )
      graph = _parse_graph(relations, size, classes, predicates, where)
      images.append(AnnotatedImage(stem, stem, graph, split=split))
  return Annotations(images, classes, predicates)


def _by_file_name(path: Path) -> dict[str, Any]:
  if not isinstance(content := _files.read_json(path), dict):
    raise UserError(f"{path} should hold a JSON object with a key for each photograph.")
  return content


def _names(path: Path) -> list[str]:
  return fields.label_list(fields.entries(_files.read_json(path), str(path)), str(path))


def _parse_graph(
  entries: list[Any],
  size: list[float],
  classes: list[str],
  predicates: list[str],
  where: str,
) -> Graph:
  """There are no object ids: a class and a box make an object."""
  positions: dict[tuple[str, tuple[float, ...]], int] = {}

  def name(record: Any, key: str, names: list[str], at: str) -> str:
    index = fields.identifier(record, key, at)
    if not index.isdecimal() or int(index) >= len(names):
      raise UserError(f"{at}: {key} is {index}, not from 0 to {len(names) - 1}.")
    return names[int(index)]

  def position(entry: Any, role: str, at: str) -> int:
    item, at = fields.field(entry, role, dict, at), f"{at}.{role}"
    box, sides = fields.field(item, "bbox", list, at), ("ymin", "ymax", "xmin", "xmax")
    named = dict(zip(sides, box, strict=False))
    top, bottom, left, right = (fields.number(named, side, at) for side in sides)
    if len(box) != 4 or top > bottom or left > right:
      raise UserError(f"{at}: bbox is {box}, but must be [ymin, ymax, xmin, xmax].")
    key = name(item, "category", classes, at), (left, top, right, bottom)
    return positions.setdefault(key, len(positions))

  relations = []
  for number, entry in enumerate(entries):
    at = f"{where}[{number}]"
    subject, target = (position(entry, role, at) for role in ("subject", "object"))
    relations.append((subject, name(entry, "predicate", predicates, at), target))
  boxes = np.reshape([box for _, box in positions], (-1, 4)) / (size + size)
  return Graph.certain([label for label, _ in positions], boxes.clip(0, 1), relations)
