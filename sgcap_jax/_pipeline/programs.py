"""Traces a config's JAX programs without data, even for devices that are absent."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from ml_collections import ConfigDict

from sgcap_jax._pipeline import stages
from sgcap_jax._pipeline.config import configs
from sgcap_jax._pipeline.config.sections import (
  CaptionerSettings,
  JobSettings,
  ParserSettings,
)
from sgcap_jax._pipeline.parsing import job, load_parser
from sgcap_jax._pipeline.prepare import resolve
from sgcap_jax._pipeline.runs import networks
from sgcap_jax._pipeline.runs.parser import (
  RunningParser,
  TrainedParser,
  backbone_files_hash,
)
from sgcap_jax._pipeline.runs.workdir import STAGES
from sgcap_jax._pipeline.search import Search
from sgcap_jax._pipeline.sources.perception import Perception
from sgcap_jax._pipeline.sources.regions import Grid
from sgcap_jax._pipeline.sources.source import Source
from sgcap_jax._pipeline.trial import Trial, zeros_like
from sgcap_jax._pytrees import Params, PyTree
from sgcap_jax._runtime.parallel import AXIS, Parallel, mesh_of
from sgcap_jax._text.vocabulary import Vocabulary
from sgcap_jax.data._graphs import graphs
from sgcap_jax.data._records import Graph
from sgcap_jax.metrics import DocumentFrequencies
from sgcap_jax.structs import GraphBatch
from sgcap_jax.tasks import Task
from sgcap_jax.tasks._parser_tasks import Relations, ranks_of_batch
from sgcap_jax.training import Stage, TrainState

Traced = jax.stages.Traced
Programs = dict[str, Callable[[], Traced]]  # Calling a value traces that program.
_CELL = 32  # the stride of most backbones' feature grids, in pixels
_ANNOTATED = 64  # A parser's graphs are padded to this many objects and relations.


class Shapes(Parallel):
  """Stands in for `Parallel`, with shapes and shardings in place of arrays."""

  def __init__(self, mesh: Mesh | AbstractMesh, platform: str) -> None:
    self._mode, self._mesh, self.platform = "shard_map", mesh, platform  # type: ignore[assignment]
    self.devices, self.spans_hosts = [None] * mesh.size, False
    self.replicated = NamedSharding(mesh, PartitionSpec())
    self.sharded = NamedSharding(mesh, PartitionSpec(AXIS))

  def replicate(self, tree: PyTree) -> PyTree:
    return jax.tree.map(
      lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self.replicated), tree
    )

  def batch(self, one: PyTree, size: int) -> PyTree:
    """Returns the shapes of a sharded batch of `size` images, each like `one`."""
    rows = len(self.devices), math.ceil(size / len(self.devices))
    return jax.tree.map(
      lambda x: jax.ShapeDtypeStruct(
        (*rows, *x.shape[1:]), x.dtype, sharding=self.sharded
      ),
      one,
    )

  def trace_update(
    self, settings: JobSettings, stage: Stage, params: Params, one: PyTree, images: int
  ) -> Traced:
    """Traces a training step. `one` is an example, and `images` the data set's size."""
    size, accumulate = settings.train.batch_size, settings.train.accumulate
    state = jax.eval_shape(lambda x: TrainState.create(x, stage.optimizer), params)
    shared = self.replicate((state, (jax.random.key(0), stage.task.constants)))
    update = stage.compile_update(self, math.ceil(images / size), accumulate, size)
    return update.trace(*shared, self.batch(one, size))


def programs(
  config: ConfigDict,
  devices: Sequence[jax.Device],
  *,
  memory: int | None = None,
  words: int = 9488,
  features: int = 768,
  references: stages.References = (((4,),),) * 64,
) -> Programs:
  """Builds the JAX programs that a run would compile, without needing any data.

  Args:
    config: a captioner's or a parser's config.
    devices: the devices to compile for. They may come from an offline topology.
    memory: the bytes per device, which set extraction batch sizes; None for a CPU.
    words: the size of the vocabulary.
    features: the dimension of a region's features.
    references: each training image's captions as ids, to size the CIDEr tables.

  Returns:
    A dict of functions that each trace one program. Its keys are the training stages,
    `validation`, `decoding`, `parsing`, `detector`, `regions` and `graphs`, as used.

  Example:
    traced = experiment.programs(experiment.open("run").config, jax.devices(), words=20)
    print(len(traced["decoding"]().lower().as_text()))
  """
  parallel = Shapes(mesh_of(devices), devices[0].platform)
  if config.job == "parsing":
    return _Parser(config, parallel, len(references)).programs()
  config = resolve.for_devices(config, len(parallel.devices), parallel.platform)
  configs.check_trainable(config)
  settings = CaptionerSettings.read(resolve.without_data(config))
  sources, parser = settings.sources, None
  traced = _captioner(settings, parallel, words, features, references)
  if sources.needs_parser and sources.graphs.parser:
    parser = RunningParser.loaded(load_parser.named(sources.graphs.parser), sources)
  elif sources.needs_parser:
    untrained = _Parser(configs.for_parser(sources, None), parallel, len(references))
    parser = RunningParser(untrained.settings, untrained.trained)
    traced |= untrained.programs()

  def trace(source: Source) -> Traced:
    return source.network.trace(source.example_input(), devices[0], memory)

  for source in Perception(sources, parser).steps:
    if source.program:  # Tracing it loads a pretrained network, for its shapes.
      traced[source.program] = functools.partial(trace, source)
  return traced


