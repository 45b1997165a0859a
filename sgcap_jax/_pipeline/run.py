"""The Python API's classes for trained runs and prepared data."""

import contextlib
import copy
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from etils.epath import Path
from ml_collections import ConfigDict

from sgcap_jax._errors import UserError, check_choice, some
from sgcap_jax._pipeline.captioning import evaluate
from sgcap_jax._pipeline.captioning.assembly import Assembly
from sgcap_jax._pipeline.captioning.evaluate import Results
from sgcap_jax._pipeline.config import configs, schema, trust
from sgcap_jax._pipeline.config.schema import Effect
from sgcap_jax._pipeline.config.sections import CaptionerSettings, ParserSettings
from sgcap_jax._pipeline.model import TrainedModel
from sgcap_jax._pipeline.parsing import job
from sgcap_jax._pipeline.parsing.corpus import Corpus
from sgcap_jax._pipeline.prepare import leaks, prepare, resolve
from sgcap_jax._pipeline.prepare.binding import Binding
from sgcap_jax._pipeline.runs import journal, language_model, outputs
from sgcap_jax._pipeline.runs.lexicon import Lexicon
from sgcap_jax._pipeline.runs.outputs import Scores
from sgcap_jax._pipeline.runs.workdir import Checkpoint, Workdir
from sgcap_jax._pytrees import Params
from sgcap_jax._runtime import history, hosts, storage, terminal
from sgcap_jax._runtime.parallel import Data
from sgcap_jax._text.vocabulary import Vocabulary
from sgcap_jax.data._batches.batching import Batches
from sgcap_jax.data._captions.formats import coco
from sgcap_jax.data._io import names
from sgcap_jax.data._records import SPLITS
from sgcap_jax.decoding import Decoder
from sgcap_jax.models import Captioner, Parser
from sgcap_jax.structs import Batch
from sgcap_jax.tasks import Captioning

if TYPE_CHECKING:
  from matplotlib.figure import Figure

T = TypeVar("T")


class _ReadsLater:
  """A base class for objects that read a run's files after they are created.

  It remembers which modules a config was allowed to import at creation, and applies
  the same permissions to those later reads.
  """

  def __init__(self) -> None:
    self._trusting = trust.current()

  @contextlib.contextmanager
  def _reading(self) -> Iterator[None]:
    with self._trusting(), terminal.root_logger_kept():
      yield


class _Stored(_ReadsLater):
  def __init__(self, trained: TrainedModel) -> None:
    super().__init__()
    self._trained = trained
    self.workdir: Path = trained.folder.path
    self.config: ConfigDict = copy.deepcopy(trained.config)

  def __repr__(self) -> str:
    return f"{type(self).__name__}({str(self.workdir)!r})"

  def __fspath__(self) -> str:
    if not self._is_as_stored():
      raise UserError(
        f"{self} has another checkpoint or other settings than its folder, which a "
        "path would lose. Pass its `workdir`, and give the checkpoint and settings "
        "again."
      )
    return os.fspath(self.workdir)

  def _is_as_stored(self) -> bool:
    """Tells whether the settings and data paths match those saved in the workdir."""
    config = self._trained.config
    with self._reading():
      changed = configs.differences(self._trained.folder.config(), config)
    inputs = set(schema.having(Effect.MOVABLE, changed, config.job)) - {"data.dir"}
    return not inputs and not schema.lacking(Effect.NEUTRAL, changed, config.job)

  def history(self) -> list[history.Row]:
    """Returns the training log: `stage`, `step`, `loss`, `validation_loss` and more."""
    return history.read(self.workdir)

  def starts(self) -> list[journal.Start]:
    """Lists each launch of training: its `command`, `versions`, `parent`, `seconds`."""
    return journal.read(self.workdir)


