"""Copying the names of a graph's objects: their words, and the logits that they get."""

import dataclasses
import functools

import equations
import jax
import numpy as np
import pytest
import samples

from sgcap_jax import data, decoding, models
from sgcap_jax.data._batches import batching
from sgcap_jax.data._records import Graph

PLAIN = samples.MODELS["combined"]
COPYING = PLAIN.clone(copies=True)
CAPTIONS = samples.captions(0, [[5, 3], [6, 1], [2, 4]], 6)


def named_inputs():
  """The padding has names and scores too, which must change nothing."""
  rng, (regions, graph) = np.random.default_rng(0), samples.inputs("combined", 0)
  shape = (*graph.labels.shape, 2, 2)
  names = rng.integers(4, samples.WORDS, shape) * (rng.random(shape) < 0.6)
  scores = rng.random((3, 5 + 6), np.float32) ** 4
  return regions, dataclasses.replace(graph, names=names, scores=scores)


def logits_of(model, params, inputs, focus=None):
  decoder = decoding.Decoder(model, params)
  encoding = decoder.encode(*inputs).focused(focus)
  return decoding.teacher_forced_logits(decoder, encoding, CAPTIONS)


def test_logits_follow_the_equations():
  inputs = _, graph = named_inputs()
  params = samples.params(COPYING, *inputs)
  actual = np.asarray(logits_of(COPYING, params, inputs))
  # With this output layer, the plain equations give h_t.
  reading_h = params | {"logits": {"kernel": np.eye(samples.HIDDEN)}}
  cases = set()
  for image, slot in np.ndindex(3, 2):
    caption = CAPTIONS[image, slot]
    words = [decoding.BOS, *caption[caption != 0][:-1]]
    for t, h in enumerate(equations.logits(PLAIN, reading_h, inputs, image, words)):
      expected = equations.affine(params["logits"], h)
      gates = equations.affine(params["copying"]["gates"], h).reshape(3, 2)
      for j in np.flatnonzero(graph.object_mask[image]):
        for forms, (a, b, r) in zip(graph.names[image, j], gates.T, strict=True):
          cases.add(is_said := bool({*forms} & {*words[: t + 1]}))
          log_score = np.log(max(graph.scores[image, j], 0.01))
          for form in forms[forms != 0]:
            expected[form] += r - 1 if is_said else a + 4 + (b + 1) * log_score
      samples.assert_close(actual[image, slot, t], expected)
  assert cases == {False, True}


def test_a_focus_and_the_names_each_add_their_own_bonus():
  inputs, steered = named_inputs(), PLAIN.clone(steerable=True)
  both = COPYING.clone(steerable=True)
  params = samples.params(both, *inputs)
  params["copying"]["gates"]["kernel"][:] = 0  # The focus changes h_t.
  focus = np.zeros((3, 2, 3, 3, 4), np.int32)
  focus[:, :, 0, -1, 0] = 5
  with_focus, without = (
    logits_of(both, params, inputs, x) - logits_of(steered, params, inputs, x)
    for x in (focus, None)
  )
  assert abs(without).max() > 1
  samples.assert_close(with_focus, without)


