"""Checks that a run can be resumed, and builds its training stages and trainer."""

import logging
import math
import shlex
from collections.abc import Callable, Sequence

import jax
from ml_collections import ConfigDict

from sgcap_jax import _targets, training
from sgcap_jax._errors import UserError
from sgcap_jax._pipeline.config import configs, schema
from sgcap_jax._pipeline.config.sections import (
  CaptionerSettings,
  JobSettings,
  TrainSettings,
)
from sgcap_jax._pipeline.runs import lease
from sgcap_jax._pipeline.runs.journal import Journal
from sgcap_jax._pipeline.runs.workdir import CONFIG, PARSER_STAGES, STAGES, Workdir
from sgcap_jax._runtime import tuning
from sgcap_jax.tasks import Captioning, Task

_log = logging.getLogger(__name__)
References = Sequence[Sequence[Sequence[int]]]  # each image's captions, as word ids


def check_same_settings(
  config: ConfigDict, workdir: Workdir, stages: Sequence[str]
) -> None:
  """Raises if `config` differs from the config of the run being resumed.

  Keys flagged `RESUMABLE` and the settings of later training stages may change, and the
  current stage may be extended.
  """
  begun = [stage for stage in stages if workdir.has_checkpoints(stage)]
  later = stages[stages.index(begun[-1]) + 1 :] if begun else ()
  free = tuple(f"train.{stage}." for stage in later)
  lengths = [f"train.{s}.{key}" for s in begun[-1:] for key in ("epochs", "patience")]
  lengths += ["train.max_steps"] if len(begun) == 1 else []
  old = workdir.config()

  def is_longer(key: str) -> bool:
    was, now = (x[key] or (0 if "epochs" in key else math.inf) for x in (old, config))
    return now > was

  differences = configs.differences(old, config)
  if refused := [
    differences[key]
    for key in schema.lacking(schema.Effect.RESUMABLE, differences, config.job)
    if not key.startswith(free) and not (key in lengths and is_longer(key))
  ]:
    raise _start_again(config, workdir, "settings", refused)
  workdir.accepted_edits(config, of_training=True)


def check_same_data(config: ConfigDict, workdir: Workdir, changes: list[str]) -> None:
  if changes:
    raise _start_again(config, workdir, "data", changes)


def _start_again(
  config: ConfigDict, workdir: Workdir, what: str, changes: list[str]
) -> UserError:
  """Makes the error for resuming a run with other settings or data."""
  stored = shlex.quote(f"--config={workdir.path / CONFIG}")
  advice = (
    f"To go on with its own settings, give {stored}. " if what == "settings" else ""
  )
  advice += "To start again, name a new --workdir"
  if "init_from" in config.train and not any(x.startswith("model.") for x in changes):
    flag = shlex.quote(f"--config.train.init_from={workdir.path}")
    advice += f"; {flag} starts it from these weights"
  if what == "data":
    advice += (
      ". `sgcap evaluate` scores the run on these data, in a folder of their own"
    )
  return UserError(
    f"{workdir.path} was trained with other {what}: {'; '.join(changes)}. {advice}."
  )


def make_task(
  train: TrainSettings, stage: str, captioning: Captioning, references: References
) -> Task:
  """Builds a training stage's objective. `references` are captions as word ids."""
  spec, key = train.stages[stage].task, f"train.{stage}.task"
  return _targets.build(spec, key, captioning=captioning, references=references)


def make_stage(
  train: TrainSettings,
  name: str,
  task: Task,
  images: int,
  workdir: Workdir | None = None,
) -> training.Stage:
  """Builds a training stage: its task, optimiser and schedule.

  `train.max_steps` ends the stage early, but does not shorten the learning-rate decay.
  """
  stage = train.stages[name]
  learning_rate = training.learning_rate_schedule(
    math.ceil(images / train.batch_size),
    learning_rate=stage.learning_rate,
    schedule=stage.schedule,
    epochs=stage.epochs,
    warmup_epochs=stage.warmup_epochs,
    warmup_steps=stage.warmup_steps,
    decay=stage.decay,
    decay_every=stage.decay_every,
  )
  plateau = stage.decay_every if stage.schedule == "plateau" else 0
  schedule = training.Schedule(
    stage.epochs,
    train.max_steps,
    stage.validate_every,
    stage.patience,
    plateau,
    stage.decay,
  )
  optimizer = training.make_optimizer(learning_rate, **train.optimizer)
  number = (STAGES if name in STAGES else PARSER_STAGES).index(name)
  seal = workdir.description().seal if workdir else None
  return training.Stage(
    name, task, optimizer, schedule, number, seal.key if seal else None
  )


def make_trainer(
  settings: JobSettings,
  splits: tuple[training.Data, training.Data | None],
  workdir: Workdir,
  journal: Journal,
  parallel: training.Parallel,
  note_step: Callable[[int], object] = lambda step: None,
) -> training.Trainer:
  """Builds a trainer on the training and validation `splits`."""
  train = settings.train
  if keeps_last := workdir.description().keeps == "last":
    _log.warning(
      "With %d validation images, a score cannot tell checkpoints apart. In its place "
      "the last checkpoint is kept, and no stage stops early.",
      len(splits[1] or ()),
    )

  # A language model's step has gigabytes of scratch space, and takes seconds.
  is_large = isinstance(settings, CaptionerSettings) and settings.sources.is_pretrained
  heap = tuning.HeapTrimmer() if is_large and parallel.platform == "cpu" else None

  def on_step(step: int, metrics: object) -> None:
    if heap:
      jax.block_until_ready(metrics)
      heap.after_step()
    lease.check(workdir.path)
    journal.note_step()
    note_step(step)

  return training.Trainer(
    *splits,
    workdir=workdir.path,
    parallel=parallel,
    seed=settings.seed,
    batch_size=train.batch_size,
    validation_batch_size=settings.evaluate.batch_size,
    accumulate=train.accumulate,
    log_every=train.log_every,
    checkpoint_every=train.checkpoint_every,
    profile=train.profile,
    keeps_last=keeps_last,
    resident_features=train.resident_features,
    on_step=on_step,
  )
