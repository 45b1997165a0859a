"""The two papers' tables, trained on your data and set beside the published figures."""

from sgcap_jax.papers._running import table

__all__ = ["table"]
