"""Loads configs from files or workdirs, migrates old ones, and applies overrides."""

import copy
import difflib
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from absl import flags
from etils.epath import Path
from flax import traverse_util
from ml_collections import ConfigDict, config_flags
from ml_collections.config_dict import placeholder

from sgcap_jax import _targets, defaults
from sgcap_jax._errors import UserError, check_choice
from sgcap_jax._pipeline.config import config_files, schema, trust
from sgcap_jax._pipeline.config.schema import Effect
from sgcap_jax._pipeline.config.sections import Sources, is_pretrained
from sgcap_jax._runtime import storage
from sgcap_jax.data._store import digests
from sgcap_jax.vision import _owl

# Older releases saved a `data.version` of 1 or 2 in place of these image settings.
_PIXELS: dict[object, dict[str, object]] = {
  1: {"data.deep_pixels": "full", "data.reduce_jpegs": False},
  2: {"data.deep_pixels": "extremes", "data.reduce_jpegs": True},
}
PIXEL_KEYS = tuple(_PIXELS[1])
# Older releases lacked these keys, and behaved as if they had these values.
_LATER_PARSER_KEYS: dict[str, object] = {
  "data.fold": 0,
  "data.shuffle_photos": False,
  "regions.cache": False,
  "train.proposals.task.border_anchors": False,
  "train.relations.task.as_annotated": False,
  "train.proposals.warmup_steps": 0,
  "train.relations.warmup_steps": 0,
}
_LATER_CAPTIONER_KEYS: dict[str, object] = {
  "data.tokenizer": {"target": "sgcap_jax.tokenizers:PtbTokenizer"},
  "regions.network": {"target": "sgcap_jax.vision:Backbone.load"},
  "graphs.attributes": False,
  "train.focus": 0.0,
  "train.graph_only": 0.0,
  "train.cross_entropy.warmup_steps": 0,
  "train.self_critical.warmup_steps": 0,
  "decode.min_length": 0,
  **{f"parser.{key}": value for key, value in _LATER_PARSER_KEYS.items()},
}


def with_renamed_keys(stored: Mapping[str, object]) -> dict[str, object]:
  """Replaces an old config's `data.version` with the keys that superseded it."""
  settings = dict(stored)
  if "data.version" in settings:
    settings |= _PIXELS[settings.pop("data.version")]
  return settings


_DEFAULTS: dict[str, Callable[[], ConfigDict]] = {
  "captioning": defaults.captioning,
  "parsing": defaults.parsing,
}
# Config overrides, such as {"train.batch_size": 8}. Strings are parsed like flags.
Settings = Mapping[str, object]
# Each of these keys holds a `target` (an import path) and arbitrary arguments for it.
_TARGETS = (
  *("model", "parser.model", "data.tokenizer", "regions.network", "graphs.maker"),
  *("train.cross_entropy.task", "train.self_critical.task"),
)
_UNSET_SWITCHES = ("model.own_graph", "model.one_sentence")


def from_file(name: str) -> ConfigDict:
  """Loads a config from `FILE.py[:ARGUMENT]` or from a run's `config.json`.

  A config that ships with the package can be named from any directory.
  """
  if config_files.is_stored(name):
    stored = storage.absolute(name)
    return from_stored(storage.read_json(stored), stored, stored.parent)
  return from_values(config_files.run(name).to_dict())


def from_values(values: Mapping[str, Any]) -> ConfigDict:
  """Merges nested `values` into the default config, which gives each key its type."""
  check_choice("job", job := values.get("job", "captioning"), _DEFAULTS)
  config = _DEFAULTS[job]()
  known = flatten(config.to_dict(), stop_at=_TARGETS)
  for key, value in flatten(values, stop_at=_TARGETS).items():
    _check_known(key, known)
    _set(config, key, value)
  return config


def from_stored(values: Mapping[str, Any], file: Path, folder: Path) -> ConfigDict:
  """Builds a config from `values` saved in `file`, and rejects untrusted code.

  `folder` is the run's directory. A key added since the file was saved gets the value
  that reproduces the old behaviour, rather than today's default.
  """
  with storage.parsing(file):
    later = _LATER_PARSER_KEYS if values["job"] == "parsing" else _LATER_CAPTIONER_KEYS
    flat = _PIXELS[1] | later | with_renamed_keys(flatten(values, stop_at=_TARGETS))
    values = traverse_util.unflatten_dict(flat, sep=".")
    try:
      config = from_values(values)
    except UserError as error:
      raise UserError(f"{file}: {error}") from error
  trust.check(config, file, folder)
  trust.drop_unsafe_paths(config, folder)
  return config


def for_parser(sources: Sources, photos: Path | None) -> ConfigDict:
  """Returns the config for training a captioner's scene-graph parser on `photos`."""
  data = sources.data
  place = photos and str(photos)
  values = copy.deepcopy({**sources.parser})
  values |= {"job": "parsing", "seed": sources.seed}
  values["data"] |= dict(root=sources.graphs.root or place, photos=place, dir=data.dir)
  values["data"] |= data.pixel_rules._asdict() | {"skip_bad": data.skip_bad}
  return from_values(values)


