"""Lists the supported caption file formats, and detects which one a file uses."""

import json
import re
from collections.abc import Callable
from typing import NamedTuple

from etils.epath import Path

from sgcap_jax._errors import UserError
from sgcap_jax._runtime import storage
from sgcap_jax.data._captions.formats import coco, packed, table, text_lines
from sgcap_jax.data._captions.formats.columns import (
  CAPTIONS,
  WORKBOOKS,
  CaptionSource,
  Naming,
)
from sgcap_jax.data._datasets import tfds_coco
from sgcap_jax.data._io import containers
from sgcap_jax.data._io.issues import DataIssues
from sgcap_jax.data._records import CaptionedImage

_LARGE_JSON_BYTES = 2**22  # `probe` reads only the start and end of a larger file.
_END_BYTES = 2**16
_CAPTION_KEY = re.compile(
  rb'"(?:captions?|caption_str|sentences|report|text|conversations?|messages)"\s*:'
  rb'|\.(?:jpe?g|png)"\s*:\s*\[?\s*"',
  re.IGNORECASE,
)


class Format(NamedTuple):
  """How to recognise and read one format of captions."""

  detect: Callable[[CaptionSource], bool]
  read: Callable[[CaptionSource, DataIssues], list[CaptionedImage]]
  suffixes: tuple[str, ...] = ()  # A folder search tries only these file suffixes.


# Formats are tried in order, and the first match is used. The last three treat any
# file with an unknown suffix as text, so add a new format before them.
FORMATS = {
  "sidecar": Format(lambda source: source.photo is not None, text_lines.read_sidecar),
  "workbook": Format(table.is_workbook, table.read_workbook, WORKBOOKS),
  "Parquet": Format(
    lambda source: containers.is_parquet(source.path), packed.read_parquet
  ),
  "tar": Format(lambda source: containers.is_tar(source.path), packed.read_tar),
  "TFDS": Format(lambda source: tfds_coco.is_info(source.path), coco.read_tfds),
  "Karpathy": Format(coco.is_karpathy, coco.read_karpathy, (".json",)),
  "COCO": Format(coco.is_annotations, coco.read_annotations, (".json",)),
  "JSON rows": Format(table.is_json, table.read_json, (".json",)),
  "Flickr tokens": Format(text_lines.is_tokens, text_lines.read_tokens, (".token",)),
  "table": Format(table.is_text, table.read_text, table.TEXT_SUFFIXES),
  "headerless": Format(text_lines.is_pairs, text_lines.read_pairs, table.TEXT_SUFFIXES),
}


def read(source: CaptionSource, issues: DataIssues) -> list[CaptionedImage]:
  return FORMATS[_detect(source) or _nearest_format(source)].read(source, issues)


def probe(path: Path, naming: Naming = CAPTIONS) -> str | None:
  """Returns the name of a file's caption format, or None if it has none.

  A damaged table is reported as "table", so that its reader can explain the damage.
  """
  suffix = path.suffix.lower()
  if suffix == ".json" and (length := path.stat().length) > _LARGE_JSON_BYTES:
    ends = (storage.read_range(path, at, _END_BYTES) for at in (0, length - _END_BYTES))
    text, chosen = b"".join(ends), naming.caption_column
    has_key = (
      json.dumps(chosen).encode() in text if chosen else _CAPTION_KEY.search(text)
    )
    return "JSON" if has_key else None
  try:
    return _detect(CaptionSource(path, naming))
  except UserError:
    is_table = suffix in (*table.TEXT_SUFFIXES, ".xlsx") and suffix != ".txt"
    return "table" if is_table else None


def holds_captions(path: Path, naming: Naming = CAPTIONS) -> bool:
  """Tells whether a file surely holds captions, rather than, say, class names."""
  kind = probe(path, naming)
  if kind == "headerless" and not is_called_captions(path):
    return text_lines.starts_with_file_name(CaptionSource(path))
  return bool(kind)


def is_called_captions(path: Path) -> bool:
  return path.stem.lower() == "captions"


def _detect(source: CaptionSource) -> str | None:
  return next((name for name, kind in FORMATS.items() if kind.detect(source)), None)


def _nearest_format(source: CaptionSource) -> str:
  """Picks the likeliest format for an unrecognised file, to get a helpful error."""
  if source.suffix in WORKBOOKS:
    return "workbook"
  if source.json is None:
    return "table"
  keys = source.json if isinstance(source.json, dict) else ()
  is_coco = "images" in keys or "annotations" in keys
  return "COCO" if is_coco and not table.json_has_rows(source) else "JSON rows"
