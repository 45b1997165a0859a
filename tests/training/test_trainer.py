"""The loop, on a task that has nothing to do with captions."""

import dataclasses
import itertools
import json
import math
import re
import signal
import threading
from pathlib import Path

import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from tensorboardX.proto import event_pb2

from sgcap_jax import UserError, defaults, training
from sgcap_jax._pipeline import stages
from sgcap_jax._pipeline.config.sections import TrainSettings
from sgcap_jax._runtime import checkpoints, terminal
from sgcap_jax._runtime.checkpoints import Checkpoints
from sgcap_jax._runtime.parallel import AXIS, Parallel
from sgcap_jax.tasks import Totals
from sgcap_jax.training import TrainState, _logs
from sgcap_jax.training._logs import Logs

STAGE = dict(epochs=6, learning_rate=0.1, schedule="constant", warmup_epochs=0)
STAGE |= dict(decay=0.5, decay_every=2, patience=0)
X, Y = np.split(
  np.random.default_rng(0).normal(size=(16, 4)).astype(np.float32), [3], 1
)
COUNTS = np.arange(16) % 3  # As captions have, rows have different weights.


class Rows:
  def __len__(self):
    return 16

  def shuffled(self, batch_size, seed, rows):
    return self.in_order(batch_size, rows).repeat()

  def in_order(self, batch_size, rows):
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


def train(folder, task=None, accumulate=1, optimizer=(), keeps_last=False, **stage):
  """Trains as a config would. Returns the rows of `metrics.jsonl`."""
  trainer = training.Trainer(
    Rows(),
    Rows(),
    workdir=folder,
    batch_size=8,
    validation_batch_size=8,
    accumulate=accumulate,
    log_every=1,
    checkpoint_every=3,
    keeps_last=keeps_last,
  )
  trainer.run(stage_of(task, optimizer, **stage), {"w": jnp.ones((3, 1))})
  return [*map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())]


def stage_of(task=None, optimizer=(), max_steps=None, **stage):
  settings = defaults.captioning().train
  settings.update(batch_size=8, max_steps=max_steps, optimizer=dict(optimizer))
  settings.cross_entropy.update(STAGE | stage)
  train = TrainSettings.read(settings)
  made = stages.make_stage(train, "cross_entropy", task or Regression(), images=16)
  return dataclasses.replace(made, name="fit")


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
  stage = stage_of(**settings)
  steps = stage.schedule.steps(steps_per_epoch=2)
  assert steps == settings.get("max_steps", 12)
  rates = [float(stage.optimizer.learning_rate(t)) for t in range(steps)]
  assert rates == pytest.approx([0.1 * shape(t) for t in range(steps)], abs=1e-7)


def test_a_plateau_cuts_the_rate_and_then_stops_the_stage(tmp_path):
  task = Regression([1, 0, 2, 1, 1.5, 1, 1, 1, 9])
  rows = train(tmp_path, task, schedule="plateau", epochs=20, patience=5)
  rates = column(rows, "learning_rate")[::2]
  assert rates == pytest.approx([0.1] * 5 + [0.05] * 2 + [0.025])
  kept = sorted(int(path.name) for path in (tmp_path / "checkpoints" / "fit").iterdir())
  assert kept == [6, 15, 16], "the best and the two latest"
  assert Checkpoints(tmp_path / "checkpoints" / "fit").best() == (2, 6)
  assert train(tmp_path, schedule="plateau", epochs=20, patience=5) == rows


def test_the_log_says_what_a_task_calls_its_score(tmp_path, caplog):
  task = Regression([0.5])
  task.score_name = "mean luck"
  with caplog.at_level("INFO", "sgcap_jax"):
    train(tmp_path, task, epochs=1)
  assert "fit, step 2: validation score 0.5000 (mean luck), best" in caplog.text


