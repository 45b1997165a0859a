"""Runs that start from another with `train.init_from`."""

import json
import os
import shutil
import subprocess
import sys

import own_photos
import pytest
import runs
from own_photos import CHEAP, command

from sgcap_jax import experiment
from sgcap_jax._pipeline.config import configs


@pytest.mark.usefixtures("lengthy")
def test_until_it_learns_a_child_says_the_same_and_then_says_both(
  sgcap, own_run, own_workdir, tmp_path
):
  new = own_photos.write(other := tmp_path / "other", own_photos.RUSSIAN, first=20)
  settings = own_photos.FINE_TUNING | {"train.init_from": own_workdir}
  rate = "train.cross_entropy.learning_rate"
  still = {rate: 0, "train.max_steps": 1}
  sgcap(*command(other, tmp_path / "still", settings | still))
  assert own_photos.captions_by(
    tmp_path / "still", own_run.captions
  ) == own_photos.captions_by(own_workdir, own_run.captions)
  old, words = (
    runs.read(x / "vocabulary.json")["words"] for x in (own_workdir, tmp_path / "still")
  )
  assert words[: len(old)] == old
  assert set(words[len(old) :]) == {"круг", "цвета", "лежит", "на", "столе"}

  settings[rate] = CHEAP[rate]  # The default is for a model eight times as wide.
  settings["train.cross_entropy.validate_every"] = 150
  arguments = command(other, child := tmp_path / "child", settings)
  scores = sgcap(*arguments)
  assert own_photos.captions_by(child, new) == [
    text.lower().rstrip(".") for text in new.values()
  ]
  shutil.rmtree(own_workdir)
  assert sgcap(*arguments) == scores

  photos = [str(path) for path in new]
  call = [sys.executable, "-m", "sgcap_jax.main", "caption", f"--workdir={child}"]
  with subprocess.Popen(
    [*call, *photos * 100],
    stdout=subprocess.PIPE,
    stderr=subprocess.PIPE,
    env=os.environ | {"PYTHONIOENCODING": "cp1252"},
  ) as head:
    line = head.stdout.readline().decode()
    head.stdout.close()
    shown = filter(None, head.stderr.read().splitlines())
    assert all(x.startswith(b"caption: ") for x in shown)  # The bar, and no traceback.
  assert "круг цвета red" in line and json.loads(line)["file"] == photos[0]


def test_settings_are_inherited_once(own_workdir):
  config = configs.from_file("configs/custom.py")
  child = experiment.load_config(
    config, {"train.init_from": own_workdir, "model.dropout": 0.1}
  )
  assert (child.model.hidden, child.model.dropout) == (32, 0.1)
  assert experiment.load_config(child).model.dropout == 0.1
