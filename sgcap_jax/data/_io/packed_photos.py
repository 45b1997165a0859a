"""Gives virtual paths to photographs inside containers, and opens any photograph.

A virtual path, `SHARD/FORMAT-POSITION-HASH/NAME`, does not exist on disk. It holds all
that is needed to read or identify the photograph, so other code treats it as a file.
A position is one or more numbers, joined by `+`.
"""

import hashlib
import io
import os
import re
from collections.abc import Sequence
from typing import BinaryIO

from etils.epath import Path

from sgcap_jax._errors import UserError
from sgcap_jax._runtime import storage
from sgcap_jax.data._io import containers

FEATURE = "image"  # the key of the photograph's bytes in a TFDS example
_PACKED = re.compile(
  r"(?P<shard>.+?)/(?P<format>tfrecord|array_record|parquet|tar|tgz)"
  r"-(?P<position>\d+(?:\+\d+)*)-(?P<digest>[0-9a-f]{24})/.+"
)


def inner_path(format: str, position: Sequence[int], digest: str, name: str) -> str:
  """Returns the part of a virtual path that follows its shard."""
  return f"{format}-{'+'.join(map(str, position))}-{digest}/{name}"


def digest_of_file(file: io.BufferedIOBase) -> str:
  """Hashes a file's bytes, in the same way whether it is in a shard or on disk."""
  return hashlib.file_digest(file, "sha256").hexdigest()[:24]


def digest_in(path: os.PathLike[str] | str) -> str | None:
  """Returns the checksum in the path of a photograph inside a shard, or else None."""
  return match["digest"] if (match := _PACKED.fullmatch(os.fspath(path))) else None


def reading_order(path: Path) -> tuple[str, list[int]]:
  """Returns a key that sorts photographs into the order that is fastest to read.

  Only Parquet files and tars have such an order. All other paths get equal keys.
  """
  match = _PACKED.fullmatch(os.fspath(path))
  if not match or match["format"] not in containers.READERS:
    return "", []
  return match["shard"], _numbers(match)


def open_binary(path: Path) -> BinaryIO:
  """Opens a photograph that is on disk, in a bucket, or inside a shard."""
  if not (match := _PACKED.fullmatch(os.fspath(path))):
    return storage.open_binary(path)
  file, position = Path(match["shard"]), _numbers(match)
  if read := containers.READERS.get(match["format"]):
    content = read(file, *position)
  else:
    from sgcap_jax.data._io import shards  # It imports TFDS, which inference avoids.

    example = shards.Shard(file, match["format"]).example_at(*position)
    content = b"".join(example.feature[FEATURE].bytes_list.value)
  if digest_of_file(io.BytesIO(content)) != match["digest"]:
    raise UserError(f"The shard {file} has changed since it was indexed.")
  return io.BytesIO(content)


def _numbers(match: re.Match[str]) -> list[int]:
  return [int(number) for number in match["position"].split("+")]
