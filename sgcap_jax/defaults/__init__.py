"""The settings that every config starts from. `docs/configuration.md` explains them."""

from sgcap_jax.defaults._jobs import captioning, parsing
from sgcap_jax.defaults._papers import li2019, wang2019
from sgcap_jax.defaults._pretrained import pretrained

__all__ = ["captioning", "li2019", "parsing", "pretrained", "wang2019"]
