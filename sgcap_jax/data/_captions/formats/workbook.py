"""Excel's workbooks: one sheet of captions, or a sheet for each split."""

import itertools
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import openpyxl

from sgcap_jax._errors import UserError, some
from sgcap_jax._runtime import storage
from sgcap_jax.data._captions.formats import rows
from sgcap_jax.data._captions.formats.source import WORKBOOKS, Source
from sgcap_jax.data._io import names
from sgcap_jax.data._io.issues import DataIssues
from sgcap_jax.data._records import CaptionedImage

_READABLE = (".xlsx", ".xlsm")
_ROWS_ABOVE_HEADER = 50


class _Sheet(NamedTuple):
  title: str
  start: int  # the number of the header's row
  lines: list[tuple[str, ...]]  # from the header on


def detect(source: Source) -> bool:
  return source.suffix in WORKBOOKS and bool(_sheets(source, _ROWS_ABOVE_HEADER))


def read(source: Source, issues: DataIssues) -> list[CaptionedImage]:
  if not (sheets := _sheets(source)):
    raise UserError(
      f"No sheet of {source.path} has a header with the columns file_name and caption. "
      "Add one, or rename them."
    )
  if len(sheets) > 1 and not all(names.split_of_word(x.title) for x in sheets):
    raise UserError(
      f"{source.path} has captions on the sheets {some([x.title for x in sheets])}. "
      "Keep one, or call them train, val and test."
    )
  found = itertools.chain.from_iterable(_rows(x, source, issues) for x in sheets)
  return rows.read(found, issues)


def _rows(sheet: _Sheet, source: Source, issues: DataIssues) -> Iterator[rows.Row]:
  where, header = f"{source.path}, sheet {sheet.title!r}, row", sheet.lines[0]
  lines = (
    (f"{where} {number}", cells + ("",) * len(header))
    for number, cells in enumerate(sheet.lines, sheet.start)
    if any(cells) and cells != header
  )
  found = rows.of_cells(header, f"{where} {sheet.start}", lines, source.naming, issues)
  return rows.in_split(names.split_of_word(sheet.title), found)


def _sheets(source: Source, most: int | None = None) -> list[_Sheet]:
  """The visible sheets that have a header."""
  found = []
  for title, lines in cells_by_sheet(source, most).items():
    top = lines[:_ROWS_ABOVE_HEADER]
    if at := [i for i, cells in enumerate(top) if source.naming.fits(cells)]:
      found.append(_Sheet(title, at[0] + 1, lines[at[0] :]))
  return found


def cells_by_sheet(
  source: Source, most: int | None
) -> dict[str, list[tuple[str, ...]]]:
  if source.suffix not in _READABLE:
    raise UserError(f"{source.path} cannot be read. Save it as .xlsx or 'CSV UTF-8'.")
  found = {}
  try:
    with storage.open_binary(source.path) as file, warnings.catch_warnings():
      warnings.simplefilter("ignore")  # They are about styles and extensions.
      book = openpyxl.load_workbook(file, read_only=True, data_only=True)
      for sheet in (x for x in book.worksheets if x.sheet_state == "visible"):
        sheet.reset_dimensions()  # type: ignore[union-attr]  # Writers misstate them.
        lines = itertools.islice(sheet.iter_rows(values_only=True), most)
        found[sheet.title] = [tuple(map(_text, cells)) for cells in lines]
  except Exception as error:  # Those of zip files, of XML and of openpyxl itself.
    raise UserError(
      f"Cannot read the workbook {source.path}: {error}. Save it again as .xlsx."
    ) from error
  return found


def _text(value: object) -> str:
  return "" if value is None else str(value).strip()
