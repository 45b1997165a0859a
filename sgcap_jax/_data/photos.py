"""Reads a photograph's pixels and its size."""

import contextlib
from collections.abc import Iterator

import numpy as np
from etils.epath import Path
from PIL import ExifTags, Image, UnidentifiedImageError

from sgcap_jax import _remote
from sgcap_jax._errors import UserError

# By EXIF orientation. Pillow's `exif_transpose` fails if another tag is mistyped.
_TURNS = {
  2: Image.Transpose.FLIP_LEFT_RIGHT,
  3: Image.Transpose.ROTATE_180,
  4: Image.Transpose.FLIP_TOP_BOTTOM,
  5: Image.Transpose.TRANSPOSE,
  6: Image.Transpose.ROTATE_270,
  7: Image.Transpose.TRANSVERSE,
  8: Image.Transpose.ROTATE_90,
}


def load(path: Path, turn: bool = True) -> Image.Image:
  with _opened(path) as stored:
    return upright(stored, turn)


def stored_size(path: Path) -> list[float]:
  """Before any turn by its EXIF tag, which annotators ignore."""
  with _opened(path) as stored:
    return list(stored.size)


def lies_on_its_side(path: Path) -> bool:
  with _opened(path) as stored:
    return stored.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
  try:
    with _remote.open_binary(path) as file, Image.open(file) as stored:
      yield stored
  except UnidentifiedImageError as error:
    raise UserError(
      f"Cannot read the photograph {path}: its format is unknown."
    ) from error
  except Exception as error:  # Pillow's decoders raise many kinds.
    raise UserError(f"Cannot read the photograph {path}: {error}.") from error


def upright(stored: Image.Image, turn: bool = True) -> Image.Image:
  """As a viewer shows it: turned by its EXIF tag, on white, in 8-bit RGB."""
  stored.load()
  how = _TURNS.get(stored.getexif().get(ExifTags.Base.Orientation, 1)) if turn else None
  image = stored if how is None else stored.transpose(how)
  is_deep_ppm = stored.format == "PPM" and image.mode == "I"
  if image.mode.startswith("I;16") or is_deep_ppm:
    image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
  if image.mode in ("I", "F"):
    raise UserError("32-bit values have no agreed white; save it with 8 or 16 bits")
  if image.has_transparency_data:
    white = Image.new("RGBA", image.size, "white")
    image = Image.alpha_composite(white, image.convert("RGBA"))
  image = image.convert("RGB")
  image.info = {}  # Or it would be turned again.
  return image


def squash(image: Image.Image, height: int, width: int) -> np.ndarray:
  """[height, width, 3] bytes, whatever the aspect ratio."""
  return np.asarray(image.resize((width, height), Image.Resampling.BICUBIC))
