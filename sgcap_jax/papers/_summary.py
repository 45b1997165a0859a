"""A table's caption and cells, and notes on how its runs differ from the paper's."""

import statistics
from collections.abc import Mapping, Sequence

from sgcap_jax._pipeline.config.sources import Sources
from sgcap_jax._pipeline.runs.results import Scores
from sgcap_jax.papers._published import Table
from sgcap_jax.papers._rows import Row


def caption(table: Table, seeds: Sequence[int]) -> str:
  ours = (
    "Mean ± standard deviation over seeds" if len(seeds) > 1 else "One run, of seed"
  )
  return (
    f"{table.title}: test scores times 100. {ours} {', '.join(map(str, seeds))}; in "
    "brackets, quoted from the paper."
  )


def cells(table: Table, scores: Mapping[str, list[Scores]]) -> list[list[str]]:
  def ours(runs: list[Scores], metric: str) -> str:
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
  table: Table, rows: Sequence[Row], scores: Mapping[str, list[Scores]]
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
    if Sources.of(config).needs_parser:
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
