"""Each shortcut of `skip_padding` against the plain computation."""

import dataclasses
import functools
import sys

import equations
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import runs
import samples
from samples import assert_close

from sgcap_jax import UserError, decoding, metrics, models, tasks
from sgcap_jax._text.vocabulary import EOS, PAD
from sgcap_jax.decoding import _live_rows, _skip_padding
from sgcap_jax.structs import Batch

KEYS = jax.random.split(jax.random.key(1), 3)


class Hooked(models.Captioner):
  """It changes what its layers compute, and needs each matmul to be its own row's."""

  def setup(self):
    def halved(*arrays, dtype):
      return [x / 2 for x in arrays]

    self.table, self.adapted = nn.Embed(samples.WORDS, 6), nn.Dense(6)
    self.halved = nn.Dense(6, promote_dtype=halved)
    boxed = nn.with_partitioning(nn.initializers.normal(), (None, None))
    self.boxed = nn.Dense(6, kernel_init=boxed)
    self.mix, self.out = (nn.Dense(n, use_bias=False) for n in (6, samples.WORDS))

  def encode(self, regions, graph):
    return regions.whole, regions.whole[:6]

  def embed(self, word):
    def doubled(call, args, kwargs, context):
      return jax.tree.map(lambda y: 2 * y, call(*args, **kwargs))

    with nn.intercept_methods(doubled):
      return self.adapted(self.table(word))

  def step(self, memory, h, embedded):
    h = jnp.tanh(self.halved(h) + self.boxed(embedded) + own(self.mix, h))
    return h, h

  def readout(self, h):
    return own(self.out, h)


def own(layer, x):
  """The layer's result, but NaN, as is its derivative, if that is not of this input."""
  y = layer(x)
  error = jnp.abs(y - x @ layer.get_variable("params", "kernel")).max()
  return y * jnp.where(error < 1e-4, 1, jnp.nan)


MODELS = samples.MODELS | dict(
  unusual=samples.Unusual(), normalised=samples.Normalised(), hooked=Hooked()
)


@pytest.fixture(autouse=True)
def _treat_small_layers_as_large(monkeypatch):
  settings = dict(_WEIGHTS_PER_COUNT=12, _MOST_COUNTS=3, _ROW_BLOCK=2, _FEW_ROWS=4)
  for name, value in settings.items():
    monkeypatch.setattr(_live_rows, name, value)


def loss(model, inputs, skip_padding, params, captions, weights=None):
  decoder = decoding.Decoder(model, params, skip_padding)
  encoding = decoder.encode(*inputs, KEYS)
  return 3 * decoding.teacher_forced_loss(decoder, encoding, captions, weights=weights)


# The combined captioner has every layer of the hierarchical one.
@pytest.mark.parametrize(
  "name",
  [
    pytest.param("obj+rel-a", marks=runs.exhaustive),
    "combined",
    "unusual",
    "normalised",
    "hooked",
  ],
)
def test_loss_and_gradients_are_those_of_the_plain_loop(name):
  model, inputs = MODELS[name], samples.inputs(name, 0)
  params = samples.params(model, *inputs)
  quick, plain = (
    jax.jit(jax.value_and_grad(functools.partial(loss, model, inputs, skip_padding)))
    for skip_padding in (True, False)
  )
  rng = np.random.default_rng(0)
  extremes = [np.full((3, 4), length) for length in (0, 1, 6)]
  for seed, lengths in enumerate([*extremes, *rng.integers(0, 7, (12, 3, 4))]):
    arguments = params, samples.captions(seed, lengths, 6), rng.normal(size=(3, 4))
    assert_close(quick(*arguments), plain(*arguments))
  assert quick._cache_size() == 1, "the token count must not set a compiled shape"


