"""The whole job: prepare, cross-entropy, self-critical, evaluate."""

import json
import logging
import math
from pathlib import Path

import jax
from ml_collections import ConfigDict

from sgcap_jax import _targets
from sgcap_jax._data.records import SPLITS
from sgcap_jax._errors import UserError
from sgcap_jax._pipeline import configs, evaluate, transfer
from sgcap_jax._pipeline.assembly import Assembly, examples
from sgcap_jax._pipeline.lexicon import Lexicon
from sgcap_jax._pipeline.prepare import Prepared, prepare
from sgcap_jax._pipeline.workdir import STAGES, Workdir
from sgcap_jax._training import logs, loop, optimizers
from sgcap_jax._training.parallel import Parallel
from sgcap_jax.metrics import _coco

_log = logging.getLogger(__name__)

# Keys that a started run may change. Paths are among them: the files' contents count.
_HARMLESS = (
  *("data.root", "data.captions", "data.dir", "graphs.files", "vectors.file"),
  *("regions.backbone", "train.init_from", "train.log_every", "train.checkpoint_every"),
  *("train.parallel", "train.accumulate", "train.skip_padding", "decode.", "evaluate."),
)


def run(
  config: ConfigDict, workdir: Workdir, parallel: Parallel | None = None
) -> evaluate.Results:
  """Does whatever is left to do, and returns the test results."""
  parallel = parallel or Parallel(config.train.parallel)
  _check_before_preparing(config, workdir, len(parallel.devices))
  optimizer = optimizers.make_optimizer(**config.train.optimizer)
  prepared = prepare(config)
  sizes = [len(examples(prepared, split)) for split in SPLITS]
  _log.info("Images: %d to train on, %d to validate, %d to test.", *sizes)
  assembly = Assembly(config, prepared, _open(workdir, config, prepared))

  train = assembly.batches("train")
  trainer = loop.Trainer(
    workdir=workdir.path,
    parallel=parallel,
    optimizer=optimizer,
    train=train,
    validation=assembly.batches("val"),
    seed=config.seed,
    batch_size=config.train.batch_size,
    validation_batch_size=config.evaluate.batch_size,
    accumulate=config.train.accumulate,
    log_every=config.train.log_every,
    checkpoint_every=config.train.checkpoint_every,
  )
  # All the tasks are built now, so that a mistake in a later one shows at once.
  stages = [
    loop.Stage(number, name, assembly.task(name), plan, workdir.checkpoints(name))
    for number, name in enumerate(STAGES)
    if (plan := plan_of(config, name, len(train))).steps
  ]
  for position, stage in enumerate(stages):
    earlier = [other.name for other in stages[:position]]
    if workdir.has_checkpoints(stage.name):
      params = jax.eval_shape(lambda: transfer.random_params(assembly))
    elif earlier:
      params = workdir.params(workdir.best(earlier), parallel.replicated)
    else:
      params = transfer.first_params(assembly, parallel.replicated)
    trainer.run(stage, params)

  evaluate.decode_and_score(assembly, workdir, "val", parallel)
  return evaluate.decode_and_score(assembly, workdir, "test", parallel)


def plan_of(config: ConfigDict, stage: str, images: int) -> optimizers.Plan:
  settings = {key: value for key, value in config.train[stage].items() if key != "task"}
  steps_per_epoch = math.ceil(images / config.train.batch_size)
  return optimizers.Plan(steps_per_epoch, config.train.max_steps, **settings)


def _check_before_preparing(config: ConfigDict, workdir: Workdir, devices: int) -> None:
  """Preparing can take hours, so everything that can be checked without it is."""
  train = config.train
  if train.batch_size % (pieces := devices * train.accumulate):
    raise UserError(
      f"train.batch_size={train.batch_size} does not divide among {devices} devices "
      f"with train.accumulate={train.accumulate}. Use a multiple of {pieces}."
    )
  if not sum(plan_of(config, stage, images=1).steps for stage in STAGES):
    raise UserError("Both stages have 0 epochs. Give one of them some.")
  _coco.metric_names(config.evaluate.metrics.split(","))
  _targets.resolve(config.model.to_dict(), "model")
  for stage in STAGES:
    _targets.resolve(train[stage].task.to_dict(), f"train.{stage}.task")
  try:
    json.dumps(config.to_dict())
  except TypeError as error:
    raise UserError(
      f"A config may hold only numbers, text and lists: {error}."
    ) from error

  workdir.check_is_ours()
  if workdir.is_started():
    waiting = STAGES[1:] if not workdir.has_checkpoints(STAGES[1]) else ()
    harmless = (*_HARMLESS, *(f"train.{stage}." for stage in waiting))
    changes = configs.differences(workdir.config(), config)
    if refused := [how for key, how in changes.items() if not key.startswith(harmless)]:
      raise _start_again(workdir, "settings", refused)
  elif train.init_from:
    parent = Workdir(Path(train.init_from))
    parent.config()
    parent.best()


def _open(workdir: Workdir, config: ConfigDict, prepared: Prepared) -> Lexicon:
  """Starts the workdir, or checks that it belongs to these data."""
  if workdir.is_started():
    if changes := workdir.data_changes(prepared.recipes):
      raise _start_again(workdir, "data", changes)
    workdir.describe(config, prepared.recipes)
    return workdir.lexicon()
  if parent := config.train.init_from:
    Workdir(Path(parent)).check_same_features(prepared.recipes)
  lexicon = Lexicon.fit(prepared.splits["train"], config)
  workdir.describe(config, prepared.recipes)
  lexicon.save(workdir.path)
  (workdir.path / logs.METRICS).unlink(missing_ok=True)
  return lexicon


def _start_again(workdir: Workdir, what: str, changes: list[str]) -> UserError:
  return UserError(
    f"{workdir.path} was trained with other {what}: {'; '.join(changes)}. Name a new "
    f"--workdir; --config.train.init_from={workdir.path} starts it from these weights."
  )
