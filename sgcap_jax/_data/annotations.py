"""Finds the annotated graphs that a parser learns from, and splits them."""

import collections
import dataclasses
import math
import re
from collections.abc import Collection, Iterable

import numpy as np
from etils.epath import Path

from sgcap_jax._data import graphs, photos
from sgcap_jax._data.captions import hashed_fraction
from sgcap_jax._data.formats import fields, vg150, visual_genome, vrd
from sgcap_jax._data.records import SPLITS, AnnotatedImage, Annotations
from sgcap_jax._errors import UserError

CHOICES = """\
  VG150:          VG-SGG.h5, VG-SGG-dicts.json and image_data.json
  Visual Genome:  scene_graphs.json and image_data.json
  VRD:            annotations_{train,test}.json, objects.json and predicates.json"""
_GENOME = (visual_genome.GRAPHS, visual_genome.IMAGE_DATA)
_MOST_VALIDATION = 5000
_COCO_STEM = re.compile(r"(?:COCO_\w+_)?(\d{12})")


def find(root: Path, key: str) -> list[Path]:
  """The files of the first format that is under `root`, which config `key` names."""
  for names in (*vg150.VARIANTS, _GENOME, vrd.FILES):
    for folder in (root, root / "json_dataset"):
      if (folder / names[0]).is_file():
        if missing := [name for name in names if not (folder / name).is_file()]:
          raise UserError(f"{folder} has {names[0]} but no {', '.join(missing)}.")
        sizes = [folder / name for name in vrd.SIZE_FILES if names == vrd.FILES]
        return [*(folder / name for name in names), *(x for x in sizes if x.is_file())]
  raise UserError(f"{key} is {root}, which is no folder with one of:\n{CHOICES}")


def read(root: Path, files: list[Path]) -> Annotations:
  if files[0].suffix == ".h5":
    return vg150.read(*files)
  if files[0].name == vrd.FILES[0]:
    return vrd.read(files[0].parent, _own_photos(root))
  return Annotations(visual_genome.read_annotated(*files), None, None)


def _own_photos(root: Path) -> dict[str, Path]:
  folders = (*visual_genome.PHOTO_FOLDERS, *vrd.PHOTO_FOLDERS)
  return photos.by_stem(root / folder for folder in folders)


def locate_photos(
  images: Iterable[AnnotatedImage], root: Path, coco_root: Path | None
) -> dict[str, Path]:
  """By image id, the data set's own photograph, or else COCO's, where there is one."""
  own, of_coco = _own_photos(root), {}
  for top in filter(None, (root, coco_root)):
    for stem, path in photos.by_stem(photos.coco_folders(top)).items():
      if match := _COCO_STEM.fullmatch(stem):
        of_coco[fields.canonical_id(match[1])] = path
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


def commonest(names: Iterable[str], most: int) -> list[str]:
  counts = collections.Counter(names)
  return sorted(counts, key=lambda name: (-counts[name], name))[:most]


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
