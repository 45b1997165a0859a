"""The loop, on a task that has nothing to do with captions."""

import dataclasses
import json
import math

import grain
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sgcap_jax import UserError, defaults
from sgcap_jax._training import checkpoints, loop
from sgcap_jax._training.optimizers import Plan, make_optimizer
from sgcap_jax._training.parallel import AXIS, Parallel
from sgcap_jax.tasks import Totals

PLAN = Plan(2, None, 6, 0.1, "constant", 0, 0.5, 2, validate_every=1, patience=0)
X, Y = np.split(
  np.random.default_rng(0).normal(size=(16, 4)).astype(np.float32), [3], 1
)
COUNTS = np.arange(16) % 3  # As captions have, rows have different weights.


class Rows:
  def __len__(self):
    return 16

  def shuffled(self, batch_size, seed):
    return self.in_order(batch_size).repeat()

  def in_order(self, batch_size):
    return grain.MapDataset.source([*zip(X, Y, COUNTS, strict=True)]).batch(batch_size)


class Regression:
  """Its validation scores are given, and an exception among them is raised."""

  constants = None

  def __init__(self, scores=range(99)):
    self._scores = iter(scores)

  def loss(self, params, constants, batch, key, epoch):
    x, y, counts = batch
    return {"loss": Totals(counts @ (x @ params["w"] - y)[:, 0] ** 2, counts.sum())}

  def predict(self, params, constants, batch):
    return batch[0]

  def score(self, predictions):
    if isinstance(score := next(self._scores), BaseException):
      raise score
    return score


def train(folder, task=None, accumulate=1, optimizer=(), **plan):
  """Returns the rows of `metrics.jsonl`."""
  settings = defaults.captioning().train.optimizer.to_dict() | dict(optimizer)
  trainer = loop.Trainer(
    *(folder, Parallel(), make_optimizer(**settings), Rows(), Rows()),
    seed=0,
    batch_size=8,
    validation_batch_size=8,
    accumulate=accumulate,
    log_every=1,
    checkpoint_every=3,
  )
  plan = dataclasses.replace(PLAN, **plan)
  stage = loop.Stage(0, "fit", task or Regression(), plan, folder / "checkpoints")
  trainer.run(stage, {"w": jnp.ones((3, 1))})
  return [*map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())]


def column(rows, name):
  return [row[name] for row in rows]


@pytest.mark.parametrize(
  ("accumulate", "optimizer"),
  [
    (1, dict(name="adam", clip_norm=0.0)),
    (2, dict(name="adam", clip_norm=2.0, weight_decay=0.1)),
    (1, dict(name="adamax", clip_norm=0.0, clip_value=1.0)),
    (1, dict(name="adam", clip_norm=1.2, clip_value=1.0)),
  ],
)
def test_updates_follow_the_optimisers_equations(tmp_path, accumulate, optimizer):
  w, m, v, losses = np.ones((3, 1)), 0, 0, []
  for t in range(1, 13):
    rows = slice(0, 8) if t % 2 else slice(8, 16)
    share, error = COUNTS[rows, None] / COUNTS[rows].sum(), X[rows] @ w - Y[rows]
    losses.append((share * error**2).sum())
    g, most = 2 * X[rows].T @ (share * error), optimizer.get("clip_value", np.inf)
    g = np.clip(g, -most, most)
    g *= min(1, (optimizer["clip_norm"] or np.inf) / np.linalg.norm(g))
    m = 0.9 * m + 0.1 * g
    if optimizer["name"] == "adam":
      v = 0.999 * v + 0.001 * g**2
      scale = np.sqrt(v / (1 - 0.999**t))
    else:
      scale = v = np.maximum(0.999 * v, abs(g))
    w = w - 0.1 * (m / (1 - 0.9**t) / scale + optimizer.get("weight_decay", 0) * w)
  rows = train(tmp_path, accumulate=accumulate, optimizer=optimizer)
  assert column(rows, "loss") == pytest.approx(losses, rel=1e-4)
  assert column(rows, "step") == list(range(1, 13))
  assert list((tmp_path / "tensorboard" / "fit").glob("events.*"))


