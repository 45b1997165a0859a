"""Reads a data set's captions, and the predictions and references used in scoring."""

import collections
import dataclasses
import itertools
import logging
import re
from collections.abc import Mapping, Sequence

import numpy as np
from etils.epath import Path

from sgcap_jax._errors import UserError, some
from sgcap_jax._text import markers
from sgcap_jax._text.tokenizers import Tokenizer
from sgcap_jax.data._captions import caption_formats, splits
from sgcap_jax.data._captions.caption_files import CaptionFile, CaptionFiles
from sgcap_jax.data._captions.formats import coco, columns, packed, rows
from sgcap_jax.data._captions.formats.columns import CaptionSource
from sgcap_jax.data._captions.splits import Images
from sgcap_jax.data._io import fields, limits, names, packed_photos
from sgcap_jax.data._io.issues import DataIssues
from sgcap_jax.data._records import CaptionedImage, Record

Records = dict[str, Record]  # by image id, in order of id
_log = logging.getLogger(__name__)
_MISSING_FROM_FLICKR_8K = "2258277193_586949ec62.jpg.1"  # captioned, but has no photo
_MISSING_VALUE = re.compile(
  r"[<(\[]?(?:nan|nat|n/?a|n\.a|null|none|nil|undefined|missing|no caption|todo|tbd"
  r"|\\n|object object)[>)\]]?\.?",
  re.IGNORECASE,
)
# A spreadsheet's errors, in any language: #N/A, #REF!, #WERT!, #¿NOMBRE?, Err:502.
_FAILED_FORMULA = re.compile(r"#(?:N/[AD]|NV|GETTING_DATA|[^\sa-z]+[!?])|Err:\d+")


@dataclasses.dataclass(frozen=True)
class Photographs:
  """Hints about splits that come from the photograph files: folders and duplicates."""

  folders: Mapping[str, str] = dataclasses.field(default_factory=dict)  # id -> split
  copies: Sequence[Sequence[str]] = ()  # groups of ids of near-duplicate photographs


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
  """Reads and tokenises captions, and assigns each image to a split.

  If the data has no val or test split, one is sampled by hashing the images' names.
  """
  photos = photos or Photographs()
  given = with_given_splits(files, issues)
  images = tokenize(given.images, tokenizer, issues)
  if photos.folders:
    for image in images:
      image.split = photos.folders.get(image.image_id, image.split)
    images = splits.spread_over_groups(images, issues)
  if not given.is_final:
    fractions = {"val": val_fraction, "test": test_fraction}
    splits.hold_out(images, split_seed, fractions, photos.copies)
  return as_records(images, files, issues)


def with_given_splits(files: CaptionFiles, issues: DataIssues) -> splits.Given:
  """Reads the images that have usable captions, with any splits the data provides."""
  images = read_files(files, issues)
  _drop_markers(images, issues)
  _drop_placeholders(images, issues)
  if not (images := [image for image in images if _is_usable(image, issues)]):
    return splits.Given([])
  for image in images:
    image.coco_id = image.coco_id if files.is_coco else names.coco_id(image.file_name)
  return splits.follow(images, files, issues)


def read_images(path: Path, issues: DataIssues) -> Images:
  return caption_formats.read(CaptionSource(path), issues)


def read_files(files: CaptionFiles, issues: DataIssues) -> Images:
  """Reads every caption file, and returns one entry for each distinct image."""
  parts = [(file, _read_file(file, files, issues)) for file in files.files]
  kept = packed.merged(
    _without_side_splits([x for _, part in parts for x in part], issues)
  )
  is_kept = set(map(id, kept))
  parts = [(file, [x for x in part if id(x) in is_kept]) for file, part in parts]
  whole = [image for file, images in parts if not file.split for image in images]
  by_split = [images for file, images in parts if file.split]
  _make_ids_unique(by_split or [images for _, images in parts])
  in_splits = splits.distinct([x for images in by_split for x in images], issues)
  # A per-split file such as test.csv may repeat images that captions.csv also has.
  known = names.ByPath((image.file_name, image) for image in whole if in_splits)
  added = []
  for image in in_splits:
    if whole and len(repeated := known.named(image.file_name)) == 1:
      repeated[0].file_split = image.file_split
    else:
      added.append(image)
  return splits.distinct(whole + added, issues)


