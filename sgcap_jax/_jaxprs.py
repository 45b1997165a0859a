"""Reruns a traced function with some operations replaced, as mixed precision needs."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core
from jax.extend.core import Jaxpr, JaxprEqn, Var, primitives
from jax.typing import DTypeLike

from sgcap_jax import _precision
from sgcap_jax._errors import UserError
from sgcap_jax._pytrees import PyTree

# A rule computes the result of an equation from the values of its operands.
Rule = Callable[[JaxprEqn, list[Array]], PyTree]


def bind(equation: JaxprEqn, operands: Sequence[Array]) -> PyTree:
  """Computes an equation as JAX would. This is the `Rule` that changes nothing."""
  primitive = equation.primitive
  with equation.ctx.manager:
    return primitive.bind(*operands, **primitive.get_bind_params(equation.params))


def evaluate(
  equations: Iterable[JaxprEqn],
  inputs: Mapping[Var, Array],
  outputs: Iterable[Var | core.Literal],
  rule: Rule = bind,
) -> list[Array]:
  """Runs a jaxpr's equations by a rule, and returns the values of `outputs`."""
  values = dict(inputs)

  def read(atoms: Iterable[Var | core.Literal]) -> list[Array]:
    return [x.val if isinstance(x, core.Literal) else values[x] for x in atoms]

  for equation in equations:
    result = rule(equation, read(equation.invars))
    results = result if equation.primitive.multiple_results else [result]
    values.update(zip(equation.outvars, results, strict=True))
  return read(outputs)


@dataclasses.dataclass(frozen=True)
class Traced:
  """A traced function, which can be called again under any `Rule`."""

  jaxpr: Jaxpr
  consts: list[Array]  # the arrays that the function closes over
  result_shapes: PyTree

  def __call__(self, rule: Rule, *args: PyTree) -> PyTree:
    jaxpr, values = self.jaxpr, [*self.consts, *jax.tree.leaves(args)]
    inputs = dict(zip([*jaxpr.constvars, *jaxpr.invars], values, strict=True))
    outputs = evaluate(jaxpr.eqns, inputs, jaxpr.outvars, rule)
    return jax.tree.unflatten(jax.tree.structure(self.result_shapes), outputs)


def trace(function: Callable[..., PyTree], *args: PyTree) -> Traced:
  closed, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
  return Traced(closed.jaxpr, list(closed.consts), shapes)


_MATMULS = (primitives.dot_general_p, primitives.conv_general_dilated_p)
Matmul = Callable[[Array, Array], Array]
Rounding = Literal["rounded", "exact_results", "finer_operands"]


def autocast(
  function: Callable[[], PyTree], dtype: DTypeLike, forward: Rounding = "rounded"
) -> PyTree:
  """Calls `function` with its matmuls in `dtype`. They accumulate in float32.

  Only the operands of matmuls and convolutions are rounded. Casting the parameters
  instead would make each of their gradients a sum in bfloat16, in which 1,280 ones add
  up to 256. The compiler fuses the casts into their neighbours, so few float32
  activations reach memory.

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
      return bind(equation, operands)

    def matmul(x: Array, y: Array, inputs: DTypeLike, result: DTypeLike) -> Array:
      params = equation.params | {"preferred_element_type": jnp.dtype(result)}
      if inputs == jnp.float32:
        params["precision"] = (jax.lax.Precision.HIGH,) * 2
      cast = jnp.asarray(x, inputs), jnp.asarray(y, inputs)
      return bind(equation.replace(params=params), cast).astype(jnp.float32)

    rounded = functools.partial(matmul, inputs=dtype, result=dtype)
    if forward == "rounded":
      return rounded(*operands)
    inputs = jnp.float32 if forward == "finer_operands" else dtype
    if forward == "exact_results":
      # The cast is outside the custom derivative, so `_time_loop` can hoist it.
      operands = [jnp.asarray(x, dtype) for x in operands]
    finer = functools.partial(matmul, inputs=inputs, result=jnp.float32)
    return _with_derivatives_of(rounded, finer, *operands)

  with jax.default_matmul_precision(None):
    # A state that a model starts in `dtype` would otherwise change its type in a step.
    return _precision.widen(trace(function)(rule))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _with_derivatives_of(rounded: Matmul, finer: Matmul, x: Array, y: Array) -> Array:
  """Computes the `finer` matmul, but differentiates as the `rounded` one does."""
  return finer(x, y)


@_with_derivatives_of.defjvp
def _(rounded: Matmul, finer: Matmul, primals: PyTree, tangents: PyTree) -> PyTree:
  value = _with_derivatives_of(rounded, finer, *primals)
  return value, jax.jvp(rounded, primals, tangents)[1]


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def without_derivative(x: Array, message: str) -> Array:
  """Returns x. Differentiating it raises a `UserError` with this message."""
  return x


@without_derivative.defjvp
def _(message: str, primals: PyTree, tangents: PyTree) -> PyTree:
  raise UserError(message)
