"""Lists the photographs in a folder, and finds each captioned image's photograph."""

import collections
import concurrent.futures
import itertools
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TypeVar

from etils.epath import Path

from sgcap_jax._errors import UserError, some
from sgcap_jax._runtime import storage
from sgcap_jax.data._datasets import tfds_coco
from sgcap_jax.data._graphs.formats import visual_genome
from sgcap_jax.data._images import photos
from sgcap_jax.data._io import names, packed_photos
from sgcap_jax.data._io.issues import DataIssues
from sgcap_jax.data._records import Record
from sgcap_jax.data._store import digests

T = TypeVar("T")
DRAWING = (".graph.png", ".graph.svg")  # the suffixes of rendered scene graphs
# Files with these suffixes often duplicate a JPEG of the same name, so they are never
# taken as a captioned image's photograph.
_OTHER_PICTURES = names.RAW_SUFFIXES | {
  *(".hif", ".pnm", ".pbm", ".tga", ".psd", ".j2k", ".dcm", ".exr", ".hdr", ".svg"),
}
_COCO_FOLDERS = ("train2014", "val2014", "test2014", "train2017", "val2017", "")
_FLICKR_FOLDERS = (
  *("Flicker8k_Dataset", "Images", "flickr30k-images", "flickr30k_images"),
  "flickr30k_images/flickr30k_images",
)
_WHY_PHOTOS_ARE_NEEDED = (
  "This run needs photographs: regions are computed from them, and a parser or "
  "graphs.source=spatial relates objects that are found in them, never the boxes of "
  "regions.files. Put them under data.root, or do without by setting both "
  "regions.source and graphs.source to files or none."
)
Images = Mapping[str, Record]  # each image's captions, file name and split, by image id


def _is_photo(path: Path, suffixes: Collection[str] = names.PHOTO_SUFFIXES) -> bool:
  return path.suffix.lower() in suffixes and not path.name.startswith(".")


def _is_picture(path: Path) -> bool:
  is_photo = _is_photo(path) or _is_photo(path, _OTHER_PICTURES)
  return is_photo and not path.name.endswith(DRAWING)


def expand(path: Path) -> list[Path]:
  """Lists the pictures under the folder `path`, or returns [`path`] if it has none.

  Camera RAW files and unreadable subfolders are listed too, so that the user gets an
  error for each when it is opened.
  """
  if storage.is_remote(path):
    listed = storage.files_under(path)
    visible = (x for x in listed if "/." not in str(x).removeprefix(str(path)))
    return list(filter(_is_picture, visible)) or [path]
  pictures: list[Path] = []
  seen = set()
  walk = os.walk(
    path, onerror=lambda error: pictures.append(Path(error.filename)), followlinks=True
  )
  for folder, subfolders, file_names in walk:
    if (real := os.path.realpath(folder)) in seen:
      subfolders.clear()
      continue
    seen.add(real)
    subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
    pictures += filter(_is_picture, (Path(folder, x) for x in sorted(file_names)))
  return pictures or [path]


def by_stem(folders: Iterable[Path]) -> dict[str, list[Path]]:
  """Groups the photographs in `folders` by file stem, including any in TFDS shards."""
  paths: dict[str, list[Path]] = {}
  for folder in dict.fromkeys(folders):
    files = [*tfds_coco.photos(folder), *storage.children(folder)]
    for path in filter(_is_photo, files):
      paths.setdefault(path.stem, []).append(path)
  return paths


def usual_folders(root: Path) -> list[Path]:
  folders = [root / top / sub for top in ("", "images") for sub in _COCO_FOLDERS]
  folders += [root / name for name in _FLICKR_FOLDERS]
  return [folder for folder in folders if folder.is_dir()]


def search(
  root: Path, images: Images, data_dir: Path | None = None
) -> tuple[dict[str, Path], dict[str, str]]:
  """Looks for each image's photograph under `root`. `data_dir` caches files' hashes.

  Returns:
    Two dicts by image id: the paths found, in the order that is fastest to read, and an
    error message for each other image.
  """
  folders = sorted(usual_folders(root), key=lambda folder: folder != root)
  is_file = storage.file_finder()
  matches = {}
  for image_id, image in images.items():
    if packed_photos.digest_in(image["file_name"]):
      matches[image_id] = [root / image["file_name"]]
    elif files := list(filter(is_file, (x / image["file_name"] for x in folders))):
      matches[image_id] = files
  paths = {image_id: files[0] for image_id, files in matches.items()}
  # If the caption file lists both a.jpg and images/a.jpg, they are separate images, so
  # neither file is a candidate for the other image.
  taken = set(paths.values())
  for files in matches.values():
    files[1:] = [file for file in files[1:] if file not in taken]
  problems = ambiguous(matches, data_dir)

  if missing := {i: x["file_name"] for i, x in images.items() if i not in paths}:
    more_paths, more_problems = _search_elsewhere(root, missing, data_dir)
    paths |= more_paths
    problems |= more_problems

  users = collections.defaultdict(list)
  for image_id, path in paths.items():
    users[os.path.normpath(path)].append(image_id)
  for file, ids in users.items():
    if len(ids) > 1:
      listed = some([f"{images[i]['file_name']} ({images[i]['split']})" for i in ids])
      why = f"{listed} are all the photograph {file}. List it under one name."
      problems |= dict.fromkeys(ids, why)
  ids = [image_id for image_id in images if image_id not in problems]
  ids.sort(key=lambda image_id: packed_photos.reading_order(paths[image_id]))
  return {image_id: paths[image_id] for image_id in ids}, problems


