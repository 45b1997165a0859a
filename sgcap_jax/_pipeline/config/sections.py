"""Frozen, typed dataclasses for the sections of a config.

A job converts its config once, and passes each function the section it needs. Values
that are inferred from the data are None until `prepare.resolve` fills them in.
`docs/configuration.md` explains each key.
"""

import dataclasses
import operator
import pkgutil
import typing
from collections.abc import Mapping
from typing import NamedTuple, Self, TypeVar

from ml_collections import ConfigDict

from sgcap_jax import _targets
from sgcap_jax._targets import Spec
from sgcap_jax._text.tokenizers import Tokenizer
from sgcap_jax.data._images.photos import PixelRules
from sgcap_jax.data._records import Json
from sgcap_jax.models import PretrainedCaptioner

STAGES = ("cross_entropy", "self_critical")
PARSER_STAGES = ("proposals", "relations")
PRETRAINED_BACKBONE = "sgcap_jax.vision:Backbone.load"  # the default `regions.network`
_STOCK_NETWORK = {"target": PRETRAINED_BACKBONE}
# This key names a cache of features, but weights trained with any value of it fit all.
DTYPE_KEY = "regions.dtype"
T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class _Data:
  """The keys of the `data` section that captioners and parsers share."""

  source: str
  root: str | None
  dir: str | None
  deep_pixels: str
  reduce_jpegs: bool
  skip_bad: bool
  max_images: int | None
  split_seed: int
  val_fraction: float
  test_fraction: float
  scenes: int

  @property
  def pixel_rules(self) -> PixelRules:
    return PixelRules(self.deep_pixels, self.reduce_jpegs)


@dataclasses.dataclass(frozen=True)
class DataSettings(_Data):
  captions: str | None
  file_column: str | None
  caption_column: str | None
  tokenizer: Spec
  download: bool
  subset: str
  genome: str | None
  min_count: int
  count_val_words: bool
  max_length: int
  max_train_images: int | None
  max_val_images: int | None

  def without_split_limits(self) -> Self:
    return dataclasses.replace(self, max_train_images=None, max_val_images=None)

  def most_images(self, split: str) -> int | None:
    """Returns how many of a split's images are used, or None for all."""
    own = {"train": self.max_train_images, "val": self.max_val_images}.get(split)
    return min((x for x in (own, self.max_images) if x is not None), default=None)


@dataclasses.dataclass(frozen=True)
class RegionSettings:
  source: str
  files: str | None
  join_by: str
  count: int
  backbone: str
  network: Spec
  image_size: int
  dtype: str

  @property
  def has_own_backbone(self) -> bool:
    """Whether `regions.network` replaces the built-in backbone with custom code."""
    return self.network != _STOCK_NETWORK


@dataclasses.dataclass(frozen=True)
class DetectorSettings:
  weights: str
  image_size: int
  threshold: float


@dataclasses.dataclass(frozen=True)
class GraphSettings:
  source: str
  maker: Spec
  parser: str | None
  root: str | None
  objects: str
  label_map: str
  files: str | None
  join_by: str
  missing: str
  max_objects: int
  max_relations: int
  attributes: bool
  min_count: int
  corrupt: Mapping[str, float]

  @property
  def limits(self) -> tuple[int, int]:
    return self.max_objects, self.max_relations


@dataclasses.dataclass(frozen=True)
class VectorSettings:
  file: str | None
  width: int


@dataclasses.dataclass(frozen=True)
class StageSettings:
  task: Spec
  epochs: float
  learning_rate: float
  schedule: str
  warmup_epochs: float
  warmup_steps: int
  decay: float
  decay_every: int
  validate_every: float
  patience: int


