"""The rows of a CSV or TSV file, below a header that may not be its first line."""

import csv
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from etils.epath import Path

from sgcap_jax._errors import UserError
from sgcap_jax.data._captions.formats import columns
from sgcap_jax.data._io import fields, names, streams
from sgcap_jax.data._io.issues import DataIssues

_LINES_ABOVE_HEADER = 50
_QUOTING = 'Put a cell in quotes if it holds a {!r} or a line break, and write " as "".'
# The row of Kaggle's Flickr30k that lacks its second separator.
_BROKEN_ROW = re.compile(r"(2199200615\.jpg\| 4) {2,}(?=[^|]+$)")


class Header(NamedTuple):
  line: int
  delimiter: str
  cells: tuple[str, ...]
  roles: columns.Roles


# Of a row's cells, its text, the header and its place. It raises for a bad row.
RowCheck = Callable[[list[str], str, Header, str], None]


def find_header(path: Path, naming: columns.Naming) -> Header:
  top = list(itertools.islice(streams.lines(path), _LINES_ABOVE_HEADER))
  found = None
  for number, line in enumerate(top, 1):
    if header := _as_header(number, line, naming):
      found = header  # The one before was a title, such as "Photos, captions".
    elif found and line.strip(",;|\t \r\n"):
      break
  if not found:
    first = next((line.strip() for line in top if line.strip()), "")
    raise UserError(
      f"{path} has no header with the columns file_name and caption. Add one, or "
      f"rename them. It begins: {fields.shown(first)}."
    )
  return found


def _as_header(number: int, line: str, naming: columns.Naming) -> Header | None:
  for delimiter in ",;\t|":
    reader = csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True)
    cells = tuple(cell.strip() for cell in next(reader, []))
    if naming.fits(cells):
      return Header(number, delimiter, cells, naming.roles(cells))
  return None


def rows(
  path: Path, header: Header, issues: DataIssues, check: RowCheck | None = None
) -> Iterator[tuple[str, list[str]]]:
  """Each row's place, and as many cells as the header has."""
  number, taken = header.line, []

  def feed() -> Iterator[str]:
    for line in itertools.islice(streams.lines(path), header.line, None):
      line, repairs = _BROKEN_ROW.subn(r"\1| ", line)
      if repairs:
        issues.note("rows without a separator: repaired", f"{path}, line {number + 1}")
      taken.append(line)
      yield line

  options: Any = dict(delimiter=header.delimiter, strict=True)
  reader = csv.reader(feed(), skipinitialspace=header.delimiter in ",;", **options)
  while True:
    cells: Any
    try:
      cells = next(reader)
    except StopIteration:
      return
    except csv.Error as error:
      cells = error
    where = f"{path}, line {number + 1}"
    where += f" to {number + len(taken)}" * (len(taken) > 1)
    with issues.record():
      if checked := _check(cells, taken, header, where):
        if check:
          check(checked, "".join(taken), header, where)
        yield where, checked
    number += len(taken)
    taken.clear()


def check_no_spill(cells: list[str], text: str, header: Header, where: str) -> None:
  """Refuses a row in which the rest of a caption has fallen into the next column.

  Prose has a space after its commas, which the row's other separators lack, and a
  group's name is no sentence.
  """
  mark = header.delimiter
  for i in header.roles["caption"] if mark in ",;" else ():
    caption, rest = [*cells, ""][i : i + 2]
    if not caption or not rest or names.split_of_word(rest) or names.has_suffix(rest):
      continue
    before, found, after = text.partition(caption + mark)
    if not found or after.lstrip().startswith('"') or rest.isdecimal():
      continue
    has_odd_space = after.startswith(" ") and not before.endswith(" ")
    is_prose = len(rest.split()) > 3 or (" " in rest and rest.endswith((".", "!")))
    if has_odd_space or (is_prose and i + 1 in header.roles.get("group", ())):
      raise UserError(
        f"{where}: an unquoted {'comma' if mark == ',' else 'semicolon'} ends the "
        f"caption at {fields.shown(caption)}, and makes {fields.shown(rest)} its "
        f'{header.cells[i + 1]!r}. Put the whole caption in "quotes".'
      )


def _check(
  cells: list[str] | csv.Error, lines: list[str], header: Header, where: str
) -> list[str] | None:
  """Checks a row's cells. Gives None for a blank row, or the header again."""
  advice = _QUOTING.format(header.delimiter)
  if isinstance(cells, csv.Error):
    if "field limit" in str(cells) and len(lines) == 1:
      raise UserError(
        f"{where} has a cell of over {csv.field_size_limit():,} characters."
      )
    # Tabs and bars need no quotes, so people type quotes between them as they are.
    if header.delimiter in ",;" or len(lines) > 1 or lines[0].count('"') % 2:
      raise UserError(f"{where} has a stray quote, or is cut short ({cells}). {advice}")
    cells = lines[0].split(header.delimiter)
  cells = [cell.strip() for cell in cells]
  if not any(cells) or tuple(cells) == header.cells:
    return None
  roles, width = header.roles, len(header.cells)
  last_named = max(i for i, name in enumerate(header.cells) if name)
  if any(cells[last_named + 1 :]):
    raise UserError(f"{where} has more cells than the header has names. {advice}")
  # A typed row may leave off its empty cells, but not those that every row needs.
  is_whole = lines[-1].endswith(("\n", "\r"))
  least = max(roles[role][0] for role in columns.NEEDED) if is_whole else last_named
  if len(cells) <= least:
    hint = " If it is whole, end it with a line break." * (not is_whole)
    raise UserError(
      f"{where} is cut short: it has {len(cells)} of {width} cells.{hint}"
    )
  column = roles["file_name"][0]
  if (
    len(lines) > 1
    and sum(_is_like_a_row(x, header.delimiter, column) for x in lines) > 1
  ):
    raise UserError(f"{where}: an unclosed quote has swallowed a row. {advice}")
  return (cells + [""] * width)[:width]


def _is_like_a_row(line: str, delimiter: str, column: int) -> bool:
  """Whether it names a photograph, or has a number in the column of the names."""
  cells = [cell.strip(' "\r\n') for cell in line.split(delimiter)]
  return len(cells) > max(1, column) and (
    cells[column].isdecimal() or any(map(names.has_suffix, cells))
  )
