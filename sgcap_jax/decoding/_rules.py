"""Constraints on decoding: the words that it may not choose."""

import jax.numpy as jnp
from jax import Array

from sgcap_jax._text.vocabulary import BOS, EOS, PAD, UNK


def ban(
  scores: Array, tokens: Array, t: Array, no_repeat_ngram: int, focus: Array | None
) -> Array:
  """Applies all the rules below, as every decoding method does."""
  scores = ban_repeats(ban_special(scores), tokens, t, no_repeat_ngram)
  return scores if focus is None else ban_off_focus(scores, tokens, focus)


def ban_off_focus(scores: Array, tokens: Array, focus: Array) -> Array:
  """Bans EOS until a caption has each word of a focus's two ends, in any of its forms.

  It also bans the object's last word until the caption has the subject's.

  Args:
    scores: [B, K, V] for the next word.
    tokens: [B, K, T] the captions so far.
    focus: [B, 1 or K, 3, L, F].
  """

  def is_among(words: Array, forms: Array) -> Array:
    """Maps [..., N] words and [..., F] forms to [..., N]."""
    return (words[..., None] == forms[..., None, :]).any(-1) & (words != PAD)

  words, ends = jnp.arange(scores.shape[-1]), focus[:, :, ::2]
  is_said = is_among(tokens[:, :, None, None], ends).any(-1)
  is_missing = ends.any(-1) & ~is_said  # [B, K, 2, L]
  # "Soccer player, play, soccer" must be able to begin.
  is_shared = is_among(words, ends[:, :, 0].reshape(*ends.shape[:2], -1))
  is_object = is_among(words, ends[:, :, 1, -1]) & ~is_shared
  is_early = is_object & is_missing[:, :, 0, -1:]
  is_unfinished = (words == EOS) & is_missing.any((2, 3))[..., None]
  return jnp.where(is_early | is_unfinished, -jnp.inf, scores)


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
