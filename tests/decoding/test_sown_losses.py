"""Losses that a model sows, against a loop over images, captions and tokens."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import parsing_samples
import pytest
import samples
from flax import struct

from sgcap_jax import UserError, decoding, defaults, models, tasks
from sgcap_jax.decoding import _live_rows
from sgcap_jax.structs import Batch, GraphBatch, Parse, Totals

KEY = jax.random.key(0)
CAPTIONS = samples.captions(0, [[3, 2], [2, 0], [1, 3]], 3)
BATCH = Batch(np.arange(3), samples.inputs("", 0)[0], None, CAPTIONS)
WEIGHTS = {"loss/regions": 1, "loss/size": 2, "loss/probe": 3, "loss/logits": 4}


class Layer(nn.Module):
  @nn.compact
  def __call__(self, x):
    y = jnp.tanh(nn.Dense(4)(x))
    self.sow("losses", "size", y**2)
    return y


class Sowing(models.Captioner):
  """It sows in each method and in submodules. `head` serves a sown loss alone."""

  def setup(self):
    self.first, self.word, self.cell = Layer(), Layer(), Layer()
    self.table, self.head = nn.Embed(samples.WORDS, 4), nn.Dense(3)
    self.out = nn.Dense(samples.WORDS)

  def encode(self, regions, graph):
    h = self.first(regions.whole)
    total = jnp.sum(regions.features[:, :4] @ h, where=regions.mask)
    self.sow("losses", "regions", Totals(total, regions.mask.sum()))
    return regions.whole[:4], h

  def embed(self, word):
    return self.word(self.table(word))

  def step(self, memory, h, embedded):
    h = self.cell(self.cell(h * memory + embedded))
    if self.is_mutable_collection("losses"):
      self.sow("losses", "probe", Totals(jnp.sum(self.head(h) ** 2), 2))
    return h, h

  def readout(self, h):
    logits = self.out(h)
    self.sow("losses", "logits", jax.nn.logsumexp(logits) ** 2)
    return logits


MODEL = Sowing()
PARAMS = samples.params(MODEL, BATCH.regions, None)


def by_hand(params, captions):
  """`Sowing`'s losses as {name: (total, count)}, without Flax's or our machinery."""
  found = {name: [0, 0] for name in WEIGHTS}

  def add(name, total, count):
    found[f"loss/{name}"][0] += total
    found[f"loss/{name}"][1] += count

  def dense(p, x):
    return x @ p["kernel"] + p["bias"]

  def layer(name, x):
    y = np.tanh(dense(params[name]["Dense_0"], x))
    add("size", np.sum(y**2), 4)
    return y

  regions = BATCH.regions
  for whole, features, mask, own in zip(
    regions.whole, regions.features, regions.mask, captions, strict=True
  ):
    first = layer("first", whole)
    add("regions", np.sum(features[mask, :4] @ first), mask.sum())
    for caption in own:
      h = first
      for word in [decoding.BOS, *caption][: np.count_nonzero(caption)]:
        embedded = layer("word", params["table"]["embedding"][word])
        h = layer("cell", layer("cell", h * whole[:4] + embedded))
        add("probe", np.sum(dense(params["head"], h) ** 2), 2)
        add("logits", np.log(np.exp(dense(params["out"], h)).sum()) ** 2, 1)
  return found


def check(task, captions, tolerance):
  """Compares the totals, and each parameter's gradient along a random direction."""

  def weighted(params):
    totals = task.loss(params, task.constants, BATCH, KEY, 0)
    return sum(w * totals[name].total for name, w in WEIGHTS.items()), totals

  gradients, totals = jax.jit(jax.grad(weighted, has_aux=True))(PARAMS)
  assert {name for name in totals if "/" in name} == set(WEIGHTS)
  for name, (total, count) in by_hand(PARAMS, captions).items():
    assert float(totals[name].total) == pytest.approx(total, rel=tolerance)
    assert totals[name].count == count

  leaves, tree = jax.tree.flatten(jax.tree.map(np.float64, PARAMS))

  def nudged(n, by):
    params = tree.unflatten([x + by if i == n else x for i, x in enumerate(leaves)])
    return sum(WEIGHTS[name] * x[0] for name, x in by_hand(params, captions).items())

  rng = np.random.default_rng(0)
  for n, gradient in enumerate(jax.tree.leaves(jax.device_get(gradients))):
    direction = rng.normal(size=gradient.shape)
    slope = (nudged(n, 1e-6 * direction) - nudged(n, -1e-6 * direction)) / 2e-6
    error = abs(np.sum(gradient * direction) - slope)
    assert error < 3 * tolerance * np.linalg.norm(gradient)