class Run(_Stored):
  """A trained captioner at one checkpoint. `experiment.train` and `open` make one.

  The data set is read only for batches, `results`, and scores that were not saved.

  Attributes:
    workdir: its folder. A run opened without overrides can itself be used as this path.
    config: a copy of its settings.
    checkpoint: the `stage`, `step` and `validation_score` of `params`.

  Example:
    run = experiment.open("run")
    batch = next(run.batches("val", batch_size=4))
    encoding = run.decoder.encode(batch.regions, batch.graph)
    tokens = decoding.greedy(run.decoder, encoding, max_length=12)
    print([run.vocabulary.decode(row) for row in tokens], run.scores("test")["CIDEr"])
  """

  def __init__(
    self, trained: TrainedModel, results: dict[str, Results] | None = None
  ) -> None:
    super().__init__(trained)
    self._results = results or {}
    self.checkpoint: Checkpoint = trained.checkpoint

  @property
  def model(self) -> Captioner:
    """The Flax module."""
    return self.captioning.model

  @functools.cached_property
  def params(self) -> Params:
    """The checkpoint's parameters, as NumPy arrays."""
    with self._reading():
      return self._trained.params()

  @property
  def vocabulary(self) -> Vocabulary:
    """The captions' vocabulary, with its tokeniser."""
    return self._trained.vocabulary

  @property
  def labels(self) -> Vocabulary:
    """The vocabulary of the scene graphs' objects and predicates."""
    return self._trained.lexicon.labels

  @functools.cached_property
  def captioning(self) -> Captioning:
    """The model with its training options and validation scorer, to build a `Task`."""
    return self._trained.captioning(
      lambda captions: self._evaluation.assembly.validation_cider(captions)
    )

  @functools.cached_property
  def decoder(self) -> Decoder:
    """The model with its parameters, for the functions of `decoding`."""
    plain = dataclasses.replace(self.captioning.for_inference(), skip_padding=False)
    return plain.decoder(jax.tree.map(jnp.asarray, self.params))

  def checkpoints(self) -> list[Checkpoint]:
    """Lists the checkpoints that are saved in the workdir."""
    with self._reading():
      return self._trained.folder.kept()

  def dataset(self, split: str) -> Batches:
    """Returns a split for `training.Trainer`. A batch's `index` indexes `examples`.

    The training split includes any focus phrases that the run was trained with.
    """
    assembly = self._evaluation.assembly
    return assembly.training_batches() if split == "train" else assembly.batches(split)

  def batches(
    self, split: str, batch_size: int, *, shuffle: bool = False, seed: int = 0
  ) -> Iterator[Batch]:
    """Yields one epoch of `split`, as `Decoder` inputs. The last batch may be short."""
    for batch in self.dataset(split).batches(batch_size, shuffle=shuffle, seed=seed):
      regions, graph = self.captioning.inputs(batch)
      yield dataclasses.replace(batch, regions=regions, graph=graph)

  def scores(self, split: str = "test") -> Scores:
    """Returns a split's saved scores, computing and saving them first if needed."""
    stored = self._stored(split, outputs.SCORES, storage.read_json)
    return stored or self.results(split).scores

  def captions(self, split: str = "test") -> dict[str, str]:
    """Returns the model's captions of a split, by image id."""
    stored = self._stored(split, outputs.CAPTIONS, coco.read_results)
    return stored or self.results(split).captions

  def results(self, split: str = "test") -> Results:
    """Returns a split's scores, captions and references."""
    with self._reading():
      if split not in self._results:
        self._results[split] = self._evaluation.results(split)
      return self._results[split]

  def show(self, image_id: str | int) -> "Figure":
    """Draws an image's photograph, graph, caption and references, and its attention.

    Each word has a copy of the photograph that is lit where the model looked, and its
    weights on the graph's triples. The Matplotlib figure shows in a notebook.

    Args:
      image_id: the id of an image of any split, or its photograph's file name.

    Example:
      run = experiment.open("run")
      run.show(next(iter(run.captions("test")))).savefig("figure.pdf")
    """
    from sgcap_jax._pipeline import figure  # It imports Matplotlib, which is slow.

    splits, name = self._evaluation.prepared.splits, str(image_id)
    places = [
      (x, split, row) for split in SPLITS[::-1] for row, x in enumerate(splits[split])
    ]
    matches = [x for x in places if x[0].image_id == names.canonical_id(name)][:1]
    matches = matches or names.ByPath((x[0].file_name or "", x) for x in places).named(
      name
    )
    if len({example.image_id for example, *_ in matches}) != 1:
      ids = some([example.image_id for example, *_ in matches or places], 3)
      raise UserError(
        f"{name!r} is not one image of this run. Give an id, such as {ids}."
      )
    example, split, row = matches[0]
    saved = self._stored(split, outputs.CAPTIONS, coco.read_results) or {}
    with self._reading():
      caption = saved.get(example.image_id) or self._evaluation.decode_one(split, row)
      return figure.show(self._evaluation, split, row, caption)

  def _stored(self, split: str, name: str, read: Callable[[Path], T]) -> T | None:
    """Reads the saved results file `name` of a split, using `read`.

    Returns None if the file is missing, or was made with other weights or settings.
    """
    check_choice("The split", split, SPLITS)
    folder = self._trained.folder.results(split)
    file = folder / outputs.SCORES
    if split in self._results or not (file.exists() and self._is_as_stored()):
      return None
    with self._reading():
      method = evaluate.scoring_method(self._trained)
    with storage.parsing_json(file) as scores:  # Release 0.1.0 stored fewer keys.
      is_same = all(scores.get(key, value) == value for key, value in method.items())
    return read(folder / name) if is_same and (folder / name).exists() else None

  def _is_as_stored(self) -> bool:
    return super()._is_as_stored() and not self._trained.checkpoint_changes()

  @functools.cached_property
  def _evaluation(self) -> evaluate.Evaluation:
    with self._reading():
      return evaluate.Evaluation.load(self._trained)


