"""Fills in the config keys that are inferred from the data or the devices."""

import collections
import copy
import logging
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from sgcap_jax import defaults
from sgcap_jax._errors import UserError
from sgcap_jax._pipeline.config import configs, schema
from sgcap_jax._pipeline.config.sections import DTYPE_KEY, Sources, is_pretrained
from sgcap_jax._pipeline.prepare import pretrained_recipe
from sgcap_jax._pipeline.runs import language_model
from sgcap_jax._pipeline.runs.exports import model_in
from sgcap_jax._runtime import hardware, hosts
from sgcap_jax.data._graphs import retrieval
from sgcap_jax.vision import _owl

if TYPE_CHECKING:
  from sgcap_jax._pipeline.prepare.importing import Importer

_log = logging.getLogger(__name__)
_FOCUS = 0.3  # the share of training captions that are paired with a focus phrase
_GRAPH_ONLY = 0.15  # the share of training images whose regions are hidden
# These are each detector's own image size, and the one for `detector.quick`.
_DETR_SIZES, _OWL_SIZES = (640, 320), (768, 448)
# To be kept, an object needs the score `_SURE` if graphs.source is `grounded`, and
# `_LIKELY` otherwise.
_SURE, _LIKELY = 0.67, 0.5
_STATED = 0.1  # An object that the photograph's own caption states needs only this.
_FREE_WITHOUT_A_RUN = (
  *("model.prompt", "model.first_words", "model.one_sentence"),
  *("detector.image_size", "detector.threshold"),
)
_CROSS_ENTROPY = "sgcap_jax.tasks:CrossEntropy"
_MIN_LENGTH = "decode.min_length"
_MOST_UNKNOWN = 0.02  # the share of the training words that may become <unk>
_HIGHEST_MIN_COUNT = 5
_FEW_CAPTIONS = 200  # With fewer captions than this, every word is kept.
_UNCUT = 0.99  # the share of the training captions that must fit data.max_length
_SPARE_WORDS = 4  # Decoded captions may be this many words longer than training ones.
_EPOCHS = _VALIDATIONS = 15
_SELF_CRITICAL_EPOCHS = 2
# With fewer images than this, a new model that copies from such graphs skips the
# self-critical stage. On 160 it gained nothing, and compiling it is slow at any size.
_FEW_IMAGES, _FROM_CAPTIONS = 200, ("grounded", "captions")
# Fine-tuning uses a low learning rate on data that resemble the parent run's: those
# in which at most this share of the tokens are outside the parent's vocabulary.
_MOST_NEW = 0.1
_LIKE_COCO = 100_000, [" ".join("a" * 27)]  # its images, and its longest usual caption
_MEASURED_IN_BFLOAT16 = "google/siglip2-base-patch16-224"
_CPU_PIECE = 16  # On a CPU, larger microbatches cost memory and gain little speed.


class _Schedule(NamedTuple):
  learning_rate: float
  fewest_steps: int  # A small model needs this many steps even on a tiny data set.


_USUAL, _GENTLE = _Schedule(2e-3, 300), _Schedule(5e-4, 60)
# Under Adam, a layer's output moves by the rate times its width. So a new model of at
# most this width learns faster.
_NARROW_WIDTH, _NARROW = 128, _Schedule(5e-3, 300)


def fitted(config: ConfigDict) -> ConfigDict:
  """Infers unset config keys from the training data, except `decode.min_length`."""
  config = copy.deepcopy(config)
  open_keys = [x for x in configs.open_keys(config) if x != _MIN_LENGTH]
  sources = Sources.of(config)
  _fit_before_reading(config)
  is_open = set(open_keys) & set(configs.open_keys(config))
  if not (is_open or configs.lacks_prompt(config)):
    return config  # No data need be read.
  # This imports TFDS, which a caption without a run does not need.
  from sgcap_jax._pipeline.prepare.importing import Importer

  files = Importer(Sources.of(config))
  images = [image for image in files.images.values() if image["split"] == "train"]
  captions = [text.split() for image in images for text in image["tokens"]]
  is_english = retrieval.is_english_enough([image["captions"] for image in images])
  if config.graphs.source == "auto":
    config.graphs.source = _graph_source(config, files, is_english)
    _fit_to_graph_source(config)
  if config.train.focus is None:
    reads_focus = config.train.cross_entropy.task.target == _CROSS_ENTROPY
    config.train.focus = _FOCUS if is_english and reads_focus else 0.0
  if config.data.min_count is None:
    config.data.min_count = _min_count(captions)
  if config.regions.dtype is None:
    config.regions.dtype = "float32" if _has_float32_grids(files) else "auto"
  used = len(images[: sources.data.most_images("train")])
  if sources.is_pretrained:
    texts = [text for image in images for text in image["captions"]]
    pretrained_recipe.fit(config, used, texts)
  _fit_lengths(config, captions)
  _fit_schedule(config, used, captions)
  chosen = ", ".join(f"{key}={config[key]}" for key in open_keys)
  _log.info("Chosen for these data: %s.", chosen)
  return config


