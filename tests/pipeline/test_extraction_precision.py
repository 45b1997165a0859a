"""The shipped configs extract in bfloat16 only where that saves time."""

import numpy as np
import own_photos
import pytest
import random_networks

from sgcap_jax import experiment
from sgcap_jax._pipeline.prepare import resolve
from sgcap_jax._runtime import hardware


@pytest.fixture
def settings(tmp_path, monkeypatch):
  """Settings with a tiny SigLIP in the published one's place."""
  own_photos.write(tmp_path / "photos")
  (tmp_path / "siglip").mkdir()
  backbone = str(random_networks.write_vit(tmp_path / "siglip", "siglip"))
  monkeypatch.setattr(resolve, "_MEASURED_IN_BFLOAT16", backbone)
  monkeypatch.setattr(hardware, "multiplies_bfloat16", lambda *_: True)
  places = {"data.root": tmp_path / "photos", "data.dir": tmp_path / "data"}
  return own_photos.CHEAP | places | {"regions.backbone": backbone}


def chosen(settings):
  return resolve.fitted(experiment.load_config("custom.py", settings)).regions.dtype


def features(settings):
  batches = experiment.prepare("custom.py", settings).dataset("train")
  return np.float32(batches.load(np.arange(len(batches))).regions.features)


def test_features_are_rounded_unless_exact_ones_are_stored(settings):
  assert chosen(settings) == "auto"
  rounded = features(settings)
  assert chosen(settings) == "auto"
  exact = features(settings | {"regions.dtype": "float32"})
  assert 0 < np.linalg.norm(rounded - exact) < 0.03 * np.linalg.norm(exact)
  np.testing.assert_array_equal(features(settings), exact)


def test_other_backbones_and_processors_keep_float32(settings, monkeypatch):
  assert chosen(settings | {"regions.backbone": "tiny"}) == "float32"
  monkeypatch.setattr(hardware, "multiplies_bfloat16", lambda *_: False)
  assert chosen(settings) == "float32"


def test_a_model_of_graphs_alone_shares_the_others_extraction(settings):
  graphs_alone = {"regions.source": "none", "graphs.source": "captions"}
  assert chosen(settings | graphs_alone) == "auto"
