"""What a run says that it will cost."""

import logging
import re
import shutil
import types

import numpy as np
import pytest
import runs

from sgcap_jax import UserError, experiment
from sgcap_jax._pipeline import forecast
from sgcap_jax._pipeline.config.sections import CaptionerSettings
from sgcap_jax._pipeline.forecast import Part
from sgcap_jax._pipeline.prepare import resolve
from sgcap_jax._pipeline.runs.workdir import Workdir
from sgcap_jax._runtime.parallel import Parallel
from sgcap_jax._runtime.storage import absolute


@pytest.fixture
def clock(monkeypatch):
  now = types.SimpleNamespace(seconds=0.0)
  fake = types.SimpleNamespace(monotonic=lambda: now.seconds)
  monkeypatch.setattr(forecast, "time", fake)
  return now


@pytest.fixture
def log(caplog):
  caplog.set_level(logging.INFO, "sgcap_jax")
  return caplog


def free_space(monkeypatch, size):
  monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=size))


def test_the_first_image_is_not_timed(clock):
  def records():
    for seconds in [500, *[2] * 40]:
      clock.seconds += seconds
      yield None

  calls = []
  assert len([*forecast.ImageTimer(lambda *x: calls.append(x)).timed(records())]) == 41
  assert calls == [(2, 17)]


def test_steps_that_wait_for_fresh_memory_do_not_set_the_pace(clock):
  timer, answers = forecast.StepTimer(), []
  for seconds in [30, *[4, 4, 2] * 7]:
    clock.seconds += seconds
    answers.append(timer.tick())
  assert [*filter(None, answers)] == [2]


def test_the_time_left_is_that_of_the_steps_and_validations(tmp_path, clock, log):
  settings = {"train.batch_size": 10, "train.self_critical.epochs": 2}
  config = runs.tiny_config(settings | {"train.cross_entropy.validate_every": 1})
  sizes = {"train": 1000, "val": 100, "test": 100}
  captions = {split: [["a b"]] * count for split, count in sizes.items()}
  plan = forecast.TrainingForecast(
    CaptionerSettings.read(config), Workdir(absolute(tmp_path)), Parallel(), captions
  )
  plan.note_size({"w": np.zeros((1000, 1000))})
  for step, seconds in enumerate([900, 6, 6, 99, 6, 6, 6], 1):
    clock.seconds += seconds
    plan.note_step("cross_entropy", step)
  # 296 steps and three validations of five steps, 6 s each; three checkpoints.
  assert re.search(r"cross_entropy +31 min +36 MB", log.text)
  assert re.search(r"self_critical +25 min +24 MB", log.text)
  assert re.search(r"in all +58 min +60 MB", log.text)
  assert log.text.count("in all") == 1 and ":small" not in log.text


def test_an_accelerator_is_timed_over_a_whole_epoch(tmp_path, clock, log):
  settings = {"train.batch_size": 10, "train.cross_entropy.epochs": 10}
  settings |= {"train.self_critical.epochs": 5, "train.cross_entropy.validate_every": 1}
  captions = dict.fromkeys(("train", "val", "test"), [["a b"]] * 100)
  gpu = types.SimpleNamespace(platform="gpu")
  config = CaptionerSettings.read(runs.tiny_config(settings))
  plan = forecast.TrainingForecast(config, Workdir(absolute(tmp_path)), gpu, captions)
  for step in range(1, 40):  # Steps queue at once, and each validation waits for them.
    clock.seconds += {1: 15, 11: 500}.get(step, 10 if step % 10 == 1 else 0)
    plan.note_step("cross_entropy", step)
  # 79 steps of 1 s; then 50 of 1.2 s, after twice the first 15 s of compiling.
  assert re.search(r"cross_entropy +79 s\n.*self_critical +90 s", log.text)
  assert log.text.count("in all") == 1


def test_days_on_a_cpu_name_the_small_config(log):
  forecast.report([Part("regions", 3600), Part("cross_entropy", 9 * 86400)])
  assert re.search(r"9\.0 days on this CPU. configs/coco.py:small", log.text)


def test_parts_on_one_disk_are_added_up(tmp_path, monkeypatch):
  free_space(monkeypatch, 3e9)
  parts = [Part(x, None, 2 * 10**9, absolute(tmp_path / x / "new")) for x in "ab"]
  forecast.check_disk(parts[:1])
  with pytest.raises(
    UserError, match=r"2\.0 GB for a .* 2\.0 GB for b .* 3\.0 GB free"
  ):
    forecast.check_disk(parts)


def test_a_run_that_cannot_fit_is_refused_before_extraction(tmp_path, monkeypatch):
  free_space(monkeypatch, 1000)
  config = runs.tiny_config({"data.dir": tmp_path / "data"})
  with pytest.raises(
    UserError, match=r"for regions in .* for cross_entropy in"
  ) as error:
    experiment.train(config, tmp_path / "run")
  assert not (tmp_path / "data/sgcap_regions").exists()
  monkeypatch.undo()
  store = experiment.prepare(config).dataset("train")._store
  each = sum(x.nbytes for x in store[0].values() if hasattr(x, "nbytes"))
  assert f"{forecast.size(each * len(store))} for regions" in str(error.value)


def test_training_is_timed_before_a_long_extraction(tmp_path, lengthy):
  config = resolve.for_devices(runs.tiny_config({"train.focus": 0.3}), 4, "cpu")
  captions = dict.fromkeys(("train", "val", "test"), [["a b c", "a b"]] * 50)
  plan = forecast.TrainingForecast(
    CaptionerSettings.read(config), Workdir(absolute(tmp_path)), Parallel(), captions
  )
  regions = {"count": 4, "width": 8}
  assert {x.seconds for x in plan.later_parts(regions, 100)} == {None}
  parts = plan.later_parts(regions, 100_000)
  assert [x.name for x in parts] == ["cross_entropy", "self_critical", "scoring"]
  assert None not in {x.seconds for x in parts}
