"""Reads a photograph's size, and decodes it to upright 8-bit RGB pixels."""

import concurrent.futures
import contextlib
import dataclasses
import importlib.util
import math
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np
from etils.epath import Path
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from sgcap_jax._errors import UserError
from sgcap_jax.data._io import names, packed_photos

Image.init()  # Register Pillow's formats first, or the HEIF plugin may take AVIF files.
READS_HEIF = importlib.util.find_spec("pillow_heif") is not None
if READS_HEIF:
  import pillow_heif

  pillow_heif.register_heif_opener(
    thumbnails=False, depth_images=False, aux_images=False
  )

T = TypeVar("T")
# The flip or rotation for each EXIF orientation. Pillow's `exif_transpose` is not
# used, since it fails if any other tag has the wrong type.
_TURNS = {
  2: Image.Transpose.FLIP_LEFT_RIGHT,
  3: Image.Transpose.ROTATE_180,
  4: Image.Transpose.FLIP_TOP_BOTTOM,
  5: Image.Transpose.TRANSPOSE,
  6: Image.Transpose.ROTATE_270,
  7: Image.Transpose.TRANSVERSE,
  8: Image.Transpose.ROTATE_90,
}
_ON_ITS_SIDE = (5, 6, 7, 8)
_LEAST_SIDE = 1024  # Decoding never shrinks a JPEG's sides below this many pixels.
# Maps a pixel count to the thread pool for larger photographs, to bound memory use.
# A lock would not be enough, since the allocator keeps freed memory for each thread.
_DECODERS = {
  16_000_000: concurrent.futures.ThreadPoolExecutor(1),
  4_000_000: concurrent.futures.ThreadPoolExecutor(4),
}
_NATIVE_BYTE_ORDER = "L" if sys.byteorder == "little" else "B"
_WHITE_IS_ZERO = 0
# Maps each choice of `data.deep_pixels` to a suffix for a 16-bit photo's cache key.
DEEP_PIXEL_RULES = {
  "robust": " scaled to the bits of most values",
  "extremes": " scaled to its bits",
  "full": "",
}
# When scaling a 16-bit image, saturated values are ignored if their fraction is at most
# `_MOST_SATURATED`. The lowest and highest `_STRAY` of the values are ignored too.
_MOST_SATURATED, _STRAY = 0.05, 0.001
_SAMPLED_VALUES = 1_000_000


class Photo(NamedTuple):
  image: Image.Image  # in 8-bit RGB, and perhaps smaller than the file's
  size: tuple[int, int]  # the upright width and height, before any reduction


class PixelRules(NamedTuple):
  """Image-decoding settings. They affect a model's input, so they are saved with it.

  Attributes:
    deep_pixels: how 16-bit values become 8-bit ones; one of `DEEP_PIXEL_RULES`.
    reduce_jpegs: whether a large JPEG is decoded at a fraction of its size.
  """

  deep_pixels: str = "robust"
  reduce_jpegs: bool = True


DEFAULT_RULES = PixelRules()


