"""Calls a captioner on batches, with dropout keys, and collects the losses it sows."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator

import jax
import jax.numpy as jnp
from flax import struct, traverse_util
from jax import Array
from jax.typing import DTypeLike

from sgcap_jax import _jaxprs
from sgcap_jax._errors import UserError
from sgcap_jax._pytrees import Params, PyTree
from sgcap_jax._text.vocabulary import PAD
from sgcap_jax.models import Captioner
from sgcap_jax.structs import Totals

LOSSES = "losses"  # the Flax collection of a model's auxiliary losses
Sown = dict[str, Totals]  # those losses, by "loss/<name>"
_METHODS = ("encode", "embed", "step", "readout", "forward", "steer")
_ROUNDING: dict[str, _jaxprs.Rounding] = {
  # In bfloat16, enough of an encoder's ReLUs flip to move its gradients by 5%.
  "encode": "finer_operands",
  # Between 8 and 16, a logit in bfloat16 moves in steps of 0.06.
  "readout": "exact_results",
  "forward": "exact_results",
}


@struct.dataclass
class Encoding:
  """Encoded images, shared by all their captions, samples or beams.

  It is a pytree, and unpacks as `memory, state, dropout_keys`.

  Attributes:
    memory: [B, ...] what the model's `step` reads of each image.
    state: [B, ...] the first recurrent state.
    dropout_keys: [B]; None turns dropout off.
    sown: by `loss/<name>`, the [B] `Totals` that the model's `encode` sowed.
    focus: [B, K, 3, L, F] what each caption should be about, or [B, 1, 3, L, F] for
      all of an image's; None for nothing. The model must have `steer`. A search then
      names a focus's subject before its object, and does not end before both.
      A pretrained captioner takes [B, K or 1, F] prompt tokens, and is never forced.
    is_forced: if false, a search leaves it to the model to follow the focus.
  """

  memory: PyTree
  state: PyTree
  dropout_keys: Array | None
  sown: Sown = struct.field(default_factory=dict)
  focus: Array | None = None
  is_forced: bool = struct.field(pytree_node=False, default=True)

  def __iter__(self) -> Iterator[PyTree]:
    return iter((self.memory, self.state, self.dropout_keys))

  def focused(self, focus: Array | None, is_forced: bool = True) -> "Encoding":
    """Returns a copy with this `focus`. The images are not encoded again."""
    focus = None if focus is None else jnp.asarray(focus)
    return dataclasses.replace(self, focus=focus, is_forced=is_forced)

  @property
  def forced_focus(self) -> Array | None:
    """The focus whose words a search must say, if there is one."""
    has_words = self.focus is not None and self.focus.shape[2:-2] == (3,)
    return self.focus if self.is_forced and has_words else None


def batch_size(encoding: Encoding) -> int:
  return jax.tree.leaves((encoding.memory, encoding.state))[0].shape[0]


@dataclasses.dataclass(frozen=True)
class BoundModel:
  """A captioner bound to its weights and compute type, as a `Decoder` gives them."""

  model: Captioner
  params: Params
  frozen: Params
  dtype: DTypeLike
  unroll: bool
  precomputed: PyTree

  @property
  def _variables(self) -> dict[str, Params]:
    frozen = {} if self.frozen is None else {"frozen": self.frozen}
    return {"params": self.params, **frozen}

  def apply(self, name: str, *args: PyTree, **options: PyTree) -> PyTree:
    """Calls the model's method `name` in the compute type. `options` go to Flax."""

    def call() -> PyTree:
      return self.model.apply(self._variables, *args, method=name, **options)

    return _jaxprs.autocast(call, self.dtype, _ROUNDING.get(name, "rounded"))

  def method(self, name: str, axes: int = 0) -> Callable[..., tuple[PyTree, Sown]]:
    """Returns the model's method `name`, mapped over this many leading axes.

    The function takes dropout keys, or None, before the method's own arguments. It
    returns the method's result and the losses that the method sowed.
    """

    def call(key: Array | None, *args: PyTree) -> tuple[PyTree, Sown]:
      # Each method folds in a large number, since small ones derive captions' keys.
      salt = 2**31 - 1 - _METHODS.index(name)
      rngs = None if key is None else {"dropout": jax.random.fold_in(key, salt)}
      result, variables = self.apply(name, *args, rngs=rngs, mutable=LOSSES)
      return result, collect_losses(variables)

    for _ in range(axes):
      call = jax.vmap(call)
    return call

  def reserve(self, state: PyTree, length: int) -> PyTree:
    return self.model.apply(self._variables, state, length, method="reserve")

  def first_states(self, encoding: Encoding, slots: int, length: int) -> PyTree:
    """Returns [B, slots, ...] states for `length` steps, steered by any focus."""
    reserve = functools.partial(self.reserve, length=length)
    state = jax.vmap(reserve, axis_size=batch_size(encoding))(encoding.state)
    state = jax.tree.map(lambda x: x[:, None], state)
    if (focus := encoding.focus) is not None:
      if not self.model.can_steer:
        raise UserError(
          "This model takes no focus: it needs `steer` or steerable=True."
        )
      state, _ = self.method("steer", 2)(None, _broadcast(state, focus.shape[1]), focus)
    return _broadcast(state, slots)


