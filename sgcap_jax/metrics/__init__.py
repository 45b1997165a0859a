"""Caption metrics: CIDEr-D on the device, and the COCO suite on text."""

from sgcap_jax.metrics._cider import CiderD
from sgcap_jax.metrics._coco import score_captions

__all__ = ["CiderD", "score_captions"]
