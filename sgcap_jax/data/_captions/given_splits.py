"""Follows the splits that a data set's owner gave: by column, list, file or folder."""

import dataclasses
from collections.abc import Mapping, Sequence

from etils.epath import Path

from sgcap_jax._errors import UserError
from sgcap_jax._runtime import storage
from sgcap_jax.data._captions import (
  caption_files,
  listing,
  other_lists,
  split_lists,
  splits,
)
from sgcap_jax.data._captions.caption_files import CaptionFiles
from sgcap_jax.data._captions.formats import karpathy
from sgcap_jax.data._captions.splits import Images
from sgcap_jax.data._io import names
from sgcap_jax.data._io.issues import DataIssues


@dataclasses.dataclass
class Given:
  """Images with their splits. Those that are `open` train for want of another."""

  images: Images
  open: set[str] = dataclasses.field(default_factory=set)
  is_final: bool = False  # Karpathy's splits are never added to.
  lists: Sequence[Path] = ()  # the files that gave splits by their contents


def follow(images: Images, files: CaptionFiles, issues: DataIssues) -> Given:
  """Gives the images their owner's splits. Refuses a list that nothing explains."""
  listed_splits = set(files.own_lists.values())
  if files.has_karpathys_splits:
    listed_splits.add(None)
  claims = other_lists.claim(files.candidates, images, listed_splits, issues)
  files = dataclasses.replace(files, own_lists={**files.own_lists, **claims.used})
  given = _follow(images, files, issues)
  with_splits = {record["image_id"] for record in issues.skipped}
  if any(image.split != "train" for image in given.images):
    with_splits |= {image.image_id for image in given.images} - given.open
  other_lists.check_explained(claims.unexplained, with_splits)
  return dataclasses.replace(given, lists=list(claims.used))


def _follow(images: Images, files: CaptionFiles, issues: DataIssues) -> Given:
  has_column = any(image.split for image in images)
  if not has_column and (given := _as_coco(images, files, issues)):
    return given
  images, listed = _by_lists(images, files, issues)
  by_file = _telling({x.image_id: x.file_split for x in images})
  by_folder = _telling(names.splits_of_paths({x.image_id: x.file_name for x in images}))
  if not (has_column or listed or by_file or by_folder):
    by_folder = _by_photo_names(images)
  kept = []
  for image in images:
    of_file, of_folder = by_file.get(image.image_id), by_folder.get(image.image_id)
    if (image.split, of_file) == ("train", "test"):
      why = f"{image.where}: {image.file_name} is in a test file, and given as train."
      issues.refuse(f"{why} Move it, or change its split.", image.image_id)
      continue
    image.split = image.split or of_file or of_folder
    if not image.coco_id and {of_file, of_folder} - {None, "train", image.split}:
      what = "images in a file or folder of another split: kept in the one stated"
      issues.note(what, image.where)
    kept.append(image)
  if has_column:
    return Given(splits.by_groups(kept, issues))
  groups = splits.groups(kept).values()
  rest = [x for members in groups if not any(y.split for y in members) for x in members]
  ids = {image.image_id for image in rest}
  kept = splits.by_groups([x for x in kept if x.image_id not in ids], issues)
  if "train" in listed or "train" in by_file.values():
    for image in rest:
      issues.note("images in no split list: left out", image.where)
    return Given(kept)
  for image in rest:
    image.split = "train"
    if "train" in by_folder.values():
      issues.note("images in no split's folder: trained on", image.where)
  return Given(kept + rest, ids)


def on_disk(
  ids: Sequence[str], paths: Mapping[str, Path], root: Path
) -> dict[str, str]:
  """The held-out splits that the folders of these images' photographs name."""
  under = (i for i in ids if i in paths)
  found = names.splits_of_paths(
    {i: "/".join([*listing.folders_of(paths[i], root), ""]) for i in under}
  )
  return {i: split for i, split in _telling(found).items() if split != "train"}


