"""What `etils.epath` does not offer for `gs://`, by the file system beneath it."""

import functools
import io
import os
import pathlib
from typing import Any

import fsspec
from etils.epath import Path

# Where TensorFlow is installed, as on Colab, etils would reach gs:// through that.
os.environ["EPATH_USE_TF"] = "0"
# With cached listings, a host would not see the files that another has just written.
fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)


def is_remote(path: os.PathLike[str] | str) -> bool:
  return os.fspath(path).startswith("gs://")


@functools.cache
def _bucket() -> Any:
  return fsspec.filesystem("gcs")


def versions(folder: Path) -> dict[str, str]:
  """By name, a mark of each file that changes with its contents. It is one listing."""
  try:
    entries = _bucket().ls(str(folder), detail=True)
  except FileNotFoundError:
    return {}
  files = (entry for entry in entries if entry["type"] == "file")
  return {entry["name"].rpartition("/")[2]: _version(entry) for entry in files}


def version(path: Path) -> str:
  return _version(_bucket().info(str(path)))


def _version(entry: dict[str, Any]) -> str:
  return f"{entry['generation']} {entry['crc32c']}"


def files_under(folder: Path) -> list[Path]:
  return [Path(f"gs://{name}") for name in _bucket().find(str(folder))]


def open_binary(path: Path) -> io.BufferedReader:
  """A local or remote file to read. `epath` may give a GFile, which has no readinto."""
  return _bucket().open(str(path), "rb") if is_remote(path) else open(path, "rb")


def read_range(path: Path, start: int, size: int) -> bytes:
  """Part of a local or remote file. A remote stream would fetch megabytes ahead."""
  if is_remote(path):
    return _bucket().cat_file(str(path), start=start, end=start + size)
  with open(path, "rb") as file:
    file.seek(start)
    return file.read(size)


def upload(source: pathlib.Path, target: Path) -> None:
  """Whole or not at all, whereas closing a stream commits what it has so far."""
  _bucket().put_file(str(source), str(target))


def download(source: Path, target: pathlib.Path) -> None:
  _bucket().get_file(str(source), str(target))
