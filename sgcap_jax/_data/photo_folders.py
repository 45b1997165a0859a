"""Lists the photographs in a folder."""

import os
from collections.abc import Iterable

from etils.epath import Path

from sgcap_jax import _files, _remote
from sgcap_jax._data import names

DRAWING = ".graph.png"  # The ending of our own pictures.


def is_photo(path: Path) -> bool:
  """By its name. Hidden files, such as macOS's `._` companions, are not."""
  return path.suffix.lower() in names.PHOTO_SUFFIXES and not path.name.startswith(".")


def expand(path: Path) -> list[Path]:
  """The photographs in a folder and its visible subfolders; failing those, the path.

  A subfolder that cannot be read is listed itself.
  """
  if _remote.is_remote(path):
    listed = (x for x in _remote.files_under(path) if not x.name.endswith(DRAWING))
    visible = (x for x in listed if "/." not in str(x).removeprefix(str(path)))
    return list(filter(is_photo, visible)) or [path]
  found: list[Path] = []
  seen = set()
  walk = os.walk(
    path, onerror=lambda error: found.append(Path(error.filename)), followlinks=True
  )
  for folder, inner, own in walk:
    if (real := os.path.realpath(folder)) in seen:
      inner.clear()
      continue
    seen.add(real)
    inner[:] = sorted(name for name in inner if not name.startswith("."))
    files = (Path(folder, name) for name in sorted(own) if not name.endswith(DRAWING))
    found += filter(is_photo, files)
  return found or [path]


def by_stem(folders: Iterable[Path]) -> dict[str, Path]:
  paths = (path for folder in folders for path in _files.children(folder))
  return {path.stem: path for path in paths if is_photo(path)}
