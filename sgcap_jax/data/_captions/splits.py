"""Assigns each image to the split that the data provides, or to one sampled by hash.

In order of priority, an image's split comes from a table column, a split list, its
caption file's name, its photograph's folder, or its photograph's name. For COCO,
Karpathy's splits are used instead of file and folder names. Images that share a `group`
value stay in the same split.
"""

import collections
import dataclasses
import itertools
import logging
import posixpath
from collections.abc import Collection, Iterable, Mapping, Sequence

import scipy  # It imports a subpackage, which is slow, only at its first use.
from etils.epath import Path

from sgcap_jax._errors import UserError, some
from sgcap_jax.data._captions import list_entries, split_lists
from sgcap_jax.data._captions.caption_files import COCO_NAMES, CaptionFiles
from sgcap_jax.data._captions.formats import coco
from sgcap_jax.data._captions.formats.columns import CaptionSource
from sgcap_jax.data._captions.split_lists import Lists
from sgcap_jax.data._io import listing, names
from sgcap_jax.data._io.issues import DataIssues
from sgcap_jax.data._records import CaptionedImage
from sgcap_jax.data._store.digests import hashed_fraction

Images = list[CaptionedImage]
_log = logging.getLogger(__name__)
_LEEWAY = 0.1  # A sampled split may miss its target size by this fraction.


@dataclasses.dataclass
class Given:
  """Images with the splits that came with the data, before any split is sampled."""

  images: Images
  # The ids of the images that are in `train` only because nothing gave them a split.
  open: set[str] = dataclasses.field(default_factory=set)
  # True if all images have Karpathy's splits, so no val or test split is to be sampled.
  is_final: bool = False
  lists: Sequence[Path] = ()  # the split lists that were recognised by their contents


def follow(images: Images, files: CaptionFiles, issues: DataIssues) -> Given:
  """Applies the splits that came with the data. Raises on an ambiguous split list."""
  taken = [None] if files.has_karpathys_splits else list(files.named_lists.values())
  claimed, unclaimed = split_lists.claim(files.candidates, images, taken, issues)
  lists = {**files.named_lists, **claimed}
  given = _follow_coco(images, files, lists, issues) or _follow_owner(
    images, files, lists, issues
  )
  settled = {record["image_id"] for record in issues.skipped}
  if any(image.split != "train" for image in given.images):
    settled |= {image.image_id for image in given.images} - given.open
  split_lists.refuse_unclaimed(unclaimed, settled)
  return dataclasses.replace(given, lists=list(claimed))


def on_disk(
  ids: Sequence[str], paths: Mapping[str, Path], root: Path
) -> dict[str, str]:
  """Maps the ids of the photographs in a val or test folder to that split."""
  folders = {i: listing.folders_between(root, paths[i]) for i in ids if i in paths}
  by_folder = names.splits_of_paths({i: "/".join([*x, ""]) for i, x in folders.items()})
  informative = _if_informative(by_folder)
  return {i: split for i, split in informative.items() if split != "train"}


def _follow_owner(
  images: Images, files: CaptionFiles, lists: Lists, issues: DataIssues
) -> Given:
  """Sets each image's split from the user's own data.

  The split comes from the first of these that gives one: a table column, a split list,
  the caption file's name, or the photograph's path.
  """
  has_column = any(image.split for image in images)
  images, listed_splits = _follow_lists(images, files, lists, issues)
  by_file = _if_informative({image.image_id: image.file_split for image in images})
  by_folder = _if_informative(_splits_of_folders(images))
  if not (has_column or listed_splits or by_file or by_folder):
    by_folder = _splits_of_photo_names(images)
  kept = []
  for image in images:
    file_split = by_file.get(image.image_id)
    folder_split = by_folder.get(image.image_id)
    if (image.split, file_split) == ("train", "test"):
      why = f"{image.where}: {image.file_name} is in a test file, and given as train."
      issues.refuse(f"{why} Move it, or change its split.", image.image_id)
      continue
    image.split = image.split or file_split or folder_split
    if not image.coco_id and {file_split, folder_split} - {None, "train", image.split}:
      what = "images in a file or folder of another split: kept in the one stated"
      issues.note(what, image.where)
    kept.append(image)
  if has_column:
    return Given(spread_over_groups(kept, issues))

  grouped = groups(kept).values()
  rest = [x for group in grouped if not any(y.split for y in group) for x in group]
  open_ids = {image.image_id for image in rest}
  assigned = [image for image in kept if image.image_id not in open_ids]
  kept = spread_over_groups(assigned, issues)
  if "train" in listed_splits or "train" in by_file.values():
    for image in rest:
      issues.note("images in no split list: left out", image.where)
    return Given(kept)
  for image in rest:
    image.split = "train"
    if "train" in by_folder.values():
      issues.note("images in no split's folder: trained on", image.where)
  return Given(kept + rest, open_ids)


def _if_informative(by_image: Mapping[str, str | None]) -> dict[str, str]:
  """Returns the splits by image id if they really divide the images, or else {}.

  They do not if every image has the same split, or if no image is in val or test.
  """
  kinds = set(by_image.values())
  if len(kinds) < 2 or kinds <= {"train", None}:
    return {}
  return {image_id: split for image_id, split in by_image.items() if split}


