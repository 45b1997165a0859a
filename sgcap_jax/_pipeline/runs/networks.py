"""Builds a captioner's or a parser's networks from their settings."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from sgcap_jax import _targets
from sgcap_jax._errors import UserError
from sgcap_jax._pipeline.config.sections import CaptionerSettings, ParserSettings
from sgcap_jax._pipeline.runs import language_model
from sgcap_jax._pipeline.runs.lexicon import Lexicon
from sgcap_jax._runtime import hardware
from sgcap_jax._text.vocabulary import Vocabulary
from sgcap_jax.models import Captioner, Parser
from sgcap_jax.tasks import Captioning
from sgcap_jax.tasks._detector_parsing import DetectorBackbone, DetectorParsing
from sgcap_jax.tasks._parsing import Parsing
from sgcap_jax.vision import Backbone, _backbones, _owl
from sgcap_jax.vision._proposals import ProposalNetwork


def make_captioning(
  settings: CaptionerSettings,
  lexicon: Lexicon,
  score: Callable[[np.ndarray], float] | None = None,
  platform: str | None = None,
) -> Captioning:
  """Builds a captioner, with the dtype and loop options that suit `platform`.

  `platform` is a JAX backend such as `gpu`, and defaults to the backend in use.
  """
  train, sources = settings.train, settings.sources
  on_cpu = (platform or jax.default_backend()) == "cpu"
  dtype = compute_type(train.dtype, platform, sources.is_pretrained)
  offered: dict[str, object] = dict(
    vocab_size=len(lexicon.words),
    num_labels=len(lexicon.labels),
    steerable=settings.takes_focus,
  )
  frozen = to_words = None
  if sources.is_pretrained:
    offered["base"] = base = language_model.load(sources.regions)
    frozen = language_model.weights(sources.regions, dtype)
    words = Vocabulary(lexicon.words.words, sources.tokenizer())
    to_words = functools.partial(base.tokens.to_words, words)
  skips = on_cpu or sources.is_pretrained
  return Captioning(
    model=_targets.build_instance(settings.model, "model", Captioner, **offered),
    score=score,
    max_length=settings.decode.max_length,
    label_vectors=lexicon.label_vectors(),
    dtype=jnp.dtype(dtype),
    skip_padding=skips if train.skip_padding is None else train.skip_padding,
    unroll=not on_cpu if train.unroll is None else train.unroll,
    frozen=frozen,
    to_words=to_words,
  )


def compute_type(
  dtype: str, platform: str | None = None, is_pretrained: bool = False
) -> str:
  """Returns the dtype for matmuls. `auto` is bfloat16 on an accelerator.

  On a CPU it is float32, but for a pretrained captioner where bfloat16 is faster.
  """
  if dtype != "auto":
    return dtype
  on_cpu = (platform or jax.default_backend()) == "cpu"
  is_faster = hardware.multiplies_bfloat16(platform) if is_pretrained else not on_cpu
  return "bfloat16" if is_faster else "float32"


def reads_pixels(settings: ParserSettings) -> bool:
  return make_parsing(settings, classes=1, predicates=1).finds_objects


def load_backbone(settings: ParserSettings, name: str = "", key: str = "") -> Backbone:
  """Loads a parser's backbone or detector: by default, from where its settings say."""
  name, key = name or settings.network.name, key or settings.network.key
  if settings.detector.weights:
    return DetectorBackbone.of(_owl.load(name, key))
  return _backbones.load(name, key)


def make_parsing(settings: ParserSettings, classes: int, predicates: int) -> Parsing:
  """Builds a scene-graph parser for so many object `classes` and `predicates`.

  The two counts exclude the background class and the "no relation" predicate.
  """
  sizes = dict(num_classes=classes + 1, num_predicates=predicates + 1)
  model = _targets.build_instance(settings.model, "model", Parser, **sizes)
  proposals, side = settings.proposals, settings.regions.image_size
  network = ProposalNetwork(
    sizes=tuple(size / side for size in _numbers("sizes", proposals.sizes)),
    ratios=_numbers("ratios", proposals.ratios),
    width=proposals.width,
    min_side=proposals.min_side / side,
    before_nms=proposals.before_nms,
  )
  if settings.inference["max_objects"] < 2:
    raise UserError("inference.max_objects must be at least 2.")
  if settings.detector.weights and model.reads_pixels:
    return DetectorParsing(model, None, proposals.count, **settings.inference)
  return Parsing(
    model,
    network if model.reads_pixels else None,
    proposals.count,
    **settings.inference,
  )


def _numbers(key: str, text: str) -> tuple[float, ...]:
  try:
    numbers = tuple(map(float, text.split(",")))
  except ValueError:
    numbers = (math.nan,)
  if not all(0 < number < math.inf for number in numbers):
    raise UserError(
      f"proposals.{key} is {text!r}. Write positive numbers, as in '0.5,1,2'."
    )
  return numbers
