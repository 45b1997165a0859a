"""Diverse beam search (Vijayakumar et al. 2018)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from sgcap_jax._errors import UserError
from sgcap_jax._pytrees import PyTree
from sgcap_jax._text.vocabulary import BOS, EOS, PAD
from sgcap_jax.decoding import _beam, _rules, _time_loop
from sgcap_jax.decoding._decoder import Decoder, Encoding


class _Search(NamedTuple):
  t: Array
  state: PyTree  # [B, G x K, ...]
  words: Array  # [B, G x K] the last word of each beam
  tokens: Array  # [B, G x K, T]
  log_probs: Array  # [B, G x K] minus infinity where a slot holds no live beam
  best_tokens: Array  # [B x G, G, T] each group's best finished captions
  best_scores: Array  # [B x G, G]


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
  batch_size, slots = encoding._batch_size, groups * beam_size
  images, step = jnp.arange(batch_size)[:, None], decoder.stepper(encoding, beams=True)

  def choose(scores: Array, words: Array) -> tuple[Array, Array, Array]:
    """From one image's [G x K, W] continuations, each slot's parent, word and score."""

    def of_group(taken: Array, own: PyTree) -> PyTree:
      group, scores, words = own
      repeats = jnp.sum(words[:, None] == taken.ravel(), axis=1)
      chosen = jax.lax.top_k(scores - diversity * repeats, beam_size)[1]
      live = jnp.where(scores[chosen] > -jnp.inf, words[chosen], -1)
      parents = group * beam_size + chosen // (len(words) // beam_size)
      return taken.at[group].set(live), (parents, words[chosen], scores[chosen])

    by_group = jnp.arange(groups), *(x.reshape(groups, -1) for x in (scores, words))
    _, found = jax.lax.scan(of_group, jnp.full((groups, beam_size), -1), by_group)
    return jax.tree.map(jnp.ravel, found)

  def advance(search: _Search) -> _Search:
    t, alive = search.t, search.log_probs > -jnp.inf
    state, logits = step(search.state, search.words, alive)
    rules = no_repeat_ngram, encoding.focus, min_length
    allowed = _rules.ban(logits, search.tokens, t, *rules)
    # Earlier groups penalise at most (G - 1) K words, so the choice is among these.
    best, words = jax.lax.top_k(allowed, min(slots, logits.shape[-1]))
    scores = best - jax.nn.logsumexp(logits, axis=-1, keepdims=True)
    scores = jnp.where(alive[..., None], search.log_probs[..., None] + scores, -jnp.inf)
    parents, words, log_probs = jax.vmap(choose)(scores, words)
    state, tokens = jax.tree.map(lambda x: x[images, parents], (state, search.tokens))
    tokens = tokens.at[:, :, t].set(words)
    ends = (words == EOS) | (t + 1 == max_length)
    finished = _beam.normalised(log_probs, t + 1, length_penalty)
    kept = _beam.keep_several(
      search.best_tokens,
      search.best_scores,
      tokens.reshape(-1, beam_size, max_length),
      jnp.where(ends, finished, -jnp.inf).reshape(-1, beam_size),
    )
    log_probs = jnp.where(ends, -jnp.inf, log_probs)
    return _Search(t + 1, state, words, tokens, log_probs, *kept)

  beams, results = (batch_size, slots), (batch_size * groups, groups)
  start = _Search(
    t=jnp.int32(0),
    state=step.start(slots, max_length),
    words=jnp.full(beams, BOS, jnp.int32),
    tokens=jnp.full((*beams, max_length), PAD, jnp.int32),
    log_probs=jnp.full(beams, -jnp.inf, jnp.float32).at[:, ::beam_size].set(0),
    best_tokens=jnp.full((*results, max_length), PAD, jnp.int32),
    best_scores=jnp.full(results, -jnp.inf, jnp.float32),
  )
  body, _ = _time_loop.lift(lambda search, _: (advance(search), None), start, None)
  end = jax.lax.while_loop(
    lambda search: jnp.any(search.log_probs > -jnp.inf),
    lambda search: body(search, None)[0],
    start,
  )
  return jax.vmap(_one_of_each)(
    end.best_tokens.reshape(-1, groups, groups, max_length),
    end.best_scores.reshape(-1, groups, groups),
  )


def _one_of_each(tokens: Array, scores: Array) -> tuple[Array, Array]:
  """Takes [G, T] distinct captions, best first, from each group's [G, G, T] best."""

  def take(taken: Array, own: PyTree) -> PyTree:
    group, tokens, scores = own
    is_old = (tokens[:, None] == taken).all(axis=-1).any(axis=-1)
    scores = jnp.where(is_old, -jnp.inf, scores)
    caption = jnp.where(scores.max() > -jnp.inf, tokens[scores.argmax()], PAD)
    return taken.at[group].set(caption), scores.max()

  by_group = jnp.arange(len(tokens)), tokens, scores
  taken, scores = jax.lax.scan(take, jnp.full_like(tokens[0], PAD), by_group)
  order = jnp.argsort(-scores, stable=True)
  return taken[order], scores[order]
