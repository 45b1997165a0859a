"""A Transformer captioner, which attends to regions and to a graph apart."""

import functools
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from sgcap_jax._errors import UserError
from sgcap_jax.models._attention import (
  CausalAttention,
  Items,
  KeyValues,
  MultiHeadAttention,
)
from sgcap_jax.models._captioner import (
  Captioner,
  Embedded,
  Output,
  State,
  has_current_method,
)
from sgcap_jax.models._copying import Copying, Naming, checklist_step, naming_forward
from sgcap_jax.models._layers import Dropout, drop_items, zipf_bias
from sgcap_jax.models._steering import Focused, Steering, unsaid_after
from sgcap_jax.structs import Regions, SceneGraph

_FIRST_CACHE = 64  # words that a cache holds before `reserve` sets its length


class TransformerMemory(NamedTuple):
  """What the decoder reads of an image at every word."""

  whole: Array  # [H] the whole image's vector, which is added to each word
  views: list[KeyValues]  # each layer's keys and values: the nodes', then the regions'
  masks: dict[str, Array]  # the masks of `nodes` and `regions`, where they are present


class TransformerState(NamedTuple):
  """The decoder's cache of the keys and values of the words that it has read."""

  t: Array  # [] words read so far
  caches: list[Array]  # for each layer


