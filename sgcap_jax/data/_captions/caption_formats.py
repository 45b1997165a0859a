"""The formats of captions. Another is a module in `formats/` and a row of `FORMATS`."""

from collections.abc import Callable
from typing import NamedTuple

from sgcap_jax.data._captions.formats import (
  coco,
  flickr,
  headerless,
  json_rows,
  karpathy,
  sidecar,
  table,
  tfds,
  workbook,
)
from sgcap_jax.data._captions.formats.source import WORKBOOKS, Source
from sgcap_jax.data._io.issues import DataIssues
from sgcap_jax.data._records import CaptionedImage


class Format(NamedTuple):
  """A row of `FORMATS`.

  Attributes:
    detect: whether a file is in this format.
    read: the file's images.
    suffixes: of the files that are tried when a folder is searched.
  """

  detect: Callable[[Source], bool]
  read: Callable[[Source, DataIssues], list[CaptionedImage]]
  suffixes: tuple[str, ...]


# The first that detects a file reads it. The last three take any other suffix for text,
# so a new format goes before them.
FORMATS = {
  "sidecar": Format(sidecar.detect, sidecar.read, ()),
  "workbook": Format(workbook.detect, workbook.read, WORKBOOKS),
  "TFDS": Format(tfds.detect, tfds.read, ()),
  "Karpathy": Format(karpathy.detect, karpathy.read, (".json",)),
  "COCO": Format(coco.detect, coco.read, (".json",)),
  "JSON rows": Format(json_rows.detect, json_rows.read, (".json",)),
  "Flickr tokens": Format(flickr.detect, flickr.read, (".txt", ".token")),
  "table": Format(table.detect, table.read, table.SUFFIXES),
  "headerless": Format(headerless.detect, headerless.read, table.SUFFIXES),
}


def suffixes() -> set[str]:
  return {suffix for kind in FORMATS.values() for suffix in kind.suffixes}


def detect(source: Source) -> str | None:
  return next((name for name, x in FORMATS.items() if x.detect(source)), None)


def read(source: Source, issues: DataIssues) -> list[CaptionedImage]:
  return FORMATS[detect(source) or _nearest(source)].read(source, issues)


def _nearest(source: Source) -> str:
  """The format whose reader can best say what is wrong with an unknown file."""
  if source.suffix in WORKBOOKS:
    return "workbook"
  if (content := source.json) is None:
    return "table"
  is_coco = isinstance(content, dict) and not json_rows.holds_rows(source)
  return "COCO" if is_coco else "JSON rows"
