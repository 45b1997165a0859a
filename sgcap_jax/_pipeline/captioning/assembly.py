"""Builds a captioner's batches, model, tasks and initial weights from prepared data."""

import dataclasses
import functools
import logging
import math
import shlex
from collections.abc import Callable, Mapping, Sequence

import jax
import numpy as np
from flax import traverse_util
from ml_collections import ConfigDict

from sgcap_jax._errors import UserError, check_choice, some
from sgcap_jax._pipeline import stages
from sgcap_jax._pipeline.config import configs, trust
from sgcap_jax._pipeline.config.sections import CaptionerSettings
from sgcap_jax._pipeline.prepare.prepare import Prepared, check_has_images
from sgcap_jax._pipeline.runs import language_model
from sgcap_jax._pipeline.runs.exports import model_in
from sgcap_jax._pipeline.runs.lexicon import Lexicon, encoded
from sgcap_jax._pipeline.runs.networks import make_captioning
from sgcap_jax._pipeline.runs.workdir import Workdir
from sgcap_jax._pipeline.trial import Trial
from sgcap_jax._pytrees import Params
from sgcap_jax._runtime import compiling
from sgcap_jax._text.subwords import Subwords, word_ids
from sgcap_jax._text.tokenizers import Tokenizer
from sgcap_jax._text.vocabulary import UNK, Vocabulary
from sgcap_jax.data._batches.batching import Batches, StoredExample
from sgcap_jax.data._batches.focuses import CaptionTuples, Focuses
from sgcap_jax.data._batches.graph_only import Excerpts, GraphOnly
from sgcap_jax.data._records import SPLITS
from sgcap_jax.metrics import CiderD
from sgcap_jax.structs import Batch
from sgcap_jax.tasks import Captioning, Task

_log = logging.getLogger(__name__)
Shapes = dict[str, tuple[int, ...]]
# When fine-tuning adds words, their total log-probability starts this far below that
# of an average known word.
_NEW_WORDS_MARGIN = 3
_SCORED_AT_ONCE = 256  # captions


@dataclasses.dataclass(frozen=True)
class Assembly:
  """Builds a captioner's batches, model and training tasks from prepared data."""

  prepared: Prepared
  lexicon: Lexicon
  settings: CaptionerSettings

  def batches(
    self, split: str, most: int | None = None, trims: bool = False
  ) -> Batches:
    """Returns a split's batches. With `trims`, graphs may have less padding."""
    check_choice("The split", split, SPLITS)
    check_has_images(split, len(self.prepared.splits[split]))
    sources, examples = self.settings.sources, self.prepared.splits[split][:most]
    objects, relations = sources.graphs.limits
    if trims and self._takes_any_graph_size:
      graphs = [x.graph for x in examples if x.graph is not None]
      objects = max([1, *(len(graph.labels) for graph in graphs)])
      relations = max([1, *(len(graph.predicates) for graph in graphs)])
    return Batches(
      examples,
      self.prepared.stores.get("regions"),
      words=self.tokens,
      labels=self.lexicon.labels,
      max_length=sources.data.max_length,
      max_objects=objects,
      max_relations=relations,
    )

  @property
  def _takes_any_graph_size(self) -> bool:
    """Whether only our own code reads the batches. A user's may rely on the limits."""
    tasks = {name: stage.task for name, stage in self.settings.train.stages.items()}
    targets = trust.targets(ConfigDict(tasks | {"model": self.settings.model}))
    return all(target.startswith("sgcap_jax.") for target in targets.values())

  def training_batches(self, trims: bool = False) -> Batches:
    """Returns the training batches, with any focuses and hidden regions."""
    train, settings = self.batches("train", trims=trims), self.settings
    stated = None
    if settings.train.focus and self.captioning.model.can_steer:
      captions = [text for example in train.examples for text in example.captions]
      stated = CaptionTuples.cached(captions, self.prepared.data_dir)
      train = train.with_focuses(
        Focuses(stated, len(captions), self.tokens, settings.train.focus, settings.seed)
      )
    if settings.obeys_graphs:
      train = train.with_graph_only(self._graph_only(train.examples, stated))
    return train

  def _graph_only(
    self, examples: Sequence[StoredExample], stated: CaptionTuples | None
  ) -> GraphOnly:
    """Chooses what the images whose regions are hidden teach, given their focuses."""
    share, seed = self.settings.train.graph_only, self.settings.seed
    if stated is None:
      return GraphOnly(len(examples), share, seed)
    tokens, lengths = [text for x in examples for text in x.tokens], None
    if not self.settings.sources.is_pretrained:  # Only word ids can be cut by words.
      graphs = [x.graph for x in examples for _ in x.tokens if x.graph is not None]
      excerpts = Excerpts.cached(stated, tokens, graphs, self.prepared.data_dir)
      stated, lengths = excerpts.focuses, excerpts.lengths
    focuses = Focuses(stated, len(tokens), self.tokens, 1, seed)
    return GraphOnly(len(examples), share, seed, focuses, lengths)

  @functools.cached_property
  def first_image(self) -> Batch:
    split = "val" if self.settings.sources.is_untrained else "train"
    return self.batches(split, most=1).load(np.zeros(1, int))

  @functools.cached_property
  def tokens(self) -> Vocabulary:
    """What the model writes: the lexicon's words, or a language model's sub-words."""
    return language_model.tokens_of(self.settings.sources, self.lexicon.words)

  @functools.cached_property
  def tokenizer(self) -> Tokenizer:
    return self.settings.sources.tokenizer()

  @functools.cached_property
  def captioning(self) -> Captioning:
    """The model, wrapped with the run's training options.

    The function that scores validation captions is built only when it is first called.
    """
    return make_captioning(
      self.settings, self.lexicon, lambda captions: self.validation_cider(captions)
    )

  def first_params(self) -> Params:
    """Returns the weights of `train.init_from` if it is set, or else random ones."""
    if parent := self.settings.sources.parent:
      return _inherited_params(self, model_in(parent))
    return self.random_params()

  def random_params(self) -> Params:
    key = jax.random.key(self.settings.seed)
    return compiling.initialised(self.captioning.init, key, self.first_image)

  def param_shapes(self) -> Params:
    return jax.eval_shape(self.captioning.init, jax.random.key(0), self.first_image)

  def task(self, stage: str) -> Task:
    return stages.make_task(
      self.settings.train, stage, self.captioning, self._references
    )

  @functools.cached_property
  def _references(self) -> list[list[list[int]]]:
    return encoded(self.prepared.splits["train"], self.lexicon.words)

  @functools.cached_property
  def validation_cider(self) -> Callable[[np.ndarray], float]:
    """A function that scores the validation split's captions by CIDEr-D."""
    validation, words = self.batches("val").examples, self.lexicon.words
    if isinstance(self.tokens, Subwords):
      references = [[word_ids(words, x.split()) for x in e.tokens] for e in validation]
    else:
      seen = {word for e in validation for text in e.tokens for word in text.split()}
      every_word = Vocabulary([*words.words, *sorted(seen.difference(words.words))])
      references = encoded(validation, every_word)
    cider = CiderD.from_references(references, count_eos=False)
    return functools.partial(_mean_score, compiling.brief(CiderD.__call__), cider)


