"""Parses a list of images' names: text, a table, JSON or JSON Lines."""

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from etils.epath import Path

from sgcap_jax._errors import UserError
from sgcap_jax._runtime import storage
from sgcap_jax.data._captions.formats import columns, workbook
from sgcap_jax.data._captions.formats.source import JSON_LINES, WORKBOOKS, Source
from sgcap_jax.data._io import fields, names, streams
from sgcap_jax.data._io.issues import DataIssues

JSON_SUFFIXES = (".json", *JSON_LINES)
_SUFFIX = "|".join(re.escape(suffix) for suffix in sorted(names.PHOTO_SUFFIXES))
_NAME_AND_LABEL = re.compile(rf"(.+(?:{_SUFFIX}))(?:#\d+|(\s.*))", re.IGNORECASE)
_REMARK = re.compile("split|set|type|mode|name|version|info")
_TITLE_LINES = 6  # that a header may be among
_LONGEST_LINE = 100_000


class Entry(NamedTuple):
  """One image's name in a list, with its place and the other cells of its row."""

  where: str
  name: str
  cells: Sequence[str] = ()

  @property
  def split(self) -> str | None:
    """The split that one of the cells names."""
    return next(filter(None, map(names.split_of_word, self.cells)), None)

  @property
  def labels(self) -> list[str]:
    """The words of the cells that name no split."""
    cells = (cell for cell in self.cells if not names.split_of_word(cell))
    return " ".join(cells).split()


def read(path: Path, issues: DataIssues) -> Iterator[Entry]:
  """Yields a file's entries. Text is read only as far as they are taken."""
  if path.suffix.lower() == ".json":
    yield from _of_json_file(path)
  elif path.suffix.lower() in JSON_LINES:
    for where, value in streams.json_lines(path, issues):
      yield _of_value(value, where)
  elif path.suffix.lower() in WORKBOOKS:
    yield from _of_workbook(path)
  else:
    yield from _of_text(path)


def of_json(content: object, where: str, cells: Sequence[str] = ()) -> Iterator[Entry]:
  """Yields the entries of a list, of lists by split, or of splits by image."""
  if isinstance(content, list):
    for position, value in enumerate(content):
      entry = _of_value(value, f"{where}, entry {position}")
      yield entry._replace(cells=[*entry.cells, *cells])
  elif isinstance(content, dict):
    for key, value in content.items():
      if isinstance(value, list) and names.split_of_word(key):
        yield from of_json(value, f"{where}, {key}", [key])
      elif isinstance(value, dict) and key.lower() in ("split", "splits"):
        yield from of_json(value, f"{where}, {key}")
      elif isinstance(value, str) and names.split_of_word(value) and _is_name(key):
        yield Entry(f"{where}, key {fields.shown(key)}", key, [value])


def _of_json_file(path: Path) -> Iterator[Entry]:
  """The entries by split or, if no key names one, those under every key."""
  content = storage.read_json(path)
  if isinstance(content, dict) and names.split_of_file(path.name).split:
    content = content.get("images", content)
  if not isinstance(content, dict) or any(of_json(content, str(path))):
    return of_json(content, str(path))
  return _under_any_key(content, str(path))


def _under_any_key(content: dict[str, object], where: str) -> Iterator[Entry]:
  for key, value in content.items():
    if names.has_suffix(key):
      if isinstance(value, str | int):
        yield Entry(f"{where}, key {fields.shown(key)}", key, [str(value)])
    elif isinstance(value, dict):
      yield from _under_any_key(value, f"{where}, {key}")
    elif isinstance(value, list) and all(isinstance(x, str | int) for x in value):
      yield from of_json(
        value, f"{where}, {key}", [key] * bool(names.split_of_word(key))
      )


def _is_name(key: str) -> bool:
  """Whether a key is an image's name, and not a remark such as `"type": "train"`."""
  return names.has_suffix(key) or not _REMARK.search(key)


