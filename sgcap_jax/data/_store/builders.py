"""The schemas of cached captions, regions and graphs, and their serialisation.

The builder classes declare the schemas to TFDS, without TensorFlow. This module encodes
and decodes the records itself, which is several times faster than TFDS.
"""

# TFDS has no types, so mypy does not know `skip_registration`.
# mypy: disable-error-code="call-arg"

import functools
import os
import weakref
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
import tensorflow_datasets as tfds
from array_record.python.array_record_module import ArrayRecordReader
from etils.epath import Path
from tensorflow_datasets.proto import tf_example_pb2

from sgcap_jax._errors import UserError
from sgcap_jax._runtime import storage
from sgcap_jax.data._records import Record

Feature: TypeAlias = tfds.features.FeatureConnector
_RANDOM_ACCESS = "readahead_buffer_size:0,max_parallelism:0"
# Open shards may use half of the process's limit on open files. COCO's region features
# fill over 240 shards, and the limit on macOS is only 256.
_MOST_OPEN_SHARDS = os.sysconf("SC_OPEN_MAX") // 2


def data_dir(chosen: str | None) -> Path:
  """Returns the folder for prepared data: `chosen`, or else TFDS's default."""
  return Path(chosen or tfds.core.constants.get_default_data_dir())


def _array(shape: tuple[int | None, ...], dtype: type[np.generic]) -> Feature:
  return tfds.features.Tensor(shape=shape, dtype=dtype, encoding="bytes")


def _texts() -> Feature:
  return tfds.features.Sequence(tfds.features.Text())


class _Info(tfds.core.DatasetInfo):
  def read_from_directory(self, *args: object, **kwargs: object) -> None:
    """Skips loading `dataset_info.json`, so a corrupt one cannot stop a run."""


class Builder(tfds.core.dataset_builder.FileReaderBuilder, skip_registration=True):
  """The TFDS builder of a cached data set. The hash `key` is its TFDS config name."""

  VERSION = tfds.core.Version("1.0.0")
  SHARD_SIZE = 8192  # images per shard; a crash loses only the shard being written

  def __init__(self, data_dir: Path, key: str, settings: Record) -> None:
    self.settings = settings
    config = tfds.core.BuilderConfig(name=key)
    super().__init__(data_dir=data_dir, config=config, file_format="array_record")

  def _features(self) -> dict[str, Feature]:
    raise NotImplementedError

  def _create_builder_config(self, builder_config: object, version: object) -> object:
    return builder_config  # TFDS would warn that it does not know this config.

  def _info(self) -> tfds.core.DatasetInfo:
    features = {"image_id": tfds.features.Text(), **self._features()}
    return _Info(
      builder=self,
      description=self.__doc__,
      features=tfds.features.FeaturesDict(features),
      disable_shuffling=True,
    )

  def _download_and_prepare(self, *args: object, **kwargs: object) -> None:
    raise NotImplementedError("Use `Store.write`, which unlike TFDS can resume.")


class SgcapCaptions(Builder, skip_registration=True):
  """An image's split and its captions, as written and as tokens."""

  def _features(self) -> dict[str, Feature]:
    return {
      "split": tfds.features.Text(),
      "file_name": tfds.features.Text(),
      "captions": _texts(),
      "tokens": _texts(),
      "size": _array((None,), np.float32),
      "coco_id": tfds.features.Text(),
      "imgid": tfds.features.Text(),
      "group": _texts(),  # A list, so that records without this field read as [].
    }


class SgcapRegions(Builder, skip_registration=True):
  """Features of an image's regions and of the whole image."""

  SHARD_SIZE = 512

  def _features(self) -> dict[str, Feature]:
    width = self.settings["width"]
    return {
      "features": _array((None, width), np.float16),
      "boxes": _array((None, 4), np.float32),
      "whole": _array((width,), np.float16),
    }


