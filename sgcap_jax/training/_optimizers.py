"""The optimisers and learning-rate schedules that a config can name."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax import Array

from sgcap_jax._errors import check_choice
from sgcap_jax._pytrees import Params, PyTree
from sgcap_jax.training._schedule import steps_in

_OPTIMIZERS: dict[str, Callable[..., optax.GradientTransformation]] = {
  "adam": optax.scale_by_adam,
  "adamax": optax.scale_by_adamax,
  "momentum": lambda b1, **_: optax.trace(b1),
  "nesterov": lambda b1, **_: optax.trace(b1, nesterov=True),
}


class ConfiguredOptimizer(optax.GradientTransformationExtraArgs):
  """An optimiser whose `update` takes the `step`, and so stores no counter.

  Given the gradients' `norm`, clipping saves two passes over them. Given a `rate`, such
  as one that plateaus have cut, that is the learning rate.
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
  """A run's optimiser, for `make_step` or a `Stage`, which log its learning rate.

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

  chain = optax.chain(
    optax.clip(clip_value) if clip_value else optax.identity(),
    optax.GradientTransformationExtraArgs(optax.init_empty_state, clip_by_norm)
    if clip_norm
    else optax.identity(),
    _OPTIMIZERS[name](b1=b1, b2=b2, eps=eps),
    optax.add_decayed_weights(weight_decay, matrices)
    if weight_decay
    else optax.identity(),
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
    return optax.tree.scale(
      -(schedule(step) if rate is None else rate), direction
    ), state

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
  """The learning rate of the update that follows so many others.

  The arguments are a stage's keys. A `plateau` is constant here: its cuts are the
  `Schedule`'s. The warm-up is the longer of `warmup_epochs` and `warmup_steps`.
  """
  check_choice(
    "A stage's schedule", schedule, ("constant", "step", "cosine", "plateau")
  )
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
