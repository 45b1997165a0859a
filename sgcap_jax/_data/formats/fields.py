"""Checked access to the fields of users' JSON records."""

import math
from typing import Any, TypeVar

from sgcap_jax._errors import UserError

T = TypeVar("T")
_JSON_NAMES: dict[type, str] = {list: "a list", str: "text", dict: "an object"}
MAX_CAPTION_CHARACTERS = 2000


def _get(record: Any, key: str, where: str) -> Any:
  if not isinstance(record, dict):
    raise UserError(f"{where} should be a JSON object, but is {record!r:.60}.")
  if key not in record:
    raise UserError(f"{where} has no {key!r}; its keys are {list(record)!r:.200}.")
  return record[key]


def field(record: Any, key: str, kind: type[T], where: str) -> T:
  value = _get(record, key, where)
  if not isinstance(value, kind):
    raise UserError(f"{where}: {key!r} should be {_JSON_NAMES[kind]}: {value!r:.60}.")
  return value


def number(record: Any, key: str, where: str) -> float:
  value = _get(record, key, where)
  if type(value) not in (int, float) or not abs(value) < 1e30 or math.isnan(value):
    raise UserError(f"{where}: {key!r} should be a number: {value!r:.60}.")
  return value


def size(record: Any, where: str) -> list[float]:
  sides = [number(record, side, where) for side in ("width", "height")]
  if min(sides) <= 0:
    raise UserError(f"{where}: width and height should be positive: {sides}.")
  return sides


def clean_label(label: str) -> str:
  return " ".join(label.lower().split())


def label_list(values: list[Any], where: str) -> list[str]:
  labels = [clean_label(value) if isinstance(value, str) else "" for value in values]
  if not all(labels):
    raise UserError(f"{where}: {values[labels.index('')]!r:.60} should be a name.")
  return labels


def caption(record: Any, key: str, where: str) -> str:
  text = field(record, key, str, where)
  if len(text) > MAX_CAPTION_CHARACTERS:
    raise UserError(
      f"{where}: the caption has {len(text):,} characters; "
      f"the limit is {MAX_CAPTION_CHARACTERS:,}."
    )
  if any("\ud800" <= character <= "\udfff" for character in set(text)):
    raise UserError(f"{where}: the caption holds half a character: {text!a:.80}.")
  return text


def identifier(record: Any, key: str, where: str) -> str:
  """An id as text, so that 42, 42.0, "42" and "000042" are the same image."""
  value = _get(record, key, where)
  if type(value) is float and value.is_integer():
    value = int(value)
  if type(value) not in (int, str) or not str(value).strip():
    raise UserError(f"{where}: {key!r} should be an integer or text: {value!r:.60}.")
  return canonical_id(str(value))


def canonical_id(text: str) -> str:
  text = text.strip()
  return (text.lstrip("0") or "0") if text.isdecimal() else text


def entries(value: Any, where: str) -> list[Any]:
  if not isinstance(value, list) or not value:
    raise UserError(f"{where} should hold a non-empty JSON list: {value!r:.60}.")
  return value
