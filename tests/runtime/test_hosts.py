"""Two hosts that disagree, dawdle or die. `test_devices.py` compares their losses."""

import os
import types

import jax
import jobs
import numpy as np
import pytest
import runs

from sgcap_jax import experiment, training
from sgcap_jax._errors import UserError
from sgcap_jax._pipeline.config.sections import Sources
from sgcap_jax._pipeline.prepare.prepare import prepare
from sgcap_jax._runtime import hosts as this_job
from sgcap_jax._runtime.checkpoints import Checkpoints
from sgcap_jax.data._datasets import scenes


def records(config):
  stores = prepare(Sources.of(config)).stores
  return {name: [store[i] for i in range(len(store))] for name, store in stores.items()}


@pytest.mark.parametrize(
  ("flag", "message"),
  [
    ("--workdir={}/elsewhere", "--workdir is"),
    ("--config.data.dir={}/elsewhere", "data.dir is"),
    ("--config.seed=1", "Hosts 0 and 1 differ in settings: seed"),
    ("--config.data.root={}/edited", "differ in the inputs of: sgcap_captions"),
  ],
)
def test_hosts_that_see_different_things_stop_at_once(tmp_path, flag, message, request):
  if "seed" not in flag:
    request.getfixturevalue("lengthy")
  root = scenes.write(tmp_path, 20, 0)
  scenes.write(tmp_path, 20, 1).rename(tmp_path / "edited")
  settings = {"data.source": "coco", "data.root": root, "data.dir": tmp_path / "data"}
  arguments = runs.command(tmp_path / "run", settings)
  no_wait = [jobs.fault("_runtime.hosts:_NFS_CACHE_SECONDS", "set", 0)]
  extra = [(), [flag.format(tmp_path)]]
  for host in jobs.run_two(arguments, faults=[no_wait] * 2, extra=extra):
    assert host.status == 1 and message in host.err, host.err
  assert not list(tmp_path.glob("*/sgcap_captions")) + list(tmp_path.glob("run/*"))


@pytest.mark.usefixtures("lengthy")
def test_hosts_share_out_extraction_and_outwait_each_other(tmp_path):
  """Host 1 makes the second shard, and each host dawdles for longer than dead_after."""
  shards = jobs.fault("data._store.builders:SgcapRegions.SHARD_SIZE", "set", 40)
  trap = jobs.fault("data._images.photos:Decoding.read", "SIGKILL", call=41)
  faults = [
    [shards, trap, jobs.fault("metrics:score_captions", "sleep", 7)],
    [shards, trap, jobs.fault("data._images.photos:Decoding.read", "sleep", 7)],
  ]
  arguments = runs.command(
    tmp_path / "run", jobs.LIGHT | {"data.dir": tmp_path / "two"}
  )
  leader, other = jobs.run_two([*arguments, "--dead_after=5"], faults=faults)
  assert leader.scores() == runs.read(tmp_path / "run/results/test/scores.json")
  assert other.status == 0 and "CIDEr" not in other.out and "loss" not in other.err

  alone = records(runs.tiny_config(jobs.LIGHT | {"data.dir": tmp_path / "one"}))
  with pytest.MonkeyPatch.context() as patch:
    patch.setattr("sgcap_jax.data._store.builders.SgcapRegions.SHARD_SIZE", 40)
    patch.delattr("sgcap_jax.data._images.photos.Decoding.read")
    shared = records(runs.tiny_config(jobs.LIGHT | {"data.dir": tmp_path / "two"}))
  jax.tree.map(np.testing.assert_array_equal, shared, alone)


@pytest.mark.parametrize(
  ("victim", "fault"),
  [
    (0, "SIGKILL"),
    pytest.param(1, "SIGKILL", marks=runs.exhaustive),
    (1, "SIGSTOP"),
    (0, "fill"),
  ],
)
@pytest.mark.usefixtures("lengthy")
def test_a_host_that_fails_ends_the_other(tmp_path, victim, fault):
  """SIGSTOP is a machine that vanishes, and closes no connection."""
  faults = [[jobs.fault("_runtime.hosts:_GRACE_SECONDS", "set", 3)] for _ in range(2)]
  amount = 8000 if fault == "fill" else 0
  faults[victim].append(jobs.fault(jobs.STEP, fault, amount, call=9))
  arguments = [*runs.command(tmp_path, jobs.LIGHT), "--dead_after=5"]
  hosts = jobs.start_two(arguments, faults=faults)
  survivor = hosts[1 - victim].finish()
  hosts[victim].kill()
  hosts[victim].finish()
  assert survivor.status != 0
  if fault == "fill":
    assert "Host 0 ended the job: Cannot" in survivor.err
  else:
    assert "lost contact with another" in survivor.err or "died" in survivor.err
  stored = Checkpoints(tmp_path / "checkpoints/cross_entropy")
  assert 4 <= stored.steps()[0] <= 10 and stored.params(stored.steps()[0])


