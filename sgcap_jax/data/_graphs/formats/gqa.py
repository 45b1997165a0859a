"""The former place of GQA's format."""

from sgcap_jax.data._graphs.formats.genome_subsets import Gqa

FORMAT = Gqa
