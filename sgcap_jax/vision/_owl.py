"""OWL-ViT (Minderer et al. 2022), a detector of whatever a text names.

Its image tower never sees the queries. So a photograph's box embeddings can be stored,
and scored against any queries later.
"""

import functools
import math
import os
from collections.abc import Sequence
from typing import NamedTuple, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from etils.epath import Path
from flax import struct
from jax import Array
from PIL import Image

from sgcap_jax import _boxes
from sgcap_jax._errors import UserError
from sgcap_jax._pytrees import Params
from sgcap_jax._runtime import storage
from sgcap_jax.vision import _blocks, _vit, _weights
from sgcap_jax.vision._blocks import Blocks, dense, torch_dense, torch_norm
from sgcap_jax.vision._weights import StateDict

PUBLISHED = "google/owlvit-base-patch32"
FILES = (*_vit.FILES, "vocab.json", "merges.txt")
_EXPECTED = f"an OWL-ViT in the layout of {PUBLISHED}"
_TEXT = "owlvit.text_model."
_START, _END = "<|startoftext|>", "<|endoftext|>"
# CLIP splits a text into contractions, words, single digits and runs of other signs.
_PIECES = r"'s|'t|'re|'ve|'m|'ll|'d|[\p{L}]+|[\p{N}]|[^\s\p{L}\p{N}]+"
_TEXTS_AT_ONCE, _FEW_TEXTS = 64, 8
KEPT = 100  # This is the number of an image's likeliest boxes that are stored.
_TYPICAL_COSINE = 0.1
# These were fitted to the boxes at 768 pixels, from those at 384, 448 and 512.
_CENTRE_BIAS, _SIZE_BIAS = 0.38, 0.33


class OwlBoxes(NamedTuple):
  """OWL-ViT's boxes in an image, before any query. There is one for each patch.

  Attributes:
    boxes: [..., N, 4] as fractions of the image, not clipped.
    embeddings: [..., N, E] unit vectors, in the space of the queries.
    shifts: [..., N] what each box adds to its cosine with a query.
    scales: [..., N] what each box then multiplies that by.
  """

  boxes: Array
  embeddings: Array
  shifts: Array
  scales: Array

  def logits(self, queries: Array | np.ndarray) -> Array:
    """Scores how well each box matches each of [Q, E] queries: [..., N, Q] logits."""
    cosines = self.embeddings @ queries.T
    return (cosines + self.shifts[..., None]) * self.scales[..., None]

  def best(self, trained_side: int) -> "OwlBoxes":
    """Keeps one square image's `KEPT` likeliest boxes, best first, and clips them.

    No query is known yet, so a box is ranked by its logit for a typical cosine. With
    fewer patches along a side than the `trained_side`, the box head gives boxes that
    are too large, and too far right and down. That is corrected here.
    """
    order = jnp.argsort(-(_TYPICAL_COSINE + self.shifts) * self.scales)[:KEPT]
    boxes, side = self.boxes[order], math.isqrt(len(self.boxes))
    if side < trained_side:
      centres, sides = _boxes.centres_and_sides(boxes)
      centres -= _CENTRE_BIAS * (1 / side - 1 / trained_side)
      odds = (side / trained_side) ** _SIZE_BIAS  # A side is a sigmoid, so has odds.
      boxes = _boxes.from_centres(centres, odds * sides / (1 + (odds - 1) * sides))
    return OwlBoxes(boxes.clip(0, 1), *(x[order] for x in self[1:]))


class OwlImageTower(nn.Module):
  """A ViT with box and class heads on each patch (Minderer et al. 2022, sec. 3.1)."""

  vit: _vit.ViT
  query_width: int

  @nn.compact
  def __call__(self, pixels: Array) -> OwlBoxes:
    """Maps [B, H, W, 3] pixels in [0, 1] to a box for each patch, row by row."""
    maps = self.vit(pixels)
    assert maps.pooled is not None
    images, rows, columns, width = maps.fine.shape
    tokens = maps.fine.reshape(images, -1, width) * maps.pooled[:, None]
    x = nn.LayerNorm(self.vit.epsilon, use_fast_variance=False, name="norm")(tokens)

    gelu = _blocks.ACTIVATIONS["gelu"]
    hidden = gelu(dense("box1", width, gelu(dense("box0", width, x))))
    box = nn.sigmoid(dense("box2", 4, hidden) + _box_bias(rows, columns))

    embeddings = dense("embedding", self.query_width, x)
    embeddings /= jnp.linalg.norm(embeddings, axis=-1, keepdims=True) + 1e-6
    shifts, scales = jnp.unstack(dense("shift_and_scale", 2, x), axis=-1)
    boxes = _boxes.from_centres(box[..., :2], box[..., 2:])
    return OwlBoxes(boxes, embeddings, shifts, nn.elu(scales) + 1)


