"""Runs one of the papers' tables over several seeds, beside the published figures.

  python tools/tables.py wang-coco --out=DIR --config.data.root=COCO ...

It writes DIR/TABLE.md and DIR/TABLE.tex. Run again, it goes on where it stopped. Each
--config.KEY=VALUE goes to the rows that have a use for it.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import config_flags
from etils.epath import Path
from flax import traverse_util
from ml_collections import ConfigDict
from published import TABLES, Table
from typesetting import latex, markdown

from sgcap_jax import UserError, defaults, experiment


class Row(NamedTuple):
  name: str
  flags: list[str]
  config: ConfigDict
  departures: list[str]  # from the preset


def plan(table: Table, names: Sequence[str], overrides: Mapping[str, str]) -> list[Row]:
  """Checks every row before the first one runs."""
  rows, unused = [], set(overrides)
  for name in names:
    preset = f"configs/{table.config}.py:{name},{table.data}"
    original = experiment.load_config(preset)
    own = {key: text for key, text in overrides.items() if _applies(key, original)}
    config = experiment.load_config(original, own)
    changed = experiment.differences(original, config)
    flags = [f"--config={preset}", *(f"--config.{k}={text}" for k, text in own.items())]
    rows.append(Row(name, flags, config, [f"{k} is {config[k]}" for k in changed]))
    unused -= set(own)
  if "seed" in overrides:
    raise UserError("Name the seeds with --seeds.")
  for key in sorted(unused):
    if not _has(defaults.captioning(), key):
      raise UserError(f"{key} is not a config key of any row of this table.")
  return rows


def _has(config: ConfigDict, key: str) -> bool:
  return key in traverse_util.flatten_dict(config.to_dict(), sep=".")


def _applies(key: str, preset: ConfigDict) -> bool:
  """A row keeps its own kinds of input, so that one command serves a whole table."""
  if key in ("regions.source", "regions.files"):
    return preset.regions.source != "none"
  if key in ("graphs.source", "graphs.objects"):
    return preset.graphs.source == "parser"
  if key == "graphs.files":
    return preset.graphs.source == "files"
  if key == "train.self_critical.epochs":
    return preset.train.self_critical.epochs > 0
  return _has(preset, key)


def run(row: Row, seed: int, folder: Path) -> dict[str, Any]:
  """The test scores. A finished run only checks its settings and data."""
  name = re.sub("[^a-z0-9]+", "_", row.name.lower()).strip("_")
  workdir = folder / name / f"seed{seed}"
  print(f"{row.name}, seed {seed}: {workdir}", file=sys.stderr)
  command = [sys.executable, "-m", "sgcap_jax.main", *row.flags]
  command += [f"--config.seed={seed}", f"--workdir={workdir}"]
  if subprocess.run(command, stdout=subprocess.DEVNULL).returncode:
    raise UserError(f"{row.name} did not finish. The same command goes on from there.")
  return json.loads((workdir / "results" / "test" / "scores.json").read_bytes())


def cells(table: Table, scores: dict[str, list[dict[str, Any]]]) -> list[list[str]]:
  def ours(runs: list[dict[str, Any]], metric: str) -> str:
    if not all(metric in run for run in runs):
      return "n/a"
    values = [100 * run[metric] for run in runs]
    spread = f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.1f}{spread}"

  header = (x.replace("Bleu_", "B").replace("_", "-") for x in table.metrics)
  lines = [["Model", *header]]
  for name, runs in scores.items():
    theirs = [f" ({x:.1f})" for x in table.rows[name]] or [""] * len(table.metrics)
    pairs = zip(table.metrics, theirs, strict=True)
    lines.append([name, *(ours(runs, metric) + figure for metric, figure in pairs)])
  return lines


def notes(
  table: Table, rows: Sequence[Row], scores: dict[str, list[dict[str, Any]]]
) -> list[str]:
  """What keeps our figures from being set beside the paper's, and for which rows."""
  found: dict[str, dict[str, None]] = {}
  for row in rows:
    config, own = row.config, [f"Unlike the preset, {x}." for x in row.departures]
    for run in scores[row.name]:
      if (sizes := tuple(run["splits"].values())) != table.splits:
        ours, theirs = (" / ".join(f"{n:,}" for n in x) for x in (sizes, table.splits))
        own.insert(
          0,
          f"The data differ from the paper's: {ours} images to train on, validate and "
          f"test, where it has {theirs}.",
        )
      own += [f"{name} did not run: {why}." for name, why in run["unavailable"].items()]
      own += ["The tokeniser was not the official one."] * (
        run["tokenizer"] != "official"
      )
    if config.data.subset in ("vg_coco", "coco_gt"):
      own.append(
        "The paper does not list its images, so ours follow a rule of our own."
      )
    if experiment.Sources.of(config).needs_parser:
      own.append("The parser is not the one that the authors trained.")
    if (
      table.config == "li2019" and "encoder" in config.model and not config.vectors.file
    ):
      own.append("The word vectors were trained here, and are not word2vec's own.")
    for note in own:
      found.setdefault(note, {})[row.name] = None
  return [
    note if len(names) == len(rows) else f"{', '.join(names)}: {note}"
    for note, names in found.items()
  ]


def _seeds(text: str) -> list[int]:
  return list(dict.fromkeys(map(int, text.split(","))))


def main(argv: Sequence[str] | None = None) -> None:
  parser = argparse.ArgumentParser(
    description=__doc__,
    formatter_class=argparse.RawDescriptionHelpFormatter,
    allow_abbrev=False,
  )
  parser.add_argument("table", choices=TABLES)
  parser.add_argument(
    "--out", default="runs/tables", help="for the runs and the tables"
  )
  parser.add_argument(
    "--seeds", type=_seeds, default=[0, 1, 2], help="by default 0,1,2"
  )
  parser.add_argument(
    "--rows", help="only these, as the table spells them, with commas"
  )
  arguments, settings = config_flags.parse(parser, argv)
  table, seeds = TABLES[arguments.table], arguments.seeds
  names = arguments.rows.split(",") if arguments.rows else table.rows
  for name in (names := list(dict.fromkeys(map(str.strip, names)))):
    if name not in table.rows:
      raise UserError(f"The row is {name!r}; choose one of: {', '.join(table.rows)}.")
  rows, out = plan(table, names, settings), Path(arguments.out).expanduser()
  scores: dict[str, list[dict[str, Any]]] = {name: [] for name in names}
  for seed in seeds:
    for row in rows:
      scores[row.name].append(run(row, seed, out / arguments.table))

  ours = (
    "Mean ± standard deviation over seeds" if len(seeds) > 1 else "One run, of seed"
  )
  caption = (
    f"{table.title}: test scores times 100. {ours} {', '.join(map(str, seeds))}; in "
    "brackets, quoted from the paper."
  )
  parts = caption, cells(table, scores), notes(table, rows, scores)
  (out / f"{arguments.table}.md").write_text(markdown(*parts), "utf-8")
  (out / f"{arguments.table}.tex").write_text(latex(*parts), "utf-8")
  print(markdown(*parts), end="")


if __name__ == "__main__":
  try:
    main()
  except UserError as error:
    sys.exit(f"Error: {error}")
