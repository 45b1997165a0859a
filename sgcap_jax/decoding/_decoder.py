"""Adds the image and caption axes to a captioner that is written for one of each."""

import dataclasses
import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import DTypeLike

from sgcap_jax import _precision
from sgcap_jax._errors import UserError
from sgcap_jax._pytrees import Params, PyTree
from sgcap_jax.decoding import _autocast, _keys, _sown
from sgcap_jax.decoding._stepper import Stepper
from sgcap_jax.models import Captioner
from sgcap_jax.structs import Regions, SceneGraph

_METHODS = ("encode", "embed", "step", "readout", "forward", "steer")
_FORWARD: dict[str, _autocast.Forward] = {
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
  """

  memory: PyTree
  state: PyTree
  dropout_keys: Array | None
  sown: _sown.Sown = struct.field(default_factory=dict)
  focus: Array | None = None

  def __iter__(self) -> Iterator[PyTree]:
    return iter((self.memory, self.state, self.dropout_keys))

  def focused(self, focus: Array | None) -> "Encoding":
    """Returns a copy with this `focus`. The images are not encoded again."""
    return dataclasses.replace(
      self, focus=None if focus is None else jnp.asarray(focus)
    )

  @property
  def _batch_size(self) -> int:
    return jax.tree.leaves((self.memory, self.state))[0].shape[0]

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
    precomputed: what `precompute` returned for these same parameters and options.

  Example:
    @jax.jit
    def caption(params, batch):
      decoder = decoding.Decoder(model, params)
      encoding = decoder.encode(batch.regions, batch.graph)
      return decoding.greedy(decoder, encoding, max_length=8)

    tokens = caption(params, batch)
  """

  model: Captioner
  params: Params
  skip_padding: bool = False
  dtype: DTypeLike = jnp.float32
  unroll: bool = False
  precomputed: PyTree = dataclasses.field(default=None, kw_only=True, repr=False)

  def encode(
    self,
    regions: Regions | None,
    graph: SceneGraph | None,
    dropout_keys: Array | None = None,
  ) -> Encoding:
    """Encodes B images.

    Args:
      regions: with a leading B axis, as in a `Batch`. Float16 features are widened.
      graph: likewise.
      dropout_keys: with [B] keys, dropout is on here and in all that follows.
    """
    inputs = as_inputs(regions, graph)
    (memory, state), sown = jax.vmap(self._method("encode"))(dropout_keys, *inputs)
    return Encoding(memory, state, dropout_keys, sown)

  def precompute(self, vocab_size: int) -> PyTree:
    """Does the part of decoding that depends on the parameters alone.

    Returns:
      A pytree to pass as `precomputed`, so that many batches share the work. It is
      None unless `skip_padding` is in effect.
    """
    return self._stepper_type().precompute(self, vocab_size)

  def stepper(self, encoding: Encoding, *, beams: bool = False) -> Stepper:
    """Makes the step function of a decoding method. Call it outside the time loop.

    Args:
      encoding: B images.
      beams: a hint that an image's K captions often have equal states.

    Returns:
      `step`. `step.start(K, T)` gives the [B, K, ...] first states for T steps, and
      `step(state, words, alive)` the next states and [B, K, V] logits after [B, K]
      words. They are valid where the [B, K] mask `alive` is true, and have no
      gradient. [B, K] keys as a fourth argument turn dropout on.
    """
    return self._stepper_type()(self, encoding, beams)

  def _stepper_type(self) -> type[Stepper]:
    """The one place that chooses between the plain path and `skip_padding`."""
    if self.skip_padding and jnp.dtype(self.dtype) == jnp.float32:
      from sgcap_jax.decoding._skip_padding.stepper import SkippingStepper

      return SkippingStepper
    return Stepper

  def _method(self, name: str) -> Callable[..., tuple[PyTree, _sown.Sown]]:
    """The model's method, from a dropout key or None and its arguments.

    It returns the method's result, and the losses that it sowed.
    """

    def apply(key: Array | None, *args: PyTree) -> tuple[PyTree, _sown.Sown]:
      # Counts from the top, to stay clear of the slots that are folded in elsewhere.
      salt = 2**31 - 1 - _METHODS.index(name)
      rngs = None if key is None else {"dropout": jax.random.fold_in(key, salt)}
      result, kept = self._apply(name, *args, rngs=rngs, mutable=_sown.COLLECTION)
      return result, _sown.collect(kept)

    return apply

  def _apply(self, name: str, *args: PyTree, **options: PyTree) -> PyTree:
    def method() -> PyTree:
      return self.model.apply({"params": self.params}, *args, method=name, **options)

    return _autocast.run(method, self.dtype, _FORWARD.get(name, "rounded"))

  def _mapped(
    self, name: str, axes: int, keys: Array | None, *args: PyTree
  ) -> tuple[PyTree, _sown.Sown]:
    """One of the model's methods, mapped over its arguments' leading axes."""
    method = self._method(name)
    for _ in range(axes):
      method = jax.vmap(method)
    return method(keys, *args)

  def _first_states(self, encoding: Encoding, slots: int, length: int) -> PyTree:
    """[B, K, ...] states, with room for `length` steps."""
    reserve = functools.partial(self._reserve, length=length)
    state = jax.vmap(reserve, axis_size=encoding._batch_size)(encoding.state)
    state = jax.tree.map(lambda x: x[:, None], state)
    if encoding.focus is not None:
      state = self._steered(state, encoding.focus)
    return _for_each(state, slots)

  def _steered(self, state: PyTree, focus: Array) -> PyTree:
    """Maps [B, 1, ...] states to one for each of [B, K] focuses."""
    if not self.model.can_steer:
      raise UserError("This model takes no focus: it needs `steer`, or steerable=True.")
    return self._mapped("steer", 2, None, _for_each(state, focus.shape[1]), focus)[0]

  def _reserve(self, state: PyTree, length: int) -> PyTree:
    return self.model.apply({"params": self.params}, state, length, method="reserve")

  def _frozen(self) -> "Decoder":
    return dataclasses.replace(self, params=jax.lax.stop_gradient(self.params))


def _for_each(state: PyTree, slots: int) -> PyTree:
  """Broadcasts [B, 1, ...] arrays to [B, K, ...]."""
  return jax.tree.map(
    lambda x: jnp.broadcast_to(x, (x.shape[0], slots, *x.shape[2:])), state
  )


def as_inputs(
  regions: Regions | None, graph: SceneGraph | None
) -> tuple[Regions | None, SceneGraph | None]:
  """A batch's inputs as a model takes them: JAX arrays, with floats in float32."""
  # Mapped NumPy arrays fail in a nested trace, and in JAX 0.12's softmax.
  return jax.tree.map(jnp.asarray, _precision.widen((regions, graph)))