def with_keys_of(
  config: ConfigDict, other: ConfigDict, takes: Callable[[str], bool]
) -> ConfigDict:
  """Copies `config`, using `other`'s value for each key where `takes(key)` is true.

  Selecting a key such as `model.target` also copies all of that target's arguments.
  """
  values = flatten(config.to_dict(), stop_at=_TARGETS)
  for key, value in flatten(other.to_dict(), stop_at=_TARGETS).items():
    if takes(f"{key}.target" if key in _TARGETS else key):
      values[key] = value
  return from_values(traverse_util.unflatten_dict(values, sep="."))


def override(config: ConfigDict, settings: Settings) -> ConfigDict:
  """Returns a validated copy of `config`, with `settings` set and paths absolute."""
  config = copy.deepcopy(config)
  known = flatten(config.to_dict())
  del known["job"]  # The job cannot change, since it decides which keys exist.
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
  """Sets config keys from strings, which are parsed as command-line flags."""
  for key in texts:
    # An argument of a `target` has no declared type, so None or a list cannot say how
    # to parse its flag. That is read as a Python literal, unless it is a known switch.
    section, _, name = key.rpartition(".")
    if section and config[section].get_type(name) in (type(None), list):
      del config[section][name]
      config[section][name] = placeholder(bool if key in _UNSET_SWITCHES else object)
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
  """Flattens nested dicts to dotted keys, and turns tuples into lists as JSON does."""
  flat = traverse_util.flatten_dict(
    values, is_leaf=lambda path, _: ".".join(path) in stop_at, sep="."
  )
  return {key: list(x) if isinstance(x, tuple) else x for key, x in flat.items()}


def open_keys(config: ConfigDict) -> list[str]:
  """Lists the config keys whose values have yet to be inferred from the data."""
  keys = [key for key, x in values_having(Effect.FITTED, config).items() if x is None]
  return [*keys, "graphs.source"] if config.get("graphs.source") == "auto" else keys


def lacks_prompt(config: ConfigDict) -> bool:
  """Tells whether a pretrained captioner's prompt has yet to be chosen for the data."""
  return config.model.get("prompt") == "" and is_pretrained(config)


def differences(old: ConfigDict, new: ConfigDict) -> dict[str, str]:
  """Maps each key that differs between two configs to a description of the change.

  A pretrained model's `NAME` counts as equal to its `NAME@COMMIT`.
  """
  was, now = flatten(old.to_dict()), flatten(new.to_dict())
  return {
    key: change
    for key, change in digests.changes(was, now).items()
    if not pins(key, was.get(key), now.get(key))
    and not pins(key, now.get(key), was.get(key))
  }


def require_same(
  was: Mapping[str, object], now: Mapping[str, object], subject: str, advice: str
) -> None:
  """Raises if the settings `now` differ from `was`, those used in training.

  The message is the `subject`, then each key with its two values, then the `advice`.
  """
  if changes := digests.changes(was, now):
    raise UserError(f"{subject}: {'; '.join(changes.values())}. {advice}")


def pins(key: str, value: object, name: object) -> bool:
  """Tells whether `key` names a pretrained model and `value` is `name` + `@COMMIT`."""
  is_network = key.endswith(("regions.backbone", "detector.weights"))
  return is_network and bool(
    re.fullmatch(rf"{re.escape(str(name))}@[0-9a-f]{{40}}", str(value))
  )


def is_default_detector(name: str) -> bool:
  """Tells whether `name` is the default of `detector.weights`, at any revision."""
  return name.partition("@")[0] == defaults.captioning().detector.weights


def names_owl(name: str) -> bool:
  """Tells whether `detector.weights` is an OWL-ViT. A known name needs no download."""
  if name.partition("@")[0] == _owl.PUBLISHED:
    return True
  return not is_default_detector(name) and _owl.is_owl(name, "detector.weights")


def changes(old: ConfigDict, new: ConfigDict, harmless: Effect) -> list[str]:
  """Describes the keys that differ, except those with the `Effect` flag `harmless`."""
  described = differences(old, new)
  return [described[key] for key in schema.lacking(harmless, described, new.job)]


def check_trainable(config: ConfigDict) -> None:
  """Raises if the model cannot be imported or the config cannot be saved as JSON."""
  _targets.resolve(config.model.to_dict(), "model")
  try:
    json.dumps(config.to_dict())
  except TypeError as error:
    raise UserError(
      f"A config may hold only numbers, text and lists: {error}."
    ) from error


def check_can_evaluate(trained: ConfigDict, new: ConfigDict) -> None:
  was, now = (values_having(Effect.FIXED, config) for config in (trained, new))
  subject = "These cannot change after training"
  require_same(was, now, subject, "Leave them as they were.")


def values_having(effect: Effect, config: ConfigDict) -> dict[str, object]:
  """Returns the config's values whose keys carry the flag `effect`, by dotted key."""
  values = flatten(config.to_dict())
  return {key: values[key] for key in schema.having(effect, values, config.job)}


def sealed(config: ConfigDict) -> dict[str, object]:
  """Returns the settings that must not change once weights are trained with them."""
  return values_having(Effect.SEALED, config)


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
