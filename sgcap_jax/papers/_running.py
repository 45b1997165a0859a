"""Trains a table's rows over several seeds, and writes the table."""

import logging
import os
import re
from collections.abc import Iterable

from etils.epath import Path

from sgcap_jax import experiment
from sgcap_jax._errors import UserError, check_choice
from sgcap_jax._pipeline.config.configs import Settings
from sgcap_jax._pipeline.runs.results import Scores
from sgcap_jax._runtime import hosts, storage
from sgcap_jax.papers import _rows, _summary, _typesetting
from sgcap_jax.papers._published import TABLES

_log = logging.getLogger(__name__)


def table(
  name: str,
  out: str | os.PathLike[str],
  settings: Settings | None = None,
  *,
  seeds: Iterable[int] = (0, 1, 2),
  rows: Iterable[str] | str | None = None,
) -> str:
  """Trains each row of a table with each seed. Called again, it does only what is left.

  Args:
    name: `li-vg-coco`, `li-triples`, `li-coco`, `wang-coco` or `wang-coco-gt`.
    out: a folder for `NAME.md`, `NAME.tex` and the workdirs, `NAME/ROW/seedN`.
    settings: config values by dotted key. Each goes to the rows that have a use for it.
    seeds: over which a cell has its mean and standard deviation.
    rows: only these, as the table spells them. Text is split at its commas.

  Returns:
    The table in Markdown.
  """
  check_choice("The table", name, TABLES)
  published, folder = TABLES[name], storage.absolute(out)
  if not (seeds := list(dict.fromkeys(seeds))):
    raise UserError("A table needs at least one seed.")
  if isinstance(rows, str):
    rows = rows.split(",")
  if not (names := list(published.rows if rows is None else rows)):
    raise UserError("A table needs at least one row.")
  planned = _rows.plan(published, names, settings or {})
  scores: dict[str, list[Scores]] = {row.name: [] for row in planned}
  for seed in seeds:
    for row in planned:
      scores[row.name].append(_test_scores(row, seed, folder / name))

  parts = (
    _summary.caption(published, seeds),
    _summary.cells(published, scores),
    _summary.notes(published, planned, scores),
  )
  markdown = _typesetting.markdown(*parts)
  if hosts.is_leader():
    storage.write_text(folder / f"{name}.md", markdown)
    storage.write_text(folder / f"{name}.tex", _typesetting.latex(*parts))
  return markdown


def _test_scores(row: _rows.Row, seed: int, folder: Path) -> Scores:
  name = re.sub("[^a-z0-9]+", "_", row.name.lower()).strip("_")
  workdir = folder / name / f"seed{seed}"
  _log.info("%s, seed %s: %s", row.name, seed, workdir)
  try:
    run = experiment.train(row.preset, workdir, {**row.settings, "seed": seed})
  except UserError as error:
    raise UserError(f"{row.name}, seed {seed}: {error}") from error
  return run.scores("test")
