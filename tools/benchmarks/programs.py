"""A config's steps as the trainer builds them, for devices that may be absent."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from benchmarks import synthetic
from benchmarks.sizes import CAPTIONS, Sizes
from sgcap_jax import _targets
from sgcap_jax._data import graphs
from sgcap_jax._data.records import Graph
from sgcap_jax._pipeline import assembly, fitting, searching, training
from sgcap_jax._pipeline.lexicon import Lexicon
from sgcap_jax._pipeline.parsing import job, networks, sourcing
from sgcap_jax._pipeline.workdir import PARSER_STAGES, STAGES
from sgcap_jax._text.vocabulary import NUM_SPECIAL, Vocabulary
from sgcap_jax._text.word_vectors import WordVectors
from sgcap_jax._training import optimizers
from sgcap_jax._training.parallel import Parallel
from sgcap_jax._training.state import TrainState
from sgcap_jax._training.step import make_step
from sgcap_jax.models._vision import backbones
from sgcap_jax.structs import Batch, GraphBatch
from sgcap_jax.tasks._proposals import Proposals
from sgcap_jax.tasks._relations import Relations

Programs = Iterator[tuple[str, Any]]
_LABELS = [str(number) for number in range(200)]
_ANNOTATED = 64  # objects and relations, to which a parser's graphs are padded


class _Shapes(Parallel):
  """Says where arrays would be, and puts none there."""

  def replicate(self, tree: Any) -> Any:
    return jax.tree.map(
      lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self.replicated), tree
    )

  def batch(self, one: Any, size: int) -> Any:
    """A sharded batch of images like this one."""
    rows = len(self.devices), math.ceil(size / len(self.devices))
    return jax.tree.map(
      lambda x: jax.ShapeDtypeStruct(
        (*rows, *x.shape[1:]), x.dtype, sharding=self.sharded
      ),
      one,
    )


def of_config(
  config: ConfigDict, devices: Sequence[Any], words: int, images: int, features: int
) -> Programs:
  parallel = _Shapes(devices=devices)
  is_parser = config.job == "parsing"
  if not is_parser:
    config = fitting.for_devices(config, len(devices), devices[0].platform)
  parser = config if is_parser else None
  if not is_parser and sourcing.needs_parser(config) and not config.graphs.parser:
    parser = sourcing._parser_config(config, None)
  if parser:
    training.check_config(parser, PARSER_STAGES, len(devices))
  if not is_parser:
    training.check_config(config, STAGES, len(devices))
    sizes = Sizes(words=words, regions=config.regions.count, features=features)
    yield from _captioner(config, parallel, sizes, images)
  if parser:
    yield from _parser(parser, parallel, images)


def _captioner(
  config: ConfigDict, parallel: _Shapes, sizes: Sizes, images: int
) -> Programs:
  # What these would come to on an accelerator.
  config.train.dtype = config.train.dtype.replace("auto", "bfloat16")
  config.train.skip_padding = bool(config.train.skip_padding)
  labels, has_graphs = Vocabulary(_LABELS), config.graphs.source != "none"
  vectors = np.ones((len(_LABELS), config.vectors.width), np.float32)
  lexicon = Lexicon(
    Vocabulary([f"w{number}" for number in range(sizes.words - NUM_SPECIAL)]),
    labels,
    WordVectors(_LABELS, vectors, 1.0) if has_graphs else None,
  )
  limits = config.graphs.max_objects, config.graphs.max_relations
  parts: dict[str, Any] = dict(
    index=np.zeros(1, np.int32),
    regions=None if config.regions.source == "none" else synthetic.regions(sizes, 1),
    graph=_graph(*limits) if has_graphs else None,
    captions=np.zeros((1, CAPTIONS, config.data.max_length), np.int32),
  )
  one, captioning = Batch(**parts), assembly.make_captioning(config, lexicon, np.mean)
  params = _zeros(captioning._init, jax.random.key(0), captioning.label_vectors, one)
  references = [
    [[word for word in caption if word >= NUM_SPECIAL] for caption in image]
    for image in synthetic.references(sizes, images).tolist()
  ]
  for stage in STAGES:
    settings = config.train[stage].task.to_dict()
    task = _targets.build(
      settings, f"train.{stage}.task", captioning=captioning, references=references
    )
    yield stage, _update(config, stage, task, params, one, parallel, images)
  yield "validation", _predict(config, task, params, one, parallel)
  search: Any = searching.make_search(config, captioning, sizes.words, params, parallel)
  weights, constants = search.args
  batch = parallel.batch(one, config.evaluate.batch_size)
  yield "decoding", search.func.lower(parallel.replicate(weights), constants, batch)


def _parser(config: ConfigDict, parallel: _Shapes, images: int) -> Programs:
  data, key = config.data, jax.random.key(0)
  parsing = networks.make_parsing(config, data.max_classes, data.max_predicates)
  side, index = config.regions.image_size, np.zeros(1, np.int32)
  pixels = np.zeros((1, side, side, 3), np.uint8) if parsing.proposals else None
  parts: Any = index, pixels, _graph(_ANNOTATED, _ANNOTATED)
  one, frozen, features = GraphBatch(*parts), dict[str, Any](), None
  if parsing.proposals:
    frozen["backbone"] = backbones.load(config.regions.backbone).convolutions()
    features = _zeros(lambda net, x: net(x).fine[0], frozen["backbone"], pixels)
    frozen["channels"] = np.ones((2, features.shape[-1]), np.float32)
    params = _zeros(parsing.proposals.init, key, features)["params"]
    task: Any = Proposals(parsing, dict(frozen), **config.train.proposals.task)
    yield "proposals", _update(config, "proposals", task, params, one, parallel, images)
    frozen["proposals"] = params
  model = parsing.model
  params = _zeros(lambda: job.random_params(model, features, key))
  counts = np.ones(model.num_classes), np.ones(model.num_predicates)
  task = Relations(parsing, frozen, *counts, **config.train.relations.task)
  yield "relations", _update(config, "relations", task, params, one, parallel, images)
  yield "parsing", _predict(config, task, params, one, parallel)


def _update(
  config: ConfigDict,
  stage: str,
  task: Any,
  params: Any,
  one: Any,
  parallel: _Shapes,
  images: int,
) -> Any:
  optimizer = optimizers.make_optimizer(**config.train.optimizer)
  plan = training.plan_of(config, stage, images)
  step = make_step(task, optimizer, plan, config.train.accumulate)
  state = jax.eval_shape(lambda x: TrainState.create(x, optimizer, 0), params)
  shared = parallel.replicate((state, (jax.random.key(0), task.constants)))
  batch = parallel.batch(one, config.train.batch_size)
  return parallel.map(step, is_update=True).lower(*shared, batch)


def _predict(
  config: ConfigDict, task: Any, params: Any, one: Any, parallel: _Shapes
) -> Any:
  shared = parallel.replicate((params, task.constants))
  batch = parallel.batch(one, config.evaluate.batch_size)
  return parallel.map(task.predict, is_update=False).lower(*shared, batch)


def _graph(objects: int, relations: int) -> Any:
  encode = Vocabulary(_LABELS).encode
  made = [Graph.empty()]
  return graphs.stack(made, encode, encode, objects, relations)


def _zeros(function: Any, *arguments: Any) -> Any:
  shapes = jax.eval_shape(function, *arguments)
  return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
