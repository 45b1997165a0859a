"""A captioner that adapts the language model of SmolVLM (Marafioti et al. 2025)."""

from typing import NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sgcap_jax._pytrees import Params, PyTree
from sgcap_jax._text.subwords import Prompt, Subwords
from sgcap_jax._text.vocabulary import BOS, EOS, NUM_SPECIAL, PAD
from sgcap_jax.models import _llama
from sgcap_jax.models._captioner import Captioner
from sgcap_jax.models._llama import KeysAndValues
from sgcap_jax.structs import Regions, SceneGraph

PROMPT = "Provide a one-sentence caption for the provided image."
_NEVER = -1e3  # This is the logit of a token that a caption cannot have.


class LanguageModel(NamedTuple):
  """What a `PretrainedCaptioner` needs of its base, apart from the weights."""

  sizes: _llama.Sizes
  tokens: Subwords


class Prefix(NamedTuple):
  """An image's prompt, which all its captions, samples and beams share."""

  cache: KeysAndValues  # [L, G, P, C]
  length: Array  # [] how many of the P tokens are real; they come first
  regions: Array  # [R] the places of the image's tokens


class Written(NamedTuple):
  """The tokens of one caption so far."""

  cache: KeysAndValues  # [L, G, T, C]
  length: Array  # []


