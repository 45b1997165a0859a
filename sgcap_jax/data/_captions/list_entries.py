"""Parses a file that lists image names: text, a table, JSON, `.npy` or a pickle."""

import csv
import io
import itertools
import pickletools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from etils.epath import Path

from sgcap_jax._errors import UserError
from sgcap_jax._runtime import storage
from sgcap_jax.data._captions.formats import columns, table
from sgcap_jax.data._io import arrays, fields, names, streams
from sgcap_jax.data._io.issues import DataIssues

# Split lists in these binary formats are unsupported. Such a file is read only so that
# an error can ask the user to convert it to text.
BINARY_SUFFIXES = (".npy", ".pkl", ".pickle", ".p")
_NAME_AND_LABEL = re.compile(rf"(.+{names.PHOTO_SUFFIX})(?:#\d+|(\s.*))", re.IGNORECASE)
_REMARK = re.compile("split|set|type|mode|name|version|info")  # JSON metadata keys
_TITLE_LINES = 6  # A header is looked for in this many lines at the top of a file.
_PICKLE_CODES = 100_000  # Only this many of a pickle's instructions are read.
_LONGEST_LINE = 100_000


class Entry(NamedTuple):
  """An image name from a list file, with its location and the row's other cells."""

  where: str
  name: str
  cells: Sequence[str] = ()

  @property
  def split(self) -> str | None:
    """The split that a cell in `cells` names, if any does."""
    return next(filter(None, map(names.split_of_word, self.cells)), None)

  @property
  def labels(self) -> list[str]:
    """The words in `cells`, such as class labels, apart from split names."""
    return " ".join(x for x in self.cells if not names.split_of_word(x)).split()


def read(path: Path, issues: DataIssues) -> Iterator[Entry]:
  """Yields the image names that a list file holds. Text files are read lazily."""
  suffix = path.suffix.lower()
  if suffix == ".json":
    return _read_json(path)
  if suffix in columns.JSON_LINES:
    lines = streams.json_lines(path, issues)
    return (_parse_json_entry(value, where) for where, value in lines)
  if suffix in BINARY_SUFFIXES:
    return _read_binary(path)
  return _read_workbook(path) if suffix in columns.WORKBOOKS else _read_text(path)


def parse_json(content: object, where: str, key: str = "") -> Iterator[Entry]:
  """Yields image names from `[name]`, `{split: [name]}` or `{name: split}` JSON."""
  if isinstance(content, list):
    splits = [key] if names.split_of_word(key) else []
    for position, value in enumerate(content):
      entry = _parse_json_entry(value, f"{where}, entry {position}")
      yield entry._replace(cells=[*entry.cells, *splits])
  for key, value in content.items() if isinstance(content, dict) else ():
    is_split = isinstance(value, list) and names.split_of_word(key)
    is_name = names.has_suffix(key) or not _REMARK.search(key)
    if is_split or (isinstance(value, dict) and key.lower() in ("split", "splits")):
      yield from parse_json(value, f"{where}, {key}", key)
    elif is_name and isinstance(value, str) and names.split_of_word(value):
      yield Entry(f"{where}, key {fields.shown(key)}", key, [value])


def _read_json(path: Path) -> Iterator[Entry]:
  """Reads image names under JSON keys such as "train", or else under every key."""
  content = storage.read_json(path)
  if isinstance(content, dict) and names.split_of_file(path.name).split:
    content = content.get("images", content)
  if not isinstance(content, dict) or any(parse_json(content, str(path))):
    return parse_json(content, str(path))
  return _entries_under_any_key(content, str(path))


def _entries_under_any_key(content: dict[str, object], where: str) -> Iterator[Entry]:
  for key, value in content.items():
    if names.has_suffix(key):
      if isinstance(value, str | int):
        yield Entry(f"{where}, key {fields.shown(key)}", key, [str(value)])
    elif isinstance(value, dict):
      yield from _entries_under_any_key(value, f"{where}, {key}")
    elif isinstance(value, list) and all(isinstance(x, str | int) for x in value):
      yield from parse_json(value, f"{where}, {key}", key)


def _parse_json_entry(value: object, where: str) -> Entry:
  row = value if isinstance(value, dict) else {"name": value}
  keys = tuple(row)
  key = keys[at[0]] if (at := _name_columns(keys)) else "file_name"
  name = fields.identifier(row, key, where)
  return _entry(where, name, [str(row[other]) for other in keys if other != key])


