"""Turns the rows of a table, in whichever kind of file, into captioned images."""

import ast
import collections
import itertools
import math
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from sgcap_jax._errors import UserError
from sgcap_jax.data._captions.formats import coco, columns, triples
from sgcap_jax.data._io import fields, names
from sgcap_jax.data._io.issues import DataIssues
from sgcap_jax.data._records import SPLITS, CaptionedImage, Json

Cells = dict[str, list[Any]]  # by role
Row = tuple[str, Cells]  # with its place
Placed = Iterable[tuple[str, object]]  # JSON values, each with its place
FAILED = "results that are an error and no caption: left out"
_SPELLED = re.compile(
  r"""\[\s*(?:[\[({'"].*[\])}'"]\s*)?\]|\{['"]\w+['"]:.*\}""", re.DOTALL
)


def of_cells(
  header: tuple[str, ...],
  where: str,
  lines: Iterable[tuple[str, Sequence[object]]],
  naming: columns.Naming,
  issues: DataIssues,
) -> Iterator[Row]:
  roles = _roles(header, where, naming, issues)
  for place, cells in lines:
    yield place, {role: [cells[i] for i in at] for role, at in roles.items()}


def of_objects(
  records: Placed, naming: columns.Naming, issues: DataIssues
) -> Iterator[Row]:
  known: dict[tuple[str, ...], columns.Roles] = {}
  for where, record in records:
    with issues.record():
      if not isinstance(record, dict):
        raise UserError(
          f"{where} should be a JSON object, but is {fields.shown(record)}."
        )
      keys, cells = tuple(record), list(record.values())
      roles = known[keys] = known.get(keys) or _roles(keys, where, naming, issues)
      yield where, {role: [cells[i] for i in at] for role, at in roles.items()}


def in_split(split: str | None, rows: Iterable[Row]) -> Iterator[Row]:
  """The rows under a key or on a sheet that names their split."""
  for where, cells in rows:
    yield where, cells | {"section": [split]}


def read(rows: Iterable[Row], issues: DataIssues) -> list[CaptionedImage]:
  return gather(_with_unnamed_splits(iter(rows), issues), issues)


def gather(rows: Iterable[Row], issues: DataIssues) -> list[CaptionedImage]:
  """Merges each image's rows, which must agree, with all their captions and triples."""
  images: dict[str, CaptionedImage] = {}
  torn, is_flagged = set(), False
  for where, cells in rows:
    is_flagged |= "is_val" in cells and "split" not in cells
    with issues.record():
      row = _parse(cells, where, issues)
      stem = names.without_suffix(row.file_name)
      name = stem + row.file_name.removeprefix(stem).lower()
      if (image := images.setdefault(name, row)) is row:
        continue
      image.captions += row.captions
      image.triples += row.triples
      for key in ("split", "group", "size", "image_id"):
        old, new = getattr(image, key), getattr(row, key)
        if old and new and old != new:
          torn.add(name)
          raise UserError(
            f"{where}: {row.file_name} has the {key} {new!r}, but an earlier row gave "
            f"it {old!r}. Give it one {key}."
          )
        setattr(image, key, old or new)
  held_out = [image for image in images.values() if image.split == "val"]
  if is_flagged and 2 * len(held_out) > len(images):
    raise UserError(
      f"{held_out[0].where}: most rows are marked as valid, which could mean that they "
      "are sound or that they are for validation. Rename that column, or add a column "
      "'split' of train, val and test."
    )
  namesakes = collections.Counter(image.image_id for image in images.values())
  for image in images.values():
    if namesakes[image.image_id] > 1 and not image.has_own_id:  # a.jpg and a.png
      image.image_id = image.file_name
  return [image for name, image in images.items() if name not in torn]


def filled(cells: Cells) -> Cells:
  """The cells that are not empty, with lists for the text that spells one."""
  return {
    role: [_listed(value) for value in values if not _is_empty(value)]
    for role, values in cells.items()
    if role != "unused"
  }


def _roles(
  header: tuple[str, ...], where: str, naming: columns.Naming, issues: DataIssues
) -> columns.Roles:
  roles = naming.roles(header)
  needed = columns.NEEDED - ({"caption"} if "error" in roles else set())
  if missing := needed - roles.keys():
    keys = fields.shown(list(header))
    raise UserError(f"{where} has no {min(missing)!r}; its keys are {keys}.")
  naming.check_distinct(header, where)
  used = {i for positions in roles.values() for i in positions}
  for i, name in enumerate(header):
    if name and i not in used:
      issues.note("columns that are not used", f"{where}: {fields.shown(name)}")
  return roles | {"unused": [i for i in range(len(header)) if i not in used]}


