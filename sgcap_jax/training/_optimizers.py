"""The length, optimiser and learning rate of a training stage."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax import Array

from sgcap_jax._errors import check_choice
from sgcap_jax._pytrees import Params, PyTree


def steps_in(epochs: float, steps_per_epoch: int) -> int:
  return math.ceil(round(epochs * steps_per_epoch, 6))


@dataclasses.dataclass(frozen=True)
class Schedule:
  """A stage's length, validation and early stopping.

  Attributes:
    epochs: the stage's length, which may be a fraction.
    max_steps: ends the stage sooner, after this many updates.
    validate_every: the epochs between validations. The last step validates too.
    patience: validations without a better score that end the stage; 0 for never.
    plateau: validations without a better score that cut the learning rate; 0 for never.
    decay: what a cut multiplies the optimiser's updates by.

  Example:
    training.Schedule(epochs=30, patience=5, plateau=2, decay=0.5)
  """

  epochs: float
  max_steps: int | None = None
  validate_every: float = 1.0
  patience: int = 0
  plateau: int = 0
  decay: float = 0.8

  def steps(self, steps_per_epoch: int) -> int:
    """Returns the most updates that the stage makes."""
    planned = steps_in(self.epochs, steps_per_epoch)
    return planned if self.max_steps is None else min(planned, self.max_steps)


def is_over(schedule: Schedule, step: int, stale: int, steps_per_epoch: int) -> bool:
  return step >= schedule.steps(steps_per_epoch) or 0 < schedule.patience <= stale


_OPTIMIZERS: dict[str, Callable[..., optax.GradientTransformation]] = {
  "adam": optax.scale_by_adam,
  "adamax": optax.scale_by_adamax,
  "momentum": lambda b1, **_: optax.trace(b1),
  "nesterov": lambda b1, **_: optax.trace(b1, nesterov=True),
}


class ConfiguredOptimizer(optax.GradientTransformationExtraArgs):
  """An Optax optimiser whose `update` is passed the `step`, instead of counting it.

  `update` also accepts the gradient `norm`, so that clipping need not recompute it, and
  a `rate` that overrides the learning rate schedule, as after a plateau.
  """

  learning_rate: optax.Schedule


def make_optimizer(
  learning_rate: float | optax.Schedule,
  *,
  name: str = "adam",
  b1: float = 0.9,
  b2: float = 0.999,
  eps: float = 1e-8,
  weight_decay: float = 0.0,
  clip_norm: float = 1.0,
  clip_value: float = 0.0,
) -> optax.GradientTransformation:
  """Makes a run's optimiser, for `make_step` or a `Stage`, which log its learning rate.

  The arguments are the keys under `train.optimizer`.

  Example:
    optimizer = training.make_optimizer(5e-4, **defaults.captioning().train.optimizer)
  """
  check_choice("train.optimizer.name", name, _OPTIMIZERS)
  schedule = learning_rate if callable(learning_rate) else lambda _: learning_rate

  def matrices(params: Params) -> PyTree:
    return jax.tree.map(lambda x: x.ndim > 1, params)

  def clip_by_norm(
    grads: Params, state: optax.OptState, params: Params, *, norm: Array | None
  ) -> tuple[Params, optax.OptState]:
    norm = optax.tree.norm(grads) if clip_value or norm is None else norm
    return optax.tree.scale(clip_norm / jnp.maximum(norm, clip_norm), grads), state

  skip = optax.identity()
  clip = optax.GradientTransformationExtraArgs(optax.init_empty_state, clip_by_norm)
  chain = optax.chain(
    optax.clip(clip_value) if clip_value else skip,
    clip if clip_norm else skip,
    _OPTIMIZERS[name](b1=b1, b2=b2, eps=eps),
    optax.add_decayed_weights(weight_decay, matrices) if weight_decay else skip,
  )

  def update(
    grads: Params,
    state: optax.OptState,
    params: Params,
    *,
    step: Array,
    norm: Array | None = None,
    rate: Array | None = None,
    **_: object,
  ) -> tuple[Params, optax.OptState]:
    direction, state = chain.update(grads, state, params, norm=norm)
    step_size = schedule(step) if rate is None else rate
    return optax.tree.scale(-step_size, direction), state

  optimizer = ConfiguredOptimizer(chain.init, update)
  optimizer.learning_rate = schedule
  return optimizer


def learning_rate_schedule(
  steps_per_epoch: int,
  *,
  learning_rate: float,
  schedule: str,
  epochs: float,
  warmup_epochs: float,
  decay: float,
  decay_every: int,
  warmup_steps: int = 0,
) -> optax.Schedule:
  """Makes the function from the number of updates so far to the next learning rate.

  The arguments are a stage's keys. A `plateau` is constant here, as the trainer makes
  its cuts. The warm-up is the longer of `warmup_epochs` and `warmup_steps`.
  """
  choices = "constant", "step", "cosine", "plateau"
  check_choice("A stage's schedule", schedule, choices)
  warmup = max(warmup_steps, steps_in(warmup_epochs, steps_per_epoch))
  shape = optax.constant_schedule(learning_rate)
  if schedule == "step":
    period = steps_in(decay_every, steps_per_epoch)
    shape = optax.exponential_decay(learning_rate, period, decay, staircase=True)
  elif schedule == "cosine":
    steps = max(1, steps_in(epochs, steps_per_epoch))
    shape = optax.cosine_decay_schedule(learning_rate, steps)
  if not warmup:
    return shape
  return lambda step: optax.linear_schedule(0.0, 1.0, warmup)(step + 1) * shape(step)
