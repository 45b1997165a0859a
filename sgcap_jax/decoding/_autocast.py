"""Mixed precision for any model: matmuls in bfloat16, and all else in float32.

The model is traced in float32, and only the operands of its matmuls and convolutions
are rounded. Casting the parameters instead would make each of their gradients a sum in
bfloat16, in which 1,280 ones add up to 256. The compiler fuses the casts into their
neighbours, so few float32 activations reach memory.
"""

import functools
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn, primitives
from jax.typing import DTypeLike

from sgcap_jax import _precision
from sgcap_jax._pytrees import PyTree
from sgcap_jax.decoding import _jaxprs

_MATMULS = (primitives.dot_general_p, primitives.conv_general_dilated_p)
Matmul = Callable[[Array, Array], Array]
Forward = Literal["rounded", "exact_results", "finer_operands"]


def run(
  function: Callable[[], PyTree], dtype: DTypeLike, forward: Forward = "rounded"
) -> PyTree:
  """Calls `function` with its matmuls in `dtype`. They accumulate in float32.

  A matmul that sets its own precision keeps it, and one inside the function's own
  `scan`, `remat` or `jit` has the device's default.

  Args:
    function: computes in float32.
    dtype: the compute type.
    forward: for the forward pass alone, `exact_results` does not round the matmuls'
      results. `finer_operands` also gives their operands `Precision.HIGH`: TF32 on a
      GPU, and three passes of bfloat16 on a TPU.
  """
  if jnp.dtype(dtype) == jnp.float32:
    with _precision.exact_matmuls():
      return function()

  def rule(equation: JaxprEqn, operands: list[Array]) -> PyTree:
    if (
      equation.primitive not in _MATMULS
      or equation.params["precision"]
      or jnp.result_type(*operands) != jnp.float32
    ):
      return _jaxprs.bind(equation, operands)

    def matmul(x: Array, y: Array, given: DTypeLike, result: DTypeLike) -> Array:
      params = equation.params | {"preferred_element_type": jnp.dtype(result)}
      if given == jnp.float32:
        params["precision"] = (jax.lax.Precision.HIGH,) * 2
      cast = jnp.asarray(x, given), jnp.asarray(y, given)
      return _jaxprs.bind(equation.replace(params=params), cast).astype(jnp.float32)

    rounded = functools.partial(matmul, given=dtype, result=dtype)
    if forward == "rounded":
      return rounded(*operands)
    given = jnp.float32 if forward == "finer_operands" else dtype
    if forward == "exact_results":
      # Outside the custom derivative, so that a loop can lift the cast.
      operands = [jnp.asarray(x, dtype) for x in operands]
    finer = functools.partial(matmul, given=given, result=jnp.float32)
    return _with_derivatives_of(rounded, finer, *operands)

  with jax.default_matmul_precision(None):
    # A state that a model starts in `dtype` would otherwise change its type in a step.
    return _precision.widen(_jaxprs.Traced.of(function)(rule))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _with_derivatives_of(rounded: Matmul, finer: Matmul, x: Array, y: Array) -> Array:
  return finer(x, y)


@_with_derivatives_of.defjvp
def _(
  rounded: Matmul,
  finer: Matmul,
  primals: tuple[Array, ...],
  tangents: tuple[Array, ...],
) -> tuple[Array, Array]:
  value = _with_derivatives_of(rounded, finer, *primals)
  return value, jax.jvp(rounded, primals, tangents)[1]
