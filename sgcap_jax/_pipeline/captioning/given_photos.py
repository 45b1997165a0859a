"""The forms in which a program may pass a photograph."""

import io
import os
import tempfile
from collections.abc import Callable, Iterable
from typing import BinaryIO, TypeVar

import jax
import numpy as np
from etils.epath import Path
from PIL import Image

from sgcap_jax._errors import UserError
from sgcap_jax.data._images import photos

Bytes = bytes | bytearray | memoryview
Photo = str | os.PathLike[str] | Bytes | BinaryIO | Image.Image | np.ndarray | jax.Array
T = TypeVar("T")


def is_one(photo: object) -> bool:
  """Whether this is one photograph, and not several."""
  if isinstance(photo, np.ndarray | jax.Array):
    return photo.ndim != 4
  is_file = isinstance(photo, str | os.PathLike | Bytes) or hasattr(photo, "read")
  return is_file or not isinstance(photo, Iterable)


def load(photo: Photo, decode: Callable[[Path | Image.Image], T]) -> T:
  """Gives `decode` a photograph as a path or as a Pillow image."""
  if isinstance(photo, str | os.PathLike):
    return decode(Path(photo).expanduser())
  if isinstance(photo, io.TextIOBase):
    raise UserError("The photograph's file is open as text. Open it with 'rb'.")
  if hasattr(photo, "read"):
    if isinstance(photo, io.IOBase) and photo.seekable():
      photo.seek(0)  # A buffer that was just written is at its end.
    photo = photo.read()
  if not isinstance(photo, Bytes):
    return decode(photos.as_image(photo))
  # A file's bytes must give the pixels that the file does, so they take the same way.
  with tempfile.NamedTemporaryFile() as file:
    file.write(photo)
    file.flush()
    try:
      return decode(Path(file.name))
    except UserError as error:
      raise UserError(str(error).replace(file.name, "in these bytes")) from error