def test_equal_scores_stop_nothing_and_the_later_checkpoint_is_kept(tmp_path):
  rows = train(tmp_path, Regression([0] * 6), schedule="plateau", patience=2)
  assert column(rows, "learning_rate") == pytest.approx([0.1] * 12)
  assert Checkpoints(tmp_path / "checkpoints" / "fit").best() == (0, 12)


def test_a_score_that_cannot_choose_neither_picks_nor_stops(tmp_path):
  train(tmp_path, Regression([9, 5, 4, 3, 2, 1]), keeps_last=True, patience=2)
  assert Checkpoints(tmp_path / "checkpoints" / "fit").best() == (1, 12)


@pytest.mark.parametrize("name", ["thesis [draft]/run[1]", "a\\b", "*?{x} %41 #é"])
def test_any_path_holds_checkpoints(tmp_path, name):
  plain, odd = tmp_path / "plain", tmp_path / name
  whole = train(plain, epochs=3)
  train(odd, epochs=2)
  assert train(odd, Regression([2]), epochs=3) == whole
  found = (Checkpoints(x / "checkpoints" / "fit").params(6)["w"] for x in (plain, odd))
  np.testing.assert_array_equal(*found)
  assert {x.name for x in tmp_path.iterdir()} == {"plain", name.split("/")[0]}


def test_nothing_is_pruned_before_its_successor_opens(tmp_path, monkeypatch):
  train(tmp_path, epochs=2)
  before, save = (
    Checkpoints(tmp_path / "checkpoints" / "fit").steps(),
    ocp.Checkpointer.save,
  )

  def save_badly(self, path, **options):
    save(self, path, **options)
    (path / "manifest.ocdbt").unlink()

  monkeypatch.setattr(ocp.Checkpointer, "save", save_badly)
  with pytest.raises(UserError, match="Earlier checkpoints are whole"):
    train(tmp_path, Regression(range(2, 9)))
  assert Checkpoints(tmp_path / "checkpoints" / "fit").steps() == [6, *before]


def test_other_folders_and_unreadable_notes_are_passed_over(tmp_path):
  train(tmp_path, epochs=2)
  folder = tmp_path / "checkpoints" / "fit"
  (folder / "backup_2024").mkdir()
  (folder / "4" / "_CHECKPOINT_METADATA").write_text("")
  assert Checkpoints(folder).best() == (0, 2)
  train(tmp_path, epochs=3)
  assert (folder / "backup_2024").is_dir()


def test_an_interrupted_stage_ends_as_an_unbroken_one(tmp_path):
  whole = train(tmp_path / "whole", Regression([3, 2, 1, 1, 1, 1]), schedule="plateau")
  broken = tmp_path / "broken"
  with pytest.raises(KeyboardInterrupt):
    train(broken, Regression([3, 2, KeyboardInterrupt()]), schedule="plateau")
  assert train(broken, Regression([1, 1, 1, 1]), schedule="plateau") == whole
  assert Checkpoints(broken / "checkpoints" / "fit").best() == (3, 2)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_the_step_that_it_comes_in(tmp_path, monkeypatch, number):
  whole, steps = train(tmp_path / "whole"), itertools.count(1)
  monkeypatch.setattr(
    Logs, "advance", lambda _: next(steps) == 5 and signal.raise_signal(number)
  )
  with pytest.raises(KeyboardInterrupt) as stop, terminal.owned([], is_quiet=True):
    train(tmp_path)
  assert stop.value.args == (number,)
  assert Checkpoints(tmp_path / "checkpoints" / "fit").steps() == [5, 4]
  assert train(tmp_path, Regression(range(2, 9))) == whole


