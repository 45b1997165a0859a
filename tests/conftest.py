"""Four devices, no network, and the switches for tests that need more."""

import os
import shutil
import tempfile
from pathlib import Path

import jax
import pytest

_USES_HUB = os.environ.get("SGCAP_TEST_DOWNLOADS") == "1"
if not _USES_HUB:
  os.environ["HF_HUB_OFFLINE"] = "1"
# Test processes share an accelerator, and compiled programs.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault(
  "JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".pytest_cache" / "xla")
)
jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_default_matmul_precision", "highest")


@pytest.fixture(autouse=True, scope="session")
def _own_data_dir():
  with tempfile.TemporaryDirectory() as folder:
    os.environ["TFDS_DATA_DIR"] = folder
    yield


@pytest.fixture(scope="session")
def real_data():
  if not (folder := os.environ.get("SGCAP_TEST_DATA")):
    pytest.skip("needs real data: set SGCAP_TEST_DATA (see docs/development.md)")
  return Path(folder).resolve()


@pytest.fixture(scope="session")
def java():
  if shutil.which("java") is None:
    pytest.skip("needs Java")


@pytest.fixture(scope="session")
def downloads():
  if not _USES_HUB:
    pytest.skip("downloads weights: set SGCAP_TEST_DOWNLOADS=1")


@pytest.fixture
def no_java(monkeypatch, tmp_path):
  monkeypatch.setenv("PATH", str(tmp_path))
