"""Keeps computations in full float32 precision, on every device."""

import contextlib

import jax
import jax.numpy as jnp

from sgcap_jax._pytrees import PyTree


def exact_matmuls() -> contextlib.AbstractContextManager[None]:
  """Returns a context in which traced matmuls keep full float32 precision.

  By default, JAX rounds float32 operands to TF32 on a GPU and to bfloat16 on a TPU. If
  the user has set JAX_DEFAULT_MATMUL_PRECISION, that is kept.
  """
  chosen = jax.default_matmul_precision.value
  return jax.default_matmul_precision(chosen or "highest")


def widen(tree: PyTree) -> PyTree:
  """Casts every floating-point array to float32."""

  def cast(x: jax.Array) -> jax.Array:
    is_float = jnp.issubdtype(jax.typeof(x).dtype, jnp.floating)
    return jnp.asarray(x, jnp.float32) if is_float else x

  return jax.tree.map(cast, tree)
