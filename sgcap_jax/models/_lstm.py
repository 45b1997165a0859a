"""The LSTM captioners: Wang et al.'s, Li and Jiang's, and the default captioner."""

import functools
from typing import NamedTuple, TypeAlias

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from sgcap_jax._errors import UserError, check_choice
from sgcap_jax.models._attention import Attention, Items, KeyedItems
from sgcap_jax.models._captioner import (
  Captioner,
  Embedded,
  Output,
  State,
  has_current_method,
)
from sgcap_jax.models._copying import Copying, Naming, checklist_step
from sgcap_jax.models._graph_encoders import TripleEncoder
from sgcap_jax.models._layers import (
  Dropout,
  LSTMState,
  Projection,
  drop_items,
  unit_embedding,
  zipf_bias,
)
from sgcap_jax.models._steering import Steering
from sgcap_jax.structs import Regions, SceneGraph

_NEEDS_REGIONS = "model.variant={} needs a regions.source."
_NEEDS_GRAPH = "model.variant={} needs a graphs.source and a model.encoder."
_HIERARCHICAL_VARIANTS = ("nic", "obj", "rel", "obj+rel-c", "obj+rel-a")
TwoLayerState: TypeAlias = tuple[LSTMState, LSTMState]
HierarchicalMemory: TypeAlias = dict[str, KeyedItems]


class TwoLayerMemory(NamedTuple):
  """What the two LSTMs read of an image at every word."""

  image_gates: Array  # [4H] the means' term in the first LSTM's gates
  items: dict[str, KeyedItems]


class TwoLayerCaptioner(Captioner):
  """An attention LSTM under a language LSTM (Anderson et al. 2018).

    h1_t = LSTM_1([h2_{t-1}; means; e(y_{t-1})])
    h2_t = LSTM_2([h1_t; contexts(h1_t)])
    p(y_t) = softmax(W_p h2_t + b_p)

  It is the decoder of Wang et al. 2019 (section 2.3), and a base class. A subclass
  calls `super().setup()`, ends its `encode` with `start`, and defines `contexts`.

  Attributes:
    vocab_size: V.
    hidden: H, the width of the word embedding and of both LSTMs.
    dropout: the rate on the h2_t that is read out.
  """

  vocab_size: int
  hidden: int = 1024
  dropout: float = 0.5

  def setup(self) -> None:
    self.embedding = unit_embedding(self.vocab_size, self.hidden)
    self.word_gates = nn.Dense(4 * self.hidden)
    self.image_gates = nn.Dense(4 * self.hidden, use_bias=False)
    self.first_gates = nn.Dense(4 * self.hidden, use_bias=False)
    self.second_gates = nn.Dense(4 * self.hidden)
    self.drop = Dropout(self.dropout)
    self.logits = nn.Dense(self.vocab_size, bias_init=zipf_bias)

  def contexts(self, items: dict[str, KeyedItems], h1: Array) -> list[Array]:
    """Attends to the image, and returns the vectors that the second LSTM reads.

    Args:
      items: as given to `start`.
      h1: [H] the first LSTM's new hidden state.
    """
    raise NotImplementedError

  def start(
    self, means: list[Array], items: dict[str, KeyedItems]
  ) -> tuple[TwoLayerMemory, TwoLayerState]:
    """Builds the result of `encode`: the memory, and zero states for both LSTMs.

    Args:
      means: vectors of any widths that summarise the image for the first LSTM.
      items: the sets that `contexts` attends to, by any names.
    """
    image_gates = self.image_gates(jnp.concatenate(means))
    zeros = LSTMState.zeros(self.hidden, image_gates.dtype)
    return TwoLayerMemory(image_gates, items), (zeros, zeros)

  def embed(self, word: Array) -> Array:
    """Returns the word's [4H] term in the first LSTM's gates."""
    return self.word_gates(self.embedding(word))

  def step(
    self, memory: TwoLayerMemory, state: TwoLayerState, embedded: Array
  ) -> tuple[TwoLayerState, Array]:
    """Updates both LSTMs, given the word's [4H] term. The output is h2_t, [H]."""
    first, second = state
    recurrent = self.first_gates(jnp.concatenate([second.h, first.h]))
    first = first.update(embedded + memory.image_gates + recurrent)
    contexts = self.contexts(memory.items, first.h)
    inputs = jnp.concatenate([first.h, *contexts, second.h])
    second = second.update(self.second_gates(inputs))
    return (first, second), second.h

  def readout(self, output: Array) -> Array:
    """Maps [H] h2_t to the [V] logits of p(y_t)."""
    return self.logits(self.drop(output))


