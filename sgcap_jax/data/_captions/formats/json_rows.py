"""JSON that holds rows: in a list, under a key, by split, or by image."""

import itertools
from collections.abc import Iterator

from sgcap_jax._errors import UserError
from sgcap_jax.data._captions.formats import columns, rows
from sgcap_jax.data._captions.formats.source import Source
from sgcap_jax.data._io import fields, names
from sgcap_jax.data._io.issues import DataIssues
from sgcap_jax.data._records import CaptionedImage

_LOOKED_AT = 50  # entries, so that one bad one does not hide a table


def detect(source: Source) -> bool:
  """Whether it holds rows, or a mapping whose keys are like the names of images."""
  content = source.json
  if isinstance(content, dict) and not _sections(content, source.naming):
    keys = itertools.islice(content, _LOOKED_AT)
    if not all(names.has_suffix(x) or any(map(str.isdigit, x)) for x in keys):
      return False
  return holds_rows(source)


def holds_rows(source: Source) -> bool:
  content, naming = source.json, source.naming
  return bool(_sections(content, naming)) or _is_table(content, naming)


def read(source: Source, issues: DataIssues) -> list[CaptionedImage]:
  return rows.read(_rows(source, issues), issues)


def _rows(source: Source, issues: DataIssues) -> Iterator[rows.Row]:
  path, naming = source.path, source.naming
  if not (sections := _sections(source.json, naming)):
    yield from rows.of_objects(_entries(source.json, str(path)), naming, issues)
  splits = {key: names.split_of_word(key) for key in sections}
  if len(sections) > 1 and not all(splits.values()):
    raise UserError(
      f"{path} has captions under each of {fields.shown(list(sections))}. Keep one, or "
      "call them train, val and test."
    )
  for key, section in sections.items():
    entries = _entries(section, f"{path}, {key}")
    yield from rows.in_split(splits[key], rows.of_objects(entries, naming, issues))


def _sections(content: object, naming: columns.Naming) -> dict[str, object]:
  """The tables that are under the keys of an object."""
  if not isinstance(content, dict):
    return {}
  return {
    key: value
    for key, value in content.items()
    if _has_named_rows(value, naming)
    or (
      isinstance(value, dict) and names.split_of_word(key) and _is_table(value, naming)
    )
  }


def _has_named_rows(value: object, naming: columns.Naming) -> bool:
  top = value[:_LOOKED_AT] if isinstance(value, list) else []
  return any(isinstance(row, dict) and naming.fits(tuple(row)) for row in top)


def _is_table(content: object, naming: columns.Naming) -> bool:
  if not isinstance(content, list | dict) or not content:
    return False
  top = itertools.islice(_entries(content, ""), _LOOKED_AT)
  return any(_has_caption(row, naming) for _, row in top)


def _has_caption(row: object, naming: columns.Naming) -> bool:
  if not isinstance(row, dict) or not naming.fits(keys := tuple(row)):
    return False
  texts = list(rows.texts_in(row[keys[naming.roles(keys)["caption"][0]]]))
  return bool(texts) and all(isinstance(text, str) for text in texts)


def _entries(content: object, where: str) -> Iterator[tuple[str, object]]:
  """The entries, as objects with named columns."""
  if not isinstance(content, dict):
    for position, entry in enumerate(fields.entries(content, where)):
      is_pair = isinstance(entry, list) and len(entry) == 2
      if is_pair and isinstance(entry[0], str) and names.has_suffix(entry[0]):
        entry = {"file_name": entry[0], "caption": entry[1]}
      yield f"{where}, entry {position}", entry
    return
  for key, value in content.items():
    are_rows = isinstance(value, list) and value and isinstance(value[0], dict)
    for entry in value if are_rows else [value]:
      entry = entry if isinstance(entry, dict) else {"caption": entry}
      if "image_id" not in entry and not names.has_suffix(key):
        entry = {"image_id": key, **entry}
      elif names.has_suffix(key) and not any(map(_is_photo, entry.values())):
        entry = {"file_name": key, **entry}
      yield f"{where}, key {fields.shown(key)}", entry


def _is_photo(value: object) -> bool:
  return isinstance(value, str) and names.has_suffix(value)
