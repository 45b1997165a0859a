"""A config's programs as a run builds them, for devices that may be absent."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from ml_collections import ConfigDict
from PIL import Image

from sgcap_jax import _targets, defaults
from sgcap_jax._pipeline.captioning import captioner
from sgcap_jax._pipeline.captioning.search import Search
from sgcap_jax._pipeline.config import configs, resolve
from sgcap_jax._pipeline.config.sources import Sources
from sgcap_jax._pipeline.parsing import load_parser, networks, scoring
from sgcap_jax._pipeline.parsing.trained import TrainedParser
from sgcap_jax._pipeline.prepare.vision import perception
from sgcap_jax._pipeline.prepare.vision.backbone import digest_of_files
from sgcap_jax._pipeline.runs import stages
from sgcap_jax._pipeline.runs.lexicon import Lexicon
from sgcap_jax._pipeline.runs.workdir import STAGES
from sgcap_jax._pytrees import Params, PyTree
from sgcap_jax._runtime.parallel import AXIS, Parallel, mesh_of
from sgcap_jax._text import focus
from sgcap_jax._text.vocabulary import NUM_SPECIAL, Vocabulary
from sgcap_jax._text.word_vectors import WordVectors
from sgcap_jax.data._batches.random_batches import random_batch
from sgcap_jax.data._graphs import graphs
from sgcap_jax.data._graphs.graphs import MOST_ATTRIBUTES
from sgcap_jax.data._records import Graph
from sgcap_jax.metrics import DocumentFrequencies
from sgcap_jax.structs import Batch, GraphBatch
from sgcap_jax.tasks import Task
from sgcap_jax.tasks._proposals import Proposals
from sgcap_jax.tasks._relations import Relations
from sgcap_jax.training import Stage, TrainState
from sgcap_jax.vision import _backbones

Traced = jax.stages.Traced
Programs = dict[str, Callable[[], Traced]]  # Each is traced only when it is asked for.
_CELL = 32  # pixels along the side of a grid's cell, in most backbones
_LABELS = [str(number) for number in range(200)]
_ANNOTATED = 64  # objects and relations, to which a parser's graphs are padded


class Shapes(Parallel):
  """Says where arrays would be, and puts none there."""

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
    """A sharded batch of images like this one."""
    rows = len(self.devices), math.ceil(size / len(self.devices))
    return jax.tree.map(
      lambda x: jax.ShapeDtypeStruct(
        (*rows, *x.shape[1:]), x.dtype, sharding=self.sharded
      ),
      one,
    )


def programs(
  config: ConfigDict,
  devices: Sequence[jax.Device],
  *,
  memory: int | None = None,
  words: int = 9488,
  features: int = 768,
  references: Sequence[Sequence[Sequence[int]]] = (((4,),),) * 64,
) -> Programs:
  """A config's programs as a run builds them, to lower or to compile without data.

  Args:
    config: a captioner's or a parser's.
    devices: they may be absent, as those of a topology are.
    memory: the bytes of each, which size extraction's batches; None for a CPU.
    words: in the vocabulary.
    features: the width of a region.
    references: each training image's captions as ids, which size the reward's tables.

  Returns:
    By name, a function that traces the program: each stage's update, `validation`,
    `decoding`, `parsing`, and extraction's `detector`, `regions` and `graphs`.

  Example:
    traced = experiment.programs(experiment.open("run").config, jax.devices(), words=20)
    print(len(traced["decoding"]().lower().as_text()))
  """
  parallel = Shapes(mesh_of(devices), devices[0].platform)
  return on_mesh(config, parallel, (devices[0], memory), words, features, references)


def on_mesh(
  config: ConfigDict,
  parallel: Shapes,
  extraction: tuple[jax.Device, int | None],
  words: int,
  features: int,
  references: Sequence[Sequence[Sequence[int]]],
) -> Programs:
  """`programs` for any mesh. `extraction` has its own device, with so many bytes."""
  devices, images = parallel.devices, len(references)
  if config.job == "parsing":
    configs.check_trainable(config)
    return _Parser(config, parallel, images).programs()
  config = resolve.for_devices(config, len(devices), parallel.platform)
  configs.check_trainable(config)
  if config.graphs.source == "auto":
    is_parsed = config.graphs.parser or config.graphs.root
    config.graphs.source = "parser" if is_parsed else "captions"
  if config.train.focus is None:
    config.train.focus = resolve.FOCUS
  left_to_data = configs.open_keys(config)
  config = configs.with_keys_of(
    config, defaults.captioning(), left_to_data.__contains__
  )
  sources, parser = Sources.of(config), None
  found = _captioner(config, parallel, words, features, references)
  if sources.needs_parser and not sources.graphs.parser:
    parser = _Parser(configs.of_parser(sources, None), parallel, images)
    configs.check_trainable(parser.config)
    found |= parser.programs()
  return found | _extraction(sources, parser, *extraction)


def stand_ins(
  config: ConfigDict, words: int, features: int, regions: int
) -> tuple[Lexicon, Batch]:
  """A made-up lexicon, and a batch of one image with so many regions of that width."""
  sources, vectors = (
    Sources.of(config),
    np.ones((len(_LABELS), config.vectors.width), "f"),
  )
  lexicon = Lexicon(
    Vocabulary([f"w{number}" for number in range(words - NUM_SPECIAL)]),
    Vocabulary(_LABELS),
    WordVectors(_LABELS, vectors, 1.0) if sources.uses_graphs else None,
  )
  one = random_batch(
    1,
    words=words,
    labels=len(_LABELS),
    length=config.data.max_length,
    regions=regions,
    width=features,
    objects=config.graphs.max_objects,
    relations=config.graphs.max_relations,
  )
  graph: Any = one.graph
  nodes = np.ones((1, graph.labels.size + graph.predicates.size), np.float32)
  attributes = np.zeros((*graph.labels.shape, MOST_ATTRIBUTES), np.int32)
  graph = graph.replace(
    scores=nodes, attributes=attributes if config.graphs.attributes else None
  )
  one = dataclasses.replace(
    one,
    regions=one.regions if sources.uses_regions else None,
    graph=graph if sources.uses_graphs else None,
  )
  return lexicon, one


def _captioner(
  config: ConfigDict,
  parallel: Shapes,
  words: int,
  features: int,
  references: Sequence[Sequence[Sequence[int]]],
) -> Programs:
  cells = (config.regions.image_size // _CELL) ** 2
  regions = cells if config.regions.source == "grid" else config.regions.count
  lexicon, one = stand_ins(config, words, features, regions)
  train, size = config.train, config.evaluate.batch_size
  captioning = captioner.make_captioning(
    config.model, train, lexicon, config.decode.max_length, platform=parallel.platform
  )
  params = _zeros(captioning.init, jax.random.key(0), one)

  def stage(name: str) -> Stage:
    offered = dict(captioning=captioning, references=references)
    task = _targets.build(train[name].task, f"train.{name}.task", **offered)
    return stages.make_stage(train, name, task, len(references))

  def update(name: str) -> Traced:
    batch = one
    if train.focus and captioning.model.can_steer:
      none = np.zeros((*one.captions.shape[:2], *focus.SHAPE), np.int32)
      batch = dataclasses.replace(one, focus=none)  # type: ignore[arg-type]
    return _update(train, stage(name), params, batch, parallel, len(references))

  def validation() -> Traced:
    first = stage(STAGES[0])
    shared = parallel.replicate((params, first.task.constants))
    return first.compile_validation(parallel).trace(*shared, parallel.batch(one, size))

  def decoding() -> Traced:
    frequencies = functools.partial(DocumentFrequencies.of, references)
    given = captioning, params, words, config.decode, parallel, frequencies
    search = Search(*given).captions()
    return search.func.trace(*search.args, parallel.batch(one, size))  # type: ignore[attr-defined]

  updates = {name: functools.partial(update, name) for name in STAGES}
  return {**updates, "validation": validation, "decoding": decoding}


class _Parser:
  """A parser with the shapes of its config, and zeros for weights."""

  def __init__(self, config: ConfigDict, parallel: Shapes, images: int) -> None:
    self.config, self._parallel, self._images = config, parallel, images
    data, side = config.data, config.regions.image_size
    self._parsing = networks.make_parsing(config, data.max_classes, data.max_predicates)
    pixels = np.zeros((1, side, side, 3), np.uint8) if self._parsing.proposals else None
    parts: Any = np.zeros(1, np.int32), pixels, _graph(_ANNOTATED, _ANNOTATED)
    self._one = GraphBatch(*parts)

  def programs(self) -> Programs:
    first = {"proposals": self._proposals} if self._parsing.proposals else {}
    return {**first, "relations": self._relations, "parsing": self._recall}

  def trained(self) -> TrainedParser:
    (params, frozen), config = self._weights, self.config
    stored = {name: x for name, x in frozen.items() if name != "backbone"}
    return TrainedParser(
      config,
      stored | {"relations": params},
      classes=[str(n) for n in range(config.data.max_classes)],
      predicates=[str(n) for n in range(config.data.max_predicates)],
      backbone=digest_of_files(config.regions.backbone, None) if frozen else None,
      key="",
      coco_ids=[],
      scores={},
    )

  @functools.cached_property
  def _weights(self) -> tuple[Params, dict[str, PyTree]]:
    parsing, key = self._parsing, jax.random.key(0)
    frozen, features = dict[str, PyTree](), None
    if parsing.proposals:
      network = _backbones.load(self.config.regions.backbone).convolutions()
      features = _zeros(lambda net, x: net(x).fine[0], network, self._one.pixels)
      frozen = {
        "backbone": network,
        "channels": np.ones((2, features.shape[-1]), np.float32),
        "proposals": _zeros(parsing.proposals.init, key, features)["params"],
      }
    return _zeros(parsing.init, key, features), frozen

  def _proposals(self) -> Traced:
    frozen = dict(self._weights[1])
    params = frozen.pop("proposals")
    task = Proposals(self._parsing, frozen, **self.config.train.proposals.task)
    return self._update("proposals", task, params)

  def _relations(self) -> Traced:
    (params, frozen), model = self._weights, self._parsing.model
    counts = np.ones(model.num_classes), np.ones(model.num_predicates)
    task = Relations(self._parsing, frozen, *counts, **self.config.train.relations.task)
    return self._update("relations", task, params)

  def _recall(self) -> Traced:
    ranks = functools.partial(scoring.ranks_of_batch, self._parsing)
    parallel, size = self._parallel, self.config.evaluate.batch_size
    shared, batch = parallel.replicate(self._weights), parallel.batch(self._one, size)
    return parallel.map(ranks, is_update=False).trace(*shared, batch)

  def _update(self, name: str, task: Task, params: Params) -> Traced:
    stage = stages.make_stage(train := self.config.train, name, task, self._images)
    return _update(train, stage, params, self._one, self._parallel, self._images)


def _extraction(
  sources: Sources, parser: _Parser | None, device: jax.Device, memory: int | None
) -> Programs:
  """Extraction's programs, which load the pretrained networks for their shapes."""
  photo = Image.new("RGB", (640, 480))

  @functools.cache
  def extractors() -> perception.Perception:
    trained = parser.trained() if parser else None
    if sources.needs_parser and not trained:
      trained = load_parser.named(sources.graphs.parser)
    return perception.Perception(sources, trained, None)

  def from_pixels(name: str) -> Traced:
    extractor = getattr(extractors(), name)
    return extractor.network.trace(extractor.resize(photo), device, memory)

  def graphs() -> Traced:
    maker = extractors().graphs
    assert maker is not None
    objects = maker.as_objects(Graph.empty()) if maker.detector else None
    return maker.network.trace((maker.resize(photo), objects), device, memory)

  reads_pixels = False
  if sources.needs_parser:
    own = parser.config if parser else load_parser.named(sources.graphs.parser).config
    reads_pixels = networks.reads_pixels(own)
  detects = sources.detects_objects(reads_pixels)
  found: Programs = {}
  if detects or sources.detects_regions:
    found["detector"] = functools.partial(from_pixels, "detector")
  if sources.runs_backbone:
    found["regions"] = functools.partial(from_pixels, "regions")
  if sources.parses_relations or (sources.computes_graphs and not detects):
    found["graphs"] = graphs
  return found


def _update(
  train: ConfigDict,
  stage: Stage,
  params: Params,
  one: PyTree,
  parallel: Shapes,
  images: int,
) -> Traced:
  state = jax.eval_shape(lambda x: TrainState.create(x, stage.optimizer), params)
  shared = parallel.replicate((state, (jax.random.key(0), stage.task.constants)))
  steps = math.ceil(images / train.batch_size)
  update = stage.compile_update(parallel, steps, train.accumulate, train.batch_size)
  return update.trace(*shared, parallel.batch(one, train.batch_size))


def _graph(objects: int, relations: int) -> PyTree:
  encode = Vocabulary(_LABELS).encode
  return graphs.stack([Graph.empty()], encode, encode, objects, relations)


def _zeros(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
  shapes = jax.eval_shape(function, *arguments)
  return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
