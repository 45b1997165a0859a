"""Learns from the training captions how to make scene graphs of a detector's boxes."""

import dataclasses
import functools
import itertools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sgcap_jax import training
from sgcap_jax._errors import UserError
from sgcap_jax._pipeline.runs.grounder import FOLDS, Grounder, fold_shares
from sgcap_jax._pytrees import Params, PyTree
from sgcap_jax._runtime import compiling, terminal
from sgcap_jax.data._batches.batching import GraphBatches
from sgcap_jax.data._graphs import annotations, weak_labels
from sgcap_jax.data._graphs.retrieval import Shares
from sgcap_jax.data._graphs.weak_labels import Matched, Words
from sgcap_jax.data._records import AnnotatedImage, Graph, Record
from sgcap_jax.structs import Detected, GraphBatch
from sgcap_jax.tasks import _grounding
from sgcap_jax.tasks._grounding import MOST_OBJECTS, Found, Seen, Tables
from sgcap_jax.tasks._parser_tasks import Relations
from sgcap_jax.training._step import Objective
from sgcap_jax.vision import OwlBoxes

_log = logging.getLogger(__name__)
VERSION = 4  # Increase it when the same inputs give another grounder, or other graphs.
# These weigh the terms of an object's score. docs/graphs.md says how they were fitted.
_CALIBRATION = (3.4, 0.66, 0.24, 0.47, 0.93, 0.96, 0.67, 0.24, -0.48)
# A pair that no caption relates may still be related, so its "none" counts this little.
_UNSTATED_WEIGHT = 0.2
_FEW = 50  # This is added to a count of examples, to bound the weight decay.
_PAIRS = 32  # So many of an image's pairs are sampled for a step.


class _Recipe(NamedTuple):
  batch_size: int
  smallest_batch: int
  epochs: int
  fewest_steps: int
  learning_rate: float
  # The weight decay is this over the number of examples, so that the fewer there are,
  # the nearer a network stays to the detector's own opinion.
  prior: float

  def fitted(self, examples: float) -> tuple[int, int]:
    """Returns the batch size and the number of steps for so many examples.

    Few examples make the fewest steps in smaller batches, since more epochs would
    overfit them.
    """
    draws = self.epochs * examples
    size = math.ceil(draws / self.fewest_steps)
    size = min(max(size, self.smallest_batch), self.batch_size)
    return size, max(self.fewest_steps, math.ceil(draws / size))


_MENTIONS = _Recipe(64, 64, 12, 100, 4e-3, 2500)
_ATTRIBUTES = _Recipe(128, 128, 10, 100, 3e-3, 5000)
_RELATIONS = _Recipe(32, 16, 6, 100, 6e-3, 300)


@dataclasses.dataclass(frozen=True)
class TrainingImages:
  """The I training images that a grounder learns from.

  Attributes:
    stated: for each image, the share of its captions that state each tuple.
    folds: [I] the fold of each.
    wholes: [I, W] the backbone's vector for each.
    boxes: reads the detector's boxes of the image at a position.
  """

  stated: Sequence[Shares]
  folds: np.ndarray
  wholes: np.ndarray
  boxes: Callable[[int], OwlBoxes]

  def __iter__(self) -> Iterator[Seen]:
    wholes: PyTree = self.wholes
    return (Seen(self.boxes(position), x) for position, x in enumerate(wholes))


def fit(
  images: TrainingImages,
  embed: Callable[[Sequence[str]], np.ndarray],
  threshold: float,
  settings: Record,
) -> Grounder:
  """Trains a grounder on one device: first the names, then attributes and relations.

  Args:
    images: the training images.
    embed: gives the detector's queries for a list of labels.
    threshold: the least score of an object.
    settings: those of the vision networks, which the grounder records.
  """
  words = Words.count(images.stated)
  if not words.nouns:
    raise UserError(
      "The training captions name no object that graphs.source=grounded could look "
      "for. Choose another graphs.source, such as none."
    )
  _log.info("Learning to name boxes by %d nouns of the captions.", len(words.nouns))
  tables, examples = _noun_examples(images, words, embed)
  task = _grounding.MentionTask(tables)
  params = {
    "mentions": _fit_on_arrays("names", task, examples, images.folds, _MENTIONS)
  }

  find = jax.jit(functools.partial(_grounding.find_objects, threshold=threshold))
  weights = jax.device_put((params["mentions"], tables))
  columns, matched, detected = weak_labels.positions(words.nouns), [], []
  for seen, stated, fold in zip(images, images.stated, images.folds, strict=True):
    found: Found = jax.device_get(find(*weights, seen, fold_shares(fold)))
    objects, logits = _as_graph(found, words.nouns), found.logits[found.objects.mask]
    matched.append(weak_labels.match(stated, objects, np.asarray(logits), columns))
    embeddings = found.embeddings.astype(np.float16)
    detected.append((found.objects.boxes, embeddings, found.objects.mask))

  stacked: PyTree = map(np.stack, zip(*detected, strict=True))
  features = _grounding.as_detected(*stacked)
  labelled = _Labelled(
    matched, jax.device_get(features), images.wholes, images.folds, words
  )
  tables, params["attributes"] = labelled.fit_attributes(tables)
  params["relations"] = labelled.fit_relations(images.stated)
  vocabulary = words.nouns, words.attributes, words.predicates
  synonyms = weak_labels.synonyms(matched)
  return Grounder(settings, *vocabulary, synonyms, tables, params)


