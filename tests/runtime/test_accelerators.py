"""What a user is told about the devices, and what the host does for them."""

import importlib.metadata
import os
import re
import types

import jax
import jobs
import numpy as np
import pytest
import runs

from sgcap_jax._pipeline import check
from sgcap_jax._runtime import hardware, hosts, parallel, prefetching, tuning
from sgcap_jax.training import _feeding
from sgcap_jax.training._logs import Reading, Throughput

ON_CPU = jax.default_backend() == "cpu"


@pytest.fixture
def quick_check(monkeypatch, lengthy):
  monkeypatch.setattr(check, "_rate", lambda *_: {})


@pytest.mark.usefixtures("quick_check")
def test_check_passes_on_these_devices(sgcap):
  found = sgcap("check")
  assert found["passed"] and found["devices"].startswith(f"{jax.device_count()} x ")
  assert {"collective", "step_float32", "search"} <= found["checks"].keys()


@pytest.mark.usefixtures("quick_check")
@pytest.mark.skipif(jax.device_count() == 1, reason="needs several devices")
def test_check_fails_if_the_devices_do_not_sum(sgcap, monkeypatch):
  monkeypatch.setattr(jax.lax, "psum", jax.lax.pmax)
  assert "in: collective, step_float32" in sgcap("check", fails=True)


def test_check_finds_rows_that_a_table_misplaces(monkeypatch):
  assert check._large_table(parallel.Parallel(), (20, 2, 3))["passed"]
  keep = _feeding.keep
  monkeypatch.setattr(
    _feeding, "keep", lambda x, _, new: keep(x, _, (new[0] % 8, new[1]))
  )
  assert not check._large_table(parallel.Parallel(), (20, 2, 3))["passed"]
  monkeypatch.setattr(_feeding, "keep", lambda x, *rest: keep(x.at[0].set(1), *rest))
  assert not check._large_table(parallel.Parallel(), (20, 2, 3))["passed"]


def test_check_finds_one_wrong_gradient_or_many_wrong_captions():
  true = {"large": np.ones(1000), "small": {"bias": np.ones(2)}}
  for wrong in (1.1, np.nan):
    found = check._compare_gradients(
      true | {"small": {"bias": np.full(2, wrong)}}, true, 0.05
    )
    assert (found["passed"], found["worst_gradient"]) == (False, "small/bias")
  tokens, scores = np.arange(40).reshape(10, 4), np.ones((10, 1))
  assert check._compare_beams([tokens, scores], [tokens, scores])["passed"]
  assert not check._compare_beams([tokens % 36, scores], [tokens, scores])["passed"]
  assert not check._compare_beams([tokens, 1.01 * scores], [tokens, scores])["passed"]


@pytest.mark.usefixtures("lengthy")
def test_a_run_logs_its_devices_and_speed_and_writes_a_trace(sgcap, tmp_path):
  sgcap(*runs.command(tmp_path, jobs.LIGHT | {"train.profile": True}))
  kind = jax.devices()[0].device_kind
  assert f"Devices: {jax.device_count()} x {kind}. Compute type: float32." in sgcap.err
  assert re.search(r"[\d,.]+ images a second, \d+% of the time waiting", sgcap.err)
  board = tmp_path / "tensorboard" / "cross_entropy"
  assert b"cross_entropy/input_wait" in min(board.glob("events*")).read_bytes()
  (file,) = board.glob("plugins/profile/*/*.xplane.pb")
  planes = jax.profiler.ProfileData.from_file(str(file)).planes
  names = [event.name for x in planes for line in x.lines for event in line.events]
  assert any("per_device" in name for name in names)


def test_throughput_leaves_out_compiling_and_validation():
  time = [0]
  meter = Throughput(batch_size=8, clock=lambda: time[0])

  def batches():
    for step in range(5):
      time[0] += 1
      yield step

  for step in meter.timed(batches()):
    time[0] += 3 if step else 500
    reading = meter.read()
    with meter.paused():
      time[0] += 77
    assert bool(reading.since(Reading())) == bool(step)
  assert reading.since(Reading()) == {"images_per_second": 2, "input_wait": 0.25}