def _of_value(value: object, where: str) -> Entry:
  row = value if isinstance(value, dict) else {"name": value}
  keys = tuple(row)
  key = keys[at[0]] if (at := _name_column(keys)) else "file_name"
  name = fields.identifier(row, key, where)
  return _entry(where, name, [str(row[other]) for other in keys if other != key])


def _of_workbook(path: Path) -> Iterator[Entry]:
  """Yields the name in each row. A sheet that is named after a split gives it."""
  for title, lines in workbook.cells_by_sheet(Source(path), None).items():
    split = [title] if names.split_of_word(title) else []
    column = 0
    for number, cells in enumerate(lines, 1):
      name = next(filter(names.has_suffix, cells), None)
      if not name and number <= _TITLE_LINES and (at := _name_column(cells)):
        column = at[0]
      elif name := name or "".join(cells[column : column + 1]):
        others = [cell for cell in cells if cell not in ("", name)]
        yield _entry(f"{path}, sheet {title!r}, row {number}", name, others + split)


def _of_text(path: Path) -> Iterator[Entry]:
  """Yields the name on each line, perhaps among other columns and below a header."""
  if not (top := streams.top_lines(path)):
    raise UserError(f"{path} lists no images. Fill it in, or remove it.")
  marks = [x for x in "\t;|," if 2 * sum(x in line for line in top) > len(top)]
  mark = [*marks, "\t" if names.split_of_file(path.name).split else " "][0]
  if len(top) == 1 and (listed := _names_in_a_row(top[0], marks)):
    yield from (Entry(f"{path}, line 1", name) for name in listed)
    return
  rows = _rows(path, mark)
  first_rows = list(itertools.islice(rows, _TITLE_LINES if marks else 1))
  column, start = 0, 0
  for i, (_, cells) in enumerate(first_rows):
    if (at := _name_column(tuple(cells))) and not any(map(names.has_suffix, cells)):
      column, start = at[0], i + 1
  split_is_first = all(names.split_of_word(line.split()[0]) for line in top)
  for where, cells in itertools.chain(first_rows[start:], rows):
    if mark == " " and not start:
      cells = _name_and_split(cells, split_is_first)
    name = next(filter(names.has_suffix, cells), [*cells[column:], ""][0])
    yield _entry(where, name, [cell for cell in cells if cell != name])


def _rows(path: Path, mark: str) -> Iterator[tuple[str, list[str]]]:
  for number, line in enumerate(streams.lines(path), 1):
    text = line.strip()[:_LONGEST_LINE]
    reader = csv.reader([text], delimiter=mark, skipinitialspace=True)
    cells = [cell.strip() for cell in next(reader, [])]
    if any(cells) and not line.startswith("#"):
      yield f"{path}, line {number}", cells


def _names_in_a_row(line: str, marks: list[str]) -> list[str]:
  """The names on a file's only line, if it has several and nothing else."""
  cells = line.strip("[]").split(marks[0] if marks else None)
  cells = list(filter(None, (cell.strip(" '\"") for cell in cells)))
  are_photos = all(map(names.has_suffix, cells))
  are_ids = len(cells) > 2 and all(re.fullmatch(r"\S*\d[^\s.]*", x) for x in cells)
  return cells if len(cells) > 1 and (are_photos or are_ids) else []


def _name_and_split(words: list[str], split_is_first: bool) -> list[str]:
  """Joins a line's words into a name, which may hold spaces, but for a split."""
  if len(words) > 1 and names.split_of_word(words[-1]):
    return [" ".join(words[:-1]), words[-1]]
  if len(words) > 1 and split_is_first:
    return [" ".join(words[1:]), words[0]]
  return [" ".join(words)]


def _entry(where: str, name: str, cells: list[str]) -> Entry:
  if match := _NAME_AND_LABEL.fullmatch(name[:1000]):
    return Entry(where, match[1], [*(match[2] or "").split(), *cells])
  return Entry(where, name, cells)


def _name_column(header: tuple[str, ...]) -> list[int]:
  return columns.CAPTIONS.roles(header).get("file_name", [])
