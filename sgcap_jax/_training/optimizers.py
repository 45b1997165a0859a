"""Optimisers and learning-rate schedules."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from sgcap_jax._errors import check_choice

_OPTIMIZERS: dict[str, Callable[..., optax.GradientTransformation]] = {
  "adam": optax.scale_by_adam,
  "adamax": optax.scale_by_adamax,
  "momentum": lambda b1, **_: optax.trace(b1),
  "nesterov": lambda b1, **_: optax.trace(b1, nesterov=True),
}
_SCHEDULES = ("constant", "step", "cosine", "plateau")


def make_optimizer(
  *,
  name: str,
  b1: float,
  b2: float,
  eps: float,
  weight_decay: float,
  clip_norm: float,
  clip_value: float,
) -> optax.GradientTransformation:
  """Gives the direction of an update; the step applies the rate. 0 turns a clip off.

  Its `update` takes the gradients' `norm`, which spares clipping two passes over them.
  """
  check_choice("train.optimizer.name", name, _OPTIMIZERS)

  def matrices(params: Any) -> Any:
    return jax.tree.map(lambda x: x.ndim > 1, params)

  def shorten(grads: Any, state: Any, params: Any, *, norm: Any) -> tuple[Any, Any]:
    norm = optax.tree.norm(grads) if clip_value else norm
    return optax.tree.scale(clip_norm / jnp.maximum(norm, clip_norm), grads), state

  return optax.chain(
    optax.clip(clip_value) if clip_value else optax.identity(),
    optax.GradientTransformationExtraArgs(optax.init_empty_state, shorten)
    if clip_norm
    else optax.identity(),
    _OPTIMIZERS[name](b1=b1, b2=b2, eps=eps),
    optax.add_decayed_weights(weight_decay, matrices)
    if weight_decay
    else optax.identity(),
  )


@dataclasses.dataclass(frozen=True)
class Plan:
  """How long a stage trains, and at what rate. `docs/configuration.md` has the keys."""

  steps_per_epoch: int
  max_steps: int | None
  epochs: float
  learning_rate: float
  schedule: str
  warmup_epochs: float
  decay: float
  decay_every: int
  validate_every: float
  patience: int

  def __post_init__(self) -> None:
    check_choice("A stage's schedule", self.schedule, _SCHEDULES)

  def _steps(self, epochs: float) -> int:
    return math.ceil(round(epochs * self.steps_per_epoch, 6))

  @property
  def steps(self) -> int:
    planned = self._steps(self.epochs)
    return planned if self.max_steps is None else min(planned, self.max_steps)

  def validates_at(self, step: int) -> bool:
    return step == self.steps or step % self._steps(self.validate_every) == 0

  def rate(self, step: Any) -> Any:
    """The rate of the update that follows `step` others, before plateau cuts.

    `max_steps` cuts the schedule short and does not squeeze it.
    """
    rate, warmup = self.learning_rate, self._steps(self.warmup_epochs)
    schedule = optax.constant_schedule(rate)
    if self.schedule == "step":
      period = self._steps(self.decay_every)
      schedule = optax.exponential_decay(rate, period, self.decay, staircase=True)
    elif self.schedule == "cosine":
      schedule = optax.cosine_decay_schedule(rate, self._steps(self.epochs))
    ramp = optax.linear_schedule(0.0, 1.0, warmup)(step + 1) if warmup else 1.0
    return ramp * schedule(step)

  def cuts_rate(self, stale: int) -> bool:
    """Whether this many validations without a better score cut the rate now."""
    return self.schedule == "plateau" and stale > 0 and stale % self.decay_every == 0

  def is_over(self, step: int, stale: int) -> bool:
    return step >= self.steps or 0 < self.patience <= stale
