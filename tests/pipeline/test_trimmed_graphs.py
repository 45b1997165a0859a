"""Training pads graphs to the largest in the data, and learns the same."""

import jax
import numpy as np
import pytest
import runs

from sgcap_jax import experiment, tasks
from sgcap_jax._pipeline.captioning import job
from sgcap_jax._pipeline.captioning.assembly import Assembly
from sgcap_jax._pipeline.config.sections import CaptionerSettings
from sgcap_jax._pipeline.prepare import resolve
from sgcap_jax._pipeline.runs.workdir import Workdir
from sgcap_jax._runtime import storage
from sgcap_jax.training import Parallel

ROOMY = {"graphs.max_objects": 9, "graphs.max_relations": 7, "model.dropout": 0.0}


class OwnTask(tasks.CrossEntropy):
  pass


def assemble(folder, settings):
  config = runs.tiny_config(ROOMY | settings)
  config = resolve.for_devices(experiment.load_config(config), 1, "cpu")
  workdir = Workdir(storage.absolute(folder))
  config, prepared = job._prepare(resolve.fitted(config), workdir, Parallel())
  return Assembly(prepared, workdir.lexicon(), CaptionerSettings.read(config))


def test_the_loss_and_gradients_are_those_at_the_limits(tmp_path):
  assembly, rows = assemble(tmp_path, {}), np.arange(4)
  trimmed, padded = (assembly.training_batches(x).load(rows) for x in (True, False))
  assert trimmed.graph.labels.shape == (4, 4) and trimmed.graph.pairs.shape == (4, 2, 2)
  assert padded.graph.labels.shape == (4, 9)
  task, params = assembly.task("cross_entropy"), assembly.random_params()

  @jax.jit
  @jax.value_and_grad
  def loss(params, batch):
    return task.loss(params, task.constants, batch, jax.random.key(0), 0)["loss"].total

  results = (jax.tree.leaves(loss(params, x)) for x in (trimmed, padded))
  for a, b in zip(*results, strict=True):
    assert np.asarray(a) == pytest.approx(np.asarray(b), rel=1e-3, abs=1e-4)


def test_a_users_own_code_gets_the_limits(tmp_path):
  own = {"train.cross_entropy.task.target": f"{__name__}:OwnTask"}
  batch = assemble(tmp_path, own).training_batches(trims=True).load(np.arange(4))
  assert batch.graph.labels.shape == (4, 9)
