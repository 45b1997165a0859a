"""Loads a config from a file or a workdir, and applies overrides."""

import copy
import difflib
import importlib.resources
import inspect
import json
import os
import pathlib
import re
import runpy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from absl import flags
from etils.epath import Path
from flax import traverse_util
from ml_collections import ConfigDict, config_flags

from sgcap_jax import _targets, defaults
from sgcap_jax._errors import UserError, check_choice
from sgcap_jax._pipeline.config import migrations, schema, trust
from sgcap_jax._pipeline.config.schema import Effect
from sgcap_jax._pipeline.config.sources import Sources
from sgcap_jax._runtime import storage

_DEFAULTS: dict[str, Callable[[], ConfigDict]] = {
  "captioning": defaults.captioning,
  "parsing": defaults.parsing,
}
Settings = Mapping[str, object]  # by dotted key. Text is read as a flag's would be.
# Under these keys stand a target's own arguments, which we cannot know.
_TARGETS = (
  *("model", "parser.model", "data.tokenizer", "regions.network"),
  *("train.cross_entropy.task", "train.self_critical.task"),
)


def from_file(name: str) -> ConfigDict:
  """Runs `FILE.py[:ARGUMENT]`, or reads a run's own `config.json`.

  A shipped config's name works from anywhere.
  """
  if is_stored(name):
    stored = storage.absolute(name)
    return from_stored(storage.read_json(stored), stored, stored.parent)
  file, has_argument, argument = name.partition(".py:")
  path = _find(pathlib.Path(file + ".py" if has_argument else name).expanduser())
  arguments = [argument] if has_argument else []
  try:
    get_config = runpy.run_path(str(path)).get("get_config")
    if get_config is None:
      raise UserError(f"{path} defines no get_config().")
    if arguments and not inspect.signature(get_config).parameters:
      raise UserError(f"{path} takes no argument: leave out ':{argument}'.")
    config = get_config(*arguments)
  except UserError:
    raise
  except Exception as error:  # It is the user's own code.
    raise UserError(f"{path} failed with {type(error).__name__}: {error}") from error
  if not isinstance(config, ConfigDict):
    raise UserError(f"get_config() in {path} should return a ConfigDict.")
  return from_values(config.to_dict())


def is_stored(name: str) -> bool:
  return name.lower().endswith(".json") and ".py:" not in name


def _find(path: pathlib.Path) -> pathlib.Path:
  if path.is_file():
    return path
  shipped = pathlib.Path(__file__).parents[3] / "configs"
  if not (shipped.parent / "pyproject.toml").exists() or not shipped.is_dir():
    shipped = pathlib.Path(str(importlib.resources.files("sgcap_jax") / "_configs"))
  names = sorted(file.name for file in shipped.glob("*.py"))
  if str(path.parent) in (".", "configs") and f"{path.stem}.py" in names:
    return shipped / f"{path.stem}.py"
  raise UserError(f"There is no config {path}. Shipped ones: {', '.join(names)}.")


def from_values(values: Mapping[str, Any]) -> ConfigDict:
  """The defaults with these values over them, so that unset keys keep their types."""
  check_choice("job", job := values.get("job", "captioning"), _DEFAULTS)
  config = _DEFAULTS[job]()
  known = flatten(config.to_dict(), stop_at=_TARGETS)
  for key, value in flatten(values, stop_at=_TARGETS).items():
    _check_known(key, known)
    _set(config, key, value)
  return config


def from_stored(values: Mapping[str, Any], file: Path, folder: Path) -> ConfigDict:
  """Stored settings, which are those of `file` in `folder`, if they are safe to use.

  A key that their release lacked takes that release's behaviour, and not the default.
  """
  with storage.parsing(file):
    flat = migrations.of_config(flatten(values, stop_at=_TARGETS))
    values = traverse_util.unflatten_dict(flat, sep=".")
    try:
      config = from_values(values)
    except UserError as error:
      raise UserError(f"{file}: {error}") from error
  trust.check(config, file, folder)
  trust.drop_unsafe_paths(config, folder)
  return config


def of_parser(sources: Sources, photos: Path | None) -> ConfigDict:
  """The config of the parser that a captioner trains. Its photographs are `photos`."""
  data, place = sources.data, photos and str(photos)
  values = sources.parser.to_dict() | {"job": "parsing", "seed": sources.seed}
  values["data"] |= dict(root=sources.graphs.root or place, photos=place, dir=data.dir)
  values["data"] |= {x: data[x] for x in ("skip_bad", "deep_pixels", "reduce_jpegs")}
  return from_values(values)


def with_keys_of(
  config: ConfigDict, other: ConfigDict, takes: Callable[[str], bool]
) -> ConfigDict:
  """A copy, with the other's values for some keys. A target goes with its arguments."""
  values = flatten(config.to_dict(), stop_at=_TARGETS)
  for key, value in flatten(other.to_dict(), stop_at=_TARGETS).items():
    if takes(f"{key}.target" if key in _TARGETS else key):
      values[key] = value
  return from_values(traverse_util.unflatten_dict(values, sep="."))


