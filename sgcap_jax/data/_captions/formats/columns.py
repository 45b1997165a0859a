"""Recognises table columns by their names, and caches a caption file's contents."""

import dataclasses
import functools
import json
import re
from collections.abc import Mapping

from etils.epath import Path

from sgcap_jax._errors import UserError
from sgcap_jax._runtime import storage
from sgcap_jax.data._io import streams

JSON_LINES = (".jsonl", ".ndjson")
JSON_SUFFIXES = (".json", *JSON_LINES)
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers")
Roles = dict[str, list[int]]  # column indices by role, such as {"caption": [1, 2]}
NEEDED = {"file_name", "caption"}
_PHOTO = "(?:image|img|photo|photograph|picture)"
_MAY_REPEAT = ("caption", "triples")


@dataclasses.dataclass(frozen=True, eq=False)
class Naming:
  """Patterns for the column names of each role, such as `caption` or `split`.

  A role's patterns are tried in order, and the first to match any column is used.
  """

  patterns: Mapping[str, tuple[str, ...]]

  @functools.lru_cache(256)  # noqa: B019 (Every `Naming` is a constant.)
  def roles(self, header: tuple[str, ...]) -> Roles:
    plain = [re.sub(r"\([^()]*\)|[\W_]", "", name[:100].lower()) for name in header]
    roles = {}
    for role, patterns in self.patterns.items():
      for pattern in patterns:
        if positions := [i for i, x in enumerate(plain) if re.fullmatch(pattern, x)]:
          roles[role] = positions
          break
    if roles.get("image_id") == roles.get("file_name"):
      roles.pop("image_id", None)
    return roles

  def fits(self, header: tuple[str, ...]) -> bool:
    return self.roles(header).keys() >= NEEDED

  def check_distinct(self, header: tuple[str, ...], where: str) -> None:
    """Raises if two columns compete for one role, as `text` and `comment` would."""
    for role, positions in self.roles(header).items():
      titles = [header[i].strip() for i in positions]
      if role == "file_name" and sorted("path" in x.lower() for x in titles) == [0, 1]:
        continue  # A path column and a name column are compared row by row instead.
      kinds = {re.sub(r"[\W\d_]|s\b", "", name.lower()) for name in titles}
      if role != "flag" and len(kinds if role in _MAY_REPEAT else titles) > 1:
        raise UserError(
          f"{where}: the columns {' and '.join(map(repr, titles))} could each be the "
          f"{role}. Keep one, and rename the other."
        )


_REFERENCE = r"(?:reference|ref|groundtruth|gt|gold|target)(?:caption|text)?s?\d*"
_RESULT = (
  "(?:prediction|predicted|pred|generated|generation|hypothesis|hypotheses|hyp"
  "|candidate|output|result)(?:caption|text)?s?"
)
CAPTIONS = Naming(
  {
    "file_name": (
      rf"{_PHOTO}?(?:file|filename|filepath|path)s?|{_PHOTO}names?",
      rf"{_PHOTO}s?",
      rf"{_PHOTO}id",
      rf"{_PHOTO}?url",
      "id|name",
    ),
    "image_id": (f"{_PHOTO}id",),
    "caption": (
      r"captions?\d*",
      r"(?:comment|text|description|sentence)s?\d*",
      rf"(?:{_PHOTO}caption|caption(?:str|text)|report|alttext)s?\d*",
      f"{_REFERENCE}|referencestrs",
    ),
    "split": (
      "splits?",
      "set|subset|partition",
      "(?:data|dataset)?(?:split|set|subset|partition)(?:name|type)?"
      "|train(?:val|valid)?(?:or)?(?:test|val|valid)(?:split)?",
    ),
    "is_train": (f"istrain(?:ing)?(?:set|{_PHOTO})?",),
    "is_val": (f"is(?:val|valid|validation|dev)(?:set|{_PHOTO})?",),
    "is_test": (f"istest(?:ing)?(?:set|{_PHOTO})?",),
    "flag": ("isprecanned|isrejected",),
    "group": ("groups?(?:id|name)?",),
    "triples": (r"(?:triple|triplet|relation)s?\d*", "scenegraphs?"),
    "width": (f"{_PHOTO}?width",),
    "height": (f"{_PHOTO}?height",),
  }
)
_IMAGE = {role: CAPTIONS.patterns[role] for role in ("file_name", "image_id")}
_TEXT, _FLAG = CAPTIONS.patterns["caption"], CAPTIONS.patterns["flag"]
REFERENCES = Naming(_IMAGE | {"caption": (_REFERENCE, *_TEXT), "flag": _FLAG})
# The output of `sgcap caption --count` has the best caption under `caption` and all of
# them under `captions`, so `caption` is tried first. The entry for an unreadable
# photograph has an `error` key and no caption.
RESULTS = Naming(
  _IMAGE | {"caption": (_RESULT, r"caption\d*", *_TEXT[:-1]), "error": ("error",)}
)
# A caption cell may itself be a JSON object, such as {"text": ..., "author": ...}.
CAPTION_OBJECT = Naming({"caption": (*_TEXT, "raw"), "flag": _FLAG})


@dataclasses.dataclass
class CaptionSource:
  """A caption file whose contents are cached, so format detection parses it once."""

  path: Path
  naming: Naming = CAPTIONS
  photo: str | None = None  # for a per-photograph file like `dog.txt`, its photograph

  @property
  def suffix(self) -> str:
    return self.path.suffix.lower()

  @property
  def is_text(self) -> bool:
    return self.suffix not in (*JSON_SUFFIXES, *WORKBOOKS)

  @functools.cached_property
  def top_lines(self) -> list[str]:
    return streams.top_lines(self.path) if self.is_text else []

  @functools.cached_property
  def json(self) -> object:
    """The parsed contents of a `.json` file. Other files and JSON Lines give None."""
    try:
      return storage.read_json(self.path) if self.suffix == ".json" else None
    except UserError as error:
      cause = error.__cause__
      if isinstance(cause, json.JSONDecodeError) and cause.msg == "Extra data":
        return None
      raise