def _splits_of_folders(images: Images) -> dict[str, str | None]:
  return names.splits_of_paths({image.image_id: image.file_name for image in images})


def _splits_of_photo_names(images: Images) -> dict[str, str]:
  """Reads splits from names such as `train_1.jpg`, if every photograph is named so."""
  by_image = {}
  for image in images:
    split = names.parse_split_name(names.stem(image.file_name)).split
    if not split or names.coco_id(image.file_name):
      return {}
    by_image[image.image_id] = split
  return _if_informative(by_image) if "train" in by_image.values() else {}


def _follow_lists(
  images: Images, files: CaptionFiles, lists: Lists, issues: DataIssues
) -> tuple[Images, set[str]]:
  """Applies split lists like `val.txt`. Returns the images and the splits listed."""
  is_split = any(image.split or image.file_split for image in images)
  must_match = bool(lists) and not (is_split or files.is_named)
  lists = lists or files.karpathy_lists
  if not lists and not is_split and _has_lists_inside(files.captions[0]):
    lists = {files.captions[0]: None}
  if not lists:
    return images, set()
  list_issues = DataIssues(issues.skips)
  listed, refused = _read_lists(lists, images, must_match, list_issues)
  if not listed:
    for path in lists:
      issues.note("split lists that name none of the images: not used", str(path))
    return images, set()
  issues.add(list_issues)
  kept = []
  for image in (image for image in images if image.image_id not in refused):
    split, where = listed.get(image.image_id, (image.split, ""))
    if image.split in (None, split):
      image.split = split
      kept.append(image)
    else:
      first = f"{image.file_name} is {image.split} in {image.where}"
      why = f"{first}, but {split} in {where}. Make them agree."
      issues.refuse(why, image.image_id)
  return kept, {split for split, _ in listed.values()}


def _has_lists_inside(path: Path) -> bool:
  """Tells whether a JSON file of captions also lists the images of each split."""
  content = CaptionSource(path).json
  return isinstance(content, dict) and any(list_entries.parse_json(content, str(path)))


def _read_lists(
  lists: Lists, images: Images, must_match: bool, issues: DataIssues
) -> tuple[dict[str, tuple[str, str]], set[str]]:
  """Matches the entries of lists to images, and refuses conflicting entries.

  Returns:
    A map from image id to (split, location in its list), and the rejected images' ids.
  """
  listed: dict[str, tuple[str, str]] = {}
  refused, first_entry = set[str](), None
  by_name, by_folder = split_lists.ImagesByName(images), _splits_of_folders(images)
  entries = (
    (x, lists[path]) for path in lists for x in list_entries.read(path, issues)
  )
  for entry, list_split in entries:
    where, name, _ = entry
    if not (split := list_split or entry.split):
      issues.refuse(f"{where} gives {name} no split. Add train, val or test after it.")
      continue
    first_entry = first_entry or entry
    if not (alike := by_name.named(name)):
      issues.note(f"images in the {split} list without captions: left out", where)
      continue
    alike = [image for image in alike if by_folder[image.image_id] == split] or alike
    image_id = alike[0].image_id
    first_split, first_place = listed.setdefault(image_id, (split, where))
    if len(alike) > 1:
      files = some([image.file_name for image in alike])
      why = f"{where}: {name} could be any of {files}. Give its folder too."
    elif first_split != split:
      why = f"Image {image_id} is in both {first_place} and {where}. Keep it in one."
    else:
      continue
    issues.refuse(why, image_id)
    refused |= {image.image_id for image in alike}
  if must_match and first_entry and not listed:
    raise UserError(
      f"{first_entry.where} lists {first_entry.name}, but no list names any of the "
      f"captioned images, such as {images[0].file_name}. List their names, or move the "
      "lists away."
    )
  return listed, refused


def _follow_coco(
  images: Images, files: CaptionFiles, lists: Lists, issues: DataIssues
) -> Given | None:
  """Assigns COCO's images to Karpathy's splits, the standard ones for captioning.

  Returns None if the images are not COCO's, or if the user supplied other splits.
  """
  has_coco_names = all(path.name in COCO_NAMES for path in files.captions)
  is_official = has_coco_names and files.is_coco
  has_karpathys = bool(files.karpathy_file or files.karpathy_lists)
  is_divided = bool(_if_informative({x.image_id: x.file_split for x in images}))
  if any(image.split for image in images) or (is_divided and not has_coco_names):
    return None
  if lists and not (is_official and has_karpathys):
    return None
  cocos = [image for image in images if names.coco_id(image.file_name)]
  if not has_karpathys:
    if not is_official or len(cocos) < len(images):
      return None
    return Given([dataclasses.replace(image, split="train") for image in images])
  if not cocos and files.is_coco and not is_divided:
    are_named_by_id = all(_id_in_name(image) == image.coco_id for image in images)
    cocos = images if are_named_by_id else []
  if not cocos:
    return None
  for path in lists:
    issues.note("split lists beside Karpathy's: not used", str(path))
  coco_ids = {image.image_id for image in cocos}
  rest = [image for image in images if image.image_id not in coco_ids]
  by_folder = _splits_of_folders(rest)
  for image in rest:
    file_split = image.file_split if is_divided else None
    image.split = file_split or by_folder[image.image_id] or "train"
  if files.karpathy_file:
    _follow_karpathy_file(cocos, files.karpathy_file, issues)
  else:
    _follow_karpathy_lists(cocos, files.karpathy_lists, issues)
  kept = [image for image in cocos + rest if image.split]
  return Given(spread_over_groups(kept, issues), is_final=not rest)


