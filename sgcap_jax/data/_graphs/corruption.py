"""The former place of `corrupt`."""

from sgcap_jax.data._graphs.graphs import corrupt as corrupt
