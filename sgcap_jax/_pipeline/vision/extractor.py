"""What turns photographs into the records of a store, and the filling of that store."""

import abc
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import grain
import numpy as np
from etils.epath import Path
from PIL import Image

from sgcap_jax._data import builders, digests, photos
from sgcap_jax._data.recipes import Recipe
from sgcap_jax._data.store import Record, Store
from sgcap_jax._errors import UserError
from sgcap_jax._pipeline.vision import per_image
from sgcap_jax.models._vision import backbones


class Extractor(abc.ABC):
  builder: type[builders.Builder] = builders.SgcapRegions
  settings: dict[str, Any]  # with a photograph, these decide its record

  @abc.abstractmethod
  def resize(self, image: Image.Image) -> Any:
    """The pixels that the networks take. It may be called from several threads."""

  @abc.abstractmethod
  def __call__(self, inputs: Sequence[Any]) -> list[Record]:
    """A record for each input."""

  def one(self, image: Image.Image) -> Record:
    return self([self.resize(image)])[0]


def backbone_digest(
  name: str, cache_dir: Path | None, key: str = "regions.backbone"
) -> str:
  path = backbones.locate(name, key)
  return digests.joined([path], cache_dir) if path else name


def region_record(
  key: str, features: np.ndarray, boxes: np.ndarray, mask: np.ndarray, whole: np.ndarray
) -> Record:
  """Regions as they are stored. `key` is the setting that names their network."""
  if not all(np.all(np.abs(x) < np.finfo(np.float16).max) for x in (features, whole)):
    raise UserError(f"The network in {key} gives features that are not finite.")
  return {
    "features": features[mask].astype(np.float16),
    "boxes": boxes[mask],
    "whole": whole.astype(np.float16),
  }


def fill_store(
  extractor: Extractor,
  paths: Mapping[str, Path],
  data_dir: Path,
  origin: str,
  read: Callable[[str], Any] | None = None,
) -> Store:
  """The store of these photographs' records. `read` replaces reading their pixels."""
  names = (f"{path.name} (image {image_id})" for image_id, path in paths.items())
  inputs = zip(names, digests.of_many(list(paths.values()), data_dir), strict=True)
  recipe = Recipe(extractor.settings, dict(inputs))
  store = Store(extractor.builder, data_dir, recipe, origin)

  def pixels(image_id: str) -> Any:
    return extractor.resize(photos.load(paths[image_id]))

  def make_records(ids: Sequence[str]) -> Iterator[Record]:
    size = 4 * per_image.batch_size()  # Enough to fill batches of each shape.
    options = grain.ReadOptions(num_threads=8, prefetch_buffer_size=2 * size)
    source = grain.MapDataset.source(ids).map(read or pixels).to_iter_dataset(options)
    for group in source.batch(size, batch_fn=list):
      yield from extractor(group)

  if not store.is_complete():
    store.write(list(paths), make_records, one_input_each=True)
  return store
