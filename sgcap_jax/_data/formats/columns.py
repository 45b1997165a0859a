"""What the columns of a table of captions may be called."""

import functools
import re

from sgcap_jax._errors import UserError

# For each role, its names in tiers. A tier counts only if no earlier one is present.
_PHOTO = "(?:image|img|photo|photograph|picture)"
_TIERS = {
  "file_name": (
    rf"{_PHOTO}?(?:file|filename|filepath|path)s?|{_PHOTO}names?",
    rf"{_PHOTO}s?",
    rf"{_PHOTO}id",
    rf"{_PHOTO}?url",
    "id|name",
  ),
  "image_id": (f"{_PHOTO}id",),
  "caption": (r"captions?\d*", r"(?:comment|text|description|sentence)s?\d*"),
  "split": ("splits?", "set|subset|partition"),
  "group": ("groups?(?:id|name)?",),
  "triples": (r"(?:triple|triplet|relation)s?\d*",),
  "width": (f"{_PHOTO}?width",),
  "height": (f"{_PHOTO}?height",),
}
_MAY_REPEAT = ("caption", "triples")
NEEDED = {"file_name", "caption"}


@functools.lru_cache(64)
def roles(header: tuple[str, ...]) -> dict[str, list[int]]:
  """The positions of the columns that are there, by role."""
  plain = [re.sub(r"\([^()]*\)|[\W_]", "", name[:100].lower()) for name in header]
  found = {}
  for role, tiers in _TIERS.items():
    for tier in tiers:
      if positions := [i for i, name in enumerate(plain) if re.fullmatch(tier, name)]:
        found[role] = positions
        break
  if found.get("image_id") == found.get("file_name"):
    found.pop("image_id", None)
  return found


def check_distinct(header: tuple[str, ...], where: str) -> None:
  for role, positions in roles(header).items():
    given = [header[i].strip() for i in positions]
    kinds = {re.sub(r"[\W\d_]|s\b", "", name.lower()) for name in given}
    if len(kinds if role in _MAY_REPEAT else given) > 1:
      raise UserError(
        f"{where}: the columns {' and '.join(map(repr, given))} could each be the "
        f"{role}. Keep one, and rename the other."
      )
