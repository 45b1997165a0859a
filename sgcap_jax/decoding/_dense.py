"""Takes over the products of a captioner's `nn.Dense` layers, unknown to the model."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
from flax import traverse_util
from flax.core import tracers
from jax import Array

Path = tuple[str, ...]


def kernels(params: Any) -> dict[Path, Array]:
  """The matrices that may be those of dense layers, by each layer's path."""
  flat = traverse_util.flatten_dict(params).items()
  return {path[:-1]: x for path, x in flat if path[-1] == "kernel" and x.ndim == 2}


def intercepting(params: Any, product: Callable[[Path, Array], Array]) -> Any:
  """A context in which `product(path, x)` stands in for a layer's `x @ kernel`."""
  trace, known = tracers.current_trace(), kernels(params)

  def interceptor(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
    layer = context.module
    # Anything unusual, or inside the model's own transformation, is left as it is.
    if (
      type(layer) is nn.Dense
      and context.method_name == "__call__"
      and len(args) == 1
      and layer.dot_general is layer.dot_general_cls is None
      and layer.dtype is layer.precision is None
      and tracers.current_trace() == trace
      and layer.get_variable("params", "kernel") is known.get(layer.path, ())
    ):
      y = product(layer.path, args[0])
      return y + layer.get_variable("params", "bias") if layer.use_bias else y
    return method(*args, **kwargs)

  return nn.intercept_methods(interceptor)
