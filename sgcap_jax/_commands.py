"""The `sgcap` subcommands. Each calls the Python API and prints the result.

Each imports only what it needs, to start quickly.
"""

import contextlib
import dataclasses
import itertools
import json
import logging
import re
import shlex
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from etils.epath import Path

from sgcap_jax._errors import UserError, some
from sgcap_jax._runtime import hosts, storage, terminal
from sgcap_jax._runtime.terminal import escaped

if TYPE_CHECKING:
  from ml_collections import ConfigDict

  from sgcap_jax._pipeline.finished import Note
  from sgcap_jax._pipeline.photos.caption_writers import Writer
  from sgcap_jax._pipeline.photos.graphs_file import GivenLine
  from sgcap_jax._pipeline.sources.perception import Perceived, Perception
  from sgcap_jax.experiment import ParserRun, Run

_log = logging.getLogger(__name__)
_ROW = re.compile(
  r"(?:(?P<name>.*?)=)??(?P<config>[^=]+?\.(?:py(?::[^=]*?)?|json))"
  r"(?P<settings>(?: +(?:--config\.)?[\w.]+=.*)?)"
)
Line = dict[str, Any]  # the JSON that is printed for one photograph
_EXAMPLES = 5  # `compare` prints this many example images on a terminal.
_FEW = 16  # With at most this many photos, the progress bar is erased at the end.


def train(flags: Namespace) -> None:
  """Trains, then prints a table of scores, or JSON if stdout is not a terminal."""
  from sgcap_jax import experiment

  dead_after = flags.dead_after or hosts.DEAD_AFTER
  with flags.note.watching() if flags.note else contextlib.nullcontext():
    run = experiment.train(
      flags.config, flags.workdir, flags.settings, dead_after=dead_after
    )
  _print_lines(lines := [*_closing_lines(run)])
  if flags.note:
    _save_note(flags.note, lines, run)


def _save_note(note: "Note", lines: list[str], run: "Run | ParserRun") -> None:
  """Remembers a finished run, unless a user's own backbone may read unknown files."""
  from sgcap_jax._pipeline.config import configs, schema, sections
  from sgcap_jax.data._store import builders

  config, ours = run.config, sections.PRETRAINED_BACKBONE
  if config.get("regions.network.target", ours) == ours:
    named = configs.values_having(schema.Effect.PATH | schema.Effect.NETWORK, config)
    inputs = [str(x) for key, x in named.items() if x and key != "data.dir"]
    data_dir = storage.absolute(builders.data_dir(config.data.dir))
    note.save(lines, inputs, str(run.workdir), str(data_dir))


def _closing_lines(run: "Run | ParserRun") -> Iterator[str]:
  from sgcap_jax.experiment import Run

  if not sys.stdout.isatty():
    yield _json_text(run.scores("test"))
  if isinstance(run, Run):
    results = run.results("test")
    for image_id in itertools.islice(results.captions, run.config.evaluate.show):
      caption = {"caption": results.captions[image_id]}
      yield from _image_lines(image_id, caption, results.references[image_id])
  if sys.stdout.isatty():
    scores = {"Validation": run.scores("val")} if isinstance(run, Run) else {}
    yield from _score_table(scores | {"Test": run.scores("test")})
    yield from _next_steps(run.workdir, run.config)


def prepare(flags: Namespace) -> None:
  from sgcap_jax import experiment
  from sgcap_jax._pipeline.runs import outputs

  if export := flags.export_graphs:  # Check the flag before the slow work.
    outputs.named_file("--export_graphs", export, ".jsonl")
    place = flags.config, flags.settings
    config = experiment.load_config(*place, workdir=flags.workdir)
    if config.get("graphs.source", "none") == "none":
      raise UserError("--export_graphs needs a captioner's config that has graphs.")
  prepared = experiment.prepare(flags.config, flags.settings, workdir=flags.workdir)
  if export and isinstance(prepared, experiment.PreparedData):
    prepared.export_graphs(export)
  _print_json(prepared.summary())