def tokenize(images: Images, tokenizer: Tokenizer, issues: DataIssues) -> Images:
  """Tokenises captions, dropping empty ones and any image that is left with none."""
  for image in images:
    with issues.record(image.image_id):
      limits.check(len(image.captions), "captions of an image", image.where)
      tokens = [" ".join(tokenizer.split(text)) for text in image.captions]
      _keep_captions(image, tokens, issues)
      image.tokens = list(filter(None, tokens))
  return [image for image in images if image.tokens]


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


def is_placeholder(caption: str) -> bool:
  """Tells whether a caption is a missing-value marker, such as `N/A` or `#REF!`."""
  text = caption.strip()
  return bool(_MISSING_VALUE.fullmatch(text) or _FAILED_FORMULA.fullmatch(text))


def _drop_markers(images: Images, issues: DataIssues) -> None:
  """Strips markers such as `<start>` and `<end>` from the captions, in place."""
  bare = iter(markers.unwrap([text for image in images for text in image.captions]))
  for image in images:
    for position, text in enumerate(image.captions):
      image.captions[position] = next(bare)
      if image.captions[position] != text:
        issues.note("captions with start or end markers: markers dropped", image.where)


def _drop_placeholders(images: Images, issues: DataIssues) -> None:
  for image in images:
    for _ in filter(is_placeholder, image.captions):
      issues.note("placeholders such as N/A for a caption: left out", image.where)
    image.captions = [text for text in image.captions if not is_placeholder(text)]


def _is_usable(image: CaptionedImage, issues: DataIssues) -> bool:
  """Tells whether an image has a usable caption. If not, logs why in `issues`."""
  if image.file_name == _MISSING_FROM_FLICKR_8K:
    issues.note("images that Flickr8k has no photograph of: left out", image.where)
    return False
  if not any(words := [text.strip() for text in image.captions]):
    _keep_captions(image, words, issues)
  return bool(image.captions)


def _keep_captions(image: CaptionedImage, words: list[str], issues: DataIssues) -> None:
  """Drops the captions of `image` that have no words, and logs them in `issues`.

  `words[i]` is the cleaned text of caption i.
  """
  image.captions = [text for text, x in zip(image.captions, words, strict=True) if x]
  for _ in range(words.count("")):
    issues.note("captions without a word: left out", image.where)
  if not image.captions:
    issues.note("images without a caption: left out", image.where)


def _without_side_splits(images: Images, issues: DataIssues) -> Images:
  """Drops the images of a split such as `qual_test`, if there is a plain `test`."""
  plain = {x.split or x.file_split for x in images if not x.is_in_side_split}
  kept = []
  for image in images:
    if image.is_in_side_split and image.split in plain:
      issues.note(f"images of a further {image.split} split: left out", image.where)
    else:
      kept.append(image)
  return kept


def _read_file(file: CaptionFile, files: CaptionFiles, issues: DataIssues) -> Images:
  """Reads the images in a caption file, and makes their paths relative to `root`."""
  source, root = CaptionSource(file.path, files.naming, file.photo), files.root
  images = caption_formats.read(source, issues)
  sample = [x.file_name for x in images[:20] if not names.coco_id(x.file_name)]
  places = itertools.product(file.folders, sample)
  folder = next((x for x, name in places if root and (root / x / name).is_file()), None)
  for image in images:
    image.file_split = file.split
    if packed_photos.digest_in(image.file_name):
      image.file_name = image.file_name.removeprefix(f"{root}/")
    elif folder:
      image.file_name = names.clean_path(f"{folder}/{image.file_name}")
  return images


def _make_ids_unique(files: list[Images]) -> None:
  """Replaces all ids with paths if two files use one id for different photographs."""
  uses = collections.defaultdict(list)
  for number, images in enumerate(files):
    for image in images:
      uses[image.image_id].append((number, image.file_name))
  sides = (zip(*pairs, strict=True) for pairs in uses.values())
  if any(len(set(numbers)) > 1 and len(set(photos)) > 1 for numbers, photos in sides):
    everything = [image for images in files for image in images]
    stems = collections.Counter(
      map(names.id_of_photo, {x.file_name for x in everything})
    )
    for image in everything:
      stem = names.id_of_photo(image.file_name)  # a.jpg and a.png keep their suffixes.
      image.image_id = stem if stems[stem] == 1 else image.file_name
      image.has_own_id, image.coco_id = False, names.coco_id(image.file_name)


class References(dict[str, list[str]]):
  """Reference captions by image id.

  Attributes:
    left_out: the ids of the images whose captions were all dropped, because they were
      flagged as unusable or were placeholders such as `N/A`.
    file_names: the photographs' names by image id, where the file gives them.
  """

  def __init__(self, images: Sequence[CaptionedImage], left_out: set[str]) -> None:
    super().__init__((x.image_id, x.captions) for x in images if x.captions)
    self.left_out = left_out
    self.file_names = {x.image_id: x.file_name for x in images if x.file_name}


