"""Trains the rows of a table over several seeds, and compares their scores."""

import dataclasses
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
from etils.epath import Path
from ml_collections import ConfigDict

from sgcap_jax import metrics
from sgcap_jax._errors import UserError, check_choice
from sgcap_jax._pipeline.config.configs import Settings
from sgcap_jax._pipeline.config.sections import PARSER_STAGES, STAGES
from sgcap_jax._pipeline.run import ParserRun, Run
from sgcap_jax._pipeline.runs import outputs
from sgcap_jax._pipeline.runs.outputs import Scores
from sgcap_jax._pipeline.typesetting import Figures, Table
from sgcap_jax._runtime import storage
from sgcap_jax.data._store import digests

_log = logging.getLogger(__name__)
# Rows are tested on the first of these that all have. Each is a mean over images.
_TESTED = ("CIDEr", "SPICE", "ROUGE_L", "WMD")
Config: TypeAlias = str | ConfigDict
Train = Callable[[Config, Path, Settings], Run | ParserRun]


class Outcome(NamedTuple):
  """What a table keeps of one run."""

  scores: Scores
  per_image: dict[str, Scores]
  parameters: int
  seconds: float  # of training, without preparing the data or the final scoring


@dataclasses.dataclass
class Row:
  """A row of a table, with the outcome of each seed that has been trained."""

  name: str
  config: Config
  settings: Settings
  folder: Path
  outcomes: list[Outcome] = dataclasses.field(default_factory=list)

  def values(self, metric: str) -> list[float]:
    """Returns each seed's score, or [] unless all have one."""
    has_all = all(metric in outcome.scores for outcome in self.outcomes)
    return [outcome.scores[metric] for outcome in self.outcomes] if has_all else []


def folder_name(name: str) -> str:
  """Names a row's folder. A hash tells apart names such as "I+G" and "I-G"."""
  plain = re.sub(r"[\W_]+", "_", name.lower()).strip("_")[:40]
  is_whole = plain and plain == name.lower().replace(" ", "_") and plain != "earlier"
  return plain if is_whole else f"{plain}-{digests.of_value(name)[:6]}".lstrip("-")


def compare(
  rows: Sequence[Row],
  seeds: Iterable[int],
  baseline: str | None,
  split: str,
  train: Train,
) -> Table:
  """Trains the rows, and tabulates their scores with intervals over the seeds."""
  against = find_baseline(rows, baseline)
  seeds = run(rows, seeds, split, train)
  spread = "Means and 95% intervals over seeds" if seeds[1:] else "One run, of seed"
  caption = (
    f"{'Test' if split == 'test' else 'Validation'} scores times 100. {spread} "
    f"{', '.join(map(str, seeds))}."
  )
  return tabulate(rows, against, caption, _scores_of(rows), _with_interval, remarks)


def find_baseline(rows: Sequence[Row], name: str | None) -> Row:
  """Returns the row called `name`, or by default the first."""
  if not rows:
    raise UserError("A table needs at least one row.")
  by_name = {row.name: row for row in rows}
  check_choice("The baseline", name := name or rows[0].name, by_name)
  return by_name[name]


def run(
  rows: Sequence[Row], seeds: Iterable[int], split: str, train: Train
) -> list[int]:
  """Trains each row with each seed, and adds the outcomes to it. Returns the seeds."""
  check_choice("The split", split, ("val", "test"))
  if not (seeds := list(dict.fromkeys(seeds))):
    raise UserError("A table needs at least one seed.")
  if any("seed" in row.settings for row in rows):
    raise UserError("A table takes no `seed`. Name its seeds with --seeds or `seeds=`.")
  by_folder: dict[Path, Row] = {}
  for row in rows:
    if (first := by_folder.setdefault(row.folder, row)) is not row:
      raise UserError(f"The rows {first.name!r} and {row.name!r} need other names.")
  for seed in seeds:
    for row in rows:
      workdir = row.folder / f"seed{seed}"
      _log.info("Training row %s with seed %s, in %s.", row.name, seed, workdir)
      try:
        trained = train(row.config, workdir, {**row.settings, "seed": seed})
        row.outcomes.append(_outcome(trained, split))
      except UserError as error:
        raise UserError(f"{row.name}, seed {seed}: {error}") from error
  return seeds


def _outcome(run: Run | ParserRun, split: str) -> Outcome:
  scores = run.scores(split)
  if isinstance(run, Run):
    per_image = run.results(split).per_image
  else:
    per_image = storage.read_json(run.workdir / "results" / split / outputs.PER_IMAGE)
  times = (start["seconds"] for start in run.starts())
  return Outcome(
    scores,
    {str(row["image_id"]): row for row in per_image},
    sum(np.size(array) for array in jax.tree.leaves(run.params)),
    sum(x.get(stage, 0) for x in times for stage in (*STAGES, *PARSER_STAGES)),
  )


def _scores_of(rows: Sequence[Row]) -> list[str]:
  """Lists the scores that any of the rows has, in the usual order."""
  names = [name for row in rows for x in row.outcomes for name in x.scores]
  recalls = [name for name in names if name.endswith("/R@50")]
  return [*(x for x in metrics.SCORES if x in names), *dict.fromkeys(recalls)]


