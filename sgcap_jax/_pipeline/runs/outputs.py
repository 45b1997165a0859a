"""Writes output files without overwriting anything that the user could lose.

A file is overwritten only with identical bytes, or if it is an unedited earlier output
of the same `source`, a value that identifies the command's inputs. To recognise its
outputs later, this module caches a hash of each one's source and contents.
"""

import contextlib
import hashlib
import io
import itertools
import logging
import os
import pathlib
import re
from collections.abc import Iterable, Mapping, Sequence

from etils.epath import Path
from PIL import Image

from sgcap_jax._errors import UserError, some
from sgcap_jax._runtime import storage
from sgcap_jax.data._images import photo_files
from sgcap_jax.data._records import Record
from sgcap_jax.data._store import digests

_log = logging.getLogger(__name__)
SCORES, CAPTIONS, PER_IMAGE = "scores.json", "captions.json", "per_image.json"
_SCRATCH_NAME = re.compile(r"\.[0-9a-f]{32}\.partial(\.\w+)?")  # an unfinished file
Scores = Record  # as in `scores.json`: each metric, and how it was computed


def write_results(
  folder: Path, files: Mapping[str, object], may_fail: bool = False
) -> None:
  """Writes each value in `files` to `folder` as JSON, with its key as the file name.

  `files` must include `SCORES`. Old results with different scores are first backed up
  to `../earlier/`. With `may_fail`, an unwritable folder causes a warning rather than
  an error, so that the scores are still printed.
  """
  try:
    _keep_earlier(folder, files[SCORES])
    (folder / SCORES).unlink(missing_ok=True)  # A crash must not leave old scores.
    for name in sorted(files, key=SCORES.__eq__):
      storage.write_json(folder / name, files[name])
    _log.info("Wrote %s.", folder)
  except (UserError, OSError) as error:
    if not may_fail:
      raise
    _log.warning("The results are printed, but not saved. %s", error)


def _keep_earlier(folder: Path, scores: object) -> None:
  if not (file := folder / SCORES).exists():
    return
  if (text := file.read_text("utf-8")) == storage.json_text(scores):
    return
  kept = folder.parent / "earlier" / f"{folder.name}-{digests.of_value(text)[:8]}"
  for name in (CAPTIONS, PER_IMAGE, SCORES):
    if (folder / name).exists():
      storage.write_bytes(kept / name, (folder / name).read_bytes())
  _log.info("The earlier results of %s are now in %s.", folder.name, kept)


def named_file(flag: str, name: str | os.PathLike[str], *suffixes: str) -> Path:
  """Returns `name` as an absolute path. Raises unless it ends in one of `suffixes`."""
  if not os.fspath(name).lower().endswith(suffixes):
    raise UserError(f"{flag} is {name}, but its name should end in {suffixes[0]}.")
  return storage.absolute(name)


def is_earlier_output(file: Path, source: object) -> bool:
  """Tells whether `file` is an unedited output of `write` for the inputs `source`."""
  return file.is_file() and _receipt(source, file.read_bytes()).exists()


def may_write(file: Path, contents: bytes | None, source: object) -> bool:
  """Tells whether `file` is absent, empty, equal to `contents`, or an earlier output.

  `source` identifies the command's inputs. `contents` is None if not yet known.
  """
  is_same = file.is_file() and file.read_bytes() in (b"", contents)
  return not file.exists() or is_same or is_earlier_output(file, source)


def check_may_write(file: Path, contents: bytes | None, source: object) -> None:
  if not may_write(file, contents, source):
    raise UserError(
      f"{file} exists, and is not an unedited earlier output of the same command. "
      "Name another file, or delete that one."
    )


def write(file: Path, contents: bytes, source: object = None) -> None:
  """Writes `contents` to `file`, or raises if that would overwrite the user's data."""
  check_may_write(file, contents, source)
  storage.write_bytes(file, contents)
  if source is not None:
    receipt = _receipt(source, contents)
    # If the receipt cannot be saved, a rerun merely refuses to overwrite `file`.
    with contextlib.suppress(OSError):
      receipt.parent.mkdir(parents=True, exist_ok=True)
      receipt.touch()


def _receipt(source: object, contents: bytes) -> pathlib.Path:
  name = digests.of_value([source, hashlib.sha256(contents).hexdigest()])
  return storage.cache_dir() / "outputs" / name


class Album:
  """Saves drawings of photographs in a folder, adding `-2`, `-3`... to taken names.

  Args:
    folder: the folder to write the drawings to.
    photographs: all the photographs that will be drawn.
    maker: identifies the model and command, so that a rerun replaces its own drawings.
  """

  def __init__(
    self, folder: Path, photographs: Iterable[Path], maker: str = ""
  ) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    self._folder, self._maker = folder, maker
    resolved = (storage.absolute(str(path)) for path in photographs)
    self._taken = {path.name.lower() for path in resolved if path.parent == folder}
    self._earlier = {path.name.lower(): path for path in storage.children(folder)}

  def add(self, photograph: Path, picture: Image.Image | str) -> Path:
    """Saves a Pillow image as PNG, or a string as SVG, and returns the file's path."""
    if isinstance(picture, str):
      contents = picture.encode()
    else:
      picture.save(buffer := io.BytesIO(), "PNG", compress_level=1)
      contents = buffer.getvalue()
    source = [self._maker, digests.of_files([photograph], None)]
    ending = photo_files.DRAWING[isinstance(picture, str)]
    for number in itertools.count(1):
      name = photograph.stem[:60] + (f"-{number}" if number > 1 else "") + ending
      file = self._earlier.get(name.lower(), self._folder / name)
      if name.lower() not in self._taken and may_write(file, contents, source):
        break
    self._taken.add(name.lower())
    write(file, contents, source)
    return file


def deliver(folder: Path, names: Sequence[str], out: Path) -> None:
  """Copies the files `names` from `folder` to `out`, which must hold no other files.

  `out` may already hold some of them, so that an interrupted copy can be completed.
  """
  if out.is_file():
    raise UserError(f"--out is {out}, which is a file. Name a new folder.")
  present = _listing(out, names)
  scraps = [x for x in present if _SCRATCH_NAME.fullmatch(Path(x).name)]
  ours = [
    x
    for x in present
    if x in names and may_write(out / x, (folder / x).read_bytes(), None)
  ]
  # Hidden files may stay, so that the folder can be a fresh clone.
  if taken := [x for x in present if x not in (*scraps, *ours) and x[0] != "."]:
    raise UserError(f"{out} already holds {some(taken)}. Name a new or empty folder.")
  for name in scraps:
    (out / name).unlink()
  for name in names:
    write(out / name, (folder / name).read_bytes())


def _listing(out: Path, names: Sequence[str]) -> list[str]:
  """Lists the entries of `out`, and of each subfolder that a path in `names` is in."""
  subfolders = {name.split("/")[0] for name in names if "/" in name}
  listed = []
  for path in storage.children(out):
    if path.name in subfolders and path.is_dir():
      listed += [f"{path.name}/{x.name}" for x in storage.children(path)]
    else:
      listed.append(path.name)
  return listed
