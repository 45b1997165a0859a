"""The two losses against NumPy and against exact expectations."""

import functools

import equations
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import samples
from flax import struct

from sgcap_jax import UserError, decoding, metrics, tasks
from sgcap_jax._text.vocabulary import BOS, EOS, PAD
from sgcap_jax.decoding import _teacher
from sgcap_jax.structs import Batch

KEY = jax.random.key(0)
VOCAB, LENGTH = 6, 3  # two words and EOS
ALLOWED = np.array([EOS, 4, 5])


def captioning(model, **options):
  return tasks.Captioning(model, score=None, max_length=LENGTH, **options)


def real_setting(name="obj"):
  model, inputs = samples.MODELS[name].clone(dropout=0.0), samples.inputs(name, 0)
  captions = samples.captions(0, [[5, 2], [3, 0], [1, 4]], 5)
  return model, samples.params(model, *inputs), Batch(np.arange(3), *inputs, captions)


def totals(task, params, batch, epoch=0):
  return jax.jit(task.loss)(params, task.constants, batch, KEY, epoch)


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_cross_entropy_is_the_sum_over_real_tokens(smoothing):
  model, params, batch = real_setting()
  expected = 0
  for image, slot in np.ndindex(3, 2):
    caption, inputs = batch.captions[image, slot], (batch.regions, batch.graph)
    logits = equations.logits(model, params, inputs, image, [BOS, *caption[:-1]])
    for log_p, word in zip(equations.log_softmax(logits), caption, strict=True):
      if word != PAD:
        expected -= (1 - smoothing) * log_p[word] + smoothing * log_p.mean()
  found = totals(tasks.CrossEntropy(captioning(model), smoothing), params, batch)[
    "loss"
  ]
  assert (float(found.total), found.count) == (pytest.approx(expected, rel=1e-5), 15)


@pytest.mark.parametrize("unroll", [False, True])
def test_the_validation_loss_is_the_unsmoothed_loss(unroll):
  model, params, batch = real_setting()
  expected = totals(tasks.CrossEntropy(captioning(model)), params, batch)["loss"]
  task = tasks.CrossEntropy(captioning(model, unroll=unroll), label_smoothing=0.2)
  found = jax.jit(task.validation_loss)(params, task.constants, batch)
  assert found.count.tolist() == [7, 3, 5]
  assert float(found.total.sum()) == pytest.approx(float(expected.total), rel=1e-5)


def test_scheduled_sampling_starts_at_its_epoch_and_stops_rising():
  model, params, batch = real_setting()
  plain = totals(tasks.CrossEntropy(captioning(model)), params, batch)["loss"].total
  task = tasks.CrossEntropy(captioning(model), 0.0, 0.8, 0.4, sampling_every=2)
  at = functools.partial(jax.jit(task.loss), params, task.constants, batch, KEY)
  loss = [float(at(epoch)["loss"].total) for epoch in (0, 1, 2, 4, 9)]
  assert loss[:2] == pytest.approx([float(plain)] * 2)
  assert loss[1] != loss[2] != loss[3] == loss[4]


def test_scheduled_sampling_swaps_its_share_for_draws_after_the_swapped_history():
  rows = np.full((LENGTH, VOCAB, VOCAB), -99.0, np.float32)
  rows[:, [BOS, 4], 5] = rows[:, 5, EOS] = rows[:, EOS, EOS] = 0

  @jax.jit
  def swapped(rows):
    decoder = decoding.Decoder(samples.Table(VOCAB, LENGTH), {"rows": rows})
    encoded = decoder, decoder.encode(*samples.inputs("", 0))
    captions, keys = jnp.full((3, 900, 3), 4), jax.random.split(KEY, 3)
    return _teacher.scheduled_history(*encoded, captions, keys, 0.25)

  history = np.asarray(swapped(rows))
  assert (history != 4).mean() == pytest.approx(0.25, abs=0.02)
  assert set(history[..., 1][history[..., 0] == 5]) == {4, EOS}
  assert set(history[..., 1][history[..., 0] == 4]) == {4, 5}


@struct.dataclass
class Lookup:
  """A reward that is listed for every caption."""

  table: jax.Array

  def __call__(self, captions, images):
    return self.table[tuple(jnp.moveaxis(captions, -1, 0))]


def self_critical_gradient(rows, reward, images, **options):
  """The mean over samples of the gradient of the summed loss, and the totals."""
  skip_padding = options.pop("skip_padding", False)
  model = captioning(samples.Table(VOCAB, LENGTH), skip_padding=skip_padding)
  task = tasks.SelfCritical(model, reward, **options)
  regions = jax.tree.map(lambda x: x[np.zeros(images, int)], samples.inputs("", 0)[0])
  batch = Batch(np.arange(images), regions, None, np.zeros((images, 1, LENGTH), int))

  def loss(rows):
    found = totals(task, {"rows": rows}, batch)
    return found["loss"].total / found["reward"].count, found

  return jax.jit(jax.grad(loss, has_aux=True))(rows)


