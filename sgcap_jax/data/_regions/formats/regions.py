"""The former place of the base class of the formats."""

from sgcap_jax.data._regions.region_formats import RegionFiles as RegionFiles
