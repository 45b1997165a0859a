"""The process's settings, which make the CPU's sums right and each device fast."""

import importlib.metadata
import os
import subprocess
import sys
import types
from pathlib import Path

import pytest

from sgcap_jax._runtime import tuning

# JAX 0.10.2 gets the last of these sums wrong.
SUMS = """
import sgcap_jax
rows = np.zeros((32_769, 3), np.float32)
rows[:, 0] = np.arange(len(rows))
sums = jax.jit(jax.vmap(lambda x: ((jax.numpy.eye(3) @ x) ** 2).sum()))(rows)
print(np.sum(sums != (rows**2).sum(axis=1)))
"""
# The shape of a weight's gradient, which XLA sums in a block for each thread.
GRADIENT = """
import sgcap_jax
a, b = np.random.default_rng(0).standard_normal((2, 5000, 32), np.float32)
print(np.asarray(jax.jit(lambda a, b: a.T @ b)(a, b[:, :12])).tobytes().hex())
"""


def output(before, program):
  ours = ("XLA_", "JAX_", "PJRT_")
  kept = {k: v for k, v in os.environ.items() if not k.startswith(ours)}
  return subprocess.check_output(
    [sys.executable, "-c", f"import os, jax, numpy as np\n{before}{program}"],
    env=kept | {"JAX_PLATFORMS": "cpu"},
    cwd=Path(__file__).parents[2],
  )


@pytest.mark.parametrize("before", ["", "jax.numpy.ones(2).sum()"])
def test_sums_of_products_are_right_even_if_jax_has_started(before):
  assert int(output(before, SUMS)) == 0


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's affinity masks")
def test_a_process_with_fewer_cores_rounds_alike():
  cores = sorted(os.sched_getaffinity(0))
  if len(cores) < max(2, os.cpu_count()):
    pytest.skip("needs all of at least two cores")
  half = f"os.sched_setaffinity(0, {cores[: len(cores) // 2]})"
  assert output(half, GRADIENT) == output("", GRADIENT)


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
