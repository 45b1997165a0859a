"""Adds the image and caption axes to a captioner that is written for one of each."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from sgcap_jax._pytrees import Params, PyTree
from sgcap_jax.decoding import _autocast, _keys
from sgcap_jax.models import Captioner
from sgcap_jax.structs import Regions, SceneGraph

_METHODS = ("encode", "embed", "step", "readout")
_FORWARD: dict[str, _autocast.Forward] = {
  # In bfloat16, enough of an encoder's ReLUs flip to move its gradients by 5%.
  "encode": "finer_operands",
  # Between 8 and 16, a logit in bfloat16 moves in steps of 0.06.
  "readout": "exact_results",
}


class Encoding(NamedTuple):
  """Encoded images, shared by all their captions, samples or beams."""

  memory: PyTree  # [B, ...]
  state: PyTree  # [B, ...]
  dropout_keys: Array | None  # [B]; None turns dropout off

  @property
  def _images(self) -> int:
    return len(jax.tree.leaves((self.memory, self.state))[0])

  def _states(self, slots: int) -> PyTree:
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
    params: its parameters, in float32.
    skip_padding: in float32, its dense layers do no work for finished captions, which
      pays on a CPU. The results are the same, but only `jax.grad`, once, can
      differentiate them.
    dtype: the compute type, which is that of its matmuls' operands. All else, the
      logits and the sums of gradients included, stays in float32.
    unroll: teacher forcing, sampling and greedy decoding are compiled without a loop
      and run to their full length, which pays on an accelerator.
  """

  model: Captioner
  params: Params
  skip_padding: bool = False
  dtype: DTypeLike = jnp.float32
  unroll: bool = False
  # What `_recording.tabulate` computed from these parameters, to serve many searches.
  _tables: PyTree = dataclasses.field(default=None, kw_only=True, repr=False)

  def encode(
    self,
    regions: Regions | None,
    graph: SceneGraph | None,
    dropout_keys: Array | None = None,
  ) -> Encoding:
    """Encodes B images. With [B] keys, dropout is on here and in all that follows."""
    # Mapped NumPy arrays fail in a nested trace, and in JAX 0.12's softmax.
    inputs = jax.tree.map(jnp.asarray, (regions, graph))
    memory, state = jax.vmap(self._method("encode"))(dropout_keys, *inputs)
    return Encoding(memory, state, dropout_keys)

  def _method(self, name: str) -> Callable[..., PyTree]:
    """The model's method, with its dropout key or None as the first argument."""

    def apply(key: Array | None, *args: PyTree) -> PyTree:
      # Counts from the top, to stay clear of the slots that are folded in elsewhere.
      salt = 2**31 - 1 - _METHODS.index(name)
      rngs = None if key is None else {"dropout": jax.random.fold_in(key, salt)}
      return self._apply(name, *args, rngs=rngs)

    return apply

  def _apply(self, name: str, *args: PyTree, **options: PyTree) -> PyTree:
    def method() -> PyTree:
      return self.model.apply({"params": self.params}, *args, method=name, **options)

    return _autocast.run(method, self.dtype, _FORWARD.get(name, "rounded"))

  def _mapped(self, name: str, axes: int, keys: Array | None, *args: PyTree) -> PyTree:
    """The model's `embed` or `readout` for each token."""
    method = self._method(name)
    for _ in range(axes):
      method = jax.vmap(method)
    return method(keys, *args)

  def _stepper(self, encoding: Encoding, slots: int) -> Callable[..., PyTree]:
    """The model's `step` on [B, K] keys, states and embedded words.

    When unrolled, each caption has its own copy of the biases, of `Attention.w` and of
    the memory's vectors. Their gradients are then summed over captions once, after the
    loop. PyTree other parameter might scale a kernel, which would be copied with it.
    """

    def is_vector(x: Array, ndim: int) -> bool:
      return self.unroll and x.ndim == ndim and jnp.issubdtype(x.dtype, jnp.floating)

    def param_axis(path: jax.tree_util.KeyPath, x: Array) -> int | None:
      is_added = getattr(path[-1], "key", None) in ("bias", "w")
      return 0 if is_added and is_vector(x, 1) else None

    def spread(x: Array, axis: int | None) -> Array:
      rows = encoding._images, slots
      return (
        x if axis is None else jnp.broadcast_to(x[..., None, :], (*rows, x.shape[-1]))
      )

    def step(
      params: Params, memory: PyTree, key: Array | None, *args: PyTree
    ) -> PyTree:
      own = dataclasses.replace(self, params=params)
      return own._method("step")(key, memory, *args)

    of_params = jax.tree.map_with_path(param_axis, self.params)
    of_memory = jax.tree.map(lambda x: 0 if is_vector(x, 2) else None, encoding.memory)
    params, memory = jax.tree.map(
      spread, (self.params, encoding.memory), (of_params, of_memory)
    )
    step = jax.vmap(step, (of_params, of_memory, 0, 0, 0))
    return functools.partial(jax.vmap(step, (of_params, 0, 0, 0, 0)), params, memory)

  @property
  def _skips(self) -> bool:
    return self.skip_padding and jnp.dtype(self.dtype) == jnp.float32

  def _frozen(self) -> "Decoder":
    return dataclasses.replace(self, params=jax.lax.stop_gradient(self.params))


def over_tokens(function: Callable[..., PyTree], axes: int) -> Callable[..., PyTree]:
  """Maps `function(shared, own)` over leading axes. `shared` lacks the last of them.

  So an image's captions read one copy of its memory.
  """
  function = jax.vmap(function, in_axes=(None, 0))
  for _ in range(axes - 1):
    function = jax.vmap(function)
  return function


def at_time(tree: PyTree, t: Array) -> PyTree:
  return jax.tree.map(lambda x: x[t], tree)
