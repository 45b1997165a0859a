"""Frozen weights, and models whose tokens are not the words that are scored."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import samples

from sgcap_jax import decoding, metrics, models, tasks
from sgcap_jax._text.vocabulary import EOS, PAD
from sgcap_jax.structs import Batch

KEY = jax.random.key(0)
CAPTIONS = samples.captions(0, [[3, 2], [2, 0], [1, 3]], 3)
BATCH = Batch(np.arange(3), *samples.inputs("no-graph", 0), CAPTIONS)


class Adapted(models.Captioner):
  """Every method reads a table, which lives in the given Flax collection."""

  collection: str

  def setup(self):
    shape = samples.WORDS, 8
    self.table = self.variable(self.collection, "table", jnp.zeros, shape).value
    self.adapter = nn.Dense(8)

  def encode(self, regions, graph):
    return (), regions.whole * self.table[0]

  def reserve(self, state, length):
    return state + self.table[1]

  def embed(self, word):
    return jnp.take(self.table, word, axis=0)

  def step(self, memory, h, embedded):
    h = jnp.tanh(self.adapter(h * self.table[2]) + embedded)
    return h, h

  def readout(self, h):
    return self.table @ h


def everything(captioning, params, constants):
  """Both tasks' losses and the adapter's gradient, validation, and every search."""
  cross_entropy = tasks.CrossEntropy(captioning)
  self_critical = tasks.SelfCritical(captioning, None, 2, "greedy")
  constants = constants | {"reward": lambda words, images: words.sum(-1)}

  def loss(params):
    both = cross_entropy, self_critical
    return sum(x.loss(params, constants, BATCH, KEY, 0)["loss"].total for x in both)

  value, gradients = jax.value_and_grad(loss)(params)
  decoder, encoding = captioning.with_constants(constants).encode(params, None, BATCH)
  decoder = dataclasses.replace(decoder, precomputed=decoder.precompute(samples.WORDS))
  return (
    (value, gradients["adapter"]),
    cross_entropy.predict(params, constants, BATCH),
    cross_entropy.validation_loss(params, constants, BATCH),
    decoding.beam_search(decoder, encoding, max_length=3, beam_size=2),
    decoding.attention_weights(decoder, BATCH.regions, None, CAPTIONS[:, 0]),
  )


@pytest.mark.parametrize("options", [{}, dict(skip_padding=True)])
def test_frozen_weights_act_as_parameters_would_and_come_as_an_argument(options):
  params = samples.params(Adapted("params"), BATCH.regions, None)
  trained = tasks.Captioning(Adapted("params"), max_length=3, **options)
  expected = jax.jit(lambda params: everything(trained, params, {}))(params)

  frozen = {"table": params.pop("table")}
  # A program that had these compiled into it would give NaN.
  poisoned = jax.tree.map(lambda x: x * np.nan, frozen)
  captioning = dataclasses.replace(trained, model=Adapted("frozen"), frozen=poisoned)
  assert tasks.CrossEntropy(captioning).constants["frozen"] is poisoned
  run = jax.jit(lambda *args: everything(captioning, *args))
  samples.assert_close(run(params, {"frozen": frozen}), expected)
  assert jax.eval_shape(captioning.init, KEY, BATCH).keys() == {"adapter"}


LETTERS = {4: "a", 5: "b", 6: " "}
WORDS = {"a": 4, "ab": 5, "ba": 6}


def spelled(text):
  ids = {letter: token for token, letter in LETTERS.items()}
  return np.pad([*map(ids.get, text), EOS], (0, 7 - len(text)))


def to_words(tokens):
  words = np.full_like(tokens, PAD)
  for place in np.ndindex(tokens.shape[:-1]):
    text = "".join(LETTERS.get(token, "") for token in tokens[place].tolist())
    ids = [*map(WORDS.get, text.split()), EOS]
    words[place][: len(ids)] = ids
  return words


class Speller(samples.Table):
  def steer(self, state, focus):
    return state


@pytest.mark.parametrize("has_focus", [False, True])
def test_a_model_that_spells_is_rewarded_and_scored_on_its_words(has_focus):
  rows = np.zeros((8, 7, 7), np.float32)
  rows[np.arange(8), :, spelled("ab ba a")] = 50  # It is sure of that caption.
  references = [[[5, 6]], [[6, 4, 4]], [[4]]]
  cider = metrics.CiderD.from_references(references)
  said = np.tile([5, 6, 4, EOS], (3, 1, 1))
  expected = np.asarray(cider(said, np.arange(3)))[:, 0]
  assert expected[0] > 1

  captioning = tasks.Captioning(
    Speller(7, 8), lambda words: words[:, :5].tolist(), 8, to_words=to_words
  )
  task = tasks.SelfCritical(captioning, cider, samples=2)
  captions = np.array([[spelled(text)] for text in ("ab ba", "ba a a", "a")])
  focus = np.full((3, 1, 3, 3, 4), 4) if has_focus else None
  batch = BATCH.replace(captions=captions, focus=focus)

  @jax.jit
  def first_images_reward(key):
    def loss(params):
      first = jax.tree.map(lambda x: x[:1], batch)
      totals = task.loss(params, task.constants, first, key, 0)
      return totals["loss"].total, totals["reward"].total / totals["reward"].count

    return jax.grad(loss, has_aux=True)({"rows": rows})[1]

  rewards = sorted({float(first_images_reward(jax.random.key(n))) for n in range(8)})
  # A focused sample gets a fifth of its score against the image's one caption.
  shares = [0.2, 1] if has_focus else [1]
  assert rewards == pytest.approx([share * expected[0] for share in shares], rel=1e-5)
  tokens = np.asarray(jax.jit(task.predict)({"rows": rows}, task.constants, BATCH))
  assert task.score(tokens) == [[5, 6, 4, EOS, PAD]] * 3