@pytest.mark.usefixtures("lengthy")
def test_one_host_measures_what_enters_the_parsers_hash(tmp_path):
  """Host 1 is killed if it measures the channels too."""
  trap = jobs.fault("_pipeline.parsing.job:_measure_channels", "SIGKILL")
  settings = {"data.scenes": 40, "data.dir": tmp_path, "train.max_steps": 1}
  settings |= {"model.hidden": 8, "model.fc_width": 8, "model.rounds": 1}
  arguments = ["--config=configs/parser.py:scenes", f"--workdir={tmp_path / 'run'}"]
  for host in jobs.run_two([*arguments, *runs.flags(settings)], faults=[(), [trap]]):
    assert host.status == 0, host.err


@pytest.mark.usefixtures("lengthy")
@pytest.mark.parametrize("is_shared", [False, True])
def test_hosts_use_a_compile_cache_only_if_they_share_it(tmp_path, is_shared):
  address = [f"--coordinator=127.0.0.1:{jobs.free_port()}", "--num_processes=2"]
  settings = runs.flags(runs.TINY | {"data.dir": tmp_path / "data"})
  caches = [tmp_path / "first", tmp_path / ("first" if is_shared else "second")]
  hosts = [
    jobs.Process(
      ["prepare", "--config=configs/demo.py", *settings, *address, f"--process_id={i}"],
      env={"JAX_COMPILATION_CACHE_DIR": cache},
    )
    for i, cache in enumerate(caches)
  ]
  assert [host.finish().status for host in hosts] == [0, 0]
  assert any(caches[0].iterdir()) == is_shared


def test_a_hosts_cpu_may_have_another_number_than_its_tpus(monkeypatch):
  monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
  monkeypatch.setattr(jax, "process_count", lambda: 2)
  monkeypatch.setattr(jax, "process_index", lambda: 1)
  cpu = training.Parallel(devices=jax.local_devices(backend="cpu")[:1])
  assert cpu.own_rows(6) == slice(0, 6) and not cpu.spans_hosts


def test_a_pods_host_that_has_not_joined_is_refused(monkeypatch, tmp_path):
  monkeypatch.setattr(jax, "process_count", lambda: 2)
  with pytest.raises(UserError, match=r"belong to 2 hosts.*--distributed"):
    experiment.train("configs/demo.py", tmp_path / "run", {"data.dir": tmp_path})
  assert not list(tmp_path.iterdir())
  client = types.SimpleNamespace(process_index=lambda: 0)
  pod = [
    types.SimpleNamespace(process_index=host, client=client, platform="tpu")
    for host in range(2)
  ]
  with pytest.raises(UserError, match="belong to 2 hosts"):
    training.Parallel(devices=pod)


@pytest.mark.parametrize("hidden_seconds", [60, 1000])
def test_a_folder_that_nfs_shows_late_is_shared(monkeypatch, tmp_path, hidden_seconds):
  """This is host 1, on a clock that only sleeping moves."""
  slept, answers = [], iter(["probe", True, None])

  def sleep(seconds):
    slept.append(seconds)
    if sum(slept) >= hidden_seconds:
      (tmp_path / "probe").touch()

  clock = types.SimpleNamespace(sleep=sleep, monotonic=lambda: sum(slept))
  monkeypatch.setattr(this_job, "time", clock)
  monkeypatch.setattr(this_job, "count", lambda: 2)
  monkeypatch.setattr(this_job, "on_leader", lambda _: next(answers))
  monkeypatch.setattr(this_job, "gather", lambda value: [True, value])
  if hidden_seconds == 60:
    this_job.check_shared(tmp_path, "--workdir")
  else:
    with pytest.raises(UserError, match="is not seen by host 1"):
      this_job.check_shared(tmp_path, "--workdir")
  assert 60 <= sum(slept) < 70


@pytest.mark.parametrize(
  ("env", "visible"),
  [
    ({"SLURM_STEP_NUM_NODES": "2"}, "all"),
    ({"SLURM_STEP_NUM_NODES": "1"}, "0"),
    ({"SLURM_STEP_NUM_NODES": "2", "JAX_LOCAL_DEVICE_IDS": "0"}, "0"),
    ({"OMPI_COMM_WORLD_LOCAL_SIZE": "1"}, "all"),
    ({"OMPI_COMM_WORLD_LOCAL_SIZE": "2", "SLURM_STEP_NUM_NODES": "2"}, "0"),
  ],
)
def test_the_only_task_of_a_machine_gets_all_its_gpus(monkeypatch, env, visible):
  """Of two tasks, each of which JAX has given the GPU of its local rank."""
  settings = {"jax_cuda_visible_devices": "0"}
  monkeypatch.setattr(os, "environ", env)
  monkeypatch.setattr(
    this_job, "_state", lambda: types.SimpleNamespace(num_processes=2)
  )
  monkeypatch.setattr(jax.config, "update", settings.__setitem__)
  this_job._claim_idle_gpus()
  assert settings["jax_cuda_visible_devices"] == visible
