"""The CPU's decoding path, whose dense layers skip finished captions.

The model first runs without gradients, and each dense layer's input and result are
recorded. For gradients it is replayed under ordinary autodiff, with its states and the
results of its matmuls read from the record, so the compiler keeps only the backward
pass. There too matmuls skip finished captions, and each kernel's gradient is one matmul
over all times. An attention's pooling counts as a dense layer, whose kernel is the
image's items. The plain `Stepper` computes the same results, and needs nothing here.
"""

import functools
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import NoneType
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import traverse_util
from flax.linen.module import InterceptorContext
from jax import Array
from jax.extend.core import get_opaque_trace_state

from sgcap_jax import _jaxprs
from sgcap_jax._pytrees import Params, PyTree
from sgcap_jax._text.vocabulary import PAD
from sgcap_jax.decoding import _bound, _time_loop
from sgcap_jax.decoding._bound import BoundModel, Encoding
from sgcap_jax.decoding._live_rows import multiply_live, outer_sum
from sgcap_jax.decoding._stepper import Choose, Forward, Stepper, at_time, words_before
from sgcap_jax.models import Attention

_FEW_VECTORS = 2  # A dense layer on no more is recorded, as in `Attention.choose`.
_MEMORY = "<memory>"
# A second derivative would take the record for a constant, and so be wrong.
_ONLY_ONCE = "Second derivatives need skip_padding=False."

LayerPath = tuple[str, ...]
# A tape has each dense layer's input and result, for each time that a method calls it.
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
      embedded, embed = self._run_taped("embed", alive, keys, words)
    (next_state, output), step = self._run_taped("step", alive, keys, state, embedded)
    logits, readout = self._run_taped("readout", alive, keys, output)
    record = RecordedPass(state, output, embed, step, readout)
    return next_state, logits.astype(jnp.float32), record

  def _record(self, words: Array, alive: Array) -> RecordedPass:
    """Records a pass over [T, B, K] given words, with only `step` in the time loop."""
    length, _, slots = words.shape
    keys = _bound.dropout_keys(self._encoding, slots, length)
    embedded, embed = self._run_taped("embed", alive, keys, words)

    def advance(state: PyTree, t: Array) -> PyTree:
      word, key, is_alive = at_time((embedded, keys, alive), t)
      (next_state, output), tape = self._run_taped("step", is_alive, key, state, word)
      return next_state, (state, output, tape)

    _, (states, outputs, step) = _time_loop.scan_while(
      lambda _, t: alive[t].any(), advance, self.start(slots, length), length
    )
    _, readout = self._run_taped("readout", alive, keys, outputs)
    return RecordedPass(states, outputs, embed, step, readout)

  def _run_taped(
    self, name: str, alive: Array, keys: Array | None, *args: PyTree
  ) -> tuple[PyTree, Tape]:
    """Runs the model's method `name` on each token, and records its tape."""
    model, share = self._detached_model, self._beams and name == "step"
    in_loop = alive.ndim == 2  # Outside the loop, a transposed kernel would not pay.

    def on_token(memory: PyTree, per_token: PyTree) -> tuple[PyTree, Tape]:
      alive, key, args = per_token
      tape: Tape = {}

      def dense(path: LayerPath, x: Array, kernel: Array, bias: Array | None) -> Array:
        transposed = in_loop and path in self._tables.transposed
        matrix = self._tables.transposed[path] if transposed else kernel
        y = multiply_live(x, matrix, alive, transposed=transposed, share=share)
        y = y if bias is None else y + bias
        tape.setdefault(path, []).append((x, y))
        return y

      with _intercepting_layers(model.params, memory, dense):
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
    params = traverse_util.flatten_dict(self._model.params)
    items = _matrices_in((self._encoding.memory,))

    def via_weights(path: LayerPath, x: Array, y: Array) -> Array:
      if path in items:  # Each image has its own, and the images are on axis 1.
        of_images = jax.vmap(_via_weights, (1, 0, None, 1, 1), 1)
        return of_images(y, items[path].astype(y.dtype), None, x, alive)
      weights = params[*path, "kernel"], params.get((*path, "bias"))
      return _via_weights(y, *optax.tree.cast(weights, y.dtype), x, alive)

    def results(tape: Tape) -> LayerResults:
      return {path: [via_weights(path, *x) for x in tape[path]] for path in tape}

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
    sown = _bound.add_losses([embed_losses, step_losses, readout_losses])
    return Forward(
      logits, _bound.sum_losses(self._encoding.sown, sown, captions), captions
    )

  def _replay_method(
    self,
    name: str,
    alive: Array,
    keys: Array | None,
    known: LayerResults,
    *args: PyTree,
  ) -> tuple[PyTree, _bound.Sown]:
    """Runs the model's method `name` on each token, given its dense layers' results."""

    def on_token(memory: PyTree, per_token: PyTree) -> PyTree:
      alive, key, known, args = per_token

      def dense(path: LayerPath, x: Array, kernel: Array, _: Array | None) -> Array:
        y, kernel = known[path].pop(0), jax.lax.stop_gradient(kernel)
        return _via_input(y, x.astype(y.dtype), kernel.astype(y.dtype), alive)

      with _intercepting_layers(self._model.params, memory, dense):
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


