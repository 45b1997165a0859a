"""The text files of Flickr8k (Hodosh et al. 2013) and Flickr30k (Young et al. 2014)."""

import re
from collections.abc import Iterator

from etils.epath import Path

from sgcap_jax._data import names
from sgcap_jax._data.flaws import Flaws
from sgcap_jax._data.formats import fields, streams, table
from sgcap_jax._data.records import CaptionedImage
from sgcap_jax._errors import UserError

NO_PHOTOGRAPH = "2258277193_586949ec62.jpg.1"  # Flickr8k names it, and lacks it.
_TOKEN_LINE = re.compile(r"([^#\t]+\.[^#\t.]+)#\d+(?:\s(.*))?", re.DOTALL)


def is_tokens(path: Path) -> bool:
  first = next((line for line in streams.lines(path) if line.strip()), "")
  return bool(_TOKEN_LINE.fullmatch(first.strip()[:1000]))


def read_tokens(path: Path, flaws: Flaws) -> list[CaptionedImage]:
  """`Flickr8k.token.txt`: a line is `NAME.jpg#N`, a tab and a caption."""
  return table.gather(_rows(path, flaws), flaws)


def _rows(path: Path, flaws: Flaws) -> Iterator[table.Row]:
  for number, line in enumerate(streams.lines(path), 1):
    where = f"{path}, line {number}"
    if match := _TOKEN_LINE.fullmatch(line.strip()):
      yield where, {"file_name": [match[1]], "caption": [match[2]]}
    elif line.strip():
      flaws.refuse(f"{where} is not NAME.jpg#N and a caption: {fields.shown(line)}.")


def read_split_list(path: Path) -> list[str]:
  """The image ids of `Flickr_8k.devImages.txt` and its like."""
  ids = []
  for number, line in enumerate(streams.lines(path), 1):
    if not (name := line.strip()):
      continue
    if not names.has_suffix(name):
      raise UserError(
        f"{path}, line {number} is not a photograph's name: {fields.shown(name)}."
      )
    ids.append(names.canonical_id(names.stem(name)))
  return ids
