"""The `check` command passes sound devices, and finds faulty ones."""

import jax
import numpy as np
import pytest

from sgcap_jax._pipeline import check
from sgcap_jax._runtime import parallel
from sgcap_jax.training import _feeding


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
  monkeypatch.setattr(check, "_beams", lambda *_: [np.ones((1, 1))] * 2)  # No sum here.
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
