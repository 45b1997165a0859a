"""Teacher forcing and search, written once for any `Captioner`."""

from sgcap_jax.decoding._beam import beam_search
from sgcap_jax.decoding._decoder import Decoder, Encoding
from sgcap_jax.decoding._sampling import greedy, sample
from sgcap_jax.decoding._teacher import teacher_forced_logits, teacher_forced_loss

__all__ = [
  "Decoder",
  "Encoding",
  "beam_search",
  "greedy",
  "sample",
  "teacher_forced_logits",
  "teacher_forced_loss",
]
