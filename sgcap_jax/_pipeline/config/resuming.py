"""What a run that has started may change, and what it may not."""

import math
import shlex
from collections.abc import Sequence

from ml_collections import ConfigDict

from sgcap_jax._errors import UserError
from sgcap_jax._pipeline.config import configs, schema
from sgcap_jax._pipeline.runs.workdir import CONFIG, Workdir


def check_same_settings(
  config: ConfigDict, workdir: Workdir, stages: Sequence[str]
) -> None:
  """A started run may change resumable keys and later stages, and lengthen its own."""
  begun = [stage for stage in stages if workdir.has_checkpoints(stage)]
  later = stages[stages.index(begun[-1]) + 1 :] if begun else ()
  free = tuple(f"train.{stage}." for stage in later)
  lengths = [f"train.{s}.{key}" for s in begun[-1:] for key in ("epochs", "patience")]
  lengths += ["train.max_steps"] if len(begun) == 1 else []
  old = workdir.config()

  def is_longer(key: str) -> bool:
    was, now = (x[key] or (0 if "epochs" in key else math.inf) for x in (old, config))
    return now > was

  found = configs.differences(old, config)
  if refused := [
    found[key]
    for key in schema.lacking(schema.Effect.RESUMABLE, found, config.job)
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
  own = shlex.quote(f"--config={workdir.path / CONFIG}")
  advice = f"To go on with its own settings, give {own}. " * (what == "settings")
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
