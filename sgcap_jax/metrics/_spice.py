"""The former place of SPICE."""

from sgcap_jax.metrics._measures import default_folder as default_folder
from sgcap_jax.metrics._measures import missing as missing
