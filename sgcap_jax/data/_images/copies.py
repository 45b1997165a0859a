"""Finds the files that show one photograph, perhaps cropped, resized or saved again.

It reads pixels alone, so its answer does not depend on a backbone. Each picture is
compared with the few whose colours and layout are most like its own.
A plain drawing is a copy only of a picture that shrinks to the same pixels.
"""

import collections
import concurrent.futures
import functools
import hashlib
import logging
from collections.abc import Callable, Hashable, Iterator, Mapping

import numpy as np
from etils.epath import Path
from PIL import Image
from scipy.cluster.hierarchy import DisjointSet
from scipy.spatial import KDTree

from sgcap_jax._errors import UserError
from sgcap_jax.data._images import alignment, photos
from sgcap_jax.data._store import digests

_CANDIDATES = 6  # for each picture
_FARTHEST = 0.45  # between the signatures of two candidates
_SIGNATURE_WIDTH = 20
_AT_ONCE = 256
_FLAT = 6  # levels of 255, within which pixels have one colour
# Gives the picture at a position as `shrink` does, or None if it cannot be read.
Load = Callable[[int], np.ndarray | None]


def shrink(image: Image.Image) -> np.ndarray:
  size = alignment.SIDE, alignment.SIDE
  return np.asarray(image.resize(size, Image.Resampling.BILINEAR, reducing_gap=4))


def find_in_pictures(count: int, load: Load) -> list[list[int]]:
  """The sets of positions, among `count`, that a chain of near copies joins."""
  sets, firsts = DisjointSet(range(count)), dict[bytes, int]()
  side = alignment.THUMBNAIL_SIDE
  thumbnails, detailed, signatures = np.zeros((count, side, side), np.uint8), [], []
  for position, digest, picture in _pictures(count, load):
    if (first := firsts.setdefault(digest, position)) != position:
      sets.merge(first, position)
    elif not _is_plain(picture):
      thumbnails[position] = alignment.thumbnail(picture)
      detailed.append(position)
      signatures.append(_signature(picture))
  if len(detailed) > 1:
    points = np.zeros((count, _SIGNATURE_WIDTH), np.float32)
    points[detailed] = _narrowed(np.array(signatures))
    _join(sets, np.array(detailed), points, thumbnails, functools.lru_cache(1024)(load))
  return [sorted(members) for members in sets.subsets() if len(members) > 1]


def _pictures(count: int, load: Load) -> Iterator[tuple[int, bytes, np.ndarray]]:
  """Each readable picture, after its position and its hash."""
  with concurrent.futures.ThreadPoolExecutor(4) as pool:
    for start in range(0, count, _AT_ONCE):
      batch = range(start, min(start + _AT_ONCE, count))
      for position, picture in zip(batch, pool.map(load, batch), strict=True):
        if picture is not None:
          yield position, hashlib.sha256(picture.tobytes()).digest(), picture


def _join(
  sets: DisjointSet,
  positions: np.ndarray,
  signatures: np.ndarray,
  thumbnails: np.ndarray,
  load: Load,
) -> None:
  """Merges the sets of the near copies among these positions."""

  def agree(a: int, b: int, warp: np.ndarray) -> bool:
    first, second = load(a), load(b)
    if first is None or second is None:  # The file has changed since it was read.
      return False
    return alignment.agree(first, second, warp)

  searched = asking = positions
  while len(asking):
    pairs, grown = _candidates(signatures, searched, asking), set()
    for start in range(0, len(pairs), _AT_ONCE):
      batch = pairs[start : start + _AT_ONCE]
      warps, are_close = alignment.roughly(*thumbnails[batch.T])
      for (a, b), warp in zip(batch[are_close].tolist(), warps[are_close], strict=True):
        if not sets.connected(a, b) and agree(a, b, warp):
          sets.merge(a, b)
          grown.add(a)
    # A large set fills its members' candidates, so one of them asks again for them all.
    delegates = {sets[x]: x for x in searched.tolist()}
    searched = np.array([*delegates.values()])
    asking = np.unique([delegates[sets[x]] for x in grown])