def _captioner(
  settings: CaptionerSettings,
  parallel: Shapes,
  words: int,
  features: int,
  references: stages.References,
) -> Programs:
  regions, train = settings.sources.regions, settings.train
  cells = (regions.image_size // _CELL) ** 2
  count = cells if regions.source == "grid" else regions.count
  if settings.sources.is_pretrained:  # Its language model takes only its own tower's.
    shape = Grid(regions, None).settings
    count, features = shape["count"], shape["width"]
  trial, size = Trial(settings, words, count, features), settings.evaluate.batch_size
  captioning, one = trial.captioning(parallel.platform), trial.batch
  # A call back to the host cannot be compiled for a device that is absent.
  captioning = dataclasses.replace(captioning, to_words=None)
  params = _zeros(captioning.init, jax.random.key(0), one)

  def stage(name: str) -> Stage:
    task = stages.make_task(train, name, captioning, references)
    return stages.make_stage(train, name, task, len(references))

  def update(name: str) -> Traced:
    batch = trial.for_training(one)
    return parallel.trace_update(settings, stage(name), params, batch, len(references))

  def validation() -> Traced:
    first = stage(STAGES[0])
    shared = parallel.replicate((params, first.task.constants))
    return first.compile_validation(parallel).trace(*shared, parallel.batch(one, size))

  def decoding() -> Traced:
    frequencies = functools.partial(DocumentFrequencies.of, references)
    decode = settings.decode
    search = Search(captioning, params, words, decode, parallel, frequencies).captions()
    return search.func.trace(*search.args, parallel.batch(one, size))  # type: ignore[attr-defined]

  updates = {name: functools.partial(update, name) for name in STAGES}
  return {**updates, "validation": validation, "decoding": decoding}


class _Parser:
  """Traces a scene-graph parser's programs, using all-zero weights."""

  def __init__(self, config: ConfigDict, parallel: Shapes, images: int) -> None:
    configs.check_trainable(config)
    self._config, self._parallel, self._images = config, parallel, images
    self.settings = settings = ParserSettings.read(config)
    data, side = settings.data, settings.network.image_size
    self._parsing = networks.make_parsing(
      settings, data.max_classes, data.max_predicates
    )
    pixels = (
      np.zeros((1, side, side, 3), np.uint8) if self._parsing.finds_objects else None
    )
    encode = Vocabulary([]).encode
    graph = graphs.stack([Graph.empty()], encode, encode, _ANNOTATED, _ANNOTATED)
    parts: PyTree = np.zeros(1, np.int32), pixels, graph
    self._one = GraphBatch(*parts)

  def programs(self) -> Programs:
    first = {"proposals": self._proposals} if self._parsing.finds_objects else {}
    return {**first, "relations": self._relations, "parsing": self._recall}

  def trained(self) -> TrainedParser:
    (params, frozen), config = self._weights, self._config
    stored = {name: x for name, x in frozen.items() if name != "backbone"}
    return TrainedParser(
      config,
      stored | {"relations": params},
      classes=[str(n) for n in range(config.data.max_classes)],
      predicates=[str(n) for n in range(config.data.max_predicates)],
      backbone=backbone_files_hash(self.settings.network.name, None)
      if frozen
      else None,
      key="",
      coco_ids=[],
      scores={},
    )

  @functools.cached_property
  def _weights(self) -> tuple[Params, dict[str, PyTree]]:
    parsing, key = self._parsing, jax.random.key(0)
    frozen, features = dict[str, PyTree](), None
    if parsing.finds_objects:
      network = networks.load_backbone(self.settings).convolutions()
      maps = _zeros(lambda net, x: net(x).fine, network, self._one.pixels)
      frozen = {
        "backbone": network,
        "channels": np.ones((2, maps.shape[-1]), np.float32),
      }
      if self.settings.detector.weights:
        shape = parsing.model.num_classes - 1, network.module.query_width
        frozen["queries"] = np.zeros(shape, np.float32)
      features = jax.tree.map(lambda x: x[0], _zeros(parsing.from_maps, frozen, maps))
      task = job.proposal_task(self.settings, parsing, frozen)
      frozen["proposals"] = _zeros(task.init, key, features)
    return _zeros(parsing.init, key, features), frozen

  def _proposals(self) -> Traced:
    frozen = dict(self._weights[1])
    params = frozen.pop("proposals")
    return self._update(
      "proposals", params, job.proposal_task(self.settings, self._parsing, frozen)
    )

  def _relations(self) -> Traced:
    (params, frozen), model = self._weights, self._parsing.model
    counts = np.ones(model.num_classes), np.ones(model.num_predicates)
    options = self.settings.train.stages["relations"].task
    return self._update(
      "relations", params, Relations(self._parsing, frozen, *counts, **options)
    )

  def _recall(self) -> Traced:
    ranks = functools.partial(ranks_of_batch, self._parsing)
    parallel, size = self._parallel, self.settings.evaluate.batch_size
    shared, batch = parallel.replicate(self._weights), parallel.batch(self._one, size)
    return parallel.map(ranks, is_update=False).trace(*shared, batch)

  def _update(self, name: str, params: Params, task: Task) -> Traced:
    train = self.settings.train
    stage = stages.make_stage(train, name, task, self._images)
    return self._parallel.trace_update(
      self.settings, stage, params, self._one, self._images
    )


def _zeros(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
  return zeros_like(jax.eval_shape(function, *arguments))