def without_a_run(settings: configs.Settings) -> ConfigDict:
  """Returns the config of the pretrained captioner without training, and `settings`."""
  config = defaults.pretrained()
  config.data.max_train_images = config.model.rank = 0
  config.detector.update(weights=_owl.PUBLISHED, threshold=_STATED)
  if not settings.get("model.prompt"):
    config.model.update(pretrained_recipe.UNTRAINED_MODEL)
  config = configs.override(config, settings)
  for key in schema.lacking(
    schema.Effect.CAPTION, settings.keys() - set(_FREE_WITHOUT_A_RUN)
  ):
    raise UserError(
      f"Without a workdir, a caption cannot change {key}, only decode, seed, the two "
      f"dtypes, the pretrained networks, and {', '.join(_FREE_WITHOUT_A_RUN)}."
    )
  return fitted(config)


def without_data(config: ConfigDict) -> ConfigDict:
  """Fills in the keys that are normally inferred from the data, with COCO's values."""
  config = copy.deepcopy(config)
  if config.graphs.source == "auto":
    config.graphs.source = _named_graph_source(config.graphs) or _learned_source(config)
  _fit_to_graph_source(config)
  if config.train.focus is None:
    config.train.focus = _FOCUS
  if Sources.of(config).is_pretrained:
    pretrained_recipe.fit(config, *_LIKE_COCO)
  open_keys = configs.open_keys(config)
  return configs.with_keys_of(config, defaults.captioning(), open_keys.__contains__)


def _fit_before_reading(config: ConfigDict) -> None:
  """Fills in the unset keys that do not depend on the data."""
  if (sources := Sources.of(config)).is_pretrained:
    language_model.load(sources.regions)  # An unknown model is refused before any work.
  if sources.is_untrained:
    pretrained_recipe.fit_untrained(config)
  if config.graphs.source != "auto":
    _fit_to_graph_source(config)
  if config.regions.dtype is None and not _gains_by_bfloat16(config):
    config.regions.dtype = "float32"


def _named_graph_source(graphs: ConfigDict) -> str | None:
  """Returns the `graphs.source` implied by a custom maker or a parser, if any."""
  if graphs.maker.target:
    return "own"
  return "parser" if graphs.parser or graphs.root else None


def _graph_source(config: ConfigDict, files: "Importer", is_english: bool) -> str:
  if named := _named_graph_source(config.graphs):
    return named
  if config.graphs.files or files.survey["has_triples"]:
    _log.info("A model that learns from given graphs cannot caption a bare photograph.")
    return "files"
  if is_english:
    return _learned_source(config)
  _log.info(
    "The captions do not read as English sentences, so no graphs can be learned from "
    "them. Relations will come from the geometry of detected boxes."
  )
  return "spatial"


def _learned_source(config: ConfigDict) -> str:
  """Chooses how graphs are learned from English captions.

  They are grounded, unless the run has imported features, or uses or names a DETR.
  """
  name, regions = config.detector.weights, config.regions.source
  is_free = configs.is_default_detector(name) and regions != "detr"
  can_ground = regions != "files" and (is_free or configs.names_owl(name))
  return "grounded" if can_ground else "captions"


def _gains_by_bfloat16(config: ConfigDict) -> bool:
  """Tells whether extraction in bfloat16 is faster, and known to keep the scores."""
  regions = Sources.of(config).regions
  is_measured = config.regions.backbone.partition("@")[0] == _MEASURED_IN_BFLOAT16
  # A model without regions still has graphs that are made from the backbone's grids.
  reads_grids = regions.source in ("grid", "none") and not regions.has_own_backbone
  if not (is_measured and reads_grids):
    return False
  return all(hosts.gather(hardware.multiplies_bfloat16()))


def _has_float32_grids(files: "Importer") -> bool:
  """Tells whether any host has stored these photographs' grids in float32."""
  from sgcap_jax.data._store import builders, store  # They import TFDS.

  is_stored = any(
    x.settings.get("regions.source") == "grid" and DTYPE_KEY not in x.settings
    for x in store.versions(builders.SgcapRegions, files.data_dir, files.origin)
  )
  return any(hosts.gather(is_stored))


