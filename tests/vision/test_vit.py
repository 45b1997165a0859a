"""A ViT's grid and preprocessing, and the files that are refused.

`test_references.py` compares its outputs with those of `transformers`.
"""

import json

import jax
import ml_dtypes
import numpy as np
import own_photos
import pytest
import random_networks as networks
import safetensors.numpy
import scipy.special
from PIL import Image

from sgcap_jax import UserError, defaults, experiment, vision
from sgcap_jax._pipeline.config.sections import Sources
from sgcap_jax._pipeline.runs.parser import backbone_files_hash
from sgcap_jax._pipeline.sources.regions import backbone_hash
from sgcap_jax.vision._blocks import Blocks


def edit(file, **changes):
  old = json.loads(file.read_text()) if file.exists() else {}
  file.write_text(json.dumps(old | changes))


@pytest.mark.parametrize("tokens", [1, 32, 33, 64, 197])
def test_attention_is_the_textbooks_at_any_length(tokens):
  q, k, v = np.random.default_rng(tokens).normal(size=(3, tokens, 4)) * 30
  logits = np.where(np.tri(tokens), q @ k.T / 2, -np.inf)  # Their exp would overflow.
  blocks = Blocks(depth=1, heads=1, mlp_width=4, activation="gelu", epsilon=0)
  attend = jax.jit(lambda *x: blocks.attend(*x, causal=True))
  with jax.default_matmul_precision("highest"):
    (actual,) = attend(q[None], k[None], v[None])
  np.testing.assert_allclose(actual, scipy.special.softmax(logits, 1) @ v, atol=0.02)


def test_cells_and_boxes_are_means_of_the_patches(tmp_path):
  backbone = vision.load_backbone(networks.write_vit(tmp_path, "siglip"))

  @jax.jit
  def run(pixels):
    maps = backbone.image_maps(pixels)
    box = backbone.describe(maps, np.float32([[0.5, 0, 0.5, 0]]) + 0.125)
    return maps, box, vision.grid_regions(backbone, pixels)

  maps, box, (features, boxes, _, whole) = run(networks.pixels(64, 64)[0])
  cells = maps.fine.reshape(2, 2, 2, 2, -1).mean(axis=(1, 3))
  np.testing.assert_allclose(features, cells.reshape(4, -1), atol=1e-5)
  np.testing.assert_allclose(boxes[1], [0.5, 0, 1, 0.5])
  np.testing.assert_allclose(box[0], maps.fine[0, 2], atol=1e-2)
  np.testing.assert_array_equal(whole, maps.pooled)
  maps, _, (features, *_) = run(networks.pixels(80, 80)[0])  # 5 patches in 2 cells
  np.testing.assert_allclose(features.mean(0), maps.fine.mean((0, 1)), atol=1e-5)


def test_the_preprocessor_is_followed_and_is_part_of_the_hash(tmp_path):
  image = Image.fromarray(networks.pixels(50, 90)[0])
  networks.write_vit(tmp_path, "clip")
  before = backbone_files_hash(str(tmp_path), None)
  edit(tmp_path / "preprocessor_config.json", resample=2, do_normalize=False)
  backbone = vision.load_backbone(tmp_path / "model.safetensors")
  expected = image.resize((64, 64), Image.Resampling.BILINEAR)
  np.testing.assert_array_equal(backbone.resize(image, 70), expected)
  assert (backbone.module.mean, backbone.module.std) == ((0, 0, 0), (1, 1, 1))
  assert backbone_files_hash(str(tmp_path), None) != before


def test_weights_in_bfloat16_are_read(tmp_path):
  file = networks.write_vit(tmp_path, "dinov2") / "model.safetensors"
  exact, tensors = vision.load_backbone(tmp_path), safetensors.numpy.load_file(file)
  rounded = {name: x.astype(ml_dtypes.bfloat16) for name, x in tensors.items()}
  safetensors.numpy.save_file(rounded, file)
  found, expected = (x.params["positions"] for x in (vision.load_backbone(file), exact))
  np.testing.assert_allclose(found, expected, rtol=1e-2)


@pytest.mark.parametrize(
  ("damage", "cause"),
  [
    (lambda x: edit(x / "config.json", model_type="deit"), "its model_type is deit"),
    (lambda x: edit(x / "config.json", hidden_act="mish"), "its hidden_act is mish"),
    (lambda x: (x / "config.json").unlink(), "no config.json"),
    (lambda x: (x / "config.json").write_text("[]"), "config.json holds no settings"),
    (lambda x: (x / "preprocessor_config.json").unlink(), "no preprocessor_config"),
  ],
)
def test_a_model_that_would_be_misread_is_refused_by_name(tmp_path, damage, cause):
  damage(networks.write_vit(tmp_path, "vit"))
  with pytest.raises(UserError, match=cause) as error:
    vision.load_backbone(tmp_path)
  assert str(tmp_path) in str(error.value)


def test_a_subclass_cannot_pass_for_the_stock_backbone():
  class Mine(vision.Backbone):
    pass

  with pytest.raises(UserError, match="Mine needs a `load` of its own"):
    Mine.load("tiny")


def test_weights_given_as_an_argument_are_the_ones_that_are_hashed(tmp_path):
  config = defaults.captioning()
  config.regions.update(backbone="tiny", image_size=32)
  plain = backbone_hash(Sources.of(config).regions, None)
  config.regions.network.weights = str(networks.write_vit(tmp_path, "clip"))
  assert backbone_hash(Sources.of(config).regions, None) != plain


def test_wrong_weights_stop_a_run_before_any_features(tmp_path, sgcap):
  own_photos.write(tmp_path / "photos")
  (other := tmp_path / "bert").mkdir()
  safetensors.numpy.save_file(
    {"pooler.weight": np.ones(3)}, other / "model.safetensors"
  )
  for name in (other, tmp_path / "nowhere", "no/such/model"):
    settings = own_photos.CHEAP | {"regions.backbone": name, "data.dir": tmp_path / "d"}
    command = own_photos.command(tmp_path / "photos", tmp_path / "run", settings)
    error = sgcap(*command, fails=True)
    assert "regions.backbone is" in error and str(name) in error
  assert not [*tmp_path.glob("d/sgcap_regions")]


def test_a_siglip_without_its_preprocessor_starts_nothing_new(tmp_path, caplog):
  folder = networks.write_vit(tmp_path, "siglip")
  (folder / "preprocessor_config.json").unlink()
  refusal = r"no .*preprocessor_config\.json, to say how this SigLIP resizes"
  for name in (folder, folder / "model.safetensors"):
    with pytest.raises(UserError, match=refusal):
      vision.load_backbone(name)
  for config, key in [
    ("demo.py", "regions.backbone"),
    ("demo.py", "parser.regions.backbone"),
    ("parser.py:scenes", "regions.backbone"),
  ]:
    with pytest.raises(UserError, match=f"^{key} is .*{refusal}"):
      experiment.prepare(config, {key: folder, "data.dir": tmp_path / "data"})
  # A run that was trained on such a folder still gets the pixels that it knows.
  assert vision.Backbone.load(str(folder)).resample == Image.Resampling.BICUBIC
  assert "has no preprocessor_config.json" in caplog.text
