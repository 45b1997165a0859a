"""Copies finished files into a folder, and never replaces a file that differs.

A folder may already hold some of the same files, byte for byte, so that a copy that was
killed completes when it is run again.
"""

import re
import shutil
from collections.abc import Sequence

from etils.epath import Path

from sgcap_jax._errors import UserError, some
from sgcap_jax._runtime import storage
from sgcap_jax.data._store import digests

_SCRATCH_NAME = re.compile(r"\.[0-9a-f]{32}\.partial(\.\w+)?")  # `storage.replacing`'s


def copy(folder: Path, names: Sequence[str], out: Path) -> None:
  """Copies the named files in order, and deletes the scraps of a killed copy."""
  if out.is_file():
    raise UserError(f"--out is {out}, which is a file. Name a new folder.")
  present = _listing(out, names)
  scraps = [x for x in present if _SCRATCH_NAME.fullmatch(Path(x).name)]
  same = [x for x in present if x in names and _are_same(folder / x, out / x)]
  # Hidden files may stay, so that the folder can be a fresh clone.
  if taken := [x for x in present if x not in (*scraps, *same) and x[0] != "."]:
    raise UserError(f"{out} already holds {some(taken)}. Name a new or empty folder.")
  for name in scraps:
    (out / name).unlink()
  for name in names:
    if name not in same:
      with storage.replacing(out / name) as scratch:
        shutil.copyfile(folder / name, scratch)


def _listing(out: Path, names: Sequence[str]) -> list[str]:
  """What `out` holds. A subfolder that the names use is listed by its contents."""
  subfolders = {name.split("/")[0] for name in names if "/" in name}
  listed = []
  for path in storage.children(out):
    if path.name in subfolders and path.is_dir():
      listed += [f"{path.name}/{x.name}" for x in storage.children(path)]
    else:
      listed.append(path.name)
  return listed


def _are_same(new: Path, old: Path) -> bool:
  return old.is_file() and len(set(digests.of_files([new, old], None))) == 1
