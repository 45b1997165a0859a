"""The token files of Flickr8k (Hodosh et al. 2013) and Flickr30k (Young et al. 2014).

A line is `NAME.jpg#N`, a tab and a caption. Translations put a tag before the number,
as in `NAME.jpg#zhc#0`.
"""

import collections
import re
from collections.abc import Iterator

from sgcap_jax.data._captions.formats import rows
from sgcap_jax.data._captions.formats.source import Source
from sgcap_jax.data._io import fields, names, streams
from sgcap_jax.data._io.issues import DataIssues
from sgcap_jax.data._records import CaptionedImage

NO_PHOTOGRAPH = "2258277193_586949ec62.jpg.1"  # Flickr8k names it, and lacks it.
_LINE = re.compile(r"([^#\t]+\.[^#\t.]+|[^#\s,;|]+)(?:#\w+)?#\d+(?:\s(.*))?", re.DOTALL)


def detect(source: Source) -> bool:
  return any(_LINE.fullmatch(line[:1000]) for line in source.top[:1])


def read(source: Source, issues: DataIssues) -> list[CaptionedImage]:
  return rows.gather(_rows(source, issues), issues)


def _rows(source: Source, issues: DataIssues) -> Iterator[rows.Row]:
  """Each line's row. Of several columns, the one with the most words is the caption."""
  lines = list(_lines(source, issues))
  widths = collections.Counter(len(cells) for _, _, cells in lines)
  width = max(widths, key=lambda n: (widths[n], -n), default=1)
  usual = zip(*(cells for _, _, cells in lines if len(cells) == width), strict=True)
  columns = list(usual) or [()]
  words = [sum(len(cell.split()) for cell in column) for column in columns]
  at = words.index(max(words))
  splits = [i for i, x in enumerate(columns) if all(map(names.split_of_word, x))]
  for where, name, cells in lines:
    if len(cells) > width or (at and len(cells) < width):
      issues.refuse(
        f"{where} has {len(cells)} tabs, and most lines have {width}. Take out a tab "
        "that is inside the caption, or add the one that is missing."
      )
      continue
    if width > 1 + len(splits):
      issues.note("columns beside a token file's caption: left out", where)
    split = [cells[i] for i in splits if i != at and i < len(cells)]
    yield where, {"file_name": [name], "caption": [cells[at]], "split": split}


def _lines(source: Source, issues: DataIssues) -> Iterator[tuple[str, str, list[str]]]:
  for number, line in enumerate(streams.lines(source.path), 1):
    where = f"{source.path}, line {number}"
    if match := _LINE.fullmatch(line.strip()):
      yield where, match[1], re.split(r"\s*\t\s*", (match[2] or "").strip())
    elif line.strip():
      issues.refuse(f"{where} is not NAME.jpg#N and a caption: {fields.shown(line)}.")
