"""Finds the annotated graphs that a parser learns from, and splits them."""

import dataclasses
import math
from collections.abc import Collection, Iterable, Mapping

import numpy as np
from etils.epath import Path

from sgcap_jax._errors import UserError
from sgcap_jax._runtime import storage
from sgcap_jax._text.vocabulary import Vocabulary
from sgcap_jax.data._captions.splits import hashed_fraction
from sgcap_jax.data._graphs import graph_files, graphs
from sgcap_jax.data._graphs.formats import vrd
from sgcap_jax.data._graphs.formats.graph_format import GraphFiles, Place, PlacedImage
from sgcap_jax.data._images import photo_files
from sgcap_jax.data._io import names
from sgcap_jax.data._io.issues import DataIssues
from sgcap_jax.data._records import SPLITS, AnnotatedImage, Annotations

_FORMATS = {
  name: x.for_parsers for name, x in graph_files.FORMATS.items() if x.for_parsers
}
CHOICES = "\n".join(f"  {name + ':':<16}{files}" for name, files in _FORMATS.items())
_MOST_VALIDATION = 5000


def find(root: Path, key: str) -> GraphFiles:
  """The first format that is under `root`, which config `key` names."""
  place = Place(root)
  for kind in map(graph_files.FORMATS.__getitem__, _FORMATS):
    if not place.is_file and (paths := kind.detect(place)):
      return kind.complete(GraphFiles(kind.name, paths))
  raise UserError(f"{key} is {root}, which is no folder with one of:\n{CHOICES}")


def read(files: GraphFiles, issues: DataIssues) -> Annotations:
  """Reads the usable graphs."""
  found = graph_files.read(files, issues)
  images = [image for image in found.images if image.graph]
  for image in images:
    for s, o in image.graph.pairs.tolist():
      if s == o:
        issues.note("relations of an object to itself: kept as annotated", image.where)
  return dataclasses.replace(found, images=images)


def locate_photos(
  images: Iterable[AnnotatedImage],
  root: Path,
  coco_root: Path | None,
  issues: DataIssues | None = None,
) -> dict[str, Path]:
  """Finds each image's photograph, by id: the data set's own, or else COCO's."""
  own, of_coco = photo_files.by_stem(root / x for x in vrd.PHOTO_FOLDERS), {}
  for top in filter(None, (root, coco_root)):
    for stem, alike in photo_files.by_stem(photo_files.usual_folders(top)).items():
      if coco_id := names.coco_id(stem):
        of_coco[coco_id] = alike[-1:]
  found, is_file = {}, storage.file_finder()
  for image in images:
    paths: list[Path] = []
    if isinstance(image, PlacedImage):
      places = (folder / image.photo for folder in image.folders)
      paths = list(filter(is_file, places))[:1]
    if paths := paths or own.get(image.stem) or of_coco.get(image.coco_id or "", []):
      found[image.image_id] = _likeliest(paths)
  for image_id, why in photo_files.ambiguous(found, None).items():
    (issues or DataIssues()).refuse(why, image_id)
    del found[image_id]
  return {image_id: paths[-1] for image_id, paths in found.items()}


def _likeliest(paths: list[Path]) -> list[Path]:
  """JPEGs, since a mask may have their stem, and not what a download has left empty."""
  if len(paths) > 1:
    paths = [path for path in paths if path.stat().length] or paths
  return [path for path in paths if path.suffix.lower() in (".jpg", ".jpeg")] or paths


def split(
  images: Iterable[AnnotatedImage],
  seed: int,
  val_fraction: float,
  test_fraction: float,
  photos: Mapping[str, str] | None = None,
  fold: int = 0,
) -> dict[str, list[AnnotatedImage]]:
  """Keeps a data set's own splits. Copies of one image go to the same hashed split.

  They are known by their COCO id, or by the hashes of `photos`, given by image id.
  Each `fold` tests on the next `test_fraction` of the hashes.
  """
  first_names: dict[str, str] = {}
  splits: dict[str, list[AnnotatedImage]] = {name: [] for name in SPLITS}
  for image in images:
    name = f"coco {image.coco_id}" if image.coco_id else image.image_id
    if photo := (photos or {}).get(image.image_id):
      name = first_names.setdefault(photo, name)
    draw = (hashed_fraction(name, f"parser split {seed}") - fold * test_fraction) % 1
    held_out = "test" if draw < test_fraction else "val"
    by_hash = held_out if draw < test_fraction + val_fraction else "train"
    splits[image.split or by_hash].append(image)
  if not splits["test"] and any(image.split for image in splits["val"]):
    splits["test"], splits["val"] = splits["val"], []  # The convention for GQA.
  if not splits["val"]:  # The convention for VG150: the first 5,000 training images.
    count = min(_MOST_VALIDATION, math.ceil(val_fraction * len(splits["train"])))
    splits["val"], splits["train"] = splits["train"][:count], splits["train"][count:]
  return splits


def commonest(labels: Iterable[str], most: int) -> list[str]:
  return list(Vocabulary.count(labels, min_count=1).words[:most])


def restrict(
  image: AnnotatedImage, classes: Collection[str], predicates: Collection[str]
) -> AnnotatedImage:
  """The image without other labels, and with its related objects first."""
  graph = graphs.select(
    image.graph,
    np.flatnonzero([label in classes for label in image.graph.labels]),
    np.flatnonzero([name in predicates for name in image.graph.predicates]),
  )
  graph = graphs.keep_best(graph, len(graph.labels), len(graph.predicates))
  return dataclasses.replace(image, graph=graph)
