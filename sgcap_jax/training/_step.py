"""One training step as a pure function, and the training state that it updates."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax import Array

from sgcap_jax._pytrees import Params, PyTree
from sgcap_jax.tasks import Totals
from sgcap_jax.training._optimizers import ConfiguredOptimizer

Terms = Mapping[str, Totals]
_SMALL_ARRAY = 2**14  # elements


class TrainState(struct.PyTreeNode):
  """The parameters, the optimiser's state, and a stage's progress.

  With the settings, it decides the rest of a stage: batches and keys follow `step`.
  """

  params: Params
  optimizer: optax.OptState
  stage: Array  # the stage's number
  step: Array  # updates made in this stage
  rate_scale: Array  # multiplies the learning rate; each plateau lowers it
  best_score: Array
  best_step: Array
  stale: Array  # validations since the best

  @classmethod
  def create(
    cls, params: Params, optimizer: optax.GradientTransformation, stage: int = 0
  ) -> "TrainState":
    """Makes the state before the first update. `stage` changes its random draws."""
    return cls(
      params=params,
      optimizer=optimizer.init(params),
      stage=jnp.int32(stage),
      step=jnp.int32(0),
      rate_scale=jnp.float32(1),
      best_score=jnp.float32(-jnp.inf),
      best_step=jnp.int32(0),
      stale=jnp.int32(0),
    )


class Objective(Protocol):
  """The part of a `tasks.Task` that a step needs."""

  constants: PyTree

  def loss(
    self, params: Params, constants: PyTree, batch: PyTree, key: Array, epoch: Array
  ) -> dict[str, Totals]: ...


class Step(Protocol):
  def __call__(
    self,
    state: TrainState,
    batch: PyTree,
    key: Array | None = None,
    constants: PyTree = None,
  ) -> tuple[TrainState, dict[str, Array]]: ...


def make_step(
  task: Objective,
  optimizer: optax.GradientTransformation,
  *,
  accumulate: int = 1,
  steps_per_epoch: int | None = None,
  axis: str | None = None,
  batch_size: int | None = None,
) -> Step:
  """Makes `step(state, batch, key=None, constants=None)`, to be jitted.

  It minimises the task's `loss` plus each `loss/NAME`, which is where the losses that a
  model sows arrive. Each is a total over its own count in the whole batch, so neither
  the devices nor `accumulate` change the update. It returns the new state and the mean
  of each of the task's entries. The step's number is folded into `key`, whose default
  is that of seed 0. Pass `task.constants` to keep large ones out of the program.

  Args:
    task: the loss.
    optimizer: any of Optax's, with its own learning rate. One that asks for `value`,
      `grad` or `value_fn` gets them.
    accumulate: the pieces that a batch is cut into, to save memory.
    steps_per_epoch: gives the task its `epoch`, which is otherwise 0.
    axis: the mapped axis to reduce over, under `shard_map(check_vma=False)` or `pmap`.
    batch_size: the examples on all devices together, if that does not divide among
      them. The rows after those, which `Parallel.shard` adds, are not computed.

  Example:
    task, optimizer = tasks.CrossEntropy(tasks.Captioning(model)), optax.adamw(1e-3)
    step = jax.jit(training.make_step(task, optimizer))
    state, means = step(training.TrainState.create(params, optimizer), batch)
  """

  def step(
    state: TrainState, batch: PyTree, key: Array | None = None, constants: PyTree = None
  ) -> tuple[TrainState, dict[str, Array]]:
    key = jax.random.key(0) if key is None else key
    key = jax.random.fold_in(jax.random.fold_in(key, state.stage), state.step)
    epoch = state.step // steps_per_epoch if steps_per_epoch else jnp.int32(0)
    constants = task.constants if constants is None else constants

    def loss_terms(params: Params, piece: PyTree) -> Terms:
      return task.loss(params, constants, piece, key, epoch)

    def evaluate(params: Params) -> tuple[Params, Array, dict[str, Array]]:
      pieces = _Pieces(accumulate, axis, batch_size)
      return _gradients(loss_terms, params, batch, pieces)

    grads, norm, metrics = evaluate(state.params)
    extra: dict[str, object] = {"step": state.step, "value": _objective(metrics)}
    extra |= {"grad": grads, "value_fn": _value_function(evaluate)}
    if is_configured := isinstance(optimizer, ConfiguredOptimizer):
      rate = optimizer.learning_rate(state.step) * state.rate_scale
      extra |= {"norm": norm, "rate": rate}
      metrics["learning_rate"] = rate
    updates, optimizer_state = optax.with_extra_args_support(optimizer).update(
      grads, state.optimizer, state.params, **extra
    )
    if not is_configured:
      updates = optax.tree.scale(state.rate_scale, updates)
    params = optax.apply_updates(state.params, updates)
    state = state.replace(params=params, optimizer=optimizer_state, step=state.step + 1)
    return state, metrics | {"gradient_norm": norm}

  return step


class _Pieces(NamedTuple):
  """Splits a device's batch into micro-batches, for gradient accumulation.

  Attributes:
    most: the maximum number of micro-batches.
    axis: the mapped axis of the devices, if there is one.
    batch_size: the examples on all devices together. They come first, and any further
      rows are padding. None if there is no padding.
  """

  most: int
  axis: str | None
  batch_size: int | None

  @property
  def _devices(self) -> int:
    return jax.lax.axis_size(self.axis) if self.axis else 1

  @property
  def is_whole(self) -> bool:
    """Whether there is a single micro-batch, and no device has padding."""
    return self.most == 1 and (self.batch_size or 0) % self._devices == 0

  def sum(self, function: Callable[[PyTree], PyTree], batch: PyTree) -> PyTree:
    """Sums `function` over this device's micro-batches, leaving out padding rows.

    Each micro-batch size gets its own `lax.switch` branch. So `function` needs no mask,
    but it must not use collectives.
    """
    if self.is_whole:
      return function(batch)
    rows = len(jax.tree.leaves(batch)[0])
    examples = self._examples(rows)
    count, size = examples.shape[1], int(examples.max())

    def cut(x: Array) -> Array:
      padding = [(0, count * size - rows)] + [(0, 0)] * (x.ndim - 1)
      return jnp.pad(x, padding).reshape(count, size, *x.shape[1:])

    pieces = jax.tree.map(cut, batch)
    shapes = jax.eval_shape(function, jax.tree.map(lambda x: x[0], pieces))
    zeros = optax.tree.zeros_like(shapes)

    def on_first_rows(length: int, piece: PyTree) -> PyTree:
      return function(jax.tree.map(lambda x: x[:length], piece)) if length else zeros

    lengths = np.unique(examples)
    branches = [functools.partial(on_first_rows, int(length)) for length in lengths]
    device = jax.lax.axis_index(self.axis) if self.axis else 0
    choices = jnp.asarray(np.searchsorted(lengths, examples))[device]

    def add(total: PyTree, step: tuple[Array, PyTree]) -> tuple[PyTree, None]:
      choice, piece = step
      return optax.tree.add(total, jax.lax.switch(choice, branches, piece)), None

    return jax.lax.scan(add, zeros, (choices, pieces))[0]

  def _examples(self, rows: int) -> np.ndarray:
    """Returns [devices, micro-batches] counts of real examples, without padding."""
    size = -(-rows // self.most)
    starts = rows * np.arange(self._devices)
    on_device = np.clip((self.batch_size or rows * self._devices) - starts, 0, rows)
    return np.clip(on_device[:, None] - np.arange(0, rows, size), 0, size)


def _gradients(
  loss_terms: Callable[[Params, PyTree], Terms],
  params: Params,
  batch: PyTree,
  pieces: _Pieces,
) -> tuple[Params, Array, dict[str, Array]]:
  """Returns the total loss's gradients, their norm, and the mean of each loss term.

  Gradients are summed over micro-batches and devices, then divided by the main loss's
  count (e.g. of tokens). That takes one all-reduce, or more with auxiliary losses.
  """
  axis = pieces.axis

  def reduced(tree: PyTree) -> PyTree:  # On one CPU, an all-reduce would be a copy.
    return jax.lax.psum(tree, axis) if axis and jax.lax.axis_size(axis) > 1 else tree

  def counts_in(terms: Terms) -> dict[str, Array]:
    return {name: jnp.asarray(x.count) for name, x in terms.items() if _is_loss(name)}

  def loss(params: Params, piece: PyTree) -> tuple[Array, Terms]:
    terms = loss_terms(params, piece)
    total = terms["loss"].total
    if auxiliary := sorted(counts_in(terms).keys() - {"loss"}):
      counts = all_counts or reduced(jax.lax.stop_gradient(counts_in(terms)))
      counts = {name: jnp.maximum(count, 1) for name, count in counts.items()}
      total += sum(terms[x].total * (counts["loss"] / counts[x]) for x in auxiliary)
    return total, terms

  all_counts = None
  if not pieces.is_whole:
    names = jax.eval_shape(loss_terms, params, batch)
    if sum(map(_is_loss, names)) > 1:
      device_counts = pieces.sum(lambda x: counts_in(loss_terms(params, x)), batch)
      all_counts = reduced(device_counts)
  gradient = jax.grad(loss, has_aux=True)
  grads, terms = reduced(pieces.sum(lambda x: gradient(params, x), batch))
  share = 1 / jnp.maximum(terms["loss"].count, 1)
  means = {name: x.total / jnp.maximum(x.count, 1) for name, x in terms.items()}
  return optax.tree.scale(share, grads), share * _norm(grads), means


def _norm(grads: Params) -> Array:
  """Returns the global norm. Small arrays are joined, as each sum is its own kernel."""
  leaves = jax.tree.leaves(grads)
  small = [x.ravel() for x in leaves if x.size <= _SMALL_ARRAY]
  large = [x for x in leaves if x.size > _SMALL_ARRAY]
  return optax.tree.norm([*large, jnp.concatenate(small)] if small else large)


def _is_loss(name: str) -> bool:
  return name == "loss" or name.startswith("loss/")


def _objective(means: Mapping[str, Array]) -> Array:
  return jnp.asarray(sum(mean for name, mean in means.items() if _is_loss(name)))


def _value_function(
  evaluate: Callable[[Params], tuple[Params, Array, dict[str, Array]]],
) -> Callable[[Params], Array]:
  """Returns the loss as a function of the parameters, for Optax's line searches.

  Its gradient is `evaluate`'s, since autodiff through the all-reduce would be wrong.
  """

  @jax.custom_jvp
  def value(params: Params) -> Array:
    return _objective(evaluate(params)[2])

  @value.defjvp
  def _(primals: tuple[Params], tangents: tuple[Params]) -> tuple[Array, Array]:
    grads, _, means = evaluate(*primals)
    return _objective(means), optax.tree.vdot(grads, *tangents)

  def value_fn(params: Params, step: Array | None = None) -> Array:
    """Returns the loss. `step` is unused, but Optax's line search passes it."""
    return value(params)

  return value_fn
