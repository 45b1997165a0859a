"""The step interface that all decoding goes through, and its plain implementation.

`_skip_padding` has the only other one, and `Decoder.stepper` chooses between them.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from sgcap_jax._errors import UserError
from sgcap_jax._pytrees import Params, PyTree
from sgcap_jax._text.vocabulary import BOS, EOS, PAD
from sgcap_jax.decoding import _bound, _time_loop
from sgcap_jax.decoding._bound import BoundModel, Encoding
from sgcap_jax.models._captioner import has_current_method

# Picks [B, K] words, given [B, K, V] logits, the [B, K, T] tokens so far, and the time.
Choose = Callable[[Array, Array, Array], Array]
# Maps [..., V] logits and [...] tokens to [...] losses.
TokenLoss = Callable[[Array, Array], Array]


class Pass(Protocol):
  """A differentiable forward pass over whole captions."""

  @property
  def logits(self) -> Array:
    """The [T, B, K, V] logits of each token. A stepper may leave those of PAD wrong."""

  @property
  def sown(self) -> _bound.Sown:
    """The model's own losses, summed over the images and all tokens but PAD."""

  def token_losses(self, token_loss: TokenLoss) -> Array:
    """Returns the [T, B, K] losses of the captions' tokens, and 0 at PAD."""

  def total(self, token_loss: TokenLoss, weights: Array) -> Array:
    """Sums those losses, with a [B, K] weight for each caption."""


class Forward(NamedTuple):
  """A `Pass` that has computed all its logits, of these [B, K, T] captions."""

  logits: Array
  sown: _bound.Sown
  captions: Array

  def token_losses(self, token_loss: TokenLoss) -> Array:
    targets = jnp.moveaxis(self.captions, 2, 0)
    return jnp.where(targets == PAD, 0, token_loss(self.logits, targets))

  def total(self, token_loss: TokenLoss, weights: Array) -> Array:
    return jnp.sum(self.token_losses(token_loss) * weights)