class ParserRun(_Stored):
  """A trained parser. `experiment.train` and `open` make one from a parser's config.

  Attributes:
    workdir: its folder.
    config: a copy of its settings.
    model: the Flax module, and `params` its parameters.
    classes: the object class names, for ids from 1 on.
    predicates: the predicate names, for ids from 1 on.
  """

  def __init__(self, trained: TrainedModel) -> None:
    super().__init__(trained)
    assert trained.parser is not None
    self._parser = parser = trained.parser
    self.model: Parser = parser.parsing.model
    self.params: Params = parser.params["relations"]
    self.classes, self.predicates = parser.classes, parser.predicates

  def scores(self, split: str = "test") -> Scores:
    """Returns the parser's recall scores on a split."""
    with self._reading():
      if split == "test" and self._is_as_stored():
        return self._parser.scores
      return job.evaluate(self._trained, split)

  def dataset(self, split: str) -> Data:
    """Returns a split as a data set of `structs.GraphBatch`."""
    with self._reading():
      return job.corpus_for(self._trained, split).batches(split)


class PreparedData(_ReadsLater):
  """A captioner's data, ready to train on. `experiment.prepare` makes it."""

  def __init__(self, config: ConfigDict, workdir: Workdir | None) -> None:
    super().__init__()
    self._settings = CaptionerSettings.read(resolve.fitted(config))
    self._sources = self._settings.sources
    ancestors = leaks.ancestors_images(self._sources, workdir)
    self._all, _ = Binding(self._sources, workdir).prepare()
    self._prepared = leaks.without(self._all, ancestors)

  def summary(self) -> Scores:
    """Returns the counts, issues and examples that `sgcap prepare` prints."""
    return prepare.summarise(self._prepared)

  @functools.cached_property
  def vocabulary(self) -> Vocabulary:
    """The caption vocabulary that a run on these data would use."""
    return language_model.tokens_of(self._sources, self._lexicon.words)

  @property
  def labels(self) -> Vocabulary:
    """The labels of the graphs' objects and predicates."""
    return self._lexicon.labels

  @property
  def label_vectors(self) -> np.ndarray | None:
    """The labels' [labels, W] word vectors, for `tasks.Captioning`."""
    return self._lexicon.label_vectors()

  def dataset(self, split: str) -> Batches:
    """Returns a split, whose regions are read from disk on demand."""
    return Assembly(self._prepared, self._lexicon, self._settings).batches(split)

  def export_graphs(self, file: str | os.PathLike[str]) -> None:
    """Writes the graphs to a `.jsonl` file, without overwriting a different file."""
    path = outputs.named_file("--export_graphs", file, ".jsonl")
    if not self._sources.uses_graphs:
      raise UserError("These data have no graphs to export.")
    if hosts.is_leader():
      prepare.export_graphs(self._all, path)

  @functools.cached_property
  def _lexicon(self) -> Lexicon:
    with self._reading():
      return self._prepared.fit_lexicon()


class PreparedGraphs:
  """A parser's data. `experiment.prepare` makes it from a parser's config."""

  def __init__(self, config: ConfigDict) -> None:
    self._corpus = Corpus(ParserSettings.read(config))
    self.classes, self.predicates = self._corpus.vocabulary

  def summary(self) -> Scores:
    """Returns the counts and issues that `sgcap prepare` prints."""
    return self._corpus.summary() | self._corpus.issues()

  def dataset(self, split: str) -> Data:
    """Returns a split as a data set of `structs.GraphBatch`."""
    check_choice("The split", split, SPLITS)
    return self._corpus.batches(split)