def _box_bias(rows: int, columns: int) -> np.ndarray:
  """Returns [rows * columns, 4] logits of each patch's far corner, and of its size."""
  cells = _boxes.grid(rows, columns)
  prior = np.hstack([cells[:, 2:], cells[:, 2:] - cells[:, :2]])
  return np.log(prior + 1e-4) - np.log1p(1e-4 - prior)


class OwlTextTower(nn.Module):
  """CLIP's causal text Transformer, which embeds a text at its end token."""

  blocks: Blocks
  vocabulary: int
  longest: int
  width: int
  query_width: int

  @nn.compact
  def __call__(self, ids: Array) -> Array:
    """Maps [B, L] token ids to [B, E] unit vectors. The highest id ends a text."""
    x = nn.Embed(self.vocabulary, self.width, name="tokens")(ids)
    positions = self.param(
      "positions", nn.initializers.zeros, (self.longest, self.width)
    )
    x = self.blocks(self, x + positions[: ids.shape[1]], causal=True)
    ends = x[jnp.arange(len(ids)), ids.argmax(axis=1)]
    queries = dense("projection", self.query_width, self.blocks.norm("last_norm", ends))
    return queries / jnp.linalg.norm(queries, axis=-1, keepdims=True)


class Owl(struct.PyTreeNode):
  """A pretrained OWL-ViT's image tower and heads, as `load_owl` returns them.

  It is a pytree, so pass it to compiled functions as an argument.

  Attributes:
    module: maps [B, H, W, 3] pixels in [0, 1] to `OwlBoxes`.
    params: the module's parameters.
    resample: the filter that resizes its photographs.
  """

  module: OwlImageTower = struct.field(pytree_node=False)
  params: Params
  resample: Image.Resampling = struct.field(pytree_node=False)

  def resize(self, image: Image.Image, side: int) -> np.ndarray:
    """Squashes an upright RGB image to [H, W, 3] uint8, in whole patches."""
    return _vit.squash(image, side, self.module.vit.patch, self.resample)

  def __call__(self, pixels: Array | np.ndarray) -> OwlBoxes:
    """Finds the boxes of one [H, W, 3] uint8 image."""
    batch = self.module.apply({"params": self.params}, pixels[None] / 255)
    return jax.tree.map(lambda x: x[0], batch)


def load_owl(name: str | os.PathLike[str] = PUBLISHED) -> Owl:
  """Loads a pretrained OWL-ViT, for photographs. `owl_queries` embeds its texts.

  Args:
    name: a Hugging Face name, which is downloaded once and may end in `@REVISION`, or a
      folder in the layout of `google/owlvit-base-patch32`.
  """
  return load(os.fspath(name), "The detector")


def owl_queries(
  texts: Sequence[str], name: str | os.PathLike[str] = PUBLISHED
) -> np.ndarray:
  """Embeds texts, such as "a photo of a dog", as [Q, E] queries for `OwlBoxes.logits`.

  Args:
    texts: each is cut to the model's 16 tokens.
    name: as for `load_owl`.
  """
  return embed(texts, os.fspath(name), "The detector")


def label_queries(labels: Sequence[str], name: str, key: str) -> np.ndarray:
  """Embeds labels, such as "dog", in the sentence that OWL-ViT knows best."""
  return embed([f"a photo of a {label}" for label in labels], name, key)


def is_owl(name: str, key: str) -> bool:
  """Tells whether the weights called `name` are an OWL-ViT's."""
  settings = storage.read_json(_weights.find(name, key, FILES[0]))
  return isinstance(settings, dict) and settings.get("model_type") == "owlvit"


def locate(name: str, key: str) -> list[Path]:
  """Finds an OWL-ViT's weights and then its `FILES`. Errors name the setting `key`."""
  if not is_owl(name, key):
    raise UserError(f"{key} is {name}, which is not {_EXPECTED}.")
  return [_weights.find(name, key, file) for file in (_weights.WEIGHTS, *FILES)]


class Layout(NamedTuple):
  patch: int  # pixels along the side of a patch
  query_width: int


def layout(name: str, key: str) -> Layout:
  """Reads the sizes that decide the shapes of `OwlBoxes`, without loading the rest."""
  with _weights.reading(locate(name, key)[0], key, _EXPECTED) as tensors:
    kernel = tensors["owlvit.vision_model.embeddings.patch_embedding.weight"]
    return Layout(kernel.shape[-1], len(tensors["class_head.dense0.bias"]))


