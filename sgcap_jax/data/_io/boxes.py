"""Validates bounding boxes from files, and scales them to fractions of the image."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from sgcap_jax._errors import UserError
from sgcap_jax.data._io import arguments, fields
from sgcap_jax.data._io.issues import DataIssues
from sgcap_jax.data._records import Json

_SIDES = ("left", "top", "right", "bottom")


def whole(count: int) -> np.ndarray:
  """Makes boxes that cover the whole image, for a format that has no boxes."""
  return arguments.fractions("boxes", None, count)


def corners(
  record: Json, key: str, where: str, order: Sequence[str] = _SIDES
) -> tuple[float, ...]:
  """Reads a box that is stored in `order`, and returns (left, top, right, bottom)."""
  box = fields.field(record, key, list, where)
  if len(box) == 4:
    named = dict(zip(order, box, strict=True))
    left, top, right, bottom = (fields.number(named, side, where) for side in _SIDES)
    if left <= right and top <= bottom:
      return left, top, right, bottom
  raise UserError(
    f"{where}: {key} is {fields.shown(box)}, but must be [{', '.join(order)}]."
  )


def from_corner_and_size(record: Json, where: str) -> tuple[float, ...]:
  x, y, w, h = [fields.number(record, key, where) for key in "xywh"]
  return x, y, x + w, y + h


def clipped(
  pixels: ArrayLike, size: Sequence[float], where: str, issues: DataIssues
) -> np.ndarray:
  """Scales pixel boxes to [0, 1], and clips them to the image.

  A box far outside its image is only logged, since public data sets have such boxes.
  """
  boxes = _fractions(pixels, size)
  if arguments.overshoots(boxes):
    issues.note("images with a box far outside them: clipped", where)
  return boxes.clip(0, 1).astype(np.float32)


def checked(pixels: ArrayLike, size: Sequence[float], where: str) -> np.ndarray:
  """Scales pixel boxes to [0, 1]. Raises if their scale or corner order is wrong."""
  if not np.isfinite(pixels).all():
    raise UserError(f"{where} has a box that is not finite.")
  boxes = _fractions(pixels, size)
  if (boxes[:, :2] > boxes[:, 2:]).any():
    raise UserError(f"{where} has a box that is not [{', '.join(_SIDES)}].")
  if arguments.overshoots(boxes):
    raise UserError(
      f"{where} has boxes from {np.min(pixels):g} to {np.max(pixels):g}, far outside "
      f"{size[0]:g} by {size[1]:g}. Give the size at which they were measured."
    )
  if len(boxes) and np.max(pixels) <= 1 + arguments.OVERSHOOT and min(size) > 2:
    raise UserError(f"{where} has boxes that are fractions, but should be pixels.")
  return boxes.clip(0, 1).astype(np.float32)


def _fractions(pixels: ArrayLike, size: Sequence[float]) -> np.ndarray:
  return np.asarray(pixels, float).reshape(-1, 4) / [*size, *size]
