"""The whole job: prepare, cross-entropy, self-critical, evaluate."""

import logging
from typing import Any

import jax
from etils.epath import Path
from ml_collections import ConfigDict

from sgcap_jax import _hosts, _targets
from sgcap_jax._data.records import SPLITS
from sgcap_jax._errors import UserError
from sgcap_jax._pipeline import evaluate, fitting, resuming, training, transfer
from sgcap_jax._pipeline.assembly import Assembly, examples
from sgcap_jax._pipeline.ensembles import Members
from sgcap_jax._pipeline.lexicon import Lexicon
from sgcap_jax._pipeline.prepare import Prepared, prepare
from sgcap_jax._pipeline.workdir import STAGES, Workdir
from sgcap_jax._training import logs, loop
from sgcap_jax._training.parallel import Parallel

_log = logging.getLogger(__name__)

# Keys that a started run may change, beside those that any may.
_HARMLESS = (
  "train.init_from",
  "train.round_batch_size",
  "train.skip_padding",
  "train.unroll",
  "train.resident_features",
  "decode.",
)


def run(
  config: ConfigDict, workdir: Workdir, parallel: Parallel | None = None
) -> evaluate.Results:
  """Does whatever is left to do, and returns the test results."""
  parallel = parallel or Parallel(config.train.parallel)
  devices, platform = len(parallel.devices), parallel.platform
  config = fitting.for_devices(fitting.fitted(config), devices, platform)
  _check_before_preparing(config, workdir, devices)
  prepared = prepare(config, workdir)
  sizes = [len(examples(prepared, split)) for split in SPLITS]
  _log.info("Images: %d to train on, %d to validate, %d to test.", *sizes)
  _hosts.on_leader(lambda: _open(workdir, config, prepared))
  assembly = Assembly(config, prepared, workdir.lexicon())

  train = assembly.batches("train")
  validation = assembly.batches("val")
  trainer = training.make_trainer(config, workdir, parallel, train, validation)
  # All the tasks are built now, so that a mistake in a later one shows at once.
  stages = [
    loop.Stage(number, name, assembly.task(name), plan, workdir.checkpoints(name))
    for number, name in enumerate(STAGES)
    if (plan := training.plan_of(config, name, len(train))).steps
  ]
  for position, stage in enumerate(stages):
    earlier = [other.name for other in stages[:position]]
    trainer.run(stage, _first_params(assembly, workdir, stage.name, earlier))

  members = Members(workdir)
  evaluate.decode_and_score(assembly, members, "val", parallel)
  return evaluate.decode_and_score(assembly, members, "test", parallel)


def _first_params(
  assembly: Assembly, workdir: Workdir, stage: str, earlier: list[str]
) -> Any:
  """What a stage starts from; only the shapes, if it will resume."""
  if workdir.has_checkpoints(stage):
    return jax.eval_shape(lambda: transfer.random_params(assembly))
  if earlier:
    return workdir.params(workdir.best(earlier))
  return transfer.first_params(assembly)


def _check_before_preparing(config: ConfigDict, workdir: Workdir, devices: int) -> None:
  """Preparing can take hours, so everything that can be checked without it is."""
  train = config.train
  training.check_config(config, STAGES, devices)
  if not sum(training.plan_of(config, stage, images=1).steps for stage in STAGES):
    raise UserError("Both stages have 0 epochs. Give one of them some.")
  evaluate.check_settings(config)
  for stage in STAGES:
    _targets.resolve(train[stage].task.to_dict(), f"train.{stage}.task")

  if workdir.is_started():
    resuming.check_same_settings(config, workdir, STAGES, _HARMLESS)
  elif train.init_from:
    parent = Workdir(Path(train.init_from))
    if parent.config().job != config.job:
      raise UserError(
        f"train.init_from: {parent.path} holds a parser, not a captioner."
      )
    parent.best()


def _open(workdir: Workdir, config: ConfigDict, prepared: Prepared) -> None:
  """Starts the workdir, or checks that it belongs to these data."""
  if workdir.is_started():
    resuming.check_same_data(config, workdir, prepared.recipes)
    workdir.describe(config, prepared.recipes)
    return
  if parent := config.train.init_from:
    Workdir(Path(parent)).check_same_features(prepared.recipes)
  lexicon = Lexicon.fit(prepared.splits, config)
  workdir.describe(config, prepared.recipes)
  lexicon.save(workdir.path)
  if prepared.parser:
    prepared.parser.save(workdir.parser)
  (workdir.path / logs.METRICS).unlink(missing_ok=True)