def _mean_score(
  score: Callable[..., jax.Array], cider: CiderD, captions: np.ndarray
) -> float:
  """Calls `score(cider, captions, images)` on batches of one size, to compile once."""
  count, batches = len(captions), math.ceil(len(captions) / _SCORED_AT_ONCE)
  images = np.resize(np.arange(count), (batches, math.ceil(count / batches)))
  scores = np.concatenate([score(cider, captions[x, None], x) for x in images])
  return float(scores[:count].mean())


def check_fits_parent(settings: CaptionerSettings, parent: Workdir) -> None:
  """Raises if the weights to fine-tune, in `parent`, do not fit `settings`."""
  stored = CaptionerSettings.read(config := parent.config())
  if bool(was := stored.train.focus) != bool(settings.train.focus):
    raise UserError(
      f"train.init_from: the weights in {parent.path} take {'a' if was else 'no'} "
      f"focus. To use them, give --config.train.focus={was}"
    )
  if not (changed := configs.differences(config.model, ConfigDict(settings.model))):
    return
  regions = parent.fingerprints().get("regions")
  width = regions.settings["width"] if regions else 1
  both = stored, dataclasses.replace(stored, model=settings.model)
  trials = (Trial(x, words=5, regions=2, width=width) for x in both)
  if different := _different(*(_shapes(x.captioning(), x.batch) for x in trials)):
    flags = shlex.join(f"--config.model.{x}={config.model.get(x)}" for x in changed)
    raise UserError(
      f"train.init_from: the weights in {parent.path} do not fit this model, in "
      f"{some(different, 3)}. To use them, give {flags}"
    )


def _shapes(captioning: Captioning, batch: Batch) -> Shapes:
  params = jax.eval_shape(captioning.init, jax.random.key(0), batch)
  return {name: x.shape for name, x in _flat(params).items()}


def _flat(params: Params) -> dict[str, np.ndarray]:
  return traverse_util.flatten_dict(params, sep="/")


def _different(a: Mapping[str, object], b: Mapping[str, object]) -> list[str]:
  return [name for name in sorted({*a, *b}) if a.get(name) != b.get(name)]


def _inherited_params(assembly: Assembly, parent: Workdir) -> Params:
  """Loads `parent`'s best weights, and extends them for new words and labels.

  A new word gets the mean embedding, so that captions do not change (Hewitt 2021).
  A new label gets the embedding of `<unk>`, as it had while it was unknown.
  """

  def shapes(lexicon: Lexicon) -> Shapes:
    model = make_captioning(assembly.settings, lexicon).model
    captioning = dataclasses.replace(assembly.captioning, model=model)
    return _shapes(captioning, assembly.first_image)

  ours, theirs = assembly.lexicon, parent.lexicon()
  words = len(ours.words) - len(theirs.words)
  labels = len(ours.labels) - len(theirs.labels)
  params = _flat(parent.params(parent.best()))
  # To find the vocabulary axes of any model, compare shapes across vocabulary sizes.
  wanted, old = shapes(ours), shapes(theirs)
  old_words = shapes(dataclasses.replace(ours, words=theirs.words))
  if different := _different({name: x.shape for name, x in params.items()}, old):
    raise UserError(
      f"train.init_from: the weights in {parent.path} do not fit this model, in "
      f"{some(different)}. The model's code may have changed since training."
    )
  for name, value in params.items():
    for axis in np.flatnonzero(np.not_equal(old[name], old_words[name])).tolist():
      value = _grown(value, value.take([UNK], axis), old_words[name][axis], axis)
    for axis in np.flatnonzero(np.not_equal(old_words[name], wanted[name])).tolist():
      row = value.mean(axis, keepdims=True)
      if value.ndim == 1:  # The logits' bias.
        row = row - np.float32(math.log(words) + _NEW_WORDS_MARGIN)
      value = _grown(value, row, wanted[name][axis], axis)
    params[name] = value
  _log.info(
    "Starting from %s; %d words and %d labels are new.", parent.path, words, labels
  )
  return traverse_util.unflatten_dict(params, sep="/")


def _grown(value: np.ndarray, row: np.ndarray, size: int, axis: int) -> np.ndarray:
  return np.concatenate([value, row.repeat(size - value.shape[axis], axis)], axis)
