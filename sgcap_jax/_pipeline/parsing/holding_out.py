"""The marks by which a parser's graph is known to be of a captioner's image.

A mark is a COCO id, a name (`name dog`) or the hash of a photograph (`photo 1f...`).
"""

from collections.abc import Mapping

from etils.epath import Path

from sgcap_jax.data._images import photo_files
from sgcap_jax.data._io import names
from sgcap_jax.data._records import AnnotatedImage, Record
from sgcap_jax.data._store import digests

Marks = dict[str, set[str]]  # by image id


def of_captioned(images: Mapping[str, Record], root: Path, data_dir: Path) -> Marks:
  """The marks of captioned images."""
  marks = {i: {image["coco_id"]} - {""} for i, image in images.items()}
  for i, image in images.items():
    # COCO's ids and Visual Genome's are both small numbers, of different images.
    called = [names.stem(image["file_name"]), *[i] * (not image["coco_id"])]
    marks[i] |= set(map(_name, called))
  for i, mark in _photos(
    photo_files.search(root, images, data_dir)[0], data_dir
  ).items():
    marks[i].add(mark)
  return marks


def of_annotated(
  images: list[AnnotatedImage], photos: Mapping[str, Path], data_dir: Path
) -> Marks:
  marks = {
    x.image_id: {x.coco_id or "", _name(x.stem), _name(x.image_id)} - {""}
    for x in images
  }
  for i, mark in _photos(photos, data_dir).items():
    marks[i].add(mark)
  return marks


def photos(marks: Marks) -> dict[str, str]:
  """The mark of each image's photograph, where it has one."""
  return {i: x for i, own in marks.items() for x in own if x.startswith("photo ")}


def _name(text: str) -> str:
  return f"name {names.clean_path(text).casefold()}"


def _photos(paths: Mapping[str, Path], data_dir: Path) -> dict[str, str]:
  hashes = digests.of_many(list(paths.values()), data_dir)
  return {i: f"photo {found}" for i, found in zip(paths, hashes, strict=True)}
