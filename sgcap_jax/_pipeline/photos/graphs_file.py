"""Reads the file of `caption --graphs`: what `parse` printed, perhaps edited."""

import collections
import json
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from etils.epath import Path

from sgcap_jax._errors import UserError
from sgcap_jax._runtime import storage
from sgcap_jax.data._io import fields, streams
from sgcap_jax.data._records import Json, Record

_START = re.compile(r"\S")


class GivenLine(NamedTuple):
  """A photograph to caption, and the graph that the file gives it, if any."""

  photo: Path
  graph: Record | None
  where: str  # the place in the file, for error messages


def read(file: Path, photos: Sequence[Path] = ()) -> list[GivenLine]:
  """Lists what to caption: every graph in `file`, or else the graphs of `photos`.

  A graph belongs to the photograph that its `file` names. If there is no such file,
  it belongs to the only one of `photos` with that base name.
  """
  lines = [
    GivenLine(Path(fields.field(graph, "file", str, where)).expanduser(), graph, where)
    for where, graph in _graphs(file)
  ]
  if not lines:
    raise UserError(f"{file} has no graphs. Write them with `sgcap parse`.")
  if not photos:
    return lines
  places, by_name = {storage.absolute(x) for x in photos}, collections.defaultdict(list)
  for place in places:
    by_name[place.name].append(place)
  by_photo = collections.defaultdict(list)
  for line in lines:
    place, namesakes = storage.absolute(line.photo), by_name[line.photo.name]
    is_moved = place not in places and not place.exists() and len(namesakes) == 1
    by_photo[namesakes[0] if is_moved else place].append(line)
  return [
    line._replace(photo=photo)
    for photo in photos
    for line in by_photo[storage.absolute(photo)] or [GivenLine(photo, None, str(file))]
  ]


def _graphs(file: Path) -> Iterator[tuple[str, Json]]:
  """Yields each JSON object with its place. An editor may have spread it over lines."""
  text = re.sub(r"\r\n?", "\n", "".join(streams.lines(file)))
  decode, end, counted, line = json.JSONDecoder().raw_decode, 0, 0, 1
  while start := _START.search(text, end):
    line, counted = line + text.count("\n", counted, start.start()), start.start()
    try:
      value, end = decode(text, start.start())
    except json.JSONDecodeError as error:
      raise UserError(
        f"{file}, line {error.lineno} is not JSON: {error.msg}."
      ) from error
    except RecursionError as error:
      raise UserError(f"{file}, line {line} is nested too deeply.") from error
    where = f"{file}, line {line}"
    if isinstance(value, list):
      yield from ((f"{where}, entry {i}", x) for i, x in enumerate(value))
    else:
      yield where, value
