"""Reads the examples in TFRecord and ArrayRecord files, without TensorFlow."""

import contextlib
import struct
from collections.abc import Iterator
from typing import NamedTuple

import google_crc32c
from array_record.python.array_record_module import ArrayRecordReader
from etils.epath import Path
from google.protobuf.message import DecodeError
from tensorflow_datasets.proto import tf_example_pb2, tf_feature_pb2

from sgcap_jax._errors import UserError
from sgcap_jax._runtime import storage
from sgcap_jax.data._store import builders

FORMATS = ("tfrecord", "array_record")
# A TFRecord is laid out as: length, checksum of the length, data, checksum of the data.
_HEADER, _FOOTER = struct.Struct("<QI"), struct.Struct("<I")
_CHECKSUM_MASK = 0xA282EAD8


class Shard(NamedTuple):
  """One file of a TFDS data set.

  An example's `position` is its byte offset in a TFRecord file, or its row number in an
  ArrayRecord file.
  """

  path: Path
  format: str

  def examples(self) -> Iterator[tuple[int, tf_feature_pb2.Features]]:
    """Yields each example's position and features, one at a time."""
    records = _tfrecords if self.format == "tfrecord" else _array_records
    with self._reporting_damage():
      for position, record in records(self.path):
        yield position, tf_example_pb2.Example.FromString(record).features

  def example_at(self, position: int) -> tf_feature_pb2.Features:
    """Reads one example, and leaves no file open."""
    with self._reporting_damage():
      if self.format == "tfrecord":
        size = _body_size(storage.read_range(self.path, position, _HEADER.size))
        body = storage.read_range(self.path, position + _HEADER.size, size)
        record = _checked_record(body, size)
      else:
        with _open_array_record(self.path) as file:
          (record,) = file.read([position])
      return tf_example_pb2.Example.FromString(record).features

  def damaged(self, reason: str) -> UserError:
    return UserError(
      f"The shard {self.path} is cut short or damaged: {reason}. Copy it again, or "
      "have TFDS prepare the data set again."
    )

  @contextlib.contextmanager
  def _reporting_damage(self) -> Iterator[None]:
    try:
      yield
    except (ValueError, RuntimeError, DecodeError) as error:
      raise self.damaged(str(error).rstrip(".")) from error


def _tfrecords(path: Path) -> Iterator[tuple[int, bytes]]:
  with storage.open_binary(path) as file:
    while header := file.read(_HEADER.size):
      offset, size = file.tell() - _HEADER.size, _body_size(header)
      yield offset, _checked_record(file.read(size), size)


def _body_size(header: bytes) -> int:
  """Checks a TFRecord's header, and gives the number of bytes that follow it."""
  _checked_record(header, _HEADER.size)
  return _HEADER.unpack(header)[0] + _FOOTER.size


def _checked_record(data: bytes, size: int) -> bytes:
  """Verifies the length and trailing checksum of `data`, and strips the checksum."""
  if len(data) < size:
    raise ValueError("it ends inside a record")
  content, (stored,) = data[: -_FOOTER.size], _FOOTER.unpack(data[-_FOOTER.size :])
  crc = google_crc32c.value(content)
  if ((crc >> 15 | crc << 17) + _CHECKSUM_MASK) % 2**32 != stored:
    raise ValueError("a record has the wrong checksum")
  return content


def _array_records(path: Path) -> Iterator[tuple[int, bytes]]:
  with _open_array_record(path) as file:
    for row in range(file.num_records()):
      yield row, file.read([row])[0]


def _open_array_record(path: Path) -> contextlib.closing[ArrayRecordReader]:
  """Opens an ArrayRecord file. If its index is damaged, closing it raises an error."""
  return contextlib.closing(builders.open_shard(path))