@pytest.mark.parametrize(
  "options",
  [
    dict(baseline="leave_one_out", samples=2),
    dict(baseline="leave_one_out", samples=3, skip_padding=True),
    dict(baseline="greedy", samples=2, temperature=0.5),
  ],
)
def test_the_self_critical_gradient_is_that_of_the_expected_reward(optimized, options):
  rng = np.random.default_rng(0)
  rows = rng.normal(size=(LENGTH, VOCAB, VOCAB)) / 2
  table, temperature = rng.random((VOCAB,) * LENGTH), options.get("temperature", 1)

  def expected_reward(rows):
    p = np.zeros_like(rows)
    p[..., ALLOWED] = np.exp(equations.log_softmax(rows[..., ALLOWED] / temperature))
    return sum(
      p[np.arange(len(c)), [BOS, *c[:-1]], c].prod() * table[(*c, PAD, PAD)[:LENGTH]]
      for c in samples.every_caption(VOCAB, LENGTH)
    )

  nudges = 1e-6 * np.eye(rows.size).reshape(-1, *rows.shape)
  exact = [expected_reward(rows + d) - expected_reward(rows - d) for d in nudges]
  exact = np.reshape(exact, rows.shape) / 2e-6
  found, sums = self_critical_gradient(
    rows.astype(np.float32), Lookup(jnp.float32(table)), 100_000, **options
  )
  assert np.linalg.norm(found + exact) < 0.03 * np.linalg.norm(exact)
  reward = sums["reward"].total / sums["reward"].count
  assert float(reward) == pytest.approx(expected_reward(rows), abs=0.003)


@pytest.mark.parametrize("skip_padding", [False, True])
def test_the_sampled_eos_receives_gradient(skip_padding):
  """Only the empty caption is rewarded, and its one token is EOS."""
  rows = np.zeros((LENGTH, VOCAB, VOCAB), np.float32)
  reward = Lookup(jnp.zeros((VOCAB,) * LENGTH).at[EOS, PAD, PAD].set(1))
  rows[0, BOS, 4] = (
    1e-3  # So the greedy baseline is 0, and other captions weigh nothing.
  )
  found, _ = self_critical_gradient(
    rows, reward, 5000, baseline="greedy", skip_padding=skip_padding
  )
  np.testing.assert_allclose(-found[0, BOS, ALLOWED] * 9, [2, -1, -1], atol=0.1)
  assert not found[1:].any()


def test_dropout_can_be_off_in_the_self_critical_stage():
  model, params, batch = real_setting()
  reward = metrics.CiderD.from_references([[[4, 5, 6]], [[5, 6]], [[7]]])

  def loss(rate, **options):
    task = tasks.SelfCritical(captioning(model.clone(dropout=rate)), reward, **options)
    return float(totals(task, params, batch)["loss"].total)

  assert loss(0.5, dropout=False) == pytest.approx(loss(0.0)) != loss(0.5)


def test_a_self_critical_step_stays_on_the_device():
  model, params, batch = real_setting("combined")
  reward = metrics.CiderD.from_references([[[4, 5, 6]], [[5, 6]], [[7]]])
  task = tasks.SelfCritical(captioning(model, unroll=True), reward, baseline="greedy")
  traced = jax.jit(task.loss).trace(params, task.constants, batch, KEY, 0)
  program = traced.lower().as_text()
  assert "dot_general" in program
  assert "callback" not in program
  assert "while[" not in str(traced.jaxpr)


@pytest.mark.parametrize("options", [{"samples": 1}, {"baseline": "mean"}])
def test_an_impossible_baseline_is_refused(options):
  with pytest.raises(UserError, match="baseline"):
    tasks.SelfCritical(captioning(None), None, **options)


def test_a_model_alone_makes_a_task_that_predicts_but_has_no_score():
  task = tasks.CrossEntropy(tasks.Captioning(samples.Table(VOCAB, 20)))
  batch = Batch(np.arange(3), *samples.inputs("", 0), None)
  params = task.captioning.init(KEY, batch)
  assert jax.tree.map(np.shape, params) == {"rows": (20, VOCAB, VOCAB)}
  predictions = jax.eval_shape(task.predict, params, task.constants, batch)
  assert predictions.shape == (3, 20)
  with pytest.raises(UserError, match="no score function"):
    task.score(np.zeros((3, 20), int))


def test_inputs_have_the_vectors_of_the_given_table_or_else_the_own():
  batch, table = real_setting()[2], np.arange(14, dtype=np.float16).reshape(7, 2)
  own = captioning(None, label_vectors=table)
  for given, used in [(None, table), (-table, -table)]:
    _, graph = own.inputs(batch, given)
    expected = np.float32(used[batch.graph.predicates])
    np.testing.assert_array_equal(graph.predicate_vectors, expected, strict=True)


def test_an_examples_key_follows_its_index():
  keys = tasks.example_keys(KEY, np.array([7, 2]))
  assert list(keys) == [jax.random.fold_in(KEY, 7), jax.random.fold_in(KEY, 2)]
