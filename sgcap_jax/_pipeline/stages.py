"""Builds the stages and the trainer that a config's `train` section describes."""

import logging
import math
from collections.abc import Callable, Sequence

from sgcap_jax import _targets, training
from sgcap_jax._pipeline.config.sections import TrainSettings
from sgcap_jax._pipeline.runs import lease
from sgcap_jax._pipeline.runs.journal import Journal
from sgcap_jax._pipeline.runs.workdir import PARSER_STAGES, STAGES, Workdir
from sgcap_jax.tasks import Captioning, Task

_log = logging.getLogger(__name__)
_FEWEST_TO_CHOOSE = 10  # validation images
References = Sequence[Sequence[Sequence[int]]]  # each image's captions, as word ids


def checkpoint_to_keep(validation_images: int) -> str:
  """Chooses `best`, or `last` if too few images validate for a score to be trusted."""
  return "best" if validation_images >= _FEWEST_TO_CHOOSE else "last"


def make_task(
  train: TrainSettings, stage: str, captioning: Captioning, references: References
) -> Task:
  """Builds a captioner's task. `references` are the training captions' word ids."""
  spec, key = train.stages[stage].task, f"train.{stage}.task"
  return _targets.build(spec, key, captioning=captioning, references=references)


def make_stage(
  train: TrainSettings,
  name: str,
  task: Task,
  images: int,
  workdir: Workdir | None = None,
) -> training.Stage:
  """Builds a stage. `max_steps` stops it early, without shortening its schedule."""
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
  train: TrainSettings,
  splits: tuple[training.Data, training.Data | None],
  workdir: Workdir,
  journal: Journal,
  *,
  seed: int,
  validation_batch_size: int,
  parallel: training.Parallel,
  note_step: Callable[[int], object] = lambda step: None,
) -> training.Trainer:
  """Builds a trainer on the training and validation `splits`."""
  if keeps_last := workdir.description().keeps == "last":
    _log.warning(
      "With %d validation images, a score cannot tell checkpoints apart. In its place "
      "the last checkpoint is kept, and no stage stops early.",
      len(splits[1] or ()),
    )

  def on_step(step: int, metrics: object) -> None:
    lease.check(workdir.path)
    journal.note_step()
    note_step(step)

  return training.Trainer(
    *splits,
    workdir=workdir.path,
    parallel=parallel,
    seed=seed,
    batch_size=train.batch_size,
    validation_batch_size=validation_batch_size,
    accumulate=train.accumulate,
    log_every=train.log_every,
    checkpoint_every=train.checkpoint_every,
    profile=train.profile,
    keeps_last=keeps_last,
    resident_features=train.resident_features,
    on_step=on_step,
  )
