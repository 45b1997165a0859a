"""Caption metrics: CIDEr-D on the device, and the COCO suite on text.

`DEFAULT_METRICS` names the metrics that are computed unless others are asked for.
`SCORES` names every score that a metric can give; `Bleu` gives four.
"""

from sgcap_jax.metrics._chair import chair
from sgcap_jax.metrics._cider import CiderD, DocumentFrequencies
from sgcap_jax.metrics._coco import (
  DEFAULT_METRICS,
  SCORES,
  compare_captions,
  metric_names,
  score_captions,
)
from sgcap_jax.metrics._diversity import diversity
from sgcap_jax.metrics._intervals import Estimate, estimate
from sgcap_jax.metrics._measures import fetch_spice

__all__ = [
  "DEFAULT_METRICS",
  "SCORES",
  "CiderD",
  "DocumentFrequencies",
  "Estimate",
  "chair",
  "compare_captions",
  "diversity",
  "estimate",
  "fetch_spice",
  "metric_names",
  "score_captions",
]
