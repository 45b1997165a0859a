"""Finds and reads region features: TSV files, folders of arrays, and HDF5 files."""

import abc
import collections
import contextlib
import enum
import functools
import itertools
import math
import zipfile
from collections.abc import Collection, Iterator
from typing import IO, TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np
import pybase64
from etils.epath import Path

from sgcap_jax._errors import UserError, some
from sgcap_jax._runtime import storage
from sgcap_jax.data._images import joining, sizes
from sgcap_jax.data._io import arrays, boxes, fields, limits, names
from sgcap_jax.data._io.issues import DataIssues
from sgcap_jax.data._io.listing import Place
from sgcap_jax.data._records import Json, Record

if TYPE_CHECKING:
  import h5py

_TSV_COLUMNS = ("image_id", "width", "height", "num_boxes", "boxes", "features")
# The column names of each TSV layout, by column count. Columns named "" are ignored.
_TSV_LAYOUTS = {
  6: _TSV_COLUMNS,
  7: (*_TSV_COLUMNS, ""),
  10: ("image_id", "height", "width", "", "", "", "", *_TSV_COLUMNS[3:]),
}
# These images' rows are corrupt in the published adaptive bottom-up test2014 features.
_BROKEN_IMAGES = ("300104", "147295", "321486")
_NPZ_KEYS = ("feat.npy", "z.npy")  # The published test-set features use `z.npy`.
_HDF5_KIND = "an HDF5 file of <id>_features"


class RawRegions(NamedTuple):
  """One image's regions as a file gives them, not yet checked."""

  features: np.ndarray  # [R, D]
  pixels: np.ndarray | None  # [R, 4] left, top, right and bottom
  size: list[float] | None = None  # the image's width and height


class Nearness(enum.IntEnum):
  """How directly the user's path names a feature set. The lowest value is chosen."""

  ITSELF, INSIDE, IN_SUBFOLDER, LAST_RESORT = range(4)


FeatureSets = list[tuple[Nearness, list[Path]]]


class RegionFiles(abc.ABC):
  """The base class for readers of region-feature files. `FORMATS` lists the readers.

  A `place` is a JSON value that locates one image in the files, such as a byte offset.
  """

  description: ClassVar[str]  # the format's name in error messages
  has_sizes = False  # True if the files give each image's width and height.

  def __init__(self, paths: list[Path]) -> None:
    self._paths = paths

  @functools.cached_property
  def has_boxes(self) -> bool:
    return True

  def paths(self) -> list[Path]:
    return self._paths

  @classmethod
  @abc.abstractmethod
  def detect(cls, folder: Place) -> FeatureSets:
    """Finds this format's feature sets in `folder`, each as (nearness, paths)."""

  @abc.abstractmethod
  def places(self, issues: DataIssues) -> Iterator[tuple[str, Json]]:
    """Yields each image's name and a JSON value that locates its features."""

  @abc.abstractmethod
  def where(self, place: Json) -> str:
    """Names the file and position of an image's features, for error messages."""

  @abc.abstractmethod
  def shape(self, place: Json) -> tuple[int, int]:
    """Checks and returns the shape of an image's features, without reading them."""

  @abc.abstractmethod
  def load(self, place: Json) -> RawRegions: ...


