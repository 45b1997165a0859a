"""Loops over time that do the work on their weights once, and not in every step.

A step multiplies its state by arrays that stay the same throughout: kernels, and an
image's memory. Here, whatever prepares such an operand runs before the loop. And where
autodiff would give it a matmul and an add in every step, its gradient is one matmul
over all steps, after the loop. Look-ups in a table are treated likewise.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import cast

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn, Literal, Var, primitives

from sgcap_jax import _jaxprs
from sgcap_jax._pytrees import PyTree

Step = Callable[[PyTree, PyTree], tuple[PyTree, PyTree]]
_MOST_UNROLLED = 32  # steps. Each unrolled step adds to the compile time.


@dataclasses.dataclass(frozen=True)
class _Site:
  """A matmul or look-up in a step, of which one operand is the same in every step."""

  equation: JaxprEqn
  fixed: int  # that operand's position

  def __call__(self, fixed: Array, varying: Array) -> Array:
    operands = (varying, fixed) if self.fixed else (fixed, varying)
    result = _jaxprs.bind(self.equation, operands)
    return result[0] if self.equation.primitive.multiple_results else result


def lift(step: Step, carry: PyTree, x: PyTree) -> tuple[Step, PyTree]:
  """Computes a step's fixed operands now, so that a `while_loop` does not repeat that.

  Returns:
    The step that reuses those operands, and the shapes of its results.
  """
  traced = _jaxprs.trace(step, carry, x)
  sites, fixed = _sites(traced)
  return lambda *args: _run(traced, sites, fixed, {}, *args)[0], traced.result_shapes


def scan(step: Step, carry: PyTree, xs: PyTree, unroll: bool) -> tuple[PyTree, PyTree]:
  """Runs `lax.scan`, but computes each fixed operand's gradient once, after the loop.

  All derivatives equal those of `lax.scan`. They work through taps: a tap is a [T, ...]
  array of zeros that is added to a site's result, to carry a tangent into the loop.
  """
  length = len(jax.tree.leaves(xs)[0])
  traced = _jaxprs.trace(step, carry, jax.tree.map(lambda x: x[0], xs))
  sites, fixed = _sites(traced)
  copies = 1 if not unroll else length if length <= _MOST_UNROLLED else 4

  def loop(fixed: list[Array], inputs: PyTree, taps: dict[int, Array]) -> PyTree:
    """Returns the scan's results, and each tapped site's [T, ...] varying operands."""
    consts, carry, xs = inputs
    body = dataclasses.replace(traced, consts=consts)

    def advance(carry: PyTree, now: PyTree) -> PyTree:
      (carry, y), varying = _run(body, sites, fixed, now[0], carry, now[1])
      return carry, (y, varying)

    carry, (ys, varying) = jax.lax.scan(advance, carry, (taps, xs), unroll=copies)
    return (carry, ys), varying

  @jax.custom_jvp
  def deferring_scan(fixed: list[Array], inputs: PyTree) -> PyTree:
    return loop(fixed, inputs, {})[0]

  @functools.partial(deferring_scan.defjvp, symbolic_zeros=True)
  def _(primals: PyTree, tangents: PyTree) -> PyTree:
    # The tangent of a site's result is d_x @ W, from the loop, plus x @ d_W. The second
    # term enters through a tap, for all steps at once, and transposes to x.T @ d_y.
    (fixed, inputs), (d_fixed, d_inputs) = primals, tangents
    taps = {
      n: jnp.zeros((length, *result.shape), result.dtype)
      for n, result in enumerate(_array_type(x.equation.outvars[0]) for x in sites)
      if not isinstance(d_fixed[n], SymbolicZero)
    }
    leaves, tree = jax.tree.flatten(inputs)
    d_leaves = dict(enumerate(jax.tree.leaves(d_inputs)))
    d_leaves = {n: d for n, d in d_leaves.items() if not isinstance(d, SymbolicZero)}

    def loop_on(differentiated: dict[int, Array], taps: dict[int, Array]) -> PyTree:
      merged = (dict(enumerate(leaves)) | differentiated).values()
      return loop(fixed, jax.tree.unflatten(tree, merged), taps)

    differentiated = {n: leaves[n] for n in d_leaves}
    results, linear, varying = jax.linearize(
      loop_on, differentiated, taps, has_aux=True
    )

    def d_tap(n: int) -> Array:
      def over_time(fixed: Array) -> Array:
        return jax.vmap(functools.partial(sites[n], fixed))(varying[n])

      return jax.jvp(over_time, (fixed[n],), (d_fixed[n],))[1]

    return results, linear(d_leaves, {n: d_tap(n) for n in taps})

  return deferring_scan(fixed, (traced.consts, carry, xs))


def scan_while(
  goes_on: Callable[[PyTree, Array], Array], step: Step, carry: PyTree, length: int
) -> tuple[PyTree, PyTree]:
  """Scans `step` over the times 0 to `length` - 1, while `goes_on(carry, t)` is true.

  The outputs of the times after that are zero.
  """
  step, (_, shapes) = lift(step, carry, jnp.int32(0))

  def advance(loop: PyTree) -> PyTree:
    t, carry, outputs = loop
    carry, now = step(carry, t)
    return t + 1, carry, jax.tree.map(lambda x, new: x.at[t].set(new), outputs, now)

  outputs = jax.tree.map(lambda x: jnp.zeros((length, *x.shape), x.dtype), shapes)
  return jax.lax.while_loop(
    lambda loop: (loop[0] < length) & goes_on(loop[1], loop[0]),
    advance,
    (jnp.int32(0), carry, outputs),
  )[1:]


def _sites(traced: _jaxprs.Traced) -> tuple[list[_Site], list[Array]]:
  """Finds a step's matmuls and look-ups with a fixed operand, and computes those."""
  consts = dict(zip(traced.jaxpr.constvars, traced.consts, strict=True))
  invariant: set[Var] = set(consts)
  before, sites = [], []
  for equation in traced.jaxpr.eqns:
    is_fixed = [isinstance(x, Literal) or x in invariant for x in equation.invars]
    if all(is_fixed) and not equation.effects:
      before.append(equation)
      invariant.update(equation.outvars)
    elif any(is_fixed) and _is_site(equation, is_fixed.index(True)):
      sites.append(_Site(equation, is_fixed.index(True)))
  operands = [site.equation.invars[site.fixed] for site in sites]
  values = _jaxprs.evaluate(before, consts, operands)
  # The barrier keeps the compiler from fusing a cast back into every step's matmul.
  is_computed = (not isinstance(x, Literal) and x not in consts for x in operands)
  pairs = zip(values, is_computed, strict=True)
  return sites, [jax.lax.optimization_barrier(x) if new else x for x, new in pairs]


