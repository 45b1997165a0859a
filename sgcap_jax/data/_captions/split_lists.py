"""Finds split lists: files such as `val.txt` that list the images of a split.

A list near the caption files gets its split from its file name. A list elsewhere gets
its split from its name or its entries, and is used only if that split has no list yet.
Two lists for one split are an error. A list whose split is unknown is an error too,
unless all its images get a split from somewhere else.
"""

import collections
import itertools
import posixpath
import re
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

from etils.epath import Path

from sgcap_jax._errors import UserError, some
from sgcap_jax._runtime import storage
from sgcap_jax.data._captions import caption_formats, list_entries
from sgcap_jax.data._captions.formats.columns import JSON_SUFFIXES, WORKBOOKS
from sgcap_jax.data._captions.list_entries import BINARY_SUFFIXES, Entry
from sgcap_jax.data._io import listing, names, streams
from sgcap_jax.data._io.issues import DataIssues
from sgcap_jax.data._records import CaptionedImage

Lists = Mapping[Path, str | None]  # each list's split; None if each entry gives its own
_TEXT_SUFFIXES = (".txt", ".lst", ".list", ".csv", "")
_DATA_SUFFIXES = (".tsv", ".json", ".jsonl")
_LARGEST_BYTES = 2**26  # A larger file is image features, not a list of images.
_LARGEST_BYTES_READ_WHOLE = 2**23  # A list of all COCO's image names fits in this size.
_ENTRIES_SAMPLED, _BYTES_SAMPLED = 50, 2**12
_ALL_SPLITS = re.compile(r"(?:.*[-_ .])?(?:split|partition)s?", re.IGNORECASE)
_BOX = re.compile(r"\d+(?: +[01]?\.\d+){4}")  # a YOLO label line: class and box
# This matches a TSV row of region features: image id, width, height, then base64.
_FEATURES = re.compile(rb"^[^\t\n]+\t\d+\t\d+\t(?:\d+\t)?[\w+/=']{12}", re.M)
_TRAINVAL = re.compile(r"train\W?_?val", re.IGNORECASE)


class Candidate(NamedTuple):
  """A file that may list a split, since its first entries look like image names."""

  path: Path
  name: names.SplitName  # the parsed file name, including any split that it mentions
  # True if most entries are an image name and at most one label; False for a table.
  is_plain: bool


