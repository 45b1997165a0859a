"""Brings 16-bit pictures to 8 bits, by the bits that their values use.

Scanners and scientific cameras store 8 to 14 bits in a 16-bit file, and seldom say so.
"""

import math
import sys

import numpy as np
from PIL import ExifTags, Image, ImageFile

_NATIVE = "L" if sys.byteorder == "little" else "B"
_WHITE_IS_ZERO = 0
# The values of `data.deep_pixels`, and what each adds to a photograph's fingerprint.
RULES = {
  "robust": " scaled to the bits of most values",
  "extremes": " scaled to its bits",
  "full": "",
}
_MOST_SATURATED, _STRAY = 0.05, 0.001  # shares of the values
_SAMPLED_VALUES = 1_000_000


def is_deep(stored: Image.Image) -> bool:
  """Whether its header gives more than 8 bits to a channel."""
  is_signed = stored.mode == "I" and _tag(stored, ExifTags.Base.BitsPerSample) == (16,)
  return is_signed or _is_unsigned_grey(stored) or _colour_layout(stored) is not None


def to_bytes(stored: Image.Image, rule: str) -> Image.Image:
  """Brings a picture to 8 bits by one of the `RULES`.

  With `robust` and `extremes`, white is the top of the fewest bits, 8 or more, that
  hold the values. `robust` passes over stray values, and `full` takes all 16 bits.
  """
  if rule == "full" and _is_unsigned_grey(stored):
    return Image.fromarray((np.asarray(stored) >> 8).astype(np.uint8))
  if rule == "full" or not is_deep(stored):
    return stored
  layout = _colour_layout(stored)
  values = _colours(stored, *layout) if layout else np.array(stored)
  light = values[..., :3] if layout else values
  low, high = _range(light) if rule == "robust" else (light.min(), light.max())
  black = min(0, int(low))
  bits = max(8, (int(high) - black).bit_length())
  np.clip(light, black, black + 2**bits - 1, out=light)
  light -= black
  light >>= bits - 8
  if values.shape[2:] == (4,):
    opacity = values[..., 3]
    opacity >>= max(0, int(opacity.max()).bit_length() - 8)
  if _tag(stored, ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
    values = 255 - values
  return Image.fromarray(values.astype(np.uint8))


def _range(light: np.ndarray) -> tuple[int, int]:
  """The lowest and the highest value, but for hot and dead pixels and burnt-in labels.

  Values at the limits of 16 bits do not count if they are few. Nor does the outermost
  thousandth of the others, at either end.
  """
  step = 1 + math.isqrt(light.size // _SAMPLED_VALUES)
  sample = np.sort(light[::step, ::step], axis=None)
  extremes = (-(2**15), 2**15 - 1) if sample.dtype.kind == "i" else ()
  is_extreme = np.isin(sample, (*extremes, 2**16 - 1))
  if is_extreme.mean() <= _MOST_SATURATED:
    sample = sample[~is_extreme]
  stray = round(_STRAY * len(sample))
  return int(sample[stray]), int(sample[-1 - stray])


def _tag(stored: Image.Image, tag: int) -> object:
  return getattr(stored, "tag_v2", {}).get(tag)


def _is_unsigned_grey(stored: Image.Image) -> bool:
  return stored.mode.startswith("I;16") or (stored.format, stored.mode) == ("PPM", "I")


def _colour_layout(stored: Image.Image) -> tuple[str, str] | None:
  """The channels and byte order of 16-bit colours that are not yet decoded."""
  if stored.format not in ("PNG", "TIFF", "PPM") or not getattr(stored, "tile", None):
    return None
  assert isinstance(stored, ImageFile.ImageFile)
  codec, _, _, arguments = stored.tile[0]
  if (codec, arguments) == ("ppm", ("RGB", 2**16 - 1)):
    return "RGB", "B"
  raw_mode = arguments[0] if isinstance(arguments, tuple) else arguments
  channels, _, order = str(raw_mode).partition(";16")
  if order and channels in ("RGB", "RGBX", "RGBA", "LA"):
    return channels, order.replace("N", _NATIVE)
  return None


def _colours(stored: Image.Image, channels: str, order: str) -> np.ndarray:
  """Decodes 16-bit colours twice: Pillow keeps the high byte of either byte order."""
  if channels == "LA":
    return _decoded_as(stored, "RGBA").view(">u2")[..., [0, 0, 0, 1]].astype(np.uint16)
  values = _decoded_as(stored, f"{channels};16{order}").astype(np.uint16)
  values <<= 8
  values |= _decoded_as(stored, f"{channels};16{'B' if order == 'L' else 'L'}")
  return values


def _decoded_as(stored: Image.Image, raw_mode: str) -> np.ndarray:
  assert isinstance(stored, ImageFile.ImageFile) and stored.fp is not None
  again = Image.open(stored.fp)
  for number, tile in enumerate(again.tile):
    if tile.codec_name == "ppm":
      tile = tile._replace(codec_name="raw", args=raw_mode)
    rest = tile.args[1:] if isinstance(tile.args, tuple) else None
    again.tile[number] = tile._replace(args=(raw_mode, *rest) if rest else raw_mode)
  return np.asarray(again)
