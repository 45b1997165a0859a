"""Reads the photographs in Parquet files and tars, a few at a time."""

import collections
import contextlib
import functools
import itertools
import tarfile
import threading
import zlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from etils.epath import Path

from sgcap_jax._errors import UserError
from sgcap_jax._runtime import storage
from sgcap_jax.data._io import names
from sgcap_jax.data._records import Json

if TYPE_CHECKING:
  from pyarrow.parquet import ParquetFile

PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")
TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz")
_ROWS_AT_ONCE, _BUFFER_BYTES = 8, 2**16
# Threads ask for photographs out of order, so the latest ones are kept. Small ones
# overtake each other by more, so more of them are kept while they fit in these bytes.
_FEWEST_KEPT, _MOST_KEPT, _KEPT_BYTES = 64, 256, 2**26
_OPEN_STREAMS = 3
_LOCK = threading.Lock()
_Stream = Callable[[], Iterator[bytes]]


def is_parquet(path: Path) -> bool:
  return path.name.lower().endswith(PARQUET_SUFFIXES)


def is_tar(path: Path) -> bool:
  return path.name.lower().endswith(TAR_SUFFIXES)


@contextlib.contextmanager
def open_parquet(path: Path) -> Iterator["ParquetFile"]:
  """Opens a Parquet file so that it is read by the page, and not by the row group."""
  import pyarrow.parquet  # Only data in Parquet need this import.

  with (
    _reporting_damage(path, pyarrow.ArrowException),
    storage.open_binary(path) as file,
  ):
    yield pyarrow.parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)


def rows_in(file: "ParquetFile", group: int, columns: list[str]) -> Iterator[Json]:
  """Yields each row of a Parquet file's row `group`, as a dict of these `columns`."""
  for batch in file.iter_batches(_ROWS_AT_ONCE, [group], columns, use_threads=False):
    yield from batch.to_pylist()


def photo_in(cell: Json) -> tuple[bytes | None, str | None]:
  """Returns the bytes and the path in a Parquet cell, either of which may be None.

  A cell is bytes, Hugging Face's {bytes, path}, or a list whose first entry counts.
  """
  if isinstance(cell, list):
    cell = cell[0] if cell else None
  return (cell["bytes"], cell.get("path")) if isinstance(cell, dict) else (cell, None)


@contextlib.contextmanager
def open_tar(path: Path) -> Iterator[tarfile.TarFile]:
  with (
    _reporting_damage(path, tarfile.TarError, EOFError, zlib.error),
    storage.open_binary(path) as file,
    tarfile.open(fileobj=file) as tar,
  ):
    yield tar


def members_of(tar: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
  """Yields a tar's visible files, and raises if the tar ends before its end mark."""
  for member in tar:
    if member.isfile() and not member.name.rpartition("/")[2].startswith("."):
      yield member
  # tarfile takes a damaged header for the end, and would lose the rest in silence.
  tar.fileobj.seek(tar.offset)
  if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
    raise tarfile.ReadError("it ends without a tar's end mark")


def content_of(tar: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
  file = tar.extractfile(member)
  assert file is not None  # Only a folder or a device has none.
  return file.read()


@contextlib.contextmanager
def _reporting_damage(path: Path, *kinds: type[Exception]) -> Iterator[None]:
  kinds += (OSError, UnicodeError)
  try:
    yield
  except kinds as error:
    reason = " ".join(str(error).split()).rstrip(".")
    raise UserError(
      f"{path} is cut short, damaged or unreadable: {reason}. Get it again."
    ) from error


class _Cursor:
  """Gives photographs by number from a stream, which can only be read from its start.

  It keeps its place and the latest photographs, so reading them in order is one pass.
  """

  def __init__(self, stream: _Stream) -> None:
    self._stream, self._lock = stream, threading.Lock()
    self._photos, self._read = stream(), 0
    self._latest = collections.deque[bytes](maxlen=_MOST_KEPT)

  def photo(self, number: int) -> bytes:
    """Returns a photograph's bytes, which are empty if the stream ends before it."""
    with self._lock:
      if number < self._read - len(self._latest):
        self._photos, self._read = self._stream(), 0
        self._latest.clear()
      for photo in itertools.islice(self._photos, max(0, number + 1 - self._read)):
        self._latest.append(photo)
        self._read += 1
        while (
          len(self._latest) > _FEWEST_KEPT and sum(map(len, self._latest)) > _KEPT_BYTES
        ):
          self._latest.popleft()
      return self._latest[number - self._read] if number < self._read else b""


@functools.lru_cache(_OPEN_STREAMS)
def _cursor(
  modified: float, stream: Callable[..., Iterator[bytes]], *place: object
) -> _Cursor:
  """Returns a stream's shared cursor. `modified` gives a rewritten file a new one."""
  return _Cursor(functools.partial(stream, *place))


def _read_in_order(
  stream: Callable[..., Iterator[bytes]], path: Path, *position: int
) -> bytes:
  *place, number = position
  modified = storage.modified(path)
  with _LOCK:
    cursor = _cursor(modified, stream, path, *place)
  return cursor.photo(number)


def _parquet_photos(path: Path, column: int, group: int) -> Iterator[bytes]:
  with open_parquet(path) as file:
    name = file.schema_arrow.names[column]
    yield from (photo_in(row[name])[0] or b"" for row in rows_in(file, group, [name]))


def _tar_photos(path: Path) -> Iterator[bytes]:
  with open_tar(path) as tar:
    photos = (member for member in members_of(tar) if names.has_suffix(member.name))
    yield from (content_of(tar, member) for member in photos)


# Each reader takes a file and a position. In Parquet, that is a column, a row group and
# a row. In a tar it is an offset and a size, and in a compressed one a photo's number.
READERS: dict[str, Callable[..., bytes]] = {
  "parquet": functools.partial(_read_in_order, _parquet_photos),
  "tar": storage.read_range,
  "tgz": functools.partial(_read_in_order, _tar_photos),
}