class ListSearch:
  """Searches a data set's folder for split lists, such as `train.txt`."""

  def __init__(self, files: listing.Listing, captions: list[Path]) -> None:
    self._listing, self._captions = files, captions
    self._captions_are_split = any(map(files.split_of, captions[:4]))
    beside = files.files_in(captions[0].parent) if len(captions) < 4 else []
    self._near = {*files.near_root, *beside} - set(captions)

  def by_name(self, foreign_prefixes: tuple[str, ...]) -> Lists:
    """Finds lists such as `train.txt`, `birds_train.txt` and `splits.json`.

    A bare name such as `train.txt` takes priority over one such as `birds_train.txt`.
    Names that start with one of `foreign_prefixes` belong to other data sets.
    """
    paths = (x for x in sorted(self._near) if not x.name.startswith(foreign_prefixes))
    lists = {x: names.split_of_file(x.name) for x in filter(self._is_named_list, paths)}
    worded = {path: name for path, name in lists.items() if name.split and name.subject}
    covered = {name.split for path, name in lists.items() if path not in worded}
    set_sizes = collections.Counter(name.subject for name in worded.values())
    for path, name in worded.items():
      is_convincing = set_sizes[name.subject] > 1 or _names_photographs(path)
      if covered & {None, name.split} or not is_convincing:
        del lists[path]
    _refuse_rivals({x: (n.split, n.subject) for x, n in worded.items() if x in lists})
    return _without_unions({path: name.split for path, name in lists.items()})

  def _is_named_list(self, path: Path) -> bool:
    name, is_text = names.split_of_file(path.name), _is_text(path)
    tells_splits = _is_called_only_splits(path) or bool(name.split and is_text)
    return (
      tells_splits
      and (is_text or path.suffix.lower() in _DATA_SUFFIXES)
      and not listing.is_output(path)
      and _may_be_a_list(path)
      and not (self._captions_are_split and caption_formats.holds_captions(path))
    )

  def by_contents(self, taken: Collection[Path], depth: int) -> list[Candidate]:
    """Finds files whose contents look like lists of image names.

    It searches up to `depth` folders below the root, and skips the files in `taken`.
    """
    root = self._listing.root
    parts = {
      file: posixpath.splitext(posixpath.basename(file).casefold())
      for file in self._listing.walk(root, depth)
    }
    photo_stems = {x for x, suffix in parts.values() if suffix in names.PHOTO_SUFFIXES}
    others = (root / x for x, (stem, _) in parts.items() if stem not in photo_stems)
    paths = {
      *listing.without_crowds(self._near),
      *listing.without_crowds(others, lambda path: len(path.parts)),
    } - {*self._captions, *taken}
    samples = {path: x for path in sorted(paths) if (x := _first_entries(path))}
    texts = (x for x in [*samples, *taken] if x.suffix.lower() not in BINARY_SUFFIXES)
    glued = names.splits_inside_words({path.stem for path in texts})
    candidates = (
      self._candidate(path, glued.get(path.stem), sample, photo_stems)
      for path, sample in samples.items()
    )
    return list(filter(None, candidates))

  def _candidate(
    self,
    path: Path,
    name: names.SplitName | None,
    sample: list[Entry],
    photo_stems: Collection[str],
  ) -> Candidate | None:
    """Returns a `Candidate` if the entries in `sample` look like image names."""
    name = name or names.split_of_file(path.name)
    if not name.split and not name.subject:  # `test/images.txt` has its folder's split.
      name = name._replace(split=self._listing.split_of(path))
    named = [entry for entry in sample if _looks_like_a_name(entry, photo_stems)]
    most_labels = 0 if listing.is_output(path) else 1
    label_counts = [_count_labels(entry, photo_stems) for entry in named or sample]
    if not (is_plain := _are_most([count <= most_labels for count in label_counts])):
      name = name if path in self._near else name._replace(split=None)
      # A table such as `test.csv` can be a split list even if it also has captions.
      may_repeat_captions = name.split and not self._captions_are_split
      if path.suffix.lower() in JSON_SUFFIXES or listing.is_output(path):
        return None
      if not may_repeat_captions and caption_formats.holds_captions(path):
        return None
    has_photos = any(names.has_suffix(entry.name) for entry in named)
    is_likely = has_photos or 2 * len(named) >= len(sample) or (is_plain and name.split)
    is_likely = is_likely or _is_binary_split(path)
    return Candidate(path, name, is_plain) if is_likely else None


class ImagesByName:
  """Looks up images by the id or file name that a split list uses for them."""

  def __init__(self, images: Sequence[CaptionedImage]) -> None:
    self._by_id = {image.image_id: image for image in images}
    self._by_path = names.ByPath((image.file_name, image) for image in images)

  def named(self, name: str) -> list[CaptionedImage]:
    """Finds the images that match `name`, which may be like `7 dog.jpg` or `42 dog`."""
    word = name.rpartition(" ")[2] if names.has_suffix(name) else name.partition(" ")[0]
    return self._named_exactly(name) or self._named_exactly(word.strip("[]'\""))

  def _named_exactly(self, name: str) -> list[CaptionedImage]:
    image = self._by_id.get(names.canonical_id(name))
    if image and not names.has_suffix(name):
      return [image]
    return self._by_path.named(name) or self._by_path.named(names.without_suffix(name))