def _telling(labels: Mapping[str, str | None]) -> dict[str, str]:
  """The splits, or none if they divide nothing, as when all are in `val2014/`."""
  kinds = set(labels.values())
  if len(kinds) < 2 or kinds <= {"train", None}:
    return {}
  return {image_id: split for image_id, split in labels.items() if split}


def _by_photo_names(images: Images) -> dict[str, str]:
  """Splits from names such as `train_1.jpg`, if every photograph is named so."""
  found = {}
  for image in images:
    split = names.parse_split_name(names.stem(image.file_name)).split
    if not split or names.coco_id(image.file_name):
      return {}
    found[image.image_id] = split
  return _telling(found) if "train" in found.values() else {}


def _by_lists(
  images: Images, files: CaptionFiles, issues: DataIssues
) -> tuple[Images, set[str]]:
  """The images that the lists and the column agree on, and the splits with a list."""
  paths = files.own_lists or {x: split for split, x in files.split_lists.items()}
  if not paths and not any(x.split or x.file_split for x in images):
    paths = dict.fromkeys(filter(split_lists.are_inside, files.captions[:1]))
  if not paths:
    return images, set()
  listed = split_lists.read(paths, images, of_lists := DataIssues(issues.skips))
  if not listed.splits:
    is_split = any(x.split or x.file_split for x in images)
    if files.own_lists and listed.first and not (is_split or files.is_named):
      raise UserError(
        f"{listed.first}, but no list names any of the captioned images, such as "
        f"{images[0].file_name}. List their names, or move the lists away."
      )
    for path in paths:
      issues.note("split lists that name none of the images: not used", str(path))
    return images, set()
  issues.add(of_lists)
  kept = []
  for image in (x for x in images if x.image_id not in listed.refused):
    split, where = listed.splits.get(image.image_id, (image.split, ""))
    if image.split not in (None, split):
      why = (
        f"{image.file_name} is {image.split} in {image.where}, but {split} in {where}."
      )
      issues.refuse(f"{why} Make them agree.", image.image_id)
      continue
    image.split = split
    kept.append(image)
  return kept, {split for split, _ in listed.splits.values()}


def _as_coco(images: Images, files: CaptionFiles, issues: DataIssues) -> Given | None:
  """Karpathy's splits for COCO, whose train and val files are not for captioning."""
  is_official = all(x.name in caption_files.COCO_NAMES for x in files.captions)
  is_divided = bool(_telling({x.image_id: x.file_split for x in images}))
  cocos = [x for x in images if names.coco_id(x.file_name)]
  has_karpathys = bool(files.split_dataset or files.split_lists)
  is_published = is_official and files.is_coco
  if (is_divided and not is_official) or (
    files.own_lists and not (is_published and has_karpathys)
  ):
    return None
  if not has_karpathys:
    if not is_published or len(cocos) < len(images):
      return None
    return Given([dataclasses.replace(image, split="train") for image in images])
  if (
    not cocos and files.is_coco and not is_divided
  ):  # They may be renamed to their ids.
    stems = (names.canonical_id(names.stem(x.file_name)) == x.coco_id for x in images)
    cocos = images if all(stems) else []
  if not cocos:
    return None
  for path in files.own_lists:
    issues.note("split lists beside Karpathy's: not used", str(path))
  ids = {image.image_id for image in cocos}
  rest = [x for x in images if x.image_id not in ids]
  by_folder = names.splits_of_paths({x.image_id: x.file_name for x in rest})
  for image in rest:
    of_file = image.file_split if is_divided else None
    image.split = of_file or by_folder[image.image_id] or "train"
  if path := files.split_dataset:
    others = karpathy.parse_dataset(storage.read_json(path), path, issues)
    cocos = splits.as_in(cocos, splits.distinct(others, issues), path, issues)
  else:
    cocos = splits.by_lists(cocos, files.split_lists, karpathy.read_split_list, issues)
  return Given(splits.by_groups(cocos + rest, issues), is_final=not rest)
