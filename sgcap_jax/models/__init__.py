"""Captioners, parsers, graph encoders and their layers. Each takes one image.

Axis letters are those of `structs`, with H for a model's width and V for its words.
"""

from sgcap_jax.models._attention import (
  Attention,
  CausalAttention,
  Items,
  KeyedItems,
  KeyValues,
  MultiHeadAttention,
)
from sgcap_jax.models._captioner import Captioner
from sgcap_jax.models._ensemble import Ensemble
from sgcap_jax.models._frequency import FrequencyBaseline, Fusion
from sgcap_jax.models._graph_encoders import GatedGCN, TripleEncoder
from sgcap_jax.models._layers import Dropout, Projection
from sgcap_jax.models._lstm import (
  CascadeCaptioner,
  CombinedCaptioner,
  HierarchicalCaptioner,
  TwoLayerCaptioner,
)
from sgcap_jax.models._message_passing import FactorizableNet, MessagePassing
from sgcap_jax.models._parser import Parser
from sgcap_jax.models._pretrained import PretrainedCaptioner
from sgcap_jax.models._transformer import TransformerCaptioner

__all__ = [
  "Attention",
  "Captioner",
  "CascadeCaptioner",
  "CausalAttention",
  "CombinedCaptioner",
  "Dropout",
  "Ensemble",
  "FactorizableNet",
  "FrequencyBaseline",
  "Fusion",
  "GatedGCN",
  "HierarchicalCaptioner",
  "Items",
  "KeyValues",
  "KeyedItems",
  "MessagePassing",
  "MultiHeadAttention",
  "Parser",
  "PretrainedCaptioner",
  "Projection",
  "TransformerCaptioner",
  "TripleEncoder",
  "TwoLayerCaptioner",
]
