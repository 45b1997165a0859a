"""Shortens the wait for XLA on a CPU, where compiling is most of a small run."""

import concurrent.futures
import contextlib
import math
import weakref
from collections.abc import Callable, Iterator

import jax

from sgcap_jax._pytrees import PyTree

# Unoptimised code compiles in half the time, and runs several times as slowly.
_UNOPTIMISED = {"xla_backend_optimization_level": 0}
_FEW_NUMBERS = 10**7  # So many random numbers take about a second without optimisation.
_COMPILER = concurrent.futures.ThreadPoolExecutor(1, "compiler")
_started = weakref.WeakSet[concurrent.futures.Future[jax.stages.Compiled]]()


def in_background(
  lowered: jax.stages.Lowered,
) -> concurrent.futures.Future[jax.stages.Compiled]:
  """Starts to compile a program, after those that were given earlier."""
  _started.add(future := _COMPILER.submit(lowered.compile))
  return future


@contextlib.contextmanager
def cancelled_afterwards() -> Iterator[None]:
  """Drops the programs that still wait after the block, as when a job has failed."""
  try:
    yield
  finally:
    for future in [*_started]:
      future.cancel()


def brief(function: Callable[..., PyTree], **options: PyTree) -> Callable[..., PyTree]:
  """Works like `jax.jit`, for a function that runs for less time than it compiles."""
  on_cpu = jax.default_backend() == "cpu"
  return jax.jit(function, compiler_options=_UNOPTIMISED if on_cpu else None, **options)


def initialised(init: Callable[..., PyTree], *args: PyTree) -> PyTree:
  """Compiles and runs `init(*args)`, which draws a network's first weights."""
  shapes = jax.tree.leaves(jax.eval_shape(init, *args))
  is_small = sum(math.prod(x.shape) for x in shapes) <= _FEW_NUMBERS
  return (brief if is_small else jax.jit)(init)(*args)
