"""Finds the shards of TFDS's `coco_captions`, and indexes the images in them.

TFDS needs TensorFlow to read TFRecords or to build this data set, so only its metadata
code is used here. TFDS is imported lazily, because inference does not need it.
"""

import io
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from etils.epath import Path

from sgcap_jax._errors import UserError, some
from sgcap_jax._runtime import storage
from sgcap_jax.data._io import listing, packed_photos
from sgcap_jax.data._store import digests

if TYPE_CHECKING:
  from sgcap_jax.data._io.shards import Shard

INFO = "dataset_info.json"
_NAME, _CONFIG = "coco_captions", "2014"
_VERSION = re.compile(r"\d+\.\d+\.\d+")
_Row = tuple[int, str, int, str, list[str]]  # position, hash, id, name and captions


class Part(NamedTuple):
  """A TFDS shard, with its split and image count from `dataset_info.json`."""

  shard: "Shard"
  split: str
  length: int


class IndexedImage(NamedTuple):
  """A TFDS example that holds a path to its photograph instead of the bytes."""

  coco_id: int
  name: str
  captions: list[str]
  split: str  # TFDS's name for the split, such as "restval"
  photo: Path
  where: str


def find(root: Path, files: listing.Listing | None = None) -> Path | None:
  """Finds `dataset_info.json` of the newest `coco_captions` version under `root`."""
  if is_info(root / INFO):
    return root / INFO
  for folder in (root / _NAME / _CONFIG, root / _CONFIG, root):
    # In a bucket, a `Listing` would needlessly list every folder below this one too.
    if storage.is_remote(root):
      inner = [path.name for path in storage.children(folder)]
    else:
      inner = (files or listing.Listing(root)).folders_in(folder)
    versions = list(filter(_VERSION.fullmatch, inner))
    versions.sort(key=lambda name: list(map(int, name.split("."))), reverse=True)
    if info := next(filter(is_info, (folder / x / INFO for x in versions)), None):
      return info
  return None


def is_info(path: Path) -> bool:
  """Tells whether `path` is the `dataset_info.json` of TFDS's `coco_captions`."""
  content = storage.read_json(path) if path.name == INFO and path.is_file() else None
  return isinstance(content, dict) and content.get("name") == _NAME


def parts(info: Path) -> list[Part]:
  """Lists the shards of the TFDS data set that the file `info` describes.

  TFDS may store a data set in several file formats. The first supported format whose
  shards all exist is used.
  """
  import tensorflow_datasets as tfds
  from google.protobuf import json_format

  from sgcap_jax.data._io import shards

  described = tfds.core.proto.dataset_info_pb2.DatasetInfo()
  try:
    json_format.Parse(info.read_bytes(), described, ignore_unknown_fields=True)
  except json_format.ParseError as error:
    raise UserError(f"{info} is not as TFDS wrote it: {error}") from error
  formats = [described.file_format or "tfrecord", *described.alternative_file_formats]
  if not (readable := [name for name in formats if name in shards.FORMATS]):
    raise UserError(
      f"{info} describes files in the format {some(formats)}. Have TFDS prepare "
      f"{_NAME} with the file_format {' or '.join(shards.FORMATS)}."
    )
  is_file, missing = storage.file_finder(), []
  for name in readable:
    template = tfds.core.ShardedFileTemplate(
      info.parent, dataset_name=_NAME, filetype_suffix=name
    )
    splits = tfds.core.SplitDict.from_proto(described.splits, template).values()
    listed = [
      Part(shards.Shard(path, name), split.name, length)
      for split in splits
      for path, length in zip(split.filepaths, split.shard_lengths, strict=True)
    ]
    missing.append([x.shard.path.name for x in listed if not is_file(x.shard.path)])
    if not missing[-1]:
      return listed
  raise UserError(
    f"{info.parent} lacks shards that its {INFO} lists: "
    f"{some(min(missing, key=len), 3)}. Copy them there, or have TFDS prepare the data "
    "set again."
  )


def images(info: Path) -> Iterator[IndexedImage]:
  """Yields every TFDS image. Each shard is scanned once, and its index is cached."""
  by_path = {part.shard.path: part for part in parts(info)}
  indexes = digests.remembered_of_files(
    list(by_path),
    Path(storage.cache_dir()),
    f"index of {_NAME}",
    lambda path: _index(by_path[path].shard),
  )
  for (shard, split, length), rows in zip(by_path.values(), indexes, strict=True):
    if len(rows) != length:
      raise shard.damaged(f"it has {len(rows):,} records, and {INFO} says {length:,}")
    for number, (position, digest, coco_id, name, captions) in enumerate(rows):
      photo = shard.path / packed_photos.inner_path(
        shard.format, [position], digest, name
      )
      where = f"{shard.path}, record {number}"
      yield IndexedImage(coco_id, name, captions, split, photo, where)


def photos(root: Path) -> list[Path]:
  """Lists the photographs of TFDS's `coco_captions` under `root`, or [] if absent."""
  return [image.photo for image in images(info)] if (info := find(root)) else []


def _index(shard: "Shard") -> list[_Row]:
  rows: list[_Row] = []
  for position, example in shard.examples():
    features = example.feature
    try:
      (content,) = features[packed_photos.FEATURE].bytes_list.value
      (coco_id,) = features["image/id"].int64_list.value
      (name,) = map(bytes.decode, features["image/filename"].bytes_list.value)
      captions = [x.decode() for x in features["captions/text"].bytes_list.value]
    except ValueError as error:
      raise UserError(
        f"{shard.path}, record {len(rows)} is no example of {_NAME}, which has one "
        "image, image/id and image/filename, and captions/text in UTF-8."
      ) from error
    digest = packed_photos.digest_of_file(io.BytesIO(content))
    rows.append((position, digest, coco_id, name.rpartition("/")[2], captions))
  return rows