def _broadcast(state: PyTree, slots: int) -> PyTree:
  """Broadcasts [B, 1, ...] arrays to [B, slots, ...]."""
  return jax.tree.map(
    lambda x: jnp.broadcast_to(x, (x.shape[0], slots, *x.shape[2:])), state
  )


def over_tokens(function: Callable[..., PyTree], axes: int) -> Callable[..., PyTree]:
  """Maps `function(per_image, per_token)` over the leading axes of its arguments.

  `per_image` lacks the last of those axes, so an image's captions share its memory.
  """
  function = jax.vmap(function, in_axes=(None, 0))
  for _ in range(axes - 1):
    function = jax.vmap(function)
  return function


def fold_keys(keys: Array, data: Array | int) -> Array:
  """Applies `jax.random.fold_in`, broadcasting the keys against the data."""
  shape = jnp.broadcast_shapes(keys.shape, jnp.shape(data))
  flat = (jnp.broadcast_to(x, shape).ravel() for x in (keys, data))
  return jax.vmap(jax.random.fold_in)(*flat).reshape(shape)


def token_keys(image_keys: Array, slots: int, length: int) -> Array:
  """Derives [length, B, slots] keys, one for each token, from the images' [B] keys."""
  slot_keys = fold_keys(image_keys[:, None], jnp.arange(slots))
  return fold_keys(slot_keys, jnp.arange(length)[:, None, None])


def dropout_keys(encoding: Encoding, slots: int, length: int) -> Array | None:
  """Returns each token's dropout key, the same in sampling and in teacher forcing."""
  keys = encoding.dropout_keys
  return None if keys is None else token_keys(keys, slots, length)


def collect_losses(variables: PyTree) -> Sown:
  """Sums, by name, what one call of a model sowed with `self.sow("losses", ...)`."""
  by_path = traverse_util.flatten_dict(variables.get(LOSSES, {}))
  return add_losses(
    {f"loss/{path[-1]}": _as_totals(value)}
    for path, values in by_path.items()
    for value in jax.tree.leaves(values, is_leaf=lambda x: isinstance(x, Totals))
  )


def _as_totals(value: Totals | Array) -> Totals:
  if not isinstance(value, Totals):
    value = Totals(value, jnp.asarray(jnp.size(value)))
  count = jax.lax.stop_gradient(jnp.sum(value.count))
  return Totals(jnp.sum(value.total, dtype=jnp.float32), count)


def add_losses(parts: Iterable[Sown]) -> Sown:
  """Merges losses. Those of one name add their totals and their counts."""
  merged: Sown = {}
  for part in parts:
    for name, x in part.items():
      merged[name] = jax.tree.map(jnp.add, merged[name], x) if name in merged else x
  return merged


def sum_losses(per_image: Sown, per_token: Sown, captions: Array) -> Sown:
  """Sums [B] losses, and [T, B, K] losses wherever [B, K, T] captions are not PAD."""
  is_token = jnp.moveaxis(captions, 2, 0) != PAD
  real = jax.tree.map(lambda x: jnp.where(is_token, x, 0), per_token)
  return add_losses(jax.tree.map(jnp.sum, (per_image, real)))
