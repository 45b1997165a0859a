"""The stepper of a pretrained captioner, whose captions share their image's prompt."""

import dataclasses
import functools
from collections.abc import Callable
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from sgcap_jax._errors import UserError
from sgcap_jax._pytrees import PyTree
from sgcap_jax._text.vocabulary import PAD
from sgcap_jax.decoding import _bound
from sgcap_jax.decoding._bound import BoundModel, Encoding
from sgcap_jax.decoding._stepper import Choose, Stepper, TokenLoss, words_before
from sgcap_jax.models import PretrainedCaptioner


@dataclasses.dataclass(frozen=True)
class PackedForward:
  """A `Pass` over [B, K, T] captions, each image's packed without their padding.

  It runs only when it is asked for a result. A program is compiled for each of several
  packed sizes, and a batch takes the smallest that holds each of its images.

  Attributes:
    shares: those sizes, in rising order, as shares of an image's padded tokens.
  """

  model: BoundModel
  encoding: Encoding
  captions: Array
  history: Array
  shares: tuple[float, ...]

  @property
  def sown(self) -> _bound.Sown:
    return _bound.sum_losses(self.encoding.sown, {}, self.captions)

  @property
  def logits(self) -> Array:
    return self.token_losses(lambda logits, _: logits)

  def token_losses(self, token_loss: TokenLoss) -> Array:
    losses = functools.partial(self._losses, token_loss, self._differentiable)
    return self._in_least_room(losses)

  def total(self, token_loss: TokenLoss, weights: Array) -> Array:
    def total(inputs: PyTree, size: int) -> Array:
      return jnp.sum(self._losses(token_loss, inputs, size) * weights)

    inputs = self._differentiable
    if len(self.shares) == 1:
      return self._in_least_room(functools.partial(total, inputs))
    # Differentiating a `switch` would keep activations for all of its branches. So each
    # branch finds its own gradient, which is attached to the value here.
    detached = jax.lax.stop_gradient(inputs)
    differentiate = functools.partial(jax.value_and_grad(total), detached)
    value, gradients = self._in_least_room(differentiate)
    return value + optax.tree.vdot(gradients, optax.tree.sub(inputs, detached))

  @property
  def _differentiable(self) -> PyTree:
    return self.model.params, self.encoding.memory.cache

  @functools.cached_property
  def _rows(self) -> Array:
    """The [B, K, S] tokens to read, whose last T are those before each target."""
    words = jnp.moveaxis(words_before(self.history), 0, 2)
    words = jnp.where(self.captions == PAD, PAD, words)
    return cast(PretrainedCaptioner, self.model.model).rows(words, self.encoding.focus)

  def _in_least_room(self, function: Callable[[int], PyTree]) -> PyTree:
    """Calls `function` with the least size that holds every image's tokens."""
    padded, most = self._rows[0].size, (self._rows != PAD).sum(axis=(1, 2)).max()
    sizes = np.unique(np.ceil(np.multiply(self.shares, padded)).astype(int)).tolist()
    branches = [functools.partial(function, size) for size in sizes]
    return jax.lax.switch(jnp.sum(most > jnp.array(sizes)), branches)

  def _losses(self, token_loss: TokenLoss, inputs: PyTree, size: int) -> Array:
    """Returns the [T, B, K, ...] results of `token_loss`, which are 0 at PAD."""
    params, cache = inputs
    memory = self.encoding.memory._replace(cache=cache)
    model = dataclasses.replace(self.model, params=params)

    def of_image(memory: PyTree, rows: Array, captions: Array) -> Array:
      lead = rows.shape[1] - captions.shape[1]  # the room for a focus
      read = functools.partial(model.apply, "read", size=size)
      places, outputs, _ = read(memory, rows, rows[:, :lead].any(axis=1))
      targets = jnp.pad(captions, [(0, 0), (lead, 0)]).ravel()[places]
      # Logits are large, so no more are computed than the captions have room for.
      kept = jnp.argsort(targets == PAD)[: captions.size]
      places, targets = places[kept], targets[kept]
      packed = token_loss(model.apply("readout", outputs[kept]), targets)
      packed = jnp.where(targets != PAD, packed.T, 0).T
      losses = jnp.zeros((rows.size, *packed.shape[1:])).at[places].set(packed)
      return losses.reshape(*rows.shape, *packed.shape[1:])[:, lead:]

    return jnp.moveaxis(jax.vmap(of_image)(memory, self._rows, self.captions), 2, 0)


class PromptStepper(Stepper):
  """Runs a `PretrainedCaptioner`, for which a focus is [B, K or 1, F] prompt tokens."""

  _shares: tuple[float, ...] = (1.0,)

  def __init__(
    self, model: BoundModel, encoding: Encoding, beams: bool = False
  ) -> None:
    super().__init__(model, encoding, beams)
    memory, focus = self._detached_encoding.memory, encoding.focus
    if focus is not None and focus.shape[1] == 1:
      extend = functools.partial(self._detached_model.apply, "focused")
      memory, focus = jax.vmap(extend)(memory, focus[:, 0]), None
    self._detached_encoding = dataclasses.replace(
      self._detached_encoding, memory=memory, focus=focus
    )

  def start(self, slots: int, length: int) -> PyTree:
    if self._detached_encoding.focus is not None:
      raise UserError(
        "A pretrained captioner writes all of an image's captions from one prompt, so "
        "they cannot each have their own focus. Scheduled sampling needs train.focus=0."
      )
    return super().start(slots, length)

  def generate(self, choose: Choose, slots: int, length: int) -> Array:
    return self._until_all_end(choose, slots, length)[0]

  def teacher_force(self, captions: Array, history: Array) -> PackedForward:
    return PackedForward(self._model, self._encoding, captions, history, self._shares)

  def rollout(
    self, choose: Choose, slots: int, length: int
  ) -> tuple[Array, PackedForward]:
    tokens = self.generate(choose, slots, length)
    return tokens, self.teacher_force(tokens, tokens)


class SkippingPromptStepper(PromptStepper):
  """A `PromptStepper` that does little work for padding."""

  _shares = (0.33, 0.42, 0.53, 0.7, 1.0)
