"""Turns table rows, from CSV, JSON or a workbook, into captioned images."""

import ast
import collections
import itertools
import math
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from sgcap_jax._errors import UserError
from sgcap_jax.data._captions.formats import columns, conversations, triples
from sgcap_jax.data._io import fields, names
from sgcap_jax.data._io.issues import DataIssues
from sgcap_jax.data._records import SPLITS, CaptionedImage, Json

Cells = dict[str, list[Json]]  # a row's values by column role, such as "caption"
Row = tuple[str, Cells]  # a row's location for error messages, and its cells
FAILED = "results that are an error and no caption: left out"
FLAGGED = "captions flagged as precanned or rejected: left out"
NO_PHOTOGRAPH = "rows without a photograph: left out"
_PYTHON_LITERAL = re.compile(
  r"""\[\s*(?:[\[({'"].*[\])}'"]\s*)?\]|\{['"]\w+['"]:.*\}""", re.DOTALL
)


def from_cells(
  header: tuple[str, ...],
  where: str,
  lines: Iterable[tuple[str, Sequence[object]]],
  naming: columns.Naming,
  issues: DataIssues,
) -> Iterator[Row]:
  """Turns (location, cells) lines into rows keyed by column role, like "caption"."""
  roles = _checked_roles(header, where, naming, issues)
  for place, cells in lines:
    yield place, {role: [cells[i] for i in at] for role, at in roles.items()}


def from_objects(
  records: Iterable[tuple[str, object]], naming: columns.Naming, issues: DataIssues
) -> Iterator[Row]:
  """Turns (location, JSON object) pairs into rows keyed by role, like "caption"."""
  objects = Objects(naming, issues)
  for where, record in records:
    if cells := objects.cells(record, where):
      yield where, cells


class Objects:
  """Sorts the values of JSON objects by role. Each set of keys is checked only once."""

  def __init__(self, naming: columns.Naming, issues: DataIssues) -> None:
    self.naming, self._issues = naming, issues
    self._roles: dict[tuple[tuple[str, ...], bool], columns.Roles] = {}

  def cells(self, record: object, where: str, is_packed: bool = False) -> Cells | None:
    """Returns a record's values by role, or None if it is left out.

    With `is_packed`, the record has its photograph beside it, and need not name a file.
    """
    with self._issues.record():
      row = conversations.as_row(fields.as_object(record, where), self.naming)
      keys, values = tuple(row), list(row.values())
      if not (roles := self._roles.get((keys, is_packed))):
        roles = _checked_roles(keys, where, self.naming, self._issues, is_packed)
        self._roles[keys, is_packed] = roles
      cells = {role: [values[i] for i in at] for role, at in roles.items()}
      if (
        row is record
        or is_packed
        or any(x not in (None, "", []) for x in cells["file_name"])
      ):
        return cells
      self._issues.note(NO_PHOTOGRAPH, where)  # Conversations may be of text alone.
    return None


def read(rows: Iterable[Row], issues: DataIssues) -> list[CaptionedImage]:
  return gather(_with_unnamed_splits(iter(rows), issues), issues)


def new_image(file_name: str, where: str) -> CaptionedImage:
  """Makes an image with no captions yet, and derives its ids from `file_name`."""
  image_id, coco_id = names.id_of_photo(file_name), names.coco_id(file_name)
  return CaptionedImage(image_id, file_name, [], where, coco_id=coco_id)


def gather(rows: Iterable[Row], issues: DataIssues) -> list[CaptionedImage]:
  """Merges the rows that describe the same image, and rejects conflicting rows."""
  images: dict[str, CaptionedImage] = {}
  contradicted = set()
  has_valid_flag = False
  for where, cells in rows:
    has_valid_flag |= "is_val" in cells and "split" not in cells
    with issues.record():
      row = _parse_row(cells, where, issues)
      stem = names.without_suffix(row.file_name)
      name = stem + row.file_name.removeprefix(stem).lower()
      if (image := images.setdefault(name, row)) is row:
        continue
      image.captions += row.captions
      image.triples += row.triples
      for key in ("split", "group", "size", "image_id"):
        old, new = getattr(image, key), getattr(row, key)
        if old and new and old != new:
          contradicted.add(name)
          raise UserError(
            f"{where}: {row.file_name} has the {key} {new!r}, but an earlier row gave "
            f"it {old!r}. Give it one {key}."
          )
        setattr(image, key, old or new)
  held_out = [image for image in images.values() if image.split == "val"]
  if has_valid_flag and 2 * len(held_out) > len(images):
    raise UserError(
      f"{held_out[0].where}: most rows are marked as valid, which could mean that they "
      "are sound or that they are for validation. Rename the column that marks them, "
      "or add a column 'split' of train, val and test."
    )
  namesakes = collections.Counter(image.image_id for image in images.values())
  for image in images.values():
    if namesakes[image.image_id] > 1 and not image.has_own_id:  # a.jpg and a.png
      image.image_id = image.file_name
  return [image for name, image in images.items() if name not in contradicted]


