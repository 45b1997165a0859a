"""Gives the settings that an earlier release stored the keys of this one."""

from collections.abc import Mapping

Settings = dict[str, object]  # by dotted key
# By the `data.version` of workdir formats 1 and 2.
_PIXELS: dict[object, Settings] = {
  1: {"data.deep_pixels": "full", "data.reduce_jpegs": False},
  2: {"data.deep_pixels": "extremes", "data.reduce_jpegs": True},
}
PIXEL_KEYS = tuple(_PIXELS[1])
# Keys that a release lacked, with the values that act as it did.
_LATER_PARSER_KEYS: Settings = {
  "data.fold": 0,
  "data.shuffle_photos": False,
  "regions.cache": False,
  "train.proposals.task.border_anchors": False,
  "train.proposals.warmup_steps": 0,
  "train.relations.warmup_steps": 0,
}
_LATER_CAPTIONER_KEYS: Settings = {
  "data.tokenizer": {"target": "sgcap_jax.tokenizers:PtbTokenizer"},
  "regions.network": {"target": "sgcap_jax.vision:Backbone.load"},
  "graphs.attributes": False,
  "train.focus": 0.0,
  "train.cross_entropy.warmup_steps": 0,
  "train.self_critical.warmup_steps": 0,
  "decode.min_length": 0,
  **{f"parser.{key}": value for key, value in _LATER_PARSER_KEYS.items()},
}


def of_config(stored: Mapping[str, object]) -> Settings:
  """A whole stored config, in which a target and its arguments are one value."""
  is_parser = stored["job"] == "parsing"
  later = _LATER_PARSER_KEYS if is_parser else _LATER_CAPTIONER_KEYS
  return _PIXELS[1] | later | renamed(stored)


def renamed(stored: Mapping[str, object]) -> Settings:
  """Any stored settings, with today's keys in place of those that are gone."""
  settings = dict(stored)
  if "data.version" in settings:
    settings |= _PIXELS[settings.pop("data.version")]
  return settings
