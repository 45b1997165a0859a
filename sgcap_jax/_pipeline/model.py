"""Loads a trained captioner, parser or ensemble from a workdir or an export."""

import dataclasses
import functools
import itertools
import logging
import os
from collections.abc import Callable, Sequence

import numpy as np
from ml_collections import ConfigDict

from sgcap_jax import defaults
from sgcap_jax._errors import UserError
from sgcap_jax._pipeline.config import configs, schema
from sgcap_jax._pipeline.config.sections import CaptionerSettings, Sources
from sgcap_jax._pipeline.runs import exports, language_model, networks
from sgcap_jax._pipeline.runs.lexicon import Lexicon
from sgcap_jax._pipeline.runs.parser import RunningParser, TrainedParser
from sgcap_jax._pipeline.runs.workdir import Checkpoint, Workdir
from sgcap_jax._pipeline.search import Search
from sgcap_jax._pipeline.sources.perception import Perception
from sgcap_jax._pipeline.sources.scene_graphs import network_settings
from sgcap_jax._pytrees import Params
from sgcap_jax._runtime import hosts, storage
from sgcap_jax._runtime.parallel import Parallel
from sgcap_jax._text.spelling import Spelling
from sgcap_jax._text.vocabulary import EOS, PAD, UNK, Vocabulary
from sgcap_jax.metrics import DocumentFrequencies
from sgcap_jax.models import Ensemble
from sgcap_jax.tasks import Captioning

_log = logging.getLogger(__name__)
Place = str | os.PathLike[str]  # a folder, or the name of a model on Hugging Face


