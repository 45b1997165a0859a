"""Finds a data set's caption and split files."""

import dataclasses
import logging
from collections.abc import Sequence

from etils.epath import Path

from sgcap_jax._errors import UserError, some
from sgcap_jax.data._captions import caption_search, listing, other_lists, split_search
from sgcap_jax.data._captions.split_lists import Lists
from sgcap_jax.data._datasets import tfds_coco

_log = logging.getLogger(__name__)
HOW_TO_GET = {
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
_FOLDERS = ("", "annotations", "splits", "Flickr8k_text", "flickr30k_images")
_COCO_YEARS = tuple(
  (f"captions_train{year}.json", f"captions_val{year}.json") for year in (2014, 2017)
)
COCO_NAMES = {name for year in _COCO_YEARS for name in year}
FLICKR_8K = ("dataset_flickr8k.json", "Flickr8k.token.txt", "captions.txt")
FLICKR_30K = ("dataset_flickr30k.json", "results_20130124.token", "results.csv")
KARPATHY_LISTS = {split: f"karpathy_{split}_images.txt" for split in ("val", "test")}
FLICKR_LISTS = {
  split: f"Flickr_8k.{word}Images.txt"
  for split, word in (("train", "train"), ("val", "dev"), ("test", "test"))
}


@dataclasses.dataclass(frozen=True)
class CaptionFile:
  """What a file's name and place say about the captions in it."""

  path: Path
  split: str | None = None
  photo: str | None = None  # that it is named after, from the root
  folders: tuple[str, ...] = ()  # under the root, that its names may start from


@dataclasses.dataclass(frozen=True)
class CaptionFiles:
  """Where a data set's captions and splits are written down."""

  files: list[CaptionFile]
  split_dataset: Path | None  # dataset_coco.json, if read for its splits alone
  split_lists: dict[str, Path]  # the published ones, by split
  is_coco: bool  # Or else a file in its layout may number the images in its own way.
  own_lists: Lists = dataclasses.field(default_factory=dict)  # known by their names
  root: Path | None = None
  is_named: bool = False  # by `data.captions`, so lists may be of other captions
  candidates: Sequence[other_lists.Candidate] = ()  # for lists, by their contents
  shards: Sequence[Path] = ()  # that the captions' file describes

  @property
  def captions(self) -> list[Path]:
    return [file.path for file in self.files]

  @property
  def has_karpathys_splits(self) -> bool:
    has_dataset = self.split_dataset or self.files[0].path.name == "dataset_coco.json"
    return bool(self.split_lists or (self.is_coco and has_dataset))

  def paths(self) -> list[Path]:
    dataset = [self.split_dataset] if self.split_dataset else []
    lists = [*self.split_lists.values(), *self.own_lists]
    return [*self.captions, *self.shards, *dataset, *lists]


def find(root: Path | None, captions: Path | None, source: str) -> CaptionFiles:
  """Finds the files of captions and splits: those named, and the rest under `root`."""
  check_places(root, captions, source)
  photos: dict[Path, str] = {}
  if captions:
    is_cocos = source == "coco" and captions.name in COCO_NAMES
    paths = [captions] if is_cocos else caption_search.with_siblings(captions, root)
  else:
    paths, photos = _under(root, source) if root else ([], {})
  if not paths:
    raise nothing_found(root, source)
  if tfds_coco.is_info(paths[0]):
    shards = [part.shard.path for part in tfds_coco.parts(paths[0])]
    return CaptionFiles([CaptionFile(paths[0])], None, {}, True, shards=shards)
  files = [_described(path, root, photos.get(path)) for path in paths]
  if paths[0].name == "dataset_coco.json":
    unused = other_lists.find(root or paths[0].parent, paths, (), depth=0)
    return CaptionFiles(files, None, {}, True, candidates=unused)
  is_30k = paths[0].name in FLICKR_30K
  if not is_30k:
    published_lists(root, FLICKR_LISTS)
  karpathy = published_lists(root, KARPATHY_LISTS)
  others = ("karpathy_", "Flickr_8k.") if is_30k else ("karpathy_",)
  folder, depth = (root, listing.DEEPEST) if root else (paths[0].parent, 0)
  own = split_search.find(folder, paths, others)
  of_8k = search(root, *FLICKR_LISTS.values()) if is_30k else []
  if of_8k:
    _log.info("These lists are Flickr8k's, and are not used: %s.", some(of_8k))
  taken = [*own, *karpathy.values(), *of_8k]
  candidates = other_lists.find(folder, paths, taken, depth)
  dataset = next(iter(search(root, "dataset_coco.json")), None)
  return CaptionFiles(
    files, dataset, karpathy, source == "coco", own, root, bool(captions), candidates
  )


def check_places(root: Path | None, captions: Path | None, source: str) -> None:
  if root and not root.is_dir():
    raise UserError(f"data.root is {root}, which is no folder.\n{HOW_TO_GET[source]}")
  if captions and not captions.is_file():
    raise UserError(f"data.captions is {captions}, which is not a file.")


def nothing_found(root: Path | None, source: str) -> UserError:
  problem = f"{root} holds no captions" if root else "data.root is not set"
  return UserError(f"{problem}.\n{HOW_TO_GET[source]}")


def coco_annotations(root: Path | None) -> list[Path]:
  return next(filter(None, (search(root, *year) for year in _COCO_YEARS)), [])


def search(root: Path | None, *names: str) -> list[Path]:
  folders = [root / name for name in _FOLDERS] if root else []
  places = ([f / name for f in folders if (f / name).is_file()] for name in names)
  return [paths[0] for paths in places if paths]


def published_lists(root: Path | None, names: dict[str, str]) -> dict[str, Path]:
  lists = {split: path for split, x in names.items() for path in search(root, x)}
  if 0 < len(lists) < len(names):
    raise UserError(
      f"Found {some(lists.values())} alone. Splits need all of {some(names.values())}."
    )
  return lists


def find_coco(root: Path) -> list[Path]:
  if files := search(root, "dataset_coco.json") or coco_annotations(root):
    return files
  return [info] if (info := tfds_coco.find(root)) else []


def find_flickr(root: Path) -> list[Path]:
  found = search(root, *FLICKR_8K)[:1] + search(root, *FLICKR_30K)[:1]
  return caption_search.only_one(root, found)


def _under(root: Path, source: str) -> caption_search.Found:
  usual = find_coco(root) if source != "flickr" else []
  if usual and usual[0].name in COCO_NAMES:  # Others in its layout have test captions.
    usual += caption_search.of_other_splits(usual)
  if source == "custom":
    flickr = search(root, *FLICKR_8K[:2])[:1] + search(root, *FLICKR_30K[:2])[:1]
    return caption_search.find(root, usual or (flickr and find_flickr(root)))
  usual = usual or find_flickr(root)
  return (usual, {}) if usual else caption_search.find(root, [])


def _described(path: Path, root: Path | None, photo: str | None) -> CaptionFile:
  if photo:
    return CaptionFile(path, photo=photo)
  split = caption_search.split_of(path, root)
  own = "/".join(listing.folders_of(path, root))
  folders = [own, f"{own}/images"] if own else []
  if root and split:
    folders += listing.split_folders(root).get(split, [])
  return CaptionFile(path, split, None, tuple(folders))
