"""Teacher forcing and decoding methods, written once for any `Captioner`."""

from sgcap_jax._text.vocabulary import BOS, EOS, PAD, UNK
from sgcap_jax.decoding._beam import beam_search, diverse_beam_search
from sgcap_jax.decoding._bound import Encoding
from sgcap_jax.decoding._decoder import Decoder
from sgcap_jax.decoding._sampling import consensus, greedy, sample
from sgcap_jax.decoding._teacher import (
  attention_weights,
  teacher_forced_logits,
  teacher_forced_loss,
  teacher_forced_totals,
  teacher_forcing,
  token_log_probs,
)

__all__ = [
  "BOS",
  "EOS",
  "PAD",
  "UNK",
  "Decoder",
  "Encoding",
  "attention_weights",
  "beam_search",
  "consensus",
  "diverse_beam_search",
  "greedy",
  "sample",
  "teacher_forced_logits",
  "teacher_forced_loss",
  "teacher_forced_totals",
  "teacher_forcing",
  "token_log_probs",
]
