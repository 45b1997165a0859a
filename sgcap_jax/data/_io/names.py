"""Parses and normalises image names and split names, from table cells and paths."""

import collections
import functools
import posixpath
import re
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Generic, NamedTuple, TypeVar

from etils.epath import Path

T = TypeVar("T")
# Formats that Pillow may not support are included, so that such a photograph causes an
# error instead of being silently ignored.
PHOTO_SUFFIXES = {
  *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".gif", ".bmp"),
  *(".tif", ".tiff", ".jp2", ".ppm", ".pgm", ".mpo", ".heic", ".heif", ".jxl"),
}
PHOTO_SUFFIX = f"(?:{'|'.join(map(re.escape, sorted(PHOTO_SUFFIXES)))})"  # a pattern
RAW_SUFFIXES = {
  *(".dng", ".cr2", ".cr3", ".crw", ".nef", ".nrw", ".arw", ".sr2", ".srf", ".raf"),
  *(".orf", ".rw2", ".rwl", ".raw", ".pef", ".srw", ".x3f", ".3fr", ".fff", ".iiq"),
  *(".erf", ".kdc", ".dcr", ".mef", ".mos", ".mrw", ".gpr"),
}
DOWNLOAD_FIRST = (
  "The photographs must be downloaded first, since sgcap_jax fetches none. img2dataset "
  "does that, and its tars, Parquet files and folders are read as they are."
)
_TSV_NAME = re.compile(r"[^.].*\.tsv(\.\d+)?", re.IGNORECASE)
_NUMBER = re.compile(r"([0-9]+)(?:\.0+)?")
_COCO_STEM = re.compile(r"(?:coco_\w+_)?([0-9]{12})", re.IGNORECASE)


def canonical_id(text: str) -> str:
  """Normalises an id, so that "42", "42.0" and "000042" are equal."""
  text = unicodedata.normalize("NFC", text.strip())
  return (match[1].lstrip("0") or "0") if (match := _NUMBER.fullmatch(text)) else text


def clean_path(name: str) -> str:
  """Normalises a path's separators and Unicode form, which vary between systems."""
  name = unicodedata.normalize("NFC", name.strip()).replace("\\", "/")
  return name if "://" in name else posixpath.normpath(name)


def without_suffix(name: str) -> str:
  rest, suffix = posixpath.splitext(clean_path(name))
  return rest if suffix.lower() in PHOTO_SUFFIXES else rest + suffix


def has_suffix(name: str) -> bool:
  """Tells whether a name ends with a photograph's suffix."""
  return without_suffix(name) != clean_path(name)


def is_tsv(path: Path) -> bool:
  """Tells whether a file is a TSV, or a numbered part of one such as `a.tsv.0`."""
  return bool(_TSV_NAME.fullmatch(path.name))


def stem(name: str) -> str:
  return posixpath.basename(without_suffix(name))


def id_of_photo(name: str) -> str:
  """Derives an image id from a photograph's path: `cats/a.jpg` gives "cats/a"."""
  return canonical_id(without_suffix(name))


def coco_id(name: str) -> str | None:
  """Returns the id in a name like `COCO_val2014_000000000042.jpg`, or else None."""
  return canonical_id(match[1]) if (match := _COCO_STEM.fullmatch(stem(name))) else None


class ByPath(Generic[T]):
  """Looks up items by path, ignoring letter case and differing leading folders."""

  def __init__(self, items: Iterable[tuple[str, T]]) -> None:
    self._by_ending: dict[tuple[str, ...], list[T]] = collections.defaultdict(list)
    self._folders: set[str] = set()
    for path, item in items:
      *folders, name = _parts(path)
      self._folders.update(folders)
      for last in {name, id_of_photo(name)}:
        parts = ("/", *folders, last)
        for start in range(len(parts)):
          self._by_ending[parts[start:]].append(item)

  def named(self, name: str) -> list[T]:
    """Finds the items whose path ends with `name`, or else is a suffix of `name`."""
    *folders, last = _parts(name)
    parts = (*folders, canonical_id(last))
    keys = [("/", *parts), parts]
    # Strip only unknown leading folders: if cats/ exists, cats/1.jpg is not ./1.jpg.
    cuts = (i for i, folder in enumerate(folders, 1) if folder not in self._folders)
    keys += [("/", *parts[i:]) for i in cuts]
    # COCO file names match in any folder, since users often merge or rename val2014/.
    keys += [parts[-1:]] if coco_id(name) else []
    return next(filter(None, map(self._by_ending.get, keys)), [])


