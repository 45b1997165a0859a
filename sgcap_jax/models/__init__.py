"""Captioners, parsers, graph encoders and their layers. Each takes one image.

Axis letters are those of `structs`, with H for a model's width and V for its words.
"""

from sgcap_jax.models._attention import Attention, Items, KeyedItems
from sgcap_jax.models._captioners.cascade import CascadeCaptioner
from sgcap_jax.models._captioners.combined import CombinedCaptioner
from sgcap_jax.models._captioners.ensemble import Ensemble
from sgcap_jax.models._captioners.hierarchical import HierarchicalCaptioner
from sgcap_jax.models._captioners.protocol import Captioner
from sgcap_jax.models._captioners.transformer import TransformerCaptioner
from sgcap_jax.models._captioners.two_layer import TwoLayerCaptioner
from sgcap_jax.models._gcn import GatedGCN
from sgcap_jax.models._layers import Dropout, Projection
from sgcap_jax.models._multi_head import CausalAttention, KeyValues, MultiHeadAttention
from sgcap_jax.models._parsers.factorizable import FactorizableNet
from sgcap_jax.models._parsers.frequency import FrequencyBaseline
from sgcap_jax.models._parsers.fusion import Fusion
from sgcap_jax.models._parsers.message_passing import MessagePassing
from sgcap_jax.models._parsers.protocol import Parser
from sgcap_jax.models._triples import TripleEncoder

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
  "Projection",
  "TransformerCaptioner",
  "TripleEncoder",
  "TwoLayerCaptioner",
]
