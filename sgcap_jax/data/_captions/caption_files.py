"""Finds a data set's caption files and split files, listing each folder only once.

The known folder layouts are tried in order, and the first with any matches is used. If
it matches several unrelated sets of files, an error names them. `split_lists` then
searches the remaining files for lists of each split's images, such as `train.txt`.
"""

import collections
import dataclasses
import functools
import logging
from collections.abc import Hashable, Iterable, Sequence

from etils.epath import Path

from sgcap_jax._errors import UserError, some
from sgcap_jax._runtime import storage
from sgcap_jax.data._captions import caption_formats, shard_sets, split_lists
from sgcap_jax.data._captions.formats import columns, table, text_lines
from sgcap_jax.data._datasets import tfds_coco
from sgcap_jax.data._io import fields, listing, names, streams
from sgcap_jax.data._store import digests

_log = logging.getLogger(__name__)
_HOW_TO_GET = {
  "coco": """\
Add --config.data.download=True, or download and unpack into one folder, say ~/coco:
  http://images.cocodataset.org/zips/train2014.zip    (13 GB)  -> train2014/
  http://images.cocodataset.org/zips/val2014.zip      (6 GB)   -> val2014/
  https://cs.stanford.edu/people/karpathy/deepimagesent/caption_datasets.zip
                                                               -> dataset_coco.json
COCO's own annotations/captions_{train,val}2014.json can stand in for the last.
Then add:  --config.data.root=~/coco
TFDS's coco_captions is read as it is:  --config.data.root=~/tensorflow_datasets
For your own photographs and a table of captions:  --config=configs/custom.py
To try the program with no data at all:  --config=configs/demo.py""",
  "flickr": """\
Set --config.data.root to a folder with Flickr8k's or Flickr30k's photographs and one of
dataset_flickr8k.json, dataset_flickr30k.json, Flickr8k.token.txt,
results_20130124.token, or Kaggle's captions.txt or results.csv.""",
  "custom": """\
Set --config.data.root to a folder with your photographs and their captions, in one of
the layouts of docs/data.md, such as captions.csv:
  file_name,caption
  dog.jpg,A dog runs along the beach.""",
}
# COCO's and Flickr's standard files are looked up by name in these subfolders.
_FOLDERS = ("", "annotations", "splits", "Flickr8k_text", "flickr30k_images")
_COCO_YEARS = [
  (f"captions_train{x}.json", f"captions_val{x}.json") for x in (2014, 2017)
]
COCO_NAMES = {name for year in _COCO_YEARS for name in year}
_KARPATHY_FILE = "dataset_coco.json"
_KARPATHY_LISTS = ("karpathy_val_images.txt", "karpathy_test_images.txt")
_FLICKR_8K = ("dataset_flickr8k.json", "Flickr8k.token.txt", "captions.txt")
_FLICKR_30K = ("dataset_flickr30k.json", "results_20130124.token", "results.csv")
_FLICKR_8K_LISTS = [f"Flickr_8k.{word}Images.txt" for word in ("train", "dev", "test")]


@dataclasses.dataclass(frozen=True)
class CaptionFile:
  """A caption file, with the split and photograph locations that its path implies."""

  path: Path
  split: str | None = None
  photo: str | None = None  # for `dog.txt`, the path of `dog.jpg` relative to the root
  folders: tuple[str, ...] = ()  # subfolders of the root that may hold its photographs


@dataclasses.dataclass(frozen=True)
class CaptionFiles:
  """The files that give a data set's captions and splits.

  Attributes:
    files: the files of captions.
    is_coco: whether the ids in these files are COCO's, and not the user's own numbers.
    is_named: whether the user chose the caption file explicitly. Nearby split lists may
      then belong to other captions.
    karpathy_file: `dataset_coco.json`, if it supplies only splits and not captions.
    karpathy_lists: Karpathy's lists of held-out images, each with its split.
    named_lists: other split lists, recognised by file names such as `train.txt`.
    candidates: possible split lists, used only if their entries match the images.
    shards: the TFDS shard files, if the captions come from TFDS.
    naming: how the columns of a table are recognised.
  """

  files: list[CaptionFile]
  is_coco: bool = True
  is_named: bool = False
  root: Path | None = None
  karpathy_file: Path | None = None
  karpathy_lists: dict[Path, str] = dataclasses.field(default_factory=dict)
  named_lists: split_lists.Lists = dataclasses.field(default_factory=dict)
  candidates: Sequence[split_lists.Candidate] = ()
  shards: Sequence[Path] = ()
  naming: columns.Naming = columns.CAPTIONS

  @property
  def captions(self) -> list[Path]:
    return [file.path for file in self.files]

  @property
  def has_karpathys_splits(self) -> bool:
    has_file = self.karpathy_file or self.files[0].path.name == _KARPATHY_FILE
    return bool(self.karpathy_lists or (self.is_coco and has_file))

  def paths(self) -> list[Path]:
    """Lists the caption and split files that are certain to be read.

    `candidates` are excluded, since they may turn out not to be split lists.
    """
    lists = filter(None, [self.karpathy_file, *self.karpathy_lists, *self.named_lists])
    return [*self.captions, *self.shards, *lists]