def _noun_examples(
  images: TrainingImages, words: Words, embed: Callable[[Sequence[str]], np.ndarray]
) -> tuple[Tables, tuple[np.ndarray, ...]]:
  """Measures the nouns' tables, and returns them with the examples of `MentionTask`."""
  texts = [*words.nouns, "thing", *(f"{x} thing" for x in words.attributes)]
  queries, plain, described = np.split(embed(texts), len(words.nouns) + np.arange(2))
  # An attribute's query is what its word changes in the embedding of a text.
  differences = described - plain
  differences /= np.linalg.norm(differences, axis=1, keepdims=True) + 1e-6

  measure, on_device = jax.jit(_grounding.noun_evidence), jax.device_put(queries)
  evidence, embeddings = [], []
  for seen in images:
    best, embedding = jax.device_get(measure(on_device, seen.boxes))
    evidence.append(best.astype(np.float16))
    embeddings.append(embedding)
  shares, deviation = (
    weak_labels.noun_shares(images.stated, words.nouns),
    images.wholes.std(0),
  )
  arrays: PyTree = dict(
    queries=queries,
    priors=np.log(shares.mean(axis=0, dtype=np.float32)),
    is_countable=weak_labels.are_countable(images.stated, words.nouns),
    attribute_queries=differences,
    attribute_priors=np.zeros(len(differences), np.float32),
    embedding_mean=np.mean(embeddings, axis=0),
    whole_mean=images.wholes.mean(axis=0),
    whole_deviation=deviation + 0.1 * deviation.mean() + 1e-3,
    calibration=np.array(_CALIBRATION, np.float32),
  )
  return Tables(**arrays), (np.stack(evidence), images.wholes, shares)


def _as_graph(found: Found, nouns: Sequence[str]) -> Graph:
  boxes, labels, _, mask = map(np.asarray, found.objects)
  return Graph.certain([nouns[i - 1] for i in labels[mask]], boxes[mask], [])


