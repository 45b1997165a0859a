"""Searches against exhaustive and step-by-step ones in NumPy."""

import collections
import dataclasses
import functools

import equations
import jax
import numpy as np
import pytest
import samples
from samples import unpadded

from sgcap_jax import UserError, decoding
from sgcap_jax._text.vocabulary import BOS, EOS, PAD, UNK
from sgcap_jax.decoding import _sampling

VOCAB, LENGTH = 7, 4  # three words and EOS
MODEL = dataclasses.replace(samples.MODELS["obj"], vocab_size=VOCAB)
ALLOWED = [EOS, *range(UNK + 1, VOCAB)]


@functools.cache
def compiled(search, model=MODEL, **options):
  """Options that are given with the call are traced, and so share one program."""

  def run(params, inputs, *args, **traced):
    decoder = decoding.Decoder(model, params)
    return search(decoder, decoder.encode(*inputs), *args, **options, **traced)

  return jax.jit(run)


def setting(seed):
  inputs = samples.inputs("obj", seed)
  params = samples.params(MODEL, *inputs, seed, scale=1.0)
  params["logits"]["bias"][EOS] -= 1.5  # Or most best captions would be empty.

  @functools.cache
  def next_word(image, prefix):
    logits = equations.logits(MODEL, params, inputs, image, (BOS, *prefix))
    return equations.log_softmax(logits[-1])

  def log_prob(image, caption):
    return sum(next_word(image, caption[:t])[w] for t, w in enumerate(caption))

  return params, inputs, next_word, log_prob


def repeats(caption, n):
  grams = [caption[i : i + n] for i in range(len(caption) - n + 1)]
  return n > 0 and len(set(grams)) < len(grams)


def normalised(log_prob, caption, penalty):
  return log_prob / ((5 + len(caption)) / 6) ** penalty


def test_no_method_ends_a_caption_before_its_least_length():
  params, inputs, _, log_prob = setting(0)
  params["logits"]["bias"][EOS] += 20  # It would end at once.
  rules = dict(max_length=LENGTH, min_length=2)
  best = compiled(decoding.beam_search, beam_size=108, **rules)(params, inputs)[0]
  allowed = [c for c in samples.every_caption(VOCAB, LENGTH) if EOS not in c[:2]]
  for image, tokens in enumerate(best):
    assert unpadded(tokens) == max(allowed, key=functools.partial(log_prob, image))
  keys = jax.random.split(jax.random.key(0), len(best))
  for tokens in (
    compiled(decoding.greedy, **rules)(params, inputs),
    compiled(decoding.sample, **rules)(params, inputs, keys),
    compiled(decoding.diverse_beam_search, groups=2, **rules)(params, inputs)[0][:, 0],
  ):
    assert np.all(tokens[..., :2] > UNK) and np.all(tokens[..., 2] == EOS)


@pytest.mark.parametrize(("penalty", "n"), [(0, 0), (0.7, 0), (3, 0), (3, 1), (3, 2)])
def test_a_wide_beam_agrees_with_exhaustive_search(penalty, n):
  options = dict(max_length=LENGTH, beam_size=108, no_repeat_ngram=n)
  search = compiled(decoding.beam_search, **options)
  captions = [c for c in samples.every_caption(VOCAB, LENGTH) if not repeats(c, n)]
  lengths = set()
  for seed in range(8):
    params, inputs, _, log_prob = setting(seed)
    found = jax.device_get(search(params, inputs, length_penalty=float(penalty)))
    for image, (tokens, score) in enumerate(zip(*found, strict=True)):
      best = max((normalised(log_prob(image, c), c, penalty), c) for c in captions)
      assert (float(score), unpadded(tokens)) == (
        pytest.approx(best[0], abs=1e-4),
        best[1],
      )
      lengths.add(len(best[1]))
  assert len(lengths) > 1


def assert_ranked(tokens, scores, scored):
  """The results are the best of these (score, caption) pairs, and then empty places."""
  expected = sorted(scored, reverse=True) + [(-np.inf, ())] * len(tokens)
  best_scores, best = zip(*expected[: len(tokens)], strict=True)
  assert tuple(map(unpadded, tokens)) == best
  np.testing.assert_allclose(scores, best_scores, atol=1e-4)


