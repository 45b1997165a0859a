"""Finds a data set's caption and split files, and reads them into records."""

import collections
import dataclasses
import hashlib
import logging
from typing import Any

from etils.epath import Path

from sgcap_jax import _files
from sgcap_jax._data.formats import coco, karpathy
from sgcap_jax._data.records import CaptionedImage
from sgcap_jax._errors import UserError, some
from sgcap_jax._text import tokenizer

_log = logging.getLogger(__name__)

HOW_TO_GET_COCO = """\
Download and unpack into one folder, say ~/coco:
  http://images.cocodataset.org/zips/train2014.zip    (13 GB)  -> train2014/
  http://images.cocodataset.org/zips/val2014.zip      (6 GB)   -> val2014/
  https://cs.stanford.edu/people/karpathy/deepimagesent/caption_datasets.zip
                                                               -> dataset_coco.json
COCO's own annotations/captions_{train,val}2014.json can stand in for the last.
Then add:  --config.data.root=~/coco
For scene graphs, add a folder of Visual Genome's or VRD's to train a parser on,
--config.graphs.root=FOLDER, or take them from boxes: --config.graphs.source=spatial
To try the program with no data at all:  --config=configs/demo.py"""


@dataclasses.dataclass(frozen=True)
class CaptionFiles:
  """Where a data set's captions and splits are written down."""

  captions: list[Path]
  split_dataset: Path | None  # dataset_coco.json, if read for its splits alone
  split_lists: dict[str, Path]

  def paths(self) -> list[Path]:
    dataset = [self.split_dataset] if self.split_dataset else []
    return [*self.captions, *dataset, *self.split_lists.values()]


def find(root: Path | None, captions: Path | None) -> CaptionFiles:
  """Looks in the usual places under `root` for whatever is not named."""

  def search(*names: str) -> list[Path]:
    folders = [root, root / "annotations", root / "splits"] if root else []
    places = ([f / name for f in folders if (f / name).is_file()] for name in names)
    return [paths[0] for paths in places if paths]

  if captions and not captions.is_file():
    raise UserError(f"data.captions is {captions}, which is not a file.")
  dataset = search("dataset_coco.json")
  files = (
    ([captions] if captions else [])
    or dataset
    or search("captions_train2014.json", "captions_val2014.json")
    or search("captions_train2017.json", "captions_val2017.json")
  )
  if not files:
    problem = f"{root} holds no COCO captions" if root else "data.root is not set"
    raise UserError(f"{problem}.\n{HOW_TO_GET_COCO}")
  lists = {
    split: path
    for split in ("val", "test")
    for path in search(f"karpathy_{split}_images.txt")
  }
  if len(lists) == 1:
    raise UserError(
      f"Found {some(lists.values())} alone. Splits need both "
      "karpathy_val_images.txt and karpathy_test_images.txt."
    )
  if dataset:
    return CaptionFiles(files, None if files == dataset else dataset[0], {})
  return CaptionFiles(files, None, lists)


def read_references(path: Path) -> dict[str, list[str]]:
  """Captions by image id, from a file in COCO's layout or Karpathy's."""
  content = _files.read_json(path)
  if karpathy.is_dataset(content):
    images = karpathy.parse_dataset(content, path)
    _check_distinct(images, [path])
    return {image.image_id: image.captions for image in images if image.captions}
  return coco.parse_references(content, path)


def read(
  files: CaptionFiles, *, split_seed: int, val_fraction: float, test_fraction: float
) -> dict[str, dict[str, Any]]:
  """The records of the captions store by image id, in order of id."""
  images = [image for path in files.captions for image in _read_images(path)]
  _check_distinct(images, files.captions)
  unsplit = [image for image in images if image.split is None]
  if unsplit and files.split_dataset:
    _split_as(unsplit, files.split_dataset)
  elif unsplit and files.split_lists:
    _split_by_lists(unsplit, files.split_lists)
  elif unsplit:
    _log.info("Found no Karpathy splits: splitting by a hash of the image id.")
    for image in unsplit:
      draw = hashed_fraction(image.image_id, f"split {split_seed}")
      held_out = "test" if draw < test_fraction else "val"
      image.split = held_out if draw < test_fraction + val_fraction else "train"

  records, wordless, uncaptioned = {}, [], []
  for image in sorted(images, key=lambda image: (len(image.image_id), image.image_id)):
    tokenized = [(text, " ".join(tokenizer.tokenize(text))) for text in image.captions]
    wordless += [image.image_id for _, tokens in tokenized if not tokens]
    kept = [(text, tokens) for text, tokens in tokenized if tokens]
    if not kept:
      uncaptioned.append(image.image_id)
      continue
    records[image.image_id] = {
      "split": image.split,
      "file_name": image.file_name,
      "captions": [text for text, _ in kept],
      "tokens": [tokens for _, tokens in kept],
    }
  if wordless:
    _log.warning("Left out captions without a word, of images %s.", some(wordless))
  if uncaptioned:
    _log.warning("Left out images without a caption: %s.", some(uncaptioned))
  if not records:
    raise UserError(f"There are no captions in {some(files.captions)}.")
  return records


def hashed_fraction(image_id: str, salt: str) -> float:
  """A number in [0, 1) that depends on this image alone."""
  digest = hashlib.sha256(f"{salt}:{image_id}".encode()).digest()
  return int.from_bytes(digest[:6]) / 2**48


def _read_images(path: Path) -> list[CaptionedImage]:
  content = _files.read_json(path)
  if karpathy.is_dataset(content):
    return karpathy.parse_dataset(content, path)
  return coco.parse_captions(content, path)


def _check_distinct(images: list[CaptionedImage], paths: list[Path]) -> None:
  counts = collections.Counter(image.image_id for image in images)
  if repeated := [image_id for image_id, count in counts.items() if count > 1]:
    raise UserError(f"{some(paths)}: images listed twice: {some(repeated)}. Keep one.")


def _split_as(images: list[CaptionedImage], path: Path) -> None:
  listed = karpathy.parse_dataset(_files.read_json(path), path)
  _check_distinct(listed, [path])
  splits = {image.image_id: image.split for image in listed}
  if absent := [image.image_id for image in images if image.image_id not in splits]:
    raise UserError(f"{path} gives no split for images {some(absent)}. Add them.")
  for image in images:
    image.split = splits[image.image_id]


def _split_by_lists(images: list[CaptionedImage], lists: dict[str, Path]) -> None:
  val, test = (set(karpathy.read_split_list(lists[split])) for split in ("val", "test"))
  if val & test:
    raise UserError(
      f"Images {some(sorted(val & test))} are in both {lists['val']} and "
      f"{lists['test']}. Keep each in one."
    )
  splits = dict.fromkeys(val, "val") | dict.fromkeys(test, "test")
  for image in images:
    image.split = splits.get(image.image_id, "train")
