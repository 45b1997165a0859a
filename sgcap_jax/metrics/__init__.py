"""Caption metrics: CIDEr-D on the device, and the COCO suite on text."""

from sgcap_jax.metrics._cider import CiderD
from sgcap_jax.metrics._coco import score_captions
from sgcap_jax.metrics._significance import compare_captions

__all__ = ["CiderD", "compare_captions", "score_captions"]