def claim(
  candidates: Sequence[Candidate],
  images: Sequence[CaptionedImage],
  taken_splits: Collection[str | None],
  issues: DataIssues,
) -> tuple[Lists, dict[Path, set[str]]]:
  """Decides which `candidates` are split lists for `images`.

  `taken_splits` holds the splits that already have a list, and so accept no other. If
  it contains None, every split already has one.

  Returns:
    The split of each accepted list, and the image ids in each list of unknown split.
  """
  claims: dict[Path, names.SplitName] = {}
  unclaimed = {}
  by_name = ImagesByName(images if candidates else [])
  for path, name, is_plain in candidates:
    entries = _all_entries(path, is_plain)
    matches = {x.name: alike for x in entries if (alike := by_name.named(x.name))}
    ids = {image.image_id for alike in matches.values() for image in alike}
    if _is_binary_split(path):
      # It may hold row indices, which match no name, so it could list every image.
      unclaimed[path] = {image.image_id for image in images}
    elif not matches:
      continue
    has_split_column = len({entry.split for entry in entries} - {None}) > 1 and (
      is_plain or _are_most([bool(entry.split) for entry in entries])
    )
    tells_splits = name.split or has_split_column
    # Plain numbers or words, as in a class list, may match image ids by chance.
    is_list = any(map(_is_distinctive, matches)) or (
      _are_most([entry.name in matches for entry in entries])
      and (tells_splits or not all(map(_is_numbered_word, entries)))
    )
    is_free = None not in taken_splits and name.split not in taken_splits
    is_binary = path.suffix.lower() in BINARY_SUFFIXES
    if is_list and tells_splits and is_free and not is_binary:
      claims[path] = name
      continue
    issues.note("files that name images but give no split: not used", str(path))
    divides_images = len(ids) < len(images) or (is_binary and has_split_column)
    if is_list and is_plain and divides_images:
      unclaimed.setdefault(path, ids)
  lists = _without_unions({path: name.split for path, name in claims.items()})
  named = (path for path in lists if lists[path])
  _refuse_rivals({x: (lists[x], (x.parent, claims[x].subject)) for x in named})
  return lists, unclaimed


def refuse_unclaimed(unclaimed: Mapping[Path, set[str]], settled: set[str]) -> None:
  """Raises if an image has no split but appears in a list file of unknown split.

  `unclaimed` maps such files to their image ids. Ids in `settled` need no split list.
  """
  paths = [path for path, ids in unclaimed.items() if ids - settled]
  if binary := [path for path in paths if path.suffix.lower() in BINARY_SUFFIXES]:
    raise UserError(
      f"{some(binary)} may list the images of a split, but NumPy's files and pickles "
      "are not read as lists. Write the images' names into train.txt, val.txt and "
      "test.txt, or move a file that lists no split out of the data set's folder."
    )
  if paths:
    raise UserError(
      f"Some of the captioned images are listed in {some(paths)}, and nothing tells "
      "which split they are in. Call the list of a split train.txt, val.txt or "
      "test.txt, or move a list that is not a split out of the data set's folder."
    )


def _refuse_rivals(claims: Mapping[Path, tuple[str | None, Hashable]]) -> None:
  """Raises if two different sets of split lists both have a list for one split.

  `claims` maps each list file to its split and to a key that identifies its set. For
  example, `birds_train.txt` and `birds_val.txt` form one set.
  """
  by_split = collections.defaultdict[str | None, dict[Hashable, Path]](dict)
  for path, (split, set_key) in claims.items():
    by_split[split].setdefault(set_key, path)
  if rivals := next((x.values() for x in by_split.values() if len(x) > 1), None):
    raise UserError(
      f"There are several sets of split lists: {some(rivals)}. Keep one set, or put "
      "the right lists beside the captions as train.txt, val.txt and test.txt."
    )


def _without_unions(lists: Lists) -> Lists:
  """Drops combined lists such as `trainval.txt` if a separate train list exists."""
  parts = {x: split for x, split in lists.items() if not _TRAINVAL.search(x.stem)}
  return parts if "train" in parts.values() else lists


def _is_called_only_splits(path: Path) -> bool:
  """Tells whether a file is named like `val_ids.json` or `my_splits.csv`."""
  name = names.split_of_file(path.name)
  return name.is_bare if name.split else bool(_ALL_SPLITS.fullmatch(path.stem))


