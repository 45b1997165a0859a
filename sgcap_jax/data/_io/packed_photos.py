"""Paths for photographs that lie inside a TFDS shard, and the way to open any path.

Such a path is `SHARD/FORMAT-POSITION-HASH/NAME`, and is not on disk. It says all that
is needed to read the photograph or to know it, so other code passes it on as a file's.
"""

import hashlib
import io
import os
import re
from typing import BinaryIO

from etils.epath import Path

from sgcap_jax._runtime import storage

FEATURE = "image"  # of an example, which holds the photograph's file
_PACKED = re.compile(
  r"(?P<shard>.+)/(?P<format>tfrecord|array_record)-(?P<position>\d+)"
  r"-(?P<digest>[0-9a-f]{24})/[^/]+"
)


def path_of(shard: Path, format: str, position: int, digest: str, name: str) -> Path:
  return shard / f"{format}-{position}-{digest}/{name}"


def digest_of_file(file: io.BufferedIOBase) -> str:
  """The hash by which a file is known, whether it is packed or on disk."""
  return hashlib.file_digest(file, "sha256").hexdigest()[:24]


def digest_in(path: os.PathLike[str] | str) -> str | None:
  """The hash that a packed photograph's path holds, and None for any other path."""
  return match["digest"] if (match := _PACKED.fullmatch(os.fspath(path))) else None


def open_binary(path: Path) -> BinaryIO:
  """Opens a photograph that is packed, on disk or in a bucket."""
  if not (match := _PACKED.fullmatch(os.fspath(path))):
    return storage.open_binary(path)
  from sgcap_jax.data._io import shards  # It imports TFDS, which inference does not.

  shard = shards.Shard(Path(match["shard"]), match["format"])
  example = shard.example_at(int(match["position"]))
  content = b"".join(example.feature[FEATURE].bytes_list.value)
  if digest_of_file(io.BytesIO(content)) != match["digest"]:
    raise shard.damaged("it has changed since it was indexed")
  return io.BytesIO(content)
