"""Finds captions by what files hold: in one file, or one for each split or image."""

import collections
import logging
import posixpath
import re
from collections.abc import Iterable

from etils.epath import Path

from sgcap_jax._errors import UserError, some
from sgcap_jax._runtime import storage
from sgcap_jax.data._captions import caption_formats, listing
from sgcap_jax.data._captions.formats import headerless, sidecar, table
from sgcap_jax.data._captions.formats.source import WORKBOOKS, Source
from sgcap_jax.data._io import names, streams
from sgcap_jax.data._store import digests

_log = logging.getLogger(__name__)
Found = tuple[list[Path], dict[Path, str]]  # the files, and each sidecar's photograph
_TABLES = (*table.SUFFIXES, *WORKBOOKS)
_LARGE = 2**22  # bytes of JSON, past which only its ends are looked at
_CAPTION_KEY = re.compile(
  rb'"(?:captions?|caption_str|sentences|report|text)"\s*:|\.(?:jpe?g|png)"\s*:\s*\[?\s*"',
  re.IGNORECASE,
)


def find(root: Path, usual: list[Path]) -> Found:
  """Finds the captions. Only a table goes before `usual`, COCO's or Flickr's files."""
  near = _candidates(listing.nearby(root))
  others = [
    x for x in near if x not in usual and (not usual or x.suffix.lower() in _TABLES)
  ]
  readable = [x for x in others if not listing.is_output(x) and holds_captions(x)]
  named = [x for x in others if _is_called_captions(x) and x not in readable]
  if named and readable and not any(map(_is_called_captions, readable)):
    raise UserError(
      f"{named[0]} is in none of the formats of docs/data.md, unlike "
      f"{some(readable)}. Name one with --config.data.captions=FILE."
    )
  if readable or usual:
    return _choose(root, readable) if readable else usual, {}

  files = listing.everything(root)
  photos, texts = _sidecars(files)
  shallow = (x for x in files if x.count("/") <= listing.DEEPEST and x not in texts)
  anywhere = _candidates(root / x for x in shallow if not names.has_suffix(x))
  if readable := [
    x for x in anywhere if not listing.is_output(x) and holds_captions(x)
  ]:
    return _choose(root, readable), {}
  doubtful = [x for x in anywhere if x in near and _format(x)]
  if texts and (2 * len(texts) >= photos or not doubtful):
    sidecars = {root / text: photo for text, photo in texts.items()}
    if any(map(str.isalpha, "".join(streams.top_lines(next(iter(sidecars)))) or "a")):
      return list(sidecars), sidecars  # A detector's labels are numbers.
  if doubtful:
    return _choose(root, doubtful), {}
  # Reading the likeliest one will say what is wrong with it.
  tables = [x for x in near if x.suffix != ".txt" or "caption" in x.name.lower()]
  return only_one(
    root, named or [x for x in tables if x.suffix != ".json"] or tables
  ), {}


def with_siblings(path: Path, root: Path | None) -> list[Path]:
  """A file, with those of the other splits if it is that of training."""
  if split_of(path, root) != "train":
    return [path]
  return [path, *filter(_format, _siblings(path, root))]


def of_other_splits(paths: list[Path]) -> list[Path]:
  """Files beside these that are named alike, but for a split that they lack."""
  present = {names.parse_split_name(x.stem).split for x in paths} | {None}
  words = [x for x in names.parse_split_name(paths[0].stem).rest if not x.isdecimal()]
  found = []
  for path in listing.inside(paths[0].parent):
    name = names.parse_split_name(path.stem) if path.suffix == paths[0].suffix else None
    if name and name.split not in present and name.split != "train":
      is_alike = [x for x in name.rest if not x.isdecimal()] == words
      found += [path] if is_alike and holds_captions(path) else []
  return found


def split_of(path: Path, root: Path | None) -> str | None:
  if by_name := names.parse_split_name(path.stem).split:
    return by_name
  return found[1] if (found := listing.split_folder_of(path, root)) else None


def holds_captions(path: Path) -> bool:
  kind = _format(path)
  if kind == "headerless" and not _is_called_captions(path):
    return headerless.has_whole_names(Source(path))
  return bool(kind)


def only_one(root: Path, paths: list[Path]) -> list[Path]:
  """Refuses a choice of files. Each is shown as `data.captions` would take it."""
  if len(distinct := _without_copies(paths, root)) > 1:
    raise _several(distinct, root)
  return distinct


def _several(paths: list[Path], root: Path) -> UserError:
  return UserError(
    f"The captions in {root} could be any of {some(paths)}. Name one with "
    "--config.data.captions=FILE."
  )


def _without_copies(paths: list[Path], root: Path) -> list[Path]:
  """Keeps one of the files that have the same bytes and describe the same images."""

  def rank(path: Path) -> tuple[bool, int]:
    return not _is_called_captions(path), len(path.parts)

  by_size = collections.defaultdict(list)
  for path in sorted(paths, key=rank):
    by_size[split_of(path, root), path.stat().length].append(path)
  copies = set()
  for alike in (x for x in by_size.values() if len(x) > 1):
    originals: dict[str, Path] = {}
    for path, digest in zip(alike, digests.of_files(alike, None), strict=True):
      original = originals.setdefault(digest, path)
      if original != path and not _have_own_photos(original, path, root):
        _log.info("%s is a copy of %s, and is not read.", path, original)
        copies.add(path)
  return [path for path in paths if path not in copies]


def _have_own_photos(first: Path, second: Path, root: Path) -> bool:
  """Whether they are like `cats/metadata.csv` and `dogs/metadata.csv`."""
  folders = {first.parent, second.parent}
  if len(folders) == 1 or _family(first, root) != _family(second, root):
    return False
  return all(any(map(names.has_suffix, listing.everything(x, 1))) for x in folders)


