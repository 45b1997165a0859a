"""Refuses settings, data and features that trained weights do not fit."""

import math
import shlex
from collections.abc import Sequence

from ml_collections import ConfigDict

from sgcap_jax._errors import UserError
from sgcap_jax._pipeline.config import configs, schema
from sgcap_jax._pipeline.config.sections import Sources
from sgcap_jax._pipeline.runs.workdir import CONFIG, Workdir
from sgcap_jax._pipeline.sources.perception import HASHED_KEYS
from sgcap_jax.data._store import builders


def check_same_settings(
  config: ConfigDict, workdir: Workdir, stages: Sequence[str]
) -> None:
  """Refuses to resume a run with other settings.

  Only resumable keys and stages not yet begun may change, or a stage's length.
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


def check_features(sources: Sources, run: Workdir, graphs_too: bool = False) -> None:
  """Refuses settings that give other regions than a run's, before any is computed.

  The message names the flags that restore the run's own. Graphs may come from another
  source, unless `graphs_too` is set.
  """
  stored, fingerprints = run.sources(), run.fingerprints()
  was: dict[str, object] = {"regions.source": stored.regions.source}
  if sources.regions.source == stored.regions.source:
    for kind in ("regions", "graphs") if graphs_too else ("regions",):
      settings = fingerprints[kind].settings if kind in fingerprints else {}
      was |= {key: value for key, value in settings.items() if "." in key}
    was.pop("graphs.label_map", None)  # It is stored as applied, not as typed.
    if stored.regions.source in ("detr", "rpn", "parser"):
      was["regions.count"] = stored.regions.count
  if sources.uses_graphs != stored.uses_graphs:
    was["graphs.source"] = stored.graphs.source
  data_dir = builders.data_dir(sources.data.dir)
  changed = [
    key
    for key, value in was.items()
    if value
    != (HASHED_KEYS[key](sources, data_dir) if key in HASHED_KEYS else sources[key])
  ]
  has_own_code = any(x.regions.has_own_backbone for x in (sources, stored))
  if "graphs.maker" in changed or ("regions.backbone" in changed and has_own_code):
    what = "source of graphs" if "graphs.maker" in changed else "backbone"
    spec = stored.graphs.maker if "graphs.maker" in changed else stored.regions.network
    raise UserError(
      f"The weights in {run.path} were trained on another {what}, {spec}, or its code "
      "or weights have changed since. Put that one back, or train in a new --workdir."
    )
  if rewritten := [key for key in changed if sources[key] == stored[key]]:
    raise UserError(
      f"The weights in {sources[rewritten[0]]} have changed since {run.path} was "
      f"trained on them. Name the earlier ones with --config.{rewritten[0]}=FILE."
    )
  flags = shlex.join(f"--config.{key}={stored[key]}" for key in changed)
  run.require_inputs(
    {key: stored[key] for key in changed},
    {key: sources[key] for key in changed},
    f"To use them, give {flags}",
  )