def _fit_to_graph_source(config: ConfigDict) -> None:
  """Fills in the detector, its settings and `train.graph_only`, for these graphs."""
  sources, detector = Sources.of(config), config.detector
  if sources.grounds_graphs and configs.is_default_detector(detector.weights):
    if sources.detects_regions:
      raise UserError(
        "graphs.source=grounded needs OWL-ViT, and regions.source=detr has DETR, but a "
        f"run has one detector. Add --config.detector.weights={_owl.PUBLISHED} to use "
        "it for both, or choose another regions.source."
      )
    detector.weights = _owl.PUBLISHED
  if detector.image_size is None:
    detector.image_size = (
      _OWL_SIZES if configs.names_owl(config.detector.weights) else _DETR_SIZES
    )[detector.quick]
  if detector.threshold is None:
    detector.threshold = _SURE if sources.grounds_graphs else _LIKELY
  if config.train.graph_only is None:
    is_read = sources.uses_graphs if sources.is_pretrained else sources.grounds_graphs
    has_both = is_read and sources.uses_regions
    config.train.graph_only = _GRAPH_ONLY if has_both else 0.0


def _fit_lengths(config: ConfigDict, captions: list[list[str]]) -> None:
  """Fills in any unset lengths of captions, and the width of the beam."""
  if config.decode.beam_size is None:
    config.decode.beam_size = defaults.captioning().decode.beam_size
  if config.data.max_length is None:
    words = np.quantile([*map(len, captions)] or [1], _UNCUT, method="higher")
    config.data.max_length = min(int(words) + 1, schema.MAX_LENGTH)
  if config.decode.max_length is None:
    length = config.data.max_length + _SPARE_WORDS
    if parent := config.train.init_from:  # Allow the initial model's length too.
      length = max(length, model_in(parent).config().decode.max_length)
    config.decode.max_length = min(length, schema.MAX_LENGTH)


def _fit_schedule(config: ConfigDict, images: int, captions: list[list[str]]) -> None:
  """Fills in any unset epochs, learning rate and validation interval.

  Fine-tuning on mostly known words gets a lower learning rate and fewer steps.
  """
  schedule, stage = _USUAL, config.train.cross_entropy
  if parent := config.train.init_from:
    known = set(model_in(parent).lexicon().words.words)
    is_new = [word not in known for caption in captions for word in caption]
    if sum(is_new) <= _MOST_NEW * len(is_new):
      schedule = _GENTLE
  elif config.model.get("hidden", math.inf) <= _NARROW_WIDTH:
    schedule = _NARROW
  if stage.learning_rate is None:
    stage.learning_rate = schedule.learning_rate
  if stage.epochs is None:
    steps = max(1, math.ceil(images / config.train.batch_size))
    stage.epochs = max(_EPOCHS, math.ceil(schedule.fewest_steps / steps))
  if stage.validate_every is None:
    stage.validate_every = max(1, stage.epochs // _VALIDATIONS)
  if config.train.self_critical.epochs is None:
    copies = config.model.get("copies") and config.graphs.source in _FROM_CAPTIONS
    is_futile = copies and not parent and stage.epochs and images < _FEW_IMAGES
    config.train.self_critical.epochs = 0 if is_futile else _SELF_CRITICAL_EPOCHS


def for_devices(config: ConfigDict, devices: int, platform: str) -> ConfigDict:
  """Sets `train.accumulate`, if it is None, to suit the devices.

  Gradient accumulation changes speed and memory use, but not the results.
  """
  config = copy.deepcopy(config)
  if config.train.accumulate is None:
    rows = math.ceil(config.train.batch_size / devices)
    most = rows // _CPU_PIECE if platform == "cpu" else 1
    even = (n for n in range(1, most + 1) if rows % n == 0)
    config.train.accumulate = max(even, default=1)
    if is_pretrained(config):
      pieces = pretrained_recipe.fewest_pieces(config, rows, platform)
      config.train.accumulate = max(config.train.accumulate, pieces)
  return config


def with_min_length(config: ConfigDict, captions: Iterable[str]) -> ConfigDict:
  """Chooses `decode.min_length`, if it is None, from these tokenised captions.

  The value is half the length of the shortest captions (the first percentile). It is
  at least 2, unless those captions have fewer words. `fitted` does not choose this key,
  since every run would then read its data before its settings were checked.
  """
  if config.decode.min_length is not None:
    return config
  lengths = [len(caption.split()) for caption in captions]
  shortest = int(np.quantile(lengths, 1 - _UNCUT, method="lower"))
  config, words = copy.deepcopy(config), min(shortest, config.data.max_length)
  config.decode.min_length = max(words // 2, min(words, 2))
  return config


def _min_count(captions: list[list[str]]) -> int:
  """Returns the highest `data.min_count` that turns at most 2% of words into <unk>."""
  if len(captions) < _FEW_CAPTIONS:
    return 1
  counts = np.array([*collections.Counter(w for c in captions for w in c).values()])
  return max(
    least
    for least in range(1, _HIGHEST_MIN_COUNT + 1)
    if counts[counts < least].sum() <= _MOST_UNKNOWN * counts.sum()
  )
