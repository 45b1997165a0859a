"""Reads tables with named columns: CSV, TSV, JSON Lines, JSON and workbooks."""

import csv
import itertools
import re
import warnings
from collections.abc import Iterator
from typing import NamedTuple

from etils.epath import Path

from sgcap_jax._errors import UserError, some
from sgcap_jax._runtime import storage
from sgcap_jax.data._captions.formats import columns, conversations, rows
from sgcap_jax.data._captions.formats.columns import CaptionSource, Naming
from sgcap_jax.data._io import fields, names, streams
from sgcap_jax.data._io.issues import DataIssues
from sgcap_jax.data._records import CaptionedImage

TEXT_SUFFIXES = (".csv", ".tsv", ".txt", *columns.JSON_LINES)
_TOP_ROWS = 50  # A header or a valid JSON entry is looked for in this many rows.
_QUOTING = 'Put a cell in quotes if it holds a {!r} or a line break, and write " as "".'
# One row of Kaggle's Flickr30k lacks its second separator.
_BROKEN_ROW = re.compile(r"(2199200615\.jpg\| 4) {2,}(?=[^|]+$)")
_SheetCells = list[tuple[str, ...]]


class _Header(NamedTuple):
  line: int
  delimiter: str
  cells: tuple[str, ...]
  roles: columns.Roles


def is_text(source: CaptionSource) -> bool:
  is_lines = source.suffix in columns.JSON_SUFFIXES and source.json is None
  return (is_lines or source.is_text) and has_columns(source.path, source.naming)


def has_columns(path: Path, naming: Naming = columns.CAPTIONS) -> bool:
  """Tells whether a text file has columns of file names and captions.

  A badly encoded table gives True, so that its reader can report the encoding error.
  """
  try:
    streams.top_lines(path)
  except UserError:
    return path.suffix.lower() != ".txt"
  try:
    if not _has_json_lines(path):
      return bool(_find_header(path, naming))
    first = itertools.islice(streams.json_lines(path, DataIssues()), 1)
    return bool(list(rows.from_objects(first, naming, DataIssues())))
  except UserError:
    return False


def read_text(source: CaptionSource, issues: DataIssues) -> list[CaptionedImage]:
  path, naming = source.path, source.naming
  if _has_json_lines(path):
    objects = streams.json_lines(path, issues)
    return rows.read(rows.from_objects(objects, naming, issues), issues)
  header = _find_header(path, naming)
  lines, where = _delimited_rows(path, header, issues), f"{path}, line {header.line}"
  return rows.read(rows.from_cells(header.cells, where, lines, naming, issues), issues)


def _has_json_lines(path: Path) -> bool:
  """Tells whether a file is JSON Lines, by its suffix or else by its first line."""
  if path.suffix.lower() in columns.JSON_SUFFIXES:
    return True
  return "".join(streams.top_lines(path)[:1]).startswith('{"')


def _find_header(path: Path, naming: Naming) -> _Header:
  top = list(itertools.islice(streams.lines(path), _TOP_ROWS))
  header = None
  for number, line in enumerate(top, 1):
    for delimiter in ",;\t|":
      reader = csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True)
      if naming.fits(cells := tuple(cell.strip() for cell in next(reader, []))):
        # A title line such as "Photos, captions" can look like a header, so a match on
        # the next non-blank line replaces it.
        header = _Header(number, delimiter, cells, naming.roles(cells))
        break
    if header and header.line < number and line.strip(",;|\t \r\n"):
      break
  if not header:
    raise _no_header(path, next(filter(None, map(str.strip, top)), ""), naming)
  return header


def _no_header(path: Path, first: str, naming: Naming) -> UserError:
  """Makes the error for a table without the needed columns, given its first line."""
  if re.search(r"(?:^|[,;\t|])[ \"]*https?://", first):
    return UserError(f"{path} has a column of web addresses. {names.DOWNLOAD_FIRST}")
  cells = max(
    (next(csv.reader([first[:10_000]], delimiter=x), []) for x in ",;\t|"), key=len
  )
  needed = [naming.chosen.get(role, role) for role in ("file_name", "caption")]
  return UserError(
    f"{path} has no header with the columns {' and '.join(needed)}. Add one, or rename "
    f"them. Its first line has: {some([*map(fields.shown, cells)], 30) or 'nothing'}."
    f"{naming.advice}"
  )