class CascadeCaptioner(TwoLayerCaptioner):
  """The cascaded-attention captioner of Wang et al. 2019 (section 2.3).

  It attends to the graph's [N + E, H + 4] nodes f_j, and with the result to the
  [R, D + 4] regions v_i. Both end in their boxes.

    h1_t = LSTM_1([h2_{t-1}; mean(v); mean(f); e(y_{t-1})])
    f_t  = Att({f_j}, h1_t)
    v_t  = Att({v_i}, [h1_t; f_t])
    h2_t = LSTM_2([h1_t; f_t; v_t])

  Attributes:
    vocab_size: V.
    hidden: width of the word embedding, both LSTMs and attention.
    dropout: the rate on the h2_t that is read out.
    variant: `i+g` is as above; `i` deletes the f terms and `g` the v terms.
    encoder: maps a graph to nodes; the paper's is `GatedGCN`.
  """

  variant: str = "i+g"
  encoder: nn.Module | None = None

  def setup(self) -> None:
    check_choice("model.variant", self.variant, ("i", "g", "i+g"))
    super().setup()
    self.attend_nodes = Attention(self.hidden, nn.relu)
    self.attend_regions = Attention(self.hidden, nn.relu)

  def encode(
    self, regions: Regions | None, graph: SceneGraph | None
  ) -> tuple[TwoLayerMemory, TwoLayerState]:
    means, items = [], {}
    if self.variant != "g":
      if regions is None:
        raise UserError(_NEEDS_REGIONS.format(self.variant))
      with_boxes = jnp.concatenate([regions.features, regions.boxes], -1)  # [R, D + 4]
      v = Items(with_boxes, regions.mask)
      means.append(v.mean())
      items["regions"] = self.attend_regions.prepare(v)
    if self.variant != "i":
      if graph is None or self.encoder is None:
        raise UserError(_NEEDS_GRAPH.format(self.variant))
      f = self.encoder(graph)
      means.append(f.mean())
      items["nodes"] = self.attend_nodes.prepare(f)
    return self.start(means, items)

  def contexts(self, items: dict[str, KeyedItems], h1: Array) -> list[Array]:
    """Returns f_t [H + 4] and v_t [D + 4], or the one that the variant has."""
    contexts = []
    if "nodes" in items:
      contexts.append(self.attend_nodes(items["nodes"], h1))
    if "regions" in items:
      query = jnp.concatenate([h1, *contexts])
      contexts.append(self.attend_regions(items["regions"], query))
    return contexts


