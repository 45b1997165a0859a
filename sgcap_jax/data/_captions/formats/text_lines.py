"""Reads captions that are lines of text without a header, in three formats.

Flickr8k (Hodosh et al. 2013) and Flickr30k (Young et al. 2014) have token files, whose
lines are `NAME.jpg#N`, a tab and a caption; translations have `NAME.jpg#zhc#N`. In a
"pairs" file, each line is an image name, a separator and a caption. A sidecar file,
such as `dog.txt` for `dog.jpg`, holds only that photograph's captions.
"""

import collections
import csv
import posixpath
import re
from collections.abc import Iterator

from sgcap_jax._errors import UserError, some
from sgcap_jax.data._captions.formats import rows
from sgcap_jax.data._captions.formats.columns import CaptionSource
from sgcap_jax.data._io import fields, names, streams
from sgcap_jax.data._io.issues import DataIssues
from sgcap_jax.data._records import CaptionedImage

SIDECAR_SUFFIXES = (".txt", ".caption")
_TOKEN = re.compile(
  r"([^#\t]+\.[^#\t.]+|[^#\s,;|]+)(?:#\w+)?#\d+(?:\s(.*))?", re.DOTALL
)
_SEPARATORS = ("\t", "|", ";", ",", ": ", " ")
_NAME_AND_REST = re.compile(rf"([^,;|\t]+?{names.PHOTO_SUFFIX})(?: +(.*))?", re.I)
_LETTER = re.compile(r"[^\W\d_]")


def match_sidecars(files: list[str]) -> dict[str, str]:
  """Maps per-photograph caption files to their photographs: `dog.txt` to `dog.jpg`."""
  by_stem = collections.defaultdict(list)
  for photo in filter(names.has_suffix, files):
    by_stem[names.stem(photo).casefold()].append(photo)
  sidecars = {}
  for file in files:
    name, suffix = posixpath.splitext(file)
    is_text = suffix.lower() in SIDECAR_SUFFIXES
    if is_text and (photos := by_stem[names.stem(name).casefold()]):
      sidecars[file] = name if name in photos else _nearest_photo(file, photos)
  return sidecars


def _nearest_photo(file: str, photos: list[str]) -> str:
  """Picks which of several same-named `photos` the caption file `file` describes.

  A photo in the same folder wins, or else the one that shares the most folder names.
  """
  folders = file.split("/")[:-1]

  def nearness(photo: str) -> tuple[bool, int]:
    photo_folders = photo.split("/")[:-1]
    return photo_folders == folders, len(set(photo_folders) & set(folders))

  best = max(map(nearness, photos))
  if len(nearest := [photo for photo in photos if nearness(photo) == best]) > 1:
    raise UserError(
      f"{file} could be the caption of any of {some(nearest)}. Put it beside its "
      f"photograph, and call it {posixpath.basename(nearest[0])}.txt or the like."
    )
  return nearest[0]


def read_sidecar(source: CaptionSource, issues: DataIssues) -> list[CaptionedImage]:
  image = rows.new_image(names.clean_path(source.photo or ""), str(source.path))
  with issues.record(image.image_id):
    for where, line in streams.placed_lines(source.path):
      image.captions.append(fields.caption({"caption": line.strip()}, "caption", where))
    return [image]
  return []


def is_tokens(source: CaptionSource) -> bool:
  return any(_TOKEN.fullmatch(line[:1000]) for line in source.top_lines[:1])


def read_tokens(source: CaptionSource, issues: DataIssues) -> list[CaptionedImage]:
  return rows.gather(_token_rows(source, issues), issues)


