"""Pretrained weights by name, on a stand-in for Hugging Face whose `main` moves."""

import shutil
import types

import pytest
import random_networks as networks
import runs
from PIL import Image
from stand_ins import hub

from sgcap_jax import experiment, vision
from sgcap_jax._errors import UserError
from sgcap_jax._pipeline.config import resolve
from sgcap_jax._pipeline.prepare.vision.backbone import digest_of_files
from sgcap_jax.data._store.fingerprints import Fingerprint

NAME, OLD, NEW = "lab/eyes", "a" * 40, "b" * 40
FILTERS = {OLD: Image.Resampling.BICUBIC, NEW: Image.Resampling.BILINEAR}


@pytest.fixture
def served(tmp_path, monkeypatch):
  """Two commits of a SigLIP, which differ in how they resize."""
  commits, branches = {}, {"main": OLD, "v1": OLD, "v2": NEW}
  for commit, resample in FILTERS.items():
    (tmp_path / commit).mkdir()
    commits[commit] = networks.write_vit(tmp_path / commit, "siglip")
    runs.write(commits[commit] / "preprocessor_config.json", {"resample": resample})
  with hub.serving(NAME, commits, branches) as (url, requests):
    hub.direct_client(monkeypatch, url, tmp_path / "cache")

    def move_main_and_empty_the_cache():
      branches["main"] = NEW
      shutil.rmtree(tmp_path / "cache")

    yield types.SimpleNamespace(
      commits=commits, requests=requests, move=move_main_and_empty_the_cache
    )


@pytest.mark.parametrize(
  ("suffix", "commit"), [("", OLD), ("@v2", NEW), (f"@{NEW}", NEW)]
)
def test_a_revision_is_downloaded_once_and_hashed_by_its_contents(
  served, suffix, commit
):
  assert vision.load_backbone(NAME + suffix).resample == FILTERS[commit]
  served.requests.clear()
  on_disk = digest_of_files(str(served.commits[commit]), None)
  for name in (NAME + suffix, f"{NAME}@{commit}"):
    assert digest_of_files(name, None) == on_disk
  assert not served.requests


@pytest.mark.parametrize("name", [f"{NAME}@v9", "no name/of/a model@v1"])
def test_an_unknown_revision_or_name_is_refused(served, name):
  with pytest.raises(UserError, match=f"{name}.* to be had from Hugging Face"):
    vision.load_backbone(name)


def test_only_the_networks_in_use_are_pinned(served):
  vision.load_backbone(NAME)
  names = {"regions.backbone": NAME, "detector.weights": NAME}
  config = experiment.load_config("demo.py", names)
  used = {"regions": Fingerprint({"regions.backbone": "its hash"}, {})}
  pinned = resolve.pinned(config, used)
  assert (pinned.regions.backbone, pinned.detector.weights) == (f"{NAME}@{OLD}", NAME)
  served.move()
  assert vision.load_backbone(pinned.regions.backbone).resample == FILTERS[OLD]
  assert vision.load_backbone(NAME).resample == FILTERS[NEW]
