"""Lists the files under a data set's root that may hold its captions or splits."""

import collections
import math
import os
import re
from collections.abc import Callable, Hashable, Iterable, Iterator

from etils.epath import Path

from sgcap_jax._runtime import storage
from sgcap_jax.data._io import names

_USUAL = re.compile(
  r"(?:annotation|caption|label|split|list|imageset|meta(?:data)?|main|data)s?|anno?s?"
  r"|flickr_?8k_text|flickr30k_images|.*[-_ ]splits?",
  re.IGNORECASE,
)
_OUTPUT = re.compile(
  r"(?<![a-z])(?:results?|pred(?:iction)?s?|outputs?|submissions?|generated|hyps?"
  r"|scores?|per_image)(?![a-z])",
  re.IGNORECASE,
)
DEEPEST = 3  # folders below the root, in which captions and lists are looked for
_CROWD = 100  # So many files of one kind are one for each image.
# A workdir or an export has two or more of these.
_RUN = {"config.json", "data.json", "metrics.jsonl", "export.json"}


def inside(folder: Path) -> list[Path]:
  """What is visible in a folder, but for photographs and the text beside each."""
  if storage.is_remote(folder):
    listed = [path.name for path in storage.children(folder)]
  else:  # A path for each of 100,000 photographs would take seconds.
    listed = sorted(os.listdir(folder)) if folder.is_dir() else []
  parts = [os.path.splitext(name) for name in listed if _is_visible(name)]
  photos = {stem for stem, suffix in parts if suffix.lower() in names.PHOTO_SUFFIXES}
  return [
    folder / (stem + suffix)
    for stem, suffix in parts
    if suffix.lower() not in names.PHOTO_SUFFIXES
    and not (suffix == ".txt" and stem in photos)
  ]


def nearby(root: Path) -> list[Path]:
  """The files in the root and in folders such as `annotations/`, photographs aside."""
  found, folders = [], [(root, 0)]
  for folder, depth in folders:
    for path in inside(folder):
      if depth < 2 and _USUAL.fullmatch(path.name) and path.is_dir():
        folders.append((path, depth + 1))
      elif path.suffix or names.split_of_word(path.name):
        found.append(path)
  return found


def around(root: Path, captions: list[Path]) -> set[Path]:
  """The files that are `nearby` or beside the captions, but for the captions."""
  beside = inside(captions[0].parent) if len(captions) < 4 else []
  return {*nearby(root), *beside} - set(captions)


def everything(root: Path, depth: float = math.inf) -> list[str]:
  """The files down to `depth` folders, as paths from the root. Runs are left out."""
  if not storage.is_remote(root):
    return list(_walk(os.fspath(root), depth))
  files = (str(x).removeprefix(f"{root}/") for x in storage.files_under(root))
  shallow = (x for x in files if x.count("/") <= depth)
  return [x for x in shallow if all(map(_is_visible, x.split("/")))]


def without_crowds(
  paths: Iterable[Path], place_of: Callable[[Path], Hashable]
) -> list[Path]:
  """Leaves out the files of a suffix of which one place has one for each image."""
  kinds = {path: (place_of(path), path.suffix) for path in paths}
  counts = collections.Counter(kinds.values())
  return [path for path, kind in kinds.items() if counts[kind] < _CROWD]


def is_output(path: Path) -> bool:
  """Whether it is named as a model's captions are, rather than people's."""
  return bool(_OUTPUT.search(path.stem))


def folders_of(path: Path, root: Path | None) -> list[str]:
  """The folders between the root and the file."""
  return (
    list(path.relative_to(root).parts[:-1])
    if root and path.is_relative_to(root)
    else []
  )


def splits_inside(folder: Path) -> dict[str, str]:
  """The splits of the folders in this one, by their names."""
  named = (
    x for x in inside(folder) if not x.suffix and names.parse_split_name(x.name).split
  )
  return names.splits_of_siblings(path.name for path in named if path.is_dir())


def split_folder_of(path: Path, root: Path | None) -> tuple[Path, str] | None:
  """The outermost folder under the root that holds the file and names a split."""
  depth = len(folders_of(path, root))
  for folder in list(path.parents)[:depth][::-1]:
    if names.parse_split_name(folder.name).split and (
      split := splits_inside(folder.parent).get(folder.name)
    ):
      return folder, split
  return None


def split_folders(root: Path) -> dict[str, list[str]]:
  """The folders named after each split, in the root or in `images/`."""
  found: dict[str, list[str]] = collections.defaultdict(list)
  for top in (root, root / "images"):
    for folder, split in splits_inside(top).items():
      name = (top / folder).relative_to(root).as_posix()
      found[split] += [name, f"{name}/images"]
  return found


def _walk(root: str, depth: float) -> Iterator[str]:
  seen = set()
  for folder, inner, own in os.walk(root, followlinks=True):
    real = os.path.realpath(folder)
    if real in seen or (folder != root and len(_RUN.intersection(own)) > 1):
      inner.clear()
      continue
    seen.add(real)
    above = (os.path.relpath(folder, root).replace(os.sep, "/") + "/").removeprefix(
      "./"
    )
    inner[:] = sorted(filter(_is_visible, inner)) if above.count("/") < depth else []
    yield from (above + x for x in sorted(filter(_is_visible, own)))


def _is_visible(name: str) -> bool:
  return not name.startswith((".", "~$", "sgcap_", "__MACOSX"))
