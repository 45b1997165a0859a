"""Teacher forcing by a captioner's optional `forward`, on all words at once."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import Array

from sgcap_jax._errors import UserError
from sgcap_jax._pytrees import PyTree
from sgcap_jax.decoding import _sown
from sgcap_jax.models import Captioner

if TYPE_CHECKING:
  from sgcap_jax.decoding._decoder import Decoder, Encoding

_STEPWISE = {"embed", "step", "readout"}


def is_usable(decoder: Decoder, encoding: Encoding) -> bool:
  """Whether `forward` stands for all that the model does word by word."""
  owner = next(
    kind
    for kind in type(decoder.model).__mro__
    if not {"forward", *_STEPWISE}.isdisjoint(vars(kind))
  )
  if owner is Captioner or "forward" not in vars(owner):
    return False

  def sown_by_a_step(encoding: Encoding) -> _sown.Sown:
    memory, state, key = jax.tree.map(lambda x: x[0], tuple(encoding))
    embedded, of_embed = decoder._method("embed")(key, jnp.int32(0))
    (_, output), of_step = decoder._method("step")(key, memory, state, embedded)
    return of_embed | of_step | decoder._method("readout")(key, output)[1]

  return not jax.eval_shape(sown_by_a_step, encoding)


def logits(decoder: Decoder, encoding: Encoding, words: Array) -> Array:
  """Returns the [T, B, K, V] logits after [T, B, K] words."""

  def of_caption(memory: PyTree, key: Array | None, *args: PyTree) -> Array:
    found, sown = decoder._method("forward")(key, memory, *args)
    if sown:
      raise UserError(
        f"The model's `forward` sows {', '.join(sown)}, which would count padding. Sow "
        "a loss of each word in `embed`, `step` or `readout`."
      )
    return found.astype(jnp.float32)

  length, _, slots = words.shape
  keys = encoding._token_keys(slots, 1)
  keys = None if keys is None else keys[0]
  states, axis = encoding.state, None
  if encoding.focus is not None:
    states, axis = decoder._first_states(encoding, slots, length), 0
  of_batch = jax.vmap(jax.vmap(of_caption, (None, 0, axis, 0)))
  found = of_batch(encoding.memory, keys, states, jnp.moveaxis(words, 0, 2))
  return jnp.moveaxis(found, 2, 0)