def _follow_karpathy_file(images: Images, path: Path, issues: DataIssues) -> None:
  """Copies the images' splits from `dataset_coco.json`. Rejects images it lacks."""
  published = distinct(coco.read_karpathy(CaptionSource(path), issues), issues)
  by_id = {image.image_id: image.split for image in published}
  for image in images:
    image.split = by_id.get(image.coco_id or image.image_id)
    if image.split is None:
      why = f"{path} gives no split for image {image.image_id}. Add it."
      issues.refuse(why, image.image_id)


def _follow_karpathy_lists(
  images: Images, lists: Mapping[Path, str], issues: DataIssues
) -> None:
  """Sets splits from Karpathy's val and test lists. Unlisted images go to train."""
  by_id: dict[str, str | None] = {}
  for path, split in lists.items():
    for image_id in coco.read_karpathy_list(path):
      if by_id.setdefault(image_id, split) not in (split, None):
        why = f"Image {image_id} is in both {' and '.join(map(str, lists))}."
        issues.refuse(f"{why} Keep it in one.", image_id)
        by_id[image_id] = None
  uncaptioned = dict(by_id)
  for image in images:
    key = image.coco_id or _id_in_name(image)
    key = key if key in by_id else image.image_id
    uncaptioned.pop(key, None)
    image.split = by_id.get(key, "train")
  for image_id, listed_split in uncaptioned.items():
    what = f"images in the {listed_split} list without captions: left out"
    issues.note(what, f"image {image_id}")


def _id_in_name(image: CaptionedImage) -> str:
  return names.canonical_id(names.stem(image.file_name))


def distinct(images: Images, issues: DataIssues) -> Images:
  """Rejects any image that is listed twice, since it could land in two splits."""
  by_id = collections.defaultdict(list)
  for image in images:
    by_id[image.image_id].append(image)
  for image_id, entries in by_id.items():
    if len(entries) > 1:
      places = some([f"{x.where} ({x.split})" if x.split else x.where for x in entries])
      issues.refuse(f"Image {image_id} is listed twice: {places}. Keep one.", image_id)
  return [entries[0] for entries in by_id.values() if len(entries) == 1]


def groups(images: Images) -> dict[str, Images]:
  """Groups images by their `group` field. An image without one forms its own group."""
  members = collections.defaultdict(list)
  for image in images:
    members[f"group/{image.group}" if image.group else image.image_id].append(image)
  return members


def spread_over_groups(images: Images, issues: DataIssues) -> Images:
  """Gives all images that share a `group` the split that one of them has.

  A group is rejected if its images have no split, or have different splits.
  """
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
  """Lists which of "test" and "val" must be sampled from the training images.

  A split is sampled if it is not in `present` and its value in `fractions` is not zero.
  """
  return [x for x in ("test", "val") if x not in present and fractions[x]]


def hold_out(
  images: Images,
  seed: int,
  fractions: Mapping[str, float],
  copies: Sequence[Sequence[str]] = (),
) -> None:
  """Samples a missing val or test split from the training images, in place.

  Images in one `group` move together, as do the near-duplicates in `copies`. A split
  takes the images whose hashes lie below a threshold, so adding images moves no others.
  Only if that misses the target size by over 10%, as it can in a small data set, does
  the split take more or fewer images.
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
    _log.info("The data have no %s split, so some training images are held out.", split)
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
    # Leave at least one group of images for training, and one for each later split.
    for name in chosen[: max(0, len(waiting) - (len(splits) - position))]:
      for image in waiting.pop(name):
        image.split = split


def _inseparable(images: Images, copies: Iterable[Sequence[str]]) -> dict[str, Images]:
  """Groups the images that must share a split: near-duplicates, or one `group`.

  Each group's key is the name that is hashed to choose its split.
  """
  stable_names = _stable_names(images)
  sets = scipy.cluster.hierarchy.DisjointSet(stable_names.values())
  for ids in copies:
    for pair in itertools.pairwise(stable_names[i] for i in ids if i in stable_names):
      sets.merge(*pair)
  # The shortest name is the key, so adding "dog copy.jpg" keeps "dog.jpg" in its split.
  ranked = (sorted(subset, key=lambda x: (len(x), x)) for subset in sets.subsets())
  leaders = {name: subset[0] for subset in ranked for name in subset}
  units = collections.defaultdict(list)
  for image in images:
    units[leaders[stable_names[image.image_id]]].append(image)
  return units


def _stable_names(images: Images) -> dict[str, str]:
  """Maps each image id to a name that stays the same if the photographs are moved."""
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
