"""Greedy decoding, sampling, and the ranking of samples by consensus."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from sgcap_jax._text.vocabulary import PAD
from sgcap_jax.decoding import _bound
from sgcap_jax.decoding._bound import Encoding
from sgcap_jax.decoding._decoder import Decoder
from sgcap_jax.decoding._rules import Rules
from sgcap_jax.decoding._stepper import Choose, Pass

_BLOCK = 128  # Sampling first picks a block of this many words, then one within it.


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
  ban = Rules.of(decoder.model, encoding, no_repeat_ngram, min_length)

  def choose(logits: Array, tokens: Array, t: Array) -> Array:
    return ban(logits, tokens, t).argmax(-1)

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
  ban = Rules.of(decoder.model, encoding, no_repeat_ngram, min_length)
  choose = _sampler(keys, count, max_length, ban, temperature, top_k, top_p)
  return decoder.stepper(encoding).generate(choose, count, max_length)


def rollout(
  decoder: Decoder,
  encoding: Encoding,
  keys: Array,
  max_length: int,
  count: int,
  temperature: float,
) -> tuple[Array, Pass]:
  """Samples captions, and returns their forward pass too, for a policy gradient.

  A focus bans no word here, so that the model learns to follow it unaided.
  """
  choose = _sampler(keys, count, max_length, Rules(), temperature)
  return decoder.stepper(encoding).rollout(choose, count, max_length)


def _sampler(
  keys: Array,
  count: int,
  length: int,
  ban: Rules,
  temperature: float,
  top_k: int = 0,
  top_p: float = 1.0,
) -> Choose:
  """Returns the function that draws the next word of `count` captions of each image."""
  token_keys = _bound.token_keys(keys, count, length)
  uniform = jax.vmap(jax.random.uniform)(token_keys.ravel()).reshape(token_keys.shape)

  def choose(logits: Array, tokens: Array, t: Array) -> Array:
    logits = _truncate(ban(logits, tokens, t) / temperature, top_k, top_p)
    return _inverse_cdf(logits, uniform[t])

  return choose


def draw(logits: Array, keys: Array) -> Array:
  """Samples [B, K] words from [B, K, V] logits."""
  return _inverse_cdf(logits, jax.vmap(jax.vmap(jax.random.uniform))(keys))


def _inverse_cdf(logits: Array, uniform: Array) -> Array:
  """Maps [B, K] uniform numbers to words by the inverse CDF of [B, K, V] logits.

  It first finds the block of words that holds each draw, and then the word within it.
  """
  weights = jnp.exp(logits - logits.max(axis=-1, keepdims=True))
  spare = -weights.shape[-1] % _BLOCK
  blocks = jnp.pad(weights, [(0, 0), (0, 0), (0, spare)])
  blocks = blocks.reshape(*uniform.shape, -1, _BLOCK)
  sums = blocks.sum(axis=-1)
  block, rest = _locate(sums, uniform * sums.sum(axis=-1))
  within = jnp.take_along_axis(blocks, block[..., None, None], axis=-2)[..., 0, :]
  return block * _BLOCK + _locate(within, rest)[0]


def _locate(weights: Array, point: Array) -> tuple[Array, Array]:
  """Finds which of the weights, laid end to end, holds a point, and where in it."""
  starts = jnp.cumsum(weights, axis=-1) - weights
  # Even after rounding, the result must be an entry of positive weight.
  possible = weights > 0
  passed = possible & (starts <= point[..., None])
  last = jnp.max(jnp.where(passed, jnp.arange(weights.shape[-1]), -1), axis=-1)
  index = jnp.maximum(last, jnp.argmax(possible, axis=-1))
  return index, point - jnp.take_along_axis(starts, index[..., None], -1)[..., 0]


def _truncate(logits: Array, top_k: int, top_p: float) -> Array:
  """Sets the logits outside the top k, and then the nucleus, to minus infinity."""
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


def consensus(
  similarity: Callable[[Array, Array], Array],
  voters: Array,
  candidates: Array | None = None,
) -> tuple[Array, Array]:
  """Ranks captions by their mean similarity to others: minimum Bayes risk decoding.

  With the model's samples as voters, that mean estimates the score that a caption can
  expect (Eikema and Aziz 2020). The voters are candidates too, and none votes for
  itself. A row of PAD alone neither votes nor wins.

  Args:
    similarity: maps [B, M, T] captions and [B, N, T] references to [B, M, N] scores,
      as `metrics.CiderD.pairwise` does.
    voters: [B, N, T] samples, or any captions, such as those of similar images.
    candidates: [B, K, T] that do not vote, such as the results of beam search.

  Returns:
    [B, K + N, T] distinct captions, best first, and their [B, K + N] mean similarities.
    In place of repeats, the last rows are all PAD and score minus infinity.

  Example:
    cider = metrics.CiderD.from_references(references)
    keys = tasks.example_keys(jax.random.key(0), batch.index)
    samples = decoding.sample(decoder, encoding, keys, max_length=8, count=16)
    tokens, scores = decoding.consensus(cider.pairwise, samples)
  """
  tokens = voters if candidates is None else jnp.hstack([candidates, voters])
  count, first_voter = tokens.shape[1], tokens.shape[1] - voters.shape[1]
  is_real = tokens[..., 0] != PAD
  is_itself = jnp.eye(count, dtype=bool)[:, first_voter:]
  votes = is_real[:, None, first_voter:] & ~is_itself
  scores = jnp.sum(similarity(tokens, voters), axis=-1, where=votes)
  scores /= jnp.maximum(votes.sum(axis=-1), 1)
  # Of equal captions only the last is kept, so a voter cannot raise its own copy.
  is_same = (tokens[:, :, None] == tokens[:, None]).all(axis=-1)
  scores = jnp.where(is_real & ~jnp.triu(is_same, 1).any(axis=-1), scores, -jnp.inf)
  order = jnp.argsort(-scores, axis=1, stable=True)
  tokens = jnp.where(scores[..., None] > -jnp.inf, tokens, PAD)
  ranked = jnp.take_along_axis(tokens, order[..., None], axis=1)
  return ranked, jnp.take_along_axis(scores, order, axis=1)
