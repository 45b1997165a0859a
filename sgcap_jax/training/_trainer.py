"""The training loop, for any task, with its validation, checkpoints and logging."""

import collections
import contextlib
import dataclasses
import functools
import logging
import math
import os
import tempfile
import time
from collections.abc import Callable, Iterator

import jax
import numpy as np
import optax
from etils.epath import Path

from sgcap_jax._errors import Stopped, UserError
from sgcap_jax._pytrees import Params, PyTree
from sgcap_jax._runtime import compiling, hardware, hosts, storage, terminal
from sgcap_jax._runtime.checkpoints import Checkpoints
from sgcap_jax._runtime.parallel import (
  Data,
  Mapped,
  Parallel,
  Predict,
  even_size,
  predict_all,
)
from sgcap_jax.tasks import Task
from sgcap_jax.training._feeding import Feeder, WithRegions
from sgcap_jax.training._logs import Logs, Profiler, Speed, Throughput
from sgcap_jax.training._optimizers import Schedule, is_over, steps_in
from sgcap_jax.training._step import TrainState, make_step

_log = logging.getLogger(__name__)
_VOTE_LAG = 2  # Stop requests are read this many steps late, so that no device waits.


@dataclasses.dataclass(frozen=True)
class Stage:
  """A task, with the optimiser and the schedule that train it.

  Attributes:
    name: names its checkpoints' folder and its lines in the logs.
    task: the loss, predictions and score.
    optimizer: any of Optax's, with its own learning rate.
    schedule: its length and validation.
    number: its place among the stages, which changes the order of batches and the keys.
    owner: saved with its checkpoints, to tell them from another run's.
  """

  name: str
  task: Task
  optimizer: optax.GradientTransformation
  schedule: Schedule
  number: int = 0
  owner: str | None = None

  def compile_update(
    self,
    parallel: Parallel,
    steps_per_epoch: int | None = None,
    accumulate: int = 1,
    batch_size: int | None = None,
  ) -> Mapped:
    """Compiles the trainer's `update(state, (key, task.constants), sharded batch)`."""
    step = make_step(
      self.task,
      self.optimizer,
      accumulate=accumulate,
      steps_per_epoch=steps_per_epoch,
      axis=parallel.axis,
      batch_size=batch_size,
    )
    return parallel.map(
      lambda state, xs, batch: step(state, batch, *xs), is_update=True
    )

  def compile_validation(self, parallel: Parallel) -> Mapped:
    """Compiles `validate(params, task.constants, sharded batch)`.

    That returns the task's predictions, and its validation loss if it has one.
    """
    loss = getattr(self.task, "validation_loss", lambda *_: None)
    return parallel.map(
      lambda *args: (self.task.predict(*args), loss(*args)), is_update=False
    )