def _delimited_rows(
  path: Path, header: _Header, issues: DataIssues
) -> Iterator[tuple[str, list[str]]]:
  """Yields the location and the cells of each row below the header."""
  start = header.line + 1
  row_lines: list[str] = []  # A quoted line break spreads one row over several lines.

  def feed() -> Iterator[str]:
    for line in itertools.islice(streams.lines(path), header.line, None):
      line, repairs = _BROKEN_ROW.subn(r"\1| ", line)
      if repairs:
        issues.note("rows without a separator: repaired", f"{path}, line {start}")
      row_lines.append(line)
      yield line

  mark = header.delimiter
  reader = csv.reader(
    feed(), delimiter=mark, skipinitialspace=mark in ",;", strict=True
  )
  while True:
    try:
      parsed: list[str] | csv.Error = next(reader)
    except StopIteration:
      return
    except csv.Error as error:
      parsed = error
    end = start + len(row_lines) - 1
    where = f"{path}, line {start} to {end}" if end > start else f"{path}, line {start}"
    with issues.record():
      if isinstance(parsed, csv.Error):
        parsed = _split_despite_quotes(parsed, row_lines, mark, where)
      cells = [cell.strip() for cell in parsed]
      if any(cells) and tuple(cells) != header.cells:
        _check_row(cells, row_lines, header, where)
        cells = (cells + [""] * len(header.cells))[: len(header.cells)]
        _check_no_spill(cells, "".join(row_lines), header, where)
        yield where, cells
    start = end + 1
    row_lines.clear()


def _split_despite_quotes(
  error: csv.Error, lines: list[str], mark: str, where: str
) -> list[str]:
  """Splits a row that `csv` rejected, treating its quotes as text if that is safe."""
  if "field limit" in str(error) and len(lines) == 1:
    limit = csv.field_size_limit()
    raise UserError(f"{where} has a cell of over {limit:,} characters.")
  # Files separated by tabs or | seldom use CSV quoting, so their quotes are just text.
  if mark in ",;" or len(lines) > 1 or lines[0].count('"') % 2:
    advice = _QUOTING.format(mark)
    raise UserError(f"{where} has a stray quote, or is cut short ({error}). {advice}")
  return lines[0].split(mark)


def _check_row(cells: list[str], lines: list[str], header: _Header, where: str) -> None:
  """Raises if a row has too many or too few cells, or an unclosed quote."""
  advice = _QUOTING.format(header.delimiter)
  last_named = max(i for i, name in enumerate(header.cells) if name)
  if any(cells[last_named + 1 :]):
    raise UserError(f"{where} has more cells than the header has names. {advice}")
  # A row may omit trailing empty cells, but not the file name or the caption.
  is_ended = lines[-1].endswith(("\n", "\r"))
  last_needed = max(header.roles[role][0] for role in columns.NEEDED)
  if len(cells) <= (last_needed if is_ended else last_named):
    why = f"{where} is cut short: it has {len(cells)} of {len(header.cells)} cells."
    hint = "" if is_ended else " If the row is whole, end it with a line break."
    raise UserError(why + hint)
  if len(lines) > 1 and sum(_is_like_a_row(line, header) for line in lines) > 1:
    raise UserError(f"{where}: an unclosed quote has swallowed a row. {advice}")


def _is_like_a_row(line: str, header: _Header) -> bool:
  """Tells whether a line seems to start a table row: it has an image name or id."""
  column = header.roles["file_name"][0]
  cells = [cell.strip(' "\r\n') for cell in line.split(header.delimiter)]
  return len(cells) > max(1, column) and (
    cells[column].isdecimal() or any(map(names.has_suffix, cells))
  )