def find(
  root: Path | None,
  captions: Path | None,
  source: str,
  naming: columns.Naming = columns.CAPTIONS,
) -> CaptionFiles:
  """Finds the caption and split files under `root`.

  If `captions` is given, that caption file is used instead of searching for one.
  """
  if root and not root.is_dir():
    raise UserError(
      f"data.root is {root}, which is not a folder.\n{_HOW_TO_GET[source]}"
    )
  if captions and not captions.is_file():
    raise UserError(f"data.captions is {captions}, which is not a file.")
  if not (folder := root or (captions and captions.parent)):
    raise nothing_found(root, source)
  finder = _CaptionSearch(listing.Listing(folder), source, naming)
  if not (files := finder.with_other_splits(captions) if captions else finder.best()):
    raise nothing_found(root, source)
  first, paths = files[0].path, [file.path for file in files]
  if tfds_coco.is_info(first):
    shards = [part.shard.path for part in tfds_coco.parts(first)]
    return CaptionFiles([CaptionFile(first)], shards=shards)
  lists = split_lists.ListSearch(finder.listing, paths)
  if first.name == _KARPATHY_FILE:
    return CaptionFiles(files, candidates=lists.by_contents(taken=(), depth=0))

  is_30k = first.name in _FLICKR_30K
  if not is_30k:
    _all_or_none(root, _FLICKR_8K_LISTS)
  karpathy = _all_or_none(root, _KARPATHY_LISTS)
  named = lists.by_name(("karpathy_", "Flickr_8k.") if is_30k else ("karpathy_",))
  if foreign := search(root, *_FLICKR_8K_LISTS) if is_30k else []:
    _log.info("These lists are Flickr8k's, and are not used: %s.", some(foreign))
  depth = listing.DEEPEST if root else 0
  return CaptionFiles(
    files if root else [dataclasses.replace(file, folders=()) for file in files],
    is_coco=source == "coco",
    is_named=bool(captions),
    root=root,
    karpathy_file=next(iter(search(root, _KARPATHY_FILE)), None),
    karpathy_lists=dict(zip(karpathy, ("val", "test"), strict=False)),
    named_lists=named,
    candidates=lists.by_contents([*named, *karpathy, *foreign], depth),
    naming=naming,
  )


def nothing_found(root: Path | None, source: str) -> UserError:
  problem = f"{root} holds no captions" if root else "data.root is not set"
  return UserError(f"{problem}.\n{_HOW_TO_GET[source]}")


def coco_annotations(root: Path | None) -> list[Path]:
  """Finds COCO's official caption files, preferring those of 2014 to those of 2017."""
  return next(filter(None, (search(root, *year) for year in _COCO_YEARS)), [])


def search(root: Path | None, *file_names: str) -> list[Path]:
  """Returns the paths of those `file_names` that exist, each at its first location.

  It looks in `root`, and then in standard subfolders such as `annotations/`.
  """
  folders = [root / name for name in _FOLDERS] if root else []
  places = ([x / name for x in folders if (x / name).is_file()] for name in file_names)
  return [paths[0] for paths in places if paths]


def _all_or_none(root: Path | None, list_names: Sequence[str]) -> list[Path]:
  """Finds the split lists called `list_names`. Raises if only some of them exist."""
  if 0 < len(lists := search(root, *list_names)) < len(list_names):
    needed = some(list_names)
    raise UserError(f"Found {some(lists)} alone. Splits need all of {needed}.")
  return lists


