"""Files on disk or in `gs://`: their names, reads and all-or-nothing writes."""

import contextlib
import functools
import hashlib
import json
import os
import pathlib
import tempfile
import uuid
from collections.abc import Callable, Iterator
from typing import Any

from etils.epath import Path

from sgcap_jax._errors import UserError
from sgcap_jax._runtime import gcs

_MISSHAPEN = (AssertionError, AttributeError, LookupError, TypeError, ValueError)


def absolute(name: str | os.PathLike[str]) -> Path:
  """A path as a user typed it."""
  name = os.fspath(name)
  if gcs.is_remote(name):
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
  return path.stat().mtime if gcs.is_remote(path) else os.path.getmtime(path)


def file_finder() -> Callable[[Path], bool]:
  """`is_file` for many files. A remote folder is listed, and only once."""
  listed = functools.cache(gcs.versions)
  return lambda path: (
    path.name in listed(path.parent) if gcs.is_remote(path) else os.path.isfile(path)
  )


def local(path: Path) -> pathlib.Path:
  """The file or, for libraries that open local ones only, a cached copy of it."""
  if not gcs.is_remote(path):
    return pathlib.Path(path)
  key = hashlib.sha256(f"{path} {gcs.version(path)}".encode()).hexdigest()[:24]
  copy = cache_dir() / "remote" / key / path.name
  if not copy.exists():
    with replacing(Path(copy)) as scratch:
      gcs.download(path, scratch)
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
  is_remote = gcs.is_remote(path)
  folder = pathlib.Path(tempfile.gettempdir() if is_remote else path.parent)
  scratch = folder / f".{uuid.uuid4().hex}.partial{path.suffix}"
  try:
    folder.mkdir(parents=True, exist_ok=True)
    yield scratch
    if is_remote:
      gcs.upload(scratch, path)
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