class BottomUpTsv(RegionFiles):
  """The TSV files of bottom-up attention (Anderson et al. 2018), or of LXMERT.

  A `place` locates one image's row. It is the list [file index, byte offset,
  byte length, line number, region count, feature width].
  """

  description = "bottom-up .tsv files or their folder"
  has_sizes = True

  def __init__(self, paths: list[Path]) -> None:
    super().__init__(paths)
    self._local = functools.cache(lambda number: storage.local(paths[number]))

  @classmethod
  def detect(cls, folder: Place) -> FeatureSets:
    if paths := list(filter(names.is_tsv, folder.itself_or_children())):
      return [(Nearness.INSIDE, paths)]
    # The published archives unpack into trainval/, test2014/ and so on.
    below = (path for subfolder in folder.subfolders for path in subfolder.children)
    paths = list(filter(names.is_tsv, below))
    return [(Nearness.IN_SUBFOLDER, paths)] if paths else []

  def places(self, issues: DataIssues) -> Iterator[tuple[str, Json]]:
    for number in range(len(self._paths)):
      with self._local(number).open("rb", buffering=2**22) as file:
        read_row = functools.partial(file.readline, limits.most(limits.RECORD) + 1)
        for line, row in enumerate(iter(read_row, b""), 1):
          place = [number, file.tell() - len(row), len(row), line]
          limits.check(len(row), limits.RECORD, where := self.where(place))
          name = _cell_text(row[:1000].partition(b"\t")[0])
          if row.isspace() or name.lower() in ("image_id", "img_id"):
            continue
          if name in _BROKEN_IMAGES and not self._can_load(place):
            issues.note("rows that the release has broken: left out", where)
            continue
          with issues.record():
            yield name, [*place, *_tsv_shape(_tsv_cells(row, where), where)]

  def where(self, place: Json) -> str:
    return f"{self._paths[place[0]]}, line {place[3]}"

  def shape(self, place: Json) -> tuple[int, int]:
    return place[4], place[5]

  def load(self, place: Json) -> RawRegions:
    with self._local(place[0]).open("rb", buffering=0) as file:
      file.seek(place[1])
      cells = _tsv_cells(file.read(place[2]), where := self.where(place))
    count, _ = _tsv_shape(cells, where)
    with arrays.decoding(where, "a row of base64"):
      features, pixels = (
        np.frombuffer(pybase64.b64decode(cells[key], validate=True), "<f4")
        for key in ("features", "boxes")
      )
      sides = {side: float(_cell_text(cells[side])) for side in ("width", "height")}
      size = fields.size(sides, where)
      return RawRegions(features.reshape(count, -1), pixels.reshape(count, 4), size)

  def _can_load(self, place: Json) -> bool:
    with contextlib.suppress(UserError):
      return bool(self.load(place))
    return False


def _cell_text(cell: bytes) -> str:
  return cell.decode("utf-8-sig", "replace").strip(' \r\n"')


def _tsv_cells(row: bytes, where: str) -> dict[str, bytes]:
  row = row.rstrip()
  tabs = [-1]  # `find` is much faster than `split`, which looks at one byte at a time.
  while len(tabs) <= max(_TSV_LAYOUTS) and (tab := row.find(b"\t", tabs[-1] + 1)) >= 0:
    tabs.append(tab)
  cells = [row[a + 1 : b] for a, b in itertools.pairwise([*tabs, len(row)])]
  if len(cells) not in _TSV_LAYOUTS:
    raise UserError(
      f"{where} is cut short, or is not a row of features: it has {len(cells)} "
      f"columns, not {', '.join(_TSV_COLUMNS)} with tabs between them."
    )
  named = dict(zip(_TSV_LAYOUTS[len(cells)], cells, strict=True))
  for key in ("boxes", "features"):  # Some files wrap the base64 in Python's b'...'.
    named[key] = named[key].removeprefix(b"b'").strip(b" '\"")
  return named


def _tsv_shape(cells: dict[str, bytes], where: str) -> tuple[int, int]:
  """Infers a row's (regions, feature width) from the lengths of its base64 cells."""
  box_floats, feature_floats = (
    (len(cells[key]) * 3 / 4 - cells[key][-2:].count(b"=")) / 4
    for key in ("boxes", "features")
  )
  where += f" (image {_cell_text(cells['image_id'][:100])})"
  stated = {"num_boxes": _cell_text(cells["num_boxes"])}
  count = fields.identifier(stated, "num_boxes", where)
  if not count.isdecimal() or not 0 < 4 * int(count) == box_floats:
    raise UserError(f"{where}: num_boxes is {count}, for {box_floats / 4:g} boxes.")
  if (width := feature_floats / int(count)) % 1:
    raise UserError(f"{where} is cut short: its features do not fill {count} rows.")
  return arrays.check_regions((int(count), int(width)), np.dtype("f4"), where)


