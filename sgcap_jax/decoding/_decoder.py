"""Adds the image and caption axes to a captioner that is written for one of each."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from sgcap_jax.decoding import _keys
from sgcap_jax.models import Captioner
from sgcap_jax.structs import Regions, SceneGraph

_METHODS = ("encode", "embed", "step", "readout")


class Encoding(NamedTuple):
  """Encoded images, shared by all their captions, samples or beams."""

  memory: Any  # [B, ...]
  state: Any  # [B, ...]
  dropout_keys: Array | None  # [B]; None turns dropout off

  @property
  def _images(self) -> int:
    return len(jax.tree.leaves((self.memory, self.state))[0])

  def _states(self, slots: int) -> Any:
    """[B, K, ...] first states."""
    return jax.tree.map(lambda x: jnp.repeat(x[:, None], slots, axis=1), self.state)

  def _token_keys(self, slots: int, length: int) -> Array | None:
    """[T, B, K] dropout keys. Sampling and teacher forcing draw the same masks."""
    if self.dropout_keys is None:
      return None
    return _keys.per_token(self.dropout_keys, slots, length)


@dataclasses.dataclass(frozen=True)
class Decoder:
  """A captioner with its parameters. Make it inside the function that is jitted.

  Attributes:
    model: the captioner.
    params: its parameters, in the compute type.
    skip_padding: its dense layers do no work for finished captions, which pays on a
      CPU. The results are the same, but only `jax.grad`, once, can differentiate them.
  """

  model: Captioner
  params: Any
  skip_padding: bool = False
  # What `_recording.tabulate` computed from these parameters, to serve many searches.
  _tables: Any = dataclasses.field(default=None, kw_only=True, repr=False)

  def encode(
    self,
    regions: Regions | None,
    graph: SceneGraph | None,
    dropout_keys: Array | None = None,
  ) -> Encoding:
    """Encodes B images. With [B] keys, dropout is on here and in all that follows."""
    memory, state = jax.vmap(self._method("encode"))(dropout_keys, regions, graph)
    # A NumPy mask can pass through unchanged, and fail JAX 0.12's mapped softmax.
    memory, state = jax.tree.map(jnp.asarray, (memory, state))
    return Encoding(memory, state, dropout_keys)

  def _method(self, name: str) -> Callable[..., Any]:
    """The model's method, with its dropout key or None as the first argument."""

    def apply(key: Array | None, *args: Any) -> Any:
      # Counts from the top, to stay clear of the slots that are folded in elsewhere.
      salt = 2**31 - 1 - _METHODS.index(name)
      rngs = None if key is None else {"dropout": jax.random.fold_in(key, salt)}
      return self.model.apply({"params": self.params}, *args, method=name, rngs=rngs)

    return apply

  def _frozen(self) -> "Decoder":
    return dataclasses.replace(self, params=jax.lax.stop_gradient(self.params))


def over_tokens(function: Callable[..., Any], axes: int) -> Callable[..., Any]:
  """Maps `function(shared, own)` over leading axes. `shared` lacks the last of them.

  So an image's captions read one copy of its memory.
  """
  function = jax.vmap(function, in_axes=(None, 0))
  for _ in range(axes - 1):
    function = jax.vmap(function)
  return function


def at_time(tree: Any, t: Array) -> Any:
  return jax.tree.map(lambda x: x[t], tree)
