"""Finds the caption in a conversation about a photograph, as LLaVA's data have them."""

import re
from collections.abc import Iterator

from sgcap_jax.data._captions.formats.columns import Naming
from sgcap_jax.data._records import Json, Record

_KEYS = ("conversations", "conversation", "messages", "chat", "texts")
_ASSISTANTS = ("assistant", "gpt", "model", "bot")
_IMAGE_KEYS = ("image", "image_url", "url", "path")
_PLACEHOLDER = re.compile(r"<image>|<\|image(?:_\d+)?\|>")
_INLINE_IMAGE = re.compile(r"<img>([^<>]{1,1000})</img>")  # as Qwen-VL writes one


def as_row(record: Json, naming: Naming) -> Json:
  """Replaces a record's conversation by a `caption`, the assistant's first turn.

  Later turns answer other questions, so they are not captions. If the record names its
  photograph only inside the conversation, or not at all, that becomes its `image`. Any
  other record is returned as it is.
  """
  if not (key := key_of_turns(record)):
    return record
  row = {name: value for name, value in record.items() if name != key}
  roles = naming.roles(tuple(name for name in row if name != "id"))
  if "caption" not in roles:
    answer = " ".join(_texts(next(_answers(record[key]), "")))
    row["caption"] = _PLACEHOLDER.sub("", answer).strip()
  if "file_name" not in roles:
    row["image"] = next(_images(record[key]), None)
  return row


def key_of_turns(record: Json) -> str | None:
  """Returns the key under which a record has a conversation, if it has one."""
  for key in _KEYS if isinstance(record, dict) else ():
    turns = record.get(key)
    if isinstance(turns, list) and turns and all(map(_is_turn, turns)):
      return key
  return None


def _is_turn(turn: Json) -> bool:
  return isinstance(turn, dict) and bool(turn.keys() & {"from", "role", "assistant"})


def _content(turn: Record) -> Json:
  return turn.get("value") or turn.get("content") or turn.get("text") or ""


def _answers(turns: list[Record]) -> Iterator[Json]:
  for turn in turns:
    if "assistant" in turn:  # It is a pair of turns: {"user": ..., "assistant": ...}.
      yield turn["assistant"]
    elif str(turn.get("from") or turn.get("role")).lower() in _ASSISTANTS:
      yield _content(turn)


def _texts(content: Json) -> Iterator[str]:
  for part in content if isinstance(content, list) else [content]:
    if isinstance(text := part.get("text") if isinstance(part, dict) else part, str):
      yield text


def _images(turns: list[Record]) -> Iterator[str]:
  for content in map(_content, turns):
    yield from _INLINE_IMAGE.findall(" ".join(_texts(content)))
    parts = content if isinstance(content, list) else ()
    for place in (
      x.get(key) for x in parts if isinstance(x, dict) for key in _IMAGE_KEYS
    ):
      if isinstance(
        place := place.get("url") if isinstance(place, dict) else place, str
      ):
        yield place.removeprefix("file://")
