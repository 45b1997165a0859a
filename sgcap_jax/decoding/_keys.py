"""Random keys that follow an image and its captions, not their place in a batch."""

import jax
import jax.numpy as jnp
from jax import Array


def fold(keys: Array, data: Array | int) -> Array:
  """`jax.random.fold_in`, broadcasting keys against data."""
  shape = jnp.broadcast_shapes(keys.shape, jnp.shape(data))
  flat = (jnp.broadcast_to(x, shape).ravel() for x in (keys, data))
  return jax.vmap(jax.random.fold_in)(*flat).reshape(shape)


def per_token(image_keys: Array, slots: int, length: int) -> Array:
  """Maps [B] keys to [T, B, K]: one for each time and caption slot."""
  slot_keys = fold(image_keys[:, None], jnp.arange(slots))
  return fold(slot_keys, jnp.arange(length)[:, None, None])
