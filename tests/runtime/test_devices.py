"""One device against four, in one process or in two."""

import functools
import shutil

import jax
import jobs
import numpy as np
import pytest
import runs

from sgcap_jax import experiment
from sgcap_jax._pipeline.captioning import job
from sgcap_jax._pipeline.runs.workdir import Workdir
from sgcap_jax._runtime.parallel import Parallel, predict_all
from sgcap_jax._text.vocabulary import Vocabulary
from sgcap_jax.data._batches.batching import Batches, StoredExample

STAGES = ("cross_entropy", "self_critical")


def cpus(mode, count):
  return Parallel(mode, jax.devices("cpu")[:count])


def settings_for(stage, start=None):
  """Twenty steps of one stage, with dropout."""
  other = next(name for name in STAGES if name != stage)
  settings = {f"train.{stage}.epochs": 4, f"train.{other}.epochs": 0}
  settings |= {"model.dropout": 0.3, "train.max_steps": 20, "decode.method": "greedy"}
  if start:
    settings |= {"train.init_from": start, "train.cross_entropy.learning_rate": 0.005}
  return settings


@pytest.fixture(scope="module")
def start(tmp_path_factory, lengthy):
  folder = tmp_path_factory.mktemp("start")
  # Beams of so young a model are all alike, and would hide a mix-up of the images.
  scored = {"data.test_fraction": 0.2, "decode.method": "sample"}
  scored["evaluate.batch_size"] = 128
  config = runs.tiny_config(settings_for("cross_entropy") | scored)
  job.run(config, Workdir(folder), cpus("shard_map", 1))
  return folder


@pytest.fixture(scope="module")
def losses(tmp_path_factory, start):
  """Gives a function that trains a stage from `start` for its losses."""

  @functools.cache
  def losses(stage, mode="shard_map", devices=1):
    folder = tmp_path_factory.mktemp(stage)
    config = runs.tiny_config(settings_for(stage, start))
    job.run(config, Workdir(folder), cpus(mode, devices))
    return runs.logged(folder, "loss", stage)

  return losses


@pytest.mark.parametrize(
  ("stage", "mode"),
  [
    ("self_critical", "pmap"),
    # The tests of three devices and of two hosts compare these with one device too.
    pytest.param("cross_entropy", "shard_map", marks=runs.exhaustive),
    pytest.param("cross_entropy", "pmap", marks=runs.exhaustive),
    pytest.param("self_critical", "shard_map", marks=runs.exhaustive),
  ],
)
def test_four_devices_give_the_losses_of_one(losses, stage, mode):
  assert len(set(losses(stage))) == 20
  np.testing.assert_allclose(losses(stage, mode, 4), losses(stage), rtol=1e-4)


@pytest.mark.parametrize(
  "stage", ["cross_entropy", pytest.param("self_critical", marks=runs.exhaustive)]
)
def test_a_batch_that_does_not_divide_gives_the_losses_of_one(losses, stage):
  """The three devices get 3, 3 and 2 images."""
  np.testing.assert_allclose(losses(stage, "shard_map", 3), losses(stage), rtol=1e-4)


@runs.exhaustive
def test_a_host_without_an_image_changes_no_loss(start, tmp_path):
  settings = settings_for(stage := "cross_entropy", start)
  settings |= {"train.batch_size": 2, "train.resident_features": True}
  job.run(runs.tiny_config(settings), Workdir(tmp_path / "one"), cpus("shard_map", 1))
  hosts = jobs.run_two(runs.command(tmp_path / "two", settings))
  assert [host.status for host in hosts] == [0, 0], "\n".join(x.err for x in hosts)
  one, two = (runs.logged(tmp_path / x, "loss", stage) for x in ("one", "two"))
  np.testing.assert_allclose(two, one, rtol=1e-4)


