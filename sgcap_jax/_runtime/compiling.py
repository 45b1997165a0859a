"""Shortens the wait for XLA on a CPU, where compiling is most of a small run."""

import concurrent.futures
import math
from collections.abc import Callable

import jax

from sgcap_jax._pytrees import PyTree

# Unoptimised code compiles in half the time, and runs several times as slowly.
_UNOPTIMISED = {"xla_backend_optimization_level": 0}
_FEW_NUMBERS = 10**7  # So many random numbers take about a second without optimisation.
_COMPILER = concurrent.futures.ThreadPoolExecutor(1, "compiler")


def in_background(lowered: jax.stages.Lowered) -> concurrent.futures.Future[object]:
  """Starts to compile a program, after those that were given earlier."""
  return _COMPILER.submit(lowered.compile)


def brief(function: Callable[..., PyTree], **options: PyTree) -> Callable[..., PyTree]:
  """Works like `jax.jit`, for a function that runs for less time than it compiles."""
  on_cpu = jax.default_backend() == "cpu"
  return jax.jit(function, compiler_options=_UNOPTIMISED if on_cpu else None, **options)


def initialised(init: Callable[..., PyTree], *args: PyTree) -> PyTree:
  """Compiles and runs `init(*args)`, which draws a network's first weights."""
  shapes = jax.tree.leaves(jax.eval_shape(init, *args))
  is_small = sum(math.prod(x.shape) for x in shapes) <= _FEW_NUMBERS
  return (brief if is_small else jax.jit)(init)(*args)