def _is_binary_split(path: Path) -> bool:
  """Tells whether a NumPy file or a pickle is named after a split, like `val.npy`."""
  is_array = path.suffix.lower() == ".npy" and names.split_of_file(path.name).split
  is_binary = path.suffix.lower() in BINARY_SUFFIXES
  return is_binary and (bool(is_array) or _is_called_only_splits(path))


def _may_be_a_list(path: Path) -> bool:
  """Tells whether a file could be a list of image names.

  Hidden files, huge files, and files of image features or bounding boxes cannot be.
  """
  if path.name[0] in ".~" or not path.is_file() or path.stat().length > _LARGEST_BYTES:
    return False
  if names.is_tsv(path) and _FEATURES.search(storage.read_range(path, 0, 1000)):
    return False
  return not any(map(_BOX.match, _top_lines(path)[:1]))


def _is_text(path: Path) -> bool:
  return path.suffix.lower() in _TEXT_SUFFIXES or bool(names.split_of_word(path.suffix))


def _top_lines(path: Path) -> list[str]:
  try:
    return streams.top_lines(path) if _is_text(path) else []
  except UserError:
    return []


def _names_photographs(path: Path) -> bool:
  """Tells whether a text file lists photo file names, by sampling one of its lines."""
  words = re.split(r"[\s,;|\"]", "".join(_top_lines(path)[-1:]))
  return any(map(names.has_suffix, filter(None, words)))


def _first_entries(path: Path) -> list[Entry]:
  """Reads the first image names in a list file, or [] if the file is not a list."""
  is_read_whole = path.suffix.lower() in (".json", *WORKBOOKS, *BINARY_SUFFIXES)
  try:
    if not _may_be_a_list(path):
      return []
    if is_read_whole and path.stat().length > _LARGEST_BYTES_READ_WHOLE:
      return []
    entries = list_entries.read(path, DataIssues())
    return list(itertools.islice(entries, _ENTRIES_SAMPLED))
  except UserError:
    # Sample badly encoded text anyway, so that a split list in it gets an error later.
    start = storage.read_range(path, 0, _BYTES_SAMPLED).decode(errors="replace")
    lines = [] if is_read_whole or "\0" in start else start.splitlines()
    return [Entry(str(path), line.strip()) for line in lines if line.strip()]
  except OSError:
    return []


def _all_entries(path: Path, is_plain: bool) -> list[Entry]:
  """Reads all the entries of a list file.

  A parse error is raised if `is_plain`. Otherwise the entries before it are returned.
  """
  entries: list[Entry] = []
  try:
    entries.extend(list_entries.read(path, DataIssues(skips=True)))
  except UserError:
    if is_plain:
      raise
  return entries


def _count_labels(entry: Entry, photo_stems: Collection[str]) -> int:
  """Counts the words in a list entry that are not part of the image's name."""
  is_one_name = names.stem(entry.name.casefold()) in photo_stems
  return len(entry.labels) + (0 if is_one_name else len(entry.name.split()[1:]))


def _looks_like_a_name(entry: Entry, photo_stems: Collection[str]) -> bool:
  name = entry.name.casefold()
  first_word = name.partition(" ")[0]
  if names.has_suffix(name) or entry.split:
    return True
  is_id = any(map(str.isdigit, first_word)) and name.count(" ") + len(entry.labels) < 2
  return is_id or any(names.stem(x) in photo_stems for x in (name, first_word))


def _is_distinctive(name: str) -> bool:
  """Tells whether a name is more than a plain number or a plain word."""
  first_word = name.partition(" ")[0]
  return names.has_suffix(name) or not (first_word.isdecimal() or first_word.isalpha())


def _is_numbered_word(entry: Entry) -> bool:
  """Tells whether an entry is like `3 dog`, as in a list of classes."""
  number, *words = [*entry.name.split(), *entry.labels] or [""]
  return number.isdecimal() and any(map(str.isalpha, words))


def _are_most(answers: list[bool]) -> bool:
  return 2 * sum(answers) >= len(answers)
