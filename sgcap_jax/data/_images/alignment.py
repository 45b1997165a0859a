"""Shifts and stretches one picture onto another, and tells whether they then agree.

A warp is [2, 2]: for the vertical and then the horizontal axis, the stretch and the
shift that take a place in the first picture to its place in the second. Places run from
-1 to 1. Warps are fitted by Gauss-Newton steps (Lucas and Kanade 1981).
"""

import numpy as np
from PIL import Image
from scipy import ndimage

SIDE = 64  # of a picture
THUMBNAIL_SIDE = 16
_MOST_STRETCH, _MOST_SHIFT = 0.4, 0.4
_DAMPING = 100  # so that a picture without edges along an axis is not moved along it
_MOST_ROUGH_ERROR = 0.35  # of a thumbnail's standard deviation
# Two pictures may differ by so many levels of 255, and by what a slip of so many pixels
# would change.
_NOISE, _SLIP = 5.0, 0.3
_MARGIN = 1 / 16  # Blurring falsifies a picture's edges, so they are not compared.
_MOST_GAIN = 0.1  # by which one may be brighter than the other


def thumbnail(picture: np.ndarray) -> np.ndarray:
  size = THUMBNAIL_SIDE, THUMBNAIL_SIDE
  grey = Image.fromarray(picture).convert("L")
  return np.asarray(grey.resize(size, Image.Resampling.BILINEAR))


def roughly(firsts: np.ndarray, seconds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
  """The warps of [P] pairs of thumbnails, and which pairs are worth a closer look."""
  warps = np.zeros((len(firsts), 2, 2), np.float32)
  for blur in (1.2, 0.5):
    a, b = _blurred(firsts, blur), _blurred(seconds, blur)
    warps = _fitted(a, b, warps, steps=4)
  errors, inside = _errors(a, b, warps)
  error = np.sqrt((errors**2).sum(axis=(1, 2)) / (inside.sum(axis=(1, 2)) + 1))
  return warps, error < _MOST_ROUGH_ERROR * a.std(axis=(1, 2))


def agree(first: np.ndarray, second: np.ndarray, warp: np.ndarray) -> bool:
  """Whether two pictures match in every part that they share, given a rough warp."""
  a, b = _planes(first), _planes(second)
  warps = _fitted(a[:1], b[:1], warp[None], steps=4)
  errors, inside = _errors(a, b, warps)
  gain = (errors[0] * a[0]).sum() / ((inside * a[0] ** 2).sum() + 1)
  errors[0] -= np.clip(gain, -_MOST_GAIN, _MOST_GAIN) * a[0] * inside[0]
  slopes = sum(x**2 for x in np.gradient(a, axis=(1, 2)))
  error, slope = np.sqrt(_blurred(np.sum([errors**2, slopes], axis=1), 2))
  return bool((error < _NOISE + _SLIP * slope).all())


def _planes(picture: np.ndarray) -> np.ndarray:
  """Brightness, and two planes of colour that count less, since JPEG blurs them."""
  planes = np.moveaxis(np.asarray(Image.fromarray(picture).convert("YCbCr")), 2, 0)
  return np.concatenate([_blurred(planes[:1], 1), _blurred(planes[1:], 2) / 2])


def _blurred(planes: np.ndarray, width: float) -> np.ndarray:
  return ndimage.gaussian_filter(
    planes, (0, width, width), output=np.float32, truncate=3
  )


def _places(side: int) -> np.ndarray:
  return (2 * np.arange(side, dtype=np.float32) + 1) / side - 1


def _errors(
  a: np.ndarray, b: np.ndarray, warps: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
  """The warped [P, S, S] planes `b` less `a`, and the mask of their overlap."""
  side = a.shape[1]
  places = _places(side)
  moved = places * (1 + warps[..., :1]) + warps[..., 1:]
  # Linear interpolation along each axis is a matrix.
  weights = np.maximum(1 - np.abs(moved[..., None] - places) * (side / 2), 0)
  is_inside = np.maximum(np.abs(moved), np.abs(places)) < 1 - _MARGIN
  inside = is_inside[:, 0, :, None] & is_inside[:, 1, None, :]
  return (weights[:, 0] @ b @ weights[:, 1].mT - a) * inside, inside


def _fitted(a: np.ndarray, b: np.ndarray, warps: np.ndarray, steps: int) -> np.ndarray:
  count, side, _ = a.shape
  places = _places(side)
  down, across = np.gradient(a, 2 / side, axis=(1, 2))
  slopes = np.stack([down * places[:, None], down, across * places, across], axis=1)
  slopes = slopes.reshape(count, 4, -1)
  most = np.array([_MOST_STRETCH, _MOST_SHIFT], np.float32)
  for _ in range(steps):
    errors, inside = (x.reshape(count, 1, -1) for x in _errors(a, b, warps))
    curvature = (slopes * inside) @ slopes.mT + _DAMPING * np.eye(4, dtype=np.float32)
    step = np.linalg.solve(curvature, slopes @ errors.mT)
    warps = np.clip(warps - step.reshape(count, 2, 2), -most, most)
  return warps
