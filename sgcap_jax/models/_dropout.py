"""Dropout without a `train` argument to pass around."""

import flax.linen as nn
from jax import Array


class Dropout(nn.Module):
  """Drops in training, where the caller supplies a `dropout` key, and not otherwise."""

  rate: float

  @nn.compact
  def __call__(self, x: Array) -> Array:
    return nn.Dropout(self.rate, deterministic=not self.has_rng("dropout"))(x)
