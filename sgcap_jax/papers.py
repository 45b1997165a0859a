"""The two papers' tables, trained on your data and set beside the published figures."""

import functools
import os
import re
import statistics
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from etils.epath import Path
from ml_collections import ConfigDict

from sgcap_jax import defaults, experiment
from sgcap_jax._errors import UserError, check_choice
from sgcap_jax._pipeline import ablation, typesetting
from sgcap_jax._pipeline.ablation import Row
from sgcap_jax._pipeline.config import configs
from sgcap_jax._pipeline.config.configs import Settings
from sgcap_jax._pipeline.config.sections import Sources
from sgcap_jax._runtime import hosts, storage

__all__ = ["table"]


class _Table(NamedTuple):
  """A results table as published in a paper, with scores times 100."""

  title: str
  config: str  # The name of its file in configs/.
  data: str  # The config's argument for the paper's subset of COCO.
  splits: tuple[int, int, int]  # The numbers of training, validation and test images.
  metrics: tuple[str, ...]
  rows: dict[str, tuple[float, ...]]  # A row is empty if the paper gives only a plot.


_WANG = ("Bleu_4", "METEOR", "ROUGE_L", "CIDEr", "SPICE")
_LI = ("Bleu_1", "Bleu_2", "Bleu_3", *_WANG, "WMD")
_TABLES = {
  "li-vg-coco": _Table(
    "Li and Jiang 2019, VG-COCO",
    "li2019",
    "vg-coco",
    (33_848, 2000, 2000),
    _LI,
    {
      "NIC": (64.0, 44.1, 30.2, 20.7, 20.1, 46.3, 63.4, 13.4, 10.6),
      "Obj": (67.8, 48.8, 34.6, 25.5, 21.9, 49.1, 80.1, 15.6, 11.7),
      "Rel (LSTM)": (69.3, 51.5, 36.8, 26.0, 23.8, 50.9, 85.9, 16.8, 12.2),
      "Rel (max)": (68.9, 51.2, 36.5, 25.8, 23.7, 50.7, 84.9, 16.4, 12.1),
      "Rel (mean)": (69.4, 51.7, 36.9, 26.1, 23.9, 51.0, 86.2, 16.9, 12.2),
      "Obj+Rel-C": (70.1, 52.3, 37.2, 26.1, 24.0, 51.2, 87.3, 17.2, 14.5),
      "Obj+Rel-A": (71.2, 53.3, 38.2, 27.0, 24.4, 51.8, 89.9, 17.5, 14.9),
      "Obj-R+Rel-A": (75.2, 58.3, 45.1, 33.2, 26.2, 55.1, 105.4, 19.4, 17.6),
      "Obj-R+Rel-A+CIDEr": (77.9, 61.5, 46.3, 34.0, 26.7, 55.8, 113.3, 20.1, 18.2),
    },
  ),
  "li-triples": _Table(
    "Li and Jiang 2019, VG-COCO, by the number of triples",
    "li2019",
    "vg-coco",
    (33_848, 2000, 2000),
    _LI,
    {"Rel (N=5)": (), "Rel (N=10)": (), "Rel (N=15)": ()},
  ),
  "li-coco": _Table(
    "Li and Jiang 2019, COCO",
    "li2019",
    "coco",
    (82_783, 5000, 5000),
    _LI,
    {
      "Obj": (70.1, 52.4, 38.6, 28.4, 23.5, 51.2, 83.6, 17.4, 14.8),
      "Rel": (71.8, 53.6, 42.0, 30.2, 24.0, 52.2, 92.6, 18.6, 15.3),
      "Obj+Rel-A": (73.2, 57.6, 43.2, 32.8, 25.6, 53.4, 96.5, 19.2, 16.2),
      "Obj-R+Rel-A": (76.7, 59.8, 45.3, 33.8, 26.2, 54.9, 110.3, 19.8, 18.0),
      "Obj-R+Rel-A+CIDEr": (79.2, 63.2, 48.3, 36.3, 27.6, 56.8, 120.2, 21.4, 18.6),
    },
  ),
  "wang-coco": _Table(
    "Wang, Beck and Cohn 2019, COCO",
    "wang2019",
    "coco",
    (113_287, 5000, 5000),
    _WANG,
    {
      "I": (34.1, 26.5, 55.5, 108.0, 19.9),
      "G ungated": (22.8, 20.6, 46.7, 66.3, 13.5),
      "I+G ungated": (34.2, 26.5, 55.7, 108.2, 20.1),
      "G gated": (22.9, 21.1, 47.5, 70.7, 14.0),
      "I+G gated": (34.5, 26.8, 55.9, 108.6, 20.3),
    },
  ),
  "wang-coco-gt": _Table(
    "Wang, Beck and Cohn 2019, MS-COCO-GT",
    "wang2019",
    "coco-gt",
    (33_569, 2108, 2116),
    _WANG,
    {
      "I": (32.0, 25.6, 54.3, 102.2, 19.0),
      "G pred": (17.4, 16.5, 41.3, 49.5, 10.6),
      "G truth": (18.4, 17.9, 42.5, 50.8, 11.2),
      "I+G pred": (32.2, 25.8, 54.4, 103.4, 19.1),
      "I+G truth": (32.5, 26.1, 54.8, 105.2, 19.5),
    },
  ),
}


