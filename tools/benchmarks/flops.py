"""Counts the arithmetic of products and convolutions, two operations to a term."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp

from sgcap_jax.models import Captioner


def count(function: Callable[..., Any], *args: Any) -> int:
  """A loop of unknown length counts once."""
  return _count(jax.make_jaxpr(function)(*args).jaxpr)


def of_captioner(model: Captioner, params: Any, *image: Any) -> dict[str, int]:
  """For one image's `encode`, forward and with `backward`, and for one token."""

  def run(method: str) -> Callable[..., Any]:
    return lambda params, *args: model.apply({"params": params}, *args, method=method)

  def total(params: Any, *image: Any) -> Any:
    leaves = jax.tree.leaves(run("encode")(params, *image))
    return sum(x.astype(jnp.float32).sum() for x in leaves)

  memory, state = jax.eval_shape(run("encode"), params, *image)
  embedded = jax.eval_shape(run("embed"), params, jnp.int32(0))
  output = jax.eval_shape(run("step"), params, memory, state, embedded)[1]
  return {
    "encode": count(run("encode"), params, *image),
    "backward": count(jax.grad(total), params, *image),
    "embed": count(run("embed"), params, jnp.int32(0)),
    "step": count(run("step"), params, memory, state, embedded),
    "readout": count(run("readout"), params, output),
  }


def of_token(counts: dict[str, int]) -> int:
  return counts["embed"] + counts["step"] + counts["readout"]


def of_update(counts: dict[str, int], images: int, tokens: float) -> float:
  """Each product of a token has two more in the backward pass."""
  return images * counts["backward"] + 3 * tokens * of_token(counts)


def _count(jaxpr: Any) -> int:
  total = 0
  for equation in jaxpr.eqns:
    name, settings, terms = equation.primitive.name, equation.params, 0
    if name == "dot_general":
      (summed, _), _ = settings["dimension_numbers"]
      terms = math.prod(equation.invars[0].aval.shape[axis] for axis in summed)
    elif name == "conv_general_dilated":
      kernel = equation.invars[1].aval
      terms = kernel.size // kernel.shape[settings["dimension_numbers"].rhs_spec[0]]
    if terms:
      total += 2 * terms * equation.outvars[0].aval.size
    inner = sum(map(_count, jax.extend.core.jaxprs_in_params(settings)))
    total += inner * (settings["length"] if name == "scan" else 1)
  return total