@pytest.mark.parametrize(("penalty", "count"), [(0, 5), (3, 5), (-1, 1), (0.7, 130)])
def test_the_n_best_of_a_wide_beam_are_those_of_exhaustive_search(penalty, count):
  options = dict(max_length=LENGTH, beam_size=108, count=count)
  search = compiled(decoding.beam_search, **options)
  captions = samples.every_caption(VOCAB, LENGTH)
  assert len(captions) == 121
  for seed in range(3):
    params, inputs, _, log_prob = setting(seed)
    results = jax.device_get(search(params, inputs, length_penalty=float(penalty)))
    for image, found in enumerate(zip(*results, strict=True)):
      scored = [(normalised(log_prob(image, c), c, penalty), c) for c in captions]
      assert_ranked(*found, scored)


@pytest.mark.parametrize("beam_size", [1, 2, 3])
def test_a_narrow_beam_agrees_with_one_that_never_stops_early(beam_size):
  options = dict(max_length=6, beam_size=beam_size, length_penalty=0.7)
  one, several = (compiled(decoding.beam_search, **options, count=n) for n in (None, 4))
  for seed in range(8):
    params, inputs, _, log_prob = setting(seed)
    tokens, scores = jax.device_get(several(params, inputs))
    np.testing.assert_array_equal(one(params, inputs)[0], tokens[:, 0])
    for image in range(len(tokens)):
      live, finished = [()], []
      for t in range(1, 7):
        grown = [(*c, word) for c in live for word in ALLOWED]
        kept = sorted(grown, key=functools.partial(log_prob, image))[-beam_size:]
        finished += [c for c in kept if c[-1] == EOS or t == 6]
        live = [c for c in kept if c[-1] != EOS]
      scored = [(normalised(log_prob(image, c), c, 0.7), c) for c in finished]
      assert_ranked(tokens[image], scores[image], scored)


def test_a_count_below_one_is_refused():
  with pytest.raises(UserError, match="1 or more"):
    compiled(decoding.beam_search, max_length=2, beam_size=2, count=0)(*setting(0)[:2])


@pytest.mark.parametrize("skip_padding", [False, True])
def test_token_log_probs_are_the_terms_of_a_beams_score(skip_padding):
  params, inputs, next_word, _ = setting(0)

  @jax.jit
  def run(params):
    decoder = decoding.Decoder(MODEL, params, skip_padding)
    encoded = decoder, decoder.encode(*inputs)
    tokens, scores = decoding.beam_search(*encoded, max_length=3, beam_size=4, count=12)
    return tokens, scores, decoding.token_log_probs(*encoded, tokens)

  tokens, scores, found = jax.device_get(run(params))
  expected = np.zeros(tokens.shape)
  for image, slot, t in np.argwhere(tokens != PAD):
    *before, word = tokens[image, slot, : t + 1].tolist()
    expected[image, slot, t] = next_word(image, tuple(before))[word]
  np.testing.assert_allclose(found, expected, rtol=1e-4)
  is_found = np.isfinite(scores)
  assert is_found.any() and not is_found.all()
  np.testing.assert_allclose(found.sum(-1)[is_found], scores[is_found], rtol=1e-5)


def test_decoding_exports_for_any_batch_size():
  params, inputs, *_ = setting(0)

  def run(decoder, encoding):
    tokens, _ = decoding.beam_search(
      decoder, encoding, max_length=3, beam_size=2, count=2
    )
    best = decoding.greedy(decoder, encoding, max_length=3)
    return tokens, best, decoding.token_log_probs(decoder, encoding, tokens)

  shapes = jax.export.symbolic_args_specs(inputs, "b, ...")
  assert jax.export.export(compiled(run))(params, shapes).out_avals[0].shape[1:] == (
    2,
    3,
  )


def test_float16_features_are_widened():
  """This model has no layer that would promote them."""
  regions = samples.inputs("", 0)[0]
  half = regions.replace(whole=regions.whole.astype(np.float16))
  decoder = decoding.Decoder(
    samples.Table(VOCAB, 1), {"rows": np.zeros((1, VOCAB, VOCAB))}
  )
  memory, _, _ = decoder.encode(half, None)
  np.testing.assert_array_equal(memory, half.whole.astype(np.float32), strict=True)


