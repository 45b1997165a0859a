"""The commands that read photographs with a model: `caption`, `parse` and `serve`."""

import contextlib
import dataclasses
import itertools
import logging
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from etils.epath import Path

from sgcap_jax._commands import printing
from sgcap_jax._errors import UserError, some
from sgcap_jax._runtime import storage, terminal

if TYPE_CHECKING:
  from sgcap_jax._pipeline.photos.caption_writers import Writer
  from sgcap_jax._pipeline.photos.graphs_file import GivenLine
  from sgcap_jax._pipeline.sources.perception import Perceived, Perception

_log = logging.getLogger(__name__)
Line = dict[str, Any]  # the JSON that is printed for one photograph
_FEW = 16  # With at most this many photos, the progress bar is erased at the end.


def serve(flags: Namespace) -> None:
  from sgcap_jax import inference
  from sgcap_jax._pipeline import startup

  startup.cache_compilations()
  inference.serve(
    flags.workdir,
    flags.settings,
    host=flags.host or "127.0.0.1",
    port=8000 if flags.port is None else flags.port,
    checkpoint=flags.checkpoint,
    ensemble=flags.ensemble or (),
  )


def caption(flags: Namespace) -> None:
  from sgcap_jax._pipeline import startup
  from sgcap_jax._pipeline.photos import caption_writers
  from sgcap_jax._pipeline.photos.captioner import Request
  from sgcap_jax._pipeline.photos.loading import load_describer

  startup.cache_compilations()
  files, given, writer = _to_caption(flags)
  if not files:
    return
  ensemble = flags.ensemble or ()
  describer = load_describer(flags.workdir, flags.settings, flags.checkpoint, ensemble)
  focus = describer.focus_ids(flags.focus)

  def request(position: int, seen: "Perceived") -> Request | UserError:
    if not given:
      return Request(seen, focus)
    _, graph, where = given[position]
    if graph is None or "error" in graph:
      return UserError(f"{where} has no graph of this photograph.")
    try:
      return describer.request(seen, graph, focus)
    except UserError as error:
      return UserError(f"{where}: {error}")

  def describe(photos: "dict[int, Perceived]") -> list[Line | UserError]:
    requests = list(itertools.starmap(request, photos.items()))
    valid = [x for x in requests if isinstance(x, Request)]
    described = describer.describe(valid, flags.count, describer.seed, None)
    lines = map(dataclasses.asdict, described)
    return [next(lines) if isinstance(x, Request) else x for x in requests]

  def finish(file: Path, line: Line) -> Line:
    line = caption_writers.with_prefix(line, flags.prefix or "")
    if not writer:
      return line
    shown = {key: line[key] for key in ("text", "drawing") if key in line}
    return shown | {"saved_in": str(writer.save(file, line))}

  perception = describer.perception
  _print_each_photograph(flags, files, perception, describe, "caption", finish)


def _to_caption(
  flags: Namespace,
) -> "tuple[list[Path], list[GivenLine], Writer | None]":
  """Returns the photographs to caption, any graphs given for them, and any writer."""
  from sgcap_jax._pipeline.photos import caption_writers, graphs_file

  files, given = _photographs(flags), []
  if flags.graphs:
    given = graphs_file.read(Path(flags.graphs).expanduser(), files)
    files = [line.photo for line in given]
  named = [Path(path).expanduser() for path in flags.paths] or files
  if writer := caption_writers.writer(flags.format, named, flags.out):
    if given and len({*map(writer.name, files)}) < len(files):
      raise UserError(
        f"{flags.graphs} has several graphs of one photograph, and only one caption of "
        "each is saved. To get them all, leave out --format and --out."
      )
    left = _without_captions(files, writer)
    files, given = [files[i] for i in left], given and [given[i] for i in left]
  return files, given, writer


def _without_captions(files: list[Path], writer: "Writer") -> list[int]:
  """Prints a line for each photograph that has a caption, and lists the others' places.

  A photograph that is named twice is captioned once.
  """
  earlier = [writer.earlier(file) for file in files]
  passed = {file: x for file, x in zip(files, earlier, strict=True) if x}
  writer.check_same_photos(passed)
  left: dict[str, int] = {}
  for position, (file, saved_in) in enumerate(zip(files, earlier, strict=True)):
    if saved_in:
      line = {"file": str(file), "passed_over": str(saved_in)}
      printing.print_json(line, indent=None)
    else:
      left.setdefault(writer.name(file), position)
  if passed:
    counts = f"{len(passed):,} of {len(files):,}"
    _log.info("Passed over %s, which have a caption: %s.", counts, some([*passed]))
  return list(left.values())


def parse(flags: Namespace) -> None:
  from sgcap_jax._pipeline import startup
  from sgcap_jax._pipeline.photos.descriptions import printed
  from sgcap_jax._pipeline.photos.loading import load_perception

  startup.cache_compilations()
  files = _photographs(flags)
  perception = load_perception(flags.workdir, flags.settings)

  def describe(photos: "dict[int, Perceived]") -> list[Line]:
    return [printed(x.graph, x.size, perception.has_boxes) for x in photos.values()]

  _print_each_photograph(flags, files, perception, describe, "graph")


def _photographs(flags: Namespace) -> list[Path]:
  """Lists the files that the command names, and the photographs in its folders."""
  from sgcap_jax.data._images import photo_files

  paths = (Path(path).expanduser() for path in flags.paths)
  return [file for path in paths for file in photo_files.expand(path)]


def _print_each_photograph(
  flags: Namespace,
  files: list[Path],
  perception: "Perception",
  describe: Callable[["dict[int, Perceived]"], Iterable[Line | UserError]],
  what: str,
  finish: Callable[[Path, Line], Line] = lambda file, line: line,
) -> None:
  """Prints one line of JSON per photo. Raises at the end if any photo failed.

  `finish` may save a photograph's line, and returns what to print of it.
  """
  from sgcap_jax import inference
  from sgcap_jax._pipeline import startup
  from sgcap_jax._pipeline.runs.outputs import Album

  startup.advise_on_cards()
  by = str(storage.absolute(flags.workdir)) if flags.workdir else "no run"
  by += "" if what == "caption" else f" {what}"
  album = Album(storage.absolute(flags.draw), files, by) if flags.draw else None
  draw = inference.draw_svg if flags.svg else inference.draw

  def line_of(file: Path, result: Line | UserError) -> Line:
    if isinstance(result, UserError):
      return {"error": str(result)}
    try:
      if album:  # Reload the photo, as the model's copy is small. It may have changed.
        image, size = perception.decoding.load(file)
        result = result | {"drawing": str(album.add(file, draw(image, result, size)))}
      return finish(file, result)
    except UserError as error:
      return {"error": str(error)}

  failed, results = 0, perception.stream(files, describe)
  with terminal.progress_bar(what, len(files), "photo", leave=len(files) > _FEW) as bar:
    above_bar = (
      bar.external_write_mode if sys.stdout.isatty() else contextlib.nullcontext
    )
    for file, result in zip(files, results, strict=True):
      line = line_of(file, result)
      failed += "error" in line
      with above_bar():
        printing.print_json({"file": str(file), **line}, indent=None)
      bar.update()
  if failed:
    raise UserError(f"{failed:,} of {len(files):,} paths got an error and no {what}.")
