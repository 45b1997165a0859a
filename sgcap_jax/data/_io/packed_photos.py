"""Gives virtual paths to photographs inside TFDS shards, and opens any photograph.

A virtual path, `SHARD/FORMAT-POSITION-HASH/NAME`, does not exist on disk. It holds all
that is needed to read or identify the photograph, so other code treats it as a file.
"""

import hashlib
import io
import os
import re
from typing import BinaryIO

from etils.epath import Path

from sgcap_jax._runtime import storage

FEATURE = "image"  # the key of the photograph's bytes in a TFDS example
_PACKED = re.compile(
  r"(?P<shard>.+)/(?P<format>tfrecord|array_record)-(?P<position>\d+)"
  r"-(?P<digest>[0-9a-f]{24})/[^/]+"
)


def path_of(shard: Path, format: str, position: int, digest: str, name: str) -> Path:
  return shard / f"{format}-{position}-{digest}/{name}"


def digest_of_file(file: io.BufferedIOBase) -> str:
  """Hashes a file's bytes, in the same way whether it is in a shard or on disk."""
  return hashlib.file_digest(file, "sha256").hexdigest()[:24]


def digest_in(path: os.PathLike[str] | str) -> str | None:
  """Returns the checksum in the path of a photo inside a TFDS shard, or else None."""
  return match["digest"] if (match := _PACKED.fullmatch(os.fspath(path))) else None


def open_binary(path: Path) -> BinaryIO:
  """Opens a photograph that is on disk, in a bucket, or inside a TFDS shard."""
  if not (match := _PACKED.fullmatch(os.fspath(path))):
    return storage.open_binary(path)
  from sgcap_jax.data._io import shards  # It imports TFDS, which inference avoids.

  shard = shards.Shard(Path(match["shard"]), match["format"])
  example = shard.example_at(int(match["position"]))
  content = b"".join(example.feature[FEATURE].bytes_list.value)
  if digest_of_file(io.BytesIO(content)) != match["digest"]:
    raise shard.damaged("it has changed since it was indexed")
  return io.BytesIO(content)