def test_the_transformer_adds_the_same_bonuses_in_one_pass_and_word_by_word():
  inputs = named_inputs()
  plain = models.TransformerCaptioner(
    samples.WORDS, 8, layers=1, heads=2, encoder=PLAIN.encoder, steerable=True
  )
  model = plain.clone(copies=True)
  params = samples.params(model, *inputs)
  focus = np.zeros((3, 2, 3, 3, 4), np.int32)
  focus[:, :, 0, -1, 0] = 5

  def by_steps(model, regions, graph, focus, words):
    memory, state = model.encode(regions, graph)
    state, logits = model.steer(model.reserve(state, len(words)), focus), []
    for word in words:
      state, output = model.step(memory, state, model.embed(word))
      logits.append(model.readout(output))
    return logits

  first = jax.tree.map(lambda x: x[0], inputs)
  words = np.array([decoding.BOS, *CAPTIONS[0, 0, :4]])
  stepped = jax.jit(functools.partial(model.apply, method=by_steps))(
    {"params": params}, *first, focus[0, 0], words
  )
  in_one_pass = logits_of(model, params, inputs, focus)[0, 0, :5]
  samples.assert_close(np.stack(stepped), in_one_pass)

  # With constant gates, the bonuses are those of the LSTM, which has its own test.
  lstm = samples.params(COPYING, *inputs)
  for x in (params, lstm):
    x["copying"]["gates"]["kernel"][:] = 0
  params["copying"]["gates"]["bias"] = lstm["copying"]["gates"]["bias"]
  bonuses = logits_of(model, params, inputs) - logits_of(plain, params, inputs)
  expected = logits_of(COPYING, lstm, inputs) - logits_of(PLAIN, lstm, inputs)
  is_word = CAPTIONS != 0
  assert abs(expected[is_word]).max() > 1
  samples.assert_close(bonuses[is_word], expected[is_word])


def test_skipping_padding_keeps_the_gradients():
  inputs = named_inputs()

  def loss(params, skips):
    decoder = decoding.Decoder(COPYING, params, skip_padding=skips)
    return decoding.teacher_forced_loss(decoder, decoder.encode(*inputs), CAPTIONS)

  gradient, params = (
    jax.jit(jax.grad(loss), static_argnums=1),
    samples.params(COPYING, *inputs),
  )
  expected = gradient(params, False)
  assert abs(expected["copying"]["gates"]["kernel"]).max() > 0.01
  samples.assert_close(gradient(params, True), expected)


def test_training_hides_a_few_whole_names():
  graph = jax.tree.map(lambda x: x[:1], named_inputs()[1])
  graph = dataclasses.replace(graph, names=np.full_like(graph.names, 5))
  decoder = decoding.Decoder(COPYING, samples.params(COPYING, None, graph))
  many = jax.tree.map(lambda x: x.repeat(300, axis=0), graph)
  keys = jax.random.split(jax.random.key(0), 300)
  shown = decoder.encode(None, many, keys).state.names[:, :4].reshape(-1, 4) == 5
  assert (shown.all(axis=1) == shown.any(axis=1)).all()
  assert shown.mean() == pytest.approx(0.95, abs=0.02)


def test_a_graph_without_names_has_the_same_weights_and_gets_no_bonus():
  inputs = samples.inputs("combined", 0)
  params = samples.params(COPYING, *inputs)
  assert "copying" in params
  samples.assert_close(*(logits_of(x, params, inputs) for x in (COPYING, PLAIN)))


def test_a_subclass_that_unpacks_the_state_does_not_copy():
  class Forgetful(models.CombinedCaptioner):
    def step(self, memory, state, embedded):
      first, _ = state
      return super().step(memory, (first, first), embedded)

  model = Forgetful(samples.WORDS, 6, attention=3, encoder=PLAIN.encoder, copies=True)
  assert "copying" not in samples.params(model, *named_inputs())


@pytest.mark.parametrize(
  ("labels", "expected"),
  [
    (["dog", "sofa"], [["", "dogs dog"], ["", "sofa"]]),
    (["dog", "dog"], [["", "dogs dog"], ["", ""]]),
    (["big teddy bear", "bear"], [["teddy", "bears"], ["", ""]]),
    (["zebra", ""], [["", ""], ["", ""]]),
    ([], [["", ""], ["", ""]]),
  ],
)
def test_a_batch_spells_each_name_once_in_the_words_of_the_captions(labels, expected):
  words = data.Vocabulary(["dogs", "big", "sofa", "dog", "teddy", "bears"])
  graph = Graph.certain(labels, np.tile([0, 0, 1, 1], (len(labels), 1)), [])
  # A name is copied even if the training graphs never had it as a label.
  (names,) = batching.stack_graphs([graph], words, data.Vocabulary([]), (2, 1)).names
  assert words.decode(names) == expected
