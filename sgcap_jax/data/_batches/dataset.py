"""Makes batches from any sequence of examples, with no config or disk cache."""

import copy
import dataclasses
import logging
import os
from collections.abc import Mapping
from typing import NamedTuple, Protocol, Self, cast

import jax
import numpy as np
from numpy.typing import ArrayLike

from sgcap_jax._errors import UserError
from sgcap_jax._runtime import storage
from sgcap_jax._text import word_vectors
from sgcap_jax._text.tokenizers import Tokenizer, UnicodeTokenizer
from sgcap_jax._text.vocabulary import Vocabulary
from sgcap_jax.data._batches import batching
from sgcap_jax.data._batches.batching import Shapes
from sgcap_jax.data._graphs import graphs
from sgcap_jax.data._io import arguments
from sgcap_jax.data._records import Example, Graph, Record, checked_graph
from sgcap_jax.structs import Batch, Regions

_log = logging.getLogger(__name__)
LabelVectors = int | str | os.PathLike[str] | ArrayLike | None


class Examples(Protocol):
  """A list of examples, or any sequence that loads them lazily by index."""

  def __len__(self) -> int: ...

  def __getitem__(self, position: int, /) -> Example: ...


class Dataset(batching.CaptionBatches):
  """Makes padded `structs.Batch`es of NumPy arrays from a sequence of `Example`s.

  Every example is read once at the start, and its captions and graph are kept. Features
  are read again for each batch, so a sequence that loads them on demand need not fit in
  memory. Features must be given for all examples or for none, and likewise graphs.

  Each axis is padded to the longest example, unless a `max_` argument fixes its length
  and so may truncate. Relations are sorted by score.

  Args:
    examples: anything with `len` and integer indexing.
    vocabulary: by default the captions' words, commonest first. Others become UNK.
    labels: by default all the graphs' objects, attributes and predicates.
    tokenizer: by default the vocabulary's, or a `tokenizers.UnicodeTokenizer`.
    min_count: the default vocabulary leaves out words that are rarer than this.
    max_length: T, the maximum tokens per caption, including EOS.
    max_regions: R, the maximum regions per image. The first ones are kept.
    max_objects: N, the maximum objects per graph. The highest scores are kept. Ties go
      to objects in a relation, and then to larger boxes.
    max_relations: E, the maximum relations per graph. The highest scores are kept.
    label_vectors: the labels' word vectors, which the batches' graphs then carry for
      encoders such as `models.TripleEncoder`. An int trains word2vec of that width on
      the captions and triples; a path reads a word2vec or GloVe file; a
      [len(labels), W] array is used as it is; and None leaves them out.

  Attributes:
    examples: the sequence that was passed in.
    vocabulary: the captions' vocabulary. Its length is a model's `vocab_size`.
    labels: the graphs' vocabulary. Its length is a model's `num_labels`.
    label_vectors: [len(labels), W], or None without graphs.

  Example:
    examples = [
      data.Example(["A dog runs.", "A brown dog."], features=np.ones((3, 16))),
      data.Example(["A cat sleeps."], features=np.zeros((5, 16))),
    ]
    train = data.Dataset(examples)
    for batch in train.batches(2, shuffle=True, seed=0):
      assert batch.regions.features.shape == (2, 5, 16)
      print(train.vocabulary.decode(batch.captions[:, 0]))
    val = train.with_examples([data.Example(["A cat runs."], np.ones((4, 16)))])
  """

  def __init__(
    self,
    examples: Examples,
    *,
    vocabulary: Vocabulary | None = None,
    labels: Vocabulary | None = None,
    tokenizer: Tokenizer | None = None,
    min_count: int = 1,
    max_length: int | None = None,
    max_regions: int | None = None,
    max_objects: int | None = None,
    max_relations: int | None = None,
    label_vectors: LabelVectors = 300,
  ) -> None:
    limits = dict(
      length=max_length,
      regions=max_regions,
      objects=max_objects,
      relations=max_relations,
    )
    self._limits = {axis: most for axis, most in limits.items() if most is not None}
    arguments.check_count("min_count", min_count)
    for axis, most in self._limits.items():
      arguments.check_count(f"max_{axis}", most)
    _check_type("vocabulary", vocabulary, Vocabulary)
    _check_type("labels", labels, Vocabulary)
    _check_type("tokenizer", tokenizer, Tokenizer)

    if tokenizer is None:
      tokenizer = UnicodeTokenizer() if vocabulary is None else vocabulary.tokenizer
    summary = _summarise(examples, tokenizer, self._limits)
    if vocabulary is None:
      vocabulary = _count_words(summary, min_count, tokenizer)
    elif vocabulary.tokenizer is not tokenizer:
      vocabulary = Vocabulary(vocabulary.words, tokenizer)
    if labels is None:
      labels = Vocabulary.count(graphs.all_labels(summary.graphs))
    self.vocabulary, self.labels = vocabulary, labels
    self.label_vectors = _label_vectors(label_vectors, labels, summary)
    self._keep(examples, summary, summary.shapes)

  def with_examples(self, examples: Examples) -> Self:
    """Makes a dataset of other images for the same model, such as a validation set.

    It shares this dataset's vocabulary, labels, label vectors and padded shapes. An
    axis without a `max_` limit grows if a new example is longer.
    """
    summary = _summarise(examples, self.vocabulary.tokenizer, self._limits)
    _check_alike("The new examples", summary.shapes, "this dataset", self._shapes)
    other: Self = copy.copy(self)
    other._keep(examples, summary, Shapes(*map(max, summary.shapes, self._shapes)))
    return other

  def load(self, index: ArrayLike | slice, epoch: np.ndarray | int = 0) -> Batch:
    """Loads the images with these indices. A single index gives a batch of one."""
    batch = super().load(self._positions(index))
    if batch.graph is None or self.label_vectors is None:
      return batch
    graph = batch.graph.with_vectors(cast(jax.Array, self.label_vectors))
    return dataclasses.replace(batch, graph=graph)

  def __repr__(self) -> str:
    axes = ", ".join(f"{axis}={n}" for axis, n in self._shapes._asdict().items() if n)
    return f"<Dataset of {len(self):,} images: {axes}>"

  def _keep(self, examples: Examples, summary: "_Summary", shapes: Shapes) -> None:
    self.examples = examples
    self._dtype = summary.feature_dtype
    tokens, scene_graphs = summary.tokens, summary.graphs
    super().__init__(tokens, scene_graphs, self.vocabulary, self.labels, shapes)

  def _positions(self, index: ArrayLike | slice) -> np.ndarray:
    try:
      key = index if isinstance(index, slice) else np.asarray(index)
      positions = np.atleast_1d(np.arange(len(self))[key])
    except IndexError as error:
      raise UserError(f"The dataset has {len(self):,} images: {error}.") from error
    if positions.ndim > 1:
      raise UserError(f"index has the shape {list(positions.shape)}, and not [B].")
    return positions

  def _read_regions(self, index: np.ndarray) -> Regions | None:
    if not self._shapes.width:
      return None
    settings = {"count": self._shapes.regions, "width": self._shapes.width}
    records = (self._regions_at(int(position)) for position in index)
    return batching.stack_regions(records, len(index), settings, self._dtype)

  def _regions_at(self, position: int) -> Record:
    example = _example_at(self.examples, position)
    count, width = _features_shape(example)
    most, shapes = self._limits.get("regions"), self._shapes
    if width != shapes.width or (count > shapes.regions and not most):
      raise UserError(
        f"examples[{position}] has changed: its features are now [{count}, {width}], "
        f"and the dataset was made for [{shapes.regions}, {shapes.width}]. If the "
        "number of regions varies from read to read, set max_regions."
      )
    features, whole = np.asarray(example.features), example.whole
    return {
      "features": features[:most],
      "boxes": arguments.fractions("boxes", example.boxes, count)[:most],
      "whole": features.mean(axis=0, dtype=np.float32) if whole is None else whole,
    }


