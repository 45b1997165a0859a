"""The LSTM update, apart from the products that feed it.

A gate is a sum of products with the word, the image and the last state. Captioners
compute each term where it is cheapest: for all words at once, once for an image, or
in the time loop.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.nn import sigmoid


class LSTMState(NamedTuple):
  h: Array  # [H]
  c: Array  # [H] float32 whatever the compute type, since it accumulates

  @classmethod
  def zeros(cls, width: int, dtype: Any) -> "LSTMState":
    return cls(jnp.zeros(width, dtype), jnp.zeros(width, jnp.float32))

  def update(self, gates: Array) -> "LSTMState":
    """One step, given [..., 4H] input, forget, output and candidate activations."""
    i, f, o, g = jnp.split(gates.astype(self.c.dtype), 4, axis=-1)
    c = sigmoid(f) * self.c + sigmoid(i) * jnp.tanh(g)
    return LSTMState((sigmoid(o) * jnp.tanh(c)).astype(self.h.dtype), c)
