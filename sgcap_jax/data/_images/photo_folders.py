"""Lists the photographs in a folder."""

import os
from collections.abc import Iterable

from etils.epath import Path

from sgcap_jax._runtime import gcs, storage
from sgcap_jax.data._datasets import tfds_coco
from sgcap_jax.data._io import names

DRAWING = (".graph.png", ".graph.svg")  # The endings of our own pictures.
# A photograph's name is never matched to these, which often lie beside its JPEG.
_OTHER_PICTURES = names.RAW_SUFFIXES | {
  *(".hif", ".pnm", ".pbm", ".tga", ".psd", ".j2k", ".dcm", ".exr", ".hdr", ".svg"),
}


def is_photo(path: Path) -> bool:
  """Whether it is named as a photograph. Hidden files, such as macOS's, are not."""
  return path.suffix.lower() in names.PHOTO_SUFFIXES and not path.name.startswith(".")


def _is_picture(path: Path) -> bool:
  is_other = path.suffix.lower() in _OTHER_PICTURES and not path.name.startswith(".")
  return is_other or is_photo(path)


def expand(path: Path) -> list[Path]:
  """The pictures in a folder and its visible subfolders; failing those, the path.

  Raw files are listed, and so is a subfolder that cannot be read, to get an error each.
  """
  if gcs.is_remote(path):
    listed = (x for x in gcs.files_under(path) if not x.name.endswith(DRAWING))
    visible = (x for x in listed if "/." not in str(x).removeprefix(str(path)))
    return list(filter(_is_picture, visible)) or [path]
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
    found += filter(_is_picture, files)
  return found or [path]


def by_stem(folders: Iterable[Path]) -> dict[str, list[Path]]:
  """The photographs in these folders, with any in TFDS's shards there, by stem."""
  photos: dict[str, list[Path]] = {}
  for folder in dict.fromkeys(folders):
    for path in filter(
      is_photo, [*tfds_coco.photos(folder), *storage.children(folder)]
    ):
      photos.setdefault(path.stem, []).append(path)
  return photos
