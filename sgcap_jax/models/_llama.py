"""The layers of a Llama decoder (Touvron et al. 2023), with LoRA (Hu et al. 2022).

Axis letters: L layers, N tokens, D the width, G key heads, Q query heads for each key
head, C the width of a head, and R the adapter's rank. A layer's frozen matrices may be
in bfloat16. Their matmuls then are too, and all else stays in float32. They are held as
their uint16 bits, since on a CPU, XLA widens all of a bfloat16 array to slice it.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from sgcap_jax._pytrees import Params, PyTree

# Matrices that read the same input are joined. The values are their PyTorch names.
MATRICES = {
  "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
  "out": ("self_attn.o_proj",),
  "gate_up": ("mlp.gate_proj", "mlp.up_proj"),
  "down": ("mlp.down_proj",),
}
_NORMS = {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
TORCH_PREFIX = "model.text_model"
_HIDDEN = -1e30  # This is the attention logit of a token that may not be seen.


@dataclasses.dataclass(frozen=True)
class Sizes:
  """A decoder's sizes, as the `text_config` of its `config.json` gives them."""

  layers: int
  width: int
  mlp_width: int
  heads: int
  key_heads: int
  head_width: int
  rope_base: float
  epsilon: float

  @classmethod
  def read(cls, settings: Mapping[str, PyTree]) -> "Sizes":
    """Reads a Llama's config. What it leaves out has the default of `transformers`."""
    rope = settings.get("rope_parameters") or settings.get("rope_scaling") or {}
    if (kind := rope.get("rope_type", rope.get("type", "default"))) != "default":
      raise ValueError(f"its rope_type is {kind}")
    if (kind := settings.get("model_type", "llama")) != "llama":
      raise ValueError(f"its language model is a {kind}")
    width = settings.get("hidden_size", 4096)
    heads = settings.get("num_attention_heads", 32)
    return cls(
      layers=settings.get("num_hidden_layers", 32),
      width=width,
      mlp_width=settings.get("intermediate_size", 11008),
      heads=heads,
      key_heads=settings.get("num_key_value_heads") or heads,
      head_width=settings.get("head_dim") or width // heads,
      rope_base=float(rope.get("rope_theta") or settings.get("rope_theta", 10000)),
      epsilon=settings.get("rms_norm_eps", 1e-6),
    )

  def shapes(self) -> dict[str, tuple[int, int]]:
    """Returns the (inputs, outputs) of a layer's seven matrices, by PyTorch's names."""
    queries, keys = self.heads * self.head_width, self.key_heads * self.head_width
    width, mlp = self.width, self.mlp_width
    shapes = [(width, queries), (width, keys), (width, keys), (queries, width)]
    shapes += [(width, mlp), (width, mlp), (mlp, width)]
    names = (name for joined in MATRICES.values() for name in joined)
    return dict(zip(names, shapes, strict=True))


class KeysAndValues(NamedTuple):
  keys: Array  # [..., G, N, C] already rotated to their positions
  values: Array  # [..., G, N, C]


# Maps a layer's [G, Q, N, C] queries, its new keys and values, and its share of the
# context, to its [G, Q, N, C] results and anything else that is to be kept.
Attend = Callable[[Array, KeysAndValues, PyTree], tuple[Array, PyTree]]


def run_layers(
  sizes: Sizes,
  layers: Params,
  adapter: Params,
  x: Array,
  positions: Array,
  attend: Attend,
  context: PyTree = None,
) -> tuple[Array, PyTree]:
  """Runs [N, D] tokens through all the layers.

    h = x + Attention(RMSNorm(x)) W_o,  y = h + (SiLU(h' W_gate) * h' W_up) W_down

  Here h' is RMSNorm(h), and each W stands for the frozen W plus the adapter's A B.

  Args:
    sizes: the decoder's.
    layers: the frozen weights, each with a leading axis L.
    adapter: from `joined`, or empty.
    x: the tokens' embeddings.
    positions: [N] their places in the text.
    attend: computes a layer's attention.
    context: arrays with a leading axis L, of which `attend` gets each layer's share.

  Returns:
    The [N, D] outputs before the last norm, and what `attend` kept of each layer.
  """
  half = sizes.head_width // 2
  angles = positions[:, None] * sizes.rope_base ** -(jnp.arange(half) / half)
  cosines, sines = jnp.cos(angles), jnp.sin(angles)

  def rotate(x: Array) -> Array:  # RoPE (Su et al. 2021, eq. 34), on the two halves.
    a, b = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cosines - b * sines, b * cosines + a * sines], -1)

  def layer(x: Array, inputs: PyTree) -> tuple[Array, PyTree]:
    weights, low_rank, shared = inputs

    def dense(name: str, x: Array) -> Array:
      y = frozen_matmul(x, from_bits(weights[name]))
      return y + x @ low_rank[name][0] @ low_rank[name][1] if low_rank else y

    qkv = dense("qkv", rms_norm(x, weights["attention_norm"], sizes.epsilon))
    by_head = qkv.reshape(len(x), -1, sizes.head_width).swapaxes(0, 1)
    queries, keys, values = jnp.split(
      by_head, np.cumsum([sizes.heads, sizes.key_heads])
    )
    queries = rotate(queries).reshape(sizes.key_heads, -1, *queries.shape[1:])
    results, kept = attend(queries, KeysAndValues(rotate(keys), values), shared)
    x += dense("out", jnp.moveaxis(results, 2, 0).reshape(len(x), -1))
    gate_up = dense("gate_up", rms_norm(x, weights["mlp_norm"], sizes.epsilon))
    gate, up = jnp.split(gate_up, 2, axis=-1)
    return x + dense("down", jax.nn.silu(gate) * up), kept

  # The backward pass keeps the dense layers' results, and computes the rest again.
  policy = jax.checkpoint_policies.dots_with_no_batch_dims_saveable
  body = jax.checkpoint(layer, policy=policy, prevent_cse=False)
  return jax.lax.scan(body, x, (layers, adapter, context))