class _CaptionSearch:
  """Finds the caption files in one folder, with a method for each known layout."""

  def __init__(
    self, files: listing.Listing, source: str, naming: columns.Naming
  ) -> None:
    self.listing, self._root, self._split_of = files, files.root, files.split_of
    self._source, self._naming = source, naming
    self._probe = functools.partial(caption_formats.probe, naming=naming)

  def best(self) -> list[CaptionFile]:
    """Returns the caption files of the highest-priority folder layout that matches."""
    layouts = (
      self._near_root,
      lambda: self._describe(self._published),
      lambda: self._one_set(self._with_captions(self._below_root)),
      self._beside_photographs,
      self._in_containers,
      self._refuse_relations,
      lambda: self._one_set(self._doubtful),
      lambda: self._describe(shard_sets.tables(self.listing)),
      self._unreadable,
    )
    return next(filter(None, (layout() for layout in layouts)), [])

  def with_other_splits(self, path: Path) -> list[CaptionFile]:
    """Returns `path` and, if it is a training file, the matching val and test files."""
    if shard_sets.is_shard(path):
      return self._describe(shard_sets.containing(self.listing, path))
    is_cocos = self._source == "coco" and path.name in COCO_NAMES
    is_training = self._split_of(path) == "train" and not is_cocos
    siblings = self._siblings(path) if is_training else []
    return self._describe([path, *filter(self._probe, siblings)])

  def _with_captions(self, paths: list[Path]) -> list[Path]:
    """Keeps the files that hold captions, except model output like `results.json`."""
    inputs = (path for path in paths if not listing.is_output(path))
    return [x for x in inputs if caption_formats.holds_captions(x, self._naming)]

  def _near_root(self) -> list[CaptionFile]:
    """Finds caption files in the root or in a folder such as `annotations/`.

    If COCO's or Flickr's standard files exist, this returns [] so that they are used.
    The exception is `source="custom"`, where a user's table of captions is preferred.
    """
    if self._published and self._source != "custom":
      return []
    paths = [path for path in self._near if path not in self._published]
    if self._published:
      tables = (*table.TEXT_SUFFIXES, *columns.WORKBOOKS)
      paths = [path for path in paths if path.suffix.lower() in tables]
    readable = self._with_captions(paths)
    called = list(filter(caption_formats.is_called_captions, paths))
    if called and readable and not set(called) & set(readable):
      raise UserError(
        f"{called[0]} is in none of the formats of docs/data.md, unlike "
        f"{some(readable)}. Name one with --config.data.captions=FILE."
      )
    return self._one_set(readable)

  @functools.cached_property
  def _published(self) -> list[Path]:
    """COCO's or Flickr's standard caption files, found by their file names."""
    root = self._root
    if self._source != "flickr":
      if paths := search(root, _KARPATHY_FILE):
        return paths
      if paths := coco_annotations(root):
        return paths + self._test_captions_beside(paths)
      if info := tfds_coco.find(root, self.listing):
        return [info]
    # The last name in each tuple (Kaggle's captions.txt or results.csv) is too generic
    # to show that the data is Flickr's, so it is skipped.
    is_surely_flickr = search(root, *_FLICKR_8K[:-1], *_FLICKR_30K[:-1])
    if self._source == "custom" and not is_surely_flickr:
      return []
    rivals = search(root, *_FLICKR_8K)[:1] + search(root, *_FLICKR_30K)[:1]
    return self._only_one(rivals)

  def _test_captions_beside(self, paths: list[Path]) -> list[Path]:
    """Finds other splits' files, such as `captions_test2017.json`, next to `paths`."""
    known = {None, "train", *(names.parse_split_name(x.stem).split for x in paths)}
    return [
      path
      for path in self.listing.files_in(paths[0].parent)
      if (name := names.parse_split_name(path.stem)).split not in known
      and [word for word in name.rest if not word.isdecimal()] == ["captions"]
      and path.suffix == ".json"
      and caption_formats.holds_captions(path)
    ]

  def _beside_photographs(self) -> list[CaptionFile]:
    """Finds per-photograph caption files, such as `dog.txt` for `dog.jpg`.

    They are ignored if most photographs lack one and another caption file exists.
    """
    texts = self._sidecars
    photos = sum(map(names.has_suffix, self.listing.walk(self._root)))
    if not texts or (2 * len(texts) < photos and self._doubtful):
      return []
    first_text = "".join(streams.top_lines(self._root / next(iter(texts))))
    if first_text and not any(map(str.isalpha, first_text)):
      return []  # Files of only numbers are object-detection labels, not captions.
    return [CaptionFile(self._root / x, photo=photo) for x, photo in texts.items()]

  @functools.cached_property
  def _doubtful(self) -> list[Path]:
    """Files near the root that parse as captions, but may be predictions or labels."""
    near = (path for path in self._below_root if path in self._near)
    return list(filter(self._probe, near))

  def _in_containers(self) -> list[CaptionFile]:
    """Finds the tars or Parquet files that hold photographs and their captions."""
    try:
      return self._describe(shard_sets.with_photos(self.listing))
    except UserError:
      if self._doubtful:  # A damaged archive may be unrelated to those captions.
        return []
      raise

  def _refuse_relations(self) -> list[CaptionFile]:
    """Raises for Open Images' relations, whose lists of labels look like captions."""
    for path in (x for x in self._near if x.suffix == ".csv"):
      if b"RelationshipLabel" in storage.read_range(path, 0, 256):
        raise UserError(f"{path} has relations, not captions. {fields.OTHER_GRAPHS}")
    return []

  def _unreadable(self) -> list[CaptionFile]:
    """Picks the likeliest caption file when none parses, to get a helpful error."""
    called = list(filter(caption_formats.is_called_captions, self._near))
    likely = [
      x for x in self._near if x.suffix != ".txt" or "caption" in x.name.lower()
    ]
    tables = [path for path in likely if path.suffix != ".json"]
    if tables:  # Of train.csv and val.csv, the first shows what is wrong with both.
      tables = [files[0] for files in self._sets(tables)]
    return self._describe(self._only_one(called or tables or likely))

  @functools.cached_property
  def _near(self) -> list[Path]:
    return _worth_opening(self.listing.near_root)

  @functools.cached_property
  def _below_root(self) -> list[Path]:
    """Possible caption files a few folders deep, except per-photograph text files."""
    files = self.listing.walk(self._root, listing.DEEPEST)
    others = (x for x in files if x not in self._sidecars and not names.has_suffix(x))
    return _worth_opening(self._root / file for file in others)

  @functools.cached_property
  def _sidecars(self) -> dict[str, str]:
    files = list(self.listing.walk(self._root))
    # File order affects the cache key, so a bucket's files stay sorted by full path.
    in_order = sorted(files) if storage.is_remote(self._root) else files
    return text_lines.match_sidecars(in_order)

  def _one_set(self, paths: list[Path]) -> list[CaptionFile]:
    """Chooses one data set's caption files among `paths`. Raises if that is ambiguous.

    A file called `captions` is preferred. Otherwise the choice is ambiguous if there is
    both a file for all splits (`birds.csv`) and unrelated per-split files
    (`cats_train.csv`).
    """
    if not (paths := self._without_copies(paths)):
      return []
    sets = self._sets(paths)
    whole = [files for files in sets if not self._split_of(files[0])]
    called = [files for files in whole if caption_formats.is_called_captions(files[0])]
    tables = [x for x in called if x[0].suffix.lower() in table.TEXT_SUFFIXES]
    parts = self._parts_of(whole[0][0], paths) if whole else []
    divided = [x for x in sets if self._split_of(x[0]) == "train" and x[0] not in parts]
    rivals = tables or called or whole + divided or sets
    self._only_one([files[0] for files in rivals])
    chosen = rivals[0]
    splits = set(map(self._split_of, chosen))
    parts = self._parts_of(chosen[0], paths)
    chosen += [path for path in parts if self._split_of(path) not in splits]
    siblings = [] if None in splits else self._siblings(chosen[0])
    if empty := [path for path in siblings if path not in chosen]:
      _log.warning("Found no captions in %s.", some(empty))
    if unused := [path for path in paths if path not in chosen]:
      _log.info("These also hold captions, and are not read: %s.", some(unused))
    return self._describe(chosen)

  def _only_one(self, paths: list[Path]) -> list[Path]:
    """Drops duplicate files, and raises if more than one file is then left."""
    if len(paths := self._without_copies(paths)) > 1:
      raise UserError(
        f"The captions in {self._root} could be any of {some(paths)}. Name one with "
        "--config.data.captions=FILE."
      )
    return paths

  def _without_copies(self, paths: list[Path]) -> list[Path]:
    """Drops byte-identical duplicates, unless they describe different photographs."""

    def rank(path: Path) -> tuple[bool, int]:
      return not caption_formats.is_called_captions(path), len(path.parts)

    by_size = collections.defaultdict(list)
    for path in sorted(paths, key=rank):
      by_size[self._split_of(path), path.stat().length].append(path)
    copies = set()
    for alike in (files for files in by_size.values() if len(files) > 1):
      originals: dict[str, Path] = {}
      for path, digest in zip(alike, digests.of_files(alike, None), strict=True):
        original = originals.setdefault(digest, path)
        if original != path and not self._have_separate_photos(original, path):
          _log.info("%s is a copy of %s, and is not read.", path, original)
          copies.add(path)
    return [path for path in paths if path not in copies]

  def _have_separate_photos(self, first: Path, second: Path) -> bool:
    """Tells whether two caption files each describe their own folder of photographs.

    An example is `cats/a.csv` and `dogs/a.csv`, if both folders hold photographs.
    """
    if first.parent == second.parent or self._set_key(first) != self._set_key(second):
      return False
    contents = (self.listing.walk(path.parent, depth=1) for path in (first, second))
    return all(any(map(names.has_suffix, files)) for files in contents)

  def _parts_of(self, whole: Path, paths: list[Path]) -> list[Path]:
    """Finds per-split files, like `test.csv`, that accompany the main file `whole`."""
    subject = names.parse_split_name(whole.stem).subject
    sets = self._sets([path for path in paths if self._split_of(path)])
    sets = [x for x in sets if names.parse_split_name(x[0].stem).subject <= subject]
    parts: list[Path] = []
    for files in sorted(sets, key=lambda x: (x[0].suffix != whole.suffix, -len(x))):
      covered = set(map(self._split_of, parts))
      parts += [path for path in files if self._split_of(path) not in covered]
    return sorted(parts)

  def _siblings(self, path: Path) -> list[Path]:
    """Finds the other splits' versions of `path`, such as `val.csv` for `train.csv`."""
    folders = [path.parent]
    if above := self.listing.split_folder_above(path):
      top, below = above[0].parent, path.parent.relative_to(above[0])
      folders = [top / name / below for name in self.listing.split_folders_in(top)]
    beside = (file for folder in folders for file in self.listing.files_in(folder))
    alike = _worth_opening(x for x in beside if x.suffix == path.suffix and x != path)
    return [file for file in alike if self._set_key(file) == self._set_key(path)]

  def _sets(self, paths: list[Path]) -> list[list[Path]]:
    """Groups paths that differ only in their split. The training file comes first."""
    sets = collections.defaultdict(list)
    for path in sorted(paths, key=lambda path: self._split_of(path) != "train"):
      sets[self._set_key(path)].append(path)
    return list(sets.values())

  def _set_key(self, path: Path) -> Hashable:
    """Returns a key that matching files, such as `train.csv` and `val.csv`, share."""
    folders = listing.folders_between(self._root, path)
    if not self._split_of(path):  # Group `cats/a.csv` with `dogs/a.csv`.
      return path.name, len(folders)
    words = (names.parse_split_name(name).rest for name in (*folders, path.stem))
    return *words, path.suffix.lower()

  def _describe(self, paths: list[Path]) -> list[CaptionFile]:
    """Wraps each path in a `CaptionFile`, with its split and likely photo folders."""
    files = []
    for path in paths:
      split = self._split_of(path)
      folders = ["/".join(listing.folders_between(self._root, path))]
      for top in ("", "images/") if split else ():
        splits = self.listing.split_folders_in(self._root / top)
        folders += [top + name for name in splits if splits[name] == split]
      folders = [y for x in folders if x for y in (x, f"{x}/images")]
      files.append(CaptionFile(path, split, folders=tuple(folders)))
    return files


def _worth_opening(paths: Iterable[Path]) -> list[Path]:
  """Keeps the files whose suffix belongs to a caption format.

  If a folder has 100 or more files with one suffix, they are likely one per image, and
  are dropped unless their names mention a split.
  """
  suffixes = {x for kind in caption_formats.FORMATS.values() for x in kind.suffixes}
  files = [x for x in paths if x.suffix.lower() in suffixes and x.name[0] not in ".~"]
  uncrowded = set(listing.without_crowds(files))
  kept = (x for x in files if x in uncrowded or names.parse_split_name(x.stem).split)
  return [path for path in kept if path.is_file()]
