"""The commands: each calls the Python API, and prints what that returns.

Each imports only what it needs, to start quickly.
"""

import contextlib
import dataclasses
import functools
import itertools
import json
import shlex
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from etils.epath import Path

from sgcap_jax._errors import UserError
from sgcap_jax._runtime import hosts, storage, terminal
from sgcap_jax._text.escaping import escaped

if TYPE_CHECKING:
  from ml_collections import ConfigDict

  from sgcap_jax._pipeline.photos.parser import Perceived, Perceiver

Line = dict[str, Any]  # what is printed of one photograph
_EXAMPLES = 5  # that `compare` shows
_FEW = 16  # photographs


def train(given: Namespace) -> None:
  """Prints a table of scores for a person, and the test scores as JSON for a program."""
  from sgcap_jax import experiment

  dead_after = given.dead_after or hosts.DEAD_AFTER
  run = experiment.train(
    given.config, given.workdir, given.settings, dead_after=dead_after
  )
  is_captioner = isinstance(run, experiment.Run)
  if not sys.stdout.isatty():
    _print_json(run.scores("test"))
  if isinstance(run, experiment.Run):
    results = run.results("test")
    for image_id in itertools.islice(results.captions, run.config.evaluate.show):
      caption = {"caption": results.captions[image_id]}
      _print_lines(_image_lines(image_id, caption, results.references[image_id]))
  if sys.stdout.isatty():
    scores = {"Validation": run.scores("val")} if is_captioner else {}
    scores["Test"] = run.scores("test")
    _print_lines([*_score_table(scores), *_next_steps(run.workdir, run.config)])


def prepare(given: Namespace) -> None:
  from sgcap_jax import experiment
  from sgcap_jax._pipeline.runs import outputs

  if export := given.export_graphs:  # Refused before the work.
    outputs.named_file("--export_graphs", export, ".jsonl")
    place = given.config, given.settings
    config = experiment.load_config(*place, workdir=given.workdir)
    if config.get("graphs.source", "none") == "none":
      raise UserError("--export_graphs needs a captioner's config that has graphs.")
  prepared = experiment.prepare(given.config, given.settings, workdir=given.workdir)
  if export and isinstance(prepared, experiment.PreparedData):
    prepared.export_graphs(export)
  _print_json(prepared.summary())


def evaluate(given: Namespace) -> None:
  from sgcap_jax import experiment

  chosen = dict(checkpoint=given.checkpoint, ensemble=given.ensemble or ())
  split = given.split or "test"
  _print_json(experiment.evaluate(given.workdir, split, given.settings, **chosen))


def submit(given: Namespace) -> None:
  from sgcap_jax import experiment

  chosen = dict(checkpoint=given.checkpoint, ensemble=given.ensemble or ())
  _print_json(experiment.submit(given.workdir, given.out, given.settings, **chosen))


def report(given: Namespace) -> None:
  from sgcap_jax import experiment

  chosen = dict(checkpoint=given.checkpoint, count=given.count or 40)
  place = given.workdir, given.out, given.split or "test"
  _print_json(experiment.report(*place, given.settings, **chosen))


def export(given: Namespace) -> None:
  from sgcap_jax import experiment

  _print_json(experiment.export(given.workdir, given.out, checkpoint=given.checkpoint))


def score(given: Namespace) -> None:
  from sgcap_jax._pipeline import results_files  # `experiment.score`, without the rest

  try:
    options = _scoring_options(given) | {"per_image": given.per_image}
    _print_json(results_files.score(given.results, given.references, **options))
  except results_files.NotSavedError as error:
    _print_json(error.scores)
    raise


def compare(given: Namespace) -> None:
  """Prints a table for a person, and JSON for a program."""
  from sgcap_jax import experiment

  (a, b), is_terminal = given.paths, sys.stdout.isatty()
  options = _scoring_options(given)
  options["examples"] = _EXAMPLES if is_terminal else 0
  split = given.split or "test"
  found = experiment.compare(a, b, split, references=given.references, **options)
  if is_terminal:
    _print_lines([f"A: {a}", f"B: {b}", "", *_comparison_lines(found)])
  else:
    _print_json(found)


