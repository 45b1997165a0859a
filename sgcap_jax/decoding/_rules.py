"""Constraints on decoding: the words that it may not choose."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from sgcap_jax._text.vocabulary import BOS, EOS, PAD, UNK
from sgcap_jax.decoding._bound import Encoding
from sgcap_jax.models import Captioner, PretrainedCaptioner


class Rules(NamedTuple):
  """The constraints that every decoding method applies, named as in `beam_search`."""

  no_repeat_ngram: int = 0
  min_length: int = 0
  focus: Array | None = None  # [B, 1 or K, 3, L, F]
  allowed: Callable[[Array, Array, int], Array] | None = None  # the model's own rule

  @classmethod
  def of(
    cls, model: Captioner, encoding: Encoding, no_repeat_ngram: int, min_length: int
  ) -> "Rules":
    allowed = model.allowed if isinstance(model, PretrainedCaptioner) else None
    return cls(no_repeat_ngram, min_length, encoding.forced_focus, allowed)

  def __call__(self, scores: Array, tokens: Array, t: Array) -> Array:
    """Sets banned words to minus infinity in the [B, K, V] scores of time t.

    `tokens` are the [B, K, T] captions so far.
    """
    scores = _ban_repeats(ban_special(scores), tokens, t, self.no_repeat_ngram)
    if self.min_length:
      is_early_end = (jnp.arange(scores.shape[-1]) == EOS) & (t < self.min_length)
      scores = jnp.where(is_early_end, -jnp.inf, scores)
    if self.allowed:
      scores = _where_possible(self.allowed(tokens, t, self.min_length), scores)
    if self.focus is None:
      return scores
    return ban_off_focus(scores, tokens, t, self.focus)


def ban_off_focus(scores: Array, tokens: Array, t: Array, focus: Array) -> Array:
  """Makes a caption name a focus's subject and then its object, each word for word.

  EOS is banned until both are named. The last word of a phrase, such as "black dog", is
  banned until the words before it have just been said, and once the first of those is
  said, the others must follow. Any form of a word will do, unless the focus lists its
  first form twice, as it does for the plural after a count.
  """
  is_allowed = jnp.vectorize(
    functools.partial(_allowed_by_focus, t=t, vocab_size=scores.shape[-1]),
    signature="(t),(p,l,f)->(v)",
  )(tokens, focus)
  return _where_possible(is_allowed, scores)


def _where_possible(is_allowed: Array, scores: Array) -> Array:
  """Bans the words outside `is_allowed`, unless that would leave no word at all."""
  kept = jnp.where(is_allowed, scores, -jnp.inf)
  return jnp.where(jnp.isfinite(kept).any(-1, keepdims=True), kept, scores)


def _allowed_by_focus(tokens: Array, focus: Array, t: Array, vocab_size: int) -> Array:
  """Marks the [V] words that a [3, L, F] focus allows after a caption's [T] tokens."""
  has_one_form = focus[..., :1] == focus[..., 1:2]
  subject, _, target = jnp.where(has_one_form, focus[..., :1], focus)
  words, slots = jnp.arange(vocab_size), jnp.arange(len(subject))
  padded = jnp.pad(tokens, (len(slots), 0), constant_values=PAD)

  def fits(phrase: Array, windows: Array) -> Array:
    """Marks the [..., L] tokens that match the phrase's word there, or its padding."""
    return _is_among(windows, phrase) | ~phrase.any(-1)

  windows = padded[jnp.arange(len(tokens) + 1)[:, None] + slots]
  has_subject, has_object = (fits(x, windows).all(-1).any() for x in (subject, target))
  phrase = jnp.where(has_subject, target, subject)
  # Row j lines up the caption's latest j tokens with the phrase's first j slots.
  latest = padded[t + len(slots) + jnp.minimum(slots - slots[:, None], -1)]
  is_reached = (fits(phrase, latest) | (slots >= slots[:, None])).all(-1)
  slot = jnp.where(is_reached, slots, 0).max()
  is_begun = (phrase.any(-1) & (slots < slot)).any()
  last_word = jnp.where(has_subject, focus[2, -1], focus[0, -1])
  is_free = ~is_begun & ~_is_among(words, last_word) & (words != EOS)
  is_early_object = ~has_subject & _is_among(words, focus[2, -1])
  is_next = _is_among(words, phrase[slot])
  return (has_subject & has_object) | is_next | (is_free & ~is_early_object)


def _is_among(words: Array, forms: Array) -> Array:
  return (words[..., None] == forms).any(-1) & (words != PAD)


def ban_special(scores: Array) -> Array:
  """Sets PAD, BOS and UNK to minus infinity in [..., V] scores."""
  words = jnp.arange(scores.shape[-1])
  return jnp.where((words == PAD) | (words == BOS) | (words == UNK), -jnp.inf, scores)


def _ban_repeats(scores: Array, tokens: Array, t: Array, n: int) -> Array:
  """Bans each word that would repeat one of the caption's n-grams; none if n is 0."""
  if n == 0:
    return scores
  ends = jnp.arange(tokens.shape[-1])
  repeats = jnp.broadcast_to((ends >= n - 1) & (ends < t), tokens.shape)
  for back in range(1, n):
    repeats &= jnp.roll(tokens, back, axis=-1) == tokens[..., t - back, None]
  banned = jnp.where(repeats, tokens, PAD)
  return jnp.put_along_axis(scores, banned, -jnp.inf, axis=-1, inplace=False)
