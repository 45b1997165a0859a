"""DETR (Carion et al. 2020) for inference, with the weights that Facebook published."""

import os
import re
from typing import Any, NamedTuple, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from etils.epath import Path
from jax import Array

from sgcap_jax import _boxes
from sgcap_jax._errors import UserError
from sgcap_jax._pytrees import Params
from sgcap_jax._runtime import storage
from sgcap_jax.vision import _convnets, _maps, _weights
from sgcap_jax.vision._weights import StateDict

CONFIG = "config.json"
_PUBLISHED = "facebook/detr-resnet-50"
_DUPLICATE_IOU = 0.7
_EXPECTED = f"a DETR in the layout of {_PUBLISHED}"
_BACKBONE = re.compile(r"model\.backbone\.(?:conv_encoder\.)?model\.(.*)")


class Detections(NamedTuple):
  """DETR's raw output for a batch of images, with one detection for each query.

  Attributes:
    logits: [B, Q, classes + 1]; the last class is "no object".
    boxes: [B, Q, 4] as fractions of the image, not clipped.
    features: [B, H / 32, W / 32, D] the backbone's last map.
  """

  logits: Array
  boxes: Array
  features: Array


class Detr(nn.Module):
  """The detection Transformer (Carion et al. 2020), for inference.

  `load_detr` gives one with pretrained weights, and `detect` runs it on an image. Its
  layers have the names that they have in PyTorch.

  Attributes:
    backbone: computes the feature map that the encoder reads.
    classes: the number of object classes, without "no object".
    queries: Q, the detections for each image.
    width: the width of the Transformer's tokens.
    heads: how many each attention has.
    inner_width: the hidden width of the feed-forward layers.
    encoder_layers: depth of the encoder.
    decoder_layers: depth of the decoder.
  """

  backbone: _convnets.ResNet
  classes: int
  queries: int = 100
  width: int = 256
  heads: int = 8
  inner_width: int = 2048
  encoder_layers: int = 6
  decoder_layers: int = 6

  @nn.compact
  def __call__(self, pixels: Array) -> Detections:
    """Maps [B, H, W, 3] pixels in [0, 1] to Q detections each."""
    features = self.backbone(pixels).last
    images, rows, columns, _ = features.shape
    memory = nn.Dense(self.width, name="input_projection")(features)
    memory = memory.reshape(images, rows * columns, self.width)
    positions = _sine_positions(rows, columns, self.width)
    for layer in range(self.encoder_layers):
      name = f"encoder.layers.{layer}"
      keys = memory + positions
      memory = self._attend(f"{name}.self_attn", memory, keys, keys, memory)
      memory = self._feed_forward(name, memory)

    queries = nn.Embed(self.queries, self.width, name="queries").embedding
    x = jnp.zeros((images, *queries.shape))
    for layer in range(self.decoder_layers):
      name = f"decoder.layers.{layer}"
      x = self._attend(f"{name}.self_attn", x, x + queries, x + queries, x)
      x = self._attend(
        f"{name}.encoder_attn", x, x + queries, memory + positions, memory
      )
      x = self._feed_forward(name, x)
    x = _normalize("decoder.layernorm", x)

    logits = nn.Dense(self.classes + 1, name="class_labels_classifier")(x)
    for layer in range(2):
      x = nn.relu(nn.Dense(self.width, name=f"bbox_predictor.layers.{layer}")(x))
    box = nn.sigmoid(nn.Dense(4, name="bbox_predictor.layers.2")(x))
    return Detections(logits, _boxes.from_centres(box[..., :2], box[..., 2:]), features)

  @nn.nowrap
  def _attend(
    self, name: str, x: Array, query: Array, key: Array, value: Array
  ) -> Array:
    """Adds multi-head attention to [B, L, width] `x`, and normalises the sum."""

    def heads(role: str, y: Array) -> Array:
      projected = nn.Dense(self.width, name=f"{name}.{role}_proj")(y)
      return projected.reshape(*y.shape[:2], self.heads, -1)

    y = nn.dot_product_attention(heads("q", query), heads("k", key), heads("v", value))
    y = nn.Dense(self.width, name=f"{name}.out_proj")(y.reshape(x.shape))
    return _normalize(f"{name}_layer_norm", x + y)

  @nn.nowrap
  def _feed_forward(self, name: str, x: Array) -> Array:
    y = nn.relu(nn.Dense(self.inner_width, name=f"{name}.fc1")(x))
    y = nn.Dense(self.width, name=f"{name}.fc2")(y)
    return _normalize(f"{name}.final_layer_norm", x + y)


def _normalize(name: str, x: Array) -> Array:
  return nn.LayerNorm(epsilon=1e-5, use_fast_variance=False, name=name)(x)


