"""The former place of the format of bottom-up attention."""

from sgcap_jax.data._regions.region_formats import holds_features as holds_features