class TransformerCaptioner(Captioner):
  """A pre-norm Transformer decoder (Vaswani et al. 2017; Xiong et al. 2020).

    x_t = e(y_{t-1}) + position(t) + u
    x  += SelfAttention(LN(x))                                  in each layer,
    x  += Attention([v_i; u], LN(x)) + Attention({f_j}, LN(x))
    x  += MLP(LN(x))
    p(y_t) = softmax(E LN(x_t) + b)

  The v_i are the regions with their boxes, u is the whole image, and the f_j are the
  graph's nodes. Each view has its own softmax and weights, as in HAAV (Kuo and Kira
  2023), and an absent input deletes its terms. E is the table of word embeddings.
  Positions are sinusoids, so a caption may have any length.

  Attributes:
    vocab_size: V.
    hidden: H, the width of all tokens.
    layers: the depth of the decoder.
    heads: how many each attention has, which must divide H.
    mlp_ratio: the MLPs' hidden width over H.
    dropout: the rate on the inputs, and on what each block adds to x.
    token_dropout: the share of regions and nodes that training hides.
    region_layers: Transformer encoder layers over the regions. A ViT's need none.
    encoder: maps a graph to nodes; usually `GatedGCN`.
    steerable: whether it has the weights to take a focus. `train.focus` sets it.
    copies: it raises the logits of the graph's `names` until it has said them. A
      subclass that overrides one of `Captioner`'s methods does not copy.

  Example:
    model = models.TransformerCaptioner(100, hidden=16, layers=1, heads=2)
    word = jnp.int32(decoding.BOS)
    variables = jax.jit(model.init)(jax.random.key(0), regions, None, word)
    assert jax.jit(model.apply)(variables, regions, None, word).shape == (100,)
  """

  vocab_size: int
  hidden: int = 512
  layers: int = 2
  heads: int = 8
  mlp_ratio: int = 4
  dropout: float = 0.1
  token_dropout: float = 0.0
  region_layers: int = 0
  encoder: nn.Module | None = None
  steerable: bool = False
  copies: bool = False

  def setup(self) -> None:
    if self.layers < 1:
      raise UserError("model.layers must be at least 1.")
    if self.hidden % self.heads or self.hidden % 2:
      raise UserError(
        f"model.hidden is {self.hidden}, but must be even, and a multiple of "
        f"model.heads, which is {self.heads}."
      )
    sizes = self.hidden, self.heads, self.mlp_ratio, self.dropout
    self.embedding = nn.Embed(self.vocab_size, self.hidden)  # Its variance is 1 / H.
    self.bias = self.param("bias", zipf_bias, (self.vocab_size,))
    self.standardize = nn.LayerNorm(use_bias=False, use_scale=False)
    self.project_regions, self.project_whole, self.project_nodes = (
      nn.Dense(self.hidden) for _ in range(3)
    )
    self.region_blocks = [_EncoderBlock(*sizes) for _ in range(self.region_layers)]
    self.blocks = [_DecoderBlock(*sizes) for _ in range(self.layers)]
    self.region_norm, self.node_norm, self.norm = (nn.LayerNorm() for _ in range(3))
    self.drop = Dropout(self.dropout)
    self.steering = Steering(self.hidden, self.hidden)
    self.copying = Copying()

  @property
  def _can_copy(self) -> bool:
    methods = {"encode", "reserve", "embed", "step", "readout", "forward", "steer"}
    return self.copies and has_current_method(self, "_can_copy", methods)

  @property
  def _has_checklist(self) -> bool:
    """Whether `embed` passes the word's id on, for a focus or names to tick off."""
    return self.can_steer or self._can_copy

  def encode(
    self, regions: Regions | None, graph: SceneGraph | None
  ) -> tuple[TransformerMemory, State]:
    views, whole = {}, jnp.zeros(self.hidden)
    if regions is not None:
      whole = self.project_whole(self.drop(self.standardize(regions.whole)))
      views["regions"] = self._regions(regions, whole)
    if graph is not None:
      if self.encoder is None:
        raise UserError("To read graphs, the Transformer needs a model.encoder.")
      f = drop_items(self, self.encoder(graph), self.token_dropout)
      nodes = self.node_norm(self.drop(self.project_nodes(f.values)))
      views["nodes"] = Items(nodes, f.mask)
    sets = [views[name] for name in sorted(views)]
    keyed = [block.attend_image.prepare(*sets) for block in self.blocks]
    masks = {name: x.mask for name, x in views.items()}
    state: State = self._empty_state(_FIRST_CACHE)
    if graph is not None and self._can_copy:
      state = self.copying.start(state, graph)
    return TransformerMemory(whole, keyed, masks), state

  def _regions(self, regions: Regions, whole: Array) -> Items:
    """Returns the [R + 1, H] tokens of the regions and, last, of the whole image."""
    x = jnp.hstack([self.standardize(regions.features), 4 * regions.boxes - 2])
    x = jnp.where(regions.mask[:, None], x, 0)
    v = Items(self.drop(self.project_regions(x)), regions.mask)
    v = drop_items(self, v, self.token_dropout)
    v = Items(jnp.vstack([v.values, whole]), jnp.append(v.mask, True))
    for block in self.region_blocks:
      v = block(v)
    return Items(self.region_norm(v.values), v.mask)

  def reserve(self, state: State, length: int) -> State:
    empty = self._empty_state(length)
    return state._replace(inner=empty) if isinstance(state, Naming) else empty

  def _empty_state(self, length: int) -> TransformerState:
    caches = [block.attend_words.empty_cache(length) for block in self.blocks]
    return TransformerState(jnp.int32(0), caches)

  def steer(self, state: State, focus: Array) -> State:
    if isinstance(state, Naming):
      return state._replace(inner=self.steer(state.inner, focus))
    return self.steering.start(state, focus, self.embedding(focus) * self.hidden**0.5)

  def embed(self, word: Array) -> Embedded:
    x = self.drop(self.embedding(word) * self.hidden**0.5)
    return (x, word) if self._has_checklist else x

  def step(
    self, memory: TransformerMemory, state: State, embedded: Embedded
  ) -> tuple[State, Output]:
    plain = functools.partial(self._step, memory)
    if not self._has_checklist:
      return plain(state, embedded)
    return checklist_step(plain, state, *embedded)

  def _step(
    self, memory: TransformerMemory, state: TransformerState, embedded: Array
  ) -> tuple[TransformerState, Array]:
    """Reads one [H] word. The output is the last layer's x_t, [H]."""
    x = embedded + _sinusoids(state.t, self.hidden) + memory.whole
    caches = []
    layers = zip(self.blocks, memory.views, state.caches, strict=True)
    for block, views, cache in layers:
      cache, x, weights = block.step(views, cache, state.t, x)
      caches.append(cache)
    for name, view_weights in zip(sorted(memory.masks), weights, strict=True):
      # The whole image's token, which comes last among the regions, is not reported.
      shown = len(memory.masks[name]) - (1 if name == "regions" else 0)
      self.sow("intermediates", f"attend_{name}", view_weights[:shown])
    return TransformerState(state.t + 1, caches), x

  def readout(self, output: Output) -> Array:
    steered = functools.partial(self.steering.readout, self._logits)
    return self.copying.readout(steered, output)

  def _logits(self, x: Array) -> Array:
    return self.norm(x) @ self.embedding.embedding.T + self.bias

  def forward(self, memory: TransformerMemory, state: State, words: Array) -> Array:
    plain = functools.partial(self._forward, memory, words=words)
    if isinstance(state, Naming):
      return self.readout(naming_forward(plain, state, words))
    return self.readout(plain(state))

  def _forward(self, memory: TransformerMemory, state: State, words: Array) -> Output:
    """Reads [T] words at once. The output is the last layer's x, [T, H]."""
    x = self.embed(words)[0] if self._has_checklist else self.embed(words)
    x = x + _sinusoids(jnp.arange(words.shape[0]), self.hidden) + memory.whole
    if is_focused := isinstance(state, Focused):
      x += state.term
    for block, views in zip(self.blocks, memory.views, strict=True):
      x = block(views, x)
    return Focused(x, unsaid_after(state.unsaid, words)) if is_focused else x