@dataclasses.dataclass(frozen=True)
class Decoding:
  """The options with which files are decoded to pixels.

  Attributes:
    side: the network's input size. A JPEG is decoded at 1/2, 1/4 or 1/8 scale if both
      sides stay at least this long. None always decodes at full size.
    rules: the `PixelRules` of the model that the pixels are for.
    turn: whether to apply the EXIF orientation.
  """

  side: int | None = None
  rules: PixelRules = DEFAULT_RULES
  turn: bool = True

  def load(self, path: Path) -> Photo:
    return self.decode(path, lambda photo: photo)

  def read(self, path: Path, shrink: Callable[[Image.Image], T]) -> T:
    """Decodes the photograph at `path`, and returns `shrink(image)`.

    Only the shrunken result is kept, so the full-size image is freed at once.
    """
    return self.decode(path, lambda photo: shrink(photo.image))

  def describe(self, path: Path) -> str:
    """Returns a cache-key suffix that says how a file is rescaled, like " at 1/2"."""
    with contextlib.suppress(UserError), _opened(path) as stored:
      if _is_deep(stored):
        return DEEP_PIXEL_RULES[self.rules.deep_pixels]
      if (reduction := self._reduce(stored)) > 1:
        return f" at 1/{reduction}"
    return ""

  def _reduce(self, stored: Image.Image) -> int:
    """Makes a large JPEG decode at 1/n of its size. Returns n, which may be 1."""
    width = stored.width
    if self.side and self.rules.reduce_jpegs and stored.format in ("JPEG", "MPO"):
      side = max(self.side, _LEAST_SIDE)
      stored.draft(None, (side, side))
    return round(width / stored.width)

  def decode(self, path: Path, use: Callable[[Photo], T]) -> T:
    """Decodes the photograph at `path`, and returns `use(photo)`.

    Large photographs are decoded in a small thread pool, to bound memory use.
    """
    refuse_raw(path)
    with _opened(path) as stored:
      width, height = stored.size
      is_reduced = self._reduce(stored) > 1

      def decode() -> T:
        with contextlib.closing(stored):
          image = upright(stored, self.turn, self.rules)
          is_turned = self.turn and _orientation(stored) in _ON_ITS_SIDE
        whole = (height, width) if is_turned else (width, height)
        return use(Photo(image, whole if is_reduced else image.size))

      # A progressive JPEG needs the memory of its full size, even when it is reduced.
      is_progressive = stored.info.get("progressive")
      pixels = width * height if is_progressive else stored.width * stored.height
      pool = next((pool for most, pool in _DECODERS.items() if pixels > most), None)
      return pool.submit(decode).result() if pool else decode()


def load(
  path: Path, turn: bool = True, rules: PixelRules = DEFAULT_RULES
) -> Image.Image:
  """Reads a photograph at its full size."""
  return Decoding(None, rules, turn).load(path).image


def refuse_raw(path: Path) -> None:
  """Raises for a camera RAW file, since Pillow would read only its thumbnail."""
  if path.suffix.lower() in names.RAW_SUFFIXES:
    raise UserError(
      f"Cannot read the photograph {path}: it is a camera's raw file. Export it as a "
      "JPEG, PNG or TIFF."
    )


def stored_size(path: Path) -> list[float]:
  """Returns (width, height) without EXIF rotation, as annotations usually assume."""
  with _opened(path) as stored:
    return list(stored.size)


def lies_on_its_side(path: Path) -> bool:
  with _opened(path) as stored:
    # The HEIF decoder applies the rotation itself, and saves the original tag here.
    original = stored.info.get("original_orientation")
    return (original or _orientation(stored)) in _ON_ITS_SIDE


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
  try:
    with packed_photos.open_binary(path) as file, Image.open(file) as stored:
      yield stored
  except UnidentifiedImageError as error:
    reason = "its format is unknown"
    if not READS_HEIF and path.suffix.lower() in (".heic", ".heif", ".hif"):
      reason = "HEIC needs the extra `heif`, which `pip install pillow-heif` adds"
    raise UserError(f"Cannot read the photograph {path}: {reason}.") from error
  except Exception as error:  # Pillow's decoders raise many kinds of error.
    reason = str(error).strip().rstrip(".")
    raise UserError(f"Cannot read the photograph {path}: {reason}.") from error


def upright(
  stored: Image.Image, turn: bool = True, rules: PixelRules = DEFAULT_RULES
) -> Image.Image:
  """Converts an image to 8-bit RGB, and applies its EXIF rotation if `turn` is set.

  Transparent pixels become white.
  """
  image = _to_8_bits(stored, rules.deep_pixels)
  stored.load()  # Loading a TIFF applies its rotation and removes the EXIF tag.
  if image.mode in ("I", "F"):
    raise UserError("32-bit pixels have no standard range; save it with 8 or 16 bits")
  if image.has_transparency_data:
    white = Image.new("RGBA", image.size, "white")
    image = Image.alpha_composite(white, image.convert("RGBA"))
  how = _TURNS.get(_orientation(stored)) if turn else None
  image = image if how is None else image.transpose(how)
  if image is stored or image.mode != "RGB":
    image = image.convert("RGB")
  image.info = {}  # Drop the EXIF tag, so that the image is not rotated twice.
  return image


def _orientation(stored: Image.Image) -> int:
  return stored.getexif().get(ExifTags.Base.Orientation, 1)


