"""The commands that prepare data, and that train, score and export runs."""

import contextlib
import re
import sys
from argparse import Namespace
from typing import TYPE_CHECKING, Any

from sgcap_jax._commands import printing
from sgcap_jax._errors import UserError
from sgcap_jax._runtime import hosts, storage

if TYPE_CHECKING:
  from sgcap_jax._pipeline.finished import Note
  from sgcap_jax.experiment import ParserRun, Run

_ROW = re.compile(
  r"(?:(?P<name>.*?)=)??(?P<config>[^=]+?\.(?:py(?::[^=]*?)?|json))"
  r"(?P<settings>(?: +(?:--config\.)?[\w.]+=.*)?)"
)
_EXAMPLES = 5  # `compare` prints this many example images on a terminal.


def train(flags: Namespace, note: "Note | None" = None) -> None:
  """Trains, then prints a table of scores, or JSON if stdout is not a terminal.

  With a `note`, it saves what it printed there, for the next run of the same command.
  """
  from sgcap_jax import experiment

  dead_after = flags.dead_after or hosts.DEAD_AFTER
  with note.watching() if note else contextlib.nullcontext():
    run = experiment.train(
      flags.config, flags.workdir, flags.settings, dead_after=dead_after
    )
  printing.print_lines(lines := [*printing.closing_lines(run)])
  if note:
    _save_note(note, lines, run)


def _save_note(note: "Note", lines: list[str], run: "Run | ParserRun") -> None:
  """Remembers a finished run, unless a user's own backbone may read unknown files."""
  from sgcap_jax._pipeline.config import configs, schema, sections
  from sgcap_jax.data._store import builders

  if not sections.has_own_backbone(config := run.config):
    named = configs.values_having(schema.Effect.PATH | schema.Effect.NETWORK, config)
    inputs = [str(x) for key, x in named.items() if x and key != "data.dir"]
    data_dir = storage.absolute(builders.data_dir(config.data.dir))
    note.save(lines, inputs, str(run.workdir), str(data_dir))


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
  printing.print_json(prepared.summary())


def evaluate(flags: Namespace) -> None:
  from sgcap_jax import experiment

  chosen = dict(checkpoint=flags.checkpoint, ensemble=flags.ensemble or ())
  split = flags.split or "test"
  printing.print_json(
    experiment.evaluate(flags.workdir, split, flags.settings, **chosen)
  )


def submit(flags: Namespace) -> None:
  from sgcap_jax import experiment

  chosen = dict(checkpoint=flags.checkpoint, ensemble=flags.ensemble or ())
  printing.print_json(
    experiment.submit(flags.workdir, flags.out, flags.settings, **chosen)
  )


def report(flags: Namespace) -> None:
  from sgcap_jax import experiment

  chosen = dict(checkpoint=flags.checkpoint, count=flags.count or 40)
  place = flags.workdir, flags.out, flags.split or "test"
  printing.print_json(experiment.report(*place, flags.settings, **chosen))


def export(flags: Namespace) -> None:
  from sgcap_jax import experiment

  options = dict(checkpoint=flags.checkpoint, peft=bool(flags.peft))
  printing.print_json(experiment.export(flags.workdir, flags.out, **options))


def score(flags: Namespace) -> None:
  from sgcap_jax._pipeline import results_files  # It imports less than `experiment`.

  try:
    options = _scoring_options(flags) | {"per_image": flags.per_image}
    printing.print_json(results_files.score(flags.results, flags.references, **options))
  except results_files.NotSavedError as error:
    printing.print_json(error.scores)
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
    printing.print_lines(
      [f"A: {a}", f"B: {b}", "", *printing.comparison_lines(comparison)]
    )
  else:
    printing.print_json(comparison)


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
  printing.print_lines([result.rstrip()])


def _table_row(text: str) -> tuple[str, tuple[str, dict[str, str]]]:
  """Parses `NAME=CONFIG KEY=VALUE...` into the row's name, config and own settings."""
  if not (match := _ROW.fullmatch(text.strip())):
    raise UserError(
      f"The row {text!r} names no config. Write it as 'NAME=FILE.py KEY=VALUE...'."
    )
  _, *parts = re.split(r" +(?:--config\.)?([\w.]+)=", match["settings"])
  settings = dict(zip(parts[::2], parts[1::2], strict=True))
  return (match["name"] or text).strip(), (match["config"].strip(), settings)


def check(flags: Namespace) -> None:
  from sgcap_jax import experiment

  printing.print_json(report := experiment.check())
  if failed := [name for name, x in report["checks"].items() if not x["passed"]]:
    raise UserError(
      f"The devices disagree with the CPU in: {', '.join(failed)}. Do not train on "
      "them before you have tried another driver or version of JAX."
    )


def _scoring_options(flags: Namespace) -> dict[str, Any]:
  names = ("metrics", "tokenizer", "vectors", "spice_jars")
  return {name: getattr(flags, name) for name in names}
