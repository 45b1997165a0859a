"""Prepares the regions store from photographs."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import grain
import jax
import numpy as np
from jax import Array

from sgcap_jax import _boxes
from sgcap_jax._data import builders, digests, photos
from sgcap_jax._data.recipes import Recipe
from sgcap_jax._data.store import Record, Store
from sgcap_jax._errors import UserError
from sgcap_jax.models._vision import backbones


def prepare_grid(
  root: Path,
  file_names: Mapping[str, str],
  data_dir: Path,
  *,
  backbone_name: str,
  image_size: int,
) -> Store:
  """One region for each cell of the backbone's last feature map."""
  paths = photos.locate(root, file_names)
  backbone = backbones.load(backbone_name)
  rows, columns, width = backbone.grid_shape(image_size)
  weights = [backbone.weights] if backbone.weights else []
  settings = {
    "regions.source": "grid",
    "regions.image_size": image_size,
    "regions.backbone": "".join(digests.of_files(weights, data_dir)) or backbone_name,
    "count": rows * columns,
    "width": width,
  }
  names = (f"{path.name} (image {image_id})" for image_id, path in paths.items())
  inputs = zip(names, digests.of_files(list(paths.values()), data_dir), strict=True)
  store = Store(
    builders.SgcapRegions, data_dir, Recipe(settings, dict(inputs)), str(root)
  )
  if store.is_complete():
    return store

  @jax.jit
  def extract(params: Any, pixels: Array) -> Any:
    with jax.default_matmul_precision("highest"):
      return backbone.module.apply({"params": params}, pixels / 255)

  params = jax.device_put(backbone.params)
  boxes = _boxes.grid(rows, columns)
  batch_size = 4 if jax.default_backend() == "cpu" else 64

  def make_records(ids: Sequence[str]) -> Iterator[Record]:
    source = grain.MapDataset.source([paths[image_id] for image_id in ids])
    pixels = source.map(functools.partial(photos.read, size=image_size))
    options = grain.ReadOptions(num_threads=8, prefetch_buffer_size=2 * batch_size)
    for batch in pixels.to_iter_dataset(options).batch(batch_size):
      padded = np.resize(batch, (batch_size, *batch.shape[1:]))
      grids = np.asarray(extract(params, padded))[: len(batch)]
      if not np.all(np.abs(grids) < np.finfo(np.float16).max):
        raise UserError(f"regions.backbone: {backbone_name} gives non-finite features.")
      for features in grids.reshape(len(batch), -1, width):
        yield {
          "features": features.astype(np.float16),
          "boxes": boxes,
          "whole": features.mean(axis=0).astype(np.float16),
        }

  store.write(list(paths), make_records, one_input_each=True)
  return store
