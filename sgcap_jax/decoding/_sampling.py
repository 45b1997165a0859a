"""Decoding that keeps one hypothesis a row: greedy decoding and sampling."""

import jax
import jax.numpy as jnp
from jax import Array

from sgcap_jax.decoding import _keys, _rules
from sgcap_jax.decoding._decoder import Decoder, Encoding
from sgcap_jax.decoding._stepper import Choose, Forward

_BLOCK = 128  # words whose weights are summed first, to find where a draw falls


def greedy(
  decoder: Decoder,
  encoding: Encoding,
  *,
  max_length: int,
  no_repeat_ngram: int = 0,
  min_length: int = 0,
) -> Array:
  """Decodes by taking the likeliest word at each step.

  Args:
    decoder: the model.
    encoding: B images.
    max_length: T. A caption that reaches it has no EOS.
    no_repeat_ngram: no run of this many words occurs twice; 0 for no such rule.
    min_length: no caption ends before it has this many words.

  Returns:
    [B, T] words, EOS, then PAD.

  Example:
    tokens = decoding.greedy(decoder, encoding, max_length=8)
  """

  def choose(logits: Array, tokens: Array, t: Array) -> Array:
    rules = no_repeat_ngram, encoding.focus, min_length
    return _rules.ban(logits, tokens, t, *rules).argmax(-1)

  return decoder.stepper(encoding).generate(choose, 1, max_length)[:, 0]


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
  min_length: int = 0,
) -> Array:
  """Samples captions word by word.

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
    min_length: no caption ends before it has this many words.

  Returns:
    [B, K, T] words, EOS, then PAD.

  Example:
    keys = tasks.example_keys(jax.random.key(0), batch.index)
    tokens = decoding.sample(decoder, encoding, keys, max_length=8, count=3, top_p=0.9)
  """
  rules = no_repeat_ngram, min_length, encoding.focus
  choose = _drawing(keys, count, max_length, temperature, top_k, top_p, *rules)
  return decoder.stepper(encoding).generate(choose, count, max_length)


def rollout(
  decoder: Decoder,
  encoding: Encoding,
  keys: Array,
  max_length: int,
  count: int,
  temperature: float,
) -> tuple[Array, Forward]:
  """`sample`, with its differentiable forward pass, for a policy gradient.

  A focus bans no word here, so that the model learns to follow it unaided.
  """
  choose = _drawing(keys, count, max_length, temperature)
  return decoder.stepper(encoding).rollout(choose, count, max_length)


def _drawing(
  keys: Array,
  count: int,
  length: int,
  temperature: float,
  top_k: int = 0,
  top_p: float = 1.0,
  no_repeat_ngram: int = 0,
  min_length: int = 0,
  focus: Array | None = None,
) -> Choose:
  token_keys = _keys.per_token(keys, count, length)
  uniform = jax.vmap(jax.random.uniform)(token_keys.ravel()).reshape(token_keys.shape)

  def choose(logits: Array, tokens: Array, t: Array) -> Array:
    logits = _rules.ban(logits, tokens, t, no_repeat_ngram, focus, min_length)
    return _invert(_truncate(logits / temperature, top_k, top_p), uniform[t])

  return choose


def draw(logits: Array, keys: Array) -> Array:
  """Samples [B, K] words from [B, K, V] logits."""
  return _invert(logits, jax.vmap(jax.vmap(jax.random.uniform))(keys))


def _invert(logits: Array, uniform: Array) -> Array:
  """Samples by the inverse CDF, with one random number a token: first its block."""
  weights = jnp.exp(logits - logits.max(axis=-1, keepdims=True))
  spare = -weights.shape[-1] % _BLOCK
  blocks = jnp.pad(weights, [(0, 0), (0, 0), (0, spare)])
  blocks = blocks.reshape(*uniform.shape, -1, _BLOCK)
  sums = blocks.sum(axis=-1)
  block, rest = _locate(sums, uniform * sums.sum(axis=-1))
  within = jnp.take_along_axis(blocks, block[..., None, None], axis=-2)[..., 0, :]
  return block * _BLOCK + _locate(within, rest)[0]


def _locate(weights: Array, point: Array) -> tuple[Array, Array]:
  """Which of the weights, laid end to end, holds a point, and where in it."""
  starts = jnp.cumsum(weights, axis=-1) - weights
  # Rounding must never give a banned word, nor none.
  possible = weights > 0
  passed = possible & (starts <= point[..., None])
  last = jnp.max(jnp.where(passed, jnp.arange(weights.shape[-1]), -1), axis=-1)
  found = jnp.maximum(last, jnp.argmax(possible, axis=-1))
  return found, point - jnp.take_along_axis(starts, found[..., None], -1)[..., 0]


def _truncate(logits: Array, top_k: int, top_p: float) -> Array:
  if 0 < top_k < logits.shape[-1]:
    least = jax.lax.top_k(logits, top_k)[0][..., -1:]
    logits = jnp.where(logits >= least, logits, -jnp.inf)
  if top_p < 1:
    falling = jnp.sort(logits, axis=-1, descending=True)
    probs = jax.nn.softmax(falling)
    needed = jnp.cumsum(probs, axis=-1) - probs < top_p
    least = jnp.min(falling, axis=-1, keepdims=True, where=needed, initial=jnp.inf)
    logits = jnp.where(logits >= least, logits, -jnp.inf)
  return logits
