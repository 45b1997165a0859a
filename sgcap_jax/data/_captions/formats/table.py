"""CSV, TSV and JSON Lines with named columns: a user's own, or Kaggle's Flickr."""

import itertools
from collections.abc import Iterator

from etils.epath import Path

from sgcap_jax._errors import UserError
from sgcap_jax.data._captions.formats import columns, delimited, rows
from sgcap_jax.data._captions.formats.source import JSON_LINES, Source
from sgcap_jax.data._io import streams
from sgcap_jax.data._io.issues import DataIssues
from sgcap_jax.data._records import CaptionedImage

SUFFIXES = (".csv", ".tsv", ".txt", *JSON_LINES)


def is_json_lines(path: Path) -> bool:
  return path.suffix.lower() in JSON_LINES


def detect(source: Source) -> bool:
  is_lines = source.suffix in (".json", *JSON_LINES) and source.json is None
  return (is_lines or source.is_text) and has_columns(source.path, source.naming)


def read(source: Source, issues: DataIssues) -> list[CaptionedImage]:
  found = read_rows(source.path, issues, source.naming, delimited.check_no_spill)
  return rows.read(found, issues)


def has_columns(path: Path, naming: columns.Naming = columns.CAPTIONS) -> bool:
  """Whether it has the columns. A table that is not Unicode counts, to be refused."""
  try:
    streams.top_lines(path)
  except UserError:
    return path.suffix.lower() != ".txt"
  try:
    if not _holds_json(path):
      return bool(delimited.find_header(path, naming))
    first = itertools.islice(streams.json_lines(path, DataIssues()), 1)
    return bool(list(rows.of_objects(first, naming, DataIssues())))
  except UserError:
    return False


def read_rows(
  path: Path,
  issues: DataIssues,
  naming: columns.Naming,
  check: delimited.RowCheck | None,
) -> Iterator[rows.Row]:
  if _holds_json(path):
    return rows.of_objects(streams.json_lines(path, issues), naming, issues)
  header = delimited.find_header(path, naming)
  lines = delimited.rows(path, header, issues, check)
  return rows.of_cells(
    header.cells, f"{path}, line {header.line}", lines, naming, issues
  )


def _holds_json(path: Path) -> bool:
  """By its suffix, or by how it starts, as when output is redirected to `out.txt`."""
  if path.suffix.lower() in (".json", *JSON_LINES):
    return True
  return "".join(streams.top_lines(path)[:1]).startswith('{"')