def _is_site(equation: JaxprEqn, fixed: int) -> bool:
  """Tells whether it pays to handle operand number `fixed` outside the loop.

  Doing so would be correct for any operation on two arrays, but only these get faster.
  """
  if (len(equation.invars), len(equation.outvars)) != (2, 1) or equation.effects:
    return False
  weights = _array_type(equation.invars[fixed])
  varying = _array_type(equation.invars[1 - fixed])
  if equation.primitive is primitives.dot_general_p:
    # The gradient of a vector is cheap, and its other operand would be costly to keep.
    summed, batch = equation.params["dimension_numbers"]
    return weights.ndim > len(summed[fixed]) + len(batch[fixed])
  if equation.primitive in (primitives.gather_p, primitives.jit_p):  # `jnp.take` jits.
    is_index = jnp.issubdtype(varying.dtype, jnp.integer)
    is_table = jnp.issubdtype(weights.dtype, jnp.floating) and weights.ndim == 2
    return is_index and is_table
  # `autocast` wraps the matmul of the logits in a custom derivative.
  return equation.primitive is primitives.custom_jvp_call_p and weights.ndim == 2


def _array_type(variable: Var | Literal) -> ShapedArray:
  return cast(ShapedArray, variable.aval)


def _run(
  traced: _jaxprs.Traced,
  sites: list[_Site],
  fixed: list[Array],
  taps: dict[int, Array],
  *args: PyTree,
) -> tuple[PyTree, dict[int, Array]]:
  """Runs one step with the precomputed `fixed` operands, adding `taps` to their sites.

  Returns:
    The step's results, and the varying operand of each tapped site.
  """
  numbers = {id(site.equation): n for n, site in enumerate(sites)}
  varying = {}

  def rule(equation: JaxprEqn, operands: list[Array]) -> PyTree:
    if (n := numbers.get(id(equation))) is None:
      return _jaxprs.bind(equation, operands)
    x = operands[1 - sites[n].fixed]
    y = sites[n](fixed[n], x)
    if n in taps:
      varying[n], y = x, _tapped(y, taps[n])
    return [y] if equation.primitive.multiple_results else y

  return traced(rule, *args), varying


@jax.custom_jvp
def _tapped(y: Array, zero: Array) -> Array:
  """Returns y, which has the derivatives of y + zero without costing an addition."""
  return y


_tapped.defjvp(lambda primals, tangents: (primals[0], tangents[0] + tangents[1]))