def test_tensorboard_has_each_step_once_after_a_crash(tmp_path, monkeypatch):
  monkeypatch.setattr(_logs, "_FLUSH_SECONDS", -1)  # Beyond the latest checkpoint too.
  with pytest.raises(ZeroDivisionError):
    train(tmp_path, Regression([0, 1, 2, ZeroDivisionError()]))
  monkeypatch.undo()
  rows, found = train(tmp_path), []
  for file in sorted((tmp_path / "tensorboard" / "fit").iterdir()):
    data = file.read_bytes()
    while data:  # A TFRecord: length, its checksum, contents, their checksum.
      end = 12 + int.from_bytes(data[:8], "little")
      event, data = event_pb2.Event.FromString(data[12:end]), data[end + 4 :]
      values = (v for v in event.summary.value if v.tag == "fit/loss")
      found += [(event.step, v.simple_value) for v in values]
  assert found == [(row["step"], row["loss"]) for row in rows]


def test_a_diverged_state_is_not_saved(tmp_path):
  train(tmp_path, epochs=2)
  with pytest.raises(UserError, match=r"by step 6 .* Lower train\.fit\.learning_rate"):
    train(tmp_path, learning_rate=1e30)
  assert Checkpoints(tmp_path / "checkpoints" / "fit").steps()[0] == 4


def _cut_short(folder):
  for file in filter(Path.is_file, folder.rglob("d/*")):
    file.write_bytes(file.read_bytes()[:20])


def test_one_flipped_bit_in_a_checkpoint_is_noticed(tmp_path):
  weights = np.random.default_rng(0).integers(0, 2**32, 10_000, np.uint32)
  stored = Checkpoints(tmp_path)
  stored.save(TrainState.create({"w": weights}, optax.identity(), 0))
  stored.close()
  np.testing.assert_array_equal(stored.params(0)["w"], weights)
  file = max(tmp_path.rglob("d/*"), key=lambda file: file.stat().st_size)
  data = bytearray(file.read_bytes())
  data[len(data) // 2] ^= 1
  file.write_bytes(data)
  with pytest.raises(UserError, match="do not match their checksum"):
    stored.params(0)


@pytest.mark.parametrize(
  "damage",
  [
    _cut_short,
    lambda folder: (folder / "_CHECKPOINT_METADATA").write_text(""),
    lambda folder: (folder / "_METADATA").unlink(),
  ],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(
  tmp_path, monkeypatch, damage
):
  whole, said = train(tmp_path), []
  stored = Checkpoints(tmp_path / "checkpoints" / "fit")
  weights = stored.params(12)["w"]
  damage(tmp_path / "checkpoints" / "fit" / "12")
  with pytest.raises(UserError, match="12 is damaged"):
    stored.params(12)
  monkeypatch.setattr(checkpoints._log, "warning", lambda *a: said.append(a[0] % a[1:]))
  assert train(tmp_path, Regression([5])) == whole
  assert re.search(r"12 is damaged .* Falling back to step 10", said[0])
  np.testing.assert_array_equal(stored.params(12)["w"], weights)


def test_with_no_whole_checkpoint_nothing_is_deleted(tmp_path):
  train(tmp_path)
  for folder in (tmp_path / "checkpoints" / "fit").iterdir():
    _cut_short(folder)
  before = sorted(tmp_path.rglob("*"))
  with pytest.raises(UserError, match="No earlier one is whole"):
    train(tmp_path)
  assert sorted(tmp_path.rglob("*")) == before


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
  ahead = 1 if jax.default_backend() == "cpu" else 8
  assert all(result.is_ready() for result in results[:-ahead])


def test_a_save_keeps_its_values_while_the_next_step_takes_the_arrays(tmp_path):
  parallel, held = Parallel(), threading.Event()
  params = {"w": np.arange(1000, dtype=np.float32)}
  state = parallel.replicate(TrainState.create(params, optax.identity()))
  saved = Checkpoints(tmp_path)
  saved._writer.submit(held.wait)
  saved.save(state)
  jax.jit(lambda x: -x, donate_argnums=0)(state.params["w"]).block_until_ready()
  held.set()
  saved.close()
  assert state.params["w"].is_deleted()
  np.testing.assert_array_equal(saved.params(0)["w"], np.arange(1000))