@pytest.mark.parametrize("name", ["obj", "hooked"])
def test_the_trace_of_sampling_gives_the_gradients_of_teacher_forcing(name):
  model, inputs = MODELS[name], samples.inputs(name, 0)
  params = samples.params(model, *inputs)
  reward = metrics.CiderD.from_references([[[4, 5, 6]], [[5, 7, 8]], [[9, 10]]])
  batch = Batch(np.arange(3), *inputs, np.zeros((3, 1, 40), int))

  def compiled(skip_padding):
    captioning = tasks.Captioning(model, None, 0, skip_padding=skip_padding)
    task = tasks.SelfCritical(captioning, reward, 3, "greedy", temperature=0.8)

    def total(params, key):
      totals = task.loss(params, task.constants, batch, key, 0)
      return totals["loss"].total, totals

    return jax.jit(jax.grad(total, has_aux=True))

  quick, plain = compiled(True), compiled(False)
  for key in KEYS:
    gradients, totals = plain(params, key)
    assert_close(quick(params, key), (gradients, totals))
    assert totals["loss"].total != 0


# `test_steering` searches with two LSTMs.
@pytest.mark.parametrize("name", ["obj+rel-a", "unusual"])
def test_searches_find_the_same_captions(name):
  model, inputs = MODELS[name], samples.inputs(name, 0)

  @functools.partial(jax.jit, static_argnums=1)
  def searches(params, skip_padding):
    decoder = decoding.Decoder(model, params, skip_padding)
    precomputed = decoder.precompute(samples.WORDS)
    assert (precomputed is None) == (not skip_padding)
    decoder = dataclasses.replace(decoder, precomputed=precomputed)
    encoding, dropped = decoder.encode(*inputs), decoder.encode(*inputs, KEYS)
    return (
      decoding.beam_search(
        decoder, encoding, max_length=7, beam_size=4, length_penalty=3
      ),
      decoding.sample(decoder, dropped, KEYS, max_length=7, count=3),
    )

  lengths = set()
  for seed in range(10):
    params = samples.params(model, *inputs, seed, scale=1.0)
    (best, _), _ = expected = searches(params, False)
    assert_close(searches(params, True), expected)
    lengths.update(np.sum((best != PAD) & (best != EOS), axis=1).tolist())
  assert len(lengths) > 1


@pytest.mark.parametrize("transposed", [False, True])
def test_a_matmul_is_right_in_every_live_row(transposed):
  rng = np.random.default_rng(0)
  matrix = rng.normal(size=(2, 20)).astype(np.float32)

  def of_row(x, alive):
    given = matrix.T if transposed else matrix
    return _live_rows.multiply_live(x, given, alive, transposed=transposed, share=True)

  of_all = jax.jit(jax.vmap(jax.vmap(of_row)))
  for share in np.linspace(0, 1, 50):
    x, alive = np.float32(rng.integers(0, 2, (3, 5, 2))), rng.random((3, 5)) < share
    assert_close(of_all(x, alive)[alive], (x @ matrix)[alive])


def test_a_matmul_leaves_out_dead_and_repeated_rows():
  x = np.float32([[1, 2, 1, 3, 2, 1], [4, 5, 6, 7, 8, 9]])[..., None]
  alive = np.arange(6) < np.array([[6], [1]])
  rows = _live_rows._on_live_rows(lambda x: x * 0 + len(x), x, alive, 3, share=True)
  assert rows.max() == 4


def test_an_ensemble_may_be_mapped_over_its_parameters():
  model, inputs = MODELS["nic"], samples.inputs("", 0)
  members = [samples.params(model, *inputs, seed) for seed in range(2)]
  captions = samples.captions(0, [[5, 2], [3, 0], [1, 4]], 5)

  def gradients(skip_padding):
    one = jax.grad(functools.partial(loss, model, inputs, skip_padding))
    stacked = jax.tree.map(lambda *x: np.stack(x), *members)
    return jax.jit(jax.vmap(one, (0, None)))(stacked, captions)

  assert_close(gradients(True), gradients(False))