def as_image(photo: object) -> Image.Image:
  """Converts a uint8 array to a Pillow image. A Pillow image is returned unchanged."""
  if isinstance(photo, Image.Image):
    return photo
  array = np.asarray(photo)
  is_picture = array.ndim == 2 or array.shape[2:] in ((3,), (4,))
  if array.dtype != np.uint8 or not is_picture or not array.size:
    raise UserError(
      "A photograph is a path, a Pillow image or a [H, W, 3] array of uint8, not "
      f"{type(photo).__name__} of {array.dtype} with the shape {array.shape}."
    )
  return Image.fromarray(array)


def squash(image: Image.Image, height: int, width: int) -> np.ndarray:
  """Resizes an image to a [height, width, 3] uint8 array, ignoring its aspect ratio."""
  return np.asarray(image.resize((width, height), Image.Resampling.BICUBIC))


def _is_deep(stored: Image.Image) -> bool:
  """Tells whether an image has more than 8 bits per channel, going by its header."""
  is_signed = stored.mode == "I" and _tag(stored, ExifTags.Base.BitsPerSample) == (16,)
  return is_signed or _is_unsigned_grey(stored) or _colour_layout(stored) is not None


def _to_8_bits(stored: Image.Image, rule: str) -> Image.Image:
  """Converts a 16-bit image to 8 bits. `rule` is "extremes", "robust" or "full".

  Scanners and scientific cameras store 8 to 14 bits in a 16-bit file, and seldom say
  so. Therefore "extremes" scales by the fewest bits, 8 or more, that hold all values.
  "robust" does the same but ignores outliers, and "full" scales by all 16 bits.
  """
  if rule == "full" and _is_unsigned_grey(stored):
    return Image.fromarray((np.asarray(stored) >> 8).astype(np.uint8))
  if rule == "full" or not _is_deep(stored):
    return stored
  layout = _colour_layout(stored)
  values = _decode_16_bit_colours(stored, *layout) if layout else np.array(stored)
  light = values[..., :3] if layout else values
  low, high = _robust_range(light) if rule == "robust" else (light.min(), light.max())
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


def _robust_range(light: np.ndarray) -> tuple[int, int]:
  """Returns the minimum and maximum, ignoring outliers like dead pixels or text.

  Saturated 16-bit values are ignored if they are rare. The lowest and highest 0.1% of
  the remaining values are ignored too.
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
  """Returns (channels, byte order) of a 16-bit colour image, such as ("RGB", "B").

  Returns None for other images, and once Pillow has loaded the pixels.
  """
  if stored.format not in ("PNG", "TIFF", "PPM") or not getattr(stored, "tile", None):
    return None
  assert isinstance(stored, ImageFile.ImageFile)
  codec, _, _, arguments = stored.tile[0]
  if (codec, arguments) == ("ppm", ("RGB", 2**16 - 1)):
    return "RGB", "B"
  raw_mode = arguments[0] if isinstance(arguments, tuple) else arguments
  channels, _, order = str(raw_mode).partition(";16")
  if order and channels in ("RGB", "RGBX", "RGBA", "LA"):
    return channels, order.replace("N", _NATIVE_BYTE_ORDER)
  return None


def _decode_16_bit_colours(
  stored: Image.Image, channels: str, order: str
) -> np.ndarray:
  """Decodes a 16-bit colour image to uint16.

  Pillow keeps only each value's high byte, so the file is decoded in both byte orders.
  """
  if channels == "LA":
    return _decode_as(stored, "RGBA").view(">u2")[..., [0, 0, 0, 1]].astype(np.uint16)
  values = _decode_as(stored, f"{channels};16{order}").astype(np.uint16)
  values <<= 8
  values |= _decode_as(stored, f"{channels};16{'B' if order == 'L' else 'L'}")
  return values


def _decode_as(stored: Image.Image, raw_mode: str) -> np.ndarray:
  assert isinstance(stored, ImageFile.ImageFile) and stored.fp is not None
  again = Image.open(stored.fp)
  for number, tile in enumerate(again.tile):
    if tile.codec_name == "ppm":
      tile = tile._replace(codec_name="raw", args=raw_mode)
    rest = tile.args[1:] if isinstance(tile.args, tuple) else None
    again.tile[number] = tile._replace(args=(raw_mode, *rest) if rest else raw_mode)
  return np.asarray(again)
