"""Finds the files that are named as the lists of splits are."""

import collections
import re

from etils.epath import Path

from sgcap_jax._errors import UserError, some
from sgcap_jax.data._captions import caption_search, listing
from sgcap_jax.data._captions.split_lists import Lists
from sgcap_jax.data._io import names, streams
from sgcap_jax.data._regions.formats import bottom_up

_TEXT = (".txt", ".lst", ".list", ".csv", "")
_DATA = (".tsv", ".json", ".jsonl")
_LARGEST = 2**26  # bytes. A `train.tsv` past this holds features.
_OF_ALL = re.compile(r"(?:.*[-_ .])?(?:split|partition)s?", re.IGNORECASE)
_BOX = re.compile(r"\d+(?: +[01]?\.\d+){4}")  # as in a detector's `labels/train_1.txt`
_TRAINVAL = re.compile(r"train\W?_?val", re.IGNORECASE)


def find(root: Path, captions: list[Path], others: tuple[str, ...]) -> Lists:
  """Finds lists such as `train.txt`, `birds_train.txt` or `splits.json`.

  Lists whose names start with one of `others` are of other data sets.
  """
  paths = listing.around(root, captions)
  is_split = any(caption_search.split_of(x, root) for x in captions[:4])
  families = collections.defaultdict(list)
  for path in sorted(x for x in paths if _is_text(x) or x.suffix.lower() in _DATA):
    name = names.split_of_file(path.name)
    is_list = name.is_bare or (name.split and _is_text(path))
    is_of_all = not name.split and _OF_ALL.fullmatch(path.stem)
    if (
      (is_list or is_of_all)
      and not path.name.startswith(others)
      and not listing.is_output(path)
      and may_be_a_list(path)
      and not (is_split and caption_search.holds_captions(path))
    ):
      families[frozenset() if is_of_all else name.subject].append(path)
  return without_unions(
    {x: names.split_of_file(x.name).split for x in _choose(families)}
  )


def without_unions(lists: Lists) -> Lists:
  """Leaves out `trainval.txt` and its like, if training has a list of its own."""
  parts = {x: split for x, split in lists.items() if not _TRAINVAL.search(x.stem)}
  return parts if "train" in parts.values() else lists


def check_one_set(rivals: list[Path]) -> None:
  """Refuses lists of one split that belong to different sets of lists."""
  if len(rivals) > 1:
    raise UserError(
      f"There are several sets of split lists: {some(rivals)}. Keep one, or call those "
      "to follow train.txt, val.txt and test.txt and put them beside the captions."
    )


def _choose(families: dict[frozenset[str], list[Path]]) -> list[Path]:
  """The lists that name only a split, and others for the splits that those lack."""
  bare = families.pop(frozenset(), [])
  present = {names.split_of_file(path.name).split for path in bare}
  if None in present:
    return bare
  by_split = collections.defaultdict(list)
  for family in families.values():
    if len(family) > 1 or _names_photographs(family[0]):
      for split in {names.split_of_file(path.name).split for path in family} - present:
        by_split[split].append(
          [x for x in family if names.split_of_file(x.name).split == split]
        )
  for rivals in by_split.values():
    check_one_set([paths[0] for paths in rivals])
  return sorted(bare + [path for (paths,) in by_split.values() for path in paths])


def may_be_a_list(path: Path) -> bool:
  """Whether it is a visible file that holds neither features nor a detector's boxes."""
  if path.name[0] in ".~" or not path.is_file():
    return False
  if path.stat().length > _LARGEST or any(map(_BOX.match, _top(path)[:1])):
    return False
  return not bottom_up.holds_features(path)


def _is_text(path: Path) -> bool:
  return path.suffix.lower() in _TEXT or bool(names.split_of_word(path.suffix))


def _top(path: Path) -> list[str]:
  try:
    return streams.top_lines(path) if _is_text(path) else []
  except UserError:
    return []


def _names_photographs(path: Path) -> bool:
  last = _top(path)[-1:]
  return any(
    names.has_suffix(x) for line in last for x in re.split(r"[\s,;|\"]", line) if x
  )
