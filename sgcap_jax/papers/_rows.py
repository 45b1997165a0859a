"""A table's rows, each as a preset with the settings that apply to it."""

from collections.abc import Iterable
from typing import NamedTuple

from ml_collections import ConfigDict

from sgcap_jax import defaults, experiment
from sgcap_jax._errors import UserError, check_choice
from sgcap_jax._pipeline.config import configs
from sgcap_jax._pipeline.config.configs import Settings
from sgcap_jax.papers._published import Table


class Row(NamedTuple):
  name: str
  preset: str
  settings: Settings
  config: ConfigDict
  departures: list[str]  # from the preset


def plan(table: Table, names: Iterable[str], settings: Settings) -> list[Row]:
  """Checks every row before the first one runs."""
  if "seed" in settings:
    raise UserError("A table takes no `seed`. Name its seeds with --seeds or `seeds=`.")
  rows, unused = [], set(settings)
  for name in dict.fromkeys(map(str.strip, names)):
    check_choice("The row", name, table.rows)
    preset = f"configs/{table.config}.py:{name},{table.data}"
    original = experiment.load_config(preset)
    own = {key: value for key, value in settings.items() if _applies(key, original)}
    config = experiment.load_config(original, own)
    changed = experiment.differences(original, config)
    rows.append(
      Row(name, preset, own, config, [f"{k} is {config[k]}" for k in changed])
    )
    unused -= set(own)
  for key in sorted(unused):
    if not _has(defaults.captioning(), key):
      raise UserError(f"{key} is not a config key of any row of this table.")
  return rows


def _has(config: ConfigDict, key: str) -> bool:
  return key in configs.flatten(config.to_dict())


def _applies(key: str, preset: ConfigDict) -> bool:
  """A row keeps its own kinds of input, so that one command serves a whole table."""
  if key in ("regions.source", "regions.files"):
    return preset.regions.source != "none"
  if key in ("graphs.source", "graphs.objects"):
    return preset.graphs.source == "parser"
  if key == "graphs.files":
    return preset.graphs.source == "files"
  if key == "train.self_critical.epochs":
    return preset.train.self_critical.epochs > 0
  return _has(preset, key)
