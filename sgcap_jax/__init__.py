"""Image captioning through scene graphs, in JAX and Flax.

A name is public if its module lists it in `__all__`, and no part of its dotted path
starts with an underscore.
"""

from sgcap_jax._errors import UserError

__all__ = ["UserError"]