def table(
  name: str,
  out: str | os.PathLike[str],
  settings: Settings | None = None,
  *,
  seeds: Iterable[int] = (0, 1, 2),
  rows: Iterable[str] | str | None = None,
  baseline: str | None = None,
) -> str:
  """Trains each row of a table with each seed. Called again, it does only what is left.

  Args:
    name: `li-vg-coco`, `li-triples`, `li-coco`, `wang-coco` or `wang-coco-gt`.
    out: a folder for `NAME.md`, `.tex` and `.csv`, and the workdirs `NAME/ROW/seedN`.
    settings: config values by dotted key. Each goes to the rows that have a use for it.
    seeds: the seeds to train each row with. A cell has their mean and deviation.
    rows: the rows to train, as a list or separated by commas; by default all.
    baseline: the row that the others are tested against; by default the first.

  Returns:
    The table in Markdown.
  """
  check_choice("The table", name, _TABLES)
  published, folder = _TABLES[name], storage.absolute(out)
  if isinstance(rows, str):
    rows = rows.split(",")
  names = published.rows if rows is None else rows
  planned = _plan(published, names, settings or {}, folder / name)
  against = ablation.find_baseline(planned, baseline)
  seeds = ablation.run(planned, seeds, "test", experiment.train)
  ours = "Mean ± standard deviation over seeds" if seeds[1:] else "One run, of seed"
  caption = (
    f"{published.title}: test scores times 100. {ours} {', '.join(map(str, seeds))}; "
    "in brackets, quoted from the paper."
  )
  cell = functools.partial(_cell, published)
  notes = functools.partial(_differences, published)
  result = ablation.tabulate(planned, against, caption, published.metrics, cell, notes)
  hosts.on_leader(lambda: typesetting.save(result, folder, name))
  return result.markdown()


def _plan(
  published: _Table, names: Iterable[str], settings: Settings, folder: Path
) -> list[Row]:
  """Checks the config of each table row, so that mistakes show before any training."""
  rows = []
  for name in dict.fromkeys(map(str.strip, names)):
    check_choice("The row", name, published.rows)
    preset = f"configs/{published.config}.py:{name},{published.data}"
    original = experiment.load_config(preset)
    applied = {key: value for key, value in settings.items() if _applies(key, original)}
    experiment.load_config(original, applied)
    plain = re.sub("[^a-z0-9]+", "_", name.lower()).strip("_")
    rows.append(Row(name, preset, applied, folder / plain))
  known = configs.flatten(defaults.captioning().to_dict())
  if unknown := set(settings).difference(known, *(row.settings for row in rows)):
    raise UserError(f"{min(unknown)} is not a config key of any row of this table.")
  return rows


def _applies(key: str, preset: ConfigDict) -> bool:
  """Tells whether the setting `key` applies to a table row whose config is `preset`.

  All rows get the same settings, so one must not turn on an input or a training stage
  that the row's ablation leaves out.
  """
  if key in ("regions.source", "regions.files"):
    return preset.regions.source != "none"
  if key in ("graphs.source", "graphs.objects"):
    return preset.graphs.source == "parser"
  if key == "graphs.files":
    return preset.graphs.source == "files"
  if key == "train.self_critical.epochs":
    return preset.train.self_critical.epochs > 0
  return key in configs.flatten(preset.to_dict())


def _cell(published: _Table, row: Row, metric: str) -> str:
  """Formats a score as "35.1 ± 0.2 (34.5)", with the paper's figure in brackets."""
  figures = dict(zip(published.metrics, published.rows[row.name], strict=False))
  quoted = f" ({figures[metric]:.1f})" if figures else ""
  if not (values := [100 * score for score in row.values(metric)]):
    return f"n/a{quoted}"
  spread = f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else ""
  return f"{statistics.mean(values):.1f}{spread}{quoted}"


def _differences(published: _Table, row: Row) -> Iterator[str]:
  """Yields a sentence for each difference between our runs of `row` and the paper's."""
  preset = experiment.load_config(row.config)
  config = experiment.load_config(preset, row.settings)
  for scores, *_ in row.outcomes:
    if (sizes := tuple(scores["splits"].values())) != published.splits:
      ours, theirs = (
        " / ".join(f"{n:,}" for n in x) for x in (sizes, published.splits)
      )
      yield (
        f"The data differ from the paper's: {ours} images to train on, validate and "
        f"test, where it has {theirs}."
      )
  for key in experiment.differences(preset, config):
    yield f"Unlike the preset, {key} is {config[key]}."
  yield from ablation.remarks(row)
  if any(scores["tokenizer"] != "official" for scores, *_ in row.outcomes):
    yield "The tokeniser was not the official one."
  if config.data.subset in ("vg_coco", "coco_gt"):
    yield "The paper does not list its images, so ours follow a rule of our own."
  if Sources.of(config).needs_parser:
    yield "The parser is not the one that the authors trained."
  reads_word_vectors = published.config == "li2019" and "encoder" in config.model
  if reads_word_vectors and not config.vectors.file:
    yield "The word vectors were trained here, and are not word2vec's own."