class _Summary(NamedTuple):
  """What is kept in memory after one pass over the examples."""

  tokens: list[list[str]]  # each image's captions, tokenised and joined by spaces
  graphs: list[Graph]  # each image's graph, truncated to the `max_` limits
  shapes: Shapes
  feature_dtype: np.dtype


def _summarise(
  examples: Examples, tokenizer: Tokenizer, limits: Mapping[str, int]
) -> _Summary:
  is_sequence = hasattr(examples, "__len__") and hasattr(examples, "__getitem__")
  if not is_sequence or isinstance(examples, str | Mapping):
    raise UserError(
      f"examples is a {type(examples).__name__}, but should be a list of data.Example, "
      "or anything else with len and integer indexing."
    )
  if not len(examples):
    raise UserError("examples is empty. A dataset needs at least one.")
  tokens, scene_graphs, dtype = [], [], np.dtype(np.float16)
  for position in range(len(examples)):
    example, where = _example_at(examples, position), f"examples[{position}]"
    words = [tokenizer.split(text) for text in example.captions]
    if [] in words:
      text = example.captions[words.index([])]
      raise UserError(f"{where} has a caption without a word: {text!r:.60}.")
    tokens.append([" ".join(caption) for caption in words])
    sizes = 0, 0
    if example.graph is not None:
      scene_graphs.append(graph := _fit_graph(example.graph, limits, where))
      sizes = max(1, len(graph.labels)), max(1, len(graph.predicates))
    longest = max(map(len, words), default=0)
    needed = Shapes(len(words) or 1, longest + 1, *sizes, *_features_shape(example))
    if position == 0:
      shapes = needed
    _check_alike(where, needed, "examples[0]", shapes)
    shapes = Shapes(*map(max, shapes, needed))
    arrays = (np.asarray(x) for x in (example.features, example.whole) if x is not None)
    dtype = np.result_type(dtype, *arrays)
  set_lengths = {axis: most for axis, most in limits.items() if getattr(shapes, axis)}
  return _Summary(tokens, scene_graphs, shapes._replace(**set_lengths), dtype)