def from_bits(matrix: Array) -> Array:
  return matrix.view(jnp.bfloat16) if matrix.dtype == jnp.uint16 else matrix


def _matmul(x: Array, matrix: Array) -> Array:
  """Multiplies [..., I] by an [I, O] matrix in its type, and sums in float32."""
  return jnp.dot(x.astype(matrix.dtype), matrix, preferred_element_type=jnp.float32)


# JAX's own gradient would widen the matrix, and so lose the speed of bfloat16.
frozen_matmul = jax.custom_vjp(_matmul)
frozen_matmul.defvjp(
  lambda x, matrix: (_matmul(x, matrix), matrix),
  lambda matrix, gradient: (_matmul(gradient, matrix.T), None),
)


def rms_norm(x: Array, scale: Array, epsilon: float) -> Array:
  """Returns x / RMS(x) * scale (Zhang and Sennrich 2019, eq. 4)."""
  return x * jax.lax.rsqrt(jnp.mean(x**2, axis=-1, keepdims=True) + epsilon) * scale


def attention(
  queries: Array, parts: Sequence[tuple[KeysAndValues, Array]]
) -> tuple[Array, Array]:
  """Attends to several runs of tokens as to one, without copying them together.

  Args:
    queries: [G, Q, N, C].
    parts: each run's [G, S, C] keys and values, and the [N, S] mask of what is seen.

  Returns:
    The [G, Q, N, C] results, and the [G, Q, N, S] weights of the first run.
  """
  queries *= queries.shape[-1] ** -0.5
  logits = [
    jnp.where(mask, jnp.einsum("gqnc,gsc->gqns", queries, x.keys), _HIDDEN)
    for x, mask in parts
  ]
  most = jnp.max(jnp.stack([x.max(axis=-1, keepdims=True) for x in logits]), axis=0)
  weights = [jnp.exp(x - jax.lax.stop_gradient(most)) for x in logits]
  total = sum(x.sum(axis=-1, keepdims=True) for x in weights)
  pairs = zip(weights, parts, strict=True)
  results = sum(jnp.einsum("gqns,gsc->gqnc", w, x.values) for w, (x, _) in pairs)
  return jnp.divide(results, total), weights[0] / total


def joined(adapter: Params, scale: float) -> Params:
  """Joins each group of `MATRICES`' [L, I, R] `a` and [L, R, O] `b` into one pair."""
  return {
    name: (
      scale * jnp.concatenate([adapter[x]["a"] for x in names], axis=-1),
      jax.vmap(jax.scipy.linalg.block_diag)(*(adapter[x]["b"] for x in names)),
    )
    for name, names in MATRICES.items()
    if adapter
  }


def merged(layers: Params, adapter: Params) -> Params:
  """Adds a LoRA adapter to the frozen matrices: W + A B (Hu et al. 2022, eq. 3).

  `adapter` is in the form that the function `joined` returns.
  """

  def add(matrices: tuple[Array, Array, Array]) -> Array:
    bits, a, b = matrices
    total = (frozen := from_bits(bits)) + jnp.dot(a, b, precision="highest")
    return total.astype(frozen.dtype).view(bits.dtype)

  return layers | {x: jax.lax.map(add, (layers[x], *adapter[x])) for x in adapter}


def from_torch(
  tensors: Mapping[str, np.ndarray], sizes: Sizes, dtype: DTypeLike
) -> Params:
  """Converts the decoder in a SmolVLM's state dict, with its matrices in `dtype`."""
  shapes = sizes.shapes()

  def stacked(name: str, dtype: DTypeLike) -> np.ndarray:
    paths = (f"{TORCH_PREFIX}.layers.{i}.{name}.weight" for i in range(sizes.layers))
    weights = np.stack([tensors[path].astype(dtype).T for path in paths])
    if weights.shape[1:] != shapes.get(name, (sizes.width,)):
      raise ValueError(f"its {name} does not have the shape that config.json gives")
    return weights

  def as_held(matrix: np.ndarray) -> np.ndarray:
    bits = np.uint16 if matrix.dtype == jnp.bfloat16 else matrix.dtype
    return np.ascontiguousarray(matrix).view(bits)

  layers = {name: stacked(x, np.float32) for name, x in _NORMS.items()}
  for name, names in MATRICES.items():
    matrices = np.concatenate([stacked(x, dtype) for x in names], axis=-1)
    layers[name] = as_held(matrices)
  embedding = tensors[f"{TORCH_PREFIX}.embed_tokens.weight"].astype(dtype)
  head = tensors.get("lm_head.weight", embedding)
  return {
    "embedding": as_held(embedding),
    "layers": layers,
    "norm": tensors[f"{TORCH_PREFIX}.norm.weight"],
    "head": as_held(head.astype(dtype).T),
  }
