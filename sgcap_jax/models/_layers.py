"""Small layers that models share: dropout, projection, words in and out, the LSTM."""

from collections.abc import Sequence
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import sigmoid
from jax.typing import DTypeLike

from sgcap_jax.models._attention import Items


class Dropout(nn.Module):
  """Dropout that is on when the caller supplies a `dropout` key, and off otherwise.

  So a model has no `train` argument to pass around.

  Attributes:
    rate: the probability of dropping an element.
  """

  rate: float

  @nn.compact
  def __call__(self, x: Array) -> Array:
    """Returns an array of the same shape."""
    return nn.Dropout(self.rate, deterministic=not self.has_rng("dropout"))(x)


class Projection(nn.Module):
  """Maps items to a model's width by an affine layer, ReLU and dropout.

  Attributes:
    width: H, the width of the output.
    dropout: the rate of the dropout.
  """

  width: int
  dropout: float

  @nn.compact
  def __call__(self, items: Items) -> Items:
    """Maps [N, D] items to [N, H] ones with the same mask."""
    values = nn.relu(nn.Dense(self.width, name="affine")(items.values))
    return Items(Dropout(self.dropout)(values), items.mask)


def drop_items(module: nn.Module, items: Items, rate: float) -> Items:
  """Masks out each item with probability `rate`, if the module's dropout is on."""
  if not rate or not module.has_rng("dropout"):
    return items
  is_kept = jax.random.bernoulli(module.make_rng("dropout"), 1 - rate, items.mask.shape)
  return Items(items.values, items.mask & is_kept)


def unit_embedding(count: int, width: int, name: str | None = None) -> nn.Embed:
  """Makes a table of word or label embeddings, which start at unit variance."""
  return nn.Embed(count, width, embedding_init=nn.initializers.normal(1.0), name=name)


def zipf_bias(
  key: Array, shape: Sequence[int], dtype: DTypeLike = jnp.float32
) -> Array:
  """Initialises the [V] bias of the logits by Zipf's law.

  Words are numbered commonest first. From a uniform start, models learn far more slowly
  to read their inputs.
  """
  return -jnp.log1p(jnp.arange(shape[0], dtype=dtype))


class LSTMState(NamedTuple):
  """The hidden state and the cell of an LSTM, without the matmuls that feed its gates.

  A gate is a sum of matmuls with the word, the image and the last state. Captioners
  compute each where it is cheapest: for all words at once, once an image, or in a step.
  """

  h: Array  # [H]
  c: Array  # [H] float32 whatever the compute type, since it accumulates

  @classmethod
  def zeros(cls, width: int, dtype: DTypeLike) -> "LSTMState":
    return cls(jnp.zeros(width, dtype), jnp.zeros(width, jnp.float32))

  def update(self, gates: Array) -> "LSTMState":
    """Takes one step, given [..., 4H] pre-activations of the gates i, f, o and g.

    c_t = sigmoid(f) c_{t-1} + sigmoid(i) tanh(g), and h_t = sigmoid(o) tanh(c_t), as in
    Li and Jiang 2019 (among eqs. 4-8).
    """
    i, f, o, g = jnp.split(gates.astype(self.c.dtype), 4, axis=-1)
    c = sigmoid(f) * self.c + sigmoid(i) * jnp.tanh(g)
    return LSTMState((sigmoid(o) * jnp.tanh(c)).astype(self.h.dtype), c)
