"""Photographs in the forms that cameras and editors save."""

import numpy as np
import pytest
from PIL import ExifTags, Image

from sgcap_jax._data import photos

GREYS = np.kron([[0, 80], [160, 255]], np.ones((16, 16))).astype(np.uint8)


def turned():
  exif = Image.Exif()
  exif[ExifTags.Base.Orientation] = 6
  return Image.fromarray(np.rot90(GREYS)), "jpg", {"exif": exif}


FORMS = {
  "grey": (Image.fromarray(GREYS), "JPG", {}),
  "cmyk": (Image.fromarray(GREYS).convert("CMYK"), "jpg", {}),
  "palette": (Image.fromarray(GREYS).convert("P"), "png", {}),
  "16 bits": (Image.fromarray(GREYS.astype(np.uint16) * 257), "png", {}),
  "transparent": (Image.fromarray(np.dstack([0 * GREYS, 255 - GREYS])), "png", {}),
  "turned": turned(),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_pixels(tmp_path, form):
  image, suffix, options = FORMS[form]
  image.save(path := tmp_path / f"a photo.{suffix}", **options)
  np.testing.assert_allclose(photos.read(path, 32), np.dstack([GREYS] * 3), atol=2)
