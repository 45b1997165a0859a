"""The files that a command writes where the user says."""

import os

from etils.epath import Path

from sgcap_jax._errors import UserError
from sgcap_jax._runtime import storage
from sgcap_jax.data._store import digests

_MARKED_BYTES = 1024


def path(flag: str, name: str | os.PathLike[str], *suffixes: str) -> Path:
  """The named file. Its suffix keeps a slip from writing over another kind."""
  if not os.fspath(name).lower().endswith(suffixes):
    raise UserError(f"{flag} is {name}, but its name should end in {suffixes[0]}.")
  return storage.absolute(name)


def claim(file: Path, source: object) -> str:
  """Refuses a file that is not ours of the same `source`. Returns the mark to write.

  The mark must stand within the first or the last kilobyte of the file.
  """
  mark = f"sgcap:{digests.of_value(source)}"
  if file.exists():
    with storage.open_binary(file) as old:
      start = old.read(_MARKED_BYTES)
      old.seek(max(0, file.stat().length - _MARKED_BYTES))
      if mark.encode() not in start + old.read():
        raise UserError(
          f"{file} exists, and was not written from this input. Name another file "
          "with --out, or delete it."
        )
  return mark
