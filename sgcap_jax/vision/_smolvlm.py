"""The image tower of SmolVLM (Marafioti et al. 2025), with `transformers`' weights."""

import flax.linen as nn
import numpy as np
from jax import Array
from PIL import Image

from sgcap_jax._pytrees import Params
from sgcap_jax.vision import _vit
from sgcap_jax.vision._blocks import dense, torch_dense
from sgcap_jax.vision._maps import Maps
from sgcap_jax.vision._weights import StateDict

PUBLISHED = "HuggingFaceTB/SmolVLM-256M-Instruct"
TOKENIZER = "tokenizer.json"
_CONNECTOR = "model.connector.modality_projection.proj"
MARKERS = (f"{_CONNECTOR}.weight",)


class SmolVlmTower(nn.Module):
  """A ViT, and the connector that turns its patches into a language model's tokens.

  Attributes:
    vit: the ViT.
    merged: each token is made of a square of `merged` x `merged` patches.
    width: D, the width of the language model.
    longest_edge: photographs are resized to this length, and then to one tile.
  """

  vit: _vit.ViT
  merged: int
  width: int
  longest_edge: int

  @nn.compact
  def __call__(self, pixels: Array) -> Maps:
    """Maps [B, H, W, 3] pixels in [0, 1] to the ViT's patches, and to the tokens."""
    patches, n = self.vit(pixels).fine, self.merged
    images, rows, columns, _ = patches.shape
    # This is the pixel shuffle: the patches of each square are put side by side.
    squares = patches.reshape(images, rows // n, n, columns // n, -1).swapaxes(2, 3)
    squares = squares.reshape(images, rows // n, columns // n, -1)
    return Maps(patches, dense("connector", self.width, squares))

  @property
  def side(self) -> int:
    """The pixels along the side of a tile."""
    return self.vit.patch * self.vit.trained_side


def tile(
  image: Image.Image, tower: SmolVlmTower, resample: Image.Resampling
) -> np.ndarray:
  """Resizes a photograph to one square tile, in the two steps of `transformers`.

  A single step would give nearly the same pixels, but not always the same caption.
  """
  longer, shorter = sorted(image.size, reverse=True)
  shorter = int(tower.longest_edge * (shorter / longer))
  size = tower.longest_edge, max(1, shorter + shorter % 2)
  image = image.resize(size if image.width >= image.height else size[::-1], resample)
  return np.asarray(image.resize((tower.side, tower.side), resample))


def from_torch(
  tensors: StateDict,
  model: _vit.Settings | None,
  preprocessor: _vit.Settings | None,
) -> tuple[SmolVlmTower, Params, Image.Resampling]:
  """Converts a SmolVLM's tower and connector, given its two settings files.

  Returns:
    The network, its parameters, and the filter that resizes its photographs.
  """
  vit, vit_params, resample = _vit.from_torch(tensors, model, preprocessor)
  assert model is not None and preprocessor is not None  # The ViT needs both too.
  connector = torch_dense(tensors, _CONNECTOR)
  tower = SmolVlmTower(
    vit,
    model["scale_factor"],
    len(connector["bias"]),
    preprocessor["size"]["longest_edge"],
  )
  return tower, {"vit": vit_params, "connector": connector}, resample