def _example_at(examples: Examples, position: int) -> Example:
  try:
    example = examples[position]
  except UserError as error:
    raise UserError(f"examples[{position}]: {error}") from error
  if not isinstance(example, Example):
    raise UserError(
      f"examples[{position}] is a {type(example).__name__}, but should be a "
      "data.Example, such as data.Example(captions=['A dog.'], features=array)."
    )
  return example


def _features_shape(example: Example) -> tuple[int, int]:
  count, width = (0, 0) if example.features is None else np.shape(example.features)
  return count, width


def _fit_graph(graph: Graph, limits: Mapping[str, int], where: str) -> Graph:
  """Validates a graph, truncates it to `limits`, and sorts its relations by score."""
  graph = checked_graph(graph, f"{where}: the graph's ")
  n, e = len(graph.labels), len(graph.predicates)
  max_objects, max_relations = limits.get("objects", n), limits.get("relations", e)
  if n > max_objects or e > max_relations:
    return graphs.keep_best(graph, max_objects, max_relations)
  best_first = np.argsort(-graph.relation_scores, kind="stable")
  return graphs.select(graph, np.arange(n), best_first)


def _check_type(name: str, value: object, kind: type) -> None:
  if value is not None and not isinstance(value, kind):
    raise UserError(
      f"{name} should be an instance of {kind.__name__}, and not {value!r:.60}."
    )


def _check_alike(name: str, shapes: Shapes, other_name: str, other: Shapes) -> None:
  if shapes.width != other.width:
    these, those = (f"{x.width} wide" if x.width else "none" for x in (shapes, other))
    raise UserError(
      f"{name}: the features are {these}, and those of {other_name} are {those}. Give "
      "every image features of one width, or none at all."
    )
  if bool(shapes.objects) != bool(other.objects):
    raise UserError(
      f"{name}: there is {'a' if shapes.objects else 'no'} graph, unlike in "
      f"{other_name}. Give every image one, if only data.Graph.empty(), or give none."
    )


def _count_words(summary: _Summary, min_count: int, tokenizer: Tokenizer) -> Vocabulary:
  words = (word for texts in summary.tokens for text in texts for word in text.split())
  vocabulary = Vocabulary.count(words, min_count, tokenizer)
  if vocabulary.words:
    return vocabulary
  if any(summary.tokens):
    raise UserError(f"No word occurs {min_count} times. Lower min_count.")
  raise UserError("No example has a caption. Pass the model's vocabulary=.")


def _label_vectors(
  source: LabelVectors, labels: Vocabulary, summary: _Summary
) -> np.ndarray | None:
  if source is None or not summary.graphs:
    return None
  spelled = [label.split() for label in labels.words]
  if isinstance(source, str | os.PathLike):
    path = storage.absolute(os.fspath(source))
    needed = (word for words in spelled for word in words)
    return word_vectors.read(path, needed, "label_vectors").for_labels(labels.tokens)
  if not np.isscalar(source):
    table = arguments.floats("label_vectors", source, len(labels), "width")
    return table.astype(np.float32)
  arguments.check_count("label_vectors", source)
  _log.info("Training word vectors on the captions and triples.")
  captions = [text.split() for texts in summary.tokens for text in texts]
  sentences = captions + graphs.sentences(summary.graphs) + spelled
  trained = word_vectors.train(sentences or [["<unk>"]], int(cast(int, source)), seed=0)
  return trained.for_labels(labels.tokens)
