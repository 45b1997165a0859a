"""Finds, reads and splits the annotated graphs that train a scene-graph parser."""

import dataclasses
import math
from collections.abc import Collection, Iterable, Mapping

import numpy as np
from etils.epath import Path

from sgcap_jax._errors import UserError
from sgcap_jax._runtime import storage
from sgcap_jax._text.vocabulary import Vocabulary
from sgcap_jax.data._graphs import graph_files, graphs
from sgcap_jax.data._graphs.formats import relation_datasets
from sgcap_jax.data._graphs.formats.graph_format import GraphFiles
from sgcap_jax.data._images import photo_files
from sgcap_jax.data._io import fields, names
from sgcap_jax.data._io.issues import DataIssues
from sgcap_jax.data._io.listing import Place
from sgcap_jax.data._records import SPLITS, AnnotatedImage, Annotations
from sgcap_jax.data._store.digests import hashed_fraction

_FORMATS = [kind for kind in graph_files.FORMATS.values() if kind.files_for_parsers]
CHOICES = "\n".join(f"  {x.name + ':':<16}{x.files_for_parsers}" for x in _FORMATS)
_MOST_VALIDATION = 5000


def find(root: Path, key: str) -> GraphFiles:
  """Finds annotated graphs in the folder `root`. Errors name the config key `key`."""
  place = Place(root)
  for kind in _FORMATS:
    if not place.is_file and (paths := kind.detect(place)):
      return kind.with_side_files(GraphFiles(kind.name, paths))
  raise UserError(
    f"{key} is {root}, which is not a folder with one of:\n{CHOICES}\n"
    + fields.OTHER_GRAPHS
  )


def read(files: GraphFiles, issues: DataIssues) -> Annotations:
  """Reads all the graphs into a list, dropping the images skipped as invalid."""
  annotations = graph_files.read(files, issues)
  images = [image for image in annotations.images if image.graph]
  if images and all((image.graph.boxes == (0, 0, 1, 1)).all() for image in images):
    raise UserError(f"The objects in {files.graphs[0]} need boxes, to train a parser.")
  for image in images:
    for s, o in image.graph.pairs.tolist():
      if s == o:
        issues.note("relations of an object to itself: kept as annotated", image.where)
  return dataclasses.replace(annotations, images=images)


def locate_photos(
  images: Iterable[AnnotatedImage],
  root: Path,
  coco_root: Path | None,
  issues: DataIssues | None = None,
) -> dict[str, Path]:
  """Returns the path of each image's photograph, by image id.

  It searches by file name under `root`, then by COCO id under `root` and `coco_root`.
  """
  by_stem = photo_files.by_stem(root / x for x in relation_datasets.PHOTO_FOLDERS)
  by_coco_id = {}
  for top in filter(None, (root, coco_root)):
    for stem, alike in photo_files.by_stem(photo_files.usual_folders(top)).items():
      if coco_id := names.coco_id(stem):
        by_coco_id[coco_id] = alike[-1:]
  is_file = storage.file_finder()
  candidates = {}
  for image in images:
    paths = list(filter(is_file, (x / image.photo for x in image.folders)))[:1]
    paths = paths or by_stem.get(image.stem) or by_coco_id.get(image.coco_id or "", [])
    if paths:
      candidates[image.image_id] = _likeliest(paths)
  for image_id, why in photo_files.ambiguous(candidates, None).items():
    (issues or DataIssues()).refuse(why, image_id)
    del candidates[image_id]
  return {image_id: paths[-1] for image_id, paths in candidates.items()}


def _likeliest(paths: list[Path]) -> list[Path]:
  """Narrows down files that share a name to the likeliest photographs.

  Non-empty files are preferred, and then JPEGs, since a PNG may be a segmentation mask.
  """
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
  """Splits images by their data set's official split, or else by a hash of their ids.

  Duplicates get the same split. Two images are duplicates if they share a COCO id or a
  hash in `photos`, which maps image ids to photograph hashes. For cross-validation,
  each `fold` holds out a different `test_fraction` of the images.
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
  # GQA publishes no test graphs, so its validation split usually serves for testing.
  if not splits["test"] and any(image.split for image in splits["val"]):
    splits["test"], splits["val"] = splits["val"], []
  if not splits["val"]:  # As usual for VG150, validate on the first training images.
    count = min(_MOST_VALIDATION, math.ceil(val_fraction * len(splits["train"])))
    splits["val"], splits["train"] = splits["train"][:count], splits["train"][count:]
  return splits


def commonest(labels: Iterable[str], most: int) -> list[str]:
  return list(Vocabulary.count(labels, min_count=1).words[:most])


def restrict(
  image: AnnotatedImage, classes: Collection[str], predicates: Collection[str]
) -> AnnotatedImage:
  """Keeps only the objects in `classes` and the relations in `predicates`.

  The result is sorted by score, and objects that are in a relation win ties.
  """
  graph = graphs.select(
    image.graph,
    np.flatnonzero([label in classes for label in image.graph.labels]),
    np.flatnonzero([name in predicates for name in image.graph.predicates]),
  )
  graph = graphs.keep_best(graph, len(graph.labels), len(graph.predicates))
  return dataclasses.replace(image, graph=graph)
