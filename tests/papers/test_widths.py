"""The papers' captioners learn at the papers' widths, with the papers' optimisers."""

import dataclasses
import itertools

import jax
import numpy as np
import pytest
import runs
from PIL import Image

from sgcap_jax import data, decoding, defaults, experiment, tasks, training, vision
from sgcap_jax._pipeline import stages
from sgcap_jax._pipeline.config.sections import TrainSettings

IMAGES, BATCH, MOST_STEPS, CHECK_EVERY = 32, 8, 300, 20
LI = ("nic", "obj", "rel", "obj+rel-c", "obj+rel-a")
WANG = ("i", "g", "i+g", "g-ungated", "i+g-ungated")
PRESETS = {f"li-{row}": defaults.li2019(row) for row in LI}
PRESETS |= {f"wang-{row}": defaults.wang2019(row) for row in WANG}


def as_dense_as_a_parsers(graph):
  """Its first 8 objects with 50 relations: the true ones, then from their boxes."""
  labels, boxes = graph.labels[:8], graph.boxes[:8]
  true = zip(graph.pairs.tolist(), graph.predicates, strict=True)
  relations = {(s, o): name for (s, o), name in true if max(s, o) < len(labels)}
  for s, o in itertools.permutations(range(len(labels)), 2):
    relations.setdefault((s, o), "above" if boxes[s, 1] < boxes[o, 1] else "below")
  triples = [(s, name, o) for (s, o), name in relations.items()]
  return data.Graph.from_relations(labels, triples[:50], boxes)


def real_examples(folder):
  """COCO's photographs with one caption each, ResNet-50's grid, and dense graphs."""
  captioned = data.read_captions(folder / "coco_val2014")
  graphs = data.read_graphs(folder / "visual_genome_photos", captioned)
  graphs = {i: as_dense_as_a_parsers(graph) for i, graph in graphs.items()}
  chosen = [x for x in captioned if x.image_id in graphs][:IMAGES]
  backbone = vision.load_backbone("timm/resnet50.a1_in1k")
  pixels = [backbone.resize(Image.open(x.path).convert("RGB"), 224) for x in chosen]
  regions = vision.PerImage(vision.grid_regions, backbone)(pixels)
  return [
    data.Example(x.captions[0], features, boxes, whole, graphs[x.image_id])
    for x, (features, boxes, _, whole) in zip(chosen, regions, strict=True)
  ]


@pytest.fixture(scope="module")
def examples(real_data):
  return real_examples(real_data)


def progress(config, dataset):
  """Trains, and yields the step, a token's loss and the count of distinct captions."""
  sizes = dict(vocab_size=len(dataset.vocabulary), num_labels=len(dataset.labels))
  captioning = tasks.Captioning(experiment.build(config.model, **sizes))
  task = experiment.build(config.train.cross_entropy.task, captioning=captioning)
  config.train.batch_size = BATCH
  train = TrainSettings.read(config.train)
  optimizer = stages.make_stage(train, "cross_entropy", task, IMAGES).optimizer

  def inputs(batch):
    regions = None if config.regions.source == "none" else batch.regions
    graph = None if config.graphs.source == "none" else batch.graph
    return dataclasses.replace(batch, regions=regions, graph=graph)

  @jax.jit
  def judge(params, batch):
    encoded = captioning.encode(params, None, batch)
    log_probs = decoding.token_log_probs(*encoded, batch.captions)
    loss = -log_probs.sum() / (batch.captions != decoding.PAD).sum()
    return loss, decoding.greedy(*encoded, max_length=12)

  whole = inputs(dataset.load(slice(None)))
  params = jax.jit(captioning.init)(jax.random.key(0), whole)
  state = training.TrainState.create(params, optimizer)
  step = jax.jit(training.make_step(task, optimizer), donate_argnums=0)
  batches = itertools.islice(dataset.shuffled(BATCH, seed=0), MOST_STEPS)
  for number, batch in enumerate(batches, 1):
    state, _ = jax.block_until_ready(step(state, inputs(batch)))
    if number % CHECK_EVERY == 0:
      loss, captions = judge(state.params, whole)
      yield number, float(loss), len(np.unique(captions, axis=0))


def loss_of_word_frequencies(dataset):
  tokens = dataset.load(slice(None)).captions
  counts = np.unique(tokens[tokens != decoding.PAD], return_counts=True)[1]
  return -np.sum(counts * np.log(counts / counts.sum())) / counts.sum()


@runs.exhaustive
@pytest.mark.parametrize("name", PRESETS)
def test_it_learns_32_real_images(downloads, slow, examples, name):
  dataset = data.Dataset(examples, max_length=16)
  baseline = loss_of_word_frequencies(dataset)
  for step, loss, distinct in progress(PRESETS[name], dataset):
    print(f"{name}, step {step}: loss {loss:.2f} ({baseline:.2f}), {distinct} captions")
    if loss < baseline - 1 and distinct >= IMAGES // 2:
      return
  pytest.fail(f"{name} has not learned in {MOST_STEPS} steps.")
