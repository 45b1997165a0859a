"""Caches folder listings for the searches for caption, graph and region files."""

import collections
import contextlib
import functools
import math
import os
import re
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from typing import NamedTuple

from etils.epath import Path

from sgcap_jax._errors import UserError
from sgcap_jax._runtime import storage
from sgcap_jax.data._io import names, streams

DEEPEST = 3  # Caption and split files are searched for up to this folder depth.
# If a folder has at least this many files with one suffix, they are assumed to be one
# per image, and so are not opened as caption tables or split lists.
_CROWD = 100
_ANNOTATION_FOLDER = re.compile(
  r"(?:annotation|caption|label|split|list|imageset|meta(?:data)?|main|data)s?|anno?s?"
  r"|flickr_?8k_text|flickr30k_images|.*[-_ ]splits?",
  re.IGNORECASE,
)
_OUTPUT_NAME = re.compile(
  r"(?<![a-z])(?:results?|pred(?:iction)?s?|outputs?|submissions?|generated|hyps?"
  r"|scores?|per_image)(?![a-z])",
  re.IGNORECASE,
)
# A folder with two or more of these files is a training run or an exported model.
_RUN_FILES = {"config.json", "data.json", "metrics.jsonl", "export.json"}


class _Contents(NamedTuple):
  """A folder's entries, kept as strings since making 100,000 `Path`s takes seconds."""

  folders: set[str]
  files: list[str]


def files_under(top: Path) -> list[Path]:
  """Lists every file under a local or `gs://` folder, or just `top` if it is a file."""
  if top.is_file():
    return [top]
  paths = [top / name for name in Listing(top).walk(top, with_hidden=True)]
  return [path for path in paths if storage.is_remote(top) or path.is_file()]


class Place:
  """A user's file or folder, with cached lookups that help to detect its format."""

  def __init__(self, path: Path, ignored: Collection[Path] = ()) -> None:
    self.path, self.is_file, self._ignored = path, path.is_file(), ignored
    self.suffix = path.suffix.lower() if self.is_file else ""

  @functools.cached_property
  def children(self) -> list[Path]:
    paths = storage.children(self.path)
    return [x for x in paths if x.name[0] != "." and x not in self._ignored]

  @functools.cached_property
  def subfolders(self) -> list["Place"]:
    return [Place(x, self._ignored) for x in self.children if not x.suffix]

  def itself_or_children(self) -> list[Path]:
    return [self.path] if self.is_file else self.children

  def named(self, *names: str) -> list[Path]:
    return [x for name in names for x in self.children if x.name == name]

  def ending(self, end: str) -> list[Path]:
    return [x for x in self.children if x.name.lower().endswith(end)]

  def with_keys(self, *keys: str) -> list[Path]:
    """Returns [path] if it is a JSON file whose first entry has these keys, or []."""
    return [self.path] if self._keys.issuperset(keys) else []

  @functools.cached_property
  def _keys(self) -> set[str]:
    with contextlib.suppress(UserError):  # Bad JSON is reported if no format matches.
      return set(streams.first_keys(self.path) if self.suffix == ".json" else ())
    return set()


