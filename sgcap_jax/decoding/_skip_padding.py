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

from sgcap_jax import _jaxprs
from sgcap_jax._pytrees import Params, PyTree
from sgcap_jax._text.vocabulary import PAD
from sgcap_jax.decoding import _bound, _time_loop
from sgcap_jax.decoding._bound import BoundModel, Encoding
from sgcap_jax.decoding._stepper import Choose, Forward, Stepper, at_time, words_before

# Compiling takes time, so a matrix gets one compiled row count per this many weights.
_WEIGHTS_PER_COUNT = 2**18
_MOST_COUNTS = 16
_ROW_BLOCK = 8  # floats in a vector register
_FEW_ROWS = 64  # For this many rows or fewer, a CPU computes (W @ x.T).T faster.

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
    matrices = self._tables.transposed if in_loop else _kernels(model.params)

    def on_token(memory: PyTree, per_token: PyTree) -> tuple[PyTree, Tape]:
      alive, key, args = per_token
      tape: Tape = {}

      def matmul(path: LayerPath, x: Array) -> Array:
        matrix = matrices[path]
        y = _multiply_live(x, matrix, alive, transposed=in_loop, share=share)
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
          _via_kernel(y, kernels[path].astype(y.dtype), x, alive) for x, y in calls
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
    kernels = _kernels(self._model.params)

    def on_token(memory: PyTree, per_token: PyTree) -> PyTree:
      alive, key, known, args = per_token

      def matmul(path: LayerPath, x: Array) -> Array:
        y, kernel = known[path].pop(0), jax.lax.stop_gradient(kernels[path])
        return _via_input(y, x.astype(y.dtype), kernel.astype(y.dtype), alive)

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
def _via_kernel(y: Array, kernel: Array, x: Array, alive: Array) -> Array:
  """Returns the recorded y = x @ kernel, and passes its gradient to the kernel."""
  return y


def _kernel_gradient(saved: PyTree, d_y: Array) -> PyTree:
  x, alive = saved
  return None, _outer_sum(x.astype(d_y.dtype), d_y, alive), None, None


_via_kernel.defvjp(lambda y, _, x, alive: (y, (x, alive)), _kernel_gradient)


@jax.custom_vjp
def _via_input(y: Array, x: Array, kernel: Array, alive: Array) -> Array:
  """Returns the recorded y = x @ kernel, and passes its gradient to both y and x."""
  return y


def _input_gradient(saved: PyTree, d_y: Array) -> PyTree:
  kernel, alive = saved
  # A second derivative would take the record for a constant, and so be wrong.
  final = _jaxprs.without_derivative(d_y, "Second derivatives need skip_padding=False.")
  d_x = _multiply_live(final, kernel, alive, transposed=True)
  return d_y, jnp.where(alive, d_x, 0), None, None


_via_input.defvjp(lambda y, _, *saved: (y, saved), _input_gradient)


@jax.custom_jvp
def _recorded(computed: PyTree, recorded: PyTree) -> PyTree:
  """Returns `recorded` with the derivatives of `computed`, whose values go unused."""
  return recorded


_recorded.defjvp(lambda primals, tangents: (primals[1], tangents[0]))


def _multiply_live(
  x: Array, matrix: Array, alive: Array, *, transposed: bool, share: bool = False
) -> Array:
  """Computes x @ matrix for the live rows. A dead row gets some other row's result.

  Shapes are fixed at compile time, so the matmul is compiled for a few row counts, and
  runs with the least that holds the live rows. It may be called for one row under
  `vmap`, and still sees all of them.

  Args:
    x: [..., inputs].
    matrix: [inputs, outputs].
    alive: true on the rows to compute. Its axes are the leading ones of `x`.
    transposed: the matrix is [outputs, inputs], which is faster for few rows.
    share: equal rows along the last axis of `alive` are multiplied once.
  """

  def matmul(x: Array, matrix: Array) -> Array:
    return jnp.inner(x, matrix) if transposed else x @ matrix

  if (counts := _row_counts(matrix.size)) < 2:
    return matmul(x, matrix)

  @jax.custom_batching.custom_vmap
  def multiply_rows(x: Array, matrix: Array, alive: Array) -> Array:
    def multiply_block(x: Array) -> Array:
      if transposed and len(x) <= _FEW_ROWS:
        return jax.lax.optimization_barrier(jnp.inner(matrix, x)).T
      return matmul(x, matrix)

    if alive.ndim == 0:
      return matmul(x, matrix)
    return _on_live_rows(multiply_block, x, alive, counts, share)

  @multiply_rows.def_vmap
  def _(size: int, batched: list[bool], *args: Array) -> tuple[Array, bool]:
    x, matrix, alive = (
      a if is_batched else jnp.broadcast_to(a, (size, *a.shape))
      for a, is_batched in zip(args, batched, strict=True)
    )
    if batched[1]:  # In a mapped ensemble, each member has its own matrix.
      return jax.lax.map(lambda xs: multiply_rows(*xs), (x, matrix, alive)), True
    return multiply_rows(x, args[1], alive), True

  return multiply_rows(x, matrix, alive)


