"""A table of file names and captions: a user's own, or Kaggle's copies of Flickr."""

import ast
import collections
import itertools
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

from etils.epath import Path

from sgcap_jax._data import names
from sgcap_jax._data.flaws import Flaws
from sgcap_jax._data.formats import columns, delimited, fields, streams, triples
from sgcap_jax._data.records import CaptionedImage
from sgcap_jax._errors import UserError

Row = tuple[str, dict[str, list[Any]]]  # its place, and its cells by role
JSON_LINES = (".jsonl", ".ndjson")
SUFFIXES = (".csv", ".tsv", ".txt", *JSON_LINES)
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers")
_FAILED_FORMULA = re.compile(r"#(?:N/A|NAME\?|(?:REF|VALUE|NUM|NULL|DIV/0)!)")
_LIST = re.compile(r"""\[\s*(?:[\[({'"].*[\])}'"]\s*)?\]""", re.DOTALL)


def is_json_lines(path: Path) -> bool:
  return path.suffix.lower() in JSON_LINES


def has_columns(path: Path) -> bool:
  """Or may have them: a table that is not UTF-8 must be refused, not passed over."""
  try:
    list(itertools.islice(streams.lines(path), 50))
  except UserError:
    return path.suffix.lower() != ".txt"
  try:
    if not is_json_lines(path):
      return bool(delimited.find_header(path))
    first = itertools.islice(streams.json_lines(path, Flaws()), 1)
    return bool(list(_json_rows(first, Flaws())))
  except UserError:
    return False


def read(path: Path, flaws: Flaws) -> list[CaptionedImage]:
  if path.suffix.lower() in WORKBOOKS:
    raise UserError(f"{path} is a workbook. Export its sheet as 'CSV UTF-8'.")
  if is_json_lines(path):
    return parse_records(streams.json_lines(path, flaws), flaws)
  return gather(_delimited_rows(path, flaws), flaws)


def parse_records(
  records: Iterable[tuple[str, Any]], flaws: Flaws
) -> list[CaptionedImage]:
  return gather(_json_rows(records, flaws), flaws)


def gather(rows: Iterable[Row], flaws: Flaws) -> list[CaptionedImage]:
  """An image has the captions and triples of all its rows, which must agree."""
  images: dict[str, CaptionedImage] = {}
  torn = set()
  for where, cells in rows:
    with flaws.record():
      row = _parse_row(cells, where)
      stem = names.without_suffix(row.file_name)
      name = stem + row.file_name.removeprefix(stem).lower()
      if (image := images.setdefault(name, row)) is row:
        continue
      image.captions += row.captions
      image.triples += row.triples
      for key in ("split", "group", "size", "image_id"):
        old, new = getattr(image, key), getattr(row, key)
        if old and new and old != new:
          torn.add(name)
          raise UserError(
            f"{where}: {row.file_name} has the {key} {new!r}, but an earlier row gave "
            f"it {old!r}. Give it one {key}."
          )
        setattr(image, key, old or new)
  namesakes = collections.Counter(image.image_id for image in images.values())
  for image in images.values():
    if namesakes[image.image_id] > 1 and not image.has_own_id:  # a.jpg and a.png
      image.image_id = image.file_name
  return [image for name, image in images.items() if name not in torn]


def _delimited_rows(path: Path, flaws: Flaws) -> Iterator[Row]:
  header = delimited.find_header(path)
  roles = _roles(header.cells, f"{path}, line {header.line}", flaws)
  for where, cells in delimited.rows(path, header, flaws):
    yield where, {role: [cells[i] for i in at] for role, at in roles.items()}


def _json_rows(records: Iterable[tuple[str, Any]], flaws: Flaws) -> Iterator[Row]:
  known: dict[tuple[str, ...], dict[str, list[int]]] = {}
  for where, record in records:
    with flaws.record():
      if not isinstance(record, dict):
        fields.get(record, "file_name", where)
      keys, cells = tuple(record), list(record.values())
      roles = known[keys] = known.get(keys) or _roles(keys, where, flaws)
      yield where, {role: [cells[i] for i in at] for role, at in roles.items()}


def _roles(header: tuple[str, ...], where: str, flaws: Flaws) -> dict[str, list[int]]:
  roles = columns.roles(header)
  if missing := columns.NEEDED - roles.keys():
    keys = fields.shown(list(header))
    raise UserError(f"{where} has no {min(missing)!r}; its keys are {keys}.")
  columns.check_distinct(header, where)
  used = {i for positions in roles.values() for i in positions}
  for i, name in enumerate(header):
    if name and i not in used:
      flaws.note("columns that are not used", f"{where}: {fields.shown(name)}")
  return roles


def _parse_row(cells: dict[str, list[Any]], where: str) -> CaptionedImage:
  given = {
    role: [_listed(value) for value in values if not _is_empty(value)]
    for role, values in cells.items()
  }
  one = {role: values[0] for role, values in given.items() if values}
  if "file_name" not in one:
    raise UserError(f"{where} names no photograph. Every row needs its file name.")
  as_text = fields.name if isinstance(one["file_name"], str) else fields.identifier
  name = names.clean_path(as_text(one, "file_name", where))
  image = CaptionedImage(names.id_of_photo(name), name, [], where)
  image.coco_id = names.coco_id(name)
  if "image_id" in one:
    image.image_id, image.has_own_id = fields.identifier(one, "image_id", where), True
  for value in given["caption"] or [""]:
    if isinstance(value, str) and _FAILED_FORMULA.fullmatch(value):
      raise UserError(f"{where}: the caption is {value}, a spreadsheet's error.")
    texts = value if isinstance(value, list) else [value]
    image.captions += (fields.caption({"caption": x}, "caption", where) for x in texts)
  for value in given.get("triples", ()):
    image.triples += triples.parse(value, where)
  if "split" in one:
    image.split = fields.split(one, "split", where)
  if "group" in one:
    image.group = " ".join(fields.identifier(one, "group", where).casefold().split())
  if "width" in one and "height" in one:
    sides = {key: fields.identifier(one, key, where) for key in ("width", "height")}
    numbers = {key: int(x) if x.isdecimal() else x for key, x in sides.items()}
    image.size = fields.size(numbers, where)
  return image


def _is_empty(value: Any) -> bool:
  return value in (None, "") or (isinstance(value, float) and math.isnan(value))


def _listed(value: Any) -> Any:
  """A data frame writes a list into a cell as Python spells it."""
  if isinstance(value, str) and len(value) < 100_000 and _LIST.fullmatch(value):
    try:
      return ast.literal_eval(re.sub(r"""(['"])\s+(['"])""", r"\1, \2", value))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
      return value
  return value