@dataclasses.dataclass(frozen=True)
class _Labelled:
  """The training images' objects with their weak labels, and their [I, N] features."""

  images: Sequence[Matched]
  features: Detected
  wholes: np.ndarray
  folds: np.ndarray
  words: Words

  def fit_attributes(self, tables: Tables) -> tuple[Tables, Params]:
    """Trains `Attributes`, and adds the attributes' frequencies to the tables."""
    nouns, attributes = weak_labels.positions(self.words.nouns), self.words.attributes
    named = [(row, i) for row, x in enumerate(self.images) for i in x.attributes]
    if not (named and attributes):
      return tables, {}
    labels = [nouns[self.images[row].graph.labels[i]] + 1 for row, i in named]
    said = (self.images[row].attributes[i] for row, i in named)
    shares = np.array(
      [[x.get(word, 0) for word in attributes] for x in said], np.float32
    )
    priors: PyTree = np.log((shares.sum(axis=0) + 0.1) / (len(shares) + 1))
    tables = tables._replace(attribute_priors=priors)
    rows, positions = np.transpose(named)
    embeddings = np.asarray(self.features.embeddings)[rows, positions]
    examples = embeddings, np.array(labels, np.int32), self.wholes[rows], shares
    task, folds = _grounding.AttributeTask(tables), self.folds[rows]
    return tables, _fit_on_arrays("attributes", task, examples, folds, _ATTRIBUTES)

  def fit_relations(self, stated: Sequence[Shares]) -> Params:
    """Trains the message-passing parser on the images that have a stated relation."""
    nouns, predicates = self.words.nouns, self.words.predicates
    known, annotated = ({*nouns}, {*predicates}), {}
    for row, image in enumerate(self.images):
      # Where only some pairs are sampled, each stands for those that are not.
      count = len(image.graph.labels)
      weight = _UNSTATED_WEIGHT * max(1, count * (count - 1) / _PAIRS)
      weak = AnnotatedImage("", "", image.graph, unstated_weight=weight)
      if (weak := annotations.restrict(weak, *known)).graph.predicates:
        annotated[row] = weak
    if not annotated:
      return {}
    rows = np.array(list(annotated))
    _log.info("Learning relations from the captions of %d images.", len(rows))
    graphs = GraphBatches([*annotated.values()], nouns, predicates, None, 0)

    def load(index: np.ndarray) -> GraphBatch:
      features = jax.tree.map(
        lambda x: x[rows[index]].astype(np.float32), self.features
      )
      return dataclasses.replace(graphs.load_graphs(index), features=features)

    parsing = _grounding.relation_parsing(len(nouns), len(predicates))
    task = Relations(
      parsing,
      constants={},
      class_counts=np.ones(len(nouns) + 1),
      predicate_counts=np.ones(len(predicates) + 1),
      boxes=MOST_OBJECTS,
      pairs=_PAIRS,
      background_iou=0,
      hidden_labels=0,
      predicate_weight=1,
      box_weight=0,
      smooth_boxes=False,
      balance=0,
    )

    def odds_without(fold: int) -> np.ndarray:
      others = itertools.compress(stated, self.folds != fold)
      odds = weak_labels.predicate_odds(others, self.words)
      return np.pad(odds, [(0, 0), (1, 0), (1, 0)]).ravel()

    odds = np.stack([odds_without(fold) for fold in range(FOLDS)])

    def init(fold: jax.Array, batch: GraphBatch) -> Params:
      features = jax.tree.map(lambda x: x[0], batch.features)
      params = parsing.init(jax.random.key(fold), features)
      return params | {"odds": jnp.asarray(odds)[fold]}

    return _fit_folds("relations", task, init, load, self.folds[rows], _RELATIONS)


def _fit_on_arrays(
  name: str,
  task: _grounding.MentionTask | _grounding.AttributeTask,
  examples: tuple[np.ndarray, ...],
  folds: np.ndarray,
  recipe: _Recipe,
) -> Params:
  def load(index: np.ndarray) -> tuple[np.ndarray, ...]:
    return tuple(x[index] for x in examples)

  def init(fold: jax.Array, batch: PyTree) -> Params:
    return task.init(jax.random.key(fold), batch)

  return _fit_folds(name, task, init, load, folds, recipe)


def _fit_folds(
  name: str,
  task: Objective,
  init: Callable[[jax.Array, PyTree], Params],
  load: Callable[[np.ndarray], PyTree],
  folds: np.ndarray,
  recipe: _Recipe,
) -> Params:
  """Trains a network without each fold in turn, and stacks their parameters.

  `folds` has the fold of each example, and `load` reads the examples at some positions.
  """
  size, steps = recipe.fitted(len(folds) * (FOLDS - 1) / FOLDS)
  rate = optax.warmup_cosine_decay_schedule(0, recipe.learning_rate, steps // 20, steps)
  optimizer = training.make_optimizer(
    rate, weight_decay=recipe.prior / (len(folds) + _FEW)
  )
  step = jax.jit(training.make_step(task, optimizer), donate_argnums=0)
  constants, rng, trained = jax.device_put(task.constants), np.random.default_rng(0), []

  start = compiling.brief(
    lambda fold, batch: training.TrainState.create(init(fold, batch), optimizer, fold)
  )
  with terminal.progress_bar(name, FOLDS * steps, "step", leave=False) as bar:
    for fold in range(FOLDS):
      rows = np.flatnonzero((folds != fold) | (folds == fold).all())
      passes = [rng.permutation(rows) for _ in range(-(-steps * size // len(rows)))]
      order = np.concatenate(passes)[: steps * size].reshape(steps, size)
      state = start(fold, load(order[0]))
      for index in order:
        state, _ = step(state, load(index), None, constants)
        bar.update()
      trained.append(jax.device_get(state.params))
  return jax.tree.map(lambda *arrays: np.stack(arrays), *trained)
