"""Reads a data set's captions into the records of their store."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
from etils.epath import Path

from sgcap_jax._errors import some
from sgcap_jax._text.tokenizers import Tokenizer
from sgcap_jax.data._captions import caption_formats, cleaning, given_splits, splits
from sgcap_jax.data._captions.caption_files import CaptionFile, CaptionFiles
from sgcap_jax.data._captions.formats import flickr
from sgcap_jax.data._captions.formats.source import Source
from sgcap_jax.data._captions.scored import (
  by_reference_ids,
  read_references,
  read_results,
)
from sgcap_jax.data._captions.splits import Images
from sgcap_jax.data._io import limits, names
from sgcap_jax.data._io.issues import DataIssues
from sgcap_jax.data._records import CaptionedImage, Record

__all__ = ["by_reference_ids", "read_references", "read_results"]
Records = dict[str, Record]  # by image id, in order of id


@dataclasses.dataclass(frozen=True)
class Photographs:
  """What the photographs themselves say about splits, by image id."""

  folders: Mapping[str, str] = dataclasses.field(default_factory=dict)
  copies: Sequence[Sequence[str]] = ()


def read(
  files: CaptionFiles,
  issues: DataIssues,
  *,
  tokenizer: Tokenizer,
  split_seed: int,
  val_fraction: float,
  test_fraction: float,
  photos: Photographs | None = None,
) -> Records:
  given, photos = with_given_splits(files, issues), photos or Photographs()
  images = tokenized(given.images, tokenizer, issues)
  if photos.folders:
    for image in images:
      image.split = photos.folders.get(image.image_id, image.split)
    images = splits.by_groups(images, issues)
  if not given.is_final:
    fractions = {"val": val_fraction, "test": test_fraction}
    splits.hold_out(images, split_seed, fractions, photos.copies)
  return as_records(images, files, issues)


def with_given_splits(files: CaptionFiles, issues: DataIssues) -> given_splits.Given:
  images = read_files(files, issues)
  cleaning.drop_markers(images, issues)
  cleaning.drop_placeholders(images, issues)
  images = [image for image in images if _has_captions(image, issues)]
  for image in images:
    image.coco_id = image.coco_id if files.is_coco else names.coco_id(image.file_name)
  return (
    given_splits.follow(images, files, issues) if images else given_splits.Given([])
  )


def read_images(path: Path, issues: DataIssues) -> Images:
  return caption_formats.read(Source(path), issues)


def read_files(files: CaptionFiles, issues: DataIssues) -> Images:
  """The images of all the files, each once."""
  parts = [(file, _read_file(file, files.root, issues)) for file in files.files]
  whole = [x for file, images in parts if not file.split for x in images]
  of_splits = [images for file, images in parts if file.split]
  _tell_apart(of_splits or [images for _, images in parts])
  labelled = splits.distinct([x for images in of_splits for x in images], issues)
  if whole and labelled:  # A split's file may repeat images of one that has them all.
    known = names.ByPath((image.file_name, image) for image in whole)
    repeats = [(x, known.named(x.file_name)) for x in labelled]
    labelled = [x for x, same in repeats if len(same) != 1]
    for image, (same,) in (pair for pair in repeats if len(pair[1]) == 1):
      same.file_split = image.file_split
  return splits.distinct(whole + labelled, issues)


def tokenized(images: Images, tokenizer: Tokenizer, issues: DataIssues) -> Images:
  """Tokenises captions. Drops those without a word, and images left with none."""
  for image in images:
    with issues.record(image.image_id):
      limits.check(len(image.captions), "captions of an image", image.where)
      words = (" ".join(tokenizer.split(text)) for text in image.captions)
      pairs = list(zip(image.captions, words, strict=True))
      image.captions = [text for text, tokens in pairs if tokens]
      image.tokens = [tokens for _, tokens in pairs if tokens]
      for _ in range(len(pairs) - len(image.captions)):
        issues.note("captions without a word: left out", image.where)
      if not image.captions:
        issues.note("images without a caption: left out", image.where)
  return [image for image in images if image.tokens]


def has_photograph(image: CaptionedImage, issues: DataIssues) -> bool:
  if image.file_name == flickr.NO_PHOTOGRAPH:
    issues.note("images that Flickr8k has no photograph of: left out", image.where)
  return image.file_name != flickr.NO_PHOTOGRAPH


def as_records(images: Images, files: CaptionFiles, issues: DataIssues) -> Records:
  if not images:
    counts = "".join(f" {x['count']:,} {what}." for what, x in issues.handled.items())
    why = f"There are no captions to use in {some(files.paths())}.{counts}"
    raise DataIssues(skipped=issues.skipped).error(why)
  return {
    image.image_id: {
      "split": image.split,
      "file_name": image.file_name,
      "captions": image.captions,
      "tokens": image.tokens,
      "size": np.array(image.size or [], np.float32),
      "coco_id": image.coco_id or "",
      "imgid": image.imgid or "",
      "group": [image.group] if image.group else [],
    }
    for image in sorted(images, key=lambda x: (len(x.image_id), x.image_id))
  }


def _has_captions(image: CaptionedImage, issues: DataIssues) -> bool:
  """Whether an image is usable. One without captions needs no split."""
  if not has_photograph(image, issues):
    return False
  if any(map(str.strip, image.captions)):
    return True
  for _ in image.captions:
    issues.note("captions without a word: left out", image.where)
  issues.note("images without a caption: left out", image.where)
  return False


def _read_file(file: CaptionFile, root: Path | None, issues: DataIssues) -> Images:
  """Reads a file's images, with their file names made relative to the root."""
  images = caption_formats.read(Source(file.path, photo=file.photo), issues)
  tried = [x.file_name for x in images[:20] if not names.coco_id(x.file_name)]
  folders = file.folders if root else ()
  found = (x for x in folders if root and any((root / x / y).is_file() for y in tried))
  folder = next(found, None)
  for image in images:
    image.file_split = file.split
    if folder:
      image.file_name = names.clean_path(f"{folder}/{image.file_name}")
  return images


def _tell_apart(parts: list[Images]) -> None:
  """Makes paths the ids, where each file numbers or names its images afresh."""
  uses = collections.defaultdict(set)
  for number, images in enumerate(parts):
    for image in images:
      uses[image.image_id].add((number, image.file_name))
  if any(len({n for n, _ in x}) > 1 < len({f for _, f in x}) for x in uses.values()):
    for image in (image for images in parts for image in images):
      image.image_id, image.has_own_id = names.id_of_photo(image.file_name), False
      image.coco_id = names.coco_id(image.file_name)