def _check_no_spill(cells: list[str], text: str, header: _Header, where: str) -> None:
  """Raises if an unquoted comma or semicolon has split a caption across two columns.

  There are two signs: a space follows that comma but not the row's real separators, or
  the next column is `group` and holds a sentence.
  """
  mark = header.delimiter
  for i in header.roles["caption"] if mark in ",;" else ():
    caption, rest = [*cells, ""][i : i + 2]
    if not caption or not rest or names.split_of_word(rest) or names.has_suffix(rest):
      continue
    before, unquoted, after = text.partition(caption + mark)
    if not unquoted or after.lstrip().startswith('"') or rest.isdecimal():
      continue
    has_odd_space = after.startswith(" ") and not before.endswith(" ")
    is_prose = len(rest.split()) > 3 or (" " in rest and rest.endswith((".", "!")))
    if has_odd_space or (is_prose and i + 1 in header.roles.get("group", ())):
      raise UserError(
        f"{where}: an unquoted {'comma' if mark == ',' else 'semicolon'} ends the "
        f"caption at {fields.shown(caption)}, and makes {fields.shown(rest)} its "
        f'{header.cells[i + 1]!r}. Put the whole caption in "quotes".'
      )


def is_json(source: CaptionSource) -> bool:
  """Tells whether JSON is a caption table: a list, or keyed by split or by image."""
  content = source.json
  if isinstance(content, dict) and not _json_sections(source):
    keys = itertools.islice(content, _TOP_ROWS)
    if not all(names.has_suffix(key) or any(map(str.isdigit, key)) for key in keys):
      return False
  return json_has_rows(source)


def json_has_rows(source: CaptionSource) -> bool:
  return bool(_json_sections(source)) or _is_json_table(source.json, source.naming)


def read_json(source: CaptionSource, issues: DataIssues) -> list[CaptionedImage]:
  """Reads JSON rows that are in a list, under a key, by split or by image."""
  parts = {}
  for key, section in (_json_sections(source) or {"": source.json}).items():
    where = f"{source.path}, {key}" if key else str(source.path)
    parts[key] = rows.from_objects(_json_objects(section, where), source.naming, issues)
  return _read_parts(parts, f"{source.path} has captions under each of", issues)


def _read_parts(
  parts: dict[str, Iterator[rows.Row]], problem: str, issues: DataIssues
) -> list[CaptionedImage]:
  """Reads and merges several tables, keyed by sheet title or JSON key, like "val"."""
  splits = {title: names.split_of_word(title) for title in parts}
  if len(parts) > 1 and not all(splits.values()):
    advice = "Keep one, or call them train, val and test."
    raise UserError(f"{problem} {some(parts)}. {advice}")
  marked = (
    (where, cells | {"section": [splits[title]]})
    for title, part in parts.items()
    for where, cells in part
  )
  return rows.read(marked, issues)


def _json_sections(source: CaptionSource) -> dict[str, object]:
  """Returns the caption tables nested in a JSON object, by key, such as "train"."""
  sections = {}
  for key, value in source.json.items() if isinstance(source.json, dict) else ():
    top = value[:_TOP_ROWS] if isinstance(value, list) else []
    top = [conversations.as_row(x, source.naming) for x in top]
    has_rows = any(isinstance(x, dict) and source.naming.fits(tuple(x)) for x in top)
    is_split = isinstance(value, dict) and names.split_of_word(key)
    if has_rows or (is_split and _is_json_table(value, source.naming)):
      sections[key] = value
  return sections


def _is_json_table(content: object, naming: Naming) -> bool:
  """Tells whether any of the first JSON entries has a file name and a text caption."""
  if not isinstance(content, list | dict) or not content:
    return False
  for _, row in itertools.islice(_json_objects(content, ""), _TOP_ROWS):
    row = conversations.as_row(row, naming)
    if isinstance(row, dict) and naming.fits(keys := tuple(row)):
      texts = list(rows.texts_in(row[keys[naming.roles(keys)["caption"][0]]]))
      if texts and all(isinstance(text, str) for text in texts):
        return True
  return False


