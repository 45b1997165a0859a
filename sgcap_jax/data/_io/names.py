"""The ways in which images and splits are named, in cells and in paths."""

import collections
import functools
import posixpath
import re
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")
# With those that Pillow may not open, which then get an error and are not passed over.
PHOTO_SUFFIXES = {
  *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".gif", ".bmp"),
  *(".tif", ".tiff", ".jp2", ".ppm", ".pgm", ".mpo", ".heic", ".heif", ".jxl"),
}
RAW_SUFFIXES = {
  *(".dng", ".cr2", ".cr3", ".crw", ".nef", ".nrw", ".arw", ".sr2", ".srf", ".raf"),
  *(".orf", ".rw2", ".rwl", ".raw", ".pef", ".srw", ".x3f", ".3fr", ".fff", ".iiq"),
  *(".erf", ".kdc", ".dcr", ".mef", ".mos", ".mrw", ".gpr"),
}
_NUMBER = re.compile(r"([0-9]+)(?:\.0+)?")
_COCO_STEM = re.compile(r"(?:coco_\w+_)?([0-9]{12})", re.IGNORECASE)


def canonical_id(text: str) -> str:
  text = unicodedata.normalize("NFC", text.strip())
  return (match[1].lstrip("0") or "0") if (match := _NUMBER.fullmatch(text)) else text


def clean_path(name: str) -> str:
  """A path in one spelling, however Windows or macOS spells it."""
  name = unicodedata.normalize("NFC", name.strip()).replace("\\", "/")
  return name if "://" in name else posixpath.normpath(name)


def without_suffix(name: str) -> str:
  rest, suffix = posixpath.splitext(clean_path(name))
  return rest if suffix.lower() in PHOTO_SUFFIXES else rest + suffix


def has_suffix(name: str) -> bool:
  """Whether it ends as a photograph's does."""
  return without_suffix(name) != clean_path(name)


def stem(name: str) -> str:
  return posixpath.basename(without_suffix(name))


def id_of_photo(name: str) -> str:
  return canonical_id(without_suffix(name))


def coco_id(name: str) -> str | None:
  """The COCO id of a photograph that has one of COCO's names."""
  return canonical_id(match[1]) if (match := _COCO_STEM.fullmatch(stem(name))) else None


class ByPath(Generic[T]):
  """Finds things by a path that is spelled otherwise, or has more or fewer folders."""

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
    """The things whose path ends with the name, or else whose path ends the name."""
    *folders, last = _parts(name)
    parts = (*folders, canonical_id(last))
    keys = [("/", *parts), parts]
    # Where there is a folder cats/, a missing cats/1.jpg is not the 1.jpg above it.
    cuts = (i for i, folder in enumerate(folders, 1) if folder not in self._folders)
    keys += [("/", *parts[i:]) for i in cuts]
    # Karpathy's val2014/ may have been merged into a folder of another name.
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
# Words that say nothing about which data set a name is of.
_FILLER = (
  r"\d+|(?:set|subset|split|list|data|dataset|metadata|image|img|photo|picture|file"
  r"|filename|name|id|idx|caption|annotation|label|text)s?"
)
_SHARD = re.compile(r"\d+-of-\d+|(?<![a-z])(?:part|shard)[-_ ]?\d+", re.IGNORECASE)
_WORD = re.compile(r"\d+|[^\W\d_]+")
_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])")


class SplitName(NamedTuple):
  """A parsed name: `Flickr_8k.devImages` is val, with the rest `flickr 8 k images`."""

  split: str | None
  rest: tuple[str, ...]

  @property
  def subject(self) -> frozenset[str]:
    """The words that tell one data set from another."""
    return frozenset(word for word in self.rest if not re.fullmatch(_FILLER, word))

  @property
  def is_bare(self) -> bool:
    """Whether it names a split and no more: `val2017` does, `train_station` not."""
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
  """The split that a cell, a key or a folder names."""
  return name.split if (name := parse_split_name(text)).is_bare else None


def split_of_file(name: str) -> SplitName:
  """The split that a file's stem names, or its suffix, as in `images.train`."""
  stem, suffix = posixpath.splitext(name)
  return parse_split_name(name if split_of_word(suffix) else stem)


def splits_of_siblings(folders: Iterable[str]) -> dict[str, str]:
  """The splits that folders name. `birds_val` does beside `birds_train`, not alone."""
  named = {
    folder: name for folder in folders if (name := parse_split_name(folder)).split
  }
  alike = collections.Counter(name.rest for name in set(named.values()))
  return {
    folder: name.split
    for folder, name in named.items()
    if name.split and (name.is_bare or alike[name.rest] > 1)
  }


def split_of_glued(stems: Iterable[str]) -> dict[str, SplitName]:
  """The splits inside words. `birdstest` has one beside `birdsval`; `latest` none."""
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
  """Each path's split, by its outermost folder: `test/train/` holds trains."""
  folders = {key: path.split("/")[:-1] for key, path in paths.items()}
  splits = splits_of_siblings({folder for own in folders.values() for folder in own})
  return {
    key: next(filter(None, map(splits.get, own)), None) for key, own in folders.items()
  }
