"""Builds a captioner with synthetic data, for compiling, checking or timing it."""

import dataclasses
from collections.abc import Iterator

import jax
import numpy as np

from sgcap_jax._pipeline import stages
from sgcap_jax._pipeline.config.sections import CaptionerSettings
from sgcap_jax._pipeline.runs import networks
from sgcap_jax._pipeline.runs.lexicon import Lexicon
from sgcap_jax._pytrees import Params, PyTree
from sgcap_jax._runtime.parallel import Parallel
from sgcap_jax._text import focus, subwords
from sgcap_jax._text.vocabulary import NUM_SPECIAL, Vocabulary
from sgcap_jax._text.word_vectors import WordVectors
from sgcap_jax.data._batches.random_batches import random_batch
from sgcap_jax.data._graphs.graphs import MOST_ATTRIBUTES
from sgcap_jax.structs import Batch
from sgcap_jax.tasks import Captioning
from sgcap_jax.training import TrainState

_LABELS = [str(number) for number in range(200)]


class Trial:
  """A captioner built from `settings`, with a random batch of realistic shapes.

  Args:
    settings: the captioner's settings.
    words: the size of the vocabulary.
    regions: the number of regions per image.
    width: the size of a region's feature vector.
    images: the batch size.
  """

  def __init__(
    self,
    settings: CaptionerSettings,
    words: int,
    regions: int,
    width: int,
    images: int = 1,
  ) -> None:
    self._settings, sources = settings, settings.sources
    shape = len(_LABELS), sources.vectors.width
    vectors = np.random.default_rng(0).standard_normal(shape, np.float32)
    self._lexicon = Lexicon(
      Vocabulary(map(str, range(words - NUM_SPECIAL))),
      Vocabulary(_LABELS),
      WordVectors(_LABELS, vectors, 1.0) if sources.uses_graphs else None,
    )
    objects, relations = sources.graphs.limits
    sizes = dict(words=words, labels=len(_LABELS), length=sources.data.max_length)
    batch: PyTree = random_batch(
      images,
      regions=regions,
      width=width,
      objects=objects,
      relations=relations,
      **sizes,
    )
    attributes = np.zeros((images, objects, MOST_ATTRIBUTES), np.int32)
    graph = batch.graph.replace(
      scores=np.ones((images, objects + relations), np.float32),
      attributes=attributes if sources.graphs.attributes else None,
    )
    if sources.is_pretrained:
      text = np.full((images, subwords.GRAPH_TOKENS), NUM_SPECIAL, np.int32)
      graph = graph.replace(text=text)
    self.batch: Batch = batch.replace(
      regions=batch.regions if sources.uses_regions else None,
      graph=graph if sources.uses_graphs else None,
    )

  def captioning(self, platform: str | None = None) -> Captioning:
    """Builds the captioner that a run would use on `platform`, such as `gpu`.

    `platform` defaults to the JAX backend in use.
    """
    return networks.make_captioning(self._settings, self._lexicon, platform=platform)

  def for_training(self, batch: Batch) -> Batch:
    """Adds an all-zero `focus` and `graph_only` to `batch`, if training uses them."""
    if self._settings.obeys_graphs:
      shown: PyTree = np.zeros(len(batch.index), bool)
      batch = dataclasses.replace(batch, graph_only=shown)
    if not (self._settings.train.focus and self.captioning().model.can_steer):
      return batch
    is_pretrained = self._settings.sources.is_pretrained
    shape = (subwords.FOCUS_TOKENS,) if is_pretrained else focus.SHAPE
    empty: PyTree = np.zeros((*batch.captions.shape[:2], *shape), np.int32)
    return dataclasses.replace(batch, focus=empty)

  def steps(
    self, parallel: Parallel, captioning: Captioning, params: Params, batch: Batch
  ) -> Iterator[TrainState]:
    """Repeats a cross-entropy step on `batch` forever, yielding each new state."""
    train, name, size = self._settings.train, "cross_entropy", len(batch.index)
    task = stages.make_task(train, name, captioning, [[[NUM_SPECIAL]]])
    stage = stages.make_stage(train, name, task, images=10**6)
    update = stage.compile_update(parallel, 10**6, train.accumulate or 1, size)
    state = parallel.replicate(TrainState.create(params, stage.optimizer))
    constants = parallel.replicate((jax.random.key(0), task.constants))
    sharded = shard(parallel, self.for_training(batch))
    while True:
      state, _ = update(state, constants, sharded)
      yield state


def shard(parallel: Parallel, batch: Batch) -> Batch:
  """Shards `batch` across the devices. Every host must pass the whole batch."""
  rows = parallel.own_rows(size := len(batch.index))
  return parallel.shard(jax.tree.map(lambda x: x[rows], batch), size)


def zeros_like(shapes: PyTree) -> PyTree:
  return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
