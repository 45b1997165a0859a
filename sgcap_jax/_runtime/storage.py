"""Lists, reads and atomically writes files, on disk or in `gs://`."""

import contextlib
import functools
import hashlib
import io
import json
import os
import pathlib
import tempfile
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import fsspec
from etils.epath import Path

from sgcap_jax._errors import UserError
from sgcap_jax._runtime import file_versions

# Stop etils from reaching gs:// through TensorFlow, where that is installed (Colab).
os.environ["EPATH_USE_TF"] = "0"
# With cached listings, a host would not see the files that another has just written.
fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)


def is_remote(path: os.PathLike[str] | str) -> bool:
  return os.fspath(path).startswith("gs://")


def absolute(name: str | os.PathLike[str]) -> Path:
  """Makes a user's path absolute and expands ~, but leaves a gs:// path as it is."""
  name = os.fspath(name)
  if is_remote(name):
    return Path(name)
  if "://" in name:
    raise UserError(f"{name} is neither in a local or mounted folder nor in gs://.")
  return Path(file_versions.resolve(name))


def cache_dir() -> pathlib.Path:
  """Returns the package's cache folder, by default `~/.cache/sgcap_jax`."""
  home = pathlib.Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
  return home / "sgcap_jax"


@functools.cache
def _bucket() -> fsspec.AbstractFileSystem:
  return fsspec.filesystem("gcs")


def versions(folder: Path) -> dict[str, str]:
  """Maps each file name in a gs:// folder to a string that changes with the file."""
  try:
    entries = _bucket().ls(str(folder), detail=True)
  except FileNotFoundError:
    return {}
  files = (entry for entry in entries if entry["type"] == "file")
  return {entry["name"].rpartition("/")[2]: _version(entry) for entry in files}


def _version(entry: Mapping[str, object]) -> str:
  return f"{entry['generation']} {entry['crc32c']}"


def files_under(folder: Path) -> list[Path]:
  """Lists the files in a remote folder and in all its subfolders."""
  return [Path(f"gs://{name}") for name in _bucket().find(str(folder))]


def open_binary(path: Path) -> io.BufferedReader:
  """Opens a local or remote file to read bytes.

  It avoids `epath`'s `open`, whose file objects may lack the method `readinto`.
  """
  return _bucket().open(str(path), "rb") if is_remote(path) else open(path, "rb")


def read_range(path: Path, start: int, size: int) -> bytes:
  """Reads `size` bytes from `start`, without a remote stream's large read-ahead."""
  if is_remote(path):
    return _bucket().cat_file(str(path), start=start, end=start + size)
  with open(path, "rb") as file:
    file.seek(start)
    return file.read(size)


def children(folder: Path) -> list[Path]:
  """Lists a folder in order of name, or returns [] if there is no such folder."""
  paths = folder.iterdir() if folder.is_dir() else ()  # `glob` misreads a [ in a name.
  return sorted(paths, key=lambda path: path.name)  # Names compare faster than paths.


def modified(path: Path) -> float:
  """Returns a file's modification time, with the fraction that `epath` rounds off."""
  return path.stat().mtime if is_remote(path) else os.path.getmtime(path)


def file_finder() -> Callable[[Path], bool]:
  """Returns a fast `is_file` function, which lists each gs:// folder only once."""
  listed = functools.cache(versions)
  return lambda path: (
    path.name in listed(path.parent) if is_remote(path) else os.path.isfile(path)
  )


def local(path: Path) -> pathlib.Path:
  """Returns a local path to a file. A remote one is downloaded into the cache."""
  if not is_remote(path):
    return pathlib.Path(path)
  version = _version(_bucket().info(str(path)))
  key = hashlib.sha256(f"{path} {version}".encode()).hexdigest()[:24]
  copy = cache_dir() / "remote" / key / path.name
  if not copy.exists():
    with replacing(Path(copy)) as scratch:
      _bucket().get_file(str(path), str(scratch))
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
  """Turns errors from parsing `file` into a `UserError` that says it is damaged.

  It catches `kinds`, and errors that malformed contents cause, such as `KeyError`.
  """
  kinds += (AssertionError, AttributeError, LookupError, TypeError, ValueError)
  try:
    yield
  except UserError:
    raise
  except kinds as error:
    raise UserError(
      f"{file} is not as a run wrote it. Restore it from a copy."
    ) from error


@contextlib.contextmanager
def parsing_json(file: Path) -> Iterator[Any]:
  """Yields a JSON file's contents. Errors in the block are reported as a bad file."""
  with parsing(file):
    yield read_json(file)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[pathlib.Path]:
  """Yields a temporary file, which atomically replaces `path` if the block succeeds."""
  in_bucket = is_remote(path)
  folder = pathlib.Path(tempfile.gettempdir() if in_bucket else path.parent)
  scratch = folder / f".{uuid.uuid4().hex}.partial{path.suffix}"
  try:
    folder.mkdir(parents=True, exist_ok=True)
    yield scratch
    if in_bucket:
      # An upload is atomic, whereas an interrupted stream would leave a partial file.
      _bucket().put_file(str(scratch), str(path))
    else:
      with scratch.open("ab") as file:
        os.fsync(file.fileno())  # Otherwise a power cut could leave an empty file.
      scratch.replace(path)
  except OSError as error:
    raise UserError(f"Cannot write {path}: {_reason(error)}.") from error
  finally:
    with contextlib.suppress(OSError):
      scratch.unlink()


def write_json(path: Path, value: object, indent: int | None = 1) -> None:
  write_text(path, json_text(value, indent))


def json_text(value: object, indent: int | None = 1) -> str:
  return json.dumps(value, indent=indent, allow_nan=False) + "\n"


def write_text(path: Path, text: str) -> None:
  write_bytes(path, text.encode())


def write_bytes(path: Path, contents: bytes) -> None:
  with replacing(path) as scratch:
    scratch.write_bytes(contents)


def _reason(error: OSError) -> str:
  return error.strerror or f"{type(error).__name__}: {error}"
