"""One update, as a pure function, and the state that it carries."""

from collections.abc import Callable, Mapping
from typing import Protocol

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from sgcap_jax._pytrees import Params, PyTree
from sgcap_jax.tasks import Task, Totals
from sgcap_jax.training._optimizers import ConfiguredOptimizer
from sgcap_jax.training._pieces import Pieces

Terms = Mapping[str, Totals]


class TrainState(struct.PyTreeNode):
  """The parameters, the optimiser's state, and a stage's progress.

  With the settings, it decides the rest of a stage: batches and keys follow `step`.
  """

  params: Params
  optimizer: optax.OptState
  stage: Array
  step: Array  # updates made in this stage
  rate_scale: Array  # of the learning rate, after the cuts on plateaus
  best_score: Array
  best_step: Array
  stale: Array  # validations since the best

  @classmethod
  def create(
    cls, params: Params, optimizer: optax.GradientTransformation, stage: int = 0
  ) -> "TrainState":
    """The state before the first update. Each `stage` draws other random numbers."""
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


class Step(Protocol):
  def __call__(
    self,
    state: TrainState,
    batch: PyTree,
    key: Array | None = None,
    constants: PyTree = None,
  ) -> tuple[TrainState, dict[str, Array]]: ...


def make_step(
  task: Task,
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

    def terms_of(params: Params, piece: PyTree) -> Terms:
      return task.loss(params, constants, piece, key, epoch)

    def evaluate(params: Params) -> tuple[Params, Array, dict[str, Array]]:
      return _gradients(terms_of, params, batch, Pieces(accumulate, axis, batch_size))

    grads, norm, metrics = evaluate(state.params)
    extra: dict[str, object] = {"step": state.step, "value": _objective(metrics)}
    extra |= {"grad": grads, "value_fn": _value_function(evaluate)}
    if is_ours := isinstance(optimizer, ConfiguredOptimizer):
      rate = optimizer.learning_rate(state.step) * state.rate_scale
      extra |= {"norm": norm, "rate": rate}
      metrics["learning_rate"] = rate
    updates, optimizer_state = optax.with_extra_args_support(optimizer).update(
      grads, state.optimizer, state.params, **extra
    )
    if not is_ours:
      updates = optax.tree.scale(state.rate_scale, updates)
    params = optax.apply_updates(state.params, updates)
    state = state.replace(params=params, optimizer=optimizer_state, step=state.step + 1)
    return state, metrics | {"gradient_norm": norm}

  return step


def _gradients(
  terms_of: Callable[[Params, PyTree], Terms],
  params: Params,
  batch: PyTree,
  pieces: Pieces,
) -> tuple[Params, Array, dict[str, Array]]:
  """The objective's gradients and their norm, and the mean of each term.

  They are sums, in units of the main loss's count, until after the one all-reduce. Only
  auxiliary losses need the counts before that.
  """
  axis = pieces.axis

  def reduced(tree: PyTree) -> PyTree:  # On one CPU, an all-reduce would be a copy.
    return jax.lax.psum(tree, axis) if axis and jax.lax.axis_size(axis) > 1 else tree

  def counts_of(terms: Terms) -> dict[str, Array]:
    return {name: jnp.asarray(x.count) for name, x in terms.items() if _is_loss(name)}

  def loss(params: Params, piece: PyTree) -> tuple[Array, Terms]:
    terms = terms_of(params, piece)
    total = terms["loss"].total
    if auxiliary := sorted(counts_of(terms).keys() - {"loss"}):
      counts = all_counts or reduced(jax.lax.stop_gradient(counts_of(terms)))
      counts = {name: jnp.maximum(count, 1) for name, count in counts.items()}
      total += sum(terms[x].total * (counts["loss"] / counts[x]) for x in auxiliary)
    return total, terms

  all_counts = None
  if not pieces.is_whole:
    names = jax.eval_shape(terms_of, params, batch)
    if sum(map(_is_loss, names)) > 1:
      all_counts = reduced(pieces.sum(lambda x: counts_of(terms_of(params, x)), batch))
  gradient = jax.grad(loss, has_aux=True)
  grads, terms = reduced(pieces.sum(lambda x: gradient(params, x), batch))
  share = 1 / jnp.maximum(terms["loss"].count, 1)
  means = {name: x.total / jnp.maximum(x.count, 1) for name, x in terms.items()}
  return optax.tree.scale(share, grads), share * optax.tree.norm(grads), means


def _is_loss(name: str) -> bool:
  return name == "loss" or name.startswith("loss/")


def _objective(means: Mapping[str, Array]) -> Array:
  return jnp.asarray(sum(mean for name, mean in means.items() if _is_loss(name)))


def _value_function(
  evaluate: Callable[[Params], tuple[Params, Array, dict[str, Array]]],
) -> Callable[[Params], Array]:
  """The objective for a line search. Autodiff through the all-reduce would be wrong."""

  @jax.custom_jvp
  def value(params: Params) -> Array:
    return _objective(evaluate(params)[2])

  @value.defjvp
  def _(primals: tuple[Params], tangents: tuple[Params]) -> tuple[Array, Array]:
    grads, _, means = evaluate(*primals)
    return _objective(means), optax.tree.vdot(grads, *tangents)

  def value_fn(params: Params, step: Array | None = None) -> Array:
    """A line search refuses any argument of `update` that this does not take."""
    return value(params)

  return value_fn