@pytest.mark.parametrize(
  ("is_update", "key"), [(True, "train.batch_size"), (False, "evaluate.batch_size")]
)
def test_running_out_of_memory_names_the_key(
  sgcap, tmp_path, monkeypatch, is_update, key
):
  call = parallel.Mapped.__call__

  def greedy(self, *arguments):
    if self._is_update == is_update:
      jax.block_until_ready(jax.numpy.zeros((2**25, 2**25), np.uint8))  # A petabyte.
    return call(self, *arguments)

  monkeypatch.setattr(parallel.Mapped, "__call__", greedy)
  settings = jobs.LIGHT | {"train.resident_features": False}
  error = sgcap(*runs.command(tmp_path, settings), fails=True)
  assert "ran out of memory" in error and f"Lower {key}" in error


@pytest.mark.skipif(not ON_CPU, reason="JAX uses the card")
def test_an_unused_card_gets_advice(tmp_path, monkeypatch):
  monkeypatch.setattr(hardware, "_NVIDIA_FILES", [tmp_path / "nvidiactl"])
  monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
  monkeypatch.delenv("JAX_PLATFORMS", raising=False)
  assert hardware.unused_card_advice() is None
  (tmp_path / "nvidiactl").touch()
  advice = hardware.unused_card_advice()
  assert re.search(r"install 'jax\[cuda13]'.*cuda12.*580.*below 7\.5.*V100", advice)
  monkeypatch.setenv("JAX_PLATFORMS", "cpu")
  assert hardware.unused_card_advice() is None


@pytest.mark.parametrize(
  ("platforms", "plugins", "is_tuned"),
  [
    ("", [], True),
    ("", ["cuda"], False),
    ("cpu", ["cuda"], True),
    ("tpu,cpu", [], False),
  ],
)
def test_only_a_cpu_run_tunes_malloc(monkeypatch, platforms, plugins, is_tuned):
  calls = []
  libc = types.SimpleNamespace(mallopt=lambda *setting: calls.append(setting))
  monkeypatch.setattr(os, "environ", {"JAX_PLATFORMS": platforms})
  monkeypatch.setattr(importlib.metadata, "entry_points", lambda group: plugins)
  monkeypatch.setattr(tuning.importlib.util, "find_spec", lambda name: None)
  monkeypatch.setattr(tuning.platform, "libc_ver", lambda: ("glibc", ""))
  monkeypatch.setattr(tuning.ctypes, "CDLL", lambda name: libc)
  tuning.keep_freed_memory()
  assert bool(calls) == is_tuned


@pytest.mark.parametrize(("cores", "threads"), [(1, 2), (8, 8), (240, 16)])
def test_input_threads_follow_the_cores(monkeypatch, cores, threads):
  monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores), raising=False)
  assert prefetching.threads() == threads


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
  monkeypatch.setattr(hosts, "_state", lambda: types.SimpleNamespace(num_processes=2))
  monkeypatch.setattr(jax.config, "update", settings.__setitem__)
  hosts._claim_idle_gpus()
  assert settings["jax_cuda_visible_devices"] == visible


@pytest.mark.parametrize(
  ("plugin", "before", "after"),
  [
    ("xla_cuda13", "--a=1", "--xla_gpu_enable_triton_gemm=false --a=1"),
    ("xla_cuda12", "--xla_gpu_enable_triton_gemm", "--xla_gpu_enable_triton_gemm"),
    ("metal", "", ""),
  ],
)
def test_cuda_gets_cublas_unless_the_user_chose(monkeypatch, plugin, before, after):
  plugins = [types.SimpleNamespace(name=plugin)]
  monkeypatch.setattr(importlib.metadata, "entry_points", lambda group: plugins)
  monkeypatch.setenv("XLA_FLAGS", before)
  tuning.prefer_cublas()
  assert os.environ["XLA_FLAGS"] == after
