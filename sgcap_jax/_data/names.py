"""The ways in which an image is named: by an id, or by its photograph."""

import posixpath
import re
import unicodedata

# With those that Pillow may not open, which then get an error and are not passed over.
PHOTO_SUFFIXES = {
  *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".gif", ".bmp"),
  *(".tif", ".tiff", ".jp2", ".ppm", ".pgm", ".mpo", ".heic", ".heif", ".jxl"),
}
_NUMBER = re.compile(r"([0-9]+)(?:\.0+)?")
_COCO_STEM = re.compile(r"(?:coco_\w+_)?([0-9]{12})", re.IGNORECASE)


def canonical_id(text: str) -> str:
  text = unicodedata.normalize("NFC", text.strip())
  return (match[1].lstrip("0") or "0") if (match := _NUMBER.fullmatch(text)) else text


def clean_path(name: str) -> str:
  """The same however Windows or macOS spells it."""
  name = unicodedata.normalize("NFC", name.strip()).replace("\\", "/")
  return name if "://" in name else posixpath.normpath(name)


def without_suffix(name: str) -> str:
  rest, suffix = posixpath.splitext(clean_path(name))
  return rest if suffix.lower() in PHOTO_SUFFIXES else rest + suffix


def stem(name: str) -> str:
  return posixpath.basename(without_suffix(name))


def id_of_photo(name: str) -> str:
  return canonical_id(without_suffix(name))


def coco_id(name: str) -> str | None:
  """If the photograph has one of COCO's names."""
  return canonical_id(match[1]) if (match := _COCO_STEM.fullmatch(stem(name))) else None
