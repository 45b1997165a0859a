"""The former place of `Example`."""

from sgcap_jax.data._records import Example as Example
