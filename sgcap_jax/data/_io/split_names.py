"""The ways in which a split is spelled: in a cell, or in a file's or folder's name."""

import collections
import functools
import posixpath
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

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


class Name(NamedTuple):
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
def parse(text: str) -> Name:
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
  return Name(splits.pop() if len(splits) == 1 else None, tuple(rest))


def of_word(text: str) -> str | None:
  """The split that a cell, a key or a folder names."""
  return name.split if (name := parse(text)).is_bare else None


def of_file(name: str) -> Name:
  """The split that a file's stem names, or its suffix, as in `images.train`."""
  stem, suffix = posixpath.splitext(name)
  return parse(name if of_word(suffix) else stem)


def of_siblings(folders: Iterable[str]) -> dict[str, str]:
  """The splits that folders name. `birds_val` does beside `birds_train`, not alone."""
  named = {folder: name for folder in folders if (name := parse(folder)).split}
  alike = collections.Counter(name.rest for name in set(named.values()))
  return {
    folder: name.split
    for folder, name in named.items()
    if name.split and (name.is_bare or alike[name.rest] > 1)
  }


def of_glued(stems: Iterable[str]) -> dict[str, Name]:
  """The splits inside words. `birdstest` has one beside `birdsval`; `latest` none."""
  by_rest: dict[tuple[str, str], dict[str, str]] = collections.defaultdict(dict)
  for stem in sorted(x for x in stems if not parse(x).split):
    for split, spellings in _SPELLINGS.items():
      for spelling in spellings.split("|"):
        before, word, after = stem.lower().rpartition(spelling)
        if word:
          by_rest[before, after][stem] = split
  return {
    stem: Name(split, rest)
    for rest, splits in by_rest.items()
    if len(set(splits.values())) > 1
    for stem, split in splits.items()
  }


def of_paths(paths: Mapping[str, str]) -> dict[str, str | None]:
  """Each path's split, by its outermost folder: `test/train/` holds trains."""
  folders = {key: path.split("/")[:-1] for key, path in paths.items()}
  splits = of_siblings({folder for own in folders.values() for folder in own})
  return {
    key: next(filter(None, map(splits.get, own)), None) for key, own in folders.items()
  }