def _checked_roles(
  header: tuple[str, ...],
  where: str,
  naming: columns.Naming,
  issues: DataIssues,
  is_packed: bool = False,
) -> columns.Roles:
  """Maps roles like "caption" to column indices. Raises if a needed one is absent."""
  roles = naming.roles(header)
  needed = columns.NEEDED - ({"caption"} if "error" in roles else set())
  if missing := needed - roles.keys() - ({"file_name"} if is_packed else set()):
    raise naming.lacks(min(missing), header, where)
  naming.check_distinct(header, where, ("file_name",) if is_packed else ())
  used = {i for positions in roles.values() for i in positions}
  for i, name in enumerate(header):
    if name and i not in used:
      issues.note("columns that are not used", f"{where}: {fields.shown(name)}")
  return roles | {"unused": [i for i in range(len(header)) if i not in used]}


def _with_unnamed_splits(rows: Iterator[Row], issues: DataIssues) -> Iterator[Row]:
  """Uses an unrecognised column as the split if it holds only train, val and test."""
  seen, splits = [], []
  for where, cells in rows:
    seen.append((where, cells))
    texts = (x[:100] for x in cells.get("unused", ()) if isinstance(x, str))
    named = {split for text in texts if (split := names.split_of_word(text))}
    if len(named) != 1 or cells.keys() & {"split", *(f"is_{x}" for x in SPLITS)}:
      return itertools.chain(seen, rows)
    splits.append(named.pop())
  if len(set(splits)) < 2:
    return iter(seen)
  issues.note("columns of train, val and test by another name: followed", seen[0][0])
  for (_, cells), split in zip(seen, splits, strict=True):
    cells["split"] = [split]
  return iter(seen)


def _parse_row(cells: Cells, where: str, issues: DataIssues) -> CaptionedImage:
  filled = {
    role: [_parse_literal(value) for value in values if not _is_empty(value)]
    for role, values in cells.items()
    if role != "unused"
  }
  first = {role: values[0] for role, values in filled.items() if values}
  image = new_image(_file_name(filled["file_name"], where, issues), where)
  if "image_id" in first:
    image.image_id, image.has_own_id = fields.identifier(first, "image_id", where), True
  if "error" in first and "caption" not in first:
    issues.note(FAILED, where)
  else:
    image.captions = _captions(filled.get("caption") or [""], where, issues)
  if any(_is_flagged(flag, where, issues) for flag in filled.get("flag", ())):
    image.captions = []
  for value in filled.get("triples", ()):
    image.triples += triples.parse(value, where)
  if side_splits := [*filter(None, map(_side_split, filled.get("split", ())))]:
    filled["split"], image.is_in_side_split = [*side_splits], True
  image.split = _split(filled, where)
  if "group" in first:
    image.group = " ".join(fields.identifier(first, "group", where).casefold().split())
  if "width" in first and "height" in first:
    sides = {key: fields.identifier(first, key, where) for key in ("width", "height")}
    numbers = {key: int(x) if x.isdecimal() else x for key, x in sides.items()}
    image.size = fields.size(numbers, where)
  return image


def _captions(values: list[Json], where: str, issues: DataIssues) -> list[str]:
  """Collects the captions in a row's caption cells.

  If a text cell repeats a caption from a list cell, the caption is kept only once.
  """
  listed = [x for value in values if isinstance(value, list) for x in texts_in(value)]
  captions = []
  for value in values:
    if isinstance(value, list) or value not in listed:
      for text in texts_in(value, lambda flag: _is_flagged(flag, where, issues)):
        captions.append(fields.caption({"caption": text}, "caption", where))
  return captions


