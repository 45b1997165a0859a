"""Teacher forcing: the model reads a given caption and scores each next word."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from sgcap_jax._text.vocabulary import BOS, PAD
from sgcap_jax.decoding import _keys, _replay
from sgcap_jax.decoding._decoder import Decoder, Encoding, over_tokens
from sgcap_jax.decoding._recording import Recorder, Trace
from sgcap_jax.decoding._sampling import draw


def teacher_forced_logits(
  decoder: Decoder, encoding: Encoding, captions: Array
) -> Array:
  """The [B, K, T, V] logits of each token of [B, K, T] captions, given those before."""
  return jnp.moveaxis(_logits(decoder, encoding, words_before(captions)), 0, 2)


def teacher_forced_loss(
  decoder: Decoder,
  encoding: Encoding,
  captions: Array,
  *,
  weights: Array | None = None,
  token_loss: Callable[
    [Array, Array], Array
  ] = optax.softmax_cross_entropy_with_integer_labels,
  history: Array | None = None,
) -> Array:
  """The weighted sum of the losses of all tokens but PAD.

  Args:
    decoder: the model.
    encoding: B images.
    captions: [B, K, T] words, EOS, then PAD.
    weights: [B, K] for each caption; 1 if None. They receive no gradient.
    token_loss: maps [..., V] logits and [...] tokens to [...] losses.
    history: [B, K, T] what the model reads in place of `captions`.
  """
  return traced_loss(decoder, encoding, captions, weights, token_loss, history)


def traced_loss(
  decoder: Decoder,
  encoding: Encoding,
  captions: Array,
  weights: Array | None,
  token_loss: Callable[[Array, Array], Array],
  history: Array | None = None,
  trace: Trace | None = None,
) -> Array:
  """`teacher_forced_loss`. The trace of a search spares it the forward pass."""
  words = words_before(captions if history is None else history)
  targets = jnp.moveaxis(captions, 2, 0)
  if decoder.skip_padding:
    alive = jnp.cumsum(targets[::-1] != PAD, axis=0)[::-1] > 0
    alive = alive.at[0].set(True)
    keys = encoding._token_keys(*captions.shape[1:])
    trace = trace or Recorder(decoder, encoding).follow(words, keys, alive)
    logits = _replay.logits(decoder, encoding, words, alive, trace)
  else:
    logits = _logits(decoder, encoding, words)
  losses = jnp.where(targets == PAD, 0, token_loss(logits, targets))
  return jnp.sum(losses if weights is None else losses * jax.lax.stop_gradient(weights))


def scheduled_history(
  decoder: Decoder, encoding: Encoding, captions: Array, keys: Array, probability: Array
) -> Array:
  """Swaps each token for the model's own draw with a probability (Bengio et al. 2015).

  Each draw follows the history with its earlier swaps. `keys` has one for each image.
  """
  (_, slots, length), recorder = captions.shape, Recorder(decoder, encoding)

  def advance(carry: Any, now: Any) -> Any:
    true_words, dropout_keys, draw_keys, coin_keys = now
    state, words = carry
    state, logits, _ = recorder.advance(state, words, dropout_keys, true_words != PAD)
    swap = jax.vmap(jax.vmap(jax.random.uniform))(coin_keys) < probability
    words = jnp.where(swap, draw(logits, draw_keys), true_words)
    return (state, words), words

  draw_keys = _keys.per_token(keys, slots, length)
  dropout_keys = encoding._token_keys(slots, length)
  true_words = jnp.moveaxis(captions, 2, 0)
  by_time = (true_words, dropout_keys, draw_keys, _keys.fold(draw_keys, 0))
  start = (recorder.first_states(slots), jnp.full_like(true_words[0], BOS))
  return jnp.moveaxis(jax.lax.scan(advance, start, by_time)[1], 0, 2)


def _logits(decoder: Decoder, encoding: Encoding, words: Array) -> Array:
  """[T, B, K, V] after [T, B, K] words. Only `step` is inside the time loop."""
  length, _, slots = words.shape
  keys = encoding._token_keys(slots, length)

  def run(name: str, axes: int, keys: Any, shared: Any, *args: Any) -> Any:
    def of_token(shared: Any, own: Any) -> Any:
      return decoder._method(name)(own[0], *shared, *own[1])

    return over_tokens(of_token, axes)(shared, (keys, args))

  _, outputs = jax.lax.scan(
    lambda state, now: run("step", 2, now[0], (encoding.memory,), state, now[1]),
    encoding._states(slots),
    (keys, run("embed", 3, keys, (), words)),
  )
  return run("readout", 3, keys, (), outputs).astype(jnp.float32)


def words_before(captions: Array) -> Array:
  """Maps [B, K, T] tokens to the [T, B, K] word before each."""
  return jnp.roll(jnp.moveaxis(captions, 2, 0), 1, axis=0).at[0].set(BOS)
