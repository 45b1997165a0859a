"""Records the `nn.Dense` layers of a captioner's step, and replays them.

A loop of unknown length has no automatic derivative, so `_packed` walks back through
it and differentiates one step at a time. With the outputs of the dense layers on tape,
that repeats no matrix product, and their weight gradients can wait for one large
product after the loop. A model needs to do nothing for this.
"""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
from flax.core import tracers
from jax import Array

Path = tuple[str, ...]
# For each dense layer, by its path: one array for each time that the step calls it.
Tape = dict[Path, list[Array]]


def record(function: Callable[..., Any], *args: Any) -> tuple[Any, Tape]:
  """Returns `function(*args)` and the outputs of its dense layers."""
  outputs: Tape = {}

  def dense(path: Path, x: Array, compute: Callable[[Array], Array]) -> Array:
    outputs.setdefault(path, []).append(compute(x))
    return outputs[path][-1]

  with _intercepting_dense(dense):
    return function(*args), outputs


def replay(
  function: Callable[..., Any], outputs: Tape, params: dict[Path, Array], *args: Any
) -> tuple[Any, Tape]:
  """Returns `function(*args)` and the inputs of its dense layers, given their outputs.

  Gradients reach the inputs through the kernels in `params`, and also reach `outputs`.
  """
  inputs: Tape = {path: [] for path in outputs}

  def dense(path: Path, x: Array, compute: Callable[[Array], Array]) -> Array:
    recorded = outputs[path][len(inputs[path])]
    inputs[path].append(x)
    return _known((x @ params[*path, "kernel"]).astype(recorded.dtype), recorded)

  with _intercepting_dense(dense):
    return function(*args), inputs


@jax.custom_jvp
def _known(computed: Array, recorded: Array) -> Array:
  """The recorded value with the derivatives of both, so `computed` is never run."""
  return recorded


_known.defjvp(lambda primals, tangents: (primals[1], tangents[0] + tangents[1]))


def _intercepting_dense(dense: Callable[..., Array]) -> Any:
  trace = tracers.current_trace()

  def interceptor(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
    layer = context.module
    # Anything unusual, or inside the model's own vmap or scan, is left to autodiff.
    if (
      type(layer) is nn.Dense
      and context.method_name == "__call__"
      and len(args) == 1
      and layer.dot_general is layer.dot_general_cls is None
      and tracers.current_trace() == trace
    ):
      return dense(layer.path, args[0], method)
    return method(*args, **kwargs)

  return nn.intercept_methods(interceptor)