@pytest.mark.parametrize("n", [0, 2])
def test_greedy_takes_the_likeliest_allowed_word(n):
  search = compiled(decoding.greedy, max_length=6, no_repeat_ngram=n)
  for seed in range(8):
    params, inputs, next_word, _ = setting(seed)
    for image, tokens in enumerate(search(params, inputs)):
      caption = ()
      while len(caption) < 6 and EOS not in caption:
        words = [w for w in ALLOWED if not repeats((*caption, w), n)]
        caption += (max(words, key=next_word(image, caption).__getitem__),)
      assert unpadded(tokens) == caption


@pytest.mark.parametrize(
  ("options", "weights"),
  [
    ({}, [1, 2, 3, 4]),
    ({"temperature": 0.5}, [1, 4, 9, 16]),
    ({"top_k": 2}, [0, 0, 3, 4]),
    ({"top_p": 0.75}, [0, 2, 3, 4]),
    ({"top_p": 0.01}, [0, 0, 0, 4]),
    ({"top_k": 3, "top_p": 0.75}, [0, 0, 3, 4]),
  ],
)
def test_samples_follow_the_distribution(options, weights):
  rows = np.full((2, VOCAB, VOCAB), 5.0, np.float32)  # Favours PAD, BOS and UNK.
  rows[..., ALLOWED] = np.log([1, 2, 3, 4])
  model = samples.Table(VOCAB, 2)
  draw = compiled(decoding.sample, model, max_length=2, count=4000, **options)
  keys = jax.random.split(jax.random.key(0), 3)
  drawn = np.asarray(draw({"rows": rows}, samples.inputs("", 0), keys)).reshape(-1, 2)
  counts = collections.Counter(map(tuple, drawn.tolist()))
  p = dict(zip(ALLOWED, np.divide(weights, sum(weights)), strict=True))
  expected = {(a, b): p[a] * p[b] for a in ALLOWED[1:] for b in ALLOWED}
  expected[EOS, PAD] = p[EOS]
  assert set(counts) == {caption for caption in expected if expected[caption]}
  for caption, chance in expected.items():
    error = np.sqrt(chance * (1 - chance) / len(drawn))
    assert abs(counts[caption] / len(drawn) - chance) <= 4 * error


def test_a_draw_finds_its_word_among_many():
  rng = np.random.default_rng(0)
  weights = rng.random(300) * (rng.random(300) < 0.5)
  weights[:4] = weights[128:256] = weights[-3:] = 0
  ends = np.cumsum(weights) / weights.sum()
  middles = (ends - weights / weights.sum() / 2)[weights > 0]
  points = np.float32([0, *middles, 1])[None]
  logits = np.log(weights, where=weights > 0, out=np.full(300, -np.inf))
  found = jax.jit(_sampling._inverse_cdf)(np.tile(logits, (1, points.size, 1)), points)[
    0
  ].tolist()
  possible = np.flatnonzero(weights).tolist()
  assert found == [possible[0], *possible, possible[-1]]


def test_teacher_forcing_replays_the_dropout_of_sampling():
  """Else the self-critical update would be for a policy that drew no sample."""
  model, inputs = samples.MODELS["combined"], samples.inputs("no-graph", 0)

  @jax.jit
  def draw_and_replay(params):
    decoder = decoding.Decoder(model, params)
    keys = jax.random.split(jax.random.key(0), 3)
    encoding = decoder.encode(*inputs, keys)
    drawn = decoding.sample(decoder, encoding, keys, max_length=6, count=4, top_k=1)
    return drawn, decoding.teacher_forced_logits(decoder, encoding, drawn)

  drawn, logits = map(np.array, draw_and_replay(samples.params(model, *inputs, 1, 1.0)))
  logits[..., [PAD, BOS, UNK]] = -np.inf
  np.testing.assert_array_equal(np.where(drawn == PAD, PAD, logits.argmax(-1)), drawn)
  assert len(np.unique(drawn[0], axis=0)) > 1
