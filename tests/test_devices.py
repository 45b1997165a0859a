"""One device against four."""

import functools

import jax
import numpy as np
import pytest
import runs

from sgcap_jax._data.batching import Batches, Example
from sgcap_jax._pipeline import run
from sgcap_jax._pipeline.workdir import STAGES, Workdir
from sgcap_jax._text.vocabulary import Vocabulary
from sgcap_jax._training import loop
from sgcap_jax._training.parallel import Parallel

both_modes = pytest.mark.parametrize("mode", ["shard_map", "pmap"])


def cpus(mode, count):
  return Parallel(mode, jax.devices("cpu")[:count])


@pytest.fixture(scope="module")
def losses(tmp_path_factory):
  """Twenty steps of one stage from one checkpoint, with dropout."""

  def train(stage, parallel, settings):
    other = next(name for name in STAGES if name != stage)
    settings |= {f"train.{stage}.epochs": 4, f"train.{other}.epochs": 0}
    settings |= {"model.dropout": 0.3, "train.max_steps": 20}
    folder = tmp_path_factory.mktemp(stage)
    run.run(runs.tiny_config(settings), Workdir(folder), parallel)
    return folder

  start = train("cross_entropy", cpus("shard_map", 1), {})

  @functools.cache
  def losses(stage, mode, devices):
    settings = {"train.init_from": start, "train.cross_entropy.learning_rate": 0.005}
    return runs.logged(train(stage, cpus(mode, devices), settings), "loss", stage)

  return losses


@both_modes
@pytest.mark.parametrize("stage", STAGES)
def test_four_devices_give_the_losses_of_one(losses, stage, mode):
  one = losses(stage, "shard_map", 1)
  assert len(set(one)) == 20
  np.testing.assert_allclose(losses(stage, mode, 4), one, rtol=1e-4)


@both_modes
@pytest.mark.parametrize("devices", [1, 3, 4])
def test_each_image_is_evaluated_once_whatever_the_batch_size(mode, devices):
  none, parallel = Vocabulary([]), cpus(mode, devices)
  images = [Example(str(i), ["a"], ["a"], None, None) for i in range(13)]
  limits = dict(max_length=2, max_objects=1, max_relations=1)
  data = Batches(images, None, words=none, labels=none, **limits)
  mapped = parallel.map(lambda state, constants, batch: batch.index, is_update=False)
  for batch_size in (1, 4, 5, 12, 13, 100):
    found = loop.predict_all(
      parallel, functools.partial(mapped, 0, 0), data, batch_size
    )
    assert found.tolist() == list(range(13))