class _ArrayFolder(RegionFiles):
  """Reads one feature file per image from `NAME_att/`, and any boxes from `NAME_box/`.

  A `place` is an image file's stem, or "subfolder/stem" if two files share a stem.
  """

  def __init__(self, paths: list[Path]) -> None:
    (folder,) = paths
    files = self._list_files(Place(folder))
    uses = collections.Counter(path.stem for path in files)
    self._features = {
      x.stem if uses[x.stem] == 1 else f"{x.parent.name}/{x.stem}": x for x in files
    }
    self._box_folder = folder.with_name(folder.name.removesuffix("att") + "box")
    box_files = Place(self._box_folder).ending(".npy")
    self._boxes = {path.stem: path for path in box_files}
    super().__init__([*files, *box_files])

  @staticmethod
  @abc.abstractmethod
  def _list_files(folder: Place) -> list[Path]: ...

  def _open(self, path: Path) -> contextlib.AbstractContextManager[IO[bytes]]:
    return _open_npy(path)

  def _as_regions(self, shape: tuple[int, ...], where: str) -> tuple[int, ...]:
    """Converts a saved array's shape to [regions, width] or [rows, columns, width]."""
    return shape

  @functools.cached_property
  def has_boxes(self) -> bool:
    return self._box_folder.is_dir()

  def places(self, issues: DataIssues) -> Iterator[tuple[str, Json]]:
    return ((stem, stem) for stem in self._features)

  def where(self, place: Json) -> str:
    return str(self._features[place])

  def shape(self, place: Json) -> tuple[int, int]:
    with self._open(self._features[place]) as file:
      return self._read_shape(file, self.where(place))

  def load(self, place: Json) -> RawRegions:
    with self._open(self._features[place]) as file:
      features = _read_npy(file, self._read_shape(file, self.where(place)))
    if not self.has_boxes:
      return RawRegions(features, None)
    if not (path := self._boxes.get(place)):
      raise UserError(f"{self._box_folder} has no {place}.npy for {self.where(place)}.")
    with _open_npy(path) as file:
      shape, _, dtype = arrays.npy_header(file)
      pixels = _read_npy(file, arrays.check_regions(shape, dtype, str(path)))
    return RawRegions(features, pixels)

  def _read_shape(self, file: IO[bytes], where: str) -> tuple[int, int]:
    shape, _, dtype = arrays.npy_header(file)
    return arrays.check_regions(self._as_regions(shape, where), dtype, where)


class NpzFolder(_ArrayFolder):
  """Reads ImageCaptioning.pytorch's `cocobu_att/<id>.npz`, and ignores `cocobu_fc/`."""

  description = "a cocobu_att folder"

  @classmethod
  def detect(cls, folder: Place) -> FeatureSets:
    if folder.ending(".npz"):
      return [(Nearness.ITSELF, [folder.path])]
    inner = (Place(x) for x in folder.children if x.name.endswith("_att"))
    return [(Nearness.INSIDE, [x.path]) for x in inner if x.ending(".npz")]

  @staticmethod
  def _list_files(folder: Place) -> list[Path]:
    return folder.ending(".npz")

  @contextlib.contextmanager
  def _open(self, path: Path) -> Iterator[IO[bytes]]:
    with _open_npy(path, "an .npz file") as file, zipfile.ZipFile(file) as archive:
      if not (keys := [key for key in _NPZ_KEYS if key in archive.namelist()]):
        raise UserError(f"{path} has no array 'feat' or 'z'.")
      with archive.open(keys[0]) as member:
        yield member


