"""The former place of a parser's batches."""

from sgcap_jax.data._batches.batching import GraphBatches as GraphBatches
from sgcap_jax.data._batches.batching import numbering as numbering
