"""Searches that keep one hypothesis a row: greedy decoding and sampling."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from sgcap_jax._text.vocabulary import BOS, EOS, PAD
from sgcap_jax.decoding import _keys, _rules
from sgcap_jax.decoding._decoder import Decoder, Encoding, at_time


def greedy(
  decoder: Decoder, encoding: Encoding, *, max_length: int, no_repeat_ngram: int = 0
) -> Array:
  """Takes the likeliest word each time. Returns [B, T] words, EOS, then PAD."""

  def choose(logits: Array, t: Array) -> Array:
    return jnp.argmax(logits, axis=-1)

  return _unroll(decoder, encoding, choose, 1, max_length, no_repeat_ngram)[:, 0]


def sample(
  decoder: Decoder,
  encoding: Encoding,
  keys: Array,
  *,
  max_length: int,
  count: int = 1,
  temperature: float = 1.0,
  top_k: int = 0,
  top_p: float = 1.0,
  no_repeat_ngram: int = 0,
) -> Array:
  """Draws captions word by word.

  Args:
    decoder: the model.
    encoding: B images.
    keys: [B] a random key for each image.
    max_length: T. A caption that reaches it has no EOS.
    count: K captions for each image.
    temperature: divides the logits.
    top_k: draws among this many likeliest words; 0 for all.
    top_p: then among the fewest likeliest words whose probability reaches this.
    no_repeat_ngram: no run of this many words occurs twice; 0 for no such rule.

  Returns:
    [B, K, T] words, EOS, then PAD.
  """
  token_keys = _keys.per_token(keys, count, max_length)

  def choose(logits: Array, t: Array) -> Array:
    return draw(_truncate(logits / temperature, top_k, top_p), token_keys[:, :, t])

  return _unroll(decoder, encoding, choose, count, max_length, no_repeat_ngram)


def draw(logits: Array, keys: Array) -> Array:
  """Samples [B, K] words by inverting the distribution: one random number a word."""
  weights = jnp.exp(logits - logits.max(axis=-1, keepdims=True))
  cumulative = jnp.cumsum(weights, axis=-1)
  uniform = jax.vmap(jax.vmap(jax.random.uniform))(keys)
  reached = cumulative > uniform[..., None] * cumulative[..., -1:]
  # A parallel sum can rise by a rounding error at a banned word, or never get there.
  chosen = reached & (weights > 0)
  return jnp.where(chosen.any(-1), jnp.argmax(chosen, -1), jnp.argmax(logits, -1))


def _truncate(logits: Array, top_k: int, top_p: float) -> Array:
  if 0 < top_k < logits.shape[-1]:
    least = jax.lax.top_k(logits, top_k)[0][..., -1:]
    logits = jnp.where(logits >= least, logits, -jnp.inf)
  if top_p < 1:
    falling = jnp.sort(logits, axis=-1, descending=True)
    p = jax.nn.softmax(falling)
    needed = jnp.cumsum(p, axis=-1) - p < top_p
    least = jnp.min(falling, axis=-1, keepdims=True, where=needed, initial=jnp.inf)
    logits = jnp.where(logits >= least, logits, -jnp.inf)
  return logits


def _unroll(
  decoder: Decoder,
  encoding: Encoding,
  choose: Callable[[Array, Array], Array],
  slots: int,
  max_length: int,
  no_repeat_ngram: int,
) -> Array:
  """Runs until all captions end. `choose` maps [B, K, V] logits and t to words."""
  rows = (encoding._images, slots)
  keys = encoding._token_keys(slots, max_length)

  def has_ended(words: Array) -> Array:
    return (words == EOS) | (words == PAD)

  def unfinished(carry: Any) -> Array:
    t, _, words, _ = carry
    return (t < max_length) & ~has_ended(words).all()

  def advance(carry: Any) -> Any:
    t, state, words, tokens = carry
    state, logits = decoder._next_logits(
      encoding.memory, state, words, at_time(keys, t)
    )
    logits = _rules.ban_repeats(_rules.ban_special(logits), tokens, t, no_repeat_ngram)
    words = jnp.where(has_ended(words), PAD, choose(logits, t))
    return t + 1, state, words, tokens.at[:, :, t].set(words)

  start = jnp.full(rows, BOS, jnp.int32)
  empty = jnp.full((*rows, max_length), PAD, jnp.int32)
  carry = (jnp.int32(0), encoding._states(slots), start, empty)
  return jax.lax.while_loop(unfinished, advance, carry)[-1]