@pytest.mark.parametrize(
  ("settings", "shape"),
  [
    (dict(schedule="constant", warmup_epochs=2), lambda t: min(1, (t + 1) / 4)),
    (dict(schedule="step"), lambda t: 0.5 ** (t // 4)),
    (dict(schedule="cosine"), lambda t: (1 + math.cos(math.pi * t / 12)) / 2),
    (dict(schedule="cosine", max_steps=3), lambda t: math.cos(math.pi * t / 24) ** 2),
  ],
)
def test_schedules(settings, shape):
  plan = dataclasses.replace(PLAN, **settings)
  assert plan.steps == settings.get("max_steps", 12)
  rates = [float(plan.rate(t)) for t in range(plan.steps)]
  assert rates == pytest.approx([0.1 * shape(t) for t in range(plan.steps)], abs=1e-7)


def test_a_plateau_cuts_the_rate_and_then_stops_the_stage(tmp_path):
  task = Regression([1, 0, 2, 1, 2, 1, 1, 1, 9])
  rows = train(tmp_path, task, schedule="plateau", epochs=20, patience=5)
  rates = column(rows, "learning_rate")[::2]
  assert rates == pytest.approx([0.1] * 5 + [0.05] * 2 + [0.025])
  kept = sorted(int(path.name) for path in (tmp_path / "checkpoints").iterdir())
  assert kept == [6, 15, 16], "the best and the two latest"
  with checkpoints.reading(tmp_path / "checkpoints") as stored:
    assert stored.best() == (2, 6)
  assert train(tmp_path, schedule="plateau", epochs=20, patience=5) == rows


def test_an_interrupted_stage_ends_as_an_unbroken_one(tmp_path):
  whole = train(tmp_path / "whole", Regression([3, 2, 1, 1, 1, 1]), schedule="plateau")
  broken = tmp_path / "broken"
  with pytest.raises(KeyboardInterrupt):
    train(broken, Regression([3, 2, KeyboardInterrupt()]), schedule="plateau")
  with (broken / "metrics.jsonl").open("a") as file:
    file.write('{"stage": "fit", "st')
  assert train(broken, Regression([1, 1, 1, 1]), schedule="plateau") == whole
  with checkpoints.reading(broken / "checkpoints") as stored:
    assert stored.best() == (3, 2)


def test_a_diverged_state_is_not_saved(tmp_path):
  with pytest.raises(UserError, match=r"Lower train\.fit\.learning_rate"):
    train(tmp_path, learning_rate=1e30)
  assert not list((tmp_path / "checkpoints").iterdir())


@pytest.mark.parametrize("mode", ["shard_map", "pmap"])
def test_an_update_takes_over_the_buffers_of_its_state(mode):
  parallel = Parallel(mode)
  update = parallel.map(lambda state, constants, batch: (state + 1, {}), is_update=True)
  state, _ = update(parallel.replicate(jnp.zeros(8)), None, parallel.shard(X))
  jax.block_until_ready(update(state, None, parallel.shard(X)))
  assert state.is_deleted()


def test_the_host_runs_only_a_few_steps_ahead():
  def step(state, constants, batch):
    total = jax.lax.psum(jnp.tanh(batch @ state).T @ batch, AXIS)
    return state - 1e-6 * total, total.sum()

  parallel, results = Parallel(), []
  update = parallel.map(step, is_update=True)
  state = parallel.replicate(jnp.ones((256, 256)))
  batch = parallel.shard(np.ones((2048, 256), np.float32))
  for _ in range(25):
    state, result = update(state, None, batch)
    results.append(result)
  assert all(result.is_ready() for result in results[:-8])
