"""The Transformer blocks of image and text towers, and their PyTorch weights."""

import functools
from collections.abc import Callable
from typing import NamedTuple, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sgcap_jax._pytrees import Params
from sgcap_jax.vision._weights import StateDict

# The keys are the values of `hidden_act` in a Hugging Face config.
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
  "gelu": lambda x: x * (0.5 + 0.5 * jax.lax.erf(x * 0.5**0.5)),
  "gelu_new": nn.gelu,
  "gelu_pytorch_tanh": nn.gelu,
  "quick_gelu": lambda x: x * nn.sigmoid(1.702 * x),
}
_LANES = 32
_LAYERS = ("norm1", "qkv", "out", "norm2", "fc1", "fc2")
# These are the names of a block's layers in CLIP, SigLIP and OWL-ViT.
CLIP_LAYERS = (
  "layer_norm1",
  *(f"self_attn.{role}_proj" for role in ("q", "k", "v", "out")),
  *("layer_norm2", "mlp.fc1", "mlp.fc2"),
)


class Blocks(NamedTuple):
  """A stack of pre-norm Transformer blocks (Dosovitskiy et al. 2021, eqs. 2-3).

  Its methods add their layers to the compact Flax module that calls them.
  """

  depth: int
  heads: int
  mlp_width: int
  activation: str
  epsilon: float

  def __call__(self, parent: nn.Module, x: Array, causal: bool = False) -> Array:
    """Maps [B, N, D] tokens to new ones. A `causal` token sees no later token."""
    block = _Block(self, causal, parent=None)
    for number in range(self.depth):
      names = {f"block.{layer}": f"block{number}.{layer}" for layer in _LAYERS}
      if parent.is_initializing():
        for layer, value in _init(block, parent.make_rng("params"), x).items():
          parent.put_variable("params", names[layer], value)
      params: Params = {
        k: parent.get_variable("params", name) for k, name in names.items()
      }
      x = _apply(block, params, x)
    return x

  def norm(self, name: str, x: Array) -> Array:
    return nn.LayerNorm(self.epsilon, use_fast_variance=False, name=name)(x)

  def mlp(self, name: str, x: Array) -> Array:
    hidden = dense(f"{name}.fc1", self.mlp_width, self.norm(f"{name}.norm2", x))
    return dense(f"{name}.fc2", x.shape[-1], ACTIVATIONS[self.activation](hidden))

  def attend(
    self, queries: Array, keys: Array, values: Array, causal: bool = False
  ) -> Array:
    """Attends with [B, Q, D] queries to [B, N, D] keys and values, head by head."""
    q, k, v = (
      x.reshape(*x.shape[:2], self.heads, -1).swapaxes(1, 2)
      for x in (queries, keys, values)
    )
    logits = q * q.shape[-1] ** -0.5 @ k.swapaxes(2, 3)
    if causal:
      logits = jnp.where(np.tri(q.shape[2], dtype=bool), logits, -jnp.inf)
    weights = jax.lax.platform_dependent(
      logits, cpu=_softmax_in_lanes, default=nn.softmax
    )
    return (weights @ v).swapaxes(1, 2).reshape(queries.shape)


def _softmax_in_lanes(logits: Array) -> Array:
  """Computes `nn.softmax`, several times as fast on a CPU.

  There XLA reduces a row one number at a time. So the row is first cut into pieces,
  which are combined elementwise, in vector registers.
  """

  def reduced(
    x: Array, combine: Callable[[Array, Array], Array], reduce: Callable[..., Array]
  ) -> Array:
    *pieces, rest = jnp.split(x, np.arange(_LANES, x.shape[-1], _LANES), axis=-1)
    parts = [functools.reduce(combine, pieces), rest] if pieces else [rest]
    totals = (reduce(part, axis=-1, keepdims=True) for part in parts)
    return functools.reduce(combine, totals)

  largest = jax.lax.stop_gradient(reduced(logits, jnp.maximum, jnp.max))
  powers = jnp.exp(logits - largest)
  return powers / reduced(powers, jnp.add, jnp.sum)


class _Block(nn.Module):
  """One block of a stack. It is traced once, however deep the stack is."""

  stack: Blocks
  causal: bool

  @nn.compact
  def __call__(self, x: Array) -> Array:
    stack, width = self.stack, x.shape[-1]
    qkv = dense("block.qkv", 3 * width, stack.norm("block.norm1", x))
    queries, keys, values = jnp.split(qkv, 3, axis=-1)
    x += dense("block.out", width, stack.attend(queries, keys, values, self.causal))
    return x + stack.mlp("block", x)


# These are inlined, so that `autocast` finds their matmuls.
@functools.partial(jax.jit, static_argnums=0, inline=True)
def _init(block: _Block, key: Array, x: Array) -> Params:
  return block.init(key, x)["params"]


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _apply(block: _Block, params: Params, x: Array) -> Array:
  return cast(Array, block.apply({"params": params}, x))


def dense(name: str, width: int, x: Array) -> Array:
  """Applies a dense layer as one plain matmul, whatever the leading axes."""
  y = nn.Dense(width, name=name)(x.reshape(-1, x.shape[-1]))
  return y.reshape(*x.shape[:-1], width)


def torch_norm(tensors: StateDict, name: str) -> Params:
  return {"scale": tensors[f"{name}.weight"], "bias": tensors[f"{name}.bias"]}


def torch_dense(tensors: StateDict, *names: str) -> Params:
  """Joins the named layers into one dense layer, with their outputs side by side.

  A convolution becomes a dense layer on a flattened patch with its channels last.
  """
  kernels, biases = [], []
  for name in names:
    weight = tensors[f"{name}.weight"]
    kernels.append(np.moveaxis(weight, 1, -1).reshape(len(weight), -1).T)
    biases.append(tensors.get(f"{name}.bias", 0 * kernels[-1][0]))
  kernel = np.hstack(kernels) if len(kernels) > 1 else kernels[0]  # Joining copies.
  return {"kernel": kernel, "bias": np.hstack(biases)}


def torch_blocks(
  tensors: StateDict, prefix: str, layers: tuple[str, ...]
) -> tuple[Params, int]:
  """Converts the blocks numbered under `prefix`, and counts them.

  `layers` has PyTorch's names for norm1, query, key, value, out, norm2, fc1 and fc2.
  """
  params: dict[str, Params] = {}
  depth = 0
  while f"{prefix}.{depth}.{layers[0]}.weight" in tensors:
    block = _torch_block(tensors, f"{prefix}.{depth}.", layers)
    params |= {f"block{depth}.{name}": x for name, x in block.items()}
    depth += 1
  return params, depth


def _torch_block(tensors: StateDict, prefix: str, layers: tuple[str, ...]) -> Params:
  """Converts one block, folding DINOv2's LayerScale into the layer before it."""
  norm1, query, key, value, out, norm2, fc1, fc2 = (prefix + x for x in layers)
  params = {
    "norm1": torch_norm(tensors, norm1),
    "qkv": torch_dense(tensors, query, key, value),
    "out": torch_dense(tensors, out),
    "norm2": torch_norm(tensors, norm2),
    "fc1": torch_dense(tensors, fc1),
    "fc2": torch_dense(tensors, fc2),
  }
  for name, scale in (("out", "layer_scale1.lambda1"), ("fc2", "layer_scale2.lambda1")):
    if (factor := tensors.get(prefix + scale)) is not None:
      params[name] = {role: x * factor for role, x in params[name].items()}
  return params