def override(config: ConfigDict, settings: Settings) -> ConfigDict:
  """A checked copy with these settings, and with its paths absolute."""
  config = copy.deepcopy(config)
  known = flatten(config.to_dict())
  del known["job"]  # It decides which keys there are.
  texts = {}
  for key, value in settings.items():
    _check_known(key, known)
    if isinstance(value, str | os.PathLike):
      texts[key] = os.fspath(value)
    else:
      _set(config, key, value.item() if isinstance(value, np.generic) else value)
  if texts:
    _parse_into(config, texts)
  if (file := config.data.get("captions")) and config.data.root:
    under_root = storage.absolute(config.data.root) / file
    if not storage.absolute(file).exists() and under_root.exists():
      config.data.captions = str(under_root)
  for key in schema.having(Effect.PATH | Effect.NETWORK, known, config.job):
    is_path = Effect.PATH in schema.lookup(key, config.job).effects
    if not (place := config[key]):
      _set(config, key, None if is_path else place)
    elif is_path or (place != "tiny" and os.path.exists(os.path.expanduser(place))):
      _set(config, key, str(storage.absolute(place)))
  schema.check(flatten(config.to_dict()), flatten(_DEFAULTS[config.job]().to_dict()))
  return config


def _parse_into(config: ConfigDict, texts: Mapping[str, str]) -> None:
  """Sets keys from text, by ml_collections' parser of each one's type."""
  argv = ["sgcap", *(f"--config.{key}={text}" for key, text in texts.items())]
  values = flags.FlagValues()
  config_flags.DEFINE_config_dict(
    "config", config, lock_config=False, flag_values=values, sys_argv=argv
  )
  try:
    values(argv)
  except (flags.Error, TypeError, ValueError) as error:
    raise UserError(str(error)) from error


def flatten(values: Mapping[str, Any], stop_at: Sequence[str] = ()) -> dict[str, Any]:
  """Values by dotted key, with lists for tuples, as JSON will store them."""
  flat = traverse_util.flatten_dict(
    values, is_leaf=lambda path, _: ".".join(path) in stop_at, sep="."
  )
  return {key: list(x) if isinstance(x, tuple) else x for key, x in flat.items()}


def open_keys(config: ConfigDict) -> list[str]:
  """The keys whose values are left to the data."""
  values = flatten(config.to_dict())
  keys = [
    x for x in schema.having(Effect.FITTED, values, config.job) if values[x] is None
  ]
  return keys + ["graphs.source"] * (values.get("graphs.source") == "auto")


def differences(old: ConfigDict, new: ConfigDict) -> dict[str, str]:
  """For each key that differs, how."""
  a, b = flatten(old.to_dict()), flatten(new.to_dict())
  changed = (
    key
    for key in sorted(a | b)
    if a.get(key) != b.get(key)
    and not (pins(key, a.get(key), b.get(key)) or pins(key, b.get(key), a.get(key)))
  )
  return {key: f"{key} was {a.get(key)!r} and is {b.get(key)!r}" for key in changed}


def pins(key: str, value: object, name: object) -> bool:
  """Whether a network's `value` is that `name` on the hub, with a commit added."""
  is_network = key.endswith(("regions.backbone", "detector.weights"))
  return is_network and bool(
    re.fullmatch(rf"{re.escape(str(name))}@[0-9a-f]{{40}}", str(value))
  )


def changes(old: ConfigDict, new: ConfigDict, harmless: Effect) -> list[str]:
  """The `differences` in keys that lack that effect."""
  found = differences(old, new)
  return [found[key] for key in schema.lacking(harmless, found, new.job)]


def check_trainable(config: ConfigDict) -> None:
  """Finds the mistakes in a captioner's or a parser's training that need no data."""
  _targets.resolve(config.model.to_dict(), "model")
  try:
    json.dumps(config.to_dict())
  except TypeError as error:
    raise UserError(
      f"A config may hold only numbers, text and lists: {error}."
    ) from error


def check_can_evaluate(trained: ConfigDict, new: ConfigDict) -> None:
  found = differences(trained, new)
  if refused := [found[key] for key in schema.having(Effect.FIXED, found, new.job)]:
    raise UserError(f"These cannot change after training: {'; '.join(refused)}.")


def sealed(config: ConfigDict) -> dict[str, object]:
  """The settings that give weights their meaning. Classes and files may move."""
  values = flatten(config.to_dict())
  return {key: values[key] for key in schema.having(Effect.SEALED, values, config.job)}


def _set(config: ConfigDict, key: str, value: object) -> None:
  *parents, name = key.split(".")
  try:
    (config[".".join(parents)] if parents else config)[name] = value
  except TypeError as error:
    raise UserError(f"{key} cannot be {value!r}: {error}") from error


def _check_known(key: str, known: Mapping[str, Any]) -> None:
  if key not in known:
    close = difflib.get_close_matches(key, known, 1)
    hint = f"Did you mean {close[0]}?" if close else "docs/configuration.md lists them."
    raise UserError(f"{key} is not a config key. {hint}")