def load(name: str, key: str) -> Owl:
  """Loads an OWL-ViT as `load_owl` does. Errors name the setting `key`."""
  path, config, preprocessor, *_ = locate(name, key)
  settings = storage.read_json(config), storage.read_json(preprocessor)
  with _weights.reading(path, key, _EXPECTED) as tensors:
    vit, vit_params, resample = _vit.from_torch(tensors, *settings)
    params = {
      "vit": vit_params,
      "norm": torch_norm(tensors, "layer_norm"),
      "embedding": torch_dense(tensors, "class_head.dense0"),
      "shift_and_scale": torch_dense(
        tensors, "class_head.logit_shift", "class_head.logit_scale"
      ),
      **{f"box{i}": torch_dense(tensors, f"box_head.dense{i}") for i in range(3)},
    }
    module = OwlImageTower(vit, len(params["embedding"]["bias"]))
    _weights.check_fit(module, params, (1, vit.patch, vit.patch, 3))
  return Owl(module, params, resample)


def embed(texts: Sequence[str], name: str, key: str) -> np.ndarray:
  """Embeds texts as `owl_queries` does. Errors name the setting `key`."""
  path, config, _, vocabulary, merges = locate(name, key)
  module, variables = _loaded_text_tower(path, config, key, _weights.versions(path))
  if not texts:
    return np.zeros((0, module.query_width), np.float32)
  ids = token_ids(texts, vocabulary, merges, module.longest)
  size = _TEXTS_AT_ONCE if len(ids) > _FEW_TEXTS else _FEW_TEXTS
  ids = np.pad(ids, [(0, -len(ids) % size), (0, 0)])
  with jax.default_matmul_precision("highest"):
    batches = [_embed(module, variables, x) for x in np.split(ids, len(ids) // size)]
  return np.concatenate(cast(list[Array], batches))[: len(texts)]


@functools.lru_cache(1)
def _loaded_text_tower(
  path: Path, config: Path, key: str, _: tuple[int, ...]
) -> tuple[OwlTextTower, Params]:
  """Loads the text tower once, since graphs without training ask for each new noun."""
  with _weights.reading(path, key, _EXPECTED) as tensors:
    module, params = _text_tower(tensors, storage.read_json(config)["text_config"])
  return module, jax.device_put({"params": params})


_embed = jax.jit(OwlTextTower.apply, static_argnums=0)


def token_ids(
  texts: Sequence[str], vocabulary: Path, merges: Path, longest: int
) -> np.ndarray:
  """Returns the texts' [Q, L] ids in CLIP's byte-pair code, padded with zeros."""
  import tokenizers
  from tokenizers import normalizers, pre_tokenizers

  code = tokenizers.models.BPE.from_file(
    str(vocabulary), str(merges), end_of_word_suffix="</w>", unk_token=_END
  )
  tokenizer = tokenizers.Tokenizer(code)
  tokenizer.normalizer = normalizers.Sequence(
    [normalizers.NFC(), normalizers.Lowercase()]
  )
  tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
    [
      pre_tokenizers.Split(tokenizers.Regex(_PIECES), "removed", invert=True),
      pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
    ]
  )
  start, end = map(tokenizer.token_to_id, (_START, _END))
  rows = [[start, *tokenizer.encode(text).ids[: longest - 2], end] for text in texts]
  length = max(map(len, rows))
  return np.array([row + [0] * (length - len(row)) for row in rows], np.int32)


def _text_tower(
  tensors: StateDict, settings: _vit.Settings
) -> tuple[OwlTextTower, Params]:
  params, depth = _blocks.torch_blocks(
    tensors, f"{_TEXT}encoder.layers", _blocks.CLIP_LAYERS
  )
  tokens = tensors[f"{_TEXT}embeddings.token_embedding.weight"]
  params |= {
    "tokens": {"embedding": tokens},
    "positions": tensors[f"{_TEXT}embeddings.position_embedding.weight"],
    "last_norm": torch_norm(tensors, f"{_TEXT}final_layer_norm"),
    "projection": torch_dense(tensors, "owlvit.text_projection"),
  }
  blocks = Blocks(
    depth,
    settings.get("num_attention_heads", 8),
    len(params["block0.fc1"]["bias"]),
    settings.get("hidden_act", "quick_gelu"),
    settings.get("layer_norm_eps", 1e-5),
  )
  widths = params["projection"]["kernel"].shape
  return OwlTextTower(blocks, len(tokens), len(params["positions"]), *widths), params
