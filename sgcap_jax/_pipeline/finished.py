"""Remembers that a `train` command has finished, so that its repeat needs no JAX.

A note in the cache holds what the command printed, and a hash of the versions of all
that it read: the data, the networks, the workdir and the code. If anything differs, the
command runs as usual, and its own checks say what has changed.
"""

import contextlib
import functools
import hashlib
import itertools
import json
import os
import sys
import time
from argparse import Namespace
from collections.abc import Collection, Iterable, Iterator

from etils.epath import Path

from sgcap_jax._errors import UserError
from sgcap_jax._pipeline.config import config_files
from sgcap_jax._runtime import file_versions, storage

_VARIABLES = ("TFDS_", "HF_", "JAX_")  # These choose the data, networks and devices.
_MOST_FILES = 10**6  # Under a larger folder, the usual checks are quicker.
_MOST_NOTES = 100
Versions = dict[str, list[int] | None]  # by path; None for a missing file


class Note:
  """The note of one `train` command line, given its flags."""

  def __init__(self, flags: Namespace) -> None:
    self._flags = flags
    variables = {k: x for k, x in os.environ.items() if k.startswith(_VARIABLES)}
    context = os.getcwd(), sys.path, sys.stdout.isatty(), variables
    self._file = Path(storage.cache_dir(), "finished", _hash([vars(flags), context]))

  def printed(self) -> list[str] | None:
    """Returns what the command printed when it ended, if nothing has changed since."""
    with (
      contextlib.suppress(UserError, OSError),
      storage.parsing_json(self._file) as note,
    ):
      versions = _versions(note["files"], note["folders"])
      places = {name: file_versions.resolve(name) for name in note["typed"]}
      if note["hash"] == _hash([self._config, places, versions, note["lines"]]):
        return note["lines"]
    return None

  @contextlib.contextmanager
  def watching(self) -> Iterator[None]:
    """Notes the config, and the files that the job in the block depends on."""
    self._began, _ = time.time_ns(), self._config
    with file_versions.watching() as self._watched:
      yield

  def save(
    self, lines: list[str], inputs: Collection[str], workdir: str, data_dir: str
  ) -> None:
    """Saves the note, unless the job's inputs are remote or changed while it ran.

    Args:
      lines: what the command printed.
      inputs: the files, folders and networks that the config names.
      workdir: the run's folder.
      data_dir: the folder of prepared data, which the job also writes to.
    """
    read, typed = self._watched
    if any(map(storage.is_remote, (*read, *inputs, workdir, data_dir))):
      return
    inputs = [x for x in inputs if os.path.isabs(x)]  # The others are on Hugging Face.
    modules = (getattr(x, "__dict__", {}) for x in [*sys.modules.values()])
    code = {x["__file__"] for x in modules if isinstance(x.get("__file__"), str)}
    folders = [x for x in (workdir, *inputs) if os.path.isdir(x)]
    others = [x for x in (*read, *inputs) if not _nearest(x, folders)]
    # A file's folder changes when another is put beside it, such as a list of a split.
    files = sorted({*others, *map(os.path.dirname, others), *code})

    def is_written_by_job(name: str) -> bool:
      place = _nearest(name, (*inputs, workdir, data_dir))
      return place not in (None, *inputs) and name not in code

    with contextlib.suppress(UserError, OSError):
      versions = _versions(files, folders)
      if all(map(is_written_by_job, _changed_after(self._began, versions))):
        note = dict(files=files, folders=folders, typed=[*typed], lines=lines)
        digest = _hash([self._config, typed, versions, lines])
        storage.write_json(self._file, note | {"hash": digest}, indent=None)
        notes = sorted(storage.children(self._file.parent), key=storage.modified)
        for old in notes[:-_MOST_NOTES]:
          old.unlink()

  @functools.cached_property
  def _config(self) -> object:
    if config_files.is_stored(name := self._flags.config):
      return storage.read_json(storage.absolute(name))
    return config_files.run(name).to_dict()


def _versions(files: Iterable[str], folders: Iterable[str]) -> Versions:
  """Returns the versions of `files`, and of everything under `folders`."""
  names = [*files, *itertools.islice(_everything_in(folders), _MOST_FILES)]
  if len(names) >= _MOST_FILES:
    raise UserError(f"The run depends on more than {_MOST_FILES:,} files.")
  versions: Versions = dict.fromkeys(names)
  for name in names:
    with contextlib.suppress(OSError):
      versions[name] = file_versions.of(name)
  return versions


def _everything_in(folders: Iterable[str]) -> Iterator[str]:
  """Yields the folders and all under them. It follows links, but enters none twice."""
  entered = set()
  for top in folders:
    for folder, inner, files in os.walk(top, followlinks=True):
      if (real_folder := os.path.realpath(folder)) in entered:
        inner.clear()
        files = []
      entered.add(real_folder)
      inner.sort()
      yield from (folder, *(os.path.join(folder, name) for name in files))


def _changed_after(time_ns: int, versions: Versions) -> Iterator[str]:
  return (name for name, x in versions.items() if x and x[-1] >= time_ns)


def _nearest(name: str, places: Iterable[str]) -> str | None:
  """Returns the innermost of `places` that is `name` or holds it, if any does."""
  holding = (place for place in places if f"{name}/".startswith(f"{place}/"))
  return max(holding, key=len, default=None)


def _hash(value: object) -> str:
  text = json.dumps(value, sort_keys=True, default=repr)
  return hashlib.sha256(text.encode()).hexdigest()[:24]
