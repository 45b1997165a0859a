"""Keeps each group of images in one split, and draws missing splits by a hash."""

import collections
import dataclasses
import hashlib
import logging
import posixpath
from collections.abc import Collection, Iterable, Mapping, Sequence

from sgcap_jax._errors import some
from sgcap_jax.data._io import names
from sgcap_jax.data._io.issues import DataIssues
from sgcap_jax.data._records import CaptionedImage

Images = list[CaptionedImage]
_log = logging.getLogger(__name__)
_LEEWAY = 0.1  # A drawn split may miss its wanted size by this fraction.


def hashed_fraction(image_id: str, salt: str) -> float:
  """Draws a number in [0, 1) that depends only on the image's id and the salt."""
  digest = hashlib.sha256(f"{salt}:{image_id}".encode()).digest()
  return int.from_bytes(digest[:6]) / 2**48


def distinct(images: Images, issues: DataIssues) -> Images:
  """Refuses an image that is listed twice, since it could land in two splits."""
  by_id = collections.defaultdict(list)
  for image in images:
    by_id[image.image_id].append(image)
  for image_id, entries in by_id.items():
    if len(entries) > 1:
      places = some([f"{x.where} ({x.split})" if x.split else x.where for x in entries])
      issues.refuse(f"Image {image_id} is listed twice: {places}. Keep one.", image_id)
  return [entries[0] for entries in by_id.values() if len(entries) == 1]


def groups(images: Images) -> dict[str, Images]:
  """Gathers the images of each group. An image without a group is one by itself."""
  members = collections.defaultdict(list)
  for image in images:
    members[f"group/{image.group}" if image.group else image.image_id].append(image)
  return members


def spread_over_groups(images: Images, issues: DataIssues) -> Images:
  """Gives a whole group its members' split, and refuses a group with none or two."""
  kept = []
  for members in groups(images).values():
    by_split = {image.split: image for image in members if image.split}
    if len(by_split) == 1:
      (split,) = by_split
      kept += [dataclasses.replace(image, split=split) for image in members]
      continue
    why = "has no split, though other images do. Give it train, val or test."
    if by_split:
      places = " and ".join(f"{x.split} ({x.where})" for x in by_split.values())
      why = f"is in the group {members[0].group!r}, which is in {places}. Choose one."
    for image in members:
      issues.refuse(f"{image.where}: {image.file_name} {why}", image.image_id)
  return kept


def wanted(
  present: Collection[str | None], fractions: Mapping[str, float]
) -> list[str]:
  """Lists the held-out splits that have a share but no images, in the order drawn."""
  return [x for x in ("test", "val") if x not in present and fractions[x]]


def hold_out(
  images: Images,
  seed: int,
  fractions: Mapping[str, float],
  copies: Sequence[Sequence[str]] = (),
) -> None:
  """Moves training images to the splits that have none, with their groups and copies.

  A split takes the images whose hashes lie below its threshold, so adding images moves
  no others. It takes more or fewer only if it would be far from its share, which
  happens in small data sets.
  """
  if not (splits := wanted({image.split for image in images}, fractions)):
    return
  units = _inseparable(images, copies)
  units = {name: x for name, x in units.items() if {i.split for i in x} == {"train"}}
  draws = {name: hashed_fraction(name, f"split {seed}") for name in units}
  waiting = dict(sorted(units.items(), key=lambda unit: draws[unit[0]]))
  total = sum(map(len, units.values()))
  threshold = 0.0
  for position, split in enumerate(splits):
    _log.info("No file gives a %s split: choosing one by a hash.", split)
    threshold += fractions[split]
    share = fractions[split] * total
    least, most = (max(1, round(share * (1 + x))) for x in (-_LEEWAY, _LEEWAY))
    chosen, count = [], 0
    for name, members in waiting.items():
      if count >= least and draws[name] >= threshold:
        break
      if count + len(members) <= most:
        chosen.append(name)
        count += len(members)
    chosen = chosen or sorted(waiting, key=lambda name: len(waiting[name]))[:1]
    # Leave at least one unit for training, and one for each split still to come.
    for name in chosen[: max(0, len(waiting) - (len(splits) - position))]:
      for image in waiting.pop(name):
        image.split = split


def _inseparable(images: Images, copies: Iterable[Sequence[str]]) -> dict[str, Images]:
  """Groups the images that must share a split, by the name that decides the draw."""
  stable_names = _stable_names(images)
  merged_into: dict[str, str] = {}

  def leader(name: str) -> str:
    while name in merged_into:
      name = merged_into[name]
    return name

  for ids in copies:
    joined = {leader(stable_names[i]) for i in ids if i in stable_names}
    ranked = sorted(joined, key=lambda name: (len(name), name))  # "a" before "a copy"
    merged_into |= dict.fromkeys(ranked[1:], ranked[0])
  units = collections.defaultdict(list)
  for image in images:
    units[leader(stable_names[image.image_id])].append(image)
  return units


def _stable_names(images: Images) -> dict[str, str]:
  """Gives each image's id a name that stays the same if the photographs are moved."""
  stable = {}
  by_stem: dict[str, Images] = collections.defaultdict(list)
  for image in images:
    if image.group or image.has_own_id:
      stable[image.image_id] = f"group/{image.group}" if image.group else image.image_id
    else:
      by_stem[names.canonical_id(names.stem(image.file_name))].append(image)
  for stem, namesakes in by_stem.items():
    folders = {image.image_id: image.file_name.split("/")[:-1] for image in namesakes}
    shared = len(posixpath.commonprefix(list(folders.values())))
    stable |= {i: "/".join([*parts[shared:], stem]) for i, parts in folders.items()}
  return stable