@dataclasses.dataclass(frozen=True)
class TrainSettings:
  """The config's `train` section. A parser's config lacks the fields with defaults."""

  stages: Mapping[str, StageSettings]
  optimizer: Mapping[str, Json]
  batch_size: int
  accumulate: int
  max_steps: int | None
  log_every: int
  checkpoint_every: int
  profile: bool
  parallel: str
  focus: float = 0.0
  graph_only: float = 0.0
  dtype: str = "float32"
  skip_padding: bool | None = None
  unroll: bool | None = None
  resident_features: bool | None = None

  @classmethod
  def read(cls, train: ConfigDict) -> Self:
    values = train.to_dict()
    names = [name for name in (*STAGES, *PARSER_STAGES) if name in values]
    stages = {name: StageSettings(**values[name]) for name in names}
    return _read(cls, values | {"stages": stages})


@dataclasses.dataclass(frozen=True)
class DecodeSettings:
  method: str
  max_length: int
  min_length: int | None
  no_repeat_ngram: int
  beam_size: int
  length_penalty: float
  diversity: float
  temperature: float
  top_k: int
  top_p: float
  voters: int
  voter_temperature: float
  guidance: float


@dataclasses.dataclass(frozen=True)
class EvaluateSettings:
  """The config's `evaluate` section. A parser's config sets only `batch_size`."""

  batch_size: int
  metrics: str = ""
  vectors: str | None = None
  spice_jars: str | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Sources:
  """The config sections that determine a captioner's input data.

  Attributes:
    data: the config's `data` section. `regions`, `detector`, `graphs` and `vectors`
      are likewise the sections of those names.
    parser: the config of a parser to be trained for the run.
    seed: the seed of the parser, the word vectors and `graphs.corrupt`.
    parent: the run being fine-tuned, whose parser and vocabulary are reused.
    is_pretrained: whether the captioner is a `PretrainedCaptioner`, which writes
      sub-words and reads its graphs and focuses as text.
  """

  data: DataSettings
  regions: RegionSettings
  detector: DetectorSettings
  graphs: GraphSettings
  vectors: VectorSettings
  parser: Mapping[str, Json]
  seed: int
  parent: str | None
  is_pretrained: bool = False

  @classmethod
  def of(cls, config: ConfigDict) -> Self:
    derived = {"parent": config.train.init_from, "is_pretrained": is_pretrained(config)}
    return _read(cls, config.to_dict() | derived)

  def __getitem__(self, key: str) -> Json:
    return operator.attrgetter(key)(self)

  @property
  def is_untrained(self) -> bool:
    """Whether a pretrained captioner is used as it is, with no training image."""
    return self.is_pretrained and self.data.max_train_images == 0

  @property
  def uses_regions(self) -> bool:
    return self.regions.source != "none"

  @property
  def uses_graphs(self) -> bool:
    return self.graphs.source != "none"

  @property
  def detects_regions(self) -> bool:
    """Whether the region features come from the detector, DETR or OWL-ViT."""
    return self.regions.source == "detr"

  @property
  def runs_backbone(self) -> bool:
    """Whether the backbone is needed, for region features or for learned graphs."""
    is_for_graphs = self.grounds_graphs or (
      self.retrieves_graphs and not self.uses_regions
    )
    return self.regions.source in ("grid", "rpn", "parser") or is_for_graphs

  @property
  def computes_graphs(self) -> bool:
    """Whether graphs are made of objects that are detected in the photographs."""
    return self.graphs.source in ("parser", "spatial")

  @property
  def retrieves_graphs(self) -> bool:
    """Whether graphs come from the captions of similar training images."""
    return self.graphs.source == "captions"

  @property
  def grounds_graphs(self) -> bool:
    """Whether graphs are made of OWL-ViT's boxes, as the training captions teach."""
    return self.graphs.source == "grounded"

  @property
  def parses_relations(self) -> bool:
    """Whether a scene-graph parser predicts the relations between objects."""
    return self.graphs.source == "parser"

  @property
  def reads_photos(self) -> bool:
    if self.retrieves_graphs and self.regions.source == "files":
      return False
    return not {self.regions.source, self.graphs.source} <= {"files", "none"}

  @property
  def needs_parser_boxes(self) -> bool:
    """Whether the scene-graph parser supplies the boxes of regions or of objects."""
    has_parsers_objects = self.computes_graphs and self.graphs.objects == "parser"
    return self.regions.source in ("rpn", "parser") or has_parsers_objects

  @property
  def needs_parser(self) -> bool:
    return self.parses_relations or self.needs_parser_boxes

  def detects_objects(self, parser_reads_pixels: bool) -> bool:
    """Whether the scene graphs' objects come from the detector."""
    is_detr = {"auto": not parser_reads_pixels, "detr": True, "parser": False}
    return self.computes_graphs and is_detr[self.graphs.objects]

  def tokenizer(self) -> Tokenizer:
    return _targets.build_instance(self.data.tokenizer, "data.tokenizer", Tokenizer)