def test_a_second_derivative_is_refused():
  model, inputs = MODELS["nic"], samples.inputs("", 0)
  captions = samples.captions(0, [[2], [3], [1]], 3)

  def penalty(params):
    slope = jax.grad(functools.partial(loss, model, inputs, True))(params, captions)
    return sum(jnp.sum(x**2) for x in jax.tree.leaves(slope))

  with pytest.raises(UserError, match="skip_padding=False"):
    jax.eval_shape(jax.grad(penalty), samples.params(model, *inputs))


def test_each_matmul_is_made_once_and_only_for_live_rows(monkeypatch):
  model, inputs = MODELS["i"], samples.inputs("", 0)
  captions, counts = samples.captions(0, [[5, 2], [3, 1], [1, 4]], 5), []
  choose = _live_rows._on_enough_rows

  def counting(function, needed, *args):
    jax.debug.callback(lambda count: counts.append(int(count)), needed.sum())
    return choose(function, needed, *args)

  monkeypatch.setattr(_live_rows, "_on_enough_rows", counting)
  gradient = jax.grad(functools.partial(loss, model, inputs, True))
  jax.block_until_ready(jax.jit(gradient)(samples.params(model, *inputs), captions))
  jax.effects_barrier()
  layers, directions, tokens = 5, 3, 16
  pooling = 2  # The regions are this model's items, and need no gradient.
  assert sum(counts) == (layers * directions + pooling) * tokens


def test_a_layer_on_the_memory_is_not_recorded_for_each_token():
  model, inputs = MODELS["unusual"], samples.inputs("", 0)
  decoder = decoding.Decoder(model, samples.params(model, *inputs), skip_padding=True)
  words = jnp.ones((2, 3, 4), int)

  def trace():
    return decoder.stepper(decoder.encode(*inputs))._record(words, words > 0)

  calls = jax.eval_shape(trace).step["twice",]
  assert [x.shape for x, _ in calls] == [(*words.shape, samples.HIDDEN)]


@pytest.mark.parametrize(
  "options", [{}, dict(skip_padding=True, dtype="bfloat16", unroll=True)]
)
def test_the_plain_path_needs_neither_this_module_nor_an_interceptor(
  options, monkeypatch
):
  monkeypatch.setitem(sys.modules, _skip_padding.__name__, None)  # Importing it fails.
  monkeypatch.delattr(nn, "intercept_methods")
  caption = [4, EOS, PAD]
  batch = Batch(np.arange(3), *samples.inputs("", 0), np.tile(caption, (3, 1, 1)))
  rows = np.zeros((3, 5, 5), np.float32)
  rows[0, :, 4] = rows[1, :, EOS] = 1  # It favours that caption, whatever it has read.
  captioning = tasks.Captioning(samples.Table(5, 3), **options)

  def gradient(task, params):
    def total(params):
      return task.loss(params, task.constants, batch, KEYS[0], 99)["loss"].total

    return jax.grad(total)(params)["rows"].sum(axis=1)

  @jax.jit
  def run(params):
    decoder, _ = encoded = captioning.encode(params, None, batch)
    assert decoder.precompute(5) is None
    captions = (
      decoding.greedy(*encoded, max_length=3),
      decoding.sample(*encoded, KEYS, max_length=3, top_k=1)[:, 0],
      decoding.beam_search(*encoded, max_length=3, beam_size=1)[0],
    )
    cross_entropy = tasks.CrossEntropy(captioning, scheduled_sampling=0.5)
    self_critical = tasks.SelfCritical(
      captioning, lambda x, _: x[..., 0] / 4, 8, "greedy"
    )
    return captions, gradient(cross_entropy, params), gradient(self_critical, params)

  captions, cross_entropy, self_critical = jax.device_get(run({"rows": rows}))
  assert np.all(np.array(captions) == caption)
  expected = 3 * (np.exp(equations.log_softmax(rows[:2, 0])) - np.eye(5)[caption[:2]])
  assert_close(cross_entropy[:2], expected)
  assert self_critical[0, 4] < 0 < self_critical[0, EOS]  # Word 4 is rewarded.
  with pytest.raises(ImportError):
    decoding.Decoder(captioning.model, {}, skip_padding=True).precompute(5)
