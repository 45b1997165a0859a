"""Finds near-duplicate photographs, such as cropped, resized or re-encoded copies.

The search uses only pixels, so it does not depend on any network. Each picture is
shrunk, and aligned with the few pictures closest to it in colour and layout. Simple
drawings count as duplicates only if their shrunken pixels are identical.

A warp is a [2, 2] array that aligns two pictures. It holds (stretch, shift) for the
vertical and then the horizontal axis, in coordinates that run from -1 to 1.
"""

import collections
import concurrent.futures
import functools
import hashlib
import logging
import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import scipy  # It imports a subpackage, which is slow, only at its first use.
from etils.epath import Path
from PIL import Image

from sgcap_jax._errors import UserError
from sgcap_jax.data._images import photos
from sgcap_jax.data._io import packed_photos
from sgcap_jax.data._store import digests

_log = logging.getLogger(__name__)
_BILINEAR = Image.Resampling.BILINEAR
_SIZE, _THUMBNAIL_SIZE = (64, 64), (16, 16)
# Each picture is compared with at most `_CANDIDATES` nearest neighbours, whose colour
# and layout descriptors lie within `_MOST_DISTANCE` of its own.
_CANDIDATES, _MOST_DISTANCE = 6, 0.45
_SIGNATURE_WIDTH = 20
# Beyond so many pictures, the neighbour search gets this much looser at each doubling.
# Otherwise its time would grow almost with their square.
_FEW_PICTURES, _SLACK = 2**14, 0.7
_AT_ONCE = 256
_FLAT = 6  # Pixel values (0-255) that differ by at most this count as one colour.
_MOST_STRETCH, _MOST_SHIFT = 0.4, 0.4
_DAMPING = 100  # This keeps alignment stable along an axis that has no edges.
# Two aligned thumbnails may be duplicates only if their RMS difference is below this
# fraction of their pixels' standard deviation.
_MOST_ROUGH_ERROR = 0.35
# Duplicates may differ by `_NOISE` (of 255), and be misaligned by `_SLIP` pixels.
_NOISE, _SLIP = 5.0, 0.3
_MARGIN = 1 / 16  # Blurring distorts a picture's edges, so they are not compared.
_MOST_GAIN = 0.1  # A copy may be brighter or darker by this share.
Picture = np.ndarray | None  # a photograph after `shrink`, or None if it is unreadable
Load = Callable[[int], Picture]


def find(paths: Mapping[str, Path], data_dir: Path) -> list[list[str]]:
  """Returns sorted groups of the ids whose photographs are near-duplicates."""
  hashes = digests.of_many(list(paths.values()), data_dir)
  by_bytes = collections.defaultdict(list)
  for image_id, digest in zip(paths, hashes, strict=True):
    by_bytes[digest].append(image_id)
  files = {digest: paths[ids[0]] for digest, ids in sorted(by_bytes.items())}
  keys = sorted(files, key=lambda digest: packed_photos.reading_order(files[digest]))

  def load(position: int) -> Picture:
    try:
      return photos.Decoding(side=1).read(files[keys[position]], shrink)
    except UserError:  # The error is reported when the features are computed.
      return None

  def compute() -> list[list[str]]:
    _log.info("Looking for near copies among %d photographs.", len(keys))
    return [[keys[i] for i in members] for members in find_in_pictures(len(keys), load)]

  for first, *others in digests.remembered(data_dir, ["near copies", keys], compute):
    by_bytes[first] += (i for digest in others for i in by_bytes.pop(digest))
  return sorted(sorted(ids) for ids in by_bytes.values() if len(ids) > 1)


def pixel_hashes(files: Mapping[str, Path], data_dir: Path) -> dict[str, str]:
  """Hashes each file's decoded pixels, so lossless re-encodings get the same hash."""

  def hash_pixels(image: Image.Image) -> str:
    content = image.size, hashlib.sha256(image.tobytes()).digest()
    return digests.of_value(repr(content))

  def compute() -> dict[str, str]:
    read = functools.partial(photos.Decoding(side=1).read, shrink=hash_pixels)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
      return dict(zip(files, pool.map(read, files.values()), strict=True))

  key = ["pixels", sorted(files)]
  return digests.remembered(data_dir, key, compute) if files else {}


def shrink(image: Image.Image) -> np.ndarray:
  return np.asarray(image.resize(_SIZE, _BILINEAR, reducing_gap=4))