def _search_elsewhere(
  root: Path, file_names: Mapping[str, str], data_dir: Path | None
) -> tuple[dict[str, Path], dict[str, str]]:
  """Looks for photographs that are not in COCO's or Flickr's standard folders.

  It tries TFDS shards, every subfolder of `root`, and Visual Genome's copies of COCO's
  images. Returns two dicts by image id: the paths found, and error messages.
  """
  packed = {path.stem: path for path in tfds_coco.photos(root)}
  stems = {image_id: names.stem(name) for image_id, name in file_names.items()}
  paths = {image_id: packed[stem] for image_id, stem in stems.items() if stem in packed}
  problems: dict[str, str] = {}
  if not (missing := {i: name for i, name in file_names.items() if i not in paths}):
    return paths, problems

  image_data = root / visual_genome.IMAGE_DATA
  is_file = storage.file_finder()
  genome = visual_genome.read_image_data(image_data if image_data.is_file() else None)
  genome_copies: dict[str, Path] = {}
  for genome_id, entry in genome.items():
    places = (root / x / f"{genome_id}.jpg" for x in visual_genome.PHOTO_FOLDERS)
    if entry["coco_id"] in missing and (path := next(filter(is_file, places), None)):
      genome_copies.setdefault(entry["coco_id"], path)

  on_disk = names.ByPath((str(x).removeprefix(str(root)), x) for x in _all_under(root))
  namesakes = {image_id: on_disk.named(name) for image_id, name in missing.items()}
  differing = ambiguous(namesakes, data_dir)
  for image_id, alike in namesakes.items():
    name = missing[image_id]
    # Identical files in val/ and val/val/ come from unpacking twice, and are accepted.
    # Files with the same name in differently named folders are ambiguous.
    if image_id in differing or len({frozenset(x.parent.parts) for x in alike}) > 1:
      problems[image_id] = f"{name} could be any of {some(alike)}. Give its folder too."
    elif path := next(iter(alike), genome_copies.get(image_id)):
      paths[image_id] = path
    elif name.startswith(("http://", "https://")):
      problems[image_id] = f"{name} is a web address. {names.DOWNLOAD_FIRST}"
    else:
      problems[image_id] = f"The photograph {name} is not under {root}."
  return paths, problems


def ambiguous(
  candidates: Mapping[str, Sequence[Path]], data_dir: Path | None
) -> dict[str, str]:
  """Returns an error message for each image whose candidate files differ in content."""
  several = {
    image_id: files
    for image_id, files in candidates.items()
    if len(files) > 1 and len(set(map(os.path.realpath, files))) > 1
  }
  paths = list(itertools.chain(*several.values()))
  hashes = dict(zip(paths, digests.of_files(paths, data_dir), strict=True))
  return {
    image_id: f"{' and '.join(map(str, files))} are different photographs with one "
    "name. Move or rename the one that is not meant."
    for image_id, files in several.items()
    if len({hashes[file] for file in files}) > 1
  }


def locate(
  root: Path,
  images: Images,
  source: str,
  issues: DataIssues,
  data_dir: Path | None = None,
) -> dict[str, Path]:
  """Returns the path of each image's photograph under `root`, by image id.

  A missing photograph raises an error, unless `issues` is set to skip bad images.
  `source` names the caption file in error messages.
  """
  paths, problems = search(root, images, data_dir)
  if problems and not (issues.skips and paths):
    examples = itertools.islice(dict.fromkeys(problems.values()), 5 if paths else 2)
    why = (
      f"{len(problems):,} of the {len(images):,} images in {source} have no photograph "
      f"of their own. {' '.join(examples)}"
    )
    if paths:
      raise issues.error(why)
    has_photos = tfds_coco.find(root) or _all_under(root)
    raise UserError(why if has_photos else f"{why} {_WHY_PHOTOS_ARE_NEEDED}")
  for image_id, why in problems.items():
    issues.refuse(why, image_id)
  return paths


def readable(
  paths: Mapping[str, Path], data_dir: Path, issues: DataIssues
) -> dict[str, Path]:
  """Returns the `paths` that can be decoded, and reports the others to `issues`."""

  def problem(path: Path) -> str | None:
    try:
      photos.Decoding(side=1).read(path, lambda image: None)
    except UserError as error:
      return str(error)
    return None

  hashes = digests.of_many(list(paths.values()), data_dir)
  key = ["readable", [path.name for path in paths.values()], hashes, photos.READS_HEIF]
  messages = _map_and_cache(problem, paths.values(), data_dir, key)
  problems = dict(zip(paths, messages, strict=True))
  for image_id, why in problems.items():
    if why:
      issues.refuse(why, image_id)
  return {image_id: path for image_id, path in paths.items() if not problems[image_id]}


def fingerprints(
  paths: Sequence[Path], data_dir: Path, decoding: photos.Decoding
) -> list[str]:
  """Returns a cache key per photograph: its hash, plus how `decoding` rescales it."""
  hashes = digests.of_many(paths, data_dir)
  key = ["marks", vars(decoding), hashes]
  notes = _map_and_cache(decoding.describe, paths, data_dir, key)
  return [digest + note for digest, note in zip(hashes, notes, strict=True)]


def _map_and_cache(
  function: Callable[[Path], T], paths: Iterable[Path], data_dir: Path, key: object
) -> list[T]:
  with concurrent.futures.ThreadPoolExecutor() as pool:
    return digests.remembered(data_dir, key, lambda: list(pool.map(function, paths)))


def _all_under(root: Path) -> list[Path]:
  return list(filter(_is_photo, expand(root)))