def _json_objects(content: object, where: str) -> Iterator[tuple[str, object]]:
  """Yields (location for error messages, row) for each row of a JSON table.

  A `[name, caption]` pair or a `name: caption` item is converted to a dict.
  """
  if not isinstance(content, dict):
    for position, entry in enumerate(fields.entries(content, where)):
      if isinstance(entry, list) and len(entry) == 2 and _is_photo_name(entry[0]):
        entry = {"file_name": entry[0], "caption": entry[1]}
      yield f"{where}, entry {position}", entry
    return
  for key, value in content.items():
    are_rows = isinstance(value, list) and value and isinstance(value[0], dict)
    for entry in value if are_rows else [value]:
      entry = entry if isinstance(entry, dict) else {"caption": entry}
      if "image_id" not in entry and not names.has_suffix(key):
        entry = {"image_id": key, **entry}
      elif names.has_suffix(key) and not any(map(_is_photo_name, entry.values())):
        entry = {"file_name": key, **entry}
      yield f"{where}, key {fields.shown(key)}", entry


def _is_photo_name(value: object) -> bool:
  return isinstance(value, str) and names.has_suffix(value)


def is_workbook(source: CaptionSource) -> bool:
  return source.suffix in columns.WORKBOOKS and bool(_caption_sheets(source, _TOP_ROWS))


def read_workbook(source: CaptionSource, issues: DataIssues) -> list[CaptionedImage]:
  """Reads a workbook with one sheet of captions, or with a sheet for each split."""
  if not (sheets := _caption_sheets(source)):
    tops = [x for top in cells_by_sheet(source.path, 1).values() if top for x in top[0]]
    raise UserError(
      f"No sheet of {source.path} has a header with the columns file_name and caption. "
      f"Add one, or rename them. They begin: {fields.shown(tops)}."
      + source.naming.advice
    )
  parts = {}
  for title, (start, lines) in sheets.items():
    where, header = f"{source.path}, sheet {title!r}, row", lines[0]
    body = [
      (f"{where} {number}", cells + ("",) * len(header))
      for number, cells in enumerate(lines, start)
      if any(cells) and cells != header
    ]
    at = f"{where} {start}"
    parts[title] = rows.from_cells(header, at, body, source.naming, issues)
  return _read_parts(parts, f"{source.path} has captions on the sheets", issues)


def _caption_sheets(
  source: CaptionSource, most_rows: int | None = None
) -> dict[str, tuple[int, _SheetCells]]:
  """Finds the workbook's sheets that have a header with a caption column.

  Each sheet's title maps to the header's row number, and the rows from the header on.
  """
  sheets = {}
  for title, lines in cells_by_sheet(source.path, most_rows).items():
    if at := [i for i, x in enumerate(lines[:_TOP_ROWS]) if source.naming.fits(x)]:
      sheets[title] = at[0] + 1, lines[at[0] :]
  return sheets


def cells_by_sheet(path: Path, most_rows: int | None = None) -> dict[str, _SheetCells]:
  """Reads the cells of a workbook's visible sheets as text."""
  if path.suffix.lower() not in (".xlsx", ".xlsm"):
    raise UserError(f"{path} cannot be read. Save it as .xlsx or 'CSV UTF-8'.")
  import openpyxl  # Only a workbook needs this slow import.

  sheets = {}
  try:
    # openpyxl warns of styles and extensions, which do not matter here.
    with storage.open_binary(path) as file, warnings.catch_warnings(action="ignore"):
      book = openpyxl.load_workbook(file, read_only=True, data_only=True)
      for sheet in (x for x in book.worksheets if x.sheet_state == "visible"):
        # Some programs write a wrong size for a sheet, which would cut its rows short.
        sheet.reset_dimensions()  # type: ignore[union-attr]
        sheets[sheet.title] = [
          tuple("" if value is None else str(value).strip() for value in values)
          for values in itertools.islice(sheet.iter_rows(values_only=True), most_rows)
        ]
  except Exception as error:  # zipfile, XML and openpyxl raise many kinds of error.
    why = f"Cannot read the workbook {path}: {error}. Save it again as .xlsx."
    raise UserError(why) from error
  return sheets
