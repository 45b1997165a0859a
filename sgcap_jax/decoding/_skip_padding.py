"""The CPU's decoding path, whose dense layers skip finished captions.

The model first runs without gradients, and each dense layer's input and result are
recorded. For gradients it is replayed under ordinary autodiff, with its states and the
results of its matmuls read from the record, so the compiler keeps only the backward
pass. There too matmuls skip finished captions, and each kernel's gradient is one matmul
over all times. The plain `Stepper` computes the same results, and needs nothing here.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util
from flax.linen.module import InterceptorContext
from jax import Array
from jax.extend.core import get_opaque_trace_state

from sgcap_jax._errors import UserError
from sgcap_jax._pytrees import Params, PyTree
from sgcap_jax._text.vocabulary import PAD
from sgcap_jax.decoding import _bound, _live_matmuls, _sown, _time_loop
from sgcap_jax.decoding._bound import BoundModel, Encoding
from sgcap_jax.decoding._stepper import Choose, Forward, Stepper, at_time, words_before

LayerPath = tuple[str, ...]
# A tape has each dense layer's x and x @ kernel, for each time that a method calls it.
Tape = dict[LayerPath, list[tuple[Array, Array]]]
LayerResults = dict[LayerPath, list[Array]]  # a tape without its inputs x


class RecordedPass(NamedTuple):
  """A recorded forward pass. Arrays lead with [B, K], or [T, B, K] for all times."""

  state: PyTree  # before the step
  output: PyTree
  embed: Tape
  step: Tape
  readout: Tape


class DecodingTables(NamedTuple):
  """What decoding derives from the parameters alone."""

  transposed: dict[LayerPath, Array]  # the dense layers' kernels
  embedded: PyTree  # [V, ...] `embed` of every word, without dropout; or None


class SkippingStepper(Stepper):
  """A `Stepper` whose dense layers multiply only the rows of unfinished captions.

  With `beams`, equal inputs among an image's rows are multiplied once: beams with one
  parent have one state.
  """

  def __init__(
    self, model: BoundModel, encoding: Encoding, beams: bool = False
  ) -> None:
    super().__init__(model, encoding, beams)
    params = self._detached_model.params
    self._tables = model.precomputed or DecodingTables(_transposed(params), None)

  @staticmethod
  def precompute(model: BoundModel, vocab_size: int) -> DecodingTables:
    embedded, _ = model.method("embed", 1)(None, jnp.arange(vocab_size))
    return DecodingTables(_transposed(model.params), embedded)

  def __call__(
    self, state: PyTree, words: Array, alive: Array, keys: Array | None = None
  ) -> tuple[PyTree, Array]:
    return self._record_step(state, words, alive, keys)[:2]

  def _teacher_force_steps(self, captions: Array, history: Array) -> Forward:
    words, alive = words_before(history), _alive(captions)
    return self._replay(captions, words, alive, self._record(words, alive))

  def generate(self, choose: Choose, slots: int, length: int) -> Array:
    return self._until_all_end(choose, slots, length)[0]

  def _rollout_steps(
    self, choose: Choose, slots: int, length: int
  ) -> tuple[Array, Forward]:
    tokens, (record,) = self._until_all_end(choose, slots, length, self._record_step)
    return tokens, self._replay(tokens, words_before(tokens), _alive(tokens), record)

  def _record_step(
    self, state: PyTree, words: Array, alive: Array, keys: Array | None
  ) -> tuple[PyTree, Array, RecordedPass]:
    """Reads [B, K] words, and returns the next state, the logits and the record."""
    embed: Tape = {}
    if keys is None and self._tables.embedded is not None:
      embedded = jax.tree.map(lambda x: x[words], self._tables.embedded)
    else:
      embedded, embed = self._record_method("embed", alive, keys, words)
    (next_state, output), step = self._record_method(
      "step", alive, keys, state, embedded
    )
    logits, readout = self._record_method("readout", alive, keys, output)
    record = RecordedPass(state, output, embed, step, readout)
    return next_state, logits.astype(jnp.float32), record

  def _record(self, words: Array, alive: Array) -> RecordedPass:
    """Records a pass over [T, B, K] given words, with only `step` in the time loop."""
    length, _, slots = words.shape
    keys = _bound.dropout_keys(self._encoding, slots, length)
    embedded, embed = self._record_method("embed", alive, keys, words)

    def advance(state: PyTree, t: Array) -> PyTree:
      embedded_now, keys_now, alive_now = at_time((embedded, keys, alive), t)
      (next_state, output), tape = self._record_method(
        "step", alive_now, keys_now, state, embedded_now
      )
      return next_state, (state, output, tape)

    _, (states, outputs, step) = _time_loop.scan_while(
      lambda _, t: alive[t].any(), advance, self.start(slots, length), length
    )
    _, readout = self._record_method("readout", alive, keys, outputs)
    return RecordedPass(states, outputs, embed, step, readout)

  def _record_method(
    self, name: str, alive: Array, keys: Array | None, *args: PyTree
  ) -> tuple[PyTree, Tape]:
    """Runs the model's method `name` on each token, and records its tape."""
    model, share = self._detached_model, self._beams and name == "step"
    in_loop = alive.ndim == 2  # Outside the loop, a transposed kernel would not pay.
    matrices = self._tables.transposed if in_loop else _kernels(model.params)

    def on_token(memory: PyTree, per_token: PyTree) -> tuple[PyTree, Tape]:
      alive, key, args = per_token
      tape: Tape = {}

      def matmul(path: LayerPath, x: Array) -> Array:
        matrix = matrices[path]
        y = _live_matmuls.multiply(x, matrix, alive, transposed=in_loop, share=share)
        tape.setdefault(path, []).append((x, y))
        return y

      with _intercepting_dense(model.params, matmul):
        return model.method(name)(key, *memory, *args)[0], tape

    memory = (self._detached_encoding.memory,) if name == "step" else ()
    return _bound.over_tokens(on_token, alive.ndim)(memory, (alive, keys, args))

  def _replay(
    self, captions: Array, words: Array, alive: Array, record: RecordedPass
  ) -> Forward:
    """Makes a recorded pass over [T, B, K] words differentiable, repeating no matmul.

    The results are valid where `alive` is true, as every row must be at time 0. A dead
    row repeats its first token, since what was recorded for it belongs to other rows,
    and a model may have no finite derivative there.
    """
    kernels = _kernels(self._model.params)

    def results(tape: Tape) -> LayerResults:
      return {
        path: [
          _depending_on_kernel(y, kernels[path].astype(y.dtype), x, alive)
          for x, y in calls
        ]
        for path, calls in tape.items()
      }

    def fill_dead(tree: PyTree, t: Array | slice = slice(None)) -> PyTree:
      def choose(x: Array) -> Array:
        mask = jnp.expand_dims(alive, range(alive.ndim, x.ndim))[t]
        return jnp.where(mask, x[t], jax.lax.stop_gradient(x[0]))

      return jax.tree.map(choose, tree)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def advance(state: PyTree, now: PyTree) -> PyTree:
      t, keys, known, embedded = now
      recorded = {path: [y for _, y in calls] for path, calls in record.step.items()}
      state, known = _recorded((state, known), fill_dead((record.state, recorded), t))
      (state, output), sown = replay("step", alive[t], keys, known, state, embedded)
      return state, (output, sown)

    replay = self._replay_method
    length, _, slots = words.shape
    keys = fill_dead(_bound.dropout_keys(self._encoding, slots, length))
    words, known = fill_dead((words, results(record.embed)))
    embedded, embed_losses = replay("embed", alive, keys, known, words)
    by_time = (jnp.arange(length), keys, results(record.step), embedded)
    start = self._model.first_states(self._encoding, slots, length)
    _, (outputs, step_losses) = jax.lax.scan(advance, start, by_time)
    outputs = _recorded(outputs, record.output)
    outputs, known = fill_dead((outputs, results(record.readout)))
    logits, readout_losses = replay("readout", alive, keys, known, outputs)
    logits = logits.astype(jnp.float32)
    sown = _sown.add([embed_losses, step_losses, readout_losses])
    return Forward(logits, _sown.sum_over_batch(self._encoding.sown, sown, captions))

  def _replay_method(
    self,
    name: str,
    alive: Array,
    keys: Array | None,
    known: LayerResults,
    *args: PyTree,
  ) -> tuple[PyTree, _sown.Sown]:
    """Runs the model's method `name` on each token, given its dense layers' results."""
    kernels = _kernels(self._model.params)

    def on_token(memory: PyTree, per_token: PyTree) -> PyTree:
      alive, key, known, args = per_token

      def matmul(path: LayerPath, x: Array) -> Array:
        y, kernel = known[path].pop(0), jax.lax.stop_gradient(kernels[path])
        return _depending_on_input(y, x.astype(y.dtype), kernel.astype(y.dtype), alive)

      with _intercepting_dense(self._model.params, matmul):
        return self._model.method(name)(key, *memory, *args)

    memory = (self._encoding.memory,) if name == "step" else ()
    return _bound.over_tokens(on_token, alive.ndim)(memory, (alive, keys, known, args))


