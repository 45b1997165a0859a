"""Four devices, no network, and the switches for tests that need more."""

import contextlib
import functools
import json
import os
import shutil
import tempfile
from pathlib import Path

import jax
import pytest
import xdist.scheduler

import sgcap_jax
from sgcap_jax import main
from sgcap_jax._runtime import (
  prefetching,  # noqa: F401  It imports Grain quietly.
  storage,
)
from sgcap_jax.metrics import _measures

pytest_plugins = ["trained_runs"]

_USES_HUB = os.environ.get("SGCAP_TEST_DOWNLOADS") == "1"
if not _USES_HUB:
  os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["NO_GCE_CHECK"] = "true"  # Google's libraries ask no metadata server.
sgcap_jax.tune_process()
# Test processes share an accelerator, and compiled programs.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault(
  "JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".pytest_cache" / "xla")
)
jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_num_cpu_devices", 4)
# Grain takes 30 ms to shuffle an epoch, however small, and most runs share their seed.
with contextlib.suppress(ImportError):
  from grain._src.python.dataset.transformations.shuffle import index_shuffle

  index_shuffle.index_shuffle = functools.cache(index_shuffle.index_shuffle)


def _compile_quickly(quickly):
  os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(quickly)  # For subprocesses.
  jax.config.update("jax_disable_most_optimizations", quickly)


# Most tests spend nearly all their time in the compiler.
if os.environ.get("SGCAP_TEST_OPTIMIZED") != "1":
  _compile_quickly(True)
  if jax.__version_info__ <= (0, 10, 2):  # Later ones abort on the first flag.
    os.environ["XLA_FLAGS"] = (
      "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1 "
      + os.environ.get("XLA_FLAGS", "")
    )


class _ByFile(xdist.scheduler.LoadFileScheduling):
  """Sends the two files that use the `grounded` run to one worker, to train it once."""

  def _split_scope(self, nodeid):
    return super()._split_scope(nodeid).replace("test_serve", "test_grounded_runs")


def pytest_xdist_make_scheduler(config, log):
  return _ByFile(config, log) if config.getvalue("dist") == "loadfile" else None


@pytest.fixture(autouse=True, scope="session")
def _own_folders():
  """Keeps prepared data and notes out of the user's folders, but shares downloads."""
  cache = storage.cache_dir()
  os.environ.setdefault("HF_HOME", str(cache.parent / "huggingface"))
  with tempfile.TemporaryDirectory() as data, tempfile.TemporaryDirectory() as home:
    os.environ.update(TFDS_DATA_DIR=data, XDG_CACHE_HOME=home)
    storage.cache_dir().mkdir()
    (storage.cache_dir() / "spice").symlink_to(cache / "spice")
    yield


@pytest.fixture
def optimized():
  """For tests that compute for longer than they compile."""
  before = jax.config.read("jax_disable_most_optimizations")
  _compile_quickly(False)
  yield
  _compile_quickly(before)


@pytest.fixture(scope="session")
def real_data():
  if not (folder := os.environ.get("SGCAP_TEST_DATA")):
    pytest.skip("needs real data: set SGCAP_TEST_DATA (see docs/development.md)")
  return Path(folder).resolve()


@pytest.fixture(scope="session")
def java():
  if shutil.which("java") is None:
    pytest.skip("needs Java")


@pytest.fixture
def downloads(optimized):
  if not _USES_HUB:
    pytest.skip("downloads weights: set SGCAP_TEST_DOWNLOADS=1")


@pytest.fixture(scope="session")
def spice(java):
  if _measures.missing(_measures.default_folder()):
    pytest.skip("needs SPICE's jars: run tools/fetch_spice.py")


@pytest.fixture
def no_java(monkeypatch, tmp_path):
  monkeypatch.setenv("PATH", str(tmp_path))


@pytest.fixture
def sgcap(capsys):
  """Runs a command line. Returns the JSON that it prints or, if it `fails`, why."""

  def run(*arguments, fails=False):
    capsys.readouterr()
    status = main.main([str(argument) for argument in arguments])
    run.out, run.err = capsys.readouterr()
    assert status == int(fails), run.err
    return run.err if fails else json.JSONDecoder().raw_decode(run.out)[0]

  return run


@pytest.fixture(scope="session")
def lengthy():
  """For tests that train a run of their own, or start many processes."""
  if os.environ.get("SGCAP_TEST_SLOW") not in ("1", "all"):
    pytest.skip("takes minutes: set SGCAP_TEST_SLOW=1")


@pytest.fixture
def slow(lengthy, optimized):
  """For tests that train for minutes."""


@pytest.fixture(scope="session")
def real_photos(real_data):
  return sorted((real_data / "specimens" / "coco2017" / "val2017").glob("*.jpg"))


_QUIET = (
  *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
  *("--disable-background-networking", "--disable-component-update"),
  "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


@pytest.fixture(scope="module")
def browser():
  playwright = pytest.importorskip("playwright.sync_api")
  if not (path := shutil.which("chromium") or shutil.which("google-chrome")):
    pytest.skip("needs Chromium on the PATH")
  with playwright.sync_playwright() as driver:
    yield driver.chromium.launch(executable_path=path, args=_QUIET)