PATHS = pytest.mark.parametrize(
  ("options", "tolerance"),
  [
    ({}, 1e-4),
    (dict(skip_padding=True), 1e-4),
    (dict(unroll=True, dtype=jnp.bfloat16), 0.02),
  ],
)


@pytest.fixture(autouse=True)
def _treat_small_layers_as_large(monkeypatch):
  for name, value in dict(_WEIGHTS_PER_COUNT=6, _MOST_COUNTS=2, _ROW_BLOCK=2).items():
    monkeypatch.setattr(_live_rows, name, value)


@PATHS
def test_cross_entropy_returns_them_for_real_tokens(options, tolerance):
  check(tasks.CrossEntropy(tasks.Captioning(MODEL, **options)), CAPTIONS, tolerance)


@struct.dataclass
class Length:
  def __call__(self, captions, images):
    return jnp.count_nonzero(captions, axis=-1).astype(float)


@PATHS
def test_self_critical_training_returns_those_of_its_samples(options, tolerance):
  captioning = tasks.Captioning(MODEL, **options)

  @jax.jit
  def sample(params):
    keys = tasks.example_keys(jax.random.split(KEY)[1], BATCH.index)
    encoded = captioning.encode(params, None, BATCH)
    return decoding.sample(*encoded, keys, max_length=3, count=6)

  captions = np.asarray(sample(PARAMS))
  assert (captions == decoding.PAD).any()
  check(tasks.SelfCritical(captioning, Length(), 6, "greedy"), captions, tolerance)


def run(function, params, skip_padding=False):
  captioning = tasks.Captioning(MODEL, skip_padding=skip_padding)
  return function(*captioning.encode(params, None, BATCH), CAPTIONS)


def test_teacher_forcing_returns_them_beside_the_logits():
  logits, sown = jax.jit(functools.partial(run, decoding.teacher_forcing))(PARAMS)
  assert logits.shape == (*CAPTIONS.shape, samples.WORDS)
  for name, expected in by_hand(PARAMS, CAPTIONS).items():
    np.testing.assert_allclose([sown[name].total, sown[name].count], expected, 1e-4)


@pytest.mark.parametrize(
  ("function", "skip_padding"),
  [
    (decoding.teacher_forced_loss, False),
    (decoding.teacher_forced_loss, True),
    (decoding.teacher_forced_logits, False),
    (decoding.token_log_probs, False),
  ],
)
def test_what_cannot_return_them_has_a_value_but_no_gradient(function, skip_padding):
  total = jax.jit(lambda params: run(function, params, skip_padding).sum())
  total.lower(PARAMS)
  with pytest.raises(UserError, match=r"loss/logits.*teacher_forced_totals"):
    jax.eval_shape(jax.grad(total), PARAMS)


def test_they_are_not_among_the_parameters():
  params = jax.eval_shape(tasks.Captioning(MODEL).init, KEY, BATCH)
  assert set(params) == {"first", "word", "cell", "table", "head", "out"}


class SowingParser(models.Parser):
  reads_pixels = False

  @nn.compact
  def __call__(self, candidates):
    logits = self.param("logits", nn.initializers.zeros, (self.num_predicates,))
    self.sow("losses", "size", logits**2)
    return Parse(jnp.tile(logits, (len(candidates.pairs), 1)))


def test_a_parsers_are_summed_over_the_images():
  settings = defaults.parsing("full").train.relations.task.to_dict()
  parsing = tasks.Parsing(SowingParser(5, 4))
  task = tasks.Relations(parsing, {}, np.ones(5), np.ones(4), **settings)
  boxes = parsing_samples.random_boxes(0, 2)
  truth = parsing_samples.truth_of([1, 4], boxes, [(0, 2, 1)])
  batch = GraphBatch(
    np.arange(2), None, jax.tree.map(lambda x: np.stack([x, x]), truth)
  )
  totals = jax.jit(task.loss)({"logits": np.arange(4.0)}, {}, batch, KEY, 0)
  assert (totals["loss/size"].total, totals["loss/size"].count) == (28, 8)
