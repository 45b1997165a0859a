"""What a user is told about the devices, and what the host does for them."""

import os
import re

import jax
import jobs
import numpy as np
import pytest
import runs

from sgcap_jax._runtime import hardware, parallel, prefetching

ON_CPU = jax.default_backend() == "cpu"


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


@pytest.mark.parametrize(("cores", "threads"), [(1, 2), (8, 8), (240, 16)])
def test_input_threads_follow_the_cores(monkeypatch, cores, threads):
  monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores), raising=False)
  assert prefetching.threads() == threads
