"""Batched beam search, and diverse beam search (Vijayakumar et al. 2018)."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from sgcap_jax._errors import UserError
from sgcap_jax._pytrees import PyTree
from sgcap_jax._text.vocabulary import EOS, PAD
from sgcap_jax.decoding import _bound, _rules, _time_loop
from sgcap_jax.decoding._bound import Encoding
from sgcap_jax.decoding._decoder import Decoder
from sgcap_jax.decoding._stepper import Stepper, empty_captions


class _Beams(NamedTuple):
  """The state of a search at time t, with K beams for each of B images."""

  t: Array
  state: PyTree  # [B, K, ...]
  words: Array  # [B, K] the last word of each beam
  tokens: Array  # [B, K, T]
  log_probs: Array  # [B, K] minus infinity where a slot holds no live beam
  best_tokens: Array  # [..., T] the best finished captions
  best_scores: Array  # [...]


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
  batch_size = _bound.batch_size(encoding)
  images = jnp.arange(batch_size)[:, None]
  step = decoder.stepper(encoding, beams=True)
  ban = _rules.Rules.of(decoder.model, encoding, no_repeat_ngram, min_length)

  def can_win(beams: _Beams) -> Array:
    # Log-probabilities only fall, so the most favourable length bounds a beam's score.
    lengths = max_length, beams.t
    bounds = (_normalised(beams.log_probs, n, length_penalty) for n in lengths)
    bound, scores = jnp.maximum(*bounds), beams.best_scores
    to_beat = scores[:, None] if count is None else scores[:, -1:]
    return (bound > to_beat) & (beams.t < max_length)

  def advance(beams: _Beams) -> _Beams:
    t = beams.t
    state, words, scores = _continuations(step, ban, beams, can_win(beams))
    log_probs, chosen = jax.lax.top_k(scores.reshape(batch_size, -1), beam_size)
    parents, ranks = jnp.divmod(chosen, scores.shape[-1])
    words = words[images, parents, ranks]
    state, tokens = jax.tree.map(lambda x: x[images, parents], (state, beams.tokens))
    tokens = tokens.at[:, :, t].set(words)
    ends = (words == EOS) | (t + 1 == max_length)
    finished = jnp.where(ends, _normalised(log_probs, t + 1, length_penalty), -jnp.inf)
    best = (_keep_best if count is None else _keep_several)(beams, tokens, finished)
    t += 1
    log_probs = jnp.where(ends, -jnp.inf, log_probs)
    return _Beams(t, state, words, tokens, log_probs, *best)

  results = (batch_size,) if count is None else (batch_size, count)
  start = _first_beams(step, encoding, beam_size, max_length, 0, results)
  return _search(advance, lambda beams: can_win(beams).any(), start)


def diverse_beam_search(
  decoder: Decoder,
  encoding: Encoding,
  *,
  max_length: int,
  groups: int,
  beam_size: int = 1,
  diversity: float = 0.5,
  length_penalty: float = 0.0,
  no_repeat_ngram: int = 0,
  min_length: int = 0,
) -> tuple[Array, Array]:
  """Finds captions that differ from each other (Vijayakumar et al. 2018).

  Each group is a beam search. At every step the groups choose in turn, and a word
  loses `diversity` for each beam of an earlier group that has just chosen it. That
  penalty steers the choice, and is no part of a score. The first group is plain
  `beam_search`. Each gives its best caption that no earlier group gave.

  Args:
    decoder: the model.
    encoding: B images.
    max_length: T. A caption that reaches it has no EOS.
    groups: G.
    beam_size: hypotheses in each group.
    diversity: the penalty, in nats.
    length_penalty: as in `beam_search`.
    no_repeat_ngram: no run of this many words occurs twice; 0 for no such rule.
    min_length: no caption ends before it has this many words.

  Returns:
    [B, G, T] distinct captions, best first, and their [B, G] scores as `beam_search`
    gives them. Where a group found nothing new, a row is all PAD and scores minus
    infinity.

  Example:
    tokens, scores = decoding.diverse_beam_search(
      decoder, encoding, max_length=8, groups=3, diversity=1.0
    )
  """
  if min(groups, beam_size) < 1:
    raise UserError("Diverse beam search needs 1 or more groups, and beams in each.")
  batch_size, slots = _bound.batch_size(encoding), groups * beam_size
  images = jnp.arange(batch_size)[:, None]
  step = decoder.stepper(encoding, beams=True)
  ban = _rules.Rules.of(decoder.model, encoding, no_repeat_ngram, min_length)

  def choose(scores: Array, words: Array) -> tuple[Array, Array, Array]:
    """Picks each beam's parent, word and score from one image's continuations."""

    def choose_group(taken: Array, options: PyTree) -> PyTree:
      group, scores, words = options
      repeats = jnp.sum(words[:, None] == taken.ravel(), axis=1)
      chosen = jax.lax.top_k(scores - diversity * repeats, beam_size)[1]
      live = jnp.where(scores[chosen] > -jnp.inf, words[chosen], -1)
      parents = group * beam_size + chosen // (len(words) // beam_size)
      return taken.at[group].set(live), (parents, words[chosen], scores[chosen])

    by_group = jnp.arange(groups), *(x.reshape(groups, -1) for x in (scores, words))
    _, picks = jax.lax.scan(choose_group, jnp.full((groups, beam_size), -1), by_group)
    return jax.tree.map(jnp.ravel, picks)

  def advance(beams: _Beams) -> _Beams:
    t = beams.t
    # Earlier groups penalise at most (G - 1) K words, so a beam's best G K are enough.
    state, words, scores = _continuations(step, ban, beams, beams.log_probs > -jnp.inf)
    parents, words, log_probs = jax.vmap(choose)(scores, words)
    state, tokens = jax.tree.map(lambda x: x[images, parents], (state, beams.tokens))
    tokens = tokens.at[:, :, t].set(words)
    ends = (words == EOS) | (t + 1 == max_length)
    finished = _normalised(log_probs, t + 1, length_penalty)
    best = _keep_several(
      beams,
      tokens.reshape(-1, beam_size, max_length),
      jnp.where(ends, finished, -jnp.inf).reshape(-1, beam_size),
    )
    log_probs = jnp.where(ends, -jnp.inf, log_probs)
    return _Beams(t + 1, state, words, tokens, log_probs, *best)

  # Each group keeps G finished captions, in case earlier groups give the others.
  results, first_of_each = (batch_size * groups, groups), slice(None, None, beam_size)
  start = _first_beams(step, encoding, slots, max_length, first_of_each, results)
  tokens, scores = _search(advance, lambda x: jnp.any(x.log_probs > -jnp.inf), start)
  return jax.vmap(_one_of_each)(
    tokens.reshape(-1, groups, groups, max_length), scores.reshape(-1, groups, groups)
  )


def _first_beams(
  step: Stepper,
  encoding: Encoding,
  slots: int,
  length: int,
  live: int | slice,
  results: tuple[int, ...],
) -> _Beams:
  """Starts a search in the `live` slots, with room for results of the given shape."""
  state = step.start(slots, length)
  words, tokens = empty_captions(encoding, slots, length)
  log_probs = jnp.full(words.shape, -jnp.inf, jnp.float32).at[:, live].set(0)
  best_tokens = jnp.full((*results, length), PAD, jnp.int32)
  best_scores = jnp.full(results, -jnp.inf, jnp.float32)
  return _Beams(jnp.int32(0), state, words, tokens, log_probs, best_tokens, best_scores)


def _search(
  advance: Callable[[_Beams], _Beams], goes_on: Callable[[_Beams], Array], start: _Beams
) -> tuple[Array, Array]:
  """Advances the beams while `goes_on`, and returns the best captions and scores."""
  body, _ = _time_loop.lift(lambda beams, _: (advance(beams), None), start, None)
  end = jax.lax.while_loop(goes_on, lambda beams: body(beams, None)[0], start)
  return end.best_tokens, end.best_scores


def _continuations(
  step: Stepper, ban: _rules.Rules, beams: _Beams, alive: Array
) -> tuple[PyTree, Array, Array]:
  """Runs one step, and finds the K best allowed words for each of the K beams.

  Returns:
    The next state, those words, and the log-probability of each longer caption.
  """
  state, logits = step(beams.state, beams.words, alive)
  allowed = ban(logits, beams.tokens, beams.t)
  best, words = jax.lax.top_k(allowed, min(alive.shape[1], logits.shape[-1]))
  scores = best - jax.nn.logsumexp(logits, axis=-1, keepdims=True)
  scores = jnp.where(alive[..., None], beams.log_probs[..., None] + scores, -jnp.inf)
  return state, words, scores


def _normalised(log_probs: Array, length: Array | int, penalty: float) -> Array:
  """Scores captions of this many tokens (Wu et al. 2016, eq. 14)."""
  return log_probs / ((5 + length) / 6) ** penalty


def _keep_best(beams: _Beams, tokens: Array, scores: Array) -> tuple[Array, Array]:
  """Picks the best of the result so far and [B, K] finished captions, with no sort."""
  images, winner = jnp.arange(scores.shape[0]), jnp.argmax(scores, axis=1)
  score = scores[images, winner]
  is_better = (score > beams.best_scores)[:, None]
  tokens = jnp.where(is_better, tokens[images, winner], beams.best_tokens)
  return tokens, jnp.maximum(score, beams.best_scores)


def _keep_several(beams: _Beams, tokens: Array, scores: Array) -> tuple[Array, Array]:
  """Picks the N best of the N results so far and [B, K] newly finished captions."""
  # `top_k` gives a tie to the earlier entry. So an empty place keeps its PAD, and the
  # first caption is the one that `_keep_best` would keep.
  scores = jnp.concatenate([beams.best_scores, scores], axis=1)
  tokens = jnp.concatenate([beams.best_tokens, tokens], axis=1)
  scores, kept = jax.lax.top_k(scores, beams.best_scores.shape[1])
  return tokens[jnp.arange(scores.shape[0])[:, None], kept], scores


def _one_of_each(tokens: Array, scores: Array) -> tuple[Array, Array]:
  """Takes [G, T] distinct captions, best first, from each group's [G, G, T] best."""

  def take(taken: Array, captions: PyTree) -> PyTree:
    group, tokens, scores = captions
    is_old = (tokens[:, None] == taken).all(axis=-1).any(axis=-1)
    scores = jnp.where(is_old, -jnp.inf, scores)
    caption = jnp.where(scores.max() > -jnp.inf, tokens[scores.argmax()], PAD)
    return taken.at[group].set(caption), scores.max()

  by_group = jnp.arange(len(tokens)), tokens, scores
  taken, scores = jax.lax.scan(take, jnp.full_like(tokens[0], PAD), by_group)
  order = jnp.argsort(-scores, stable=True)
  return taken[order], scores[order]