class NpyFolder(_ArrayFolder):
  """Reads one `.npy` file per image, from a folder or from its per-split subfolders."""

  description = "a folder with an .npy file for each image"

  @classmethod
  def detect(cls, folder: Place) -> FeatureSets:
    """Finds .npy files as a last resort, since other formats have such files too."""
    if folder.path.name.endswith("_box"):
      return []
    if cls._list_files(folder):
      return [(Nearness.LAST_RESORT, [folder.path])]
    inner = (x.path for x in folder.subfolders if x.ending(".npy"))
    return [(Nearness.LAST_RESORT, [x]) for x in inner if not x.name.endswith("_box")]

  @staticmethod
  def _list_files(folder: Place) -> list[Path]:
    if files := folder.ending(".npy"):
      return files
    splits = (x for x in folder.subfolders if names.split_of_word(x.path.name))
    return [path for split in splits for path in split.ending(".npy")]

  def _as_regions(self, shape: tuple[int, ...], where: str) -> tuple[int, ...]:
    """Accepts shapes [D], [N, D] and [H, W, D], with an optional batch axis of 1."""
    if sum(side != 1 for side in shape) == 1:
      return 1, math.prod(shape)
    sides = shape[1:] if len(shape) > 2 and shape[0] == 1 else shape
    if len(sides) == 3 and sides[2] < max(sides):
      raise UserError(
        f"{where} has the shape {list(shape)}, which may be [D, H, W], or pixels. Save "
        "features as [H, W, D], with np.moveaxis(x, -3, -1), or as [regions, D]."
      )
    return sides


@contextlib.contextmanager
def _open_npy(path: Path, kind: str = "an array") -> Iterator[IO[bytes]]:
  with arrays.decoding(str(path), kind), storage.open_binary(path) as file:
    yield file


def _read_npy(file: IO[bytes], shape: tuple[int, int]) -> np.ndarray:
  file.seek(0)
  return np.lib.format.read_array(file, allow_pickle=False).reshape(shape)


class MeshedMemoryHdf5(RegionFiles):
  """Reads the Meshed-Memory Transformer's `coco_detections.hdf5` (Cornia et al. 2020).

  It reads the arrays `<id>_features` and `<id>_boxes`. A `place` is an image's id.
  """

  description = "M2's .hdf5 file"

  @classmethod
  def detect(cls, folder: Place) -> FeatureSets:
    return [
      (Nearness.INSIDE, [path])
      for path in folder.itself_or_children()
      if path.suffix.lower() in (".hdf5", ".h5") and not path.name.startswith("VG-SGG")
    ]

  @functools.cached_property
  def _file(self) -> "h5py.File":
    return arrays.open_hdf5(storage.local(self._paths[0]))

  @functools.cached_property
  def _keys(self) -> list[str]:
    with arrays.decoding(str(self._paths[0]), _HDF5_KIND):
      return [key for key in self._file if isinstance(key, str)]

  @functools.cached_property
  def has_boxes(self) -> bool:
    return any(key.endswith("_boxes") for key in self._keys)

  def places(self, issues: DataIssues) -> Iterator[tuple[str, Json]]:
    ids = [x.removesuffix("_features") for x in self._keys if x.endswith("_features")]
    if not ids:
      raise UserError(f"{self._paths[0]} has no array named <id>_features.")
    return ((image_id, image_id) for image_id in ids)

  def where(self, place: Json) -> str:
    return f"{self._paths[0]}, image {place}"

  def shape(self, place: Json, kind: str = "features") -> tuple[int, int]:
    with arrays.decoding(where := self.where(place), _HDF5_KIND):
      array = arrays.dataset(self._file, f"{place}_{kind}", where)
      # An array that was created but never written would read as zeros.
      if array.size and not array.id.get_storage_size():
        raise UserError(f"{where}: its {kind} were never written.")
      return arrays.check_regions(array.shape, array.dtype, f"{where}: {kind}")

  def load(self, place: Json) -> RawRegions:
    def read(kind: str) -> np.ndarray:
      shape = self.shape(place, kind)
      with arrays.decoding(self.where(place), _HDF5_KIND):
        return self._file[f"{place}_{kind}"][()].reshape(shape)

    return RawRegions(read("features"), read("boxes") if self.has_boxes else None)


FORMATS: list[type[RegionFiles]] = [BottomUpTsv, NpzFolder, MeshedMemoryHdf5, NpyFolder]