def _outer_sum(x: Array, y: Array, alive: Array) -> Array:
  """Computes x.T @ y over all leading axes, given that y is zero in the dead rows."""
  x, y, alive = _rows(x, alive), _rows(y, alive), alive.ravel()
  x = jax.vmap(jnp.where, (0, 0, None))(alive, x, 0)  # A dead row may hold anything.

  def matmul(x: Array, y: Array) -> Array:
    return x.reshape(-1, x.shape[-1]).T @ y.reshape(-1, y.shape[-1])

  if (counts := _row_counts(x.shape[-1] * y.shape[-1])) < 2:
    return matmul(x, y)
  return _on_enough_rows(lambda i: matmul(_take(x, i), _take(y, i)), alive, counts)


def _row_counts(weights: int) -> int:
  """Returns how many row counts to compile for a matrix with this many weights."""
  return min(_MOST_COUNTS, weights // _WEIGHTS_PER_COUNT)


def _on_live_rows(
  matmul: Callable[[Array], Array], x: Array, alive: Array, counts: int, share: bool
) -> Array:
  """Applies `matmul` to the live rows; with `share`, to equal ones only once."""
  positions = jnp.arange(alive.size)
  source = _first_equal(x, alive) if share else positions
  needed = alive.ravel() & (source == positions)
  place = jnp.maximum(jnp.cumsum(needed) - 1, 0)[source]
  rows = _rows(x, alive)

  def multiply_chosen(chosen: Array) -> Array:
    y = matmul(_take(rows, chosen).reshape(-1, x.shape[-1]))
    return _take(y.reshape(len(chosen), -1), place)

  return _on_enough_rows(multiply_chosen, needed, counts).reshape(*x.shape[:-1], -1)


def _first_equal(x: Array, alive: Array) -> Array:
  """Finds, for each row, the flat position of its image's first equal live row."""
  size = alive.shape[-1]
  groups = x.reshape(alive.size // size, size, -1)
  same = (groups[:, :, None] == groups[:, None]).all(-1) & alive.reshape(-1, 1, size)
  first = jnp.argmax(same | jnp.eye(size, dtype=bool), axis=-1)
  return (first + size * jnp.arange(len(groups))[:, None]).ravel()


def _on_enough_rows(
  function: Callable[[Array], Array], needed: Array, counts: int
) -> Array:
  """Calls `function` on the needed rows' positions, padded to one of `counts` sizes."""
  rows = len(needed)
  step = _ROW_BLOCK * -(-rows // (_ROW_BLOCK * counts))
  order = jnp.argsort(~needed, stable=True)

  def on_first(width: int) -> Array:
    return function(order[:width])

  branches = [functools.partial(on_first, w) for w in (*range(step, rows, step), rows)]
  return jax.lax.switch((needed.sum() - 1) // step, branches)


def _rows(x: Array, alive: Array) -> Array:
  return x.reshape(alive.size, *x.shape[alive.ndim :])


def _take(x: Array, rows: Array) -> Array:
  """Returns `x[rows]` with positions clipped. It traces faster than indexing does."""
  axes = jax.lax.GatherDimensionNumbers(tuple(range(1, x.ndim)), (0,), (0,))
  return jax.lax.gather(x, rows[:, None], axes, (1, *x.shape[1:]), mode="clip")
