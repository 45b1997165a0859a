"""The frozen backbone's feature maps, computed once for each photograph."""

import dataclasses
import logging
from collections.abc import Sequence

import jax
import numpy as np
import safetensors.numpy
from etils.epath import Path

from sgcap_jax._errors import UserError
from sgcap_jax._runtime import hosts, storage
from sgcap_jax.data._batches.batching import Batched, GraphBatches
from sgcap_jax.data._records import Fields
from sgcap_jax.structs import GraphBatch
from sgcap_jax.vision import _backbones
from sgcap_jax.vision._per_image import PerImage

_log = logging.getLogger(__name__)
_LOG_EVERY = 500  # photographs


def feature_map(backbone: _backbones.Backbone, pixels: jax.Array) -> jax.Array:
  """Maps one image's [S, S, 3] pixels to the [rows, columns, D] map for a parser."""
  return backbone(pixels[None]).fine[0]


class CachedMaps(Batched[GraphBatch]):
  """A parser's batches, with feature maps in place of pixels.

  A map is a float16 file that is named after its photograph's hash, so that runs
  share it whatever their splits.

  Args:
    photos: the batches with pixels.
    hashes: of each image's photograph.
    folder: for the maps of one backbone, at one size.
  """

  def __init__(self, photos: GraphBatches, hashes: Sequence[str], folder: Path) -> None:
    self._photos, self._folder = photos, folder
    self._names = [
      f"{digest}{'-upright' * photos.photo(position)[1]}.safetensors"
      for position, digest in enumerate(hashes)
    ]

  def __len__(self) -> int:
    return len(self._names)

  def complete(self, backbone: str) -> None:
    """Computes the maps that are missing. Each host takes a share."""
    positions = list({name: i for i, name in enumerate(self._names)}.values())
    self._compute(hosts.share(positions), backbone)
    hosts.wait()
    self._compute(positions, backbone)  # The hosts may not share a disk.
    hosts.wait()

  def _compute(self, positions: Sequence[int], backbone: str) -> None:
    files = self._folder.iterdir() if self._folder.exists() else ()
    present = {file.name for file in files}
    if not (missing := [i for i in positions if self._names[i] not in present]):
      return
    extract = PerImage(feature_map, _backbones.load(backbone).convolutions())
    maps = extract(map(self._photos.pixels, missing))
    for done, (position, found) in enumerate(zip(missing, maps, strict=True)):
      if done % _LOG_EVERY == 0:
        _log.info("Feature maps: %d of %d, in %s.", done, len(missing), self._folder)
      with storage.replacing(self._folder / self._names[position]) as scratch:
        scratch.write_bytes(safetensors.numpy.save({"map": found.astype(np.float16)}))

  def load(self, index: np.ndarray, epoch: np.ndarray | int = 0) -> GraphBatch:
    maps = [_read(self._folder / self._names[position]) for position in index]
    features: Fields = {"features": np.stack(maps, dtype=np.float32)}
    return dataclasses.replace(self._photos.load_graphs(index), **features)


def _read(file: Path) -> np.ndarray:
  try:
    return safetensors.numpy.load(file.read_bytes())["map"]
  except (OSError, KeyError, safetensors.SafetensorError) as error:
    raise UserError(
      f"The feature map {file} cannot be read. Delete it, and it is computed again."
    ) from error