class PretrainedCaptioner(Captioner):
  """SmolVLM's frozen language model, with a LoRA adapter on each of its matrices.

  `regions.backbone` names the model, since its tower makes the regions. The prompt is
  the image, the instruction, any graph as text, and any focus as text. If an image's
  features are all zero, as under `graph_only`, the graph stands in their place. The
  parameters are the adapter alone, and the language model is the collection `frozen`.

  Attributes:
    base: the sizes and tokens of the language model, which a run supplies.
    prompt: the instruction.
    rank: R, the rank of the adapter (Hu et al. 2022); 0 for no adapter.
    alpha: the adapter's product is scaled by alpha / R.
    own_graph: whether the prompt has the graph even where the image is shown.
    first_words: if given, a search begins each caption with one of these words, which
      spaces separate. An untrained model needs that, to write a sentence.
    one_sentence: whether a search ends each caption at its first full stop, other than
      one after a number or an abbreviation.
    steerable: whether it takes a focus.
  """

  base: LanguageModel
  prompt: str = PROMPT
  rank: int = 8
  alpha: float = 16.0
  own_graph: bool = False
  first_words: str = ""
  one_sentence: bool = False
  steerable: bool = True

  def setup(self) -> None:
    layers = self.base.sizes.layers

    def initial(key: Array, inputs: int, outputs: int) -> Params:
      # As in PEFT, A is uniform and B is zero, so training starts from the base.
      a = jax.random.uniform(key, (layers, inputs, self.rank), minval=-1) / inputs**0.5
      return {"a": a, "b": jnp.zeros((layers, self.rank, outputs))}

    shapes = self.base.sizes.shapes() if self.rank else {}
    self.adapter = {name: self.param(name, initial, *x) for name, x in shapes.items()}

  @property
  def can_steer(self) -> bool:
    return self.steerable

  @property
  def _prompt(self) -> Prompt:
    return self.base.tokens.prompt(self.prompt)

  @property
  def _frozen(self) -> Params:
    return self.variables["frozen"]

  def __call__(
    self, regions: Regions | None, graph: SceneGraph | None, word: Array
  ) -> Array:
    if self.is_initializing():  # `setup` has made the adapter, and there is no base.
      return jnp.zeros(len(self.base.tokens))
    memory, state = self.encode(regions, graph)
    return self.readout(self.step(memory, self.reserve(state, 1), self.embed(word))[1])

  @nn.nowrap
  def merged(self, frozen: Params, params: Params) -> tuple[Self, Params]:
    """Returns a copy without an adapter, and frozen weights that include `params`."""
    layers = _llama.merged(frozen["layers"], self._joined(params))
    return self.clone(rank=0), frozen | {"layers": layers}

  @nn.nowrap
  def _joined(self, params: Params) -> Params:
    return _llama.joined(params, self.alpha / max(1, self.rank))

  def _run(
    self, x: Array, positions: Array, attend: _llama.Attend, context: PyTree = None
  ) -> tuple[Array, PyTree]:
    weights = self._frozen["layers"], self._joined(self.adapter)
    return _llama.run_layers(self.base.sizes, *weights, x, positions, attend, context)

  def embed(self, word: Array) -> Array:
    """Returns the [..., D] embeddings of tokens. BOS is the prompt's last token."""
    word = jnp.where(word == BOS, self._prompt.closing[-1], word)
    rows = jnp.maximum(word - NUM_SPECIAL, 0)
    return _llama.from_bits(jnp.asarray(self._frozen["embedding"])[rows]).astype(
      jnp.float32
    )

  def encode(
    self, regions: Regions | None, graph: SceneGraph | None
  ) -> tuple[Prefix, Written]:
    """Reads the prompt of [R, D] image tokens and a graph's text, without a focus."""
    assert regions is not None
    prompt, is_shown = self._prompt, regions.features.any()
    text = jnp.zeros(0, int) if graph is None or graph.text is None else graph.text

    def tokens(ids: list[int] | Array, mask: Array | bool) -> tuple[Array, Array]:
      return self.embed(jnp.asarray(ids, int)), jnp.broadcast_to(mask, (len(ids),))

    parts = [
      tokens(prompt.opening, True),
      tokens(prompt.before_image, is_shown),
      (regions.features, regions.mask & is_shown),
      tokens(prompt.after_image, is_shown),
      tokens(prompt.instruction, True),
      tokens(text, (text != PAD) & (self.own_graph | ~is_shown)),
      tokens(prompt.closing[:-1], True),
    ]
    x, mask = map(jnp.concatenate, zip(*parts, strict=True))
    # Unless a prompt can have both the image and the graph, they share their room.
    size = len(x) - (0 if self.own_graph else min(len(text), len(regions.mask)))
    places, is_earlier = jnp.arange(size), np.tri(size, dtype=bool)

    def attend(queries: Array, new: KeysAndValues, _: None) -> tuple[Array, PyTree]:
      return _llama.attention(queries, [(new, jnp.asarray(is_earlier))])[0], new

    _, cache = self._run(x[jnp.argsort(~mask)[:size]], places, attend)
    first = len(prompt.opening) + len(prompt.before_image)
    prefix = Prefix(cache, mask.sum(), first + jnp.arange(len(regions.mask)))
    return prefix, Written(jax.tree.map(lambda x: x[:, :, :0], cache), jnp.int32(0))

  def reserve(self, state: Written, length: int) -> Written:
    def empty(x: Array) -> Array:
      return jnp.zeros((*x.shape[:2], length, x.shape[-1]), x.dtype)

    return state._replace(cache=jax.tree.map(empty, state.cache))

  def step(
    self, memory: Prefix, state: Written, embedded: Array
  ) -> tuple[Written, Array]:
    def attend(queries: Array, new: KeysAndValues, layer: Array) -> PyTree:
      # A layer looks its caches up, since `scan` would first transpose them whole.
      parts = [
        (jax.tree.map(lambda x: x[layer], cache), _first(length, cache))
        for cache, length in (memory[:2], state)
      ]
      results, weights = _llama.attention(queries, [*parts, (new, jnp.bool_(True))])
      return results, (new, weights.sum(axis=(0, 1, 2)))

    position, layers = memory.length + state.length, jnp.arange(self.base.sizes.layers)
    x, (new, weights) = self._run(embedded[None], position[None], attend, layers)
    on_image = weights.sum(axis=0)[memory.regions]
    self.sow("intermediates", "attend_regions", on_image / on_image.sum())
    cache = jax.tree.map(
      lambda old, x: old.at[:, :, state.length].set(x[:, :, 0]), state.cache, new
    )
    return Written(cache, state.length + 1), x[0]

  def readout(self, output: Array) -> Array:
    """Returns the [..., V] logits. Those of the model's own end token go to EOS."""
    x = _llama.rms_norm(output, self._frozen["norm"], self.base.sizes.epsilon)
    logits = _llama.frozen_matmul(x, _llama.from_bits(self._frozen["head"]))
    end = self.base.tokens.end - NUM_SPECIAL
    special = jnp.where(jnp.arange(NUM_SPECIAL) == EOS, logits[..., end, None], _NEVER)
    others = jnp.where(jnp.arange(logits.shape[-1]) == end, _NEVER, logits)
    return jnp.concatenate([special, others], axis=-1)

  @nn.nowrap
  def rows(self, words: Array, focus: Array | None) -> Array:
    """Lays out the [..., K, S] tokens that follow a prefix, with PAD among them.

    A caption with a focus has a closing of its own, after that focus.

    Args:
      words: [..., K, T] BOS, the tokens that have a successor, then PAD.
      focus: [..., K or 1, F] all PAD for a caption without one.
    """
    if focus is None:
      return words
    focus = jnp.broadcast_to(focus, (*words.shape[:-1], focus.shape[-1]))
    has_focus = (focus != PAD).any(axis=-1, keepdims=True)
    closing = jnp.where(has_focus, jnp.array(self._prompt.closing[:-1]), PAD)
    return jnp.concatenate([focus, closing, words], axis=-1)

  def read(
    self, memory: Prefix, rows: Array, has_focus: Array, size: int
  ) -> tuple[Array, Array, KeysAndValues]:
    """Reads [K, S] `rows` in one pass, packed end to end behind their shared prefix.

    Each row sees the prefix and itself, and its positions go on from the prefix's.

    Args:
      memory: from `encode`.
      rows: from `rows`.
      has_focus: [K] true for a row that has its own closing.
      size: N, which is at least the number of tokens that are not PAD.

    Returns:
      The [N] places of the packed tokens in the flattened `rows`, their [N, D] outputs
      for `readout`, and their [L, G, N, C] keys and values.
    """
    is_real = rows != PAD
    places = jnp.argsort(~is_real.ravel())[:size]
    row = places // rows.shape[1]
    starts = (memory.length - has_focus * (len(self._prompt.closing) - 1))[row]
    positions = starts + is_real.cumsum(axis=1).ravel()[places] - 1
    sees_prefix = _first(starts[:, None], memory.cache)
    sees_row = (row[:, None] == row) & np.tri(size, dtype=bool)

    def attend(queries: Array, new: KeysAndValues, prefix: KeysAndValues) -> PyTree:
      return _llama.attention(queries, [(prefix, sees_prefix), (new, sees_row)])[0], new

    embedded = self.embed(rows.ravel()[places])
    return places, *self._run(embedded, positions, attend, memory.cache)

  def focused(self, memory: Prefix, focus: Array) -> Prefix:
    """Returns the prefix of a prompt that also has this [F] focus, if it is not PAD."""
    rows, has_focus = self.rows(jnp.zeros((1, 0), int), focus[None]), focus.any()
    *_, new = self.read(memory, rows, has_focus[None], rows.size)
    start = memory.length - has_focus * (len(self._prompt.closing) - 1)

    def append(old: Array, x: Array) -> Array:
      room = jnp.concatenate([old, jnp.zeros_like(x)], axis=2)
      return jax.lax.dynamic_update_slice_in_dim(room, x, start, axis=2)

    cache = jax.tree.map(append, memory.cache, new)
    return Prefix(cache, start + (rows != PAD).sum(), memory.regions)

  @nn.nowrap
  def allowed(self, tokens: Array, t: Array, min_length: int) -> Array:
    """Marks the [..., V] tokens that a search may add at time t to [..., T] tokens."""
    code, ids = self.base.tokens, jnp.arange(len(self.base.tokens))
    allowed = jnp.ones(len(ids), bool)
    if first := [code.encode(word)[0] for word in self.first_words.split()]:
      allowed = (t > 0) | jnp.isin(ids, jnp.array(first))
    if self.one_sentence:
      stops, short = (jnp.array(x, int) for x in (code.full_stops, code.abbreviations))
      # This marks the places where a full stop would end the sentence.
      is_final = ~jnp.isin(jnp.roll(tokens, 1, axis=-1), short)
      is_early = (t + 1 < min_length) & is_final[..., t, None]
      allowed &= ~(is_early & jnp.isin(ids, stops))
      has_stopped = (jnp.isin(tokens, stops) & is_final).any(axis=-1, keepdims=True)
      allowed = jnp.where(has_stopped, ids == EOS, allowed)
    return allowed


def _first(count: Array, cache: KeysAndValues) -> Array:
  """Marks the first `count` of the tokens that a cache has room for."""
  return jnp.arange(cache.keys.shape[-2]) < count