def _alive(captions: Array) -> Array:
  """Marks the [T, B, K] rows to compute: through each last token, and at time 0."""
  backwards = jnp.moveaxis(captions, 2, 0)[::-1]
  return (jnp.cumsum(backwards != PAD, axis=0)[::-1] > 0).at[0].set(True)


def _kernels(params: Params) -> dict[LayerPath, Array]:
  """Returns the matrices that may be dense layers' kernels, by each layer's path."""
  flat = traverse_util.flatten_dict(params).items()
  named = {path[:-1]: x for path, x in flat if path[-1] == "kernel"}
  return {path: x for path, x in named.items() if getattr(x, "ndim", None) == 2}


def _transposed(params: Params) -> dict[LayerPath, Array]:
  # The barrier keeps XLA from folding the transposition back into each matmul.
  return {k: jax.lax.optimization_barrier(x.T) for k, x in _kernels(params).items()}


def _intercepting_dense(
  params: Params, matmul: Callable[[LayerPath, Array], Array]
) -> AbstractContextManager[None]:
  """Returns a context in which `matmul(path, x)` replaces `nn.Dense`'s `x @ kernel`."""
  trace, kernels = get_opaque_trace_state(), _kernels(params)

  def interceptor(
    method: Callable[..., PyTree],
    args: PyTree,
    kwargs: PyTree,
    context: InterceptorContext,
  ) -> PyTree:
    layer = context.module
    # Anything unusual, or inside the model's own transformation or interceptor, is left
    # as it is. So is a layer on a matrix, which would be recorded again for each token.
    if (
      type(layer) is nn.Dense
      and context.method_name == "__call__"
      and method is context.orig_method
      and [jnp.ndim(x) for x in args] == [1]
      and layer.promote_dtype is nn.Dense.promote_dtype
      and layer.dot_general is layer.dot_general_cls is None
      and layer.dtype is layer.precision is None
      and get_opaque_trace_state() == trace
      and layer.get_variable("params", "kernel") is kernels.get(layer.path, ())
    ):
      y = matmul(layer.path, args[0])
      return y + layer.get_variable("params", "bias") if layer.use_bias else y
    return method(*args, **kwargs)

  return nn.intercept_methods(interceptor)


