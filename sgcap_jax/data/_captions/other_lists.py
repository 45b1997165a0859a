"""Accounts for every file that lists the images' names, whatever it is called.

Such a file gives a split if its name or its entries tell one that no other list gives.
Otherwise it is refused, unless it can change no image's split, and then it is logged.
"""

import collections
import dataclasses
import itertools
import posixpath
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from etils.epath import Path

from sgcap_jax._errors import UserError, some
from sgcap_jax._runtime import storage
from sgcap_jax.data._captions import (
  caption_search,
  list_entries,
  listing,
  split_lists,
  split_search,
)
from sgcap_jax.data._captions.formats.source import WORKBOOKS
from sgcap_jax.data._captions.list_entries import Entry
from sgcap_jax.data._io import names
from sgcap_jax.data._io.issues import DataIssues
from sgcap_jax.data._records import CaptionedImage

_ENTRIES_SAMPLED, _BYTES_SAMPLED = 50, 2**12
_LARGEST_READ_WHOLE = 2**23  # bytes, which hold the names of all COCO's images


class Candidate(NamedTuple):
  """A file whose first entries look like the names of images."""

  path: Path
  name: names.SplitName  # with the split that the file's name tells, if any
  is_plain: bool  # Each entry has at most one label, so it is no table of data.


@dataclasses.dataclass
class Claims:
  """The candidates that give splits, and the images in each that gives none."""

  used: split_lists.Lists = dataclasses.field(default_factory=dict)
  unexplained: dict[Path, set[str]] = dataclasses.field(default_factory=dict)


def find(
  root: Path, captions: list[Path], taken: Collection[Path], depth: int
) -> list[Candidate]:
  """Finds the files, but for those `taken`, down to `depth` folders below the root."""
  files = listing.everything(root, depth)
  parts = [posixpath.splitext(posixpath.basename(file).casefold()) for file in files]
  photo_stems = {stem for stem, suffix in parts if suffix in names.PHOTO_SUFFIXES}
  loose = [
    root / file
    for file, (stem, _) in zip(files, parts, strict=True)
    if stem not in photo_stems
  ]
  near = listing.around(root, captions)
  paths = {
    *listing.without_crowds(near, lambda path: path.parent),
    *listing.without_crowds(loose, lambda path: len(path.parts)),
  }
  paths -= {*captions, *taken}
  samples = {x: sample for x in sorted(paths) if (sample := _first_entries(x))}
  glued = names.split_of_glued({path.stem for path in [*samples, *taken]})
  captions_are_split = any(caption_search.split_of(x, root) for x in captions[:4])
  candidates = []
  for path, sample in samples.items():
    name = glued.get(path.stem) or _name_in_folder(path, root)
    most_labels = 0 if listing.is_output(path) else 1
    named = [x for x in sample if _looks_like_a_name(x, photo_stems)]
    label_counts = [len(_labels(x, photo_stems)) for x in named or sample]
    is_plain = _are_most([count <= most_labels for count in label_counts])
    if not is_plain:
      name = name if path in near else name._replace(split=None)
      is_json = path.suffix.lower() in list_entries.JSON_SUFFIXES
      may_have_captions = name.split and not captions_are_split
      if is_json or listing.is_output(path):
        continue
      if not may_have_captions and caption_search.holds_captions(path):
        continue
    has_names = 2 * len(named) >= len(sample) or any(
      names.has_suffix(entry.name) for entry in named
    )
    if has_names or (is_plain and name.split):
      candidates.append(Candidate(path, name, is_plain))
  return candidates