def test_a_run_whose_batches_were_rounded_keeps_them(start, tmp_path):
  shutil.copytree(start, folder := tmp_path / "run")
  stored = runs.read(folder / "config.json")
  stored["train"]["round_batch_size"], stored["parser"]["train"]["batch_size"] = True, 4
  runs.write(folder / "config.json", stored)
  given = runs.tiny_config({"train.batch_size": 7, "parser.train.batch_size": 2})
  config = experiment.load_config(given, workdir=folder)
  assert (config.train.batch_size, config.parser.train.batch_size) == (8, 4)
  assert config.train.round_batch_size


@pytest.mark.parametrize(
  ("stage", "mode"),
  [
    ("cross_entropy", "pmap"),
    ("self_critical", "shard_map"),
    pytest.param("cross_entropy", "shard_map", marks=runs.exhaustive),
    pytest.param("self_critical", "pmap", marks=runs.exhaustive),
  ],
)
def test_two_hosts_give_the_losses_of_one(losses, start, tmp_path, stage, mode):
  settings = settings_for(stage, start) | {"train.parallel": mode}
  if stage == "cross_entropy":
    settings |= {"train.resident_features": True, "decode.method": "beam"}
  hosts = jobs.run_two(runs.command(tmp_path, settings))
  assert [host.status for host in hosts] == [0, 0], "\n".join(x.err for x in hosts)
  found = runs.logged(tmp_path, "loss", stage)
  np.testing.assert_allclose(found, losses(stage), rtol=1e-4)


@pytest.mark.parametrize(
  "mode", ["shard_map", pytest.param("pmap", marks=runs.exhaustive)]
)
def test_two_hosts_give_the_scores_of_one(start, tmp_path, mode):
  """The test split divides neither into batches nor among the devices."""
  shutil.copytree(start, tmp_path / "run", ignore=shutil.ignore_patterns("results"))
  flags = runs.flags({"train.parallel": mode, "evaluate.batch_size": 4})
  leader, _ = jobs.run_two(["evaluate", f"--workdir={tmp_path / 'run'}", *flags])
  assert leader.scores() == runs.read(start / "results/test/scores.json")
  captions = runs.read(tmp_path / "run/results/test/captions.json")
  assert captions == runs.read(start / "results/test/captions.json")
  assert len(captions) > 4 and len(captions) % 4
  assert leader.scores()["CIDEr"] > 0 and len({x["caption"] for x in captions}) > 1


@pytest.mark.usefixtures("lengthy")
def test_sigterm_to_one_of_two_hosts_and_eight_devices_go_on(sgcap, tmp_path):
  stage = "cross_entropy"
  sgcap(*runs.command(unbroken := tmp_path / "unbroken", jobs.LIGHT))
  arguments = runs.command(workdir := tmp_path / "run", jobs.LIGHT)
  signal = jobs.fault(jobs.STEP, "SIGTERM", call=5)
  for host in jobs.run_two(arguments, faults=[(), [signal]]):
    assert host.status == 143 and "Stopped" in host.err, host.err
  assert {x.name for x in (workdir / "checkpoints" / stage).iterdir()} == {"6", "7"}
  assert not (workdir / "lease.json").exists()
  assert "resuming after step 7" in jobs.run(arguments, devices=8).err
  found, expected = (runs.logged(x, "loss", stage) for x in (workdir, unbroken))
  np.testing.assert_allclose(found, expected, rtol=1e-4)


@pytest.mark.parametrize("mode", ["shard_map", "pmap"])
@pytest.mark.parametrize("devices", [1, 3, 4])
def test_each_image_is_evaluated_once_whatever_the_batch_size(mode, devices):
  none, parallel = Vocabulary([]), cpus(mode, devices)
  images = [StoredExample(str(i), ["a"], ["a"], None, None) for i in range(13)]
  limits = dict(max_length=2, max_objects=1, max_relations=1)
  data = Batches(images, None, words=none, labels=none, **limits)
  mapped = parallel.map(lambda state, constants, batch: batch.index, is_update=False)
  for batch_size in (1, 4, 5, 12, 13, 100):
    found = predict_all(parallel, functools.partial(mapped, 0, 0), data, batch_size)
    assert found.tolist() == list(range(13))
