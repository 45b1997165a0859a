"""Layers that the three captioners share."""

import flax.linen as nn
import jax.numpy as jnp

from sgcap_jax.models._attention import Items
from sgcap_jax.models._dropout import Dropout
from sgcap_jax.structs import Regions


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


def with_boxes(regions: Regions) -> Items:
  """[R, D + 4] features with their coordinates appended."""
  return Items(jnp.concatenate([regions.features, regions.boxes], -1), regions.mask)