def claim(
  candidates: Sequence[Candidate],
  images: Sequence[CaptionedImage],
  listed_splits: Collection[str | None],
  issues: DataIssues,
) -> Claims:
  """Sorts the candidates by the images that they name.

  Args:
    candidates: as `find` gives them.
    images: all that have captions.
    listed_splits: those that have a list already. None is a list of every split.
    issues: gets a note of each file that names images and is not used.
  """
  claims, offers = Claims(), list[Candidate]()
  by_name = split_lists.ImagesByName(images if candidates else [])
  for candidate in candidates:
    path, split = candidate.path, candidate.name.split
    entries = _entries(candidate)
    matches = [(x, alike) for x in entries if (alike := by_name.named(x.name))]
    if not matches:
      continue
    tells_splits = len({x.split for x in entries} - {None}) > 1 and (
      candidate.is_plain or _are_most([bool(x.split) for x in entries])
    )
    # Numbers and plain words may equal ids by chance, as in a list of classes.
    is_list = any(_is_distinctive(x.name) for x, _ in matches) or (
      2 * len(matches) >= len(entries)
      and (split or tells_splits or not all(map(_is_numbered_word, entries)))
    )
    is_free = None not in listed_splits and split not in listed_splits
    if is_list and (split or tells_splits) and is_free:
      offers.append(candidate)
      continue
    issues.note("files that name images but give no split: not used", str(path))
    ids = {image.image_id for _, alike in matches for image in alike}
    if is_list and candidate.is_plain and len(ids) < len(images):
      claims.unexplained[path] = ids

  offered = split_search.without_unions({x.path: x.name.split for x in offers})
  rivals = collections.defaultdict[str, dict[object, Path]](dict)
  for path, name, _ in (x for x in offers if x.path in offered):
    if name.split:  # Shards and years of one set differ only in their numbers.
      rivals[name.split][path.parent, name.subject] = path
  for paths in rivals.values():
    split_search.check_one_set(list(paths.values()))
  claims.used = offered
  return claims


def check_explained(
  unexplained: Mapping[Path, set[str]], with_splits: Collection[str]
) -> None:
  """Refuses the lists that name an image to which no other file gives a split."""
  if paths := [x for x, ids in unexplained.items() if ids.difference(with_splits)]:
    raise UserError(
      f"Some of the captioned images are listed in {some(paths)}, and nothing tells "
      "which split they are in. Call the list of a split train.txt, val.txt or "
      "test.txt, or move a list that is of no split out of the data set's folder."
    )


def _first_entries(path: Path) -> list[Entry]:
  """The first entries of a file, or none if it cannot be read as a list."""
  is_read_whole = path.suffix.lower() in (".json", *WORKBOOKS)
  try:
    if not split_search.may_be_a_list(path) or (
      is_read_whole and path.stat().length > _LARGEST_READ_WHOLE
    ):
      return []
    entries = list_entries.read(path, DataIssues())
    return list(itertools.islice(entries, _ENTRIES_SAMPLED))
  except UserError:
    return [] if is_read_whole else _undecoded_entries(path)
  except OSError:
    return []


def _undecoded_entries(path: Path) -> list[Entry]:
  """The first lines of text that is not Unicode, so that a list of it is refused."""
  start = storage.read_range(path, 0, _BYTES_SAMPLED).decode(errors="replace")
  lines = [] if "\0" in start else start.splitlines()
  return [Entry(str(path), line.strip()) for line in lines if line.strip()]


def _entries(candidate: Candidate) -> list[Entry]:
  """All its entries. A fault in a table of other data only ends them early."""
  entries: list[Entry] = []
  try:
    entries.extend(list_entries.read(candidate.path, DataIssues(skips=True)))
  except UserError:
    if candidate.is_plain:
      raise
  return entries


def _name_in_folder(path: Path, root: Path) -> names.SplitName:
  """A file's parsed name. One as plain as `images.txt` takes its folder's split."""
  name = names.split_of_file(path.name)
  if name.split or name.subject:
    return name
  return name._replace(split=caption_search.split_of(path, root))


def _labels(entry: Entry, photo_stems: Collection[str]) -> list[str]:
  """An entry's words but for one name, which has spaces only if a photograph's does."""
  is_one_name = names.stem(entry.name.casefold()) in photo_stems
  return entry.labels + ([] if is_one_name else entry.name.split()[1:])


def _looks_like_a_name(entry: Entry, photo_stems: Collection[str]) -> bool:
  name = entry.name.casefold()
  first_word = name.partition(" ")[0]
  if names.has_suffix(name) or entry.split:
    return True
  is_id = any(map(str.isdigit, first_word)) and name.count(" ") + len(entry.labels) < 2
  return is_id or any(names.stem(x) in photo_stems for x in (name, first_word))


def _is_distinctive(name: str) -> bool:
  first_word = name.partition(" ")[0]
  return names.has_suffix(name) or not (first_word.isdecimal() or first_word.isalpha())


def _is_numbered_word(entry: Entry) -> bool:
  number, *words = [*entry.name.split(), *entry.labels] or [""]
  return number.isdecimal() and any(map(str.isalpha, words))


def _are_most(answers: list[bool]) -> bool:
  return 2 * sum(answers) >= len(answers)
