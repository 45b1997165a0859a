"""Saves captions as files, for `caption --format`, and replaces none of the user's."""

import abc
import collections
import contextlib
import functools
import json
import os
import zlib
from collections.abc import Mapping, Sequence

from etils.epath import Path

from sgcap_jax._errors import UserError, check_choice, some
from sgcap_jax._pipeline.runs import outputs
from sgcap_jax._runtime import storage
from sgcap_jax.data._captions.formats.text_lines import SIDECAR_SUFFIXES
from sgcap_jax.data._io import names
from sgcap_jax.data._records import Record
from sgcap_jax.data._store import digests

_MARKED_BYTES = 2**16


def with_prefix(line: Record, prefix: str) -> Record:
  """Puts `prefix` before each caption of a line, with a space if it lacks one."""
  if prefix and prefix[-1].isascii() and not prefix[-1].isspace():
    prefix += " "
  texts: Record = {
    key: prefix + line[key] for key in ("caption", "text") if key in line
  }
  if "captions" in line:
    texts["captions"] = [with_prefix(x, prefix) for x in line["captions"]]
  return line | texts


class Writer(abc.ABC):
  """Saves the captions of the photographs at `paths`, which are files or folders.

  The folder `out` mirrors their subfolders. By default it is their own folder.
  """

  def __init__(self, paths: Sequence[Path], out: str | None) -> None:
    if any(map(storage.is_remote, [*paths, out or ""])):
      raise UserError(
        "Captions are saved only for local photographs, in a local folder. For gs://, "
        "send the JSON Lines that `caption` prints to a file."
      )
    # A link inside a named folder keeps its own place, so only the folder is resolved.
    folders = (path if path.is_dir() else path.parent for path in paths)
    self._tops = {folder: storage.absolute(folder) for folder in dict.fromkeys(folders)}
    self._common = Path(os.path.commonpath(self._tops.values()))
    self._out = storage.absolute(out) if out else self._common
    if self._out.is_file():
      raise UserError(f"--out is {out}, which is a file. Name a folder.")
    if all(top.is_relative_to(self._out) for top in self._tops.values()):
      self._common = self._out
    self._ledger = storage.cache_dir() / "captioned" / digests.of_value(str(self._out))

  def _place(self, photo: Path) -> Path:
    top = next(x for x in (photo, *photo.parents) if x in self._tops)
    return self._tops[top] / photo.relative_to(top)

  def name(self, photo: Path) -> str:
    """Returns a photograph's path, as `out` mirrors it."""
    return os.path.relpath(self._place(photo), self._common)

  @abc.abstractmethod
  def earlier(self, photo: Path) -> Path | None:
    """Returns the file that already has a caption of `photo`, if there is one."""

  def save(self, photo: Path, line: Record) -> Path:
    """Saves what `caption` would print for `photo`, and returns the file."""
    file = self._save(photo, line)
    if self._out != self._common:
      # Without a ledger, `check_same_photos` merely has nothing to go by.
      with contextlib.suppress(OSError):
        self._ledger.parent.mkdir(parents=True, exist_ok=True)
        with self._ledger.open("a") as ledger:
          ledger.write(f"{self._entry(photo, file)} {_mark(photo)}\n")
    return file

  @abc.abstractmethod
  def _save(self, photo: Path, line: Record) -> Path: ...

  def _entry(self, photo: Path, file: Path) -> str:
    """Names the place in `file` that has the photograph's caption, for the ledger."""
    return digests.of_value([str(file), names.clean_path(self.name(photo))])

  def check_same_photos(self, passed: Mapping[Path, Path]) -> None:
    """Raises if `out` has the captions of other photographs under these ones' names.

    `passed` maps photographs to their `earlier` files. Cameras repeat their names, so a
    ledger in the cache notes what was captioned.
    """
    words = self._ledger.read_text().split() if self._ledger.exists() else []
    marks = dict(zip(words[::2], words[1::2], strict=False))
    noted = ((x, marks.get(self._entry(x, file))) for x, file in passed.items())
    if others := [x for x, mark in noted if mark and x.is_file() and mark != _mark(x)]:
      raise UserError(
        f"{self._out} has captions of other photographs with the names of "
        f"{some(others)}. Name another --out."
      )


def _mark(photo: Path) -> str:
  """Hashes a file's size and beginning, which tell it from others of its name."""
  with open(photo, "rb") as file:
    return f"{os.path.getsize(photo)}-{zlib.crc32(file.read(_MARKED_BYTES))}"


