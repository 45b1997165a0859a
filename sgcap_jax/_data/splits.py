"""Gives each image its split: from a file, or else by a hash."""

import collections
import dataclasses
import hashlib
import logging
from collections.abc import Mapping

from etils.epath import Path

from sgcap_jax._data import names
from sgcap_jax._data.flaws import Flaws
from sgcap_jax._data.formats import flickr, karpathy
from sgcap_jax._data.records import CaptionedImage
from sgcap_jax._errors import UserError

_log = logging.getLogger(__name__)
Images = list[CaptionedImage]


def hashed_fraction(image_id: str, salt: str) -> float:
  """A number in [0, 1) that depends on this image alone."""
  digest = hashlib.sha256(f"{salt}:{image_id}".encode()).digest()
  return int.from_bytes(digest[:6]) / 2**48


def as_in(images: Images, others: Images, path: Path, flaws: Flaws) -> Images:
  """With the splits that they have in another file."""
  splits = {image.image_id: image.split for image in others}
  for image in images:
    image.split = splits.get(image.coco_id or image.image_id)
    if image.split is None:
      why = f"{path} gives no split for image {image.image_id}. Add it."
      flaws.refuse(why, image.image_id)
  return [image for image in images if image.split]


def by_lists(images: Images, lists: Mapping[str, Path], flaws: Flaws) -> Images:
  """Where there is no list of training images, all unlisted ones are."""
  read = flickr.read_split_list if "train" in lists else karpathy.read_split_list
  splits: dict[str, str | None] = {}
  for split, path in lists.items():
    if not (ids := read(path)):
      raise UserError(f"{path} lists no images.")
    for image_id in ids:
      if (first := splits.setdefault(image_id, split)) not in (split, None):
        why = f"Image {image_id} is in both {lists[first]} and {path}. Keep it in one."
        flaws.refuse(why, image_id)
        splits[image_id] = None
  absent = dict.fromkeys(splits)
  for image in images:
    key = image.coco_id or names.canonical_id(names.stem(image.file_name))
    key = key if key in splits else image.image_id
    absent.pop(key, None)
    image.split = splits.get(key, None if "train" in lists else "train")
    if key not in splits and not image.split:
      flaws.note("images in no split list: left out", image.where)
  for image_id in absent:
    what = f"images in the {splits[image_id]} list without captions: left out"
    flaws.note(what, f"image {image_id}")
  return [image for image in images if image.split]


def by_groups(images: Images, flaws: Flaws) -> Images:
  """Spreads a table's splits over its groups, and refuses gaps and contradictions."""
  kept = []
  for members in _groups(images).values():
    given = {image.split: image for image in members if image.split}
    if len(given) == 1:
      kept += [dataclasses.replace(image, split=next(iter(given))) for image in members]
      continue
    why = "has no split, though other images do. Give it train, val or test."
    if given:
      places = " and ".join(f"{split} ({x.where})" for split, x in given.items())
      why = f"is of the group {members[0].group!r}, which is in {places}. Choose one."
    for image in members:
      flaws.refuse(f"{image.where}: {image.file_name} {why}", image.image_id)
  return kept


def hold_out(images: Images, seed: int, fractions: Mapping[str, float]) -> None:
  """Moves whole groups of training images to the splits that have none, by a hash."""
  present = {image.split for image in images}
  groups = _groups([image for image in images if image.split == "train"])
  draws = {name: hashed_fraction(name, f"split {seed}") for name in groups}
  waiting, bound = collections.deque(sorted(groups, key=draws.__getitem__)), 0.0
  wanted = [x for x in ("test", "val") if x not in present and fractions[x]]
  for position, split in enumerate(wanted):
    _log.info("No file gives a %s split: choosing one by a hash.", split)
    bound += fractions[split]
    # However few the groups are, each split gets one if there are enough.
    is_empty, later = True, len(wanted) - position
    while len(waiting) > later and (is_empty or draws[waiting[0]] < bound):
      is_empty = False
      for image in groups[waiting.popleft()]:
        image.split = split


def _groups(images: Images) -> dict[str, Images]:
  groups = collections.defaultdict(list)
  for image in images:
    groups[f"group/{image.group}" if image.group else image.image_id].append(image)
  return groups
