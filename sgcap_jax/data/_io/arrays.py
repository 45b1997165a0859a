"""Reads and validates arrays from JSON, HDF5 and NumPy files, without running code.

A pickle can call only what `find_class` returns. NumPy's real classes trust a pickle's
state, so `find_class` returns stand-ins that merely record their arguments.
"""

import contextlib
import io
import math
import os
import pickle
import pickletools
import re
import warnings
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING, Any

import numpy as np
from etils.epath import Path
from numpy.lib import format as npy

from sgcap_jax._errors import UserError
from sgcap_jax.data._io import limits

if TYPE_CHECKING:
  import h5py

_PLAIN_TYPE = re.compile(r"[<>|=][biufSU][0-9]{1,4}")


@contextlib.contextmanager
def decoding(where: str, kind: str) -> Iterator[None]:
  """Turns any error raised while decoding a damaged file into a `UserError`."""
  try:
    yield
  except UserError:
    raise
  except Exception as error:
    raise UserError(
      f"{where} is damaged, or is not {kind} ({type(error).__name__}: {error!s:.200})."
    ) from error


def open_hdf5(local_path: os.PathLike[str] | str) -> "h5py.File":
  import h5py  # It is imported lazily so that the speed benchmark runs without h5py.

  return h5py.File(local_path)


def dataset(file: "h5py.File", name: str, where: str) -> "h5py.Dataset":
  """Opens a dataset in an HDF5 file. Raises if it links to data in another file."""
  import h5py

  if (link := file.get(name, getlink=True)) is None:
    raise UserError(f"{where} has no {name}.")
  data = None if isinstance(link, h5py.ExternalLink) else file[name]
  if data is None or data.file != file or data.external or data.is_virtual:
    raise UserError(
      f"{where}: {name} is a link to another file. Copy its numbers into this one."
    )
  return data


def numbers(value: object, shape: tuple[int | None, ...], where: str) -> np.ndarray:
  """Returns `value` as a finite array of `shape`, in which None allows any length."""
  with decoding(where, "an array"):
    array = np.asarray(value)
  if not array.size and not shape[0]:
    array = np.zeros([0, *(n or 1 for n in shape[1:])])
  if array.ndim != len(shape) or any(
    wanted not in (None, n) for wanted, n in zip(shape, array.shape, strict=True)
  ):
    wanted = ", ".join("any" if n is None else str(n) for n in shape)
    raise UserError(f"{where} has the shape {list(array.shape)}, not [{wanted}].")
  if array.dtype.kind not in "fiu" or not np.isfinite(array).all():
    raise UserError(f"{where} holds values that are not finite numbers.")
  return array


def indices(array: np.ndarray, first: int, last: int, where: str) -> np.ndarray:
  """Checks that an array holds integers from `first` to `last`, and makes it int32."""
  if (wrong := (array < first) | (array > last) | (array % 1 != 0)).any():
    raise UserError(f"{where} has {array[wrong][0]:g}, not from {first} to {last}.")
  return array.astype(np.int32)


def npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
  """Reads a `.npy` header, and returns (shape, fortran_order, dtype)."""
  is_first = npy.read_magic(file) == (1, 0)
  with warnings.catch_warnings(action="ignore"):  # NumPy warns of files from Python 2.
    return (npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0)(file)


def check_regions(
  shape: tuple[int, ...], dtype: np.dtype, where: str
) -> tuple[int, int]:
  """Checks a [N, D] or [H, W, D] feature shape, and returns (region count, D)."""
  if len(shape) not in (2, 3) or dtype.kind not in "fiu" or min(shape) < 1:
    raise UserError(f"{where} is {dtype} {list(shape)}, not a row for each region.")
  limits.check(count := math.prod(shape[:-1]), "boxes", where)
  limits.check(shape[-1], "numbers in a feature", where)
  return count, shape[-1]


class _StandIn:
  """A safe substitute for a pickled NumPy class. It only saves arguments and state."""

  state: Any = None

  def __init__(self, *arguments: Any) -> None:
    self.arguments = arguments

  def __setstate__(self, state: Any) -> None:
    self.state = state


def _as_array(dtype: _StandIn, data: str | bytes) -> np.ndarray:
  if not _PLAIN_TYPE.fullmatch(code := dtype.state[1] + dtype.arguments[0]):
    raise ValueError(f"it holds an array of the type {code}")
  return np.frombuffer(data.encode("latin-1") if isinstance(data, str) else data, code)


class _Unpickler(pickle.Unpickler):
  def find_class(self, module: str, name: str) -> object:
    if (module, name) in (("_codecs", "encode"), ("__builtin__", "bytes")):
      return lambda text="", *_: text
    if (module, name) == ("collections", "OrderedDict"):
      return lambda items=(): dict(items)
    if module.partition(".")[0] == "numpy":
      if name in ("_reconstruct", "ndarray", "dtype"):
        return type(name, (_StandIn,), {})
      if name == "scalar":
        return lambda dtype, data: _as_array(dtype, data).item()
    raise pickle.UnpicklingError(f"it would run {module}.{name}, which is not allowed")


def load_dict(path: Path) -> dict[Any, Any]:
  """Loads a dictionary that `np.save` wrote, under Python 2 or 3."""
  limits.check(length := path.stat().length, limits.RECORD, str(path))
  with decoding(str(path), "a pickled dictionary of arrays"):
    file = io.BytesIO(path.read_bytes())
    npy_header(file)
    data = file.read()
    for code, argument, _ in pickletools.genops(data):
      # A huge memo index in a damaged file would make the unpickler exhaust memory.
      if code.name.endswith("PUT") and int(argument or 0) > length:
        raise ValueError("it names a position past its end")
    (content,) = _Unpickler(io.BytesIO(data), encoding="latin-1").load().state[-1]
    if not isinstance(content, dict):
      raise UserError(f"{path} holds no dictionary.")
    return {key: _as_plain_value(value) for key, value in content.items()}


def _as_plain_value(value: object) -> object:
  """Converts an unpickled `_StandIn` to its array. Other values are unchanged."""
  if not isinstance(value, _StandIn):
    return value
  _, shape, dtype, is_fortran, data = value.state
  if isinstance(data, list):
    return data
  return _as_array(dtype, data).reshape(shape, order="F" if is_fortran else "C")