def find_in_pictures(count: int, load: Load) -> list[list[int]]:
  """Returns groups of indices of near-duplicate pictures. Grouping is transitive."""
  sets = scipy.cluster.hierarchy.DisjointSet(range(count))
  firsts: dict[bytes, int] = {}
  thumbnails = np.zeros((count, *_THUMBNAIL_SIZE), np.uint8)
  detailed, signatures = [], []
  for position, digest, picture in _load_all(count, load):
    if (first := firsts.setdefault(digest, position)) != position:
      sets.merge(first, position)
    elif not _is_plain(picture):
      grey = Image.fromarray(picture).convert("L")
      thumbnails[position] = np.asarray(grey.resize(_THUMBNAIL_SIZE, _BILINEAR))
      detailed.append(position)
      signatures.append(_signature(picture))
  if len(detailed) > 1:
    points = np.zeros((count, _SIGNATURE_WIDTH), np.float32)
    points[detailed] = _principal_components(np.array(signatures))
    load = functools.lru_cache(1024)(load)
    _merge_near_copies(sets, np.array(detailed), points, thumbnails, load)
  return [sorted(members) for members in sets.subsets() if len(members) > 1]


def _load_all(count: int, load: Load) -> Iterator[tuple[int, bytes, np.ndarray]]:
  """Yields the index, hash and pixels of each readable picture."""
  with concurrent.futures.ThreadPoolExecutor(4) as pool:
    for start in range(0, count, _AT_ONCE):
      batch = range(start, min(start + _AT_ONCE, count))
      for position, picture in zip(batch, pool.map(load, batch), strict=True):
        if picture is not None:
          yield position, hashlib.sha256(picture.tobytes()).digest(), picture


def _merge_near_copies(
  sets: "scipy.cluster.hierarchy.DisjointSet",
  positions: np.ndarray,
  signatures: np.ndarray,
  thumbnails: np.ndarray,
  load: Load,
) -> None:
  """Compares the pictures with indices `positions`, and merges duplicates in `sets`."""
  searched = asking = positions
  while len(asking):
    pairs = _candidates(signatures, searched, asking)
    grown = set()
    for start in range(0, len(pairs), _AT_ONCE):
      batch = pairs[start : start + _AT_ONCE]
      warps, are_close = _align_roughly(*thumbnails[batch.T])
      for (a, b), warp in zip(batch[are_close].tolist(), warps[are_close], strict=True):
        if not sets.connected(a, b) and _agree(load(a), load(b), warp):
          sets.merge(a, b)
          grown.add(a)
    # A large group of duplicates fills its members' neighbour lists and hides further
    # matches. So search again for each group that grew, with one picture per group.
    delegates = {sets[x]: x for x in searched.tolist()}
    searched = np.array([*delegates.values()])
    asking = np.unique([delegates[sets[x]] for x in grown])


def _is_plain(picture: np.ndarray) -> bool:
  """Tells whether a picture is a plain drawing: mostly flat, in one or two colours.

  Two such drawings can look like crops of each other when neither is a copy.
  """
  pixels = picture.astype(np.int16)
  steps = np.abs(pixels[2:, 2:] - pixels[:-2, :-2])
  steps = np.maximum(steps, np.abs(pixels[2:, :-2] - pixels[:-2, 2:]))
  is_flat = np.maximum.reduce([*np.moveaxis(steps, 2, 0)]) <= _FLAT
  if is_flat.mean() < 0.7:
    return False
  colours = pixels[1:-1, 1:-1][is_flat]
  exact = 0
  for _ in range(2):
    if len(colours):
      codes = colours @ np.array([1, 256, 256**2])
      _, firsts, counts = np.unique(codes, return_index=True, return_counts=True)
      commonest = colours[firsts[counts.argmax()]]
      exact = exact + counts.max()
      colours = colours[np.abs(colours - commonest).max(axis=1) > 2 * _FLAT]
  # Require exact colours, so that a photo of a smooth sky does not count as a drawing.
  return exact > 0.6 * is_flat.size and len(colours) < 0.003 * is_flat.size


def _signature(picture: np.ndarray) -> np.ndarray:
  """Returns a descriptor for neighbour search: a colour histogram and a 4x4 layout."""
  pixels = picture.astype(np.float32) / 255
  sample = pixels[::2, ::2].reshape(-1, 3).T
  levels = np.linspace(0, 1, 4, dtype=np.float32)[:, None, None]
  red, green, blue = np.maximum(1 - 3 * np.abs(sample - levels), 0).swapaxes(0, 1)
  histogram = (red[:, None] * green).reshape(16, -1) @ blue.T / sample.shape[1]
  cells = np.asarray(Image.fromarray(picture).resize((4, 4), _BILINEAR))
  layout = cells.astype(np.float32) / 255
  layout -= layout.mean(axis=(0, 1))
  layout /= np.linalg.norm(layout) + 0.3
  return np.concatenate([np.sqrt(histogram + 0.002).ravel(), 0.5 * layout.ravel()])


def _principal_components(signatures: np.ndarray) -> np.ndarray:
  """Reduces the descriptors by PCA, since a k-d tree is fast only in few dimensions."""
  signatures -= signatures.mean(axis=0)
  axes = np.linalg.eigh(signatures.T @ signatures).eigenvectors
  return signatures @ axes[:, -_SIGNATURE_WIDTH:]


