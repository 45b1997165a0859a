"""What the jobs that train share: from a config to the loop, and the checks before."""

import json
import math
from collections.abc import Mapping, Sequence

from ml_collections import ConfigDict

from sgcap_jax import _targets
from sgcap_jax._data.recipes import Recipe
from sgcap_jax._errors import UserError
from sgcap_jax._pipeline import configs
from sgcap_jax._pipeline.workdir import Workdir
from sgcap_jax._training import loop, optimizers
from sgcap_jax._training.feeding import Data
from sgcap_jax._training.parallel import Parallel

# Keys that leave the weights as they would be.
HARMLESS = (
  *configs.INPUTS,
  *configs.NETWORKS,
  *("train.log_every", "train.checkpoint_every", "train.parallel", "train.accumulate"),
  *("data.download", "evaluate."),
)


def plan_of(config: ConfigDict, stage: str, images: int) -> optimizers.Plan:
  settings = {key: value for key, value in config.train[stage].items() if key != "task"}
  steps_per_epoch = math.ceil(images / config.train.batch_size)
  return optimizers.Plan(steps_per_epoch, config.train.max_steps, **settings)


def make_trainer(
  config: ConfigDict,
  workdir: Workdir,
  parallel: Parallel,
  train: Data,
  validation: Data,
) -> loop.Trainer:
  return loop.Trainer(
    workdir=workdir.path,
    parallel=parallel,
    optimizer=optimizers.make_optimizer(**config.train.optimizer),
    train=train,
    validation=validation,
    seed=config.seed,
    batch_size=config.train.batch_size,
    validation_batch_size=config.evaluate.batch_size,
    accumulate=config.train.accumulate,
    log_every=config.train.log_every,
    checkpoint_every=config.train.checkpoint_every,
    resident_features=config.train.get("resident_features"),
  )


def check_config(config: ConfigDict, stages: Sequence[str], devices: int) -> None:
  train = config.train
  if train.batch_size % (pieces := devices * train.accumulate):
    raise UserError(
      f"train.batch_size={train.batch_size} does not divide among {devices} devices "
      f"with train.accumulate={train.accumulate}. Use a multiple of {pieces}."
    )
  optimizers.make_optimizer(**train.optimizer)
  for stage in stages:
    plan_of(config, stage, images=1)
  _targets.resolve(config.model.to_dict(), "model")
  try:
    json.dumps(config.to_dict())
  except TypeError as error:
    raise UserError(
      f"A config may hold only numbers, text and lists: {error}."
    ) from error


def check_same_settings(
  config: ConfigDict, workdir: Workdir, stages: Sequence[str], harmless: Sequence[str]
) -> None:
  """A started run may change harmless keys and later stages, and lengthen its own."""
  begun = [stage for stage in stages if workdir.has_checkpoints(stage)]
  later = stages[stages.index(begun[-1]) + 1 :] if begun else ()
  free = (*HARMLESS, *(f"parser.{key}" for key in HARMLESS), *harmless)
  free += tuple(f"train.{stage}." for stage in later)
  lengths = [f"train.{s}.{key}" for s in begun[-1:] for key in ("epochs", "patience")]
  lengths += ["train.max_steps"] if len(begun) == 1 else []
  old = workdir.config()

  def is_longer(key: str) -> bool:
    was, now = (x[key] or (0 if "epochs" in key else math.inf) for x in (old, config))
    return now > was

  if refused := [
    how
    for key, how in configs.differences(old, config).items()
    if not key.startswith(free) and not (key in lengths and is_longer(key))
  ]:
    raise _start_again(config, workdir, "settings", refused)


def check_same_data(
  config: ConfigDict, workdir: Workdir, recipes: Mapping[str, Recipe]
) -> None:
  if changes := workdir.data_changes(recipes):
    raise _start_again(config, workdir, "data", changes)


def _start_again(
  config: ConfigDict, workdir: Workdir, what: str, changes: list[str]
) -> UserError:
  hint = f"; --config.train.init_from={workdir.path} starts it from these weights"
  return UserError(
    f"{workdir.path} was trained with other {what}: {'; '.join(changes)}. Name a new "
    f"--workdir{hint if 'init_from' in config.train else ''}."
  )
