"""Recognises table columns by their names, and caches a caption file's contents."""

import dataclasses
import functools
import json
import re
from collections.abc import Mapping, Sequence

from etils.epath import Path

from sgcap_jax._errors import UserError, some
from sgcap_jax._runtime import storage
from sgcap_jax.data._io import containers, fields, streams

JSON_LINES = (".jsonl", ".ndjson", ".jsonlines")
JSON_SUFFIXES = (".json", *JSON_LINES)
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers")
Roles = dict[str, list[int]]  # column indices by role, such as {"caption": [1, 2]}
NEEDED = {"file_name", "caption"}
_PHOTO = "(?:image|img|photo|photograph|picture)"
_MAY_REPEAT = ("caption", "triples")
_ADVICE = (
  " To choose the columns, give --config.data.file_column=NAME and "
  "--config.data.caption_column=NAME."
)


@dataclasses.dataclass(frozen=True, eq=False)
class Naming:
  """Patterns for the column names of each role, such as `caption` or `split`.

  A role's patterns are tried in order, and the first to match any column is used. The
  user may name the `file_column` or the `caption_column` instead.
  """

  patterns: Mapping[str, tuple[str, ...]]
  file_column: str | None = None
  caption_column: str | None = None

  def choosing(self, file_column: str | None, caption_column: str | None) -> "Naming":
    return Naming(self.patterns, file_column or None, caption_column or None)

  @property
  def chosen(self) -> dict[str, str]:
    """The names that the user gave, by role."""
    by_role = {"file_name": self.file_column, "caption": self.caption_column}
    return {role: name for role, name in by_role.items() if name}

  @functools.lru_cache(256)  # noqa: B019 (There are few `Naming`s, and they are small.)
  def roles(self, header: tuple[str, ...]) -> Roles:
    plain = [re.sub(r"\([^()]*\)|[\W_]", "", name[:100].lower()) for name in header]
    roles = {}
    for role, name in self.chosen.items():
      if positions := _positions_of(name, header):
        roles[role] = positions
        plain = ["" if i in positions else x for i, x in enumerate(plain)]
    for role, patterns in self.patterns.items():
      if role == "caption" and "filepath" in plain:
        patterns = (*patterns, "title")  # OpenCLIP's tables have those two columns.
      for pattern in () if role in self.chosen else patterns:
        if positions := [i for i, x in enumerate(plain) if re.fullmatch(pattern, x)]:
          roles[role] = positions
          break
    if roles.get("image_id") == roles.get("file_name"):
      roles.pop("image_id", None)
    return roles

  def fits(self, header: tuple[str, ...]) -> bool:
    return self.roles(header).keys() >= NEEDED

  def lacks(self, role: str, header: Sequence[str], where: str) -> UserError:
    """Makes the error for a row or a table that has no column for `role`."""
    problem = f"{where} has no {self.chosen.get(role, role)!r}"
    is_graph = role == "caption" and "triples" in self.roles(tuple(header))
    advice = f" {fields.OTHER_GRAPHS}" if is_graph else self.advice
    keys = some([*map(fields.shown, header)], 30)
    return UserError(f"{problem}; its keys are [{keys}].{advice}")

  @property
  def advice(self) -> str:
    """A sentence on how to choose columns, which only data to train on allow."""
    return _ADVICE if self.patterns is CAPTIONS.patterns else ""

  def check_distinct(
    self, header: tuple[str, ...], where: str, exempt: Sequence[str] = ()
  ) -> None:
    """Raises if two columns compete for one role, as `text` and `comment` would."""
    for role, positions in self.roles(header).items():
      titles = [header[i].strip() for i in positions]
      if role == "file_name" and sorted("path" in x.lower() for x in titles) == [0, 1]:
        continue  # A path column and a name column are compared row by row instead.
      kinds = {re.sub(r"[\W\d_]|s\b", "", name.lower()) for name in titles}
      if (
        role not in ("flag", *exempt)
        and len(kinds if role in _MAY_REPEAT else titles) > 1
      ):
        raise UserError(
          f"{where}: the columns {' and '.join(map(repr, titles))} could each be the "
          f"{role}. Keep one, and rename the other.{self.advice * (role in NEEDED)}"
        )


def _positions_of(name: str, header: tuple[str, ...]) -> list[int]:
  """Finds the columns called `name`. Letter case counts only if it tells them apart."""
  exact = [i for i, x in enumerate(header) if x.strip() == name.strip()]
  folded = name.strip().casefold()
  return exact or [i for i, x in enumerate(header) if x.strip().casefold() == folded]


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
    is_container = containers.is_parquet(self.path) or containers.is_tar(self.path)
    return not (is_container or self.suffix in (*JSON_SUFFIXES, *WORKBOOKS))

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
