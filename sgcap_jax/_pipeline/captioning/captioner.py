"""Builds a captioner from the `model` section, to be run as `train` says."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from sgcap_jax import _targets
from sgcap_jax._errors import UserError
from sgcap_jax._pipeline.runs.lexicon import Lexicon
from sgcap_jax.models import Captioner
from sgcap_jax.tasks import Captioning


def make_model(
  model: ConfigDict,
  lexicon: Lexicon,
  focus: float | None,
  extra_words: int = 0,
  extra_labels: int = 0,
) -> Captioner:
  """`focus` is `train.focus`, for which a model may need weights."""
  built = _targets.build(
    model.to_dict(),
    "model",
    vocab_size=len(lexicon.words) + extra_words,
    num_labels=len(lexicon.labels) + extra_labels,
    steerable=bool(focus),
  )
  if not isinstance(built, Captioner):
    raise UserError("model.target should be a subclass of sgcap_jax.models.Captioner.")
  return built


def make_captioning(
  model: ConfigDict,
  train: ConfigDict,
  lexicon: Lexicon,
  max_length: int,
  score: Callable[[np.ndarray], float] | None = None,
  platform: str | None = None,
) -> Captioning:
  """Settings that are left open suit the `platform`, by default this machine's."""
  on_cpu = (platform or jax.default_backend()) == "cpu"
  return Captioning(
    model=make_model(model, lexicon, train.focus),
    score=score,
    max_length=max_length,
    label_vectors=lexicon.label_vectors(),
    dtype=jnp.dtype(compute_type(train, platform)),
    skip_padding=on_cpu if train.skip_padding is None else train.skip_padding,
    unroll=not on_cpu if train.unroll is None else train.unroll,
  )


def compute_type(train: ConfigDict, platform: str | None = None) -> str:
  """The type of the matmuls' operands. A parser's is always float32."""
  automatic = "float32" if (platform or jax.default_backend()) == "cpu" else "bfloat16"
  return train.get("dtype", "float32").replace("auto", automatic)
