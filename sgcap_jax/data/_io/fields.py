"""Reads and validates fields of JSON objects. `where` is their location, for errors."""

import functools
import re
import reprlib
import unicodedata
from collections.abc import Iterator, Sequence
from typing import TypeVar

from etils.epath import Path

from sgcap_jax._errors import UserError
from sgcap_jax.data._io import limits, names
from sgcap_jax.data._io.issues import DataIssues
from sgcap_jax.data._records import Json

T = TypeVar("T")
OTHER_GRAPHS = (
  "Scene graphs in a format that is not read, such as PSG's or Open Images', can be "
  "written as our JSON Lines (docs/features.md), on which a parser can train."
)
_JSON_NAMES: dict[type, str] = {list: "a list", str: "text", dict: "an object"}
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")
_TRUE = ("true", "1", "1.0", "yes", "y", "t", "x")
_FALSE = ("false", "0", "0.0", "no", "n", "f", "", "none")
_brief = reprlib.Repr()
_brief.maxstring, _brief.maxlevel, _brief.maxlist = 80, 2, 12
shown = _brief.repr


def as_object(record: object, where: str) -> dict[str, Json]:
  if not isinstance(record, dict):
    raise UserError(f"{where} should be a JSON object, but is {shown(record)}.")
  return record


def get(record: Json, key: str, where: str) -> Json:
  if key not in as_object(record, where):
    raise UserError(f"{where} has no {key!r}; its keys are {shown(list(record))}.")
  return record[key]


def first_key(record: Json, *keys: str) -> str:
  """Returns the first of `keys` that the record has, or `keys[0]` if it has none."""
  return next((x for x in keys if isinstance(record, dict) and x in record), keys[0])


def field(record: Json, key: str, kind: type[T], where: str) -> T:
  value = get(record, key, where)
  if not isinstance(value, kind):
    raise UserError(f"{where}: {key!r} should be {_JSON_NAMES[kind]}: {shown(value)}.")
  if isinstance(value, str) and not value.isascii() and _HALF_CHARACTER.search(value):
    raise UserError(f"{where}: {key!r} holds half a character: {value!a:.80}.")
  return value


def listed(record: Json, key: str, what: str, where: str) -> list[Json]:
  """Reads the list `record[key]`. Raises if it exceeds the size limit called `what`."""
  values = field(record, key, list, where)
  limits.check(len(values), what, where)
  return values


def rows(
  record: Json, key: str, where: Path | str, limit: str | None = None
) -> Iterator[tuple[str, Json]]:
  """Yields (location for error messages, item) for each item of the list `key`."""
  at = str(where)
  items = listed(record, key, limit, at) if limit else field(record, key, list, at)
  return ((f"{at}, {key}[{position}]", item) for position, item in enumerate(items))


def number(record: Json, key: str, where: str) -> float:
  value = get(record, key, where)
  if type(value) not in (int, float) or not abs(value) < 1e30:
    raise UserError(f"{where}: {key!r} should be a number: {shown(value)}.")
  return value


def index(record: Json, key: str, count: int, where: str) -> int:
  """Reads `record[key]` as an index from 0 to `count` - 1."""
  text = identifier(record, key, where)
  if not text.isdecimal() or int(text) >= count:
    raise UserError(f"{where}: {key} is {text}, not from 0 to {count - 1}.")
  return int(text)


def size(record: Json, where: str) -> list[float]:
  sides = [number(record, side, where) for side in ("width", "height")]
  if min(sides) < 1:
    raise UserError(f"{where}: width and height should be positive: {sides}.")
  return sides


def name(record: Json, key: str, where: str) -> str:
  text = field(record, key, str, where)
  limits.check(len(text), "characters in a name", where)
  return text


def label(record: Json, key: str, where: str, may_be_empty: bool = False) -> str:
  if not (text := clean_label(name(record, key, where))) and not may_be_empty:
    raise UserError(f"{where}: {key!r} is empty.")
  return text


@functools.lru_cache(2**17)  # The cache lets millions of labels share strings.
def clean_label(text: str) -> str:
  return " ".join(unicodedata.normalize("NFC", text).lower().split())


def label_list(values: list[Json], where: str) -> list[str]:
  return [label({"name": x}, "name", f"{where}[{i}]") for i, x in enumerate(values)]


def attributes(record: Json, where: str, issues: DataIssues) -> Sequence[str]:
  """Reads a scene-graph object's distinct attributes from a string, list or dict."""
  if not (values := record.get("attributes")):
    return ()
  if not isinstance(values, list):
    values = list(values.values()) if isinstance(values, dict) else [values]
  labels = []
  for value in values:
    try:
      text = str(value) if type(value) is int else value
      labels.append(label({"attributes": text}, "attributes", where))
    except UserError:  # Attributes are optional, so a bad one is not fatal.
      issues.note("attributes that are empty or are not text: left out", where)
  return tuple(dict.fromkeys(labels))


def labels_under(record: Json, key: str, where: str) -> list[str]:
  return label_list(field(record, key, list, where), f"{where}, {key}")


def caption(record: Json, key: str, where: str) -> str:
  text = field(record, key, str, where)
  limits.check(len(text), "characters in a caption", where)
  limits.check(len(text.split()), "words in a caption", where)
  return text


def split(record: Json, key: str, where: str) -> str:
  value = get(record, key, where)
  if isinstance(value, str) and (named := names.split_of_word(value[:100])):
    return named
  raise UserError(f"{where}: {key!r} is {shown(value)}. Write train, val or test.")


def is_true(value: object, key: str, where: str) -> bool:
  """Parses a boolean cell, such as `true`, `1`, `yes` or `x`. Raises if unclear."""
  text = str(value).strip().lower()
  if text not in (*_TRUE, *_FALSE):
    raise UserError(f"{where}: {key!r} is {shown(value)}. Write true or false.")
  return text in _TRUE


def identifier(record: Json, key: str, where: str) -> str:
  """Reads an id as text, so that 42, 42.0, "42" and "000042" are the same image."""
  value = get(record, key, where)
  if type(value) in (int, float) and abs(value) < 1e30 and value == int(value):
    return str(int(value))
  if not isinstance(value, str) or not value.strip():
    raise UserError(f"{where}: {key!r} should be an integer or text: {shown(value)}.")
  return names.canonical_id(name(record, key, where))


def entries(value: Json, where: str) -> list[Json]:
  if not isinstance(value, list) or not value:
    raise UserError(f"{where} should hold a non-empty JSON list: {shown(value)}.")
  return value
