"""Extraction's batches."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sgcap_jax._runtime import hardware
from sgcap_jax.vision._per_image import PerImage

DEVICES = jax.local_device_count()


def total(scale, x):
  return scale * jnp.outer(x, x).sum()


@pytest.fixture
def batches(monkeypatch):
  """The shape of each batch that is started, on devices that hold two small images."""
  started, start = [], PerImage._start

  def recording(self, batch, size, devices):
    started.append((size, *np.shape(batch[0][1])))
    return start(self, batch, size, devices)

  monkeypatch.setattr(PerImage, "_start", recording)
  monkeypatch.setattr(hardware, "memory_limit", lambda device: 9000)
  return started


def test_mixed_shapes_keep_their_order_and_fill_their_batches(batches):
  rng = np.random.default_rng(0)
  inputs = [np.full(rng.choice([9, 10]), i, np.float32) for i in range(41)]
  found = list(PerImage(total, np.float32(2))(inputs))
  assert found == [2 * x.sum() ** 2 for x in inputs]
  for side in (9, 10):
    count = sum(len(x) == side for x in inputs)
    assert batches.count((2 * DEVICES, side)) == -(-count // (2 * DEVICES))
  assert len(set(batches)) == 2


def test_one_photograph_is_computed_once(batches):
  assert list(PerImage(total, np.float32(1))([np.ones(9, np.float32)])) == [81]
  assert batches == [(1, 9)]
  assert list(PerImage(total, np.float32(1))([])) == []


def test_results_are_read_one_batch_behind(batches):
  results = PerImage(total, np.float32(1))(np.ones((20 * DEVICES, 9), np.float32))
  next(results)
  assert len(batches) == 2


@pytest.mark.parametrize(
  ("memory", "images"),
  [(None, 1), (10**6, 1), (10**8, 2), (5 * 10**8, 8), (10**12, 64)],
)
def test_the_batch_follows_the_memory(memory, images):
  """An image's largest array has 4 MB, so it takes 16 MB of 40% of the memory."""
  one = np.ones(1000, np.float32)
  assert PerImage(total, np.float32(1)).images_per_device(one, memory) == images