def _is_plain(picture: np.ndarray) -> bool:
  """Whether it is mostly flat, in one or two colours, as a shape on a blank page is.

  Two such drawings can look like crops of each other when neither is a copy.
  """
  pixels = picture.astype(np.int16)
  steps = np.abs(pixels[2:, 2:] - pixels[:-2, :-2])
  steps = np.maximum(steps, np.abs(pixels[2:, :-2] - pixels[:-2, 2:]))
  is_flat = np.maximum.reduce([*np.moveaxis(steps, 2, 0)]) <= _FLAT
  if is_flat.mean() < 0.7:
    return False
  colours, exact = pixels[1:-1, 1:-1][is_flat], 0
  for _ in range(2):
    if len(colours):
      codes = colours @ np.array([1, 256, 256**2])
      _, firsts, counts = np.unique(codes, return_index=True, return_counts=True)
      commonest, exact = colours[firsts[counts.argmax()]], exact + counts.max()
      colours = colours[np.abs(colours - commonest).max(axis=1) > 2 * _FLAT]
  # A clear sky is nearly flat too, but is not of one exact colour.
  return exact > 0.6 * is_flat.size and len(colours) < 0.003 * is_flat.size


def _signature(picture: np.ndarray) -> np.ndarray:
  """A histogram of colours, which a shift hardly changes, and a blurred layout."""
  pixels = picture.astype(np.float32) / 255
  sample = pixels[::2, ::2].reshape(-1, 3).T
  levels = np.linspace(0, 1, 4, dtype=np.float32)[:, None, None]
  red, green, blue = np.maximum(1 - 3 * np.abs(sample - levels), 0).swapaxes(0, 1)
  histogram = (red[:, None] * green).reshape(16, -1) @ blue.T / sample.shape[1]
  cells = np.asarray(Image.fromarray(picture).resize((4, 4), Image.Resampling.BILINEAR))
  layout = cells.astype(np.float32) / 255
  layout -= layout.mean(axis=(0, 1))
  layout /= np.linalg.norm(layout) + 0.3
  return np.concatenate([np.sqrt(histogram + 0.002).ravel(), 0.5 * layout.ravel()])


def _narrowed(signatures: np.ndarray) -> np.ndarray:
  """Their principal components, since a tree is quick only in few dimensions."""
  signatures -= signatures.mean(axis=0)
  axes = np.linalg.eigh(signatures.T @ signatures).eigenvectors
  return signatures @ axes[:, -_SIGNATURE_WIDTH:]


def _candidates(
  signatures: np.ndarray, searched: np.ndarray, asking: np.ndarray
) -> np.ndarray:
  """[P, 2] distinct pairs of an asking position, and a searched one that is near."""
  _, nearest = KDTree(signatures[searched]).query(
    signatures[asking], 1 + _CANDIDATES, eps=1, distance_upper_bound=_FARTHEST
  )
  rows, ranks = np.nonzero(nearest < len(searched))
  pairs = np.sort([asking[rows], searched[nearest[rows, ranks]]], axis=0).T
  return np.unique(pairs[pairs[:, 0] < pairs[:, 1]], axis=0)


_log = logging.getLogger(__name__)


def find(paths: Mapping[str, Path], data_dir: Path) -> list[list[str]]:
  """The sets of images that show one photograph, in order."""
  by_bytes = collections.defaultdict(list)
  for image_id, digest in zip(
    paths, digests.of_many(list(paths.values()), data_dir), strict=True
  ):
    by_bytes[digest].append(image_id)
  files = {digest: paths[ids[0]] for digest, ids in sorted(by_bytes.items())}
  key = ["near copies", list(files)]
  for first, *others in digests.remembered(data_dir, key, lambda: _near_copies(files)):
    by_bytes[first] += (i for digest in others for i in by_bytes.pop(digest))
  return sorted(sorted(ids) for ids in by_bytes.values() if len(ids) > 1)


def pixel_hashes(files: Mapping[str, Path], data_dir: Path) -> dict[str, str]:
  """Hashes of pixels, which a lossless copy keeps, by the hash of each file."""

  def of_pixels(path: Path) -> str:
    return digests.of_value(repr(_reduced_pixels(path)))

  def survey() -> dict[str, str]:
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
      return dict(zip(files, pool.map(of_pixels, files.values()), strict=True))

  return (
    digests.remembered(data_dir, ["pixels", sorted(files)], survey) if files else {}
  )


def _near_copies(files: Mapping[str, Path]) -> list[list[str]]:
  keys = list(files)

  def load(position: int) -> np.ndarray | None:
    try:
      return photos.Decoding(side=1).read(files[keys[position]], shrink)
    except UserError:  # Reading its features will name it.
      return None

  _log.info("Looking for near copies among %d photographs.", len(keys))
  return [[keys[i] for i in members] for members in find_in_pictures(len(keys), load)]


def _reduced_pixels(path: Path) -> Hashable:
  return photos.Decoding(side=1).read(path, _digest)


def _digest(image: Image.Image) -> Hashable:
  return image.size, hashlib.sha256(image.tobytes()).digest()
