"""Type aliases for pytrees, whose structure a type checker cannot follow."""

from typing import Any, TypeAlias

PyTree: TypeAlias = Any  # nested arrays
Params: TypeAlias = Any  # a Flax module's parameters
