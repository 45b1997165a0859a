"""Finds the photograph of each captioned image."""

import collections
import concurrent.futures
import functools
import itertools
import os
from collections.abc import Mapping
from typing import Any

from etils.epath import Path

from sgcap_jax import _files
from sgcap_jax._data import digests, names, photo_folders, photos
from sgcap_jax._data.flaws import Flaws
from sgcap_jax._data.formats import visual_genome
from sgcap_jax._errors import UserError, some

_COCO_FOLDERS = ("train2014", "val2014", "test2014", "train2017", "val2017", "")
_FLICKR_FOLDERS = (
  "Flicker8k_Dataset",
  "Images",
  "flickr30k-images",
  "flickr30k_images",
)
Images = Mapping[str, Mapping[str, Any]]  # the captions store's records


def usual_folders(root: Path) -> list[Path]:
  folders = [root / top / sub for top in ("", "images") for sub in _COCO_FOLDERS]
  folders += [root / name for name in _FLICKR_FOLDERS]
  folders.append(root / "flickr30k_images" / "flickr30k_images")
  return [folder for folder in folders if folder.is_dir()]


def search(root: Path, images: Images) -> tuple[dict[str, Path], dict[str, str]]:
  """The photographs that there are, and what is wrong for each other image."""
  folders, found, is_file = usual_folders(root), {}, _files.file_finder()
  folders.sort(key=lambda folder: folder != root)
  for image_id, image in images.items():
    if path := next(filter(is_file, (x / image["file_name"] for x in folders)), None):
      found[image_id] = path

  image_data = root / visual_genome.IMAGE_DATA
  stand_ins: dict[str, Path] = {}
  if len(found) < len(images) and image_data.is_file():
    for genome_id, entry in visual_genome.read_image_data(image_data).items():
      paths = (root / x / f"{genome_id}.jpg" for x in visual_genome.PHOTO_FOLDERS)
      if entry["coco_id"] in images and (path := next(filter(is_file, paths), None)):
        stand_ins.setdefault(entry["coco_id"], path)

  album, problems = functools.cache(_album), {}
  for image_id in (i for i in images if i not in found):
    name = images[image_id]["file_name"]
    if len(alike := album(root).named(name)) > 1:
      problems[image_id] = f"{name} could be any of {some(alike)}. Give its folder too."
    elif path := next(iter(alike), stand_ins.get(image_id)):
      found[image_id] = path
    else:
      problems[image_id] = f"The photograph {name} is not under {root}."

  users = collections.defaultdict(list)
  for image_id, path in found.items():
    users[os.path.normpath(path)].append(image_id)
  for file, ids in users.items():
    if len(ids) > 1:
      listed = some([f"{images[i]['file_name']} ({images[i]['split']})" for i in ids])
      why = f"{listed} are all the photograph {file}. List it under one name."
      problems |= dict.fromkeys(ids, why)
  return {i: found[i] for i in images if i not in problems}, problems


def locate(root: Path, images: Images, source: str, flaws: Flaws) -> dict[str, Path]:
  """Refuses the images of the file `source` that have no photograph."""
  found, problems = search(root, images)
  if problems and not (flaws.skips and found):
    raise flaws.error(
      f"{len(problems):,} of the {len(images):,} images in {source} have no photograph "
      f"of their own. {' '.join(itertools.islice(dict.fromkeys(problems.values()), 5))}"
    )
  for image_id, why in problems.items():
    flaws.refuse(why, image_id)
  return found


def readable(
  paths: Mapping[str, Path], data_dir: Path, flaws: Flaws
) -> dict[str, Path]:
  """Decodes each photograph, since a store must know its images before it starts."""

  def problem(path: Path) -> str | None:
    try:
      photos.load(path)
    except UserError as error:
      return str(error)
    return None

  def survey() -> list[str | None]:
    with concurrent.futures.ThreadPoolExecutor() as pool:
      return list(pool.map(problem, paths.values()))

  hashes = digests.of_many(list(paths.values()), data_dir)
  key = ["readable", [path.name for path in paths.values()], hashes]
  problems = dict(zip(paths, digests.remembered(data_dir, key, survey), strict=True))
  for image_id, why in problems.items():
    if why:
      flaws.refuse(why, image_id)
  return {image_id: path for image_id, path in paths.items() if not problems[image_id]}


def _album(root: Path) -> names.ByPath[Path]:
  """All the photographs under a folder, for names that are not spelled as on disk."""
  paths = filter(photo_folders.is_photo, photo_folders.expand(root))
  return names.ByPath((str(path).removeprefix(str(root)), path) for path in paths)
