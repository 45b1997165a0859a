"""Loads the language model and the tokens of the SmolVLM in `regions.backbone`."""

import contextlib
import functools
from collections.abc import Iterator

import jax.numpy as jnp
from etils.epath import Path

from sgcap_jax._errors import UserError
from sgcap_jax._pipeline.config.sections import RegionSettings, Sources
from sgcap_jax._pytrees import Params
from sgcap_jax._runtime import storage
from sgcap_jax._text.subwords import Subwords
from sgcap_jax._text.vocabulary import Vocabulary
from sgcap_jax.models import _llama
from sgcap_jax.models._pretrained import LanguageModel
from sgcap_jax.vision import _smolvlm, _vit, _weights

_KEY = "regions.backbone"
_EXPECTED = f"a SmolVLM in the layout of {_smolvlm.PUBLISHED}"


def tokens_of(sources: Sources, words: Vocabulary) -> Vocabulary:
  """Returns what a run's model writes: its base's sub-words, or else these `words`."""
  if sources.is_pretrained:
    return load(sources.regions).tokens
  return Vocabulary(words.words, sources.tokenizer())


def load(regions: RegionSettings) -> LanguageModel:
  """Reads the model's sizes and tokens, without its weights."""
  if regions.source != "grid" or regions.has_own_backbone:
    raise UserError(
      "A pretrained captioner reads the tokens of its own tower. Leave "
      "regions.source=grid and regions.network as they are in configs/pretrained.py."
    )
  config = _weights.find(regions.backbone, _KEY, _vit.FILES[0])
  with _parsing(config):
    if storage.read_json(config).get("model_type") not in _vit.SMOLVLM_TYPES:
      raise UserError(
        f"{_KEY} is {regions.backbone}, but a pretrained captioner needs {_EXPECTED}."
      )
  # The weights are found first, since the other files then come from their commit.
  _, config, tokenizer = (
    _weights.find(regions.backbone, _KEY, file)
    for file in (_weights.WEIGHTS, _vit.FILES[0], _smolvlm.TOKENIZER)
  )
  return _load(config, tokenizer, _weights.versions(config, tokenizer))


def weights(regions: RegionSettings, dtype: str) -> Params:
  """Reads the language model's weights, with its matrices in `dtype`."""
  file = _weights.find(regions.backbone, _KEY)
  return _read_weights(file, load(regions).sizes, dtype, _weights.versions(file))


@functools.lru_cache(1)
def _load(config: Path, tokenizer: Path, _: tuple[int, ...]) -> LanguageModel:
  with _parsing(config):
    settings = storage.read_json(config)["text_config"]
    sizes, size = _llama.Sizes.read(settings), settings["vocab_size"]
  with _parsing(tokenizer):
    return LanguageModel(sizes, Subwords(tokenizer.read_text(), size))


@functools.lru_cache(1)
def _read_weights(
  file: Path, sizes: _llama.Sizes, dtype: str, _: tuple[int, ...]
) -> Params:
  with _weights.reading(file, _KEY, _EXPECTED) as tensors:
    return _llama.from_torch(tensors, sizes, jnp.dtype(dtype))


@contextlib.contextmanager
def _parsing(file: Path) -> Iterator[None]:
  try:
    yield
  except UserError:
    raise
  except Exception as error:  # The `tokenizers` library raises a plain Exception.
    raise UserError(f"{_KEY}: {file} is not that of {_EXPECTED} ({error}).") from error