def _parts(name: str) -> list[str]:
  return clean_path(name).casefold().lstrip("/").split("/")


_SPELLINGS = {
  "train": "train|training|trn|restval|trainval",
  "val": (
    "val|valid|validate|validation|validating|dev|devel|development|eval|evaluation"
  ),
  "test": "test|testing|tst|holdout",
}
# These generic words in a file name do not identify a particular data set.
_FILLER = (
  r"\d+|(?:set|subset|split|list|data|dataset|metadata|image|img|photo|picture|file"
  r"|filename|name|id|idx|caption|annotation|label|text)s?"
)
_SHARD = re.compile(r"\d+-of-\d+|(?<![a-z])(?:part|shard)[-_ ]?\d+", re.IGNORECASE)
_WORD = re.compile(r"\d+|[^\W\d_]+")
_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])")


class SplitName(NamedTuple):
  """A file or folder name, parsed into the split that it mentions and other words.

  For example, `birds_dev` has `split="val"` and `rest=("birds",)`.
  """

  split: str | None
  rest: tuple[str, ...]

  @property
  def subject(self) -> frozenset[str]:
    """The words that identify the data set, like "birds" but not "images" or "2017"."""
    return frozenset(word for word in self.rest if not re.fullmatch(_FILLER, word))

  @property
  def is_bare(self) -> bool:
    """Whether the name is only a split, as `val2017` is and `train_station` is not."""
    return bool(self.split) and not self.subject


@functools.lru_cache(2**12)
def parse_split_name(text: str) -> SplitName:
  splits = set()
  rest: list[str] = []
  for word in _WORD.findall(_HUMP.sub(" ", _SHARD.sub("", text)).lower()):
    for split, spelling in _SPELLINGS.items():
      if match := re.fullmatch(f"(?:{spelling})({_FILLER})?", word):
        splits.add(split)
        rest += filter(None, [match[1]])
        break
    else:
      rest.append(word)
  splits = {"train"} if splits == {"train", "val"} else splits
  return SplitName(splits.pop() if len(splits) == 1 else None, tuple(rest))


def split_of_word(text: str) -> str | None:
  """Returns the split if `text` is only a split's name ("dev" gives "val"), or None."""
  return name.split if (name := parse_split_name(text)).is_bare else None


def split_of_file(name: str) -> SplitName:
  """Parses the split in a file name such as `train.txt` or `images.train`."""
  stem, suffix = posixpath.splitext(name)
  return parse_split_name(name if split_of_word(suffix) else stem)


def splits_of_siblings(folders: Iterable[str]) -> dict[str, str]:
  """Maps the names of sibling folders to the splits that they stand for.

  `val` always counts as a split. A longer name such as `birds_val` counts only if a
  matching folder such as `birds_train` exists, so `train_station` alone is left out.
  """
  named = {
    folder: name for folder in folders if (name := parse_split_name(folder)).split
  }
  alike = collections.Counter(name.rest for name in set(named.values()))
  return {
    folder: name.split
    for folder, name in named.items()
    if name.split and (name.is_bare or alike[name.rest] > 1)
  }


def splits_inside_words(stems: Iterable[str]) -> dict[str, SplitName]:
  """Finds split names inside file stems that have no separator, such as `catsval`.

  A stem counts only if a matching stem, such as `catstest`, names another split.
  """
  by_rest: dict[tuple[str, str], dict[str, str]] = collections.defaultdict(dict)
  for stem in sorted(x for x in stems if not parse_split_name(x).split):
    for split, spellings in _SPELLINGS.items():
      for spelling in spellings.split("|"):
        before, word, after = stem.lower().rpartition(spelling)
        if word:
          by_rest[before, after][stem] = split
  return {
    stem: SplitName(split, rest)
    for rest, splits in by_rest.items()
    if len(set(splits.values())) > 1
    for stem, split in splits.items()
  }


def splits_of_paths(paths: Mapping[str, str]) -> dict[str, str | None]:
  """Maps each key of `paths` to the split that a folder in its path names, or None.

  The outermost such folder wins, so `test/train/a.jpg` gives "test".
  """
  folders = {key: path.split("/")[:-1] for key, path in paths.items()}
  splits = splits_of_siblings({name for parts in folders.values() for name in parts})
  return {
    key: next(filter(None, map(splits.get, parts)), None)
    for key, parts in folders.items()
  }