class _Texts(Writer):
  """Writes `dog.txt` for `dog.jpg`, or `dog.jpg.txt` if there is a `dog.png` too."""

  def __init__(self, paths: Sequence[Path], out: str | None) -> None:
    super().__init__(paths, out)
    self._texts_in = functools.cache(_texts_by_stem)
    self._stems_in = functools.cache(_count_stems)

  def earlier(self, photo: Path) -> Path | None:
    texts = self._texts_in((self._out / self.name(photo)).parent)
    return texts.get(photo.name.casefold()) or texts.get(photo.stem.casefold())

  def _entry(self, photo: Path, file: Path) -> str:
    return digests.of_value(str(file))

  def _save(self, photo: Path, line: Record) -> Path:
    folder = (self._out / self.name(photo)).parent
    namesakes = self._stems_in(self._place(photo).parent)[photo.stem.casefold()]
    is_ambiguous = namesakes > 1 or names.has_suffix(photo.stem)
    file = folder / f"{photo.name if is_ambiguous else photo.stem}.txt"
    texts = (" ".join(x["text"].split()) for x in line.get("captions", [line]))
    outputs.write(file, "".join(f"{text}\n" for text in texts).encode())
    return file


def _texts_by_stem(folder: Path) -> dict[str, Path]:
  files = (x for x in storage.children(folder) if x.suffix.lower() in SIDECAR_SUFFIXES)
  return {file.stem.casefold(): file for file in files}


def _count_stems(folder: Path) -> collections.Counter[str]:
  photos = (x for x in storage.children(folder) if names.has_suffix(x.name))
  return collections.Counter(photo.stem.casefold() for photo in photos)


class _Lines(Writer):
  """Adds a line of JSON for each photograph to one file, whose lines all stay."""

  file_name, name_key = "captions.jsonl", "file"

  def __init__(self, paths: Sequence[Path], out: str | None) -> None:
    super().__init__(paths, out)
    if not out and self._common not in self._tops.values():
      raise UserError(f"{self.file_name} needs --out, for photographs in two folders.")
    self._file = self._out / self.file_name
    content = self._file.read_bytes() if self._file.exists() else b""
    self._line_end = b"\n" if content and not content.endswith(b"\n") else b""
    self._saved = set()
    for number, line in enumerate(content.splitlines(), 1):
      if line.strip():
        self._saved.add(names.clean_path(self._name_in(line, number)))

  def _name_in(self, line: bytes, number: int) -> str:
    try:
      row = json.loads(line.decode("utf-8-sig"))
    except (ValueError, RecursionError):
      row = None
    if not (isinstance(row, dict) and self._fits(row)):
      raise UserError(
        f"{self._file}, line {number} is not as `sgcap caption` writes it, so nothing "
        "is added to that file. Name another --out."
      )
    return str(row[self.name_key])

  def _fits(self, row: Record) -> bool:
    return row.keys() >= {"file", "caption", "text", "objects"}

  def _row(self, line: Record) -> Record:
    return line

  def earlier(self, photo: Path) -> Path | None:
    return self._file if names.clean_path(self.name(photo)) in self._saved else None

  def _save(self, photo: Path, line: Record) -> Path:
    row = {self.name_key: self.name(photo)} | self._row(line)
    try:
      encoded = json.dumps(row, ensure_ascii=False).encode()
    except UnicodeError as error:
      raise UserError(f"The name of {photo} is not Unicode. Rename it.") from error
    self._out.mkdir(parents=True, exist_ok=True)
    with open(self._file, "ab") as file:  # One write, so a kill leaves whole lines.
      file.write(self._line_end + encoded + b"\n")
    self._line_end = b""
    return self._file


class _Metadata(_Lines):
  """Writes the `metadata.jsonl` of a Hugging Face image folder."""

  file_name, name_key = "metadata.jsonl", "file_name"

  def __init__(self, paths: Sequence[Path], out: str | None) -> None:
    super().__init__(paths, out)
    tables = (self._out / f"metadata.{suffix}" for suffix in ("csv", "parquet"))
    if rivals := [table for table in tables if table.exists()]:
      raise UserError(
        f"{some(rivals)} exists, and an image folder has one table. Name another --out."
      )

  def _fits(self, row: Record) -> bool:
    return row.keys() == {"file_name", "text"}

  def _row(self, line: Record) -> Record:
    return {"text": line["text"]}


_FORMATS: dict[str, type[Writer]] = dict(jsonl=_Lines, txt=_Texts, metadata=_Metadata)


def writer(format: str | None, paths: Sequence[Path], out: str | None) -> Writer | None:
  """Makes the writer of `format`, or returns None if the captions are to be printed."""
  check_choice("--format", format := format or "jsonl", _FORMATS)
  return _FORMATS[format](paths, out) if out or format != "jsonl" else None
