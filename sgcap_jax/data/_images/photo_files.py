"""Lists the photographs in a folder, and finds that of each captioned image."""

import collections
import concurrent.futures
import functools
import itertools
import os
from collections.abc import Iterable, Mapping, Sequence

from etils.epath import Path

from sgcap_jax._errors import UserError, some
from sgcap_jax._runtime import storage
from sgcap_jax.data._datasets import tfds_coco
from sgcap_jax.data._graphs.formats import visual_genome
from sgcap_jax.data._images import photos
from sgcap_jax.data._io import names
from sgcap_jax.data._io.issues import DataIssues
from sgcap_jax.data._records import Record
from sgcap_jax.data._store import digests

DRAWING = (".graph.png", ".graph.svg")  # The endings of our own pictures.
# A photograph's name is never matched to these, which often lie beside its JPEG.
_OTHER_PICTURES = names.RAW_SUFFIXES | {
  *(".hif", ".pnm", ".pbm", ".tga", ".psd", ".j2k", ".dcm", ".exr", ".hdr", ".svg"),
}


def is_photo(path: Path) -> bool:
  """Whether it is named as a photograph. Hidden files, such as macOS's, are not."""
  return path.suffix.lower() in names.PHOTO_SUFFIXES and not path.name.startswith(".")


def _is_picture(path: Path) -> bool:
  is_other = path.suffix.lower() in _OTHER_PICTURES and not path.name.startswith(".")
  return is_other or is_photo(path)


def expand(path: Path) -> list[Path]:
  """The pictures in a folder and its visible subfolders; failing those, the path.

  Raw files are listed, and so is a subfolder that cannot be read, to get an error each.
  """
  if storage.is_remote(path):
    listed = (x for x in storage.files_under(path) if not x.name.endswith(DRAWING))
    visible = (x for x in listed if "/." not in str(x).removeprefix(str(path)))
    return list(filter(_is_picture, visible)) or [path]
  found: list[Path] = []
  seen = set()
  walk = os.walk(
    path, onerror=lambda error: found.append(Path(error.filename)), followlinks=True
  )
  for folder, inner, own in walk:
    if (real := os.path.realpath(folder)) in seen:
      inner.clear()
      continue
    seen.add(real)
    inner[:] = sorted(name for name in inner if not name.startswith("."))
    files = (Path(folder, name) for name in sorted(own) if not name.endswith(DRAWING))
    found += filter(_is_picture, files)
  return found or [path]


def by_stem(folders: Iterable[Path]) -> dict[str, list[Path]]:
  """The photographs in these folders, with any in TFDS's shards there, by stem."""
  photos: dict[str, list[Path]] = {}
  for folder in dict.fromkeys(folders):
    for path in filter(
      is_photo, [*tfds_coco.photos(folder), *storage.children(folder)]
    ):
      photos.setdefault(path.stem, []).append(path)
  return photos


_COCO_FOLDERS = ("train2014", "val2014", "test2014", "train2017", "val2017", "")
_FLICKR_FOLDERS = (
  "Flicker8k_Dataset",
  "Images",
  "flickr30k-images",
  "flickr30k_images",
)
_NEEDED = (
  "This run needs photographs: regions are computed from them, and a parser or "
  "graphs.source=spatial relates objects that are found in them, never the boxes of "
  "regions.files. Put them under data.root, or do without by setting both "
  "regions.source and graphs.source to files or none."
)
Images = Mapping[str, Record]  # the captions store's records


def usual_folders(root: Path) -> list[Path]:
  folders = [root / top / sub for top in ("", "images") for sub in _COCO_FOLDERS]
  folders += [root / name for name in _FLICKR_FOLDERS]
  folders.append(root / "flickr30k_images" / "flickr30k_images")
  return [folder for folder in folders if folder.is_dir()]


