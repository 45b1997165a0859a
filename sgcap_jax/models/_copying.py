"""Lets a captioner copy the names of a graph's objects into its caption."""

from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from sgcap_jax._pytrees import PyTree
from sgcap_jax._text.focus import NAME_SHAPE
from sgcap_jax.models._attention import Items
from sgcap_jax.models._layers import drop_items
from sgcap_jax.models._steering import (
  Focused,
  add_to_forms,
  is_form,
  is_said_after,
  steered_step,
)
from sgcap_jax.structs import SceneGraph

# These are a, b and r before training, in nats.
_FIRST_GATES = np.array([[4.0], [1.0], [-1.0]], np.float32)
# Training hides this share of the names. Otherwise a model could not say a noun that
# every training graph had, once a graph lacks it. Hiding a fifth lowered CIDEr.
_HIDDEN_SHARE = 0.05


class Naming(NamedTuple):
  """A model's state, or the output of its step, with the names that it may copy."""

  inner: PyTree  # the state or output that the model would have without copying
  names: Array  # [N, L, F] the forms of each word of each object's name
  log_scores: Array  # [N]
  is_said: Array  # [N, L] whether a form of that word has been read


class Copying(nn.Module):
  """Raises the logits of the words that name a graph's objects, until they are said.

  It is a copying mechanism (Gu et al. 2016) with a checklist (Kiddon et al. 2016). For
  word l of the name of object j, whose score is s_j:

    [a_tl, b_tl, r_tl] = W h_t + [4, 1, -1]
    bonus_tjl = r_tl if a form of the word has been read, else a_tl + b_tl ln s_j
    logits_t += sum_jl bonus_tjl [word is a form of word l of name j]

  The weights are shared by all names. So a few hundred photographs teach the model when
  to name an object, and it need not learn each noun from its own few examples.
  """

  def setup(self) -> None:
    self.gates = nn.Dense(3 * NAME_SHAPE[0], kernel_init=nn.initializers.zeros)

  def start(self, state: PyTree, graph: SceneGraph) -> Naming:
    """Adds a graph's [N, L, F] `names` and its objects' scores to a first state."""
    count = len(graph.labels)
    names = jnp.zeros((count, *NAME_SHAPE), int) if graph.names is None else graph.names
    is_shown = drop_items(self, Items(names, graph.object_mask), _HIDDEN_SHARE).mask
    names = jnp.where(is_shown[:, None, None], names, 0)
    scores = jnp.ones(count) if graph.scores is None else graph.scores[:count]
    log_scores = jnp.log(jnp.clip(jnp.where(graph.object_mask, scores, 1), 0.01, 1))
    return Naming(state, names, log_scores, jnp.zeros(names.shape[:2], bool))

  def readout(self, plain: Callable[[PyTree], Array], output: PyTree) -> Array:
    """Computes [..., V] logits by a model's `plain` readout, and adds the bonuses."""
    if not isinstance(output, Naming):
      return plain(output)
    h = output.inner.inner if isinstance(output.inner, Focused) else output.inner
    gates = self.gates(h).reshape(*h.shape[:-1], 3, -1) + _FIRST_GATES
    a, b, r = jnp.split(gates, 3, axis=-2)  # Each is [..., 1, L].
    bonus = jnp.where(output.is_said, r, a + b * output.log_scores[:, None])
    forms = output.names.reshape(-1, output.names.shape[-1])
    return add_to_forms(plain(output.inner), forms, bonus.reshape(*h.shape[:-1], -1))


def checklist_step(
  plain: Callable[[PyTree, Array], tuple[PyTree, Array]],
  state: PyTree,
  embedded: Array,
  word: Array,
) -> tuple[PyTree, PyTree]:
  """Runs a model's `plain` step, and ticks off the word in any names and any focus."""
  if not isinstance(state, Naming):
    return steered_step(plain, state, embedded, word)
  inner, output = steered_step(plain, state.inner, embedded, word)
  state = state._replace(is_said=state.is_said | is_form(state.names, word)[..., 0])
  return state._replace(inner=inner), state._replace(inner=output)


def naming_forward(
  plain: Callable[[PyTree], PyTree], state: Naming, words: Array
) -> Naming:
  """Runs a model's `plain` pass over [T] words, and ticks each off once read."""
  is_said = is_said_after(state.names, words)[..., 0]
  return state._replace(inner=plain(state.inner), is_said=is_said)
