"""Photographs in the forms that cameras and editors save."""

import struct

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from sgcap_jax import UserError
from sgcap_jax._data import photo_folders, photos

GREYS = np.kron([[0, 80], [160, 255]], np.ones((16, 16))).astype(np.uint8)


def turned():
  exif = Image.Exif()
  exif[ExifTags.Base.Orientation] = 6
  return Image.fromarray(np.rot90(GREYS)), "jpg", {"exif": exif}


def see_through():
  image = Image.fromarray(GREYS // 80).convert("P")
  image.putpalette(np.repeat([0, 80, 160, 7], 3).tolist())
  return image


FORMS = {
  "grey": (Image.fromarray(GREYS), "JPG", {}),
  "cmyk": (Image.fromarray(GREYS).convert("CMYK"), "jpg", {}),
  "palette": (Image.fromarray(GREYS).convert("P"), "png", {}),
  "16 bits": (Image.fromarray(GREYS.astype(np.uint16) * 257), "png", {}),
  "transparent": (Image.fromarray(np.dstack([0 * GREYS, 255 - GREYS])), "png", {}),
  "16-bit tiff": (Image.fromarray(GREYS.astype(np.uint16) * 257), "tif", {}),
  "16-bit pgm": (Image.fromarray(GREYS.astype(np.uint16) * 257), "pgm", {}),
  "webp": (Image.fromarray(GREYS), "webp", {"lossless": True}),
  "transparent palette": (see_through(), "gif", {"transparency": 3}),
  "turned": turned(),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_pixels(tmp_path, form):
  image, suffix, options = FORMS[form]
  image.save(path := tmp_path / f"a photo.{suffix}", **options)
  np.testing.assert_allclose(
    photos.squash(photos.load(path), 32, 32), np.dstack([GREYS] * 3), atol=2
  )


def test_values_without_a_known_range_are_refused(tmp_path):
  Image.fromarray(GREYS / np.float32(255)).save(tmp_path / "float.tif")
  with pytest.raises(UserError, match=r"float.tif: 32-bit"):
    photos.load(tmp_path / "float.tif")


def test_a_folder_gives_its_visible_photographs_in_order(tmp_path):
  names = ["a.JPG", "b.heic", "trip/c.webp", "._a.JPG", "notes.txt", ".cache/d.png"]
  names.append("a.graph.png")
  for name in names:
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).touch()
  (tmp_path / "trip" / "loop").symlink_to(tmp_path)
  assert photo_folders.expand(tmp_path) == [tmp_path / name for name in names[:3]]
  assert photo_folders.expand(tmp_path / "notes.txt") == [tmp_path / "notes.txt"]


def test_a_linked_folder_is_followed(tmp_path):
  for name in ("here", "there"):
    (tmp_path / name).mkdir()
  (tmp_path / "there" / "a.jpg").touch()
  (tmp_path / "here" / "link").symlink_to(tmp_path / "there")
  assert photo_folders.expand(tmp_path / "here") == [
    tmp_path / "here" / "link" / "a.jpg"
  ]


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
def test_every_orientation_is_applied_once_as_pillow_does(tmp_path, suffix):
  for orientation in range(1, 9):
    exif, path = Image.Exif(), tmp_path / f"{orientation}.{suffix}"
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(GREYS[:24]).convert("RGB").save(path, exif=exif)
    expected = ImageOps.exif_transpose(Image.open(path))
    np.testing.assert_array_equal(photos.upright(photos.load(path)), expected)


def test_a_mistyped_exif_tag_does_no_harm(tmp_path):
  # Little-endian TIFF: orientation 6, and the horizontal resolution as the text "72".
  tags = struct.pack("<HHHIIHHI4sI", 2, 274, 3, 1, 6, 282, 2, 3, b"72", 0)
  turned()[0].save(tmp_path / "a.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0" + tags)
  np.testing.assert_allclose(
    photos.load(tmp_path / "a.jpg").convert("L"), GREYS, atol=2
  )