class Stepper:
  """Runs a captioner on K captions (`slots`) of each of B images, finished or not.

  `beams` is a hint that an image's captions often have equal states.
  """

  def __init__(
    self, model: BoundModel, encoding: Encoding, beams: bool = False
  ) -> None:
    self._model = model
    self._encoding = encoding
    self._beams = beams
    # The detached copies pass no gradient.
    params = jax.lax.stop_gradient(model.params)
    self._detached_model = dataclasses.replace(model, params=params)
    self._detached_encoding: Encoding = jax.lax.stop_gradient(encoding)

  @staticmethod
  def precompute(model: BoundModel, vocab_size: int) -> PyTree:
    """Computes `Decoder.precomputed`, of which the plain stepper needs nothing."""
    return None

  def start(self, slots: int, length: int) -> PyTree:
    """Returns the [B, K, ...] first states, for at most `length` steps."""
    return self._detached_model.first_states(self._detached_encoding, slots, length)

  def __call__(
    self, state: PyTree, words: Array, alive: Array, keys: Array | None = None
  ) -> tuple[PyTree, Array]:
    """Returns the next state and the [B, K, V] logits after [B, K] words.

    They have no gradient, and need be valid only where `alive` is true. [B, K] keys
    turn dropout on.
    """
    model = self._detached_model

    def step(memory: PyTree, per_token: PyTree) -> PyTree:
      key, args = per_token
      return model.method("step")(key, memory, *args)[0]

    embedded, _ = model.method("embed", 2)(keys, words)
    memory = self._detached_encoding.memory
    state, output = _bound.over_tokens(step, 2)(memory, (keys, (state, embedded)))
    logits, _ = model.method("readout", 2)(keys, output)
    return state, logits.astype(jnp.float32)

  def teacher_force(self, captions: Array, history: Array) -> Pass:
    """Predicts each token of [B, K, T] captions from those of `history` before it."""
    if self._can_use_forward():
      return self._in_one_pass(captions, history)
    return self._teacher_force_steps(captions, history)

  def _can_use_forward(self) -> bool:
    """Tells whether the model's `forward` does all that it would do word by word."""
    model = self._model
    if not has_current_method(model.model, "forward", {"embed", "step", "readout"}):
      return False

    def losses_of_a_step(encoding: Encoding) -> _bound.Sown:
      memory, state, key = jax.tree.map(lambda x: x[0], tuple(encoding))
      embedded, embed_losses = model.method("embed")(key, jnp.int32(0))
      (_, output), step_losses = model.method("step")(key, memory, state, embedded)
      return embed_losses | step_losses | model.method("readout")(key, output)[1]

    return not jax.eval_shape(losses_of_a_step, self._encoding)

  def _in_one_pass(self, captions: Array, history: Array) -> Forward:
    """Reads all words of [B, K, T] captions at once, by the model's `forward`."""
    encoding, words = self._encoding, words_before(history)

    def caption_logits(memory: PyTree, key: Array | None, *args: PyTree) -> Array:
      logits, sown = self._model.method("forward")(key, memory, *args)
      if sown:
        raise UserError(
          f"The model's `forward` sows {', '.join(sown)}, which would count padding. "
          "Sow a loss of each word in `embed`, `step` or `readout`."
        )
      return logits.astype(jnp.float32)

    length, _, slots = words.shape
    keys = at_time(_bound.dropout_keys(encoding, slots, 1), 0)
    states, state_axis = encoding.state, None
    if encoding.focus is not None:
      states, state_axis = self._model.first_states(encoding, slots, length), 0
    batch_logits = jax.vmap(jax.vmap(caption_logits, (None, 0, state_axis, 0)))
    logits = batch_logits(encoding.memory, keys, states, jnp.moveaxis(words, 0, 2))
    logits = jnp.moveaxis(logits, 2, 0)
    return Forward(logits, _bound.sum_losses(encoding.sown, {}, history), captions)

  def _teacher_force_steps(self, captions: Array, history: Array) -> Forward:
    """Reads captions word by word, with only the model's `step` in the time loop."""
    model, words = self._model, words_before(history)
    length, _, slots = words.shape
    keys = _bound.dropout_keys(self._encoding, slots, length)
    step = self._differentiable_step(slots)

    def advance(state: PyTree, now: PyTree) -> PyTree:
      (state, output), sown = step(now[0], state, now[1])
      return state, (output, sown)

    embedded, embed_losses = model.method("embed", 3)(keys, words)
    start = model.first_states(self._encoding, slots, length)
    by_time = keys, embedded
    _, (outputs, losses) = _time_loop.scan(advance, start, by_time, model.unroll)
    return self._read_out(outputs, _bound.add_losses([embed_losses, losses]), captions)

  def generate(self, choose: Choose, slots: int, length: int) -> Array:
    """Extends each caption by the words that `choose` picks. Returns [B, K, T]."""
    if self._model.unroll:
      return self._to_full_length(choose, slots, length)[0]
    return self._until_all_end(choose, slots, length)[0]

  def rollout(self, choose: Choose, slots: int, length: int) -> tuple[Array, Pass]:
    """Generates captions, and returns their differentiable forward pass too.

    The model's `forward` would draw other dropout masks than the steps that chose the
    words, and so bias a policy gradient. With dropout, the steps are differentiated.
    """
    if self._encoding.dropout_keys is not None or not self._can_use_forward():
      return self._rollout_steps(choose, slots, length)
    tokens = self.generate(choose, slots, length)
    return tokens, self._in_one_pass(tokens, tokens)

  def _rollout_steps(
    self, choose: Choose, slots: int, length: int
  ) -> tuple[Array, Forward]:
    tokens, outputs, sown = self._to_full_length(choose, slots, length)
    return tokens, self._read_out(outputs, sown, tokens)

  def _read_out(self, outputs: PyTree, sown: _bound.Sown, captions: Array) -> Forward:
    """Finishes a forward pass from the steps' [T, B, K] outputs and losses."""
    _, slots, length = captions.shape
    keys = _bound.dropout_keys(self._encoding, slots, length)
    logits, readout_losses = self._model.method("readout", 3)(keys, outputs)
    per_token = _bound.add_losses([sown, readout_losses])
    sown = _bound.sum_losses(self._encoding.sown, per_token, captions)
    return Forward(logits.astype(jnp.float32), sown, captions)

  def _differentiable_step(self, slots: int) -> Callable[..., PyTree]:
    """Returns the model's `step` as a function of [B, K] keys, states and embeddings.

    When unrolled, each caption has its own copy of the biases, of `Attention.w` and of
    the memory's vectors. Their gradients are then summed over captions once, after the
    loop. Any other parameter might scale a kernel, which would be copied with it.
    """
    model, encoding = self._model, self._encoding

    def is_copied(x: Array, ndim: int) -> bool:
      return model.unroll and x.ndim == ndim and jnp.issubdtype(x.dtype, jnp.floating)

    def param_axis(path: jax.tree_util.KeyPath, x: Array) -> int | None:
      is_bias_or_w = getattr(path[-1], "key", None) in ("bias", "w")
      return 0 if is_bias_or_w and is_copied(x, 1) else None

    def copy_per_caption(x: Array, axis: int | None) -> Array:
      if axis is None:
        return x
      shape = _bound.batch_size(encoding), slots, x.shape[-1]
      return jnp.broadcast_to(x[..., None, :], shape)

    def step(params: Params, memory: PyTree, key: PyTree, *args: PyTree) -> PyTree:
      with_copies = dataclasses.replace(model, params=params)
      return with_copies.method("step")(key, memory, *args)

    param_axes = jax.tree.map_with_path(param_axis, model.params)
    memory_axes = jax.tree.map(
      lambda x: 0 if is_copied(x, 2) else None, encoding.memory
    )
    params, memory = jax.tree.map(
      copy_per_caption, (model.params, encoding.memory), (param_axes, memory_axes)
    )
    step = jax.vmap(step, (param_axes, memory_axes, 0, 0, 0))
    return functools.partial(jax.vmap(step, (param_axes, 0, 0, 0, 0)), params, memory)

  def _to_full_length(
    self, choose: Choose, slots: int, length: int
  ) -> tuple[Array, PyTree, _bound.Sown]:
    """Generates for a fixed number of steps, so the device never waits for the host.

    Returns:
      [B, K, T] tokens; and the steps' differentiable [T, B, K] outputs and losses.
    """
    model, step = self._model, self._differentiable_step(slots)

    def advance(carry: PyTree, now: PyTree) -> PyTree:
      (state, words, tokens), (t, keys) = carry, now
      embedded, embed_losses = model.method("embed", 2)(keys, words)
      (state, output), losses = step(keys, state, embedded)
      detached = jax.lax.stop_gradient(output)
      logits, _ = self._detached_model.method("readout", 2)(keys, detached)
      logits = logits.astype(jnp.float32)
      words, tokens = _extend(choose, logits, _is_alive(words), tokens, t)
      sown = _bound.add_losses([embed_losses, losses])
      return (state, words, tokens), (words, output, sown)

    state = model.first_states(self._encoding, slots, length)
    start = state, *empty_captions(self._encoding, slots, length)
    by_time = jnp.arange(length), _bound.dropout_keys(self._encoding, slots, length)
    _, (words, outputs, sown) = _time_loop.scan(advance, start, by_time, model.unroll)
    return jnp.moveaxis(words, 0, 2), outputs, sown

  def _until_all_end(
    self,
    choose: Choose,
    slots: int,
    length: int,
    step: Callable[..., PyTree] | None = None,
  ) -> tuple[Array, list[PyTree]]:
    """Generates, without gradients, until every caption has ended.

    Returns:
      [B, K, T] tokens; and, stacked over time, whatever `step` returns after the state
      and the logits. `step` stands in for `__call__`, and has its arguments.
    """
    keys = _bound.dropout_keys(self._encoding, slots, length)

    def advance(carry: PyTree, t: Array) -> PyTree:
      state, words, tokens = carry
      alive = _is_alive(words)
      state, logits, *extra = (step or self)(state, words, alive, at_time(keys, t))
      return (state, *_extend(choose, logits, alive, tokens, t)), extra

    start = self.start(slots, length), *empty_captions(self._encoding, slots, length)
    (*_, tokens), extra = _time_loop.scan_while(
      lambda carry, _: _is_alive(carry[1]).any(), advance, start, length
    )
    return tokens, extra


def empty_captions(encoding: Encoding, slots: int, length: int) -> tuple[Array, Array]:
  """Returns the [B, K] first words, all BOS, and [B, K, T] captions, all PAD."""
  rows = _bound.batch_size(encoding), slots
  return jnp.full(rows, BOS, jnp.int32), jnp.full((*rows, length), PAD, jnp.int32)


def _is_alive(last_words: Array) -> Array:
  return (last_words != EOS) & (last_words != PAD)


def _extend(
  choose: Choose, logits: Array, alive: Array, tokens: Array, t: Array
) -> tuple[Array, Array]:
  """Picks the [B, K] words at time t, or PAD after the end, and appends them."""
  words = jnp.where(alive, choose(logits, tokens, t), PAD)
  return words, tokens.at[:, :, t].set(words)


def words_before(captions: Array) -> Array:
  """Maps [B, K, T] tokens to the [T, B, K] word before each."""
  return jnp.roll(jnp.moveaxis(captions, 2, 0), 1, axis=0).at[0].set(BOS)


def at_time(tree: PyTree, t: Array | int) -> PyTree:
  return jax.tree.map(lambda x: x[t], tree)
