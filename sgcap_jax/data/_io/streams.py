"""Reads text and JSON files one record at a time."""

import codecs
import contextlib
import io
import itertools
import json
import re
from collections.abc import Generator, Iterator

from etils.epath import Path

from sgcap_jax._errors import UserError
from sgcap_jax._runtime import storage
from sgcap_jax.data._io import limits
from sgcap_jax.data._io.issues import DataIssues
from sgcap_jax.data._records import Json

_CHUNK = 2**24
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_VALUE, _COLON, _END = map(re.compile, (r"\S", r"\s*:\s*", r"\s*([,\]}])"))
_decode = json.JSONDecoder().raw_decode


def top_lines(path: Path, count: int = 50) -> list[str]:
  """Reads the first lines of a text file, stripped, and leaves out blank ones."""
  return [x.strip() for x in itertools.islice(lines(path), count) if x.strip()]


def lines(path: Path) -> Iterator[str]:
  """Yields the lines, with endings, of a UTF-8 file or a UTF-16 file with a BOM."""
  with storage.open_binary(path) as raw:
    is_wide = raw.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    raw.seek(0)
    encoding = "utf-16" if is_wide else "utf-8-sig"
    file = io.TextIOWrapper(raw, encoding, "surrogateescape", newline="")
    for number in itertools.count(1):
      try:
        line = file.readline(limits.most(limits.RECORD) + 1)
      except UnicodeError as error:
        raise UserError(f"{path} is damaged UTF-16 text. Save it again.") from error
      if not line:
        return
      if _NOT_TEXT.search(line):
        raise UserError(
          f"{path}, line {number} is not UTF-8 text. Save it as UTF-8, which a "
          "spreadsheet calls 'CSV UTF-8'."
        )
      if len(line) > limits.most(limits.RECORD):
        limits.check(len(line), limits.RECORD, f"{path}, line {number}")
      yield line


def placed_lines(path: Path) -> Iterator[tuple[str, str]]:
  """Yields (location for error messages, line) for each line that is not blank."""
  numbered = enumerate(lines(path), 1)
  return ((f"{path}, line {number}", line) for number, line in numbered if line.strip())


def json_lines(path: Path, issues: DataIssues) -> Iterator[tuple[str, Json]]:
  """Yields (location for error messages, JSON value) for each line."""
  for where, line in placed_lines(path):
    try:
      yield where, json.loads(line)
    except ValueError as error:
      issues.refuse(f"{where} is not one JSON value: {getattr(error, 'msg', error)}.")
    except RecursionError:
      issues.refuse(f"{where} is nested too deeply.")


def json_items(path: Path, kind: type | None = None) -> Generator[Json, None, None]:
  """Streams (index, value) from a JSON list, or (key, value) from a JSON object."""
  count = 0
  try:
    with storage.open_binary(path) as raw:
      encoding = json.detect_encoding(raw.read(4))
      raw.seek(0)
      for key, value in _items(io.TextIOWrapper(raw, encoding), kind):
        yield count if key is None else key, value
        count += 1
  except (ValueError, RecursionError) as error:
    why = getattr(error, "msg", error)
    why = "nested too deeply" if isinstance(error, RecursionError) else why
    shape = "object" if kind is dict else "list" if kind else "list or object"
    raise UserError(
      f"{path}, entry {count}: {why}. The file should be one whole, non-empty JSON "
      f"{shape}. If it was cut short, get it again."
    ) from error


def first_keys(path: Path) -> list[str]:
  """Reads the keys of the first entry of a JSON list or object."""
  with contextlib.closing(json_items(path)) as items:
    _, entry = next(items)
  return list(entry) if isinstance(entry, dict) else []


def _items(file: io.TextIOWrapper, kind: type | None) -> Iterator[tuple[Json, Json]]:
  """Yields (key or None, value) from a JSON object or list, reading it in chunks."""
  text = file.read(_CHUNK).lstrip()
  at, mark = 1, ","  # Begin after the opening bracket, as if after a comma.
  has_keys = kind is dict if kind else text.startswith("{")
  opening, closing = "{}" if has_keys else "[]"
  if not text.startswith(opening):
    raise ValueError(f"the file begins with {text[:20]!r}")
  while mark == ",":
    try:
      key, value, mark, at = _entry(text, at, has_keys)
    except ValueError as error:  # The entry may just go on in the next chunk.
      if len(text) - at > (most := limits.most(limits.RECORD)):
        why = f"the entry is damaged, or has over {most:,} characters"
        raise ValueError(why) from error
      if not (more := file.read(_CHUNK)):
        raise
      text, at = text[at:] + more, 0
    else:
      yield key, value
  if mark != closing or (text[at:] + file.read(_CHUNK)).strip():
    raise ValueError("there is text after the end")


def _entry(text: str, at: int, has_key: bool) -> tuple[Json, Json, str, int]:
  """Parses the JSON entry at offset `at` into (key, value, delimiter, next offset)."""
  key = None
  value, at = _decode(text, start.start() if (start := _VALUE.search(text, at)) else at)
  if has_key:
    if not isinstance(key := value, str) or not (colon := _COLON.match(text, at)):
      raise ValueError("expecting a key and a colon")
    value, at = _decode(text, colon.end())
  if not (end := _END.match(text, at)):
    raise ValueError("expecting a comma or the end")
  return key, value, end[1], end.end()