class CombinedCaptioner(TwoLayerCaptioner):
  """The default captioner, which attends to regions and to two views of a graph.

  It is the cascade of Wang et al. 2019 (section 2.3), with the second-level attention
  of Li and Jiang 2019 choosing between [N + E, H] nodes and [count, H] triples.

    h1_t = LSTM_1([h2_{t-1}; mean(v); mean(f); e(y_{t-1})])
    f_t  = Att({f_j}, h1_t)           nodes
    s_t  = Att({r_j}, h1_t)           triples
    g_t  = Att({f_t, s_t}, h1_t)
    v_t  = Att({v_i}, [h1_t; g_t])    regions
    h2_t = LSTM_2([h1_t; g_t; v_t])

  An absent input deletes its terms. Without a graph this is Up-Down (Anderson et al.
  2018).

  Attributes:
    vocab_size: V.
    hidden: width of the word embedding, both LSTMs, and the projected v_i, f_j and r_j.
    dropout: the rate on those projections, the embedding and the h2_t that is read out.
    attention: width of the four attentions.
    encoder: maps a graph to nodes; usually `GatedGCN`.
    triple_encoder: maps a graph to triples.
    normalize: each region's features get mean 0 and variance 1 before their projection.
    whole: the first LSTM also reads the whole image's feature, beside mean(v). It pays
      where the backbone has a pooled vector of its own, as a ViT does.
    token_dropout: the share of regions that training hides.
    steerable: whether it has the weights to take a focus. `train.focus` sets it.
    copies: it raises the logits of the graph's `names` until it has said them, which
      pays on small data. A subclass that overrides `encode`, `embed`, `step`, `readout`
      or `steer` does not copy.

  Example:
    num_labels = 1 + int(max(graph.labels.max(), graph.predicates.max()))
    gcn = models.GatedGCN(num_labels, hidden=16)
    model = models.CombinedCaptioner(100, hidden=16, attention=8, encoder=gcn)
    word = jnp.int32(decoding.BOS)
    variables = jax.jit(model.init)(jax.random.key(0), regions, graph, word)
    assert jax.jit(model.apply)(variables, regions, graph, word).shape == (100,)
  """

  attention: int = 512
  encoder: nn.Module | None = None
  triple_encoder: nn.Module = TripleEncoder()
  normalize: bool = False
  whole: bool = False
  token_dropout: float = 0.0
  steerable: bool = False
  copies: bool = False

  def setup(self) -> None:
    super().setup()
    self.standardize = nn.LayerNorm(use_bias=False, use_scale=False)
    self.project_regions = Projection(self.hidden, self.dropout)
    self.project_whole = Projection(self.hidden, self.dropout)
    self.project_nodes = Projection(self.hidden, self.dropout)
    self.project_triples = Projection(self.hidden, self.dropout)
    self.attend_regions = Attention(self.attention)
    self.attend_nodes = Attention(self.attention)
    self.attend_triples = Attention(self.attention)
    self.attend_views = Attention(self.attention)
    self.steering = Steering(self.hidden, 4 * self.hidden)
    self.copying = Copying()

  @property
  def _can_copy(self) -> bool:
    methods = {"encode", "embed", "step", "readout", "steer"}
    return self.copies and has_current_method(self, "_can_copy", methods)

  def encode(
    self, regions: Regions | None, graph: SceneGraph | None
  ) -> tuple[TwoLayerMemory, State]:
    means, items = [], {}
    if regions is not None:
      x, whole = regions.features, regions.whole[None]
      if self.normalize:
        x, whole = self.standardize(x), self.standardize(whole)
      v = self.project_regions(Items(x, regions.mask))
      v = drop_items(self, v, self.token_dropout)
      means.append(v.mean())
      if self.whole:
        means.append(self.project_whole(Items(whole, jnp.ones(1, bool))).values[0])
      items["regions"] = self.attend_regions.prepare(v)
    if graph is not None:
      if self.encoder is None or self.triple_encoder is None:
        raise UserError(
          "To read graphs, the combined captioner needs a model.encoder and a "
          "model.triple_encoder."
        )
      f = self.project_nodes(self.encoder(graph))
      r = self.project_triples(self.triple_encoder(graph))
      means.append(f.mean())
      items["nodes"] = self.attend_nodes.prepare(f)
      items["triples"] = self.attend_triples.prepare(r)
    memory, state = self.start(means, items)
    if graph is not None and self._can_copy:
      return memory, self.copying.start(state, graph)
    return memory, state

  def steer(self, state: State, focus: Array) -> State:
    if isinstance(state, Naming):
      return state._replace(inner=self.steer(state.inner, focus))
    return self.steering.start(state, focus, self.embedding(focus))

  def embed(self, word: Array) -> Embedded:
    gates = self.word_gates(self.drop(self.embedding(word)))
    return (gates, word) if self.can_steer or self._can_copy else gates

  def step(
    self, memory: TwoLayerMemory, state: State, embedded: Embedded
  ) -> tuple[State, Output]:
    plain = functools.partial(super().step, memory)
    if not (self.can_steer or self._can_copy):
      return plain(state, embedded)
    return checklist_step(plain, state, *embedded)

  def readout(self, output: Output) -> Array:
    steered = functools.partial(self.steering.readout, super().readout)
    return self.copying.readout(steered, output)

  def contexts(self, items: dict[str, KeyedItems], h1: Array) -> list[Array]:
    """Returns g_t and v_t, each [H]. The context of an absent input is left out."""
    contexts = []
    if "nodes" in items:
      f = self.attend_nodes(items["nodes"], h1)
      s = self.attend_triples(items["triples"], h1)
      contexts.append(self.attend_views.choose([f, s], h1))
    if "regions" in items:
      query = jnp.concatenate([h1, *contexts])
      contexts.append(self.attend_regions(items["regions"], query))
    return contexts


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
    check_choice("model.variant", self.variant, _HIERARCHICAL_VARIANTS)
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
        raise UserError(_NEEDS_REGIONS.format(self.variant))
      if self.variant == "nic":
        image = self.project_image(Items(regions.whole[None], jnp.ones(1, bool)))
        return {}, state.update(self.word_gates(image.values[0]))
      objects = self.project_objects(Items(regions.features, regions.mask))
      memory["objects"] = self.attend_objects.prepare(objects)
    if self.variant != "obj":
      if graph is None or self.encoder is None:
        raise UserError(_NEEDS_GRAPH.format(self.variant))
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