def _candidates(
  signatures: np.ndarray, searched: np.ndarray, asking: np.ndarray
) -> np.ndarray:
  """Returns [P, 2] index pairs: each of `asking` with its neighbours in `searched`."""
  doublings = max(0, math.log2(len(searched) / _FEW_PICTURES))
  _, nearest = scipy.spatial.KDTree(signatures[searched]).query(
    signatures[asking],
    1 + _CANDIDATES,
    eps=1 + _SLACK * doublings,
    distance_upper_bound=_MOST_DISTANCE,
  )
  rows, ranks = np.nonzero(nearest < len(searched))
  pairs = np.sort([asking[rows], searched[nearest[rows, ranks]]], axis=0).T
  return np.unique(pairs[pairs[:, 0] < pairs[:, 1]], axis=0)


def _align_roughly(
  firsts: np.ndarray, seconds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
  """Aligns P pairs of thumbnails by stretching and shifting each axis.

  Returns the [P, 2, 2] alignments, and a mask of the pairs that may be duplicates.
  """
  warps = np.zeros((len(firsts), 2, 2), np.float32)
  for blur in (1.2, 0.5):
    a, b = _blurred(firsts, blur), _blurred(seconds, blur)
    warps = _fit_warps(a, b, warps, steps=4)
  errors, inside = _warp_errors(a, b, warps)
  error = np.sqrt((errors**2).sum(axis=(1, 2)) / (inside.sum(axis=(1, 2)) + 1))
  return warps, error < _MOST_ROUGH_ERROR * a.std(axis=(1, 2))


def _agree(first: Picture, second: Picture, warp: np.ndarray) -> bool:
  """Refines the rough alignment `warp`, and tells whether the pictures then match."""
  if first is None or second is None:  # The file has changed since it was first read.
    return False
  a, b = _planes(first), _planes(second)
  warps = _fit_warps(a[:1], b[:1], warp[None], steps=4)
  errors, inside = _warp_errors(a, b, warps)
  gain = (errors[0] * a[0]).sum() / ((inside * a[0] ** 2).sum() + 1)
  errors[0] -= np.clip(gain, -_MOST_GAIN, _MOST_GAIN) * a[0] * inside[0]
  slopes = sum(x**2 for x in np.gradient(a, axis=(1, 2)))
  error, slope = np.sqrt(_blurred(np.sum([errors**2, slopes], axis=1), 2))
  return bool((error < _NOISE + _SLIP * slope).all())


def _planes(picture: np.ndarray) -> np.ndarray:
  """Returns a picture's blurred Y, Cb and Cr planes.

  Cb and Cr are scaled by 1/2 so that they count less, since JPEG degrades colour most.
  """
  planes = np.moveaxis(np.asarray(Image.fromarray(picture).convert("YCbCr")), 2, 0)
  return np.concatenate([_blurred(planes[:1], 1), _blurred(planes[1:], 2) / 2])


def _blurred(planes: np.ndarray, width: float) -> np.ndarray:
  return scipy.ndimage.gaussian_filter(
    planes, (0, width, width), output=np.float32, truncate=3
  )


def _places(side: int) -> np.ndarray:
  return (2 * np.arange(side, dtype=np.float32) + 1) / side - 1


def _warp_errors(
  a: np.ndarray, b: np.ndarray, warps: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
  """Warps the [P, S, S] images `b` onto `a`. Returns (difference, overlap mask)."""
  side = a.shape[1]
  places = _places(side)
  moved = places * (1 + warps[..., :1]) + warps[..., 1:]
  # Linear interpolation along an axis is a product with a matrix of weights.
  weights = np.maximum(1 - np.abs(moved[..., None] - places) * (side / 2), 0)
  is_inside = np.maximum(np.abs(moved), np.abs(places)) < 1 - _MARGIN
  inside = is_inside[:, 0, :, None] & is_inside[:, 1, None, :]
  return (weights[:, 0] @ b @ weights[:, 1].mT - a) * inside, inside


def _fit_warps(
  a: np.ndarray, b: np.ndarray, warps: np.ndarray, steps: int
) -> np.ndarray:
  """Refines `warps` to align `b` with `a`, by Gauss-Newton (Lucas and Kanade 1981)."""
  count, side, _ = a.shape
  places = _places(side)
  down, across = np.gradient(a, 2 / side, axis=(1, 2))
  slopes = np.stack([down * places[:, None], down, across * places, across], axis=1)
  slopes = slopes.reshape(count, 4, -1)
  most = np.array([_MOST_STRETCH, _MOST_SHIFT], np.float32)
  for _ in range(steps):
    errors, inside = (x.reshape(count, 1, -1) for x in _warp_errors(a, b, warps))
    curvature = (slopes * inside) @ slopes.mT + _DAMPING * np.eye(4, dtype=np.float32)
    step = np.linalg.solve(curvature, slopes @ errors.mT)
    warps = np.clip(warps - step.reshape(count, 2, 2), -most, most)
  return warps
