"""Teacher forcing: the model reads a given caption and scores each next word."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from sgcap_jax._text.vocabulary import BOS, PAD
from sgcap_jax.decoding import _keys, _packed
from sgcap_jax.decoding._decoder import Decoder, Encoding
from sgcap_jax.decoding._sampling import draw


def teacher_forced_logits(
  decoder: Decoder, encoding: Encoding, captions: Array
) -> Array:
  """The [B, K, T, V] logits of each token of [B, K, T] captions, given those before."""
  return _logits(decoder, encoding, _shift(captions))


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
  skip_padding: bool = False,
) -> Array:
  """The weighted sum of the losses of all tokens but PAD.

  Args:
    decoder: the model.
    encoding: B images.
    captions: [B, K, T] words, EOS, then PAD.
    weights: [B, K] for each caption; 1 if None. They receive no gradient.
    token_loss: maps [..., V] logits and [...] tokens to [...] losses.
    history: [B, K, T] what the model reads in place of `captions`.
    skip_padding: does no work for finished captions. The results are the same.
  """
  inputs = _shift(captions if history is None else history)
  weights = jnp.ones(captions.shape[:2]) if weights is None else weights
  weights = jax.lax.stop_gradient(weights)

  def weighted_loss(logits: Array, targets: Array, weights: Array) -> Array:
    return jnp.sum(jnp.where(targets == PAD, 0, token_loss(logits, targets)) * weights)

  if skip_padding:
    return _packed.loss(decoder, encoding, inputs, captions, weights, weighted_loss)
  return weighted_loss(_logits(decoder, encoding, inputs), captions, weights[..., None])


def scheduled_history(
  decoder: Decoder, encoding: Encoding, captions: Array, keys: Array, probability: Array
) -> Array:
  """Swaps each token for the model's own draw with a probability (Bengio et al. 2015).

  Each draw follows the history with its earlier swaps. `keys` has one for each image.
  """
  _, slots, length = captions.shape

  def advance(carry: Any, now: Any) -> Any:
    true_words, dropout_keys, draw_keys, coin_keys = now
    state, words = carry
    state, logits = decoder._next_logits(encoding.memory, state, words, dropout_keys)
    swap = jax.vmap(jax.vmap(jax.random.uniform))(coin_keys) < probability
    words = jnp.where(swap, draw(logits, draw_keys), true_words)
    return (state, words), words

  draw_keys = _keys.per_token(keys, slots, length)
  dropout_keys = encoding._token_keys(slots, length)
  by_time = _time_first((captions, dropout_keys, draw_keys, _keys.fold(draw_keys, 0)))
  start = (encoding._states(slots), jnp.full_like(captions[..., 0], BOS))
  return jnp.moveaxis(jax.lax.scan(advance, start, by_time)[1], 0, 2)


def _logits(decoder: Decoder, encoding: Encoding, inputs: Array) -> Array:
  """Only `step` is inside the time loop."""
  _, slots, length = inputs.shape
  words, keys = _time_first((inputs, encoding._token_keys(slots, length)))
  _, outputs = jax.lax.scan(
    lambda state, now: decoder._step(encoding.memory, state, *now),
    encoding._states(slots),
    (decoder._embed(words, keys), keys),
  )
  return jnp.moveaxis(decoder._readout(outputs, keys, axes=3), 0, 2)


def _shift(captions: Array) -> Array:
  """The word before each token."""
  return jnp.roll(captions, 1, axis=-1).at[..., 0].set(BOS)


def _time_first(tree: Any) -> Any:
  return jax.tree.map(lambda x: jnp.transpose(x, (2, 0, 1)), tree)