def _matrices_in(memory: PyTree) -> dict[LayerPath, Array]:
  """Gives each array of a memory a path, like that of a layer."""
  return {(_MEMORY, str(n)): x for n, x in enumerate(jax.tree.leaves(memory))}


def _intercepting_layers(
  params: Params,
  memory: PyTree,
  dense: Callable[[LayerPath, Array, Array, Array | None], Array],
) -> AbstractContextManager[None]:
  """Returns a context in which `dense(path, x, kernel, bias)` computes the matmuls.

  They are those of `nn.Dense`, and of an `Attention` that pools an array of `memory`.
  """
  trace, weights = get_opaque_trace_state(), traverse_util.flatten_dict(params)
  paths = {id(x): path for path, x in _matrices_in(memory).items()}

  def is_plain(layer: nn.Dense) -> bool:
    names = "kernel", "bias"
    stored: list[object] = [layer.get_variable("params", name) for name in names]
    return (
      layer.promote_dtype is nn.Dense.promote_dtype
      and layer.dot_general is layer.dot_general_cls is None
      and layer.dtype is layer.precision is None
      and all(
        x is weights.get((*layer.path, k)) for k, x in zip(names, stored, strict=True)
      )
      and isinstance(stored[0], Array | np.ndarray)
      and isinstance(stored[1], Array | np.ndarray if layer.use_bias else NoneType)
    )

  def interceptor(
    method: Callable[..., PyTree],
    args: PyTree,
    kwargs: PyTree,
    context: InterceptorContext,
  ) -> PyTree:
    layer, name = context.module, context.method_name
    # Anything unusual, or inside the model's own transformation or interceptor, is left
    # as it is. So is a layer on a matrix, which would be recorded again for each token.
    if method is not context.orig_method or get_opaque_trace_state() != trace:
      return method(*args, **kwargs)
    if (
      type(layer) is nn.Dense
      and name == "__call__"
      and len(args) == 1
      and math.prod(jnp.shape(args[0])[:-1]) <= _FEW_VECTORS
      and is_plain(layer)
    ):
      path = layer.path
      return dense(
        path, args[0], weights[*path, "kernel"], weights.get((*path, "bias"))
      )
    if type(layer) is Attention and name == "_score":
      return args[0] @ layer.w  # As a sum, its gradient would read down the columns.
    if type(layer) is Attention and name == "_pool" and id(args[1]) in paths:
      return dense(paths[id(args[1])], args[0], args[1], None)
    return method(*args, **kwargs)

  return nn.intercept_methods(interceptor)


@jax.custom_vjp
def _via_weights(
  y: Array, kernel: Array, bias: Array | None, x: Array, alive: Array
) -> Array:
  """Returns the recorded y = x @ kernel + bias, and passes its gradient to both."""
  return y


def _weight_gradients(saved: PyTree, d_y: Array) -> PyTree:
  bias, x, alive = saved
  d_kernel = outer_sum(x.astype(d_y.dtype), d_y, alive)
  # A CPU sums columns several times as fast in a matmul as in a reduction.
  rows = d_y.reshape(-1, d_y.shape[-1])
  d_bias = None if bias is None else jnp.ones(len(rows), rows.dtype) @ rows
  return None, d_kernel, d_bias, None, None


def _save_for_weights(y: Array, kernel: Array, *saved: Array | None) -> PyTree:
  _jaxprs.without_derivative(kernel, _ONLY_ONCE)
  return y, saved


_via_weights.defvjp(_save_for_weights, _weight_gradients)


@jax.custom_vjp
def _via_input(y: Array, x: Array, kernel: Array, alive: Array) -> Array:
  """Returns the recorded y = x @ kernel, and passes its gradient to both y and x."""
  return y


def _input_gradient(saved: PyTree, d_y: Array) -> PyTree:
  kernel, alive = saved
  final = _jaxprs.without_derivative(d_y, _ONLY_ONCE)
  d_x = multiply_live(final, kernel, alive, transposed=True)
  return d_y, jnp.where(alive, d_x, 0), None, None


_via_input.defvjp(lambda y, _, *saved: (y, saved), _input_gradient)


@jax.custom_jvp
def _recorded(computed: PyTree, recorded: PyTree) -> PyTree:
  """Returns `recorded` with the derivatives of `computed`, whose values go unused."""
  return recorded


_recorded.defjvp(lambda primals, tangents: (primals[1], tangents[0]))