def _with_unnamed_splits(rows: Iterator[Row], issues: DataIssues) -> Iterator[Row]:
  """Takes any column for the split, if all its cells spell one and they differ."""
  seen, splits = [], []
  for row in rows:
    seen.append(row)
    texts = (x[:100] for x in row[1].get("unused", ()) if isinstance(x, str))
    found = {split for text in texts if (split := names.split_of_word(text))}
    if len(found) != 1 or row[1].keys() & {"split", *(f"is_{x}" for x in SPLITS)}:
      return itertools.chain(seen, rows)
    splits.append(found.pop())
  if len(set(splits)) < 2:
    return iter(seen)
  issues.note("columns of train, val and test by another name: followed", seen[0][0])
  return (
    (x[0], x[1] | {"split": [split]}) for x, split in zip(seen, splits, strict=True)
  )


def _parse(cells: Cells, where: str, issues: DataIssues) -> CaptionedImage:
  given = filled(cells)
  one = {role: values[0] for role, values in given.items() if values}
  name = _file_name(given["file_name"], where, issues)
  image = CaptionedImage(names.id_of_photo(name), name, [], where)
  image.coco_id = names.coco_id(name)
  if "image_id" in one:
    image.image_id, image.has_own_id = fields.identifier(one, "image_id", where), True
  if "error" in one and "caption" not in one:
    issues.note(FAILED, where)
  else:
    image.captions = _captions(given.get("caption") or [""], where, issues)
  if any(_is_flagged(flag, where, issues) for flag in given.get("flag", ())):
    image.captions = []
  for value in given.get("triples", ()):
    image.triples += triples.parse(value, where)
  image.split = _split(given, where)
  if "group" in one:
    image.group = " ".join(fields.identifier(one, "group", where).casefold().split())
  if "width" in one and "height" in one:
    sides = {key: fields.identifier(one, key, where) for key in ("width", "height")}
    numbers = {key: int(x) if x.isdecimal() else x for key, x in sides.items()}
    image.size = fields.size(numbers, where)
  return image


def _captions(values: list[Json], where: str, issues: DataIssues) -> list[str]:
  """A row's captions. One that has a column to itself may be in a list as well."""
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
  """What a cell gives as captions: itself, a list's entries, or their objects' texts.

  What is of no such shape is given as it is, for the caller to refuse.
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
    issues.note(coco.FLAGGED, where)
  return is_set


def _file_name(values: list[Json], where: str, issues: DataIssues) -> str:
  """A row's file name, from one cell or from a path and a name."""
  found = []
  for value in values:
    if isinstance(value, list) and value:  # the views of one case
      for _ in value[1:]:
        issues.note("photographs after the first of a row: left out", where)
      value = value[0]
    as_text = fields.name if isinstance(value, str) else fields.identifier
    found.append(names.clean_path(as_text({"file_name": value}, "file_name", where)))
  if not found:
    raise UserError(f"{where} names no photograph. Every row needs its file name.")
  other, name = (sorted(found, key=lambda x: (names.has_suffix(x), len(x))) * 2)[-2:]
  if len(found) == 1 or names.stem(name) == names.stem(other):
    return name
  if names.has_suffix(other) or "/" in name or not names.has_suffix(name):
    raise UserError(f"{where} names both {other} and {name}. Keep one of the columns.")
  return posixpath.join(other, name)


def _split(given: Cells, where: str) -> str | None:
  """A row's split, from a column of splits or flags, or from its key or sheet."""
  stated = {fields.split({"split": x}, "split", where) for x in given.get("split", ())}
  flags = {
    split: any(fields.is_true(x, f"is_{split}", where) for x in given[f"is_{split}"])
    for split in SPLITS
    if f"is_{split}" in given and "split" not in given
  }
  stated |= {split for split, is_set in flags.items() if is_set}
  if (section := set(given.get("section", ()))) != {"train"} or not stated:
    stated |= section  # Validation images may be marked among the training ones.
  if len(stated) > 1:
    raise UserError(f"{where} is in both {' and '.join(sorted(stated))}. Choose one.")
  if stated or not flags:
    return next(iter(stated), None)
  return next((x for x in ("train", "test", "val") if x not in flags), None)


def _is_empty(value: object) -> bool:
  return value in (None, "") or (isinstance(value, float) and math.isnan(value))


def _listed(value: object) -> object:
  """Parses a list or a dictionary that a data frame wrote into a cell."""
  if isinstance(value, str) and len(value) < 100_000 and _SPELLED.fullmatch(value):
    try:
      return ast.literal_eval(re.sub(r"""(['"])\s+(['"])""", r"\1, \2", value))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
      return value
  return value
