"""Reads and encodes a store's records, several times as fast as TFDS itself."""

import functools
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from array_record.python import array_record_module as array_record
from etils.epath import Path
from tensorflow_datasets.proto import tf_example_pb2

from sgcap_jax._errors import UserError
from sgcap_jax._runtime import storage
from sgcap_jax.data._records import Record

_RANDOM_ACCESS = "readahead_buffer_size:0,max_parallelism:0"
# COCO has over 240 shards of regions, and macOS lets a process open 256 files.
_MOST_OPEN = os.sysconf("SC_OPEN_MAX") // 2


class Reader:
  """Decodes the three kinds of feature in `builders`. Arrays are read-only."""

  def __init__(
    self, shards: Sequence[Path], shard_size: int, features: tfds.features.FeaturesDict
  ) -> None:
    self._shards, self._shard_size = shards, shard_size
    self._local = functools.cache(storage.local)  # It asks a bucket at every call.
    self._identity = object()
    weakref.finalize(self, _kept_open.cache_clear)
    self._decoders = {name: _decoder(feature) for name, feature in features.items()}

  def __getitem__(self, position: int) -> Record:
    shard, row = divmod(position, self._shard_size)
    path = self._shards[shard]
    try:
      (record,) = _kept_open(self._local(path), self._identity).read([row])
    except RuntimeError as error:
      raise UserError(
        f"{path} cannot be read ({error}). If it is damaged, delete it, and it will "
        "be prepared again."
      ) from error
    fields = tf_example_pb2.Example.FromString(record).features.feature
    return {
      k: decode(fields[k].bytes_list.value) for k, decode in self._decoders.items()
    }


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


def open_shard(path: Path) -> array_record.ArrayRecordReader:
  """Opens a shard. A remote one is copied first, to save a request for each record."""
  return array_record.ArrayRecordReader(str(storage.local(path)), _RANDOM_ACCESS)


@functools.lru_cache(_MOST_OPEN)
def _kept_open(
  file: os.PathLike[str], reader: object
) -> array_record.ArrayRecordReader:
  """Opens a shard, and closes the least recently used of all readers' shards.

  Readers share no open file, since a damaged shard is written again under its name.
  """
  return open_shard(Path(file))


def _decoder(
  feature: tfds.features.FeatureConnector,
) -> Callable[[Sequence[bytes]], Any]:
  if isinstance(feature, tfds.features.Text):
    return lambda values: values[0].decode()
  if isinstance(feature, tfds.features.Sequence):
    shared = functools.lru_cache(4096)(bytes.decode)  # A few labels occur very often.
    return lambda values: list(map(shared, values))
  shape, dtype = [-1 if n is None else n for n in feature.shape], feature.np_dtype
  return lambda values: np.frombuffer(values[0], dtype).reshape(shape)