def _read_binary(path: Path) -> Iterator[Entry]:
  """Yields possible image names from a `.npy` or pickle file, without unpickling.

  An array with repeated values is taken to hold labels, and yields nothing. Numbers
  count as image ids only if the file's name or contents mention a split, such as "val",
  and the file holds no other strings.
  """
  file = io.BytesIO(path.read_bytes())
  with arrays.decoding(str(path), "an array or a pickle"):
    if path.suffix.lower() == ".npy" and not arrays.npy_header(file)[2].hasobject:
      array = np.load(io.BytesIO(file.getvalue()), allow_pickle=False).squeeze()
      is_list = array.ndim < 2 and len(np.unique(array)) == array.size
      array = array.astype(str) if array.dtype.kind == "S" else array
      values = array.ravel().tolist() if is_list else []
    else:
      codes = itertools.islice(pickletools.genops(file), _PICKLE_CODES)
      values = [x for code, x, _ in codes if isinstance(x, str) or "INT" in code.name]
  texts = [value[:1000] for value in values if isinstance(value, str)]
  names_a_split = texts or names.split_of_file(path.name).split
  takes_numbers = names_a_split and all(map(names.split_of_word, texts))
  last_split: list[str] = []
  for value in values if takes_numbers else texts:
    if isinstance(value, str) and names.split_of_word(value):
      last_split = [value]
    elif type(value) in (str, int):
      yield Entry(str(path), str(value), last_split)


def _read_workbook(path: Path) -> Iterator[Entry]:
  """Yields each row's image name. A sheet called, say, "val" sets its rows' split."""
  for title, lines in table.cells_by_sheet(path).items():
    split = [title] if names.split_of_word(title) else []
    column = 0
    for number, cells in enumerate(lines, 1):
      name = next(filter(names.has_suffix, cells), None)
      if not name and number <= _TITLE_LINES and (at := _name_columns(cells)):
        column = at[0]
      elif name := name or "".join(cells[column : column + 1]):
        others = [cell for cell in cells if cell not in ("", name)]
        yield _entry(f"{path}, sheet {title!r}, row {number}", name, others + split)


def _read_text(path: Path) -> Iterator[Entry]:
  """Yields the image name on each line, allowing for a header and other columns."""
  if not (top := streams.top_lines(path)):
    raise UserError(f"{path} lists no images. Fill it in, or remove it.")
  marks = [mark for mark in "\t;|," if 2 * sum(mark in line for line in top) > len(top)]
  if len(top) == 1 and (listed := _names_on_one_line(top[0], marks)):
    yield from (Entry(f"{path}, line 1", name) for name in listed)
    return
  mark = [*marks, "\t" if names.split_of_file(path.name).split else " "][0]
  rows = _text_rows(path, mark)
  first_rows = list(itertools.islice(rows, _TITLE_LINES if marks else 1))
  column = header_end = 0
  for number, (_, cells) in enumerate(first_rows, 1):
    if (at := _name_columns(tuple(cells))) and not any(map(names.has_suffix, cells)):
      column, header_end = at[0], number
  split_is_first = all(names.split_of_word(line.split()[0]) for line in top)
  for where, cells in itertools.chain(first_rows[header_end:], rows):
    if mark == " " and not header_end:
      cells = _name_and_split(cells, split_is_first)
    name = next(filter(names.has_suffix, cells), [*cells[column:], ""][0])
    yield _entry(where, name, [cell for cell in cells if cell != name])


def _text_rows(path: Path, mark: str) -> Iterator[tuple[str, list[str]]]:
  for where, line in streams.placed_lines(path):
    text = line.strip()[:_LONGEST_LINE]
    reader = csv.reader([text], delimiter=mark, skipinitialspace=True)
    cells = [cell.strip() for cell in next(reader, [])]
    if any(cells) and not line.startswith("#"):
      yield where, cells


def _names_on_one_line(line: str, marks: list[str]) -> list[str]:
  """Splits a line such as `a.jpg, b.jpg` into image names. Other lines give []."""
  cells = line.strip("[]").split(marks[0] if marks else None)
  cells = list(filter(None, (cell.strip(" '\"") for cell in cells)))
  are_photos = all(map(names.has_suffix, cells))
  are_ids = len(cells) > 2 and all(re.fullmatch(r"\S*\d[^\s.]*", x) for x in cells)
  return cells if len(cells) > 1 and (are_photos or are_ids) else []


def _name_and_split(words: list[str], split_is_first: bool) -> list[str]:
  """Separates a name from its split: `my dog.jpg val` gives ["my dog.jpg", "val"]."""
  if len(words) > 1 and names.split_of_word(words[-1]):
    return [" ".join(words[:-1]), words[-1]]
  if len(words) > 1 and split_is_first:
    return [" ".join(words[1:]), words[0]]
  return [" ".join(words)]


def _entry(where: str, name: str, cells: list[str]) -> Entry:
  """Makes an `Entry`, reducing a name like `dog.jpg 3` or `dog.jpg#0` to `dog.jpg`."""
  if match := _NAME_AND_LABEL.fullmatch(name[:1000]):
    return Entry(where, match[1], [*(match[2] or "").split(), *cells])
  return Entry(where, name, cells)


def _name_columns(header: tuple[str, ...]) -> list[int]:
  return columns.CAPTIONS.roles(header).get("file_name", [])
