"""Batched beam search."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from sgcap_jax._errors import UserError
from sgcap_jax._pytrees import PyTree
from sgcap_jax._text.vocabulary import BOS, EOS, PAD
from sgcap_jax.decoding import _rules, _time_loop
from sgcap_jax.decoding._decoder import Decoder, Encoding


class _Search(NamedTuple):
  t: Array
  state: PyTree  # [B, K, ...]
  words: Array  # [B, K] the last word of each beam
  tokens: Array  # [B, K, T]
  log_probs: Array  # [B, K] minus infinity where a slot holds no live beam
  best_tokens: Array  # [B, T] the best finished caption, or the [B, N, T] best
  best_scores: Array  # [B] or [B, N]


def beam_search(
  decoder: Decoder,
  encoding: Encoding,
  *,
  max_length: int,
  beam_size: int,
  length_penalty: float = 0.0,
  no_repeat_ngram: int = 0,
  min_length: int = 0,
  count: int | None = None,
) -> tuple[Array, Array]:
  """Finds each image's best caption, or its `count` best, by beam search.

  Beams are pruned by log-probability. One that emits EOS or reaches `max_length` is
  set aside, and ranked by log P(Y) / ((5 + |Y|) / 6) ** length_penalty, where |Y|
  counts EOS (Wu et al. 2016, eq. 14). A beam is dropped once it can no longer be among
  the results, which never changes them.

  Args:
    decoder: the model.
    encoding: B images.
    max_length: T. A caption that reaches it has no EOS.
    beam_size: how many hypotheses are kept at each step.
    length_penalty: above 0, it favours longer captions.
    no_repeat_ngram: no run of this many words occurs twice; 0 for no such rule.
    min_length: no caption ends before it has this many words. To a model that is unsure
      of every word, the shortest caption is the likeliest.
    count: N, which may exceed `beam_size`; None for the best alone.

  Returns:
    [B, T] words, EOS, then PAD; and their [B] normalised scores. With a count, they are
    [B, N, T] and [B, N]: distinct captions, best first. Where fewer than N were found,
    the rest are all PAD and score minus infinity.

  Example:
    tokens, scores = decoding.beam_search(decoder, encoding, max_length=8, beam_size=3)
    five_best, scores = decoding.beam_search(
      decoder, encoding, max_length=8, beam_size=3, count=5
    )
  """
  if count is not None and count < 1:
    raise UserError(f"The count of captions must be 1 or more, not {count}.")
  batch_size = encoding._batch_size
  images, step = jnp.arange(batch_size), decoder.stepper(encoding, beams=True)

  def can_win(search: _Search) -> Array:
    # Log-probabilities only fall, so the kindest divisor bounds any beam's score.
    lengths = max_length, search.t
    bounds = (normalised(search.log_probs, n, length_penalty) for n in lengths)
    bound, scores = jnp.maximum(*bounds), search.best_scores
    to_beat = scores[:, None] if count is None else scores[:, -1:]
    return (bound > to_beat) & (search.t < max_length)

  def advance(search: _Search) -> _Search:
    t, alive = search.t, can_win(search)
    state, logits = step(search.state, search.words, alive)
    rules = no_repeat_ngram, encoding.focus, min_length
    allowed = _rules.ban(logits, search.tokens, t, *rules)
    best, words = jax.lax.top_k(allowed, min(beam_size, logits.shape[-1]))
    scores = best - jax.nn.logsumexp(logits, axis=-1, keepdims=True)
    scores = jnp.where(alive[..., None], search.log_probs[..., None] + scores, -jnp.inf)
    log_probs, chosen = jax.lax.top_k(scores.reshape(batch_size, -1), beam_size)
    parents, ranks = jnp.divmod(chosen, best.shape[-1])
    words = words[images[:, None], parents, ranks]
    state, tokens = jax.tree.map(
      lambda x: x[images[:, None], parents], (state, search.tokens)
    )
    tokens = tokens.at[:, :, t].set(words)

    ends = (words == EOS) | (t + 1 == max_length)
    finished = jnp.where(ends, normalised(log_probs, t + 1, length_penalty), -jnp.inf)
    keep = _keep_best if count is None else keep_several
    best_tokens, best_scores = keep(
      search.best_tokens, search.best_scores, tokens, finished
    )
    return _Search(
      t=t + 1,
      state=state,
      words=words,
      tokens=tokens,
      log_probs=jnp.where(ends, -jnp.inf, log_probs),
      best_tokens=best_tokens,
      best_scores=best_scores,
    )

  beams = (batch_size, beam_size)
  results = (batch_size,) if count is None else (batch_size, count)
  start = _Search(
    t=jnp.int32(0),
    state=step.start(beam_size, max_length),
    words=jnp.full(beams, BOS, jnp.int32),
    tokens=jnp.full((*beams, max_length), PAD, jnp.int32),
    log_probs=jnp.full(beams, -jnp.inf, jnp.float32).at[:, 0].set(0),
    best_tokens=jnp.full((*results, max_length), PAD, jnp.int32),
    best_scores=jnp.full(results, -jnp.inf, jnp.float32),
  )
  body, _ = _time_loop.lift(lambda search, _: (advance(search), None), start, None)
  end = jax.lax.while_loop(
    lambda search: can_win(search).any(), lambda search: body(search, None)[0], start
  )
  return end.best_tokens, end.best_scores


def normalised(log_probs: Array, length: Array | int, penalty: float) -> Array:
  """The score of a caption of this many tokens (Wu et al. 2016, eq. 14)."""
  return log_probs / ((5 + length) / 6) ** penalty


def _keep_best(
  best_tokens: Array, best_scores: Array, tokens: Array, scores: Array
) -> tuple[Array, Array]:
  """The best of the result so far and [B, K] newly finished captions, with no sort."""
  images, winner = jnp.arange(scores.shape[0]), jnp.argmax(scores, axis=1)
  score = scores[images, winner]
  is_better = (score > best_scores)[:, None]
  tokens = jnp.where(is_better, tokens[images, winner], best_tokens)
  return tokens, jnp.maximum(score, best_scores)


def keep_several(
  best_tokens: Array, best_scores: Array, tokens: Array, scores: Array
) -> tuple[Array, Array]:
  """The N best of the results so far and [B, K] newly finished captions."""
  # `top_k` gives a tie to the earlier entry. So an empty place keeps its PAD, and the
  # first caption is the one that `_keep_best` would keep.
  scores = jnp.concatenate([best_scores, scores], axis=1)
  tokens = jnp.concatenate([best_tokens, tokens], axis=1)
  scores, kept = jax.lax.top_k(scores, best_scores.shape[1])
  return tokens[jnp.arange(scores.shape[0])[:, None], kept], scores
