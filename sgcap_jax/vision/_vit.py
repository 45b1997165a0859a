"""The Vision Transformer (Dosovitskiy et al. 2021), with `transformers`' weights."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array
from PIL import Image

from sgcap_jax._pytrees import Params
from sgcap_jax.vision._blocks import (
  ACTIVATIONS,
  CLIP_LAYERS,
  Blocks,
  dense,
  torch_blocks,
  torch_dense,
  torch_norm,
)
from sgcap_jax.vision._maps import IMAGENET_MEAN, IMAGENET_STD, Maps
from sgcap_jax.vision._weights import StateDict

_CELL = 32  # pixels along the side of a grid cell, as for a ResNet


class ViT(nn.Module):
  """The Vision Transformer of SigLIP, CLIP, DINOv2 and plain ViT.

  It follows Dosovitskiy et al. 2021, eqs. 1-4. `load_backbone` gives one with
  pretrained weights. The defaults are those of SigLIP's base model.

  Attributes:
    width: D, the width of the tokens.
    depth: the number of blocks.
    heads: how many each attention has.
    mlp_width: the width of each block's hidden layer.
    patch: pixels along the side of a patch.
    trained_side: patches along the side of the images that it was trained on. For
      others, the position embeddings are interpolated.
    activation: `gelu`, `gelu_pytorch_tanh` or `quick_gelu`.
    epsilon: what the layer norms add to the variance.
    mean: each colour's mean in [0, 1], which is subtracted from the pixels.
    std: each colour's standard deviation, which the pixels are then divided by.
    class_token: whether the pooled vector is a class token's. Otherwise it comes from
      SigLIP's attention pooling.
    clip_norms: as in CLIP, a layer norm comes before the blocks, and the one after them
      is for the class token alone.
    norm_patches: with `clip_norms`, the last norm is for the patches too (OWL-ViT).
    pooling_head: without a class token, whether it has SigLIP's attention pooling. If
      not, it gives no pooled vector (SmolVLM).
  """

  width: int = 768
  depth: int = 12
  heads: int = 12
  mlp_width: int = 3072
  patch: int = 16
  trained_side: int = 14
  activation: str = "gelu_pytorch_tanh"
  epsilon: float = 1e-6
  mean: tuple[float, ...] = (0.5, 0.5, 0.5)
  std: tuple[float, ...] = (0.5, 0.5, 0.5)
  class_token: bool = False
  clip_norms: bool = False
  norm_patches: bool = False
  pooling_head: bool = True

  @nn.compact
  def __call__(self, pixels: Array) -> Maps:
    """Maps [B, H, W, 3] pixels in [0, 1] to the last layer's tokens.

    Returns:
      `fine` has a token for each patch, `last` their means in cells of about 32 pixels,
      and `pooled` the [B, D] vector of the whole image.
    """
    rows, columns = (side // self.patch for side in pixels.shape[1:3])
    x = self._embed(pixels, rows, columns)
    blocks = Blocks(
      self.depth, self.heads, self.mlp_width, self.activation, self.epsilon
    )
    x = blocks(self, blocks.norm("first_norm", x) if self.clip_norms else x)
    normed = blocks.norm("last_norm", x)
    pooled = normed[:, 0] if self.class_token else None
    if self.pooling_head and not self.class_token:
      pooled = self._pool(blocks, normed)
    is_raw = self.clip_norms and not self.norm_patches
    tokens = (x if is_raw else normed)[:, -rows * columns :]
    fine = tokens.reshape(-1, rows, columns, self.width)
    merged = max(1, round(_CELL / self.patch))
    cells = max(1, rows // merged), max(1, columns // merged)
    last = _resample(fine, _area_weights, *cells)
    return Maps(fine, last, pooled)

  def _embed(self, pixels: Array, rows: int, columns: int) -> Array:
    """Returns the [B, tokens, D] patches and their positions, after any class token."""
    patch, side, zeros = self.patch, self.trained_side, nn.initializers.zeros
    x = pixels[:, : rows * patch, : columns * patch]
    x = (x - np.array(self.mean, np.float32)) / np.array(self.std, np.float32)
    x = x.reshape(-1, rows, patch, columns, patch, 3).swapaxes(2, 3)
    x = dense("patches", self.width, x.reshape(-1, rows * columns, 3 * patch**2))
    positions = self.param("positions", zeros, (side, side, self.width))
    x += _resample(positions, _bicubic_weights, rows, columns).reshape(-1, self.width)
    if not self.class_token:
      return x
    token = self.param("token", zeros, (self.width,))
    return jnp.concatenate([jnp.tile(token, (x.shape[0], 1, 1)), x], axis=1)

  def _pool(self, blocks: Blocks, tokens: Array) -> Array:
    """Pools tokens by multi-head attention with a learned query (Zhai et al. 2022)."""
    query = self.param("head.query", nn.initializers.zeros, (self.width,))
    keys, values = jnp.split(dense("head.kv", 2 * self.width, tokens), 2, axis=-1)
    x = blocks.attend(jnp.tile(query, (tokens.shape[0], 1, 1)), keys, values)
    x = dense("head.out", self.width, x)
    return (x + blocks.mlp("head", x))[:, 0]


def squash(
  image: Image.Image, side: int, patch: int, resample: Image.Resampling
) -> np.ndarray:
  """Resizes an image to the square of whole patches that is nearest to `side`."""
  side = patch * max(1, round(side / patch))
  return np.asarray(image.resize((side, side), resample))


def _resample(
  x: Array, weights: Callable[[int, int], np.ndarray], rows: int, columns: int
) -> Array:
  """Resizes a [..., H, W, D] map by the [new, old] `weights` of each axis."""
  if x.shape[-3:-1] == (rows, columns):
    return x
  down, across = weights(x.shape[-3], rows), weights(x.shape[-2], columns)
  return jnp.einsum("rh,cw,...hwd->...rcd", down, across, x)


def _area_weights(old: int, new: int) -> np.ndarray:
  """Returns the share of each new cell that each old one covers."""
  edges = np.arange(new + 1)[:, None] * old / new
  covered = np.clip(edges - np.arange(old), 0, 1)
  return (np.diff(covered, axis=0) * new / old).astype(np.float32)


@functools.cache
def _bicubic_weights(old: int, new: int) -> np.ndarray:
  """Returns PyTorch's bicubic weights. Its a is -0.75, where `jax.image` has -0.5."""
  a = -0.75
  centres = (np.arange(new) + 0.5) * old / new - 0.5
  taps = np.floor(centres)[:, None] + np.arange(-1, 3)
  d = np.abs(centres[:, None] - taps)
  near, far = ((a + 2) * d - (a + 3)) * d**2 + 1, a * (((d - 5) * d + 8) * d - 4)
  is_tap = np.clip(taps, 0, old - 1)[..., None] == np.arange(old)
  return (np.where(d <= 1, near, far)[..., None] * is_tap).sum(1).astype(np.float32)


