"""ImageCaptioning.pytorch's folders: `*_att/<id>.npz`, with `*_box/<id>.npy` beside."""

import contextlib
import zipfile
from collections.abc import Iterator
from typing import IO

import numpy as np
from etils.epath import Path

from sgcap_jax._errors import UserError
from sgcap_jax._runtime import storage
from sgcap_jax.data._io import arrays
from sgcap_jax.data._io.issues import DataIssues
from sgcap_jax.data._records import Json
from sgcap_jax.data._regions.formats.regions import (
  Found,
  Listing,
  Match,
  RegionFiles,
  RegionFormat,
  Regions,
)

_KEYS = ("feat.npy", "z.npy")  # The released test set has the second.


class Folders(RegionFiles):
  """Folders of arrays. A place is the stem of an image's files; `*_fc` is unused."""

  def __init__(self, folder: Path) -> None:
    self._box_folder = folder.with_name(folder.name.removesuffix("att") + "box")
    self._features, self._boxes = self._list(folder), {}
    if self._box_folder.is_dir():
      self._boxes = _by_stem(self._box_folder, ".npy")
    else:
      self.has_boxes = False

  def paths(self) -> list[Path]:
    return [*self._features.values(), *self._boxes.values()]

  def places(self, issues: DataIssues) -> Iterator[tuple[str, Json]]:
    return ((stem, stem) for stem in self._features)

  def where(self, place: Json) -> str:
    return str(self._features[place])

  def shape(self, place: Json) -> tuple[int, int]:
    with self._opened(place) as file:
      return self._shape(file, self.where(place))

  def load(self, place: Json) -> Regions:
    with self._opened(place) as file:
      features = _read(file, self._shape(file, self.where(place)))
    if not self.has_boxes:
      return Regions(features, None)
    if not (path := self._boxes.get(place)):
      raise UserError(f"{self._box_folder} has no {place}.npy for {self.where(place)}.")
    with arrays.decoding(str(path), "an array"), storage.open_binary(path) as file:
      shape, _, dtype = arrays.npy_header(file)
      shape = arrays.check_regions(shape, dtype, str(path))
      return Regions(features, _read(file, shape))

  def _list(self, folder: Path) -> dict[str, Path]:
    return _by_stem(folder, ".npz")

  def _rows(self, shape: tuple[int, ...], where: str) -> tuple[int, ...]:
    """The shape of an array as [regions, width], or as a grid of regions."""
    return shape

  def _shape(self, file: IO[bytes], where: str) -> tuple[int, int]:
    shape, _, dtype = arrays.npy_header(file)
    return arrays.check_regions(self._rows(shape, where), dtype, where)

  @contextlib.contextmanager
  def _opened(self, place: Json) -> Iterator[IO[bytes]]:
    with (
      arrays.decoding(where := self.where(place), "an .npz file"),
      storage.open_binary(self._features[place]) as file,
      zipfile.ZipFile(file) as archive,
    ):
      if not (keys := [key for key in _KEYS if key in archive.namelist()]):
        raise UserError(f"{where} has no array 'feat' or 'z'.")
      with archive.open(keys[0]) as member:
        yield member


def detect(place: Listing) -> list[Found]:
  def has_archives(folder: Listing) -> bool:
    return any(path.suffix == ".npz" for path in folder.inside)

  if has_archives(place):
    return [Found(Match.ITSELF, [place.path])]
  folders = (x for x in place.inside if x.name.endswith("_att"))
  return [Found(Match.INSIDE, [x]) for x in folders if has_archives(Listing(x))]


def _by_stem(folder: Path, suffix: str) -> dict[str, Path]:
  paths = storage.children(folder)
  return {x.stem: x for x in paths if x.suffix == suffix and x.name[0] != "."}


def _read(file: IO[bytes], shape: tuple[int, int]) -> np.ndarray:
  file.seek(0)
  return np.lib.format.read_array(file, allow_pickle=False).reshape(shape)


FORMAT = RegionFormat("a cocobu_att folder", detect, lambda paths: Folders(paths[0]))