@dataclasses.dataclass(frozen=True)
class Trainer:
  """Trains stages on all devices, with validation, checkpoints and logs.

  Attributes:
    train: a `data.Dataset`, or any `Data`.
    validation: scored by the task, to choose a checkpoint. If None, the last is kept.
    batch_size: the examples on all devices together, which need not divide evenly.
    workdir: for `checkpoints/`, `metrics.jsonl` and `tensorboard/`. A stage that has
      checkpoints there resumes. If None, nothing is kept.
    seed: decides the order of batches, dropout and sampling.
    parallel: the devices.
    accumulate: the pieces that each device's batch is cut into.
    validation_batch_size: the examples in a validation batch. It changes no score.
    log_every: the steps between lines of the log.
    checkpoint_every: the steps between checkpoints. Each validation saves one too.
    resident_features: whether a prepared split's region features are cached on the
      devices; by default, where they fit on an accelerator. Those of a `data.Dataset`
      never are, since it may augment them.
    profile: whether to write a trace for XProf.
    keeps_last: whether to keep the last checkpoint whatever the validation scores. They
      then neither cut the learning rate nor stop a stage.
    on_step: called after each update, with the step's number and its metrics, which are
      still on the device.

  Example:
    task = tasks.CrossEntropy(tasks.Captioning(model))
    stage = training.Stage("fit", task, optax.adamw(1e-3), training.Schedule(epochs=1))
    params = training.Trainer(dataset, batch_size=8).fit(stage, params)
  """

  train: Data
  validation: Data | None = None
  _: dataclasses.KW_ONLY
  batch_size: int
  workdir: str | os.PathLike[str] | None = None
  seed: int = 0
  parallel: Parallel = dataclasses.field(default_factory=Parallel)
  accumulate: int = 1
  validation_batch_size: int = 128
  log_every: int = 20
  checkpoint_every: int = 1000
  resident_features: bool | None = None
  profile: bool = False
  keeps_last: bool = False
  on_step: Callable[[int, dict[str, jax.Array]], None] | None = None

  def __post_init__(self) -> None:
    if min(self.batch_size, self.accumulate) < 1:
      raise UserError(
        f"batch_size is {self.batch_size} and accumulate is {self.accumulate}, but "
        "both must be at least 1."
      )

  @property
  def steps_per_epoch(self) -> int:
    return math.ceil(len(self.train) / self.batch_size)

  def fit(self, stage: Stage, params: Params) -> Params:
    """Trains a stage, and returns the parameters that validated best."""
    if not stage.schedule.steps(self.steps_per_epoch):
      return params
    with tempfile.TemporaryDirectory() as scratch, terminal.root_logger_kept():
      folder = storage.absolute(self.workdir or scratch)
      if not self._run(stage, params, folder):
        _log.warning("The stage %s had already finished in %s.", stage.name, folder)
      stored = Checkpoints(folder / "checkpoints" / stage.name)
      best = hosts.on_leader(stored.best)
      return stored.params(best[1] if best else stored.steps()[0])

  def run(self, stage: Stage, params: Params) -> bool:
    """Trains a stage into the `workdir`. Returns whether any of it was left to do.

    To resume, it needs only the shapes of `params`.
    """
    if not self.workdir:
      raise UserError("`run` needs a workdir. Without one, use `fit`.")
    with terminal.root_logger_kept():
      return self._run(stage, params, storage.absolute(self.workdir))

  def compile_ahead(self, stage: Stage, params: Params) -> None:
    """Starts to compile a stage's programs, so that an earlier stage hides the wait.

    It needs only the shapes of `params`. It does nothing on an accelerator.
    """
    parallel, size = self.parallel, self.batch_size
    if not parallel.compiles_ahead:
      return
    update, validate = self._programs_of(stage)
    state = jax.eval_shape(functools.partial(_new_state, stage), params)
    state, key, constants = parallel.as_replicated(
      (state, jax.random.key(self.seed), stage.task.constants)
    )
    batch = self.train.shuffled(size, 0, slice(None))[0]
    update.compile_ahead(state, (key, constants), parallel.shard(batch, size))
    if self.validation is not None:
      size = even_size(parallel, len(self.validation), self.validation_batch_size)
      batch = self.validation.in_order(size, slice(None))[0]
      validate.compile_ahead(state.params, constants, parallel.shard(batch, size))

  def predictor(self, stage: Stage, params: Params) -> Predict:
    """Returns the task's `predict` under `params`, as a function of a sharded batch.

    Batches of validation's size need no further compiling.
    """
    validate = self._programs_of(stage)[1]
    params, constants = self.parallel.replicate((params, stage.task.constants))
    return lambda batch: validate(params, constants, batch)[0]

  @functools.cached_property
  def _programs(self) -> list[tuple[Stage, Mapped, Mapped]]:
    return []

  def _programs_of(self, stage: Stage) -> tuple[Mapped, Mapped]:
    """Returns a stage's update and validation, which are made once."""
    for known, update, validate in self._programs:
      if known is stage:
        return update, validate
    sizes = self.steps_per_epoch, self.accumulate, self.batch_size
    update = stage.compile_update(self.parallel, *sizes)
    self._programs.append((stage, update, stage.compile_validation(self.parallel)))
    return self._programs[-1][1:]

  @functools.cached_property
  def _feeder(self) -> Feeder:
    return Feeder(self.train, self.parallel, self.batch_size, self.resident_features)

  def _run(self, stage: Stage, params: Params, folder: Path) -> bool:
    advice = (
      "Lower train.batch_size, or raise train.accumulate, which changes no result."
    )
    if self.resident_features is not False and isinstance(self.train, WithRegions):
      advice += " train.resident_features=False leaves the features on disk."
    checkpoints = Checkpoints(folder / "checkpoints" / stage.name, stage.owner)
    with hardware.if_out_of_memory(advice):
      if (state := self._first_state(stage, checkpoints, params)) is None:
        return False
      start, began = int(state.step), time.monotonic()
      steps = stage.schedule.steps(self.steps_per_epoch)
      logs = Logs(folder, stage.name, start, steps)
      profiler = Profiler(logs.board if self.profile else None, start, steps)
      with (
        _stop_on_signal(self.parallel) as should_stop,
        contextlib.closing(checkpoints),
        contextlib.closing(logs),
        contextlib.closing(profiler),
      ):
        self._train(stage, state, checkpoints, logs, profiler, should_stop)
    _log.info("%s took %.0f s.", stage.name, time.monotonic() - began)
    return True

  def _first_state(
    self, stage: Stage, checkpoints: Checkpoints, params: Params
  ) -> TrainState | None:
    """Returns the restored or new training state, or None if training has ended."""
    create = functools.partial(_new_state, stage)
    parallel = self.parallel
    state = checkpoints.resume(jax.eval_shape(create, params))
    if state is None:
      create_on_devices = compiling.brief(create, out_shardings=parallel.replicated)
      state = create_on_devices(parallel.replicate(params))
    start = int(state.step)
    if is_over(stage.schedule, start, int(state.stale), self.steps_per_epoch):
      return None
    if start:
      _log.info("%s: resuming after step %d.", stage.name, start)
    return parallel.replicate(state)

  def _train(
    self,
    stage: Stage,
    state: TrainState,
    checkpoints: Checkpoints,
    logs: Logs,
    profiler: Profiler,
    should_stop: Callable[[], bool],
  ) -> None:
    schedule, parallel, epoch = stage.schedule, self.parallel, self.steps_per_epoch
    update, validate = self._programs_of(stage)
    key = jax.random.key(self.seed)
    key, constants = parallel.replicate((key, stage.task.constants))
    start = int(state.step)
    (order_seed,) = np.random.SeedSequence([self.seed, stage.number]).generate_state(1)
    batches = self._feeder.batches(int(order_seed), start, schedule.steps(epoch))
    throughput = Throughput(self.batch_size)
    validation_period = max(1, steps_in(schedule.validate_every, epoch))

    for step, batch in enumerate(throughput.timed(batches), start + 1):
      with throughput.paused():
        profiler.before(step, state)
      state, metrics = update(state, (key, constants), batch)
      if self.on_step:
        self.on_step(step, dict(metrics))
      logs.advance()
      checkpoints.check()
      validates = step % validation_period == 0 or step == schedule.steps(epoch)
      stops = should_stop()
      saves = validates or stops or step % self.checkpoint_every == 0
      if saves:
        logs.check_finite(step, metrics)  # A diverged state must not be saved.
      is_logged = validates or step % self.log_every == 0
      speed = throughput.lap("log") if is_logged else {}
      with throughput.paused():
        if validates:
          mean_speed = throughput.lap("validation")
          predict = functools.partial(validate, state.params, constants)
          metrics |= (validated := self._validate(stage.task, predict))
          state = self._note_validation(stage, state, validated, mean_speed)
        if is_logged:
          logs.add(step, metrics, speed)
        if saves:
          logs.flush()
          checkpoints.save(state)
      if stops:
        _log.info("%s: saving step %d, and then stopping.", stage.name, step)
      if stops or (saves and is_over(schedule, step, int(state.stale), epoch)):
        return

  def _validate(self, task: Task, predict: Predict) -> dict[str, PyTree]:
    """Returns the validation score and loss, or {} if there is no validation split.

    Host 0 computes the score and shares it, so that all hosts agree on early stopping.
    """
    if self.validation is None:
      return {}
    size = self.validation_batch_size
    predicted, loss = predict_all(self.parallel, predict, self.validation, size)
    score = hosts.on_leader(lambda: float(task.score(predicted)))
    validated = {"validation_score": np.float32(score)}
    if loss is not None:
      mean = loss.total.sum() / max(1, loss.count.sum())
      validated["validation_loss"] = np.float32(mean)
    return validated

  def _note_validation(
    self, stage: Stage, state: TrainState, validated: dict[str, PyTree], speed: Speed
  ) -> TrainState:
    """Logs a validation, and updates the best score, patience and learning rate."""
    score = validated.get("validation_score", np.float32(0))
    best = float(state.best_score)
    text = f"validation score {score:.4f}" if validated else "no validation"
    if validated and (name := getattr(stage.task, "score_name", "")):
      text += f" ({name})"
    if validated and not self.keeps_last:
      tie = ", equal to the best, so the later checkpoint is kept"
      text += tie if score == best else f", best {max(score, best):.4f}"
    if "validation_loss" in validated:
      text += f", loss {validated['validation_loss']:.3f}"
    if speed:
      text += (
        f". {speed['images_per_second']:,.1f} images a second, "
        f"{speed['input_wait']:.0%} of the time waiting for input"
      )
    _log.info("%s, step %d: %s.", stage.name, int(state.step), text)
    if self.keeps_last or float(score) >= best:
      step = np.int32(state.step)
      state = state.replace(best_score=score, best_step=step, stale=np.int32(0))
    else:
      state = state.replace(stale=np.int32(int(state.stale) + 1))
      if stage.schedule.plateau and state.stale % stage.schedule.plateau == 0:
        state = state.replace(rate_scale=state.rate_scale * stage.schedule.decay)
    return self.parallel.replicate(state)


def _new_state(stage: Stage, params: Params) -> TrainState:
  return TrainState.create(params, stage.optimizer, stage.number)


@contextlib.contextmanager
def _stop_on_signal(parallel: Parallel) -> Iterator[Callable[[], bool]]:
  """Makes all hosts stop at the same step, when any of them gets a signal.

  It yields a function to call once a step, which tells whether to stop there. After the
  block, it raises `Stopped` if any host got a signal.
  """
  votes: collections.deque[jax.Array] = collections.deque()

  with terminal.deferred_signals() as received:

    def should_stop() -> bool:
      if not parallel.spans_hosts:
        return bool(received)
      vote = np.full(len(parallel.own_devices), len(received), np.int32)
      votes.append(parallel.collect(parallel.shard(vote)))
      return len(votes) > _VOTE_LAG and bool(np.asarray(votes.popleft()).any())

    yield should_stop
    hosts.wait()  # Host 0 may still be saving a checkpoint.
  if number := max(hosts.gather(max(received, default=0))):
    raise Stopped(number)