def _with_interval(row: Row, metric: str) -> str:
  """Formats a score as "35.1 ± 0.4": the mean, and half the width of its interval."""
  if not (values := row.values(metric)):
    return "n/a"
  mean, interval, _ = metrics.estimate(100 * np.array(values))
  return f"{mean:.1f} ± {interval[1] - mean:.1f}" if interval else f"{mean:.1f}"


def tabulate(
  rows: Sequence[Row],
  baseline: Row,
  caption: str,
  columns: Sequence[str],
  cell: Callable[[Row, str], str],
  notes: Callable[[Row], Iterable[str]],
) -> Table:
  """Makes the table of trained `rows`, and tests each against the `baseline`.

  `caption` describes the scores in `columns`, which `cell` formats.
  """
  usable = (x for x in (*_TESTED, *columns) if x in _TESTED or x.endswith("/R@50"))
  tested = next((x for x in usable if all(row.values(x) for row in rows)), None)
  tested = tested if len(rows) > 1 else None
  header = ["Model", *(x.replace("Bleu_", "B").replace("_", "-") for x in columns)]
  if tested:
    header += [f"{tested.replace('_', '-')} gain", "p"]
    covered = "seeds and images" if baseline.outcomes[1:] else "images"
    caption += (
      f" The gain is over {baseline.name}, with its 95% interval, by a paired t-test "
      f"over {covered}."
    )
  cells, figures = [[*header, "Parameters", "Training"]], []
  notes_by_row = {row.name: [*notes(row)] for row in rows}
  for row in rows:
    gain = _gain(row, baseline, tested) if tested and row is not baseline else None
    if tested and row is not baseline and not gain:
      notes_by_row[row.name].append(
        "No gain is given, as the baseline has other images."
      )
    figures.append(_figures(row, columns, gain))
    parameters = np.mean([outcome.parameters for outcome in row.outcomes])
    cells.append(
      [
        row.name,
        *(cell(row, metric) for metric in columns),
        *(_gain_cells(gain) if tested else ()),
        f"{parameters / 1e6:.2f}M" if parameters >= 1e5 else f"{parameters:,.0f}",
        _duration(sum(outcome.seconds for outcome in row.outcomes) / len(row.outcomes)),
      ]
    )
  return Table(caption, cells, _merged(notes_by_row), figures)


def remarks(row: Row) -> Iterator[str]:
  """Yields a sentence for each metric that did not run, and the notes on the scores."""
  for scores, *_ in row.outcomes:
    for name, why in scores.get("unavailable", {}).items():
      yield f"{name} did not run: {why}."
    yield from scores.get("notes", ())


def _gain(row: Row, baseline: Row, metric: str) -> metrics.Estimate | None:
  """Tests a row against the baseline, or returns None if their images differ."""
  ids = baseline.outcomes[0].per_image.keys()
  if any(x.per_image.keys() != ids for x in (*row.outcomes, *baseline.outcomes)):
    return None
  ours, theirs = (
    np.array([[x.per_image[i][metric] for i in ids] for x in side.outcomes])
    for side in (row, baseline)
  )
  return metrics.estimate(ours - theirs)


def _gain_cells(gain: metrics.Estimate | None) -> list[str]:
  if not gain:
    return ["", ""]
  if gain.interval is None or gain.p is None:
    return [f"{100 * gain.mean:+.1f}", ""]
  low, high = (100 * end for end in gain.interval)
  p = f"{gain.p:.3f}" if gain.p >= 0.001 else "<0.001"
  return [f"{100 * gain.mean:+.1f} ({low:+.1f} to {high:+.1f})", p]


def _figures(
  row: Row, columns: Sequence[str], gain: metrics.Estimate | None
) -> Figures:
  estimates = {x: metrics.estimate(row.values(x)) for x in columns if row.values(x)}
  figures: Figures = {"row": row.name, "seeds": len(row.outcomes)}
  for name in (*columns, "gain"):
    estimate = gain if name == "gain" else estimates.get(name)
    low, high = estimate.interval if estimate and estimate.interval else (None, None)
    mean = estimate.mean if estimate else None
    figures |= {name: mean, f"{name}_low": low, f"{name}_high": high}
  return figures | {
    "p": gain.p if gain else None,
    "parameters": round(np.mean([x.parameters for x in row.outcomes])),
    "seconds": round(float(np.mean([x.seconds for x in row.outcomes])), 1),
  }


def _duration(seconds: float) -> str:
  if seconds < 100:
    return f"{seconds:.0f} s"
  return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def _merged(notes_by_row: Mapping[str, list[str]]) -> list[str]:
  """Lists each note once, after the names of its rows unless all have it."""
  rows_by_note: dict[str, list[str]] = {}
  for name, notes in notes_by_row.items():
    for note in dict.fromkeys(notes):
      rows_by_note.setdefault(note, []).append(name)
  return [
    note if len(names) == len(notes_by_row) else f"{', '.join(names)}: {note}"
    for note, names in rows_by_note.items()
  ]