def evaluate(flags: Namespace) -> None:
  from sgcap_jax import experiment

  chosen = dict(checkpoint=flags.checkpoint, ensemble=flags.ensemble or ())
  split = flags.split or "test"
  _print_json(experiment.evaluate(flags.workdir, split, flags.settings, **chosen))


def submit(flags: Namespace) -> None:
  from sgcap_jax import experiment

  chosen = dict(checkpoint=flags.checkpoint, ensemble=flags.ensemble or ())
  _print_json(experiment.submit(flags.workdir, flags.out, flags.settings, **chosen))


def report(flags: Namespace) -> None:
  from sgcap_jax import experiment

  chosen = dict(checkpoint=flags.checkpoint, count=flags.count or 40)
  place = flags.workdir, flags.out, flags.split or "test"
  _print_json(experiment.report(*place, flags.settings, **chosen))


def export(flags: Namespace) -> None:
  from sgcap_jax import experiment

  options = dict(checkpoint=flags.checkpoint, peft=bool(flags.peft))
  _print_json(experiment.export(flags.workdir, flags.out, **options))


def score(flags: Namespace) -> None:
  from sgcap_jax._pipeline import results_files  # It imports less than `experiment`.

  try:
    options = _scoring_options(flags) | {"per_image": flags.per_image}
    _print_json(results_files.score(flags.results, flags.references, **options))
  except results_files.NotSavedError as error:
    _print_json(error.scores)
    raise


def compare(flags: Namespace) -> None:
  """Compares two systems, and prints a table, or JSON if stdout is not a terminal."""
  from sgcap_jax import experiment

  (a, b), is_terminal = flags.paths, sys.stdout.isatty()
  options = _scoring_options(flags)
  options["examples"] = _EXAMPLES if is_terminal else 0
  split = flags.split or "test"
  comparison = experiment.compare(a, b, split, references=flags.references, **options)
  if is_terminal:
    _print_lines([f"A: {a}", f"B: {b}", "", *_comparison_lines(comparison)])
  else:
    _print_json(comparison)


def table(flags: Namespace) -> None:
  from sgcap_jax import experiment, papers

  out, options = flags.out or "runs/tables", {"baseline": flags.baseline}
  options["seeds"] = flags.seeds or (0, 1, 2)
  if len(flags.paths) == 1 and not re.search(r"[.=]", name := flags.paths[0]):
    if flags.split not in (None, "test"):
      raise UserError("A paper's table is of the test split. Leave out --split.")
    result = papers.table(name, out, flags.settings, rows=flags.rows, **options)
  else:
    if flags.rows:
      raise UserError("--rows chooses among the rows of a paper's table.")
    if len(rows := dict(map(_table_row, flags.paths))) < len(flags.paths):
      raise UserError("Two rows have the same name. Write each as NAME=CONFIG.")
    options["split"] = flags.split or "test"
    result = experiment.table(rows, out, flags.settings, **options).markdown()
  _print_lines([result.rstrip()])


def _table_row(text: str) -> tuple[str, tuple[str, dict[str, str]]]:
  """Parses `NAME=CONFIG KEY=VALUE...` into the row's name, config and own settings."""
  if not (match := _ROW.fullmatch(text.strip())):
    raise UserError(
      f"The row {text!r} names no config. Write it as 'NAME=FILE.py KEY=VALUE...'."
    )
  _, *parts = re.split(r" +(?:--config\.)?([\w.]+)=", match["settings"])
  settings = dict(zip(parts[::2], parts[1::2], strict=True))
  return (match["name"] or text).strip(), (match["config"].strip(), settings)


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
    left = _without_captions(files, writer)
    files, given = [files[i] for i in left], given and [given[i] for i in left]
  return files, given, writer


def _without_captions(files: list[Path], writer: "Writer") -> list[int]:
  """Prints a line for each photograph that has a caption, and lists the others' places.

  A photograph that is named twice is captioned once.
  """
  left: dict[str, int] = {}
  passed = []
  for position, file in enumerate(files):
    if earlier := writer.earlier(file):
      passed.append(file)
      _print_json({"file": str(file), "passed_over": str(earlier)}, indent=None)
    else:
      left.setdefault(writer.name(file), position)
  if passed:
    counts = f"{len(passed):,} of {len(files):,}"
    _log.info("Passed over %s, which have a caption: %s.", counts, some(passed))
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
        _print_json({"file": str(file), **line}, indent=None)
      bar.update()
  if failed:
    raise UserError(f"{failed:,} of {len(files):,} paths got an error and no {what}.")


