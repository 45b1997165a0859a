"""What the columns of a table of captions may be called."""

import dataclasses
import functools
import re
from collections.abc import Mapping

from sgcap_jax._errors import UserError

Roles = dict[str, list[int]]  # the positions of the columns that are there
NEEDED = {"file_name", "caption"}
PHOTO = "(?:image|img|photo|photograph|picture)"
_MAY_REPEAT = ("caption", "triples")


@dataclasses.dataclass(frozen=True, eq=False)
class Naming:
  """The column names of each role, in tiers. The first tier that is there counts."""

  tiers: Mapping[str, tuple[str, ...]]

  def roles(self, header: tuple[str, ...]) -> Roles:
    return _roles(self, header)

  def fits(self, header: tuple[str, ...]) -> bool:
    return self.roles(header).keys() >= NEEDED

  def check_distinct(self, header: tuple[str, ...], where: str) -> None:
    for role, positions in self.roles(header).items():
      given = [header[i].strip() for i in positions]
      if role == "file_name" and sorted("path" in x.lower() for x in given) == [0, 1]:
        continue  # Each row must show them to be of one photograph.
      kinds = {re.sub(r"[\W\d_]|s\b", "", name.lower()) for name in given}
      if len(kinds) > 1 if role in _MAY_REPEAT else role != "flag" and len(given) > 1:
        raise UserError(
          f"{where}: the columns {' and '.join(map(repr, given))} could each be the "
          f"{role}. Keep one, and rename the other."
        )

  def preferring(self, captions: str) -> "Naming":
    """A copy with a first tier of names for the caption."""
    return Naming({**self.tiers, "caption": (captions, *self.tiers["caption"])})


@functools.lru_cache(256)
def _roles(naming: Naming, header: tuple[str, ...]) -> Roles:
  plain = [re.sub(r"\([^()]*\)|[\W_]", "", name[:100].lower()) for name in header]
  found = {}
  for role, tiers in naming.tiers.items():
    for tier in tiers:
      if positions := [i for i, name in enumerate(plain) if re.fullmatch(tier, name)]:
        found[role] = positions
        break
  if found.get("image_id") == found.get("file_name"):
    found.pop("image_id", None)
  return found


_REFERENCE = r"(?:reference|ref|groundtruth|gt|gold|target)(?:caption|text)?s?\d*"
_RESULT = (
  "(?:prediction|predicted|pred|generated|generation|hypothesis|hypotheses|hyp"
  "|candidate|output|result)(?:caption|text)?s?"
)
CAPTIONS = Naming(
  {
    "file_name": (
      rf"{PHOTO}?(?:file|filename|filepath|path)s?|{PHOTO}names?",
      rf"{PHOTO}s?",
      rf"{PHOTO}id",
      rf"{PHOTO}?url",
      "id|name",
    ),
    "image_id": (f"{PHOTO}id",),
    "caption": (
      r"captions?\d*",
      r"(?:comment|text|description|sentence)s?\d*",
      rf"(?:{PHOTO}caption|caption(?:str|text)|report|alttext)s?\d*",
      f"{_REFERENCE}|referencestrs",
    ),
    "split": (
      "splits?",
      "set|subset|partition",
      "(?:data|dataset)?(?:split|set|subset|partition)(?:name|type)?"
      "|train(?:val|valid)?(?:or)?(?:test|val|valid)(?:split)?",
    ),
    "is_train": (f"istrain(?:ing)?(?:set|{PHOTO})?",),
    "is_val": (f"is(?:val|valid|validation|dev)(?:set|{PHOTO})?",),
    "is_test": (f"istest(?:ing)?(?:set|{PHOTO})?",),
    "flag": ("isprecanned|isrejected",),
    "group": ("groups?(?:id|name)?",),
    "triples": (r"(?:triple|triplet|relation)s?\d*", "scenegraphs?"),
    "width": (f"{PHOTO}?width",),
    "height": (f"{PHOTO}?height",),
  }
)
_SCORED = Naming({x: CAPTIONS.tiers[x] for x in ("file_name", "image_id", "caption")})
REFERENCES = Naming(
  {**_SCORED.preferring(_REFERENCE).tiers, "flag": CAPTIONS.tiers["flag"]}
)
# `sgcap caption --count` prints its `caption` beside the `captions` that it ranked, and
# an `error` for a photograph that it could not read.
RESULTS = Naming(
  {
    **_SCORED.tiers,
    "caption": (_RESULT, r"caption\d*", *_SCORED.tiers["caption"][:-1]),
    "error": ("error",),
  }
)
# The keys of an object that holds a caption, with its author or its score.
CAPTION_OBJECT = Naming(
  {"caption": (*CAPTIONS.tiers["caption"], "raw"), "flag": CAPTIONS.tiers["flag"]}
)
