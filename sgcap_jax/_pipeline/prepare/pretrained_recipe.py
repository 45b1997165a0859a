"""Chooses a pretrained captioner's prompt, lengths and schedule, to suit the data."""

import math
from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict

from sgcap_jax._pipeline.config import configs, schema
from sgcap_jax._pipeline.config.sections import Sources
from sgcap_jax._pipeline.runs import language_model
from sgcap_jax._text.subwords import FOCUS_TOKENS
from sgcap_jax.models._pretrained import PROMPT

# docs/results.md says how these were chosen.
_PROMPT_FOR_PARAGRAPHS, _LONGEST_SHORT = "Describe this image in detail.", 40
UNTRAINED_MODEL = dict(
  prompt=PROMPT, first_words="A An Two Three Several", one_sentence=True
)
_SWITCHES = ("own_graph", "one_sentence")
_UNTRAINED_LENGTH, _SHORTEST_SENTENCE = 48, 8
_LEARNING_RATE, _BEAMS, _UNTRAINED_BEAMS = 5e-4, 5, 3
# Cross-entropy has one epoch if that is so many steps. Otherwise it has two, or as many
# as give the fewest steps.
_LONG_EPOCH, _FEWEST_STEPS, _MOST_EPOCHS = 200, 40, 10
_STEPS_BETWEEN_VALIDATIONS = 500
_SELF_CRITICAL_EPOCH = 1000  # With shorter epochs, that stage was seen to gain nothing.
# Captions are learned whole, unless they are this much longer than 99% of the others.
_USUAL, _SLACK = 0.99, 1.25
# A step on so many tokens of captions, five for each image, fits in 8 or 16 GB.
_TOKENS_ON_A_CPU, _TOKENS_ON_AN_ACCELERATOR, _CAPTIONS = 2048, 6144, 5
_MOST_COUNTED = 20_000  # The lengths are those of a sample of so many captions.


def fit_untrained(config: ConfigDict) -> None:
  """Fills in the open keys of a captioner that has no training image."""
  if configs.lacks_prompt(config):
    unset = (key for key in UNTRAINED_MODEL if config.model.get(key) in (None, ""))
    config.model.update({key: UNTRAINED_MODEL[key] for key in unset})
  _turn_off_unset(config.model)
  if config.graphs.source == "auto":
    config.graphs.source = "none"
  values = {
    "data.max_length": _UNTRAINED_LENGTH,
    "decode.max_length": _UNTRAINED_LENGTH,
    "decode.beam_size": _UNTRAINED_BEAMS,
    "decode.min_length": _SHORTEST_SENTENCE if config.model.get("one_sentence") else 1,
    "train.focus": 0.0,
    "train.cross_entropy.epochs": 0,
    "train.self_critical.epochs": 0,
    "train.cross_entropy.learning_rate": _LEARNING_RATE,
    "train.cross_entropy.validate_every": 1,
  }
  config.update_from_flattened_dict(
    {key: x for key, x in values.items() if config[key] is None}
  )


def fit(config: ConfigDict, images: int, captions: Sequence[str]) -> None:
  """Fills in the open keys, for so many training images and captions like these."""
  tokens = language_model.load(Sources.of(config).regions).tokens
  sample = captions[:: 1 + len(captions) // _MOST_COUNTED]
  lengths = [len(tokens.encode(caption)) + 1 for caption in sample] or [1]
  is_short = np.median(lengths) <= _LONGEST_SHORT
  if config.decode.beam_size is None:  # Each beam of a paragraph has a large cache.
    config.decode.beam_size = _BEAMS if is_short else 1
  if configs.lacks_prompt(config):
    config.model.prompt = PROMPT if is_short else _PROMPT_FOR_PARAGRAPHS
    if config.model.get("own_graph") is None:  # The user's own graphs are to be read.
      config.model.own_graph = config.graphs.source in ("files", "own")
  _turn_off_unset(config.model)
  if config.data.max_length is None:
    usual = np.quantile(lengths, _USUAL, method="higher")
    config.data.max_length = min(max(lengths), int(_SLACK * usual), schema.MAX_TOKENS)
  if config.decode.max_length is None:
    longest = max(config.data.max_length + 8, int(_SLACK * config.data.max_length))
    config.decode.max_length = min(longest, schema.MAX_TOKENS)

  stage = config.train.cross_entropy
  steps = max(1, math.ceil(images / config.train.batch_size))
  if stage.learning_rate is None:
    stage.learning_rate = _LEARNING_RATE
  if stage.epochs is None:
    least = 1 if steps >= _LONG_EPOCH else 2
    stage.epochs = min(max(least, math.ceil(_FEWEST_STEPS / steps)), _MOST_EPOCHS)
  if config.train.self_critical.epochs is None:
    config.train.self_critical.epochs = 0.5 if steps >= _SELF_CRITICAL_EPOCH else 0
  if stage.validate_every is None:
    # A validation costs as much as many steps, so a short stage has one, at its end.
    stage.validate_every = math.ceil(_STEPS_BETWEEN_VALIDATIONS / steps)


def _turn_off_unset(model: ConfigDict) -> None:
  model.update({key: False for key in _SWITCHES if model.get(key, False) is None})


def fewest_pieces(config: ConfigDict, images: int, platform: str) -> int:
  """Returns how many pieces a device's `images` need, for a step to fit in memory."""
  length = (config.data.max_length or _UNTRAINED_LENGTH) + FOCUS_TOKENS
  most = _TOKENS_ON_A_CPU if platform == "cpu" else _TOKENS_ON_AN_ACCELERATOR
  return math.ceil(images / max(1, most // (_CAPTIONS * length)))
