"""Trains any task with any Optax optimiser: by one step, or by the whole loop."""

from sgcap_jax._runtime.parallel import Data, Parallel
from sgcap_jax.training._feeding import Feeder
from sgcap_jax.training._optimizers import (
  Schedule,
  learning_rate_schedule,
  make_optimizer,
)
from sgcap_jax.training._step import TrainState, make_step
from sgcap_jax.training._trainer import Stage, Trainer

__all__ = [
  "Data",
  "Feeder",
  "Parallel",
  "Schedule",
  "Stage",
  "TrainState",
  "Trainer",
  "learning_rate_schedule",
  "make_optimizer",
  "make_step",
]
