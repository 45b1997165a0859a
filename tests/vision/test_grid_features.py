"""From photographs to regions, without a config or a store."""

import subprocess
import sys

import flax.linen as nn
import jax
import numpy as np
import pytest
from PIL import ExifTags, Image

from sgcap_jax import UserError, vision

PIXELS = np.random.default_rng(0).integers(0, 256, (50, 70, 3), np.uint8)


class CellMeans(nn.Module):
  def __call__(self, pixels):
    return vision.Maps(*(nn.avg_pool(pixels, (n, n), (n, n)) for n in (16, 32)))


MEANS = vision.Backbone(CellMeans(), {})


def test_paths_images_and_arrays_give_the_cells_of_the_upright_photograph(tmp_path):
  exif, path = Image.Exif(), tmp_path / "turned.png"
  exif[ExifTags.Base.Orientation] = 6
  Image.fromarray(np.rot90(PIXELS)).save(path, exif=exif)
  square = Image.fromarray(PIXELS).resize((64, 64), Image.Resampling.BICUBIC)
  cells = np.reshape(square, (2, 32, 2, 32, 3)).mean(axis=(1, 3)).reshape(4, 3) / 255
  with Image.open(path) as image:
    found = vision.grid_features(MEANS, [path, str(path), image, PIXELS], 64)
  assert len(found) == 4
  for regions in found:
    assert all(type(x) is np.ndarray for x in jax.tree.leaves(regions))
    np.testing.assert_allclose(regions.features, cells, atol=1e-5)
    np.testing.assert_allclose(regions.whole, cells.mean(axis=0), atol=1e-5)
    assert regions.boxes[1].tolist() == [0.5, 0, 1, 0.5] and regions.mask.all()


@pytest.mark.parametrize(
  ("photos", "size", "message"),
  [
    ("photo.jpg", 64, "in a list"),
    (PIXELS, 64, "in a list"),
    (Image.fromarray(PIXELS), 64, "in a list"),
    ([PIXELS / 255], 64, "uint8, not ndarray of float64"),
    ([PIXELS.T], 64, r"the shape \(3, 70, 50\)"),
    (["absent.jpg"], 64, "Cannot read the photograph absent.jpg"),
    ([PIXELS], 8, "at least 32"),
  ],
)
def test_mistakes_are_named(photos, size, message):
  with pytest.raises(UserError, match=message):
    vision.grid_features(MEANS, photos, size)


def test_models_vision_and_decoding_import_little():
  program = """
import sys
heavy = {"sgcap_jax.training", "sgcap_jax._pipeline", "tensorflow_datasets"}
import sgcap_jax.models
found = {*heavy, "sgcap_jax.vision", "sgcap_jax.data"} & {*sys.modules}
assert not found, found
import sgcap_jax.vision
assert not (found := heavy & {*sys.modules}), found
import sgcap_jax.tasks
assert "sgcap_jax.decoding._skip_padding" not in sys.modules
"""
  subprocess.run([sys.executable, "-c", program], check=True)