@dataclasses.dataclass(frozen=True)
class JobSettings:
  """The parts of a config that captioners and parsers both have."""

  model: Spec
  train: TrainSettings
  evaluate: EvaluateSettings
  seed: int

  @classmethod
  def read(cls, config: ConfigDict) -> Self:
    parts: dict[str, object] = {"train": TrainSettings.read(config.train)}
    if config.job == "captioning":
      parts["sources"] = Sources.of(config)
    return _read(cls, config.to_dict() | parts)


@dataclasses.dataclass(frozen=True)
class CaptionerSettings(JobSettings):
  sources: Sources
  decode: DecodeSettings

  @property
  def takes_focus(self) -> bool:
    """Whether the model learns to follow a focus, or needs no training for that."""
    return bool(self.train.focus) or self.sources.is_untrained

  @property
  def obeys_graphs(self) -> bool:
    """Whether the model learns to write from a graph alone, though it has regions."""
    has_both = self.sources.uses_graphs and self.sources.uses_regions
    return has_both and bool(self.train.graph_only)


@dataclasses.dataclass(frozen=True)
class ParserDataSettings(_Data):
  photos: str | None
  fold: int
  max_classes: int
  max_predicates: int
  shuffle_photos: bool


@dataclasses.dataclass(frozen=True)
class ParserRegionSettings:
  backbone: str
  image_size: int
  cache: bool


@dataclasses.dataclass(frozen=True)
class ProposalSettings:
  sizes: str
  ratios: str
  width: int
  min_side: int
  before_nms: int
  count: int


@dataclasses.dataclass(frozen=True)
class ParserDetectorSettings:
  weights: str  # empty for a parser with a backbone and proposals of its own
  image_size: int


class Network(NamedTuple):
  """The pretrained network that a parser reads photographs through."""

  key: str  # the config key that names it
  name: str
  image_size: int


@dataclasses.dataclass(frozen=True)
class ParserSettings(JobSettings):
  data: ParserDataSettings
  regions: ParserRegionSettings
  proposals: ProposalSettings
  detector: ParserDetectorSettings
  inference: Mapping[str, Json]

  @property
  def network(self) -> Network:
    if self.detector.weights:
      return Network(
        "detector.weights", self.detector.weights, self.detector.image_size
      )
    return Network("regions.backbone", self.regions.backbone, self.regions.image_size)


def has_own_backbone(config: ConfigDict) -> bool:
  """Works like `RegionSettings.has_own_backbone`, for a parser's config too."""
  network = config.regions.get("network")
  return network is not None and network.to_dict() != _STOCK_NETWORK


def is_pretrained(config: ConfigDict) -> bool:
  """Tells whether `model.target` names `PretrainedCaptioner` or a subclass of it."""
  try:
    model = pkgutil.resolve_name(config.model.target)
  except (ImportError, AttributeError, ValueError):
    return False  # Building the model gives a clear error.
  return isinstance(model, type) and issubclass(model, PretrainedCaptioner)


def _read(section: type[T], values: Mapping[str, Json]) -> T:
  """Builds the dataclass `section`, and any nested ones, from a dict of `values`."""
  fields = {}
  for name, kind in typing.get_type_hints(section).items():
    if name in values:
      is_section = dataclasses.is_dataclass(kind) and isinstance(values[name], dict)
      fields[name] = _read(kind, values[name]) if is_section else values[name]
  return section(**fields)