def find(place: Path, captions: Collection[Path] = ()) -> RegionFiles:
  """Finds features in a file, a folder or its subfolders, ignoring `captions` files."""
  folder = Place(place, frozenset(captions))
  sets = [(*detected, kind) for kind in FORMATS for detected in kind.detect(folder)]
  if not sets:
    raise UserError(
      f"Found no region features in {place}. Set regions.files to one of these, "
      f"unpacked: {'; '.join(kind.description for kind in FORMATS)}."
    )
  least = min(nearness for nearness, _, _ in sets)
  nearest = [(paths, kind) for nearness, paths, kind in sets if nearness == least]
  if len(nearest) > 1:
    raise UserError(
      f"{place} has several sets of features: {some([x[0].name for x, _ in nearest])}. "
      "Name one with --config.regions.files."
    )
  paths, kind = nearest[0]
  return kind(paths)


def survey(
  files: RegionFiles,
  join: joining.Join,
  wanted: Collection[str],
  known_sizes: sizes.Sizes,
  issues: DataIssues,
  join_by: str = "auto",
) -> Record:
  """Locates the features of the `wanted` images in `files`, and checks their shapes.

  Returns:
    A dict with `places` (each usable image's location in the files, by id), `count`
    (the most regions in any image) and `width` (the feature dimension).
  """
  named = [(joining.keys_of_name(name), x) for name, x in files.places(issues)]
  places = join.match(named, "regions", join_by)
  source = some(files.paths(), 2)
  missing = [image_id for image_id in wanted if image_id not in places]
  if missing and not (issues.skips and places):
    examples = some([str(keys["id"]) for keys, _ in named], 3) or "none"
    raise issues.error(
      f"{len(missing):,} of {len(wanted):,} images have no features in {source}: "
      f"{some(missing)}. The images there are {examples}."
    )
  shapes = {}
  for image_id in wanted:
    with issues.record(image_id):
      if image_id not in places:
        raise UserError(f"Image {image_id} has no features in {source}.")
      place, *repeats = places[image_id]
      # Load now to detect bad images, since none can be dropped once caching begins.
      if repeats or issues.skips:
        first = record(files, place, image_id, known_sizes)
      for other in repeats:
        second = record(files, other, image_id, known_sizes)
        if not all(np.array_equal(first[key], second[key]) for key in first):
          raise UserError(
            f"{files.where(place)} and {files.where(other)} give image {image_id} "
            "different regions. Keep one, and do not mix fixed and adaptive files."
          )
        issues.note("repeats of an image's regions: left out", files.where(other))
      shapes[image_id] = files.shape(place)
  if not shapes:
    raise issues.error(f"No image has usable features in {source}.")
  usual = collections.Counter(d for _, d in shapes.values()).most_common(1)[0][0]
  for image_id, (_, width) in list(shapes.items()):
    if width != usual:
      where = files.where(places[image_id][0])
      why = f"{where} has features {width:,} wide, not {usual:,}. Is it cut short?"
      issues.refuse(why, image_id)
      del shapes[image_id]
  usable = {image_id: places[image_id][0] for image_id in shapes}
  return dict(places=usable, count=max(n for n, _ in shapes.values()), width=usual)


def record(
  files: RegionFiles, place: Json, image_id: str, known_sizes: sizes.Sizes
) -> dict[str, np.ndarray]:
  """Loads and validates one image's features, boxes and mean feature.

  Every region is kept, because the files have no scores to rank them by.
  """
  features, pixels, size = files.load(place)
  where = f"{files.where(place)} (image {image_id})"
  most = np.finfo(np.float16).max
  if not (features.min() >= -most and features.max() <= most):
    raise UserError(f"{where} has a feature that is NaN, or beyond ±{most:,.0f}.")
  if pixels is None:
    fractions = boxes.whole(len(features))
  else:
    pixels = arrays.numbers(pixels, (len(features), 4), f"{where}: the array of boxes")
    size = size or sizes.look_up(known_sizes, image_id, where)
    fractions = boxes.checked(pixels, size, where)
  return {
    "features": features.astype(np.float16),
    "boxes": fractions,
    "whole": features.mean(axis=0, dtype=np.float32).astype(np.float16),
  }
