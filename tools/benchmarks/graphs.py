"""Updates of the models that read or write graphs, at their default sizes."""

import math
from typing import Any

import jax
import numpy as np

from benchmarks import flops, synthetic
from benchmarks.sizes import Sizes
from benchmarks.timing import Workload
from benchmarks.updates import Learner
from sgcap_jax import defaults, models, tasks
from sgcap_jax._data import graphs
from sgcap_jax._data.graph_batching import numbering
from sgcap_jax._pipeline.parsing import job, networks
from sgcap_jax._text.vocabulary import PAD
from sgcap_jax.structs import Batch, GraphBatch
from sgcap_jax.tasks._relations import Relations

CAPTIONERS = ("combined", "no_graph", "cascade", "hierarchical")
_IMAGES = 10
_LABELS = [str(number) for number in range(150)]


def captioner(name: str, sizes: Sizes, options: dict[str, Any]) -> Workload:
  """Cross-entropy as in `configs/coco.py`, with every place in each graph taken."""
  config, key = defaults.captioning(), jax.random.key(0)
  width = 64 * math.ceil(sizes.hidden / 64)
  encoder = models.GatedGCN(len(_LABELS) + 1, width)
  model: models.Captioner = models.CombinedCaptioner(
    sizes.words, width, attention=sizes.attention, encoder=encoder
  )
  if name == "cascade":
    model = models.CascadeCaptioner(sizes.words, width, encoder=encoder)
  elif name == "hierarchical":
    model = models.HierarchicalCaptioner(sizes.words, hidden=width // 2)
  vectors = np.random.default_rng(0).normal(
    size=(len(_LABELS) + 1, config.vectors.width)
  )
  captioning = tasks.Captioning(model, lambda _: 0, 0, vectors.astype("f"), **options)
  limits = config.graphs.max_objects, config.graphs.max_relations
  parts: dict[str, Any] = dict(
    index=np.arange(_IMAGES),
    regions=synthetic.regions(sizes, _IMAGES),
    graph=None if name == "no_graph" else _graphs(_IMAGES, *limits),
    captions=synthetic.captions(sizes, _IMAGES),
  )
  batch = Batch(**parts)
  params = jax.jit(captioning._init)(key, captioning.label_vectors, batch)
  image = jax.tree.map(
    lambda x: x[0], captioning._inputs(captioning.label_vectors, batch)
  )
  found = flops.of_captioner(model, params, *image)
  facts = {
    "gflop": flops.of_update(found, _IMAGES, int(np.sum(batch.captions != PAD))) / 1e9,
    "image_mflop": found["encode"] / 1e6,
    "token_mflop": flops.of_token(found) / 1e6,
    "parameters": sum(x.size for x in jax.tree.leaves(params)),
  }
  settings = config.train.cross_entropy.task
  task = tasks.CrossEntropy(captioning, settings.label_smoothing)
  return Learner(params, config.train.optimizer).workload(task, batch, lambda _: facts)


def parser() -> Workload:
  """Message passing on labels and boxes, as `configs/parser.py` trains it."""
  config, key = defaults.parsing(), jax.random.key(0)
  parsing = networks.make_parsing(config, len(_LABELS), config.data.max_predicates)
  counts = np.ones(parsing.model.num_classes), np.ones(parsing.model.num_predicates)
  task = Relations(parsing, {}, *counts, **config.train.relations.task)
  index: Any = np.arange(config.train.batch_size)
  batch = GraphBatch(index, None, _graphs(len(index), objects=20, relations=20))
  params = job.random_params(parsing.model, None, key)

  def loss(params: Any, batch: GraphBatch) -> Any:
    return task.loss(params, {}, batch, key, index[0])["loss"].total

  facts = {"gflop": flops.count(jax.grad(loss), params, batch) / 1e9}
  return Learner(params, config.train.optimizer).workload(task, batch, lambda _: facts)


def _graphs(images: int, objects: int, relations: int) -> Any:
  made, encode = (
    synthetic.graphs(images, objects, relations, _LABELS),
    numbering(_LABELS),
  )
  return graphs.stack(made, encode, encode, objects, relations)
