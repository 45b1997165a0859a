"""Finds the annotated graphs that a parser learns from, and splits them."""

import dataclasses
import math
from collections.abc import Collection, Iterable

import numpy as np
from etils.epath import Path

from sgcap_jax._data import (
  graph_files,
  graph_reading,
  graphs,
  names,
  photo_files,
  photo_folders,
)
from sgcap_jax._data.flaws import Flaws
from sgcap_jax._data.records import SPLITS, AnnotatedImage, Annotations
from sgcap_jax._data.splits import hashed_fraction
from sgcap_jax._errors import UserError
from sgcap_jax._text.vocabulary import Vocabulary

CHOICES = """\
  VG150:          VG-SGG.h5, VG-SGG-dicts.json and image_data.json
  Visual Genome:  scene_graphs.json or relationships.json, and image_data.json
  VRD:            annotations_{train,test}.json, objects.json and predicates.json
  MSDN:           train.json, test.json and categories.json
  GQA:            {train,val}_sceneGraphs.json"""
_MOST_VALIDATION = 5000


def find(root: Path, key: str) -> graph_files.GraphFiles:
  """The first format that is under `root`, which config `key` names."""
  found = graph_files.in_folder(root) if root.is_dir() else []
  if drawn := [files for files in found if files.format in graph_files.DRAWN]:
    return drawn[0].complete()
  raise UserError(f"{key} is {root}, which is no folder with one of:\n{CHOICES}")


def read(files: graph_files.GraphFiles, flaws: Flaws) -> Annotations:
  found = graph_reading.read(files, flaws)
  images = [image for image in found.images if image.graph]
  for image in images:
    for s, o in image.graph.pairs.tolist():
      if s == o:
        flaws.note("relations of an object to itself: kept as annotated", image.where)
  return dataclasses.replace(found, images=images)


def locate_photos(
  images: Iterable[AnnotatedImage], root: Path, coco_root: Path | None
) -> dict[str, Path]:
  """By image id, the data set's own photograph, or else COCO's, where there is one."""
  own, of_coco = graph_reading.own_photos(root), {}
  for top in filter(None, (root, coco_root)):
    for stem, path in photo_folders.by_stem(photo_files.usual_folders(top)).items():
      if coco_id := names.coco_id(stem):
        of_coco[coco_id] = path
  found = (
    (image.image_id, own.get(image.stem) or of_coco.get(image.coco_id or ""))
    for image in images
  )
  return {image_id: path for image_id, path in found if path}


def split(
  images: Iterable[AnnotatedImage], seed: int, val_fraction: float, test_fraction: float
) -> dict[str, list[AnnotatedImage]]:
  """Keeps a data set's own splits. Copies of one COCO image go to the same split."""
  splits: dict[str, list[AnnotatedImage]] = {name: [] for name in SPLITS}
  for image in images:
    name = f"coco {image.coco_id}" if image.coco_id else image.image_id
    draw = hashed_fraction(name, f"parser split {seed}")
    held_out = "test" if draw < test_fraction else "val"
    by_hash = held_out if draw < test_fraction + val_fraction else "train"
    splits[image.split or by_hash].append(image)
  if not splits["val"]:  # The convention for VG150: the first 5,000 training images.
    count = min(_MOST_VALIDATION, math.ceil(val_fraction * len(splits["train"])))
    splits["val"], splits["train"] = splits["train"][:count], splits["train"][count:]
  return splits


def commonest(labels: Iterable[str], most: int) -> list[str]:
  return list(Vocabulary.count(labels, min_count=1).words[:most])


def restrict(
  image: AnnotatedImage, classes: Collection[str], predicates: Collection[str]
) -> AnnotatedImage:
  """Without other labels, and with the objects that are in a relation first."""
  graph = graphs.select(
    image.graph,
    np.flatnonzero([label in classes for label in image.graph.labels]),
    np.flatnonzero([name in predicates for name in image.graph.predicates]),
  )
  graph = graphs.keep_best(graph, len(graph.labels), len(graph.predicates))
  return dataclasses.replace(image, graph=graph)
