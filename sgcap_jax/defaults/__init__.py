"""The settings that every config starts from. `docs/configuration.md` explains them."""

from sgcap_jax.defaults._captioning import captioning
from sgcap_jax.defaults._papers import li2019, wang2019
from sgcap_jax.defaults._parsing import parsing

__all__ = ["captioning", "li2019", "parsing", "wang2019"]