def caption(given: Namespace) -> None:
  from sgcap_jax._pipeline import startup
  from sgcap_jax._pipeline.photos.captioner import load_describer

  startup.cache_compilations()
  ensemble = given.ensemble or ()
  describer = load_describer(given.workdir, given.settings, given.checkpoint, ensemble)
  focus = describer.focus_ids(given.focus)

  def describe(photos: "list[Perceived]") -> list[Line]:
    described = describer.describe(photos, given.count, describer.seed, None, focus)
    return list(map(dataclasses.asdict, described))

  _print_each_photograph(given, describer.perceiver, describe, "caption")


def parse(given: Namespace) -> None:
  from sgcap_jax._pipeline import startup
  from sgcap_jax._pipeline.photos.parser import load_perceiver

  startup.cache_compilations()
  perceiver = load_perceiver(given.workdir, given.settings)
  _print_each_photograph(
    given, perceiver, functools.partial(map, perceiver.printed), "graph"
  )


def _print_each_photograph(
  given: Namespace,
  perceiver: "Perceiver",
  describe: Callable[["list[Perceived]"], Iterable[Line]],
  what: str,
) -> None:
  """Prints a line for each photograph. Raises at the end if any could not be read."""
  from sgcap_jax import inference
  from sgcap_jax._pipeline import startup
  from sgcap_jax._pipeline.runs.outputs import Album
  from sgcap_jax.data._images import photo_files

  startup.advise_on_cards()
  files = [
    file for path in given.paths for file in photo_files.expand(Path(path).expanduser())
  ]
  by = str(storage.absolute(given.workdir)) + ("" if what == "caption" else f" {what}")
  album = Album(storage.absolute(given.draw), files, by) if given.draw else None
  draw = inference.draw_svg if given.svg else inference.draw

  def line_of(file: Path, result: Line | UserError) -> Line:
    if isinstance(result, UserError):
      return {"error": str(result)}
    if not album:
      return result
    try:  # The batch kept only a small copy, and the file may have changed since.
      image, size = perceiver.perception.decoding.load(file)
    except UserError as error:
      return {"error": str(error)}
    return result | {"drawing": str(album.add(file, draw(image, result, size)))}

  failed, results = 0, perceiver.stream(files, describe)
  # A few photographs are done before a bar would tell anything.
  with terminal.progress_bar(what, len(files), "photo", leave=len(files) > _FEW) as bar:
    for file, result in zip(files, results, strict=True):
      line = line_of(file, result)
      failed += "error" in line
      with (
        bar.external_write_mode() if sys.stdout.isatty() else contextlib.nullcontext()
      ):
        _print_json({"file": str(file), **line}, indent=None)
      bar.update()
  if failed:
    raise UserError(f"{failed:,} of {len(files):,} paths got an error and no {what}.")


def check(given: Namespace) -> None:
  from sgcap_jax import experiment

  _print_json(found := experiment.check())
  if failed := [name for name, x in found["checks"].items() if not x["passed"]]:
    raise UserError(
      f"The devices disagree with the CPU in: {', '.join(failed)}. Do not train on "
      "them before you have tried another driver or version of JAX."
    )


def _scoring_options(given: Namespace) -> dict[str, Any]:
  names = ("metrics", "tokenizer", "vectors", "spice_jars")
  return {name: getattr(given, name) for name in names}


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
  yield from (
    f"{x} did not run: {why}." for x, why in test.get("unavailable", {}).items()
  )
  yield from test.get("notes", ())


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


def _comparison_lines(found: Mapping[str, Any]) -> Iterator[str]:
  yield f"{'':8}{'A':>8}{'B':>8}{'A - B':>9}{'95% interval':>21}{'p':>8}  Better"
  for name, x in found.items():
    if isinstance(x, dict) and "interval" in x:
      interval = "{:+.3f} to {:+.3f}".format(*x["interval"])
      yield (
        f"{name:8}{x['a']:8.3f}{x['b']:8.3f}{x['difference']:+9.3f}{interval:>21}"
        f"{x['p']:8.4f}  {(x['better'] or '-').upper()}"
      )
  yield f"\nThe intervals cover the choice of {found['images']:,} images, not of seeds."
  yield from (
    f"{name} did not run: {why}." for name, why in found["unavailable"].items()
  )
  yield from found.get("notes", ())
  for row in found["examples"]:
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
  _print_lines([json.dumps(value, indent=indent, ensure_ascii=False)])


def _print_lines(lines: Iterable[str]) -> None:
  if hosts.is_leader():
    print(escaped("\n".join(lines)), flush=True)
