"""A folder of features as `np.save` writes them, with a file for each image."""

import collections
import contextlib
import math
from collections.abc import Iterator
from typing import IO

from etils.epath import Path

from sgcap_jax._errors import UserError
from sgcap_jax._runtime import storage
from sgcap_jax.data._io import arrays, names
from sgcap_jax.data._regions.formats import cocobu
from sgcap_jax.data._regions.formats.regions import Found, Listing, Match, RegionFormat


class Folder(cocobu.Folders):
  """Arrays in a folder. A place is a stem, after its subfolder if two are alike."""

  def _list(self, folder: Path) -> dict[str, Path]:
    place = Listing(folder)
    paths = _own(place) or _of_splits(place)
    uses = collections.Counter(path.stem for path in paths)
    return {
      x.stem if uses[x.stem] == 1 else f"{x.parent.name}/{x.stem}": x for x in paths
    }

  def _rows(self, shape: tuple[int, ...], where: str) -> tuple[int, ...]:
    """The 2-D shape of [D], [N, D] or [H, W, D], each perhaps in a batch of one."""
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
  def _opened(self, place: str) -> Iterator[IO[bytes]]:
    path = self._features[place]
    with arrays.decoding(str(path), "an array"), storage.open_binary(path) as file:
      yield file


def detect(place: Listing) -> list[Found]:
  """Finds arrays as a last resort, since other formats have them beside their own."""
  if place.path.name.endswith("_box"):
    return []
  if _own(place) or _of_splits(place):
    return [Found(Match.LAST_RESORT, [place.path])]
  inner = (x for x in place.below if _own(x) and not x.path.name.endswith("_box"))
  return [Found(Match.LAST_RESORT, [folder.path]) for folder in inner]


def _own(place: Listing) -> list[Path]:
  return [path for path in place.inside if path.suffix == ".npy"]


def _of_splits(place: Listing) -> list[Path]:
  return [
    path for x in place.below if names.split_of_word(x.path.name) for path in _own(x)
  ]


FORMAT = RegionFormat(
  "a folder with an .npy file for each image", detect, lambda paths: Folder(paths[0])
)
