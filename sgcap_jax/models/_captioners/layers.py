"""Layers that the three captioners share."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from sgcap_jax.models._attention import Items
from sgcap_jax.models._dropout import Dropout


class Projection(nn.Module):
  """Maps [N, D] items to the model's width: an affine layer, ReLU and dropout."""

  width: int
  dropout: float

  @nn.compact
  def __call__(self, items: Items) -> Items:
    values = nn.relu(nn.Dense(self.width, name="affine")(items.values))
    return Items(Dropout(self.dropout)(values), items.mask)


def word_embedding(vocab_size: int, width: int) -> nn.Embed:
  return nn.Embed(vocab_size, width, embedding_init=nn.initializers.normal(1.0))


def word_logits(vocab_size: int) -> nn.Dense:
  """The output layer. Words are numbered commonest first, so it starts at Zipf's law.

  From a uniform start, models learn far more slowly to read their inputs.
  """

  def zipf(key: Array, shape: Any, dtype: Any = jnp.float32) -> Array:
    return -jnp.log1p(jnp.arange(vocab_size, dtype=dtype))

  return nn.Dense(vocab_size, bias_init=zipf)