def _sine_positions(rows: int, columns: int, width: int) -> np.ndarray:
  """Returns [rows * columns, width] sinusoids of the row, then of the column."""
  cells = np.mgrid[1 : rows + 1, 1 : columns + 1].reshape(2, -1).T
  periods = 10000 ** (np.arange(width // 4) / (width // 4))
  angles = (2 * np.pi * cells / (rows, columns))[..., None] / periods
  waves = np.stack([np.sin(angles), np.cos(angles)], axis=-1)
  return waves.reshape(len(cells), width).astype(np.float32)


def detect(
  module: Detr, count: int, params: Params, pixels: Array | np.ndarray
) -> tuple[tuple[Array, Array, Array, Array], Array, Array]:
  """Detects the objects in one image. It works under `jax.jit` and `jax.vmap`.

  It keeps the most probable boxes, however unsure, after NMS across classes at an IoU
  of 0.7. A box's feature is the mean of DETR's own backbone's last map inside it.

  Args:
    module: from `load_detr`. Like `count`, it is static under `jax.jit`.
    count: R, the most boxes to keep.
    params: from `load_detr`.
    pixels: [H, W, 3] uint8.

  Returns:
    The fields of a `structs.Regions`, in order, best box first: [R, D] features, [R, 4]
    boxes, their [R] mask and the whole image's [D] feature. Then each box's [R] class,
    which indexes `detr_classes`, and that class's [R] probability.
  """
  detections = cast(Detections, module.apply({"params": params}, pixels[None] / 255))
  logits, boxes, features = (x[0] for x in detections)
  probs, boxes = jax.nn.softmax(logits)[:, :-1], boxes.clip(0, 1)
  kept, mask = _boxes.nms(boxes, probs.max(-1), _DUPLICATE_IOU, count)
  probs, boxes = probs[kept], boxes[kept]
  regions = _maps.roi_mean(features, boxes), boxes, mask, features.mean(axis=(0, 1))
  return regions, probs.argmax(-1), probs.max(-1)


def load_detr(name: str | os.PathLike[str] = _PUBLISHED) -> tuple[Detr, Params]:
  """Loads a pretrained DETR, and returns the network and its parameters.

  Args:
    name: a Hugging Face name, which is downloaded once and may end in `@REVISION`, or a
      folder with `config.json` and `model.safetensors` in the layout of
      `facebook/detr-resnet-50`.
  """
  return load(os.fspath(name), key="The detector")


def detr_classes(name: str | os.PathLike[str] = _PUBLISHED) -> list[str]:
  """Returns the names of a DETR's classes, in lower case and in the logits' order.

  Args:
    name: as for `load_detr`.
  """
  return class_names(os.fspath(name), key="The detector")


def class_names(name: str, key: str) -> list[str]:
  """Reads the classes as `detr_classes` does. Errors name the setting `key`."""
  path = _weights.find(name, key, CONFIG)
  names = _settings(name, key).get("id2label", {})
  if not names or set(names) != {str(i) for i in range(len(names))}:
    raise UserError(f"{key}: {path} has no id2label that counts from 0.")
  return [" ".join(names[str(i)].lower().split()) for i in range(len(names))]


def _settings(name: str, key: str) -> dict[str, Any]:
  """Reads a DETR's `config.json`, and refuses the variants that are not implemented."""
  path = _weights.find(name, key, CONFIG)
  settings = storage.read_json(path)
  supported = dict(
    model_type="detr",
    dilation=False,
    position_embedding_type="sine",
    activation_function="relu",
  )
  for setting, value in supported.items():
    if not isinstance(settings, dict) or settings.get(setting, value) != value:
      raise UserError(f"{key}: {setting} must be {value!r} in {path}.")
  return settings


def feature_width(path: Path, key: str) -> int:
  """Reads the width of the backbone's last map, from one of the weights alone."""
  with _weights.reading(path, key, _EXPECTED) as tensors:
    names = {name.removeprefix("model."): name for name in tensors}
    return tensors[names["input_projection.weight"]].shape[1]


def load(name: str, key: str) -> tuple[Detr, Params]:
  """Loads a DETR as `load_detr` does. Errors name the setting `key`."""
  settings = _settings(name, key)
  classes = len(class_names(name, key))
  with _weights.reading(_weights.find(name, key), key, _EXPECTED) as tensors:
    backbone, params = _from_torch(tensors)
    module = Detr(
      backbone,
      classes,
      queries=settings["num_queries"],
      width=settings["d_model"],
      heads=settings["encoder_attention_heads"],
      inner_width=settings["encoder_ffn_dim"],
      encoder_layers=settings["encoder_layers"],
      decoder_layers=settings["decoder_layers"],
    )
    if settings["decoder_attention_heads"] != module.heads:
      raise ValueError("its encoder and decoder have different numbers of heads")
    _weights.check_fit(module, params, (1, 32, 32, 3))
  return module, params


def _from_torch(tensors: StateDict) -> tuple[_convnets.ResNet, Params]:
  backbone_tensors, params = {}, {}
  for key, tensor in tensors.items():
    name = key.removeprefix("model.").removesuffix(".weight")
    if match := _BACKBONE.fullmatch(key):
      backbone_tensors[match[1]] = tensor
    elif name == "query_position_embeddings":
      params["queries"] = {"embedding": tensor}
    elif key.endswith(".weight"):
      params[name] = {"bias": tensors[key.removesuffix("weight") + "bias"]}
      if tensor.ndim == 1:
        params[name]["scale"] = tensor
      else:
        params[name]["kernel"] = tensor.reshape(len(tensor), -1).T
  backbone, params["backbone"] = _convnets.resnet_from_torch(backbone_tensors)
  return backbone, params