class Listing:
  """A cached listing of the files under `root`, which reads each folder only once."""

  def __init__(self, root: Path) -> None:
    self.root = root
    self._contents: dict[str, _Contents] = {}

  def walk(
    self, top: Path, depth: float = math.inf, with_hidden: bool = False
  ) -> Iterator[str]:
    """Yields the files up to `depth` folders below `top`, as paths relative to `top`.

    Links are followed, but no folder is entered twice. Hidden files, training runs and
    exported models are left out unless `with_hidden` is set.
    """
    entered, pending = set[str](), [""]
    while pending:
      prefix = pending.pop()
      folder = os.path.join(top, prefix[:-1]) if prefix else os.fspath(top)
      if (real_folder := os.path.realpath(folder)) in entered:
        continue
      entered.add(real_folder)
      folders, files = self._read(folder)
      if prefix and not with_hidden and len(_RUN_FILES.intersection(files)) > 1:
        continue
      yield from (prefix + name for name in files if with_hidden or _is_visible(name))
      if prefix.count("/") < depth:
        inner = sorted(name for name in folders if with_hidden or _is_visible(name))
        pending += [f"{prefix}{name}/" for name in reversed(inner)]

  def files_in(self, folder: Path) -> list[Path]:
    """Lists a folder's visible files, except photographs and their caption files.

    For example, `dog.jpg` and a `dog.txt` beside it are both left out.
    """
    files = filter(_is_visible, self._read(os.fspath(folder)).files)
    parts = [os.path.splitext(name) for name in files]
    photos = {stem for stem, suffix in parts if suffix.lower() in names.PHOTO_SUFFIXES}
    return [
      folder / (stem + suffix)
      for stem, suffix in parts
      if suffix.lower() not in names.PHOTO_SUFFIXES
      and not (suffix == ".txt" and stem in photos)
    ]

  def folders_in(self, folder: Path) -> list[str]:
    return sorted(filter(_is_visible, self._read(os.fspath(folder)).folders))

  @functools.cached_property
  def near_root(self) -> list[Path]:
    """The files in the root and in folders such as `annotations/`."""
    folders = level = [self.root]
    for _ in range(2):
      inner = (folder / name for folder in level for name in self.folders_in(folder))
      level = [folder for folder in inner if _ANNOTATION_FOLDER.fullmatch(folder.name)]
      folders = folders + level
    files = (path for folder in folders for path in self.files_in(folder))
    return [path for path in files if path.suffix or names.split_of_word(path.name)]

  def split_folders_in(self, parent: Path) -> dict[str, str]:
    """Maps the subfolders of `parent` to splits, such as {"val2017": "val"}."""
    folders = self.folders_in(parent)
    return names.splits_of_siblings(x for x in folders if not os.path.splitext(x)[1])

  def split_folder_above(self, path: Path) -> tuple[Path, str] | None:
    """Returns (folder, split) for the outermost folder like `val/` above `path`."""
    parent = self.root
    for name in folders_between(self.root, path):
      if names.parse_split_name(name).split and (
        split := self.split_folders_in(parent).get(name)
      ):
        return parent / name, split
      parent /= name
    return None

  def split_of(self, path: Path) -> str | None:
    """Returns the split named in a file's name, or else in a folder above the file."""
    if split := names.parse_split_name(path.stem).split:
      return split
    return above[1] if (above := self.split_folder_above(path)) else None

  def _read(self, folder: str) -> _Contents:
    if folder not in self._contents:
      if storage.is_remote(folder):
        self._contents |= _read_bucket(folder)
      else:
        _, folders, files = next(os.walk(folder), (folder, [], []))
        self._contents[folder] = _Contents(set(folders), sorted(files))
    return self._contents[folder]


def _read_bucket(top: str) -> dict[str, _Contents]:
  """Lists a `gs://` folder and all the folders below it, with one search."""
  contents = {top: _Contents(set(), [])}
  for path in sorted(map(str, storage.files_under(Path(top)))):
    *folders, name = path.removeprefix(f"{top}/").split("/")
    parent = top
    for folder in folders:
      contents[parent].folders.add(folder)
      contents.setdefault(parent := f"{parent}/{folder}", _Contents(set(), []))
    contents[parent].files.append(name)
  return contents


def without_crowds(
  paths: Iterable[Path], place: Callable[[Path], Hashable] = lambda path: path.parent
) -> list[Path]:
  """Drops every group of 100 or more similar files, which are likely one per image.

  Files are similar if they share a suffix and `place(path)`, by default their folder.
  """
  kinds = {path: (place(path), path.suffix) for path in paths}
  counts = collections.Counter(kinds.values())
  return [path for path, kind in kinds.items() if counts[kind] < _CROWD]


def is_output(path: Path) -> bool:
  """Tells whether a file's name suggests model output, such as `results.json`."""
  return bool(_OUTPUT_NAME.search(path.stem))


def folders_between(root: Path, path: Path) -> tuple[str, ...]:
  """Returns the folder names between `root` and `path`, or () if it is outside."""
  return path.relative_to(root).parts[:-1] if path.is_relative_to(root) else ()


def _is_visible(name: str) -> bool:
  return not name.startswith((".", "~$", "sgcap_", "__MACOSX"))
