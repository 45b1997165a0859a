"""Files on disk or in `gs://`: their names, reads and all-or-nothing writes."""

import contextlib
import functools
import hashlib
import io
import json
import os
import pathlib
import tempfile
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import fsspec
from etils.epath import Path

from sgcap_jax._errors import UserError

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


_MISSHAPEN = (AssertionError, AttributeError, LookupError, TypeError, ValueError)


def absolute(name: str | os.PathLike[str]) -> Path:
  """A path as a user typed it."""
  name = os.fspath(name)
  if is_remote(name):
    return Path(name)
  if "://" in name:
    raise UserError(f"{name} is neither in a local or mounted folder nor in gs://.")
  return Path(pathlib.Path(name).expanduser().resolve())


def cache_dir() -> pathlib.Path:
  """For what this machine can make or fetch again."""
  home = pathlib.Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
  return home / "sgcap_jax"


def children(folder: Path) -> list[Path]:
  """In order, and none if it is no folder. `glob` would misread a [ in its name."""
  found = folder.iterdir() if folder.is_dir() else ()
  return sorted(found, key=lambda path: path.name)  # Paths compare slowly.


def modified(path: Path) -> float:
  """`epath` rounds to seconds."""
  return path.stat().mtime if is_remote(path) else os.path.getmtime(path)


def file_finder() -> Callable[[Path], bool]:
  """`is_file` for many files. A remote folder is listed, and only once."""
  listed = functools.cache(versions)
  return lambda path: (
    path.name in listed(path.parent) if is_remote(path) else os.path.isfile(path)
  )


def local(path: Path) -> pathlib.Path:
  """The file or, for libraries that open local ones only, a cached copy of it."""
  if not is_remote(path):
    return pathlib.Path(path)
  key = hashlib.sha256(f"{path} {version(path)}".encode()).hexdigest()[:24]
  copy = cache_dir() / "remote" / key / path.name
  if not copy.exists():
    with replacing(Path(copy)) as scratch:
      download(path, scratch)
  return copy


def read_json(path: Path) -> Any:
  try:
    return json.loads(path.read_bytes())
  except OSError as error:
    raise UserError(f"Cannot read {path}: {_reason(error)}.") from error
  except RecursionError as error:
    raise UserError(f"{path} is nested too deeply.") from error
  except ValueError as error:
    raise UserError(f"{path} is not one JSON value in Unicode: {error}.") from error


@contextlib.contextmanager
def parsing(file: Path, *kinds: type[Exception]) -> Iterator[None]:
  """Names a file of ours whose contents are not of the shape that the block expects."""
  kinds += _MISSHAPEN
  try:
    yield
  except UserError:
    raise
  except kinds as error:
    raise UserError(
      f"{file} is not as a run wrote it. Restore it from a copy."
    ) from error


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[pathlib.Path]:
  """Yields a local scratch file, which becomes `path` if the block succeeds."""
  in_bucket = is_remote(path)
  folder = pathlib.Path(tempfile.gettempdir() if in_bucket else path.parent)
  scratch = folder / f".{uuid.uuid4().hex}.partial{path.suffix}"
  try:
    folder.mkdir(parents=True, exist_ok=True)
    yield scratch
    if in_bucket:
      upload(scratch, path)
    else:
      with scratch.open("ab") as file:
        os.fsync(file.fileno())  # Or a power cut could leave the name without its data.
      scratch.replace(path)
  except OSError as error:
    raise UserError(f"Cannot write {path}: {_reason(error)}.") from error
  finally:
    with contextlib.suppress(OSError):
      scratch.unlink()


def write_json(path: Path, value: Any, indent: int | None = 1) -> None:
  write_text(path, json_text(value, indent))


def json_text(value: Any, indent: int | None = 1) -> str:
  return json.dumps(value, indent=indent, allow_nan=False) + "\n"


def write_text(path: Path, text: str) -> None:
  with replacing(path) as scratch:
    scratch.write_text(text, "utf-8")


def _reason(error: OSError) -> str:
  return error.strerror or f"{type(error).__name__}: {error}"