def _siblings(path: Path, root: Path | None) -> list[Path]:
  """The files whose paths differ from this one's only in their split."""
  folders = [path.parent]
  if found := listing.split_folder_of(path, root):
    above, below = found[0].parent, path.parent.relative_to(found[0])
    folders = [above / name / below for name in listing.splits_inside(above)]
  beside = (x for folder in folders for x in listing.inside(folder))
  alike = (x for x in beside if x.suffix == path.suffix and x != path)
  return [x for x in _candidates(alike) if _family(x, root) == _family(path, root)]


def _choose(root: Path, readable: list[Path]) -> list[Path]:
  readable = _without_copies(readable, root)
  families = _families(readable, root)
  whole = [x for x in families if not split_of(x[0], root)]
  trained = [x for x in families if split_of(x[0], root) == "train"]
  called = [x for x in whole if _is_called_captions(x[0])]
  called = [x for x in called if x[0].suffix.lower() in table.SUFFIXES] or called
  rivals = called or whole + trained * (not whole or len(whole) > 1) or families
  if len(whole) == 1 and not called:
    parts = _parts_of(whole[0][0], readable, root)
    rivals += [x for x in trained if x[0] not in parts]
  if len(rivals) > 1:
    raise _several([family[0] for family in rivals], root)
  chosen = rivals[0]
  if chosen in whole:
    chosen += _parts_of(chosen[0], readable, root)
  else:
    present = {split_of(x, root) for x in chosen}
    parts = _parts_of(chosen[0], readable, root)
    chosen += [x for x in parts if split_of(x, root) not in present]
    if others := [x for x in _siblings(chosen[0], root) if x not in chosen]:
      _log.warning("Found no captions in %s.", some(others))
  if unused := [x for x in readable if x not in chosen]:
    _log.info("These also hold captions, and are not read: %s.", some(unused))
  return chosen


def _parts_of(whole: Path, readable: list[Path], root: Path | None) -> list[Path]:
  """Files such as `test.csv` that repeat or add to `captions.csv`, for one split."""
  subject = names.parse_split_name(whole.stem).subject
  fitting = [
    family
    for family in _families([x for x in readable if split_of(x, root)], root)
    if names.parse_split_name(family[0].stem).subject <= subject
  ]
  by_split: dict[str | None, list[Path]] = {}
  for family in sorted(fitting, key=lambda x: (x[0].suffix != whole.suffix, -len(x))):
    for split in {split_of(x, root) for x in family} - by_split.keys():
      by_split[split] = [x for x in family if split_of(x, root) == split]
  return sorted(path for paths in by_split.values() for path in paths)


def _families(paths: list[Path], root: Path | None) -> list[list[Path]]:
  """Files whose paths differ only in their split, that of training first."""
  found = collections.defaultdict(list)
  for path in sorted(paths, key=lambda x: split_of(x, root) != "train"):
    found[_family(path, root)].append(path)
  return list(found.values())


def _family(path: Path, root: Path | None) -> tuple[object, ...]:
  if not split_of(path, root):
    return path.name, len(listing.folders_of(path, root))  # One may be in each folder.
  folders = (names.parse_split_name(x).rest for x in listing.folders_of(path, root))
  return tuple(folders), names.parse_split_name(path.stem).rest, path.suffix.lower()


def _is_called_captions(path: Path) -> bool:
  return path.stem.lower() == "captions"


def _candidates(paths: Iterable[Path]) -> list[Path]:
  suffixes = caption_formats.suffixes()
  files = [x for x in paths if x.suffix.lower() in suffixes and x.name[0] not in ".~"]
  uncrowded = set(listing.without_crowds(files, lambda path: path.parent))
  return [
    path
    for path in files
    if (path in uncrowded or names.parse_split_name(path.stem).split) and path.is_file()
  ]


def _format(path: Path) -> str | None:
  """A file's format. An unreadable table counts as one, so that it is refused."""
  suffix = path.suffix.lower()
  if suffix == ".json" and (length := path.stat().length) > _LARGE:
    with storage.open_binary(path) as file:
      start = file.read(2**16)
      file.seek(length - 2**16)
      return "JSON" if _CAPTION_KEY.search(start + file.read()) else None
  try:
    return caption_formats.detect(Source(path))
  except UserError:
    is_table = suffix in (*table.SUFFIXES, ".xlsx") and suffix != ".txt"
    return "table" if is_table else None


def _sidecars(files: list[str]) -> tuple[int, dict[str, str]]:
  """The number of photographs, and for each text file the one it is named after."""
  photos = list(filter(names.has_suffix, files))
  by_stem = collections.defaultdict(list)
  for photo in photos:
    by_stem[names.stem(photo).casefold()].append(photo)
  found = {}
  for file in files:
    rest, suffix = posixpath.splitext(file)
    if suffix.lower() in sidecar.SUFFIXES and (
      alike := by_stem[names.stem(rest).casefold()]
    ):
      found[file] = _nearest(file, [x for x in alike if x == rest] or alike)
  return len(photos), found


def _nearest(file: str, photos: list[str]) -> str:
  """The photograph in the file's folder, or else in the most folders of its names."""
  folders = file.split("/")[:-1]

  def nearness(photo: str) -> tuple[bool, int]:
    own = photo.split("/")[:-1]
    return own == folders, len(set(own) & set(folders))

  best = max(map(nearness, photos))
  if len(found := [x for x in photos if nearness(x) == best]) > 1:
    raise UserError(
      f"{file} could be the caption of any of {some(found)}. Put it beside its "
      f"photograph, and call it {posixpath.basename(found[0])}.txt or the like."
    )
  return found[0]