def texts_in(
  cell: object, is_flagged: Callable[[object], bool] = lambda flag: False
) -> Iterator[object]:
  """Yields the captions in a cell, which may be a text, an object or a list of either.

  A value of any other type is yielded unchanged, so that the caller can reject it.
  """
  for entry in cell if isinstance(cell, list) else [cell]:
    keys = tuple(map(str, entry)) if isinstance(entry, dict) else ()
    roles = columns.CAPTION_OBJECT.roles(keys)
    if not isinstance(entry, dict) or len(roles.get("caption", ())) != 1:
      yield entry
      continue
    values = list(entry.values())
    if not any(is_flagged(values[i]) for i in roles.get("flag", ())):
      text = values[roles["caption"][0]]
      yield from text if isinstance(text, list) else ["" if _is_empty(text) else text]


def _is_flagged(flag: object, where: str, issues: DataIssues) -> bool:
  if is_set := fields.is_true(flag, "flag", where):
    issues.note(FLAGGED, where)
  return is_set


def _file_name(values: list[Json], where: str, issues: DataIssues) -> str:
  """Reads a row's image path from one cell, or joins a folder cell and a name cell."""
  paths = []
  for value in values:
    if isinstance(value, list) and value:  # Medical data list several views of a case.
      for _ in value[1:]:
        issues.note("photographs after the first of a row: left out", where)
      value = value[0]
    as_text = fields.name if isinstance(value, str) else fields.identifier
    paths.append(names.clean_path(as_text({"file_name": value}, "file_name", where)))
  if not paths:
    raise UserError(f"{where} names no photograph. Every row needs its file name.")
  *others, name = sorted(paths, key=lambda path: (names.has_suffix(path), len(path)))
  if not others or names.stem(name) == names.stem(other := others[-1]):
    return name
  if names.has_suffix(other) or "/" in name or not names.has_suffix(name):
    raise UserError(f"{where} names both {other} and {name}. Keep one of the columns.")
  return posixpath.join(other, name)


def _side_split(value: Json) -> str | None:
  """Returns the split in a held-out name with a qualifier, such as `qual_test`."""
  name = names.parse_split_name(value[:100] if isinstance(value, str) else "")
  is_denied = not name.subject.isdisjoint(("no", "not", "non"))
  return (
    name.split if name.subject and name.split != "train" and not is_denied else None
  )


def _split(filled: Cells, where: str) -> str | None:
  """Returns a row's split, or None. Raises if the row is given two splits.

  The split may come from a `split` column, from a boolean column such as `is_val`, or
  from the name of the sheet or JSON key that holds the row.
  """
  stated = {fields.split({"split": x}, "split", where) for x in filled.get("split", ())}
  flags = {
    split: any(fields.is_true(x, f"is_{split}", where) for x in filled[f"is_{split}"])
    for split in SPLITS
    if f"is_{split}" in filled and "split" not in filled
  }
  stated |= {split for split, is_set in flags.items() if is_set}
  # A split stated in the row overrides a sheet or JSON key that is called "train".
  if (section := set(filled.get("section", ()))) != {"train"} or not stated:
    stated |= section
  if len(stated) > 1:
    raise UserError(f"{where} is in both {' and '.join(sorted(stated))}. Choose one.")
  if stated or not flags:
    return next(iter(stated), None)
  # All flags such as `is_val` are false, so use the first split that has no flag
  # column. For example, a row with only `is_val=False` is in train.
  return next((x for x in ("train", "test", "val") if x not in flags), None)


def _is_empty(value: object) -> bool:
  return value in (None, "") or (isinstance(value, float) and math.isnan(value))


def _parse_literal(value: object) -> object:
  """Parses a cell that holds a printed Python list or dict, such as "['a', 'b']"."""
  text = value if isinstance(value, str) and len(value) < 100_000 else ""
  if not _PYTHON_LITERAL.fullmatch(text):
    return value
  try:  # NumPy prints its lists without commas.
    return ast.literal_eval(re.sub(r"""(['"])\s+(['"])""", r"\1, \2", text))
  except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
    return value
