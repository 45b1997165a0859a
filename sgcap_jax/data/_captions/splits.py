"""Gives images their splits: by a published file, by their groups, or by a hash."""

import collections
import dataclasses
import hashlib
import logging
import posixpath
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from etils.epath import Path

from sgcap_jax._errors import UserError, some
from sgcap_jax.data._io import names
from sgcap_jax.data._io.issues import DataIssues
from sgcap_jax.data._records import CaptionedImage

Images = list[CaptionedImage]


def hashed_fraction(image_id: str, salt: str) -> float:
  """A number in [0, 1) that depends on this image alone."""
  digest = hashlib.sha256(f"{salt}:{image_id}".encode()).digest()
  return int.from_bytes(digest[:6]) / 2**48


def distinct(images: Images, issues: DataIssues) -> Images:
  """Refuses an image that is listed twice, which could be in two splits."""
  entries = collections.defaultdict(list)
  for image in images:
    entries[image.image_id].append(image)
  for image_id, found in entries.items():
    if len(found) > 1:
      places = some([x.where + f" ({x.split})" * bool(x.split) for x in found])
      issues.refuse(f"Image {image_id} is listed twice: {places}. Keep one.", image_id)
  return [found[0] for found in entries.values() if len(found) == 1]


def as_in(images: Images, others: Images, path: Path, issues: DataIssues) -> Images:
  """The images with the splits that they have in another file."""
  splits = {image.image_id: image.split for image in others}
  for image in images:
    image.split = splits.get(image.coco_id or image.image_id)
    if image.split is None:
      why = f"{path} gives no split for image {image.image_id}. Add it."
      issues.refuse(why, image.image_id)
  return [image for image in images if image.split]


def by_lists(
  images: Images,
  lists: Mapping[str, Path],
  read: Callable[[Path], list[str]],
  issues: DataIssues,
) -> Images:
  """The images with their lists' splits. With no training list, the unlisted train."""
  splits: dict[str, str | None] = {}
  for split, path in lists.items():
    if not (ids := read(path)):
      raise UserError(f"{path} lists no images.")
    for image_id in ids:
      if (first := splits.setdefault(image_id, split)) not in (split, None):
        why = f"Image {image_id} is in both {lists[first]} and {path}. Keep it in one."
        issues.refuse(why, image_id)
        splits[image_id] = None
  absent = dict.fromkeys(splits)
  for image in images:
    key = image.coco_id or names.canonical_id(names.stem(image.file_name))
    key = key if key in splits else image.image_id
    absent.pop(key, None)
    image.split = splits.get(key, None if "train" in lists else "train")
    if key not in splits and not image.split:
      issues.note("images in no split list: left out", image.where)
  for image_id in absent:
    what = f"images in the {splits[image_id]} list without captions: left out"
    issues.note(what, f"image {image_id}")
  return [image for image in images if image.split]


def by_groups(images: Images, issues: DataIssues) -> Images:
  """Spreads a table's splits over its groups, and refuses gaps and contradictions."""
  kept = []
  for members in groups(images).values():
    given = {image.split: image for image in members if image.split}
    if len(given) == 1:
      kept += [dataclasses.replace(image, split=next(iter(given))) for image in members]
      continue
    why = "has no split, though other images do. Give it train, val or test."
    if given:
      places = " and ".join(f"{split} ({x.where})" for split, x in given.items())
      why = f"is of the group {members[0].group!r}, which is in {places}. Choose one."
    for image in members:
      issues.refuse(f"{image.where}: {image.file_name} {why}", image.image_id)
  return kept


def groups(images: Images) -> dict[str, Images]:
  groups = collections.defaultdict(list)
  for image in images:
    groups[f"group/{image.group}" if image.group else image.image_id].append(image)
  return groups


_log = logging.getLogger(__name__)
_LEEWAY = 0.1  # A split's size may differ from its share by this part of the share.


def wanted(
  present: Collection[str | None], fractions: Mapping[str, float]
) -> list[str]:
  """The splits that are to be chosen, in order."""
  return [x for x in ("test", "val") if x not in present and fractions[x]]


def hold_out(
  images: Images,
  seed: int,
  fractions: Mapping[str, float],
  copies: Sequence[Sequence[str]] = (),
) -> None:
  """Moves training images to the splits that have none, with their groups and copies.

  A split takes the draws below its threshold, so adding images moves none. Only where
  that would be far from its share, as in a small data set, is it made more or fewer.
  """
  if not (splits := wanted({image.split for image in images}, fractions)):
    return
  units = _units(images, copies)
  units = {name: x for name, x in units.items() if {i.split for i in x} == {"train"}}
  draws = {name: hashed_fraction(name, f"split {seed}") for name in units}
  waiting = dict(sorted(units.items(), key=lambda unit: draws[unit[0]]))
  total, bound = sum(map(len, units.values())), 0.0
  for position, split in enumerate(splits):
    _log.info("No file gives a %s split: choosing one by a hash.", split)
    bound += fractions[split]
    share = fractions[split] * total
    least, most = (max(1, round(share * (1 + x))) for x in (-_LEEWAY, _LEEWAY))
    chosen, count = [], 0
    for name, members in waiting.items():
      if count >= least and draws[name] >= bound:
        break
      if count + len(members) <= most:
        chosen.append(name)
        count += len(members)
    chosen = chosen or sorted(waiting, key=lambda name: len(waiting[name]))[:1]
    # Training, and each split still to come, keeps at least one.
    for name in chosen[: max(0, len(waiting) - (len(splits) - position))]:
      for image in waiting.pop(name):
        image.split = split


def _units(images: Images, copies: Iterable[Sequence[str]]) -> dict[str, Images]:
  """The images that must share a split, under the name that they are drawn by."""
  name_of = _names(images)
  leaders: dict[str, str] = {}

  def leader(name: str) -> str:
    while name in leaders:
      name = leaders[name]
    return name

  for ids in copies:
    joined = {leader(name_of[i]) for i in ids if i in name_of}
    ranked = sorted(joined, key=lambda name: (len(name), name))  # "a" before "a copy"
    leaders |= dict.fromkeys(ranked[1:], ranked[0])
  units = collections.defaultdict(list)
  for image in images:
    units[leader(name_of[image.image_id])].append(image)
  return units


def _names(images: Images) -> dict[str, str]:
  """A name for each image that moving the photographs does not change."""
  found = {}
  by_stem: dict[str, list[CaptionedImage]] = collections.defaultdict(list)
  for image in images:
    if image.group or image.has_own_id:
      found[image.image_id] = f"group/{image.group}" if image.group else image.image_id
    else:
      by_stem[names.canonical_id(names.stem(image.file_name))].append(image)
  for stem, namesakes in by_stem.items():
    paths = {x.image_id: x.file_name.split("/") for x in namesakes}
    shared = len(posixpath.commonprefix([parts[:-1] for parts in paths.values()]))
    for image_id, parts in paths.items():
      found[image_id] = "/".join([*parts[shared:-1], stem])
  return found
