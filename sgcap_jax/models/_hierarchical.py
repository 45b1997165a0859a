"""The hierarchical-attention captioner of Li and Jiang (2019)."""

from typing import TypeAlias

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from sgcap_jax._errors import UserError, check_choice
from sgcap_jax.models._attention import Attention, Items, KeyedItems
from sgcap_jax.models._captioner import Captioner
from sgcap_jax.models._graph_encoders import TripleEncoder
from sgcap_jax.models._layers import (
  Dropout,
  LSTMState,
  Projection,
  unit_embedding,
  zipf_bias,
)
from sgcap_jax.structs import Regions, SceneGraph

_VARIANTS = ("nic", "obj", "rel", "obj+rel-c", "obj+rel-a")
HierarchicalMemory: TypeAlias = dict[str, KeyedItems]


class HierarchicalCaptioner(Captioner):
  """The hierarchical-attention captioner of Li and Jiang 2019 (eqs. 4-8 and 17-25).

  One LSTM attends to [R, H] objects o_i, to [count, H] triples r_j, and then to the two
  results. It reads h_{t-1} where the paper's eq. 9 prints h_t.

    v_t = Att_V({o_i}, h_{t-1})
    s_t = Att_S({r_j}, h_{t-1})
    k_t = Att_M({v_t, s_t}, h_{t-1})
    h_t = LSTM(W_x x_t + W_h h_{t-1} + W_k k_t)

  Attributes:
    vocab_size: V.
    variant: the context k_t. `obj+rel-a` is as above, `obj+rel-c` is [v_t; s_t], `obj`
      is v_t and `rel` is s_t. `nic` has none, and reads the whole image before BOS.
    hidden: width of the state, the word embedding, attention, o_i and r_j.
    dropout: the rate on o_i, r_j and the h_t that is read out.
    encoder: maps a graph to triples.
  """

  vocab_size: int
  variant: str = "obj+rel-a"
  hidden: int = 512
  dropout: float = 0.5
  encoder: nn.Module = TripleEncoder()

  def setup(self) -> None:
    check_choice("model.variant", self.variant, _VARIANTS)
    self.project_objects = Projection(self.hidden, self.dropout)
    self.project_triples = Projection(self.hidden, self.dropout)
    self.project_image = Projection(self.hidden, self.dropout)
    self.attend_objects = Attention(self.hidden)
    self.attend_triples = Attention(self.hidden)
    self.attend_modalities = Attention(self.hidden)
    self.embedding = unit_embedding(self.vocab_size, self.hidden)
    self.word_gates = nn.Dense(4 * self.hidden)
    self.recurrent_gates = nn.Dense(4 * self.hidden, use_bias=False)
    self.drop = Dropout(self.dropout)
    self.logits = nn.Dense(self.vocab_size, bias_init=zipf_bias)

  def encode(
    self, regions: Regions | None, graph: SceneGraph | None
  ) -> tuple[HierarchicalMemory, LSTMState]:
    memory = {}
    state = LSTMState.zeros(self.hidden, self.embedding.embedding.dtype)
    if self.variant != "rel":
      if regions is None:
        raise UserError(f"model.variant={self.variant} needs a regions.source.")
      if self.variant == "nic":
        image = self.project_image(Items(regions.whole[None], jnp.ones(1, bool)))
        return {}, state.update(self.word_gates(image.values[0]))
      objects = self.project_objects(Items(regions.features, regions.mask))
      memory["objects"] = self.attend_objects.prepare(objects)
    if self.variant != "obj":
      if graph is None or self.encoder is None:
        raise UserError(
          f"model.variant={self.variant} needs a graphs.source and a model.encoder."
        )
      triples = self.project_triples(self.encoder(graph))
      memory["triples"] = self.attend_triples.prepare(triples)
    return memory, state

  def embed(self, word: Array) -> Array:
    """Returns W_x x_t, [4H]."""
    return self.word_gates(self.embedding(word))

  def step(
    self, memory: HierarchicalMemory, state: LSTMState, embedded: Array
  ) -> tuple[LSTMState, Array]:
    """Computes k_t and updates the LSTM. The output is h_t, [H]."""
    context = []
    if "objects" in memory:
      context.append(self.attend_objects(memory["objects"], state.h))
    if "triples" in memory:
      context.append(self.attend_triples(memory["triples"], state.h))
    if self.variant == "obj+rel-a":
      context = [self.attend_modalities.choose(context, state.h)]
    recurrent = self.recurrent_gates(jnp.concatenate([state.h, *context]))
    state = state.update(embedded + recurrent)
    return state, state.h

  def readout(self, output: Array) -> Array:
    """Maps [H] h_t to [V] logits."""
    return self.logits(self.drop(output))