class _Block(nn.Module):
  """The layers that the encoder's and the decoder's blocks have in common."""

  width: int
  heads: int
  mlp_ratio: int
  dropout: float

  def setup(self) -> None:
    self.self_norm, self.mlp_norm = nn.LayerNorm(), nn.LayerNorm()
    self.expand = nn.Dense(self.mlp_ratio * self.width)
    self.contract = nn.Dense(self.width)
    self.drop = Dropout(self.dropout)

  def _add_mlp(self, x: Array) -> Array:
    return x + self.drop(self.contract(nn.relu(self.expand(self.mlp_norm(x)))))


class _EncoderBlock(_Block):
  def setup(self) -> None:
    super().setup()
    self.attend = MultiHeadAttention(self.width, self.heads)

  def __call__(self, items: Items) -> Items:
    """Updates [N, H] items by self-attention and the MLP."""
    normed = self.self_norm(items.values)
    y, _ = self.attend(self.attend.prepare(Items(normed, items.mask)), normed)
    return Items(self._add_mlp(items.values + self.drop(y)), items.mask)


class _DecoderBlock(_Block):
  def setup(self) -> None:
    super().setup()
    self.attend_words = CausalAttention(self.width, self.heads)
    self.attend_image = MultiHeadAttention(self.width, self.heads)
    self.cross_norm = nn.LayerNorm()

  def __call__(self, views: KeyValues, x: Array) -> Array:
    """Updates all [T, H] words of a caption at once."""
    x += self.drop(self.attend_words(self.self_norm(x)))
    return self._read_image(views, x)[0]

  def step(
    self, views: KeyValues, cache: Array, t: Array, x: Array
  ) -> tuple[Array, Array, Array]:
    """Updates the [H] word at position t.

    Returns:
      The new cache, the word, and its [views, N] attention weights on the image.
    """
    cache, y = self.attend_words.step(cache, t, self.self_norm(x))
    return cache, *self._read_image(views, x + self.drop(y))

  def _read_image(self, views: KeyValues, x: Array) -> tuple[Array, Array]:
    y, weights = self.attend_image(views, self.cross_norm(x))
    return self._add_mlp(x + self.drop(y)), weights


def _sinusoids(t: Array, width: int) -> Array:
  """Encodes [...] positions as [..., width] (Vaswani et al. 2017, section 3.5)."""
  rates = (10_000 ** -np.linspace(0, 1, width // 2, endpoint=False)).astype(np.float32)
  angles = jnp.asarray(t)[..., None] * rates
  return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)
