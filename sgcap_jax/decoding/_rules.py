"""Constraints on decoding: the words that it may not choose."""

import functools

import jax.numpy as jnp
from jax import Array

from sgcap_jax._text.vocabulary import BOS, EOS, PAD, UNK


def ban(
  scores: Array,
  tokens: Array,
  t: Array,
  no_repeat_ngram: int,
  focus: Array | None,
  min_length: int = 0,
) -> Array:
  """Applies all the rules below, as every decoding method does."""
  scores = ban_repeats(ban_special(scores), tokens, t, no_repeat_ngram)
  if min_length:
    is_early_end = (jnp.arange(scores.shape[-1]) == EOS) & (t < min_length)
    scores = jnp.where(is_early_end, -jnp.inf, scores)
  return scores if focus is None else ban_off_focus(scores, tokens, t, focus)


def ban_off_focus(scores: Array, tokens: Array, t: Array, focus: Array) -> Array:
  """Makes a caption name a focus's subject and then its object, each word for word.

  EOS is banned until both are named. The last word of an end, such as "black dog", is
  banned until the words before it have just been said, and once the first of those is
  said, the others must follow. Any form of a word will do, unless its first form
  stands twice, as the plural does after a count.

  Args:
    scores: [B, K, V] for the word at time t.
    tokens: [B, K, T] the captions so far.
    t: the time.
    focus: [B, 1 or K, 3, L, F].
  """
  is_allowed = jnp.vectorize(
    functools.partial(_allowed_by_focus, t=t, vocab_size=scores.shape[-1]),
    signature="(t),(p,l,f)->(v)",
  )(tokens, focus)
  steered = jnp.where(is_allowed, scores, -jnp.inf)
  # The ban on repeats may have taken the only word that could follow.
  return jnp.where(jnp.isfinite(steered).any(-1, keepdims=True), steered, scores)


def _allowed_by_focus(tokens: Array, focus: Array, t: Array, vocab_size: int) -> Array:
  """The [V] words that may follow one caption's [T] tokens, given a [3, L, F] focus."""
  is_fixed = focus[..., :1] == focus[..., 1:2]
  subject, _, target = jnp.where(is_fixed, focus[..., :1], focus)
  words, slots = jnp.arange(vocab_size), jnp.arange(len(subject))
  padded = jnp.pad(tokens, (len(slots), 0), constant_values=PAD)

  def fits(end: Array, windows: Array) -> Array:
    """Whether each of [..., L] tokens is its slot's word. Any fits an empty slot."""
    return _is_among(windows, end) | ~end.any(-1)

  windows = padded[jnp.arange(len(tokens) + 1)[:, None] + slots]
  has_subject, has_object = (fits(x, windows).all(-1).any() for x in (subject, target))
  end = jnp.where(has_subject, target, subject)
  # Row j holds the latest j tokens, against the slots before slot j.
  latest = padded[t + len(slots) + jnp.minimum(slots - slots[:, None], -1)]
  is_reached = (fits(end, latest) | (slots >= slots[:, None])).all(-1)
  slot = jnp.where(is_reached, slots, 0).max()
  is_begun = (end.any(-1) & (slots < slot)).any()
  head = jnp.where(has_subject, focus[2, -1], focus[0, -1])
  is_free = ~is_begun & ~_is_among(words, head) & (words != EOS)
  is_early = ~has_subject & _is_among(words, focus[2, -1])
  is_next = _is_among(words, end[slot])
  return (has_subject & has_object) | is_next | (is_free & ~is_early)


def _is_among(words: Array, forms: Array) -> Array:
  return (words[..., None] == forms).any(-1) & (words != PAD)


def ban_special(scores: Array) -> Array:
  """Sets PAD, BOS and UNK to minus infinity in [..., V] scores."""
  words = jnp.arange(scores.shape[-1])
  return jnp.where((words == PAD) | (words == BOS) | (words == UNK), -jnp.inf, scores)


def ban_repeats(scores: Array, tokens: Array, t: Array, n: int) -> Array:
  """Bans each word that would complete an n-gram that the caption already has.

  Args:
    scores: [B, K, V] for the word at time t.
    tokens: [B, K, T] the captions so far.
    t: the time.
    n: the n-gram length; 0 bans nothing.
  """
  if n == 0:
    return scores
  ends = jnp.arange(tokens.shape[-1])
  repeats = jnp.broadcast_to((ends >= n - 1) & (ends < t), tokens.shape)
  for back in range(1, n):
    repeats &= jnp.roll(tokens, back, axis=-1) == tokens[..., t - back, None]
  banned = jnp.where(repeats, tokens, PAD)
  return jnp.put_along_axis(scores, banned, -jnp.inf, axis=-1, inplace=False)