def _token_rows(source: CaptionSource, issues: DataIssues) -> Iterator[rows.Row]:
  """Parses the lines of a Flickr token file: `NAME.jpg#N`, a tab, and a caption.

  If the lines have more columns, the one with the most words is taken as the caption.
  """
  lines = []
  for where, line in streams.placed_lines(source.path):
    if match := _TOKEN.fullmatch(line.strip()):
      lines.append((where, match[1], re.split(r"\s*\t\s*", (match[2] or "").strip())))
    else:
      issues.refuse(f"{where} is not NAME.jpg#N and a caption: {fields.shown(line)}.")
  widths = collections.Counter(len(cells) for _, _, cells in lines)
  width = max(widths, key=lambda n: (widths[n], -n), default=1)
  usual = (cells for _, _, cells in lines if len(cells) == width)
  columns = list(zip(*usual, strict=True)) or [()]
  words = [sum(len(cell.split()) for cell in column) for column in columns]
  caption_at = words.index(max(words))
  splits_at = [i for i, x in enumerate(columns) if all(map(names.split_of_word, x))]
  for where, name, cells in lines:
    if len(cells) > width or (caption_at and len(cells) < width):
      issues.refuse(
        f"{where} has {len(cells)} tabs, and most lines have {width}. Take out a tab "
        "that is inside the caption, or add the one that is missing."
      )
      continue
    if width > 1 + len(splits_at):
      issues.note("columns beside a token file's caption: left out", where)
    split = [cells[i] for i in splits_at if i != caption_at and i < len(cells)]
    yield where, {"file_name": [name], "caption": [cells[caption_at]], "split": split}


def is_pairs(source: CaptionSource) -> bool:
  return _separator(source) is not None


def starts_with_file_name(source: CaptionSource) -> bool:
  """Tells whether a file's first line names an image with a suffix such as `.jpg`."""
  mark = _separator(source)
  return bool(mark and names.has_suffix(_cells(source.top_lines[0], mark)[0]))


def read_pairs(source: CaptionSource, issues: DataIssues) -> list[CaptionedImage]:
  return rows.gather(_pair_rows(source, issues), issues)


def _pair_rows(source: CaptionSource, issues: DataIssues) -> Iterator[rows.Row]:
  mark, has_suffixes = _separator(source) or "\t", starts_with_file_name(source)
  for where, line in streams.placed_lines(source.path):
    if not any(cells := _cells(line.strip(), mark)):
      continue
    if len(cells) <= 2 and _is_name(cells[0], mark, has_suffixes):
      yield where, {"file_name": cells[:1], "caption": cells[1:]}
    else:
      issues.refuse(
        f"{where} is not a name, {mark!r} and a caption: {fields.shown(line)}. Put a "
        f"caption that holds {mark!r} in quotes, or name the columns in a header."
      )


def _separator(source: CaptionSource) -> str | None:
  """Detects the separator between image name and caption from a file's first lines."""
  for mark in _SEPARATORS:
    lines = [cells for line in source.top_lines if any(cells := _cells(line, mark))]
    has_suffixes = any(names.has_suffix(cells[0]) for cells in lines)
    named = [x for x in lines if len(x) > 1 and _is_name(x[0], mark, has_suffixes)]
    if named and named[0] is lines[0] and 2 * len(named) > len(lines):
      pairs = sum(len(cells) == 2 and _may_be_caption(cells[1]) for cells in named)
      return mark if 2 * pairs >= len(named) else None
  return None


def _may_be_caption(cell: str) -> bool:
  return bool(_LETTER.search(cell)) and not re.fullmatch(r"https?://\S+", cell)


def _is_name(cell: str, mark: str, has_suffixes: bool) -> bool:
  if has_suffixes:
    return names.has_suffix(cell)
  return mark == "\t" or (" " not in cell and any(map(str.isdigit, cell)))


def _cells(line: str, mark: str) -> list[str]:
  """Splits `line` at the separator `mark`, and puts the photograph's name first."""
  if mark == " " and (match := _NAME_AND_REST.fullmatch(line)):
    cells = [match[1], match[2] or ""]
  elif mark.endswith(" "):
    cells = line.split(mark, 1)
  else:
    reader = csv.reader([line], delimiter=mark, skipinitialspace=True, strict=True)
    try:
      cells = next(reader)
    except csv.Error:
      # With a tab or | as separator, a stray quote is just text. Otherwise return three
      # cells, so that the caller rejects the line: it expects a name and a caption.
      cells = line.split(mark) if mark in "\t|" else [line] * 3
  cells = [cell.strip() for cell in cells]
  if len(cells) > 2:
    cells = list(filter(None, cells)) or [""]
  is_name_last = len(cells) == 2 and names.has_suffix(cells[1]) and mark != " "
  return cells[::-1] if is_name_last and not names.has_suffix(cells[0]) else cells