def check(flags: Namespace) -> None:
  from sgcap_jax import experiment

  _print_json(report := experiment.check())
  if failed := [name for name, x in report["checks"].items() if not x["passed"]]:
    raise UserError(
      f"The devices disagree with the CPU in: {', '.join(failed)}. Do not train on "
      "them before you have tried another driver or version of JAX."
    )


def _scoring_options(flags: Namespace) -> dict[str, Any]:
  names = ("metrics", "tokenizer", "vectors", "spice_jars")
  return {name: getattr(flags, name) for name in names}


def _score_table(by_split: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
  """Yields a row for each metric with a column for each split, and then any notes."""
  from sgcap_jax.metrics import SCORES

  test = by_split["Test"]
  names = [name for name in test if name in SCORES or name.endswith("/R@50")]
  yield f"\n{'':14}" + "".join(f"{split:>12}" for split in by_split)
  yield f"{'Images':14}" + "".join(f"{x['images']:12,}" for x in by_split.values())
  for name in names:
    cells = (f"{x[name]:12.3f}" if name in x else f"{'':12}" for x in by_split.values())
    yield f"{name:14}{''.join(cells)}"
  yield from _remarks(test)


def _remarks(scores: Mapping[str, Any]) -> Iterator[str]:
  """Yields a line for each metric that could not run, then any notes in `scores`."""
  for name, why in scores.get("unavailable", {}).items():
    yield f"{name} did not run: {why}."
  yield from scores.get("notes", ())


def _next_steps(workdir: Path, config: "ConfigDict") -> Iterator[str]:
  """Yields the commands that a user is likely to want after training."""
  flag = shlex.quote(f"--workdir={workdir}")
  yield f"\nAll the scores are in {workdir / 'results'}. Next, you could run:"
  if config.job == "parsing":
    yield f"  sgcap parse {flag} PHOTO.jpg --draw=drawn"
  else:
    if "files" not in (config.regions.source, config.graphs.source):
      yield f"  sgcap caption {flag} PHOTO.jpg --draw=drawn"
    yield f"  sgcap report {flag} --out=report.html"
  yield f"  sgcap export {flag} --out=my_model"


def _comparison_lines(comparison: Mapping[str, Any]) -> Iterator[str]:
  yield f"{'':8}{'A':>8}{'B':>8}{'A - B':>9}{'95% interval':>21}{'p':>8}  Better"
  for name, x in comparison.items():
    if isinstance(x, dict) and "interval" in x:
      interval = "{:+.3f} to {:+.3f}".format(*x["interval"])
      yield (
        f"{name:8}{x['a']:8.3f}{x['b']:8.3f}{x['difference']:+9.3f}{interval:>21}"
        f"{x['p']:8.4f}  {(x['better'] or '-').upper()}"
      )
  images = comparison["images"]
  yield f"\nThe intervals cover the choice of {images:,} images, not of seeds."
  yield from _remarks(comparison)
  for row in comparison["examples"]:
    captions = {
      f"{x.upper()} ({cider:.2f})": row[x]
      for x, cider in zip("ab", row["CIDEr"], strict=True)
    }
    yield from _image_lines(row["image_id"], captions, row["references"][:2])


def _image_lines(
  image_id: str, captions: Mapping[str, str], references: Iterable[str]
) -> list[str]:
  rows = [*captions.items(), *(("reference", text) for text in references)]
  texts = (f"  {name + ':':<12}{' '.join(text.split())}" for name, text in rows)
  return ["", f"Image {image_id}", *texts]


def _print_json(value: object, indent: int | None = 1) -> None:
  _print_lines([_json_text(value, indent)])


def _json_text(value: object, indent: int | None = 1) -> str:
  return json.dumps(value, indent=indent, ensure_ascii=False)


def _print_lines(lines: Iterable[str]) -> None:
  if hosts.is_leader():
    print(escaped("\n".join(lines)), flush=True)
