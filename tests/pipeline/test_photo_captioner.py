"""Captions of photographs by a run that has learned a dozen of them."""

import dataclasses
import json
import os
import shutil

import own_photos
import pytest
import runs

from sgcap_jax import UserError, inference
from sgcap_jax._pipeline.runs.outputs import Album
from sgcap_jax._pipeline.sources.perception import Perception


def test_it_describes_its_photographs(own_run):
  workdir, captions = own_run.workdir, own_run.captions
  assert own_photos.captions_by(workdir, captions) == [
    x.lower().rstrip(".") for x in captions.values()
  ]
  scores = runs.read(workdir / "results/test/scores.json")
  assert scores["splits"] == {"train": 10, "val": 1, "test": 1}
  assert scores["checkpoint"]["step"] == 300


def test_a_file_that_vanishes_before_it_is_drawn_costs_only_its_line(
  sgcap, own_root, own_workdir, tmp_path, monkeypatch
):
  files = [shutil.copy(own_root / f"shot{i}.png", tmp_path) for i in range(3)]
  add = Album.add

  def add_and_delete(self, file, drawing):
    if file.name == "shot0.png":
      os.remove(files[1])
    return add(self, file, drawing)

  monkeypatch.setattr(Album, "add", add_and_delete)
  flags = f"--workdir={own_workdir}", f"--draw={tmp_path}/drawn"
  assert "1 of 3 paths" in sgcap("caption", *flags, *files, fails=True)
  lines = [json.loads(line) for line in sgcap.out.splitlines()]
  assert ["drawing" in line for line in lines] == [True, False, True]
  assert "shot1.png" in lines[1]["error"]


def test_a_perceived_photograph_runs_no_network_again(
  own_root, own_workdir, monkeypatch
):
  captioner, photos = inference.load(own_workdir), sorted(own_root.glob("*.png"))[:3]
  expected, seen = captioner(photos), captioner.perceive(photos)
  log_probs = captioner.log_probs(photos[1], expected[1].caption)
  assert len({x.caption for x in expected}) > 1
  assert captioner([seen[0], photos[1], seen[2]]) == expected

  monkeypatch.delattr(Perception, "extract")
  assert captioner(seen) == expected and captioner(seen[2]) == expected[2]
  again = captioner.log_probs(seen[1], expected[1].caption)
  assert again == pytest.approx(log_probs, abs=1e-4)
  with pytest.raises(UserError, match="perceived by a model with other"):
    captioner(dataclasses.replace(seen[0], made_by="another model"))
