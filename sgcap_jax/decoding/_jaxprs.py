"""Traces a function, and runs it again with some of its operations replaced."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from sgcap_jax._pytrees import PyTree

# Gives the result of an equation from the values of its operands.
Rule = Callable[[JaxprEqn, list[Array]], Any]


def bind(equation: JaxprEqn, operands: Sequence[Array]) -> Any:
  """The rule that changes nothing."""
  primitive = equation.primitive
  with equation.ctx.manager:
    return primitive.bind(*operands, **primitive.get_bind_params(equation.params))


def evaluate(
  equations: Iterable[JaxprEqn],
  inputs: Mapping[Var, Array],
  outputs: Iterable[Var | Literal],
  rule: Rule = bind,
) -> list[Array]:
  values = dict(inputs)

  def read(atoms: Iterable[Var | Literal]) -> list[Array]:
    return [x.val if isinstance(x, Literal) else values[x] for x in atoms]

  for equation in equations:
    result = rule(equation, read(equation.invars))
    results = result if equation.primitive.multiple_results else [result]
    values.update(zip(equation.outvars, results, strict=True))
  return read(outputs)


@dataclasses.dataclass(frozen=True)
class Traced:
  """A function's operations. `consts` are the arrays that it closes over."""

  jaxpr: Jaxpr
  consts: list[Array]
  shapes: PyTree  # of its result

  @classmethod
  def of(cls, function: Callable[..., PyTree], *args: PyTree) -> "Traced":
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    return cls(closed.jaxpr, list(closed.consts), shapes)

  def __call__(self, rule: Rule, *args: PyTree) -> PyTree:
    jaxpr, given = self.jaxpr, [*self.consts, *jax.tree.leaves(args)]
    inputs = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))
    outputs = evaluate(jaxpr.eqns, inputs, jaxpr.outvars, rule)
    return jax.tree.unflatten(jax.tree.structure(self.shapes), outputs)