Settings = Mapping[str, Any]  # the contents of a JSON file
FILES = ("config.json", "preprocessor_config.json")
# The names of an image tower's tensors start with one of these.
_PREFIXES = (
  *("vision_model.", "owlvit.vision_model.", "model.vision_model."),
  *("vit.", "dinov2.", ""),
)


class _ModelType(NamedTuple):
  """The tensors' names in one `model_type`, and the defaults of its settings."""

  blocks: str
  layers: tuple[str, ...]  # norm1, query, key, value, out, norm2, fc1 and fc2
  last_norm: str
  activation: str
  epsilon: float
  pixels: Settings | None  # the default preprocessing; None if it varies among models


def _pixels(mean: object, std: object) -> Settings:
  return {"image_mean": mean, "image_std": std, "resample": Image.Resampling.BICUBIC}


_ATTENTION = (
  *(f"attention.attention.{role}" for role in ("query", "key", "value")),
  "attention.output.dense",
)
_DINO = ("norm1", *_ATTENTION, "norm2", "mlp.fc1", "mlp.fc2")
_VIT = (
  *("layernorm_before", *_ATTENTION),
  *("layernorm_after", "intermediate.dense", "output.dense"),
)
_HALVES = _pixels(0.5, 0.5)
_IMAGENET = _pixels(IMAGENET_MEAN, IMAGENET_STD)
_OPENAI = _pixels(
  (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
)
_SIGLIP = _ModelType(
  "encoder.layers", CLIP_LAYERS, "post_layernorm", "gelu_pytorch_tanh", 1e-6, _HALVES
)
SMOLVLM_TYPES = ("idefics3", "smolvlm")
_MODEL_TYPES = {
  "siglip": _SIGLIP,
  **dict.fromkeys(SMOLVLM_TYPES, _SIGLIP._replace(pixels=None)),
  "clip": _ModelType(
    "encoder.layers", CLIP_LAYERS, "post_layernorm", "quick_gelu", 1e-5, _OPENAI
  ),
  "owlvit": _ModelType(
    "encoder.layers", CLIP_LAYERS, "post_layernorm", "quick_gelu", 1e-5, _OPENAI
  ),
  "dinov2": _ModelType("encoder.layer", _DINO, "layernorm", "gelu", 1e-6, _IMAGENET),
  "vit": _ModelType("encoder.layer", _VIT, "layernorm", "gelu", 1e-12, None),
}
_DEFAULT_HEADS = 12
_PATCHES = ("embeddings.patch_embedding", "embeddings.patch_embeddings.projection")
MARKERS = tuple(f"{prefix}{name}.weight" for prefix in _PREFIXES for name in _PATCHES)


def from_torch(
  tensors: StateDict, model: Settings | None, preprocessor: Settings | None
) -> tuple[ViT, Params, Image.Resampling]:
  """Converts the image tower of a `transformers` model, given its two `FILES`.

  Returns:
    The network, its parameters, and the filter that resizes its photographs.
  """
  if model is None:
    raise ValueError(f"there is no {FILES[0]} beside it")
  model_type = str(model.get("model_type"))
  if not (kind := _MODEL_TYPES.get(model_type.removesuffix("_vision_model"))):
    raise ValueError(f"its model_type is {model_type}")
  if preprocessor is None and kind.pixels is None:
    raise ValueError(f"there is no {FILES[1]} beside it, to say how it scales colours")
  settings = {**model, **(model.get("vision_config") or {})}
  if (activation := settings.get("hidden_act", kind.activation)) not in ACTIVATIONS:
    raise ValueError(f"its hidden_act is {activation}")
  marker = next(name for name in MARKERS if name in tensors)
  tower = marker.partition("embeddings.")[0]  # the prefix of the image tower's tensors
  params = _embeddings(tensors, tower, marker.removesuffix(".weight"))
  params["last_norm"] = torch_norm(tensors, tower + kind.last_norm)
  blocks, depth = torch_blocks(tensors, tower + kind.blocks, kind.layers)
  params |= blocks
  if "token" not in params and model_type not in SMOLVLM_TYPES:
    params |= _head(tensors, f"{tower}head.")
  for first_norm in ("pre_layernorm", "pre_layrnorm"):  # The typo is CLIP's.
    if f"{tower}{first_norm}.weight" in tensors:
      params["first_norm"] = torch_norm(tensors, tower + first_norm)

  width, mlp_width = params["block0.fc1"]["kernel"].shape
  default = kind.pixels or {**_HALVES, "resample": Image.Resampling.BILINEAR}
  mean, std, resample = _preprocessing({**default, **(preprocessor or {})})
  module = ViT(
    width=width,
    depth=depth,
    heads=settings.get("num_attention_heads", _DEFAULT_HEADS),
    mlp_width=mlp_width,
    patch=math.isqrt(len(params["patches"]["kernel"]) // 3),
    trained_side=len(params["positions"]),
    activation=activation,
    epsilon=settings.get("layer_norm_eps", kind.epsilon),
    mean=mean,
    std=std,
    class_token="token" in params,
    clip_norms="first_norm" in params,
    norm_patches=model_type == "owlvit",
    pooling_head=model_type not in SMOLVLM_TYPES,
  )
  return module, params, resample


def _preprocessing(
  settings: Settings,
) -> tuple[tuple[float, ...], tuple[float, ...], Image.Resampling]:
  """Returns the mean and std for pixels in [0, 1], and the filter that resizes them."""
  scale = settings.get("rescale_factor", 1 / 255) * 255
  scale = scale if settings.get("do_rescale", True) else 255
  statistics = settings["image_mean"], settings["image_std"]
  mean, std = (
    tuple((np.broadcast_to(x, 3) / scale).tolist())
    for x in (statistics if settings.get("do_normalize", True) else (0, 1))
  )
  return mean, std, Image.Resampling(settings["resample"])


def _embeddings(tensors: StateDict, prefix: str, patch_layer: str) -> Params:
  """Converts the patch and position embeddings, and a class token plus its position."""

  def find(*names: str) -> list[np.ndarray]:
    paths = (f"{prefix}embeddings.{name}" for name in names)
    return [tensors[path] for path in paths if path in tensors]

  patches = torch_dense(tensors, patch_layer)
  params, width = {"patches": patches}, len(patches["bias"])
  table, *_ = find("position_embedding.weight", "position_embeddings")
  positions = table.reshape(-1, width)
  if tokens := find("class_embedding", "cls_token"):
    params["token"] = tokens[0].ravel() + positions[0]
    positions = positions[1:]
  side = math.isqrt(len(positions))
  return params | {"positions": positions.reshape(side, side, width)}


def _head(tensors: StateDict, prefix: str) -> Params:
  """Converts SigLIP's pooling head. Its query never changes, so is projected here."""
  probe = tensors[f"{prefix}probe"].ravel()
  weight, bias = (tensors[f"{prefix}attention.in_proj_{x}"] for x in ("weight", "bias"))
  width = len(probe)
  return {
    "head.query": weight[:width] @ probe + bias[:width],
    "head.kv": {"kernel": weight[width:].T, "bias": bias[width:]},
    "head.out": torch_dense(tensors, f"{prefix}attention.out_proj"),
    "head.norm2": torch_norm(tensors, f"{prefix}layernorm"),
    "head.fc1": torch_dense(tensors, f"{prefix}mlp.fc1"),
    "head.fc2": torch_dense(tensors, f"{prefix}mlp.fc2"),
  }