class SgcapDetections(SgcapRegions, skip_registration=True):
  """A detector's regions, best first, with the label and score of each."""

  def _features(self) -> dict[str, Feature]:
    detected = {"labels": _texts(), "scores": _array((None,), np.float32)}
    return super()._features() | detected


class SgcapBoxes(SgcapRegions, skip_registration=True):
  """OWL-ViT's boxes before any query, with the shift and the scale of each."""

  def _features(self) -> dict[str, Feature]:
    heads = {name: _array((None,), np.float32) for name in ("shifts", "scales")}
    return super()._features() | heads


class SgcapGraphs(Builder, skip_registration=True):
  """An image's whole scene graph, with its labels as text."""

  SHARD_SIZE = 2048

  def _features(self) -> dict[str, Feature]:
    return {
      "labels": _texts(),
      "boxes": _array((None, 4), np.float32),
      "object_scores": _array((None,), np.float32),
      "pairs": _array((None, 2), np.int32),
      "predicates": _texts(),
      "relation_scores": _array((None,), np.float32),
    } | ({"attributes": _texts()} if self.settings.get("graphs.attributes") else {})


def serialize(record: Record, features: tfds.features.FeaturesDict) -> bytes:
  example = tf_example_pb2.Example()
  for name, feature in features.items():
    value, values = record[name], example.features.feature[name].bytes_list.value
    if isinstance(feature, tfds.features.Text):
      values.append(value.encode())
    elif isinstance(feature, tfds.features.Sequence):
      values.extend([text.encode() for text in value])
    else:
      values.append(np.asarray(value, feature.np_dtype).tobytes())
  return example.SerializeToString(deterministic=True)


def _decoder(feature: Feature) -> Callable[[Sequence[bytes]], object]:
  if isinstance(feature, tfds.features.Text):
    return lambda values: values[0].decode()
  if isinstance(feature, tfds.features.Sequence):
    # Labels repeat often, so caching lets records share one string for each.
    decode = functools.lru_cache(4096)(bytes.decode)
    return lambda values: list(map(decode, values))
  shape, dtype = [-1 if n is None else n for n in feature.shape], feature.np_dtype
  return lambda values: np.frombuffer(values[0], dtype).reshape(shape)


class RecordReader:
  """Reads records by index from ArrayRecord shards. Their arrays are read-only."""

  def __init__(
    self, shards: Sequence[Path], shard_size: int, features: tfds.features.FeaturesDict
  ) -> None:
    self._shards, self._shard_size = shards, shard_size
    self._local = functools.cache(storage.local)  # Avoids a bucket request per read.
    self._identity = object()
    weakref.finalize(self, _open_and_keep.cache_clear)
    self._decoders = {name: _decoder(feature) for name, feature in features.items()}

  def __getitem__(self, position: int) -> Record:
    shard, row = divmod(position, self._shard_size)
    path = self._shards[shard]
    try:
      (record,) = _open_and_keep(self._local(path), self._identity).read([row])
    except RuntimeError as error:
      raise UserError(
        f"{path} cannot be read ({error}). If the file is damaged, delete it, and it "
        "will be prepared again."
      ) from error
    fields = tf_example_pb2.Example.FromString(record).features.feature
    decoders = self._decoders.items()
    return {name: decode(fields[name].bytes_list.value) for name, decode in decoders}


def open_shard(path: Path) -> ArrayRecordReader:
  """Opens a shard. A remote one is copied first, to save a request for each record."""
  return ArrayRecordReader(str(storage.local(path)), _RANDOM_ACCESS)


@functools.lru_cache(_MOST_OPEN_SHARDS)
def _open_and_keep(file: os.PathLike[str], reader: object) -> ArrayRecordReader:
  """Opens a shard, and keeps it open in an LRU cache to limit the open files.

  `reader` is part of the cache key, so a new reader reopens a shard that was repaired.
  """
  return open_shard(Path(file))
