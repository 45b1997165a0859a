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
    """[B, K, T] dropout keys. Sampling and teacher forcing draw the same masks."""
    if self.dropout_keys is None:
      return None
    return _keys.per_token(self.dropout_keys, slots, length)


@dataclasses.dataclass(frozen=True)
class Decoder:
  """A captioner with its parameters. Make it inside the function that is jitted."""

  model: Captioner
  params: Any

  def encode(
    self,
    regions: Regions | None,
    graph: SceneGraph | None,
    dropout_keys: Array | None = None,
  ) -> Encoding:
    """Encodes B images. With [B] keys, dropout is on here and in all that follows."""
    memory, state = jax.vmap(self._method("encode"))(dropout_keys, regions, graph)
    return Encoding(memory, state, dropout_keys)

  def _method(self, name: str) -> Callable[..., Any]:
    """The model's method, with its dropout key or None as the first argument."""

    def apply(key: Array | None, *args: Any) -> Any:
      # Counts from the top, to stay clear of the slots that are folded in elsewhere.
      salt = 2**31 - 1 - _METHODS.index(name)
      rngs = None if key is None else {"dropout": jax.random.fold_in(key, salt)}
      return self.model.apply({"params": self.params}, *args, method=name, rngs=rngs)

    return apply

  def _embed(self, words: Array, keys: Array | None) -> Any:
    return _vmap(self._method("embed"), words.ndim)(keys, words)

  def _step(self, memory: Any, state: Any, embedded: Any, keys: Array | None) -> Any:
    return over_captions(self._method("step"))(keys, memory, state, embedded)

  def _readout(self, outputs: Any, keys: Array | None, axes: int) -> Array:
    return _vmap(self._method("readout"), axes)(keys, outputs).astype(jnp.float32)

  def _next_logits(
    self, memory: Any, state: Any, words: Array, keys: Array | None
  ) -> tuple[Any, Array]:
    """One step of search: the new state and [B, K, V] logits after [B, K] words."""
    state, outputs = self._step(memory, state, self._embed(words, keys), keys)
    return state, self._readout(outputs, keys, axes=2)


def over_captions(step: Callable[..., Any]) -> Callable[..., Any]:
  """Maps `step(key, memory, state, inputs)` over [B, K]; memory has only the B axis."""
  return jax.vmap(jax.vmap(step, in_axes=(0, None, 0, 0)))


def at_time(keys: Array | None, t: Array) -> Array | None:
  return None if keys is None else keys[:, :, t]


def _vmap(function: Callable[..., Any], axes: int) -> Callable[..., Any]:
  for _ in range(axes):
    function = jax.vmap(function)
  return function
