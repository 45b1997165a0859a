"""A run that is killed again and again ends as one that never was."""

import json
import os
import random
import signal

import jax
import jobs
import numpy as np
import pytest
import runs

from sgcap_jax._runtime.checkpoints import Checkpoints

IS_EXHAUSTIVE = os.environ.get("SGCAP_TEST_SLOW") == "all"
STAGES = ("cross_entropy", "self_critical")
SETTINGS = jobs.LIGHT | {"train.self_critical.epochs": 2}
if IS_EXHAUSTIVE:
  SETTINGS |= {"graphs.source": "files", "decode.method": "beam"}
SMALL_SHARDS = jobs.fault("data._store.builders:SgcapRegions.SHARD_SIZE", "set", 16)
VALIDATE = "training._trainer:predict_all"
# In the order of a run: where, the latest call of it, and the longest delay in seconds.
# Those with a * are the short version; SGCAP_TEST_SLOW=all takes them all.
MOMENTS = [
  ("data._datasets.scenes:draw", 60, 0.002),
  ("data._store.store:Store.write", 1, 0.02),
  ("*data._images.photos:Decoding.read", 60, 0.002),
  ("data._store.store:Store._describe_to_tfds", 1, 0.005),
  ("_pipeline.runs.lexicon:Lexicon.save", 1, 0.003),
  (jobs.SAVE, 1, 0.05),
  (jobs.STEP, 4, 0.01),
  ("*" + jobs.SAVE, 2, 0.05),
  ("training._logs:Logs._write", 2, 0.003),
  (jobs.SAVE, 2, 0.1),
  (VALIDATE, 1, 0.5),
  ("_runtime.checkpoints:Checkpoints._restore", 1, 0.03),
  ("*_pipeline.runs.workdir:Workdir.params", 1, 0.03),  # Between the stages.
  (jobs.SAVE, 1, 0.05),
  (jobs.STEP, 5, 0.01),
  (VALIDATE, 1, 0.5),
  (jobs.SAVE, 2, 0.1),
  ("_pipeline.search:Search.captions", 1, 0.01),
  ("metrics:score_captions", 1, 0.1),
  ("*_pipeline.runs.outputs:write_results", 2, 0.002),
]


def run(folder, *faults, is_fresh=False):
  settings = SETTINGS | {"data.dir": folder / "data"}
  arguments = runs.command(folder / "run", settings)
  return jobs.run(arguments, faults=[SMALL_SHARDS, *faults], is_fresh=is_fresh)


def outcome(workdir):
  stages = (Checkpoints(workdir / "checkpoints" / stage) for stage in STAGES)
  weights = [{step: x.params(step) for step in x.steps()} for x in stages]
  files = [workdir / "metrics.jsonl", *sorted(workdir.glob("results/*/[!.]*.json"))]
  return weights, [file.read_bytes() for file in files]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
  folder = tmp_path_factory.mktemp("unbroken")
  run(folder).scores()
  return outcome(folder / "run")


def check_ends_as(unbroken, folder):
  run(folder).scores()
  weights, files = outcome(folder / "run")
  jax.tree.map(np.testing.assert_array_equal, weights, unbroken[0])
  assert files == unbroken[1] and len(files) == 7
  rows = [*map(json.loads, files[0].splitlines())]
  for stage in STAGES:
    steps = [row["step"] for row in rows if row["stage"] == stage]
    assert steps == list(range(1, steps[-1] + 1))


@pytest.mark.usefixtures("lengthy")
def test_killed_at_random_moments(tmp_path, unbroken):
  rng = random.Random(0)
  for place, calls, seconds in MOMENTS:
    if place.startswith("*") or IS_EXHAUSTIVE:
      delay, call = rng.uniform(0, seconds), rng.randint(1, calls)
      killed = run(tmp_path, jobs.fault(place.lstrip("*"), "SIGKILL", delay, call))
      assert killed.status == -signal.SIGKILL, (place, killed.err)
  check_ends_as(unbroken, tmp_path)


@pytest.mark.usefixtures("lengthy")
def test_sigterm_in_prepare_and_then_full_disks(tmp_path, unbroken):
  stopped = run(
    tmp_path, jobs.fault("data._images.photos:Decoding.read", "SIGTERM", call=20)
  )
  assert stopped.status == 128 + signal.SIGTERM and "Stopped" in stopped.err
  assert not (tmp_path / "run").exists()

  full = run(tmp_path, jobs.fault("data._images.photos:Decoding.read", "fill", 2000))
  assert full.status == 1 and "Traceback" not in full.err
  assert "Cannot write" in full.err and "File too large" in full.err

  # Abandoned writes may complain as the interpreter exits, which a fork skips.
  full = run(tmp_path, jobs.fault(jobs.SAVE, "fill", 8000, call=3), is_fresh=True)
  assert full.status == 1 and "Earlier checkpoints are whole" in full.err
  assert "Traceback" not in full.err
  assert Checkpoints(tmp_path / "run/checkpoints/cross_entropy").steps() == [4, 2]
  check_ends_as(unbroken, tmp_path)
