"""Image captioning through scene graphs, in JAX and Flax.

A name is public if its module lists it in `__all__`, and no part of its dotted path
starts with an underscore. Subpackages are imported at their first use.
"""

import gc
import importlib
import types

from sgcap_jax._errors import UserError
from sgcap_jax._runtime import tuning as _tuning

__all__ = ["UserError", "tune_process"]
__version__ = "0.3.0.dev0"
_SUBPACKAGES = (
  *("experiment", "inference", "data", "training", "tasks", "decoding", "models"),
  *("vision", "metrics", "structs", "tokenizers", "defaults", "papers"),
)
_tuning.avoid_wrong_sums()
_tuning.fix_cpu_threads()


def tune_process() -> None:
  """Sets malloc, the garbage collector and XLA's flags for speed, as `sgcap` does.

  Call it at the top of a script, before JAX computes anything. On a CPU, the process
  then keeps the memory that it frees.
  """
  _tuning.keep_freed_memory()
  _tuning.prefer_cublas()
  gc.set_threshold(50_000)  # Imports and tracing make many objects, and little garbage.


def __getattr__(name: str) -> types.ModuleType:
  if name in _SUBPACKAGES:
    return importlib.import_module(f"{__name__}.{name}")
  raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
  return [*__all__, *_SUBPACKAGES]
