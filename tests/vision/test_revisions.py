"""Pretrained weights by name, on a stand-in for Hugging Face whose `main` moves."""

import shutil
import types

import pytest
import random_networks as networks
import runs
from PIL import Image
from stand_ins import hub

from sgcap_jax import experiment, inference, vision
from sgcap_jax._errors import UserError
from sgcap_jax._pipeline.runs import ancestry
from sgcap_jax._pipeline.runs.parser import backbone_files_hash
from sgcap_jax.data._store.digests import Fingerprint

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
  with hub.serving({NAME: commits}, branches) as (url, requests):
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
  on_disk = backbone_files_hash(str(served.commits[commit]), None)
  for name in (NAME + suffix, f"{NAME}@{commit}"):
    assert backbone_files_hash(name, None) == on_disk
  assert not served.requests


@pytest.mark.parametrize("name", [f"{NAME}@v9", "no name/of/a model@v1"])
def test_an_unknown_revision_or_name_is_refused(served, name):
  with pytest.raises(UserError, match=f"{name}.* available on Hugging Face"):
    vision.load_backbone(name)


def test_only_the_networks_in_use_are_pinned(served):
  vision.load_backbone(NAME)
  names = {"regions.backbone": NAME, "detector.weights": NAME}
  config = experiment.load_config("demo.py", names)
  used = {"regions": Fingerprint({"regions.backbone": "its hash"}, {})}
  pinned = ancestry.pinned(config, used)
  assert (pinned.regions.backbone, pinned.detector.weights) == (f"{NAME}@{OLD}", NAME)
  served.move()
  assert vision.load_backbone(pinned.regions.backbone).resample == FILTERS[OLD]
  assert vision.load_backbone(NAME).resample == FILTERS[NEW]


@pytest.mark.usefixtures("lengthy")
def test_a_run_and_its_export_keep_their_commit_when_main_moves(served, tmp_path):
  settings = {
    "regions.backbone": NAME,
    "graphs.source": "none",
    "decode.method": "greedy",
  }
  settings |= {"train.max_steps": 1, "train.self_critical.epochs": 0}
  config, photo = runs.tiny_config(settings), Image.new("RGB", (40, 40), "red")
  run = experiment.train(config, tmp_path / "run")
  experiment.export(run, tmp_path / "model")
  assert f"{NAME}@{OLD}" in (tmp_path / "model/README.md").read_text()
  caption = inference.load(run)(photo).caption
  served.move()
  assert inference.load(tmp_path / "model")(photo).caption == caption
  served.requests.clear()
  again = experiment.train(config, tmp_path / "run")
  assert again.scores() == run.scores() and not served.requests
  assert again.config.regions.backbone == f"{NAME}@{OLD}"
  assert not experiment.differences(config, again.config)


@runs.exhaustive
def test_a_parser_keeps_its_backbones_commit(served, tmp_path):
  settings = {"regions.backbone": NAME, "data.scenes": 40, "train.max_steps": 1}
  settings |= {"model.hidden": 8, "model.fc_width": 8, "model.rounds": 1}
  settings["train.batch_size"] = 2  # Two of the four devices get no image.
  experiment.train("parser.py:scenes", tmp_path / "run", settings)
  parser = runs.read(tmp_path / "run/parser/parser.json")
  assert parser["config"]["regions"]["backbone"] == f"{NAME}@{OLD}"
  served.move()
  again = experiment.train("parser.py:scenes", tmp_path / "run", settings)
  assert again.config.regions.backbone == f"{NAME}@{OLD}"
