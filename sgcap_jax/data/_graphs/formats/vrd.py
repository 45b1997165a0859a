"""Visual Relationship Detection (Lu et al. 2016)."""

from typing import Any

from etils.epath import Path

from sgcap_jax._errors import UserError
from sgcap_jax._runtime import storage
from sgcap_jax.data._graphs.formats import visual_genome
from sgcap_jax.data._graphs.formats.graph_format import (
  GraphFiles,
  GraphFormat,
  Place,
  SizeOf,
)
from sgcap_jax.data._images import photos
from sgcap_jax.data._images.photo_files import by_stem
from sgcap_jax.data._io import boxes, fields, limits, names
from sgcap_jax.data._io.issues import DataIssues
from sgcap_jax.data._records import AnnotatedImage, Annotations, Graph, Json

SPLITS = ("train", "test")
FILES = (*(f"annotations_{s}.json" for s in SPLITS), "objects.json", "predicates.json")
SIZE_FILES = tuple(f"{split}_image_metadata.json" for split in SPLITS)
PHOTO_FOLDERS = (
  *visual_genome.PHOTO_FOLDERS,
  *(f"{top}sg_{split}_images" for top in ("", "sg_dataset/") for split in SPLITS),
)
_NESTED = "json_dataset"


def detect(place: Place) -> list[Path]:
  if place.is_file:
    return [place.path] if place.path.name in FILES[:2] else []
  return Place(place.path / _NESTED).named(FILES[0]) or place.named(FILES[0])


def read(files: GraphFiles, issues: DataIssues, size_of: SizeOf) -> Annotations:
  """Reads the graphs, with sizes from the metadata files or else the photographs."""
  folder = files.graphs[0].parent
  root = folder.parent if folder.name == _NESTED else folder
  photo_files = by_stem(root / x for x in PHOTO_FOLDERS)
  classes, predicates = (_names(folder / name) for name in FILES[2:])
  images = []
  for split, name, size_name in zip(SPLITS, FILES, SIZE_FILES, strict=False):
    path, size_file = folder / name, folder / size_name
    listed = _by_file_name(size_file) if size_file.is_file() else {}
    # By stem, since one photograph is a .jpg here and a .gif there.
    sizes = {names.stem(file): size for file, size in listed.items()}
    for file in (annotations := _by_file_name(path)):
      stem, where, graph = names.stem(file), f"{path}, image {file:.100}", None
      with issues.record():
        if not (relations := fields.listed(annotations, file, "relations", where)):
          size = [1.0, 1.0]
        elif stem in sizes:
          size = fields.size(sizes[stem], f"{size_file}, image {file}")
        elif stem in photo_files:
          size = photos.stored_size(photo_files[stem][-1])
        else:
          raise UserError(
            f"{where}: its size is not known. Put its photograph in sg_{split}_images/,"
            f' or list it in {size_file} as {{"{file}": {{"width": W, "height": H}}}}.'
          )
        graph = _parse_graph(relations, size, (classes, predicates), where, issues)
      images.append(AnnotatedImage(stem, stem, graph, split=split, where=where))
  return Annotations(images, classes, predicates)


def _by_file_name(path: Path) -> dict[str, Any]:
  if not isinstance(content := storage.read_json(path), dict):
    raise UserError(f"{path} should hold a JSON object with a key for each photograph.")
  return content


def _names(path: Path) -> list[str]:
  return fields.label_list(
    fields.entries(storage.read_json(path), str(path)), str(path)
  )


def _parse_graph(
  entries: list[Json],
  size: list[float],
  vocabulary: tuple[list[str], list[str]],
  where: str,
  issues: DataIssues,
) -> Graph:
  """Parses a graph. There are no object ids: a class and a box make an object."""
  classes, predicates = vocabulary
  positions: dict[tuple[str, tuple[float, ...]], int] = {}

  def position(entry: Json, role: str, at: str) -> int:
    item, at = fields.field(entry, role, dict, at), f"{at}.{role}"
    box = boxes.corners(item, "bbox", at, ("top", "bottom", "left", "right"))
    label = classes[fields.index(item, "category", len(classes), at)]
    return positions.setdefault((label, box), len(positions))

  relations = []
  for number, entry in enumerate(entries):
    at = f"{where}[{number}]"
    subject, target = (position(entry, role, at) for role in ("subject", "object"))
    predicate = predicates[fields.index(entry, "predicate", len(predicates), at)]
    relations.append((subject, predicate, target))
  limits.check(len(positions), "boxes", where)
  fractions = boxes.clipped([box for _, box in positions], size, where, issues)
  return Graph.certain([label for label, _ in positions], fractions, relations)


FORMAT = GraphFormat(
  "VRD",
  detect,
  read,
  lambda files: files.with_beside(FILES, SIZE_FILES),
  for_parsers="annotations_{train,test}.json, objects.json and predicates.json",
)