@dataclasses.dataclass(frozen=True)
class TrainedModel:
  """A trained model's weights, config and vocabulary, each loaded on first use.

  Attributes:
    folder: the workdir or the export.
    config: the folder's settings, with any that the user has changed.
    chosen: a captioner's checkpoint; None for a parser, which has only one.
    others: the other members of an ensemble. The data and decoding settings come
      from this model.
  """

  folder: Workdir
  config: ConfigDict
  chosen: Checkpoint | None = None
  others: tuple["TrainedModel", ...] = ()

  @classmethod
  def load(
    cls,
    folder: Workdir,
    config: ConfigDict | None = None,
    checkpoint: str | None = None,
    ensemble: Sequence[Workdir] = (),
    on_all_hosts: bool = False,
  ) -> "TrainedModel":
    """Loads the model in `folder` at `checkpoint`, such as `best` or `STAGE:STEP`.

    With `on_all_hosts`, every host must call it, and host 0 chooses the checkpoint for
    all. They could otherwise disagree, since a running job may save one at any moment.
    """
    model = cls(folder, config or folder.config())
    if model.is_parser and not (checkpoint or ensemble):
      return model
    model.as_captioner()
    members = (cls.load(x, None, checkpoint, (), on_all_hosts) for x in ensemble)
    others = tuple(member.as_captioner() for member in members)
    choose = functools.partial(folder.choose, checkpoint)
    chosen = hosts.on_leader(choose) if on_all_hosts else choose()
    model = cls(folder, model.config, Checkpoint(*chosen), others)
    words = model.members[0].lexicon.words.words  # This refuses an edited file.
    if others and any(x.settings.sources.is_pretrained for x in model.members):
      raise UserError("A pretrained captioner cannot be a member of an ensemble.")
    for other in others:
      other.folder.check_same_features(folder.fingerprints())
      if other.lexicon.words.words != words:
        raise UserError(
          f"{other.folder.path} has another vocabulary than {folder.path}. "
          "The members of an ensemble need the same captions and data.min_count."
        )
    return model

  @classmethod
  def load_for_photos(cls, place: Place, settings: configs.Settings) -> "TrainedModel":
    """Opens a local or Hugging Face model for inference, choosing no checkpoint yet."""
    folder = exports.model_in(exports.locate(place))
    folder.warn_of_edits(config := folder.config())
    if config.job == "parsing":  # For a parser, `graph_perception` applies `settings`.
      return cls(folder, config)
    config = configs.override(config, settings)
    for key in schema.lacking(schema.Effect.CAPTION, settings):
      raise UserError(
        f"A caption cannot change {key}, only decode, seed, the two dtypes, and the "
        "places of the pretrained networks."
      )
    return cls(folder, config)

  @property
  def is_parser(self) -> bool:
    return self.config.job == "parsing"

  def as_captioner(self) -> "TrainedModel":
    """Returns this model, or raises if it is a parser."""
    if self.is_parser:
      raise UserError(
        f"{self.folder.path} holds a parser, not a captioner. Train one on its graphs "
        f"with --config=configs/coco.py --config.graphs.parser={self.folder.path}."
      )
    return self

  @functools.cached_property
  def members(self) -> tuple["TrainedModel", ...]:
    """The captioners in this ensemble, or only this model if it is no ensemble."""
    first = dataclasses.replace(self, others=()) if self.others else self
    return first, *self.others

  @property
  def checkpoint(self) -> Checkpoint:
    self.as_captioner()
    assert self.chosen is not None
    return self.chosen

  @functools.cached_property
  def settings(self) -> CaptionerSettings:
    return CaptionerSettings.read(self.as_captioner().config)

  @functools.cached_property
  def lexicon(self) -> Lexicon:
    """The caption vocabulary and graph labels. An ensemble pools members' labels."""
    if not self.others:
      return self.folder.lexicon()
    lexicons = [member.lexicon for member in self.members]
    labels = dict.fromkeys(word for x in lexicons for word in x.labels.words)
    return dataclasses.replace(lexicons[0], labels=Vocabulary(labels))

  @functools.cached_property
  def vocabulary(self) -> Vocabulary:
    """The words or the sub-words that the model writes, with their tokeniser."""
    return language_model.tokens_of(self.settings.sources, self.lexicon.words)

  @functools.cached_property
  def _spelling(self) -> Spelling | None:
    return None if self.settings.sources.is_pretrained else self.folder.spelling()

  def spelled(self, caption: str) -> str:
    """Gives a caption the case and punctuation of the training captions."""
    spelling = self._spelling
    return spelling.write(caption, self.vocabulary.tokenizer) if spelling else caption

  @functools.cached_property
  def parser(self) -> TrainedParser | None:
    """The scene-graph parser: this model itself, or the one a captioner uses."""
    folder = self.folder
    if self.is_parser:
      if not (parser := TrainedParser.find(folder.parser)):
        raise UserError(
          f"{folder.path} has no finished parser yet. Finish its training."
        )
      return parser
    if not self.settings.sources.needs_parser:
      return None
    if not (parser := TrainedParser.in_captioner(folder)):
      raise UserError(f"{folder.parser} is missing. Copy the whole workdir.")
    return parser

  def params(self) -> Params:
    if not self.others:
      return self.folder.params(self.checkpoint)
    return {f"members_{n}": member.params() for n, member in enumerate(self.members)}

  def captioning(
    self, score: Callable[[np.ndarray], float] | None = None
  ) -> Captioning:
    """Builds the captioning network. An ensemble remaps label ids for each member."""
    captioning = networks.make_captioning(self.settings, self.lexicon, score)
    if not self.others:
      return captioning
    models, label_ids, tables = [], [], []
    for member in self.members:
      models.append(member.captioning().model)
      positions = self.lexicon.labels.positions_in(member.lexicon.labels)
      label_ids.append(tuple(np.where(positions < 0, UNK, positions).tolist()))
      if (vectors := member.lexicon.label_vectors()) is not None:
        tables.append(vectors[list(label_ids[-1])])
    ends = itertools.accumulate((table.shape[1] for table in tables), initial=0)
    return dataclasses.replace(
      captioning,
      model=Ensemble(tuple(models), tuple(label_ids), tuple(itertools.pairwise(ends))),
      label_vectors=np.hstack(tables) if tables else None,
    )

  @functools.cached_property
  def takes_focus(self) -> bool:
    return all(
      member.settings.takes_focus and member.captioning().model.can_steer
      for member in self.members
    )

  @property
  def obeys_graphs(self) -> bool:
    return all(member.settings.obeys_graphs for member in self.members)

  def search(self, parallel: Parallel) -> Search:
    """Puts the weights on the devices, and returns the configured caption decoder."""
    words, decode = len(self.vocabulary), self.settings.decode
    return Search(
      self.captioning(), self.params(), words, decode, parallel, self.frequencies
    )

  def frequencies(self) -> DocumentFrequencies:
    return self.folder.frequencies()

  def warn_of_cuts(self, tokens: np.ndarray) -> None:
    """Logs how many of a pretrained captioner's [..., T] captions did not end."""
    cut = int((~np.isin(tokens[..., -1], (EOS, PAD))).sum())
    if cut and self.settings.sources.is_pretrained:
      _log.warning(
        "%d of %d captions reached decode.max_length=%d, and may stop in the middle of "
        "a sentence. Raise that limit, or decode.no_repeat_ngram if they repeat.",
        *(cut, tokens[..., 0].size, tokens.shape[-1]),
      )

  def perception(self) -> Perception:
    """Builds the region and graph extractors. Raises if they differ from training."""
    sources, path = self.settings.sources, self.folder.path
    for kind in ("regions", "graphs"):
      if sources[f"{kind}.source"] == "files":
        raise UserError(
          f"{path} was trained on {kind} imported from files, and a bare photograph "
          f"has none. Train with a {kind}.source that computes them."
        )
    parser = (
      RunningParser.loaded(self.parser, sources, storage.cache_dir())
      if self.parser
      else None
    )
    index, grounder = self.folder.graph_index(), self.folder.grounder()
    perception = Perception(sources, parser, storage.cache_dir(), index, grounder)
    fingerprints = self.folder.fingerprints()
    if index and perception.graphs and perception.graphs.reads:
      features = network_settings(perception.graphs.reads.settings)
      self.folder.require_inputs(index.settings, features)
    for kind in ("regions", "graphs"):
      if source := getattr(perception, kind):
        self.folder.require_inputs(fingerprints[kind].settings, source.settings)
    if parser and parser.side:
      parser.backbone_name()
    return perception

  def graph_perception(self, settings: configs.Settings) -> Perception:
    """Builds the model's scene-graph extractor.

    A parser applies the config overrides in `settings`. A captioner ignores them.
    """
    if not self.is_parser:
      if not self.settings.sources.uses_graphs:
        raise UserError(
          f"{self.folder.path} was trained with graphs.source=none: it has no "
          "scene graphs."
        )
      return self.perception()
    assert self.parser is not None
    keys = ("detector.", "graphs.max_", "graphs.objects", "graphs.label_map")
    for key in settings:
      if not key.startswith(
        (*keys, "parser.regions.backbone", "parser.detector.weights")
      ):
        raise UserError(
          f"A parse cannot change {key}, only detector, the place of the parser's own "
          "network, and the objects, label_map and limits of graphs."
        )
    config = defaults.captioning()
    config.regions.source = "none"
    config.data.update(self.parser.settings.data.pixel_rules._asdict())
    sources = Sources.of(configs.override(config, settings))
    if sources.needs_parser_boxes and not self.parser.backbone:
      raise UserError("This parser reads no pixels, so graphs.objects must be detr.")
    parser = RunningParser.loaded(self.parser, sources, storage.cache_dir())
    perception = Perception(sources, parser, storage.cache_dir())
    _ = [source.settings for source in perception.steps]  # Bad settings raise here.
    if parser.side:
      parser.backbone_name()
    return perception

  def checkpoint_changes(self) -> list[str]:
    """Returns a note naming the chosen checkpoint, or [] if it is the run's best."""

    def is_best() -> bool:
      try:
        return self.folder.best()[:2] == self.checkpoint[:2]
      except UserError:  # The best checkpoint is missing, but others are still usable.
        return False

    stage, step, _ = self.checkpoint
    return [] if hosts.on_leader(is_best) else [f"the checkpoint is {stage}:{step}"]

  def ensemble_changes(self) -> list[str]:
    """Describes the other ensemble members, and how their training data differ."""
    changes = []
    for other in self.others:
      (stage, step, _), path = other.checkpoint, other.folder.path
      changes.append(f"in an ensemble with {path}, {stage} step {step}")
      other_data = other.folder.description().data_changes(self.folder.fingerprints())
      changes += [f"for {path.name}, {change}" for change in other_data]
    return changes
