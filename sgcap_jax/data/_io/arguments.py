"""Validates the numbers and arrays that users pass to the Python API."""

from typing import TypeGuard

import numpy as np
from numpy.typing import ArrayLike

from sgcap_jax._errors import UserError

OVERSHOOT = 0.1  # A box may extend past the image's edge by this fraction of its size.


def is_integer(value: object) -> TypeGuard[int]:
  return isinstance(value, int | np.integer) and not isinstance(value, bool)


def check_count(name: str, value: object) -> None:
  if not is_integer(value) or value < 1:
    raise UserError(f"{name} is {value!r:.40}, but should be a positive integer.")


def strings(name: str, values: object) -> list[str]:
  """Returns `values` as a list of strings. Raises on a lone string or a non-string."""
  items = [values]
  if np.iterable(values) and not isinstance(values, str | bytes | dict):
    items = list(values)
  if isinstance(values, str) or not all(isinstance(item, str) for item in items):
    raise UserError(f"{name} should be a list of strings, and not {values!r:.60}.")
  return list(map(str, items))


def floats(name: str, value: ArrayLike, *shape: int | str) -> np.ndarray:
  """Checks an array of finite numbers, and makes it float32 unless it is float16.

  A string in `shape`, such as "N", allows any length.
  """
  wanted = f"[{', '.join(map(str, shape))}]"
  try:
    array = np.asarray(value)
    with np.errstate(over="ignore"):
      array = array if array.dtype == np.float16 else np.asarray(array, np.float32)
  except (TypeError, ValueError, RuntimeError) as error:
    raise UserError(f"{name} should be a {wanted} array of numbers: {error}") from error
  fits = (isinstance(n, str) or n == m for n, m in zip(shape, array.shape, strict=True))
  if array.ndim != len(shape) or not all(fits):
    raise UserError(f"{name} has the shape {list(array.shape)}, and not {wanted}.")
  if not np.isfinite(array).all():
    raise UserError(f"{name} has numbers that are NaN or infinite.")
  return array


def fractions(name: str, value: ArrayLike | None, count: int) -> np.ndarray:
  """Validates [count, 4] boxes scaled to [0, 1]. None gives whole-image boxes."""
  if value is None or not (count or np.size(value)):
    return np.tile(np.array([0, 0, 1, 1], np.float32), (count, 1))
  array = floats(name, value, count, 4).astype(np.float32)
  if overshoots(array):
    raise UserError(
      f"{name} run from {array.min():g} to {array.max():g}, but should be fractions of "
      "the image. Divide pixels by [width, height, width, height]."
    )
  if (array[:, :2] > array[:, 2:]).any():
    raise UserError(f"{name} should each be (left, top, right, bottom).")
  return array.clip(0, 1)


def overshoots(boxes: np.ndarray) -> bool:
  """Tells whether any box, scaled to [0, 1], extends far outside its image."""
  return bool((abs(boxes - 0.5) > 0.5 + OVERSHOOT).any())