@jax.custom_vjp
def _depending_on_kernel(y: Array, kernel: Array, x: Array, alive: Array) -> Array:
  """Returns the recorded y = x @ kernel, and passes its gradient to the kernel."""
  return y


def _kernel_gradient(saved: PyTree, d_y: Array) -> PyTree:
  x, alive = saved
  return None, _live_matmuls.outer_sum(x.astype(d_y.dtype), d_y, alive), None, None


_depending_on_kernel.defvjp(lambda y, _, x, alive: (y, (x, alive)), _kernel_gradient)


@jax.custom_vjp
def _depending_on_input(y: Array, x: Array, kernel: Array, alive: Array) -> Array:
  """Returns the recorded y = x @ kernel, and passes its gradient to both y and x."""
  return y


def _input_gradient(saved: PyTree, d_y: Array) -> PyTree:
  kernel, alive = saved
  d_x = _live_matmuls.multiply(_last_derivative(d_y), kernel, alive, transposed=True)
  return d_y, jnp.where(alive, d_x, 0), None, None


_depending_on_input.defvjp(lambda y, _, *saved: (y, saved), _input_gradient)


@jax.custom_jvp
def _recorded(computed: PyTree, recorded: PyTree) -> PyTree:
  """Returns `recorded` with the derivatives of `computed`, whose values go unused."""
  return recorded


_recorded.defjvp(lambda primals, tangents: (primals[1], tangents[0]))


@jax.custom_jvp
def _last_derivative(gradient: Array) -> Array:
  """Returns the gradient, and refuses to be differentiated.

  A second derivative would take the record for a constant, and so be wrong.
  """
  return gradient


@_last_derivative.defjvp
def _(*_: PyTree) -> PyTree:
  raise UserError("Second derivatives need skip_padding=False.")
