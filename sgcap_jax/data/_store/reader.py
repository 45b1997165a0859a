"""The former place of the reader of shards."""

from sgcap_jax.data._store.builders import open_shard as open_shard