def search(
  root: Path, images: Images, data_dir: Path | None = None
) -> tuple[dict[str, Path], dict[str, str]]:
  """The photographs that there are, and what is wrong for each other image.

  Args:
    root: the data set's folder.
    images: by id.
    data_dir: keeps the hashes of files that share a name.
  """
  folders, is_file = usual_folders(root), storage.file_finder()
  folders.sort(key=lambda folder: folder != root)
  places = {}
  for image_id, image in images.items():
    if files := list(filter(is_file, (x / image["file_name"] for x in folders))):
      places[image_id] = files
  found = {image_id: files[0] for image_id, files in places.items()}
  # Beside images/a.jpg in the same list, a.jpg is the other one.
  taken = set(found.values())
  rivals = {i: [x[0], *(y for y in x[1:] if y not in taken)] for i, x in places.items()}
  problems = ambiguous(rivals, data_dir)

  if len(found) < len(images):
    packed = {path.stem: path for path in tfds_coco.photos(root)}
    stems = {i: names.stem(x["file_name"]) for i, x in images.items() if i not in found}
    found |= {i: packed[stem] for i, stem in stems.items() if stem in packed}

  image_data = root / visual_genome.IMAGE_DATA
  stand_ins: dict[str, Path] = {}
  if len(found) < len(images) and image_data.is_file():
    for genome_id, entry in visual_genome.read_image_data(image_data).items():
      paths = (root / x / f"{genome_id}.jpg" for x in visual_genome.PHOTO_FOLDERS)
      if entry["coco_id"] in images and (path := next(filter(is_file, paths), None)):
        stand_ins.setdefault(entry["coco_id"], path)

  album = functools.cache(_album)
  namesakes = {
    i: album(root).named(x["file_name"]) for i, x in images.items() if i not in found
  }
  differing = ambiguous(namesakes, data_dir)
  for image_id, alike in namesakes.items():
    name = images[image_id]["file_name"]
    # An archive that was unpacked into itself has copies in folders of the same names.
    if image_id in differing or len({frozenset(x.parent.parts) for x in alike}) > 1:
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


def ambiguous(
  candidates: Mapping[str, Sequence[Path]], data_dir: Path | None
) -> dict[str, str]:
  """What is wrong for each image whose candidates are not all copies of one file."""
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
  """Refuses the images of the file `source` that have no photograph."""
  found, problems = search(root, images, data_dir)
  if problems and not (issues.skips and found):
    examples = itertools.islice(dict.fromkeys(problems.values()), 5 if found else 2)
    why = (
      f"{len(problems):,} of the {len(images):,} images in {source} have no photograph "
      f"of their own. {' '.join(examples)}"
    )
    if found:
      raise issues.error(why)
    has_photos = tfds_coco.find(root) or _all_under(root)
    raise UserError(why if has_photos else f"{why} {_NEEDED}")
  for image_id, why in problems.items():
    issues.refuse(why, image_id)
  return found


def readable(
  paths: Mapping[str, Path], data_dir: Path, issues: DataIssues
) -> dict[str, Path]:
  """Decodes each photograph, since a store must know its images before it starts."""
  decoding = photos.Decoding(side=1)

  def problem(path: Path) -> str | None:
    try:
      decoding.read(path, lambda image: None)
    except UserError as error:
      return str(error)
    return None

  def survey() -> list[str | None]:
    with concurrent.futures.ThreadPoolExecutor() as pool:
      return list(pool.map(problem, paths.values()))

  hashes = digests.of_many(list(paths.values()), data_dir)
  key = ["readable", [path.name for path in paths.values()], hashes, photos.READS_HEIF]
  problems = dict(zip(paths, digests.remembered(data_dir, key, survey), strict=True))
  for image_id, why in problems.items():
    if why:
      issues.refuse(why, image_id)
  return {image_id: path for image_id, path in paths.items() if not problems[image_id]}


def fingerprints(
  paths: Sequence[Path], data_dir: Path, decoding: photos.Decoding
) -> list[str]:
  """What decides each photograph's pixels: its hash, and any reduction or scaling."""
  hashes = digests.of_many(paths, data_dir)

  def survey() -> list[str]:
    with concurrent.futures.ThreadPoolExecutor() as pool:
      return list(pool.map(decoding.mark, paths))

  marks = digests.remembered(data_dir, ["marks", vars(decoding), hashes], survey)
  return [digest + mark for digest, mark in zip(hashes, marks, strict=True)]


def _album(root: Path) -> names.ByPath[Path]:
  """All the photographs under a folder, for names that are not spelled as on disk."""
  return names.ByPath((str(x).removeprefix(str(root)), x) for x in _all_under(root))


def _all_under(root: Path) -> list[Path]:
  return list(filter(is_photo, expand(root)))
