"""Conditions one caption on a focus: an object or a triple that it should be about."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from sgcap_jax._pytrees import PyTree
from sgcap_jax._text.focus import SHAPE

_WORDS = SHAPE[0] * SHAPE[1]  # J, the words of a focus that have a gate
_FIRST_BONUS = 3.0  # nats that an untrained gate adds to its word's logit


class Focused(NamedTuple):
  """A model's state, or the output of its step, while it writes about a focus."""

  inner: PyTree  # the state or output that the model would have without steering
  unsaid: Array  # [J, F] the forms of the focus's words; 0 once one of them was read
  term: PyTree = None  # [D] in a state: added to each embedded word


class Steering(nn.Module):
  """Gives a decoder a focus, and points at those of its words that are still unsaid.

  With m_s, m_p and m_o the mean embeddings of the three parts, and c_tj = 1 until a
  form of word j has been read (the checklist of Kiddon et al. 2016):

    term     = W_2 tanh(W_1 [m_s; m_p; m_o])         added to each embedded word
    logits_t = readout(h_t + U c_t) + sum_j g_tj [word is a form of j] c_tj
    g_t      = W_g [h_t; c_t] + b_g

  So a rare word is copied as easily as a common one. An empty focus changes nothing.

  Attributes:
    hidden: H, the width of h_t.
    width: D, that of an embedded word.
  """

  hidden: int
  width: int

  def setup(self) -> None:
    self.reduce = nn.Dense(max(self.hidden // 2, 1), use_bias=False)
    self.expand = nn.Dense(self.width, use_bias=False)
    zeros = nn.initializers.zeros
    self.checklist = nn.Dense(self.hidden, use_bias=False, kernel_init=zeros)
    self.gates = nn.Dense(_WORDS, bias_init=nn.initializers.constant(_FIRST_BONUS))

  def start(self, state: PyTree, focus: Array, vectors: Array) -> Focused:
    """Adds a [3, L, F] focus, with its [3, L, F, H] embeddings, to a first state.

    If a subject, predicate or object has more words than gates, only its first word and
    its last ones are read. The search supplies those between.
    """
    if (extra := focus.shape[1] - SHAPE[1]) > 0:
      first = jnp.minimum(focus.any(-1).argmax(-1), extra)
      slots = jnp.tile(jnp.arange(extra, focus.shape[1]), (3, 1)).at[:, 0].set(first)
      focus, vectors = (x[jnp.arange(3)[:, None], slots] for x in (focus, vectors))
    is_real = (focus != 0)[..., None]
    words = jnp.where(is_real, vectors, 0).sum(2) / jnp.maximum(is_real.sum(2), 1)
    parts = words.sum(1) / jnp.maximum(is_real.any(2).sum(1), 1)
    term = self.expand(jnp.tanh(self.reduce(parts.ravel())))
    return Focused(state, focus.reshape(_WORDS, -1), term)

  def readout(self, plain: Callable[[Array], Array], output: PyTree) -> Array:
    """Computes [..., V] logits by a model's `plain` readout, raising unsaid words."""
    if not isinstance(output, Focused):
      return plain(output)
    is_open = output.unsaid.any(axis=-1).astype(output.inner.dtype)
    logits = plain(output.inner + self.checklist(is_open))
    bonus = self.gates(jnp.concatenate([output.inner, is_open], axis=-1))
    return add_to_forms(logits, output.unsaid, bonus)


@functools.partial(jnp.vectorize, signature="(v),(j,f),(j)->(v)")
def add_to_forms(logits: Array, forms: Array, bonus: Array) -> Array:
  """Adds each word's bonus to the logits of all its forms, of which 0 is padding."""
  forms = jnp.where(forms == 0, len(logits), forms)
  return logits.at[forms].add(bonus[:, None], mode="drop")


def steered_step(
  plain: Callable[[PyTree, Array], tuple[PyTree, Array]],
  state: PyTree,
  embedded: Array,
  word: Array,
) -> tuple[PyTree, PyTree]:
  """Runs a model's `plain` step and, if the state has a focus, ticks off the word."""
  if not isinstance(state, Focused):
    return plain(state, embedded)
  inner, output = plain(state.inner, embedded + state.term)
  unsaid = jnp.where(is_form(state.unsaid, word), 0, state.unsaid)
  return Focused(inner, unsaid, state.term), Focused(output, unsaid)


def unsaid_after(unsaid: Array, words: Array) -> Array:
  """Returns the [T, J, F] words of a focus that are unsaid after each of [T] words."""
  return jnp.where(is_said_after(unsaid, words), 0, unsaid)


def is_said_after(forms: Array, words: Array) -> Array:
  """Tells, as [T, ..., 1], if one of [..., F] forms has been read after each word."""
  is_read = jax.vmap(is_form, (None, 0))(forms, words)
  is_earlier = jnp.tri(len(words), dtype=bool)
  is_earlier = is_earlier.reshape(*is_earlier.shape, *[1] * forms.ndim)
  return (is_earlier & is_read).any(axis=1)


def is_form(unsaid: Array, word: Array) -> Array:
  # A reduction would be a kernel of its own at every word.
  forms = jnp.split(unsaid == word, unsaid.shape[-1], axis=-1)
  return functools.reduce(jnp.logical_or, forms)