def read_references(path: Path) -> References:
  source, issues = CaptionSource(path, columns.REFERENCES), DataIssues()
  content = source.json
  if isinstance(content, dict) and _are_coco_entries(content.get("annotations")):
    images = _coco_references(content, path, issues)
  else:
    images = splits.distinct(caption_formats.read(source, issues), issues)
  had_captions = {image.image_id for image in images if image.captions}
  _drop_placeholders(images, issues)
  empty = {image.image_id for image in images if not image.captions}
  left_out = empty if rows.FLAGGED in issues.handled else empty & had_captions
  for what, kind in issues.handled.items():
    if what.endswith("left out"):
      _log.warning("%d %s (first: %s).", kind["count"], what, kind["first"][0])
  if not (references := References(images, left_out)):
    raise UserError(f"There are no captions in {path}.")
  return references


def read_results(path: Path) -> dict[str, str]:
  """Reads a model's caption for each image, by the image's id or file name."""
  source, issues = CaptionSource(path, columns.RESULTS), DataIssues()
  content = source.json
  if isinstance(content, dict) and _are_coco_entries(content.get("annotations")):
    content = content["annotations"]
  elif isinstance(content, dict) and content.keys() >= {"file", "caption"}:
    source.json = [content]  # `sgcap caption` prints a single object for a single file.
  if _are_coco_entries(content) or content in ([], {}):
    return coco.parse_results(content, path)
  images = splits.distinct(caption_formats.read(source, issues), issues)
  if rows.FAILED in issues.handled:
    failed = [image.file_name for image in images if not image.captions]
    _log.warning("%s has an error for %s: not scored.", path.name, some(failed))
    images = [image for image in images if image.captions]
  if not images:
    raise UserError(f"There are no captions in {path}.")
  for image in images:
    if len(image.captions) != 1:
      raise UserError(
        f"{image.where}: image {image.image_id} has {len(image.captions)} captions in "
        f"{path.name}. Results have one for each image."
      )
  return {image.image_id: image.captions[0] for image in images}


def by_reference_ids(
  results: Mapping[str, str], references: Mapping[str, Sequence[str]]
) -> dict[str, str]:
  """Returns the predicted captions in `results`, keyed by the ids in `references`.

  The keys of `results` may be image ids, photograph paths or COCO ids.
  """
  left_out, file_names = set(), {}
  if isinstance(references, References):
    left_out, file_names = references.left_out, references.file_names
  known = references.keys() | left_out
  by_coco_id = {names.coco_id(i): i for i in known}
  by_path = names.ByPath((file_names.get(i, i), i) for i in known - results.keys())
  matched = {}
  for key, caption in results.items():
    ids = [key, names.id_of_photo(key), by_coco_id.get(key), names.coco_id(key)]
    may_be_path = key not in known and not key.isdecimal()
    if may_be_path and len(alike := by_path.named(key)) == 1:
      ids.insert(1, alike[0])
    if (image_id := next((i for i in ids if i and i in known), key)) in matched:
      raise UserError(f"There is a second caption for image {image_id}. Keep one.")
    matched[image_id] = caption
  if unscored := [image_id for image_id in matched if image_id in left_out]:
    _log.warning("No reference is left for images %s: not scored.", some(unscored))
  return {i: caption for i, caption in matched.items() if i not in left_out}


def _are_coco_entries(value: object) -> bool:
  """Tells whether a value is a list of COCO's {image_id, caption} entries."""
  first = value[0] if isinstance(value, list) and value else None
  if not isinstance(first, dict) or not first.keys() >= {"image_id", "caption"}:
    return False
  keys = tuple(first)
  is_text = not isinstance(first["caption"], list)
  return is_text and columns.RESULTS.roles(keys)["caption"] == [keys.index("caption")]


def _coco_references(content: Record, path: Path, issues: DataIssues) -> Images:
  """Reads COCO-format references. Scoring needs no `images` list, so it is optional."""
  file_names, entries = {}, content.get("images")
  for entry in entries if isinstance(entries, list) else ():
    with DataIssues(skips=True).record():
      image_id = fields.identifier(entry, "id", "")
      file_names[image_id] = fields.name(entry, "file_name", "")
  return [
    CaptionedImage(i, file_names.get(i, ""), texts, f"{path}, image {i}")
    for i, texts in coco.parse_annotations(content, path, issues).items()
  ]
