"""Whole jobs from Python: whatever a command does, a function here does.

`settings` are a config's values by dotted key, such as `{"train.batch_size": 8}`.
`trust` names modules in which stored settings may name any target.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from etils.epath import Path
from ml_collections import ConfigDict

from sgcap_jax import defaults
from sgcap_jax._errors import UserError, check_choice
from sgcap_jax._pipeline import ablation, results_files, startup, typesetting
from sgcap_jax._pipeline import export as exporting
from sgcap_jax._pipeline import report as reporting
from sgcap_jax._pipeline.captioning import job as captioning_job
from sgcap_jax._pipeline.captioning import submit as submission
from sgcap_jax._pipeline.captioning.evaluate import Evaluation, Results
from sgcap_jax._pipeline.check import check
from sgcap_jax._pipeline.config import config_files, configs, schema
from sgcap_jax._pipeline.config import trust as trusted
from sgcap_jax._pipeline.config.configs import Settings
from sgcap_jax._pipeline.config.sections import (
  CaptionerSettings,
  ParserSettings,
  Sources,
)
from sgcap_jax._pipeline.model import TrainedModel
from sgcap_jax._pipeline.parsing import job as parsing_job
from sgcap_jax._pipeline.parsing.corpus import Corpus
from sgcap_jax._pipeline.prepare import resolve
from sgcap_jax._pipeline.programs import programs
from sgcap_jax._pipeline.report import plot
from sgcap_jax._pipeline.results_files import score
from sgcap_jax._pipeline.run import ParserRun, PreparedData, PreparedGraphs, Run
from sgcap_jax._pipeline.runs import ancestry, lease, networks, outputs
from sgcap_jax._pipeline.runs.lexicon import Lexicon
from sgcap_jax._pipeline.runs.outputs import Scores
from sgcap_jax._pipeline.runs.workdir import CONFIG, DATA, Checkpoint, Workdir
from sgcap_jax._pipeline.typesetting import Table
from sgcap_jax._runtime import compiling, history, hosts, storage, terminal, tuning
from sgcap_jax._targets import build
from sgcap_jax._text.tokenizers import Tokenizer
from sgcap_jax.data._captions import captions
from sgcap_jax.data._records import SPLITS
from sgcap_jax.metrics import metric_names
from sgcap_jax.tasks import Captioning

__all__ = [
  "Checkpoint",
  "ParserRun",
  "PreparedData",
  "PreparedGraphs",
  "Results",
  "Run",
  "Sources",
  "Table",
  "build",
  "check",
  "compare",
  "differences",
  "evaluate",
  "export",
  "load_config",
  "load_pretrained",
  "open",
  "plot",
  "prepare",
  "programs",
  "report",
  "score",
  "submit",
  "table",
  "train",
]

File = str | os.PathLike[str]
Trust = str | Iterable[str]
tuning.prefer_cublas()


def load_config(
  config: File | ConfigDict,
  settings: Settings | None = None,
  *,
  workdir: File | None = None,
  trust: Trust = (),
) -> ConfigDict:
  """Loads and checks `FILE.py[:ARGUMENT]` or a run's `config.json`, or copies a config.

  The shipped configs' names work from any folder. If a Python config file or the
  `settings` set `train.init_from`, the model and its inputs are set as in that run, and
  then the `settings` are applied. With a started `workdir`, keys that are normally
  inferred from the data get that run's values.

  Example:
    config = experiment.load_config("configs/coco.py:small", {"seed": 1})
    config.train.batch_size = 32
  """
  folder = Workdir(storage.absolute(workdir)) if workdir else None
  with _configured(config, settings, folder, trust) as loaded:
    return loaded


def load_pretrained(settings: Settings | None = None) -> Captioning:
  """Builds the pretrained captioner with its frozen weights, for a loop of your own.

  `settings` change `defaults.pretrained()`, as `{"model.rank": 16}` does. The result's
  `init` makes an adapter, `model.base.tokens` is its vocabulary, and its regions are
  the grid of `vision.load_backbone`, given the name in `regions.backbone`.
  """
  config = resolve.without_data(configs.override(defaults.pretrained(), settings or {}))
  return networks.make_captioning(CaptionerSettings.read(config), Lexicon.empty())


def train(
  config: File | ConfigDict,
  workdir: File | None = None,
  settings: Settings | None = None,
  *,
  trust: Trust = (),
  dead_after: float = hosts.DEAD_AFTER,
) -> Run | ParserRun:
  """Prepares, trains and scores. Called again, it does only what is left.

  Args:
    config: a name as for `load_config`, or a config, which is run as it stands: set
      `train.init_from` in `settings` to take over the parent's model and inputs.
    workdir: the run's folder. For a named config, by default `runs/<name>`.
    settings: values by dotted key, in place of the config's.
    trust: modules in which stored settings may name any target.
    dead_after: the seconds after which a silent job loses the workdir.

  Returns:
    A `Run` or, for a parser's config, a `ParserRun`.

  Example:
    run = experiment.train("run/config.json", "run")
  """
  folder = Workdir(storage.absolute(workdir or _default_workdir(config)))
  folder.check_is_ours()
  with _configured(config, settings, folder, trust) as config:
    startup.start("train", config, folder.path)
    with lease.held(folder.path, dead_after), compiling.cancelled_afterwards():
      return _JOBS[config.job].train(config, folder)


def prepare(
  config: File | ConfigDict,
  settings: Settings | None = None,
  *,
  workdir: File | None = None,
  trust: Trust = (),
) -> PreparedData | PreparedGraphs:
  """Prepares a config's data, and trains the parser if the graphs need one.

  With the `workdir` of a started run, it gives that run's own data.

  Returns:
    `PreparedData` or, for a parser's config, `PreparedGraphs`.

  Example:
    prepared = experiment.prepare("run/config.json")
    batch = next(prepared.dataset("train").batches(8))
  """
  folder = Workdir(storage.absolute(workdir)) if workdir else None
  with _configured(config, settings, folder, trust) as config:
    startup.start("prepare", config, folder.path if folder else None)
    return _JOBS[config.job].prepare(config, folder)


def open(
  workdir: File,
  settings: Settings | None = None,
  *,
  checkpoint: str | None = None,
  trust: Trust = (),
) -> Run | ParserRun:
  """Opens a trained run.

  Args:
    workdir: the run's folder.
    settings: values in place of the run's, such as `decode.beam_size` or `data.root`.
    checkpoint: `STAGE[:best|last|STEP]`; by default the run's best.
    trust: modules in which stored settings may name any target.

  Returns:
    A `Run` or, for a parser's workdir, a `ParserRun`.

  Example:
    first_stage = experiment.open("run", checkpoint="cross_entropy:last")
  """
  with _opened("open", workdir, settings, trust, checkpoint) as model:
    configs.check_can_evaluate(model.folder.config(), model.config)
    model.folder.warn_of_edits(model.config)
    return _JOBS[model.config.job].open(model)


def evaluate(
  workdir: File,
  split: str = "test",
  settings: Settings | None = None,
  *,
  checkpoint: str | None = None,
  ensemble: Sequence[File] = (),
  trust: Trust = (),
) -> Scores:
  """Decodes and scores a split anew, and writes the results into the workdir.

  `ensemble` names other runs to decode with. The rest is as for `open`.

  Example:
    scores = experiment.evaluate("run", "val", {"decode.beam_size": 2})
  """
  check_choice("--split", split, SPLITS)
  job = f"evaluate {split} at {checkpoint} with {len(ensemble)} others"
  with _opened(job, workdir, settings, trust, checkpoint, ensemble) as model:
    return _JOBS[model.config.job].evaluate(model, split)


def compare(
  a: File,
  b: File,
  split: str = "test",
  *,
  references: File | None = None,
  metrics: Sequence[str] | str | None = None,
  examples: int = 5,
  tokenizer: Tokenizer | str | None = None,
  vectors: File | None = None,
  spice_jars: File | None = None,
  trust: Trust = (),
) -> Scores:
  """Tests whether two systems differ, by `metrics.compare_captions`.

  Args:
    a: the first system, as a `Run`, a workdir or a results file.
    b: the second system, in any of those forms, with captions of the same images.
    split: the split on which runs are compared.
    references: a file of true captions. By default, the runs' own are used.
    metrics: by default the first run's, as are `tokenizer`, `vectors` and `spice_jars`.
    examples: how many images on which CIDEr differs most to list, under `examples`.
    trust: modules in which stored settings may name any target.

  Example:
    stages = [experiment.open("run", checkpoint=x) for x in ("cross_entropy", "last")]
    print(experiment.compare(*stages)["CIDEr"]["interval"])
  """
  compared = [x if isinstance(x, Run) else _run_or_file(x, trust) for x in (a, b)]
  if runs := [x for x in compared if isinstance(x, Run)]:
    section = runs[0].config.evaluate
    metrics = metrics or section.metrics.split(",")
    spice_jars = spice_jars or section.spice_jars
    if "WMD" in metric_names(metrics):
      vectors = vectors or section.vectors or runs[0].config.vectors.file
    tokenizer = tokenizer or Sources.of(runs[0].config).tokenizer()
  elif not references:
    raise UserError("Two results files need --references.")
  options = results_files.scoring_options(metrics, tokenizer, vectors, spice_jars)
  truths = captions.read_references(storage.absolute(references)) if references else {}
  for run in () if references else runs:
    stated = run.results(split).references
    if other := [i for i in stated if truths.get(i, stated[i]) != stated[i]]:
      raise UserError(f"The two runs have other references for image {other[0]}.")
    truths = {**truths, **stated}
  systems = [
    x.captions(split)
    if isinstance(x, Run)
    else captions.read_results(storage.absolute(x))
    for x in compared
  ]
  names = [x.workdir if isinstance(x, Run) else x for x in compared]
  with results_files.naming(names, references or "their references"):
    return results_files.compare(systems, truths, options, examples)


def table(
  rows: Mapping[str, File | ConfigDict | tuple[File | ConfigDict, Settings]],
  out: File,
  settings: Settings | None = None,
  *,
  seeds: Iterable[int] = (0, 1, 2),
  baseline: str | None = None,
  split: str = "test",
  trust: Trust = (),
) -> Table:
  """Trains each row with each seed, and compares them. Called again, it does the rest.

  Args:
    rows: by the row's name, a config as for `train`, or a config and its own settings.
    out: a folder for `table.md`, `table.tex`, `table.csv` and the workdirs `ROW/seedN`.
    settings: values for every row that has their keys. A row's own go before them.
    seeds: the seeds to train each row with.
    baseline: the row that the others are tested against; by default the first.
    split: `test`, or `val` while you are still choosing.
    trust: modules in which stored settings may name any target.

  Example:
    rows = {"mine": "run/config.json"}
    print(experiment.table(rows, "ablation", {"train.max_steps": 1}, seeds=[0]))
  """
  folder, settings, planned = storage.absolute(out), settings or {}, {}
  unused = set(settings)
  for name, row in rows.items():
    config, own = row if isinstance(row, tuple) else (row, {})
    config = config if isinstance(config, ConfigDict) else os.fspath(config)
    try:  # Every row is checked before any is trained.
      keys = configs.flatten(load_config(config, own, trust=trust).to_dict())
      applied = {key: x for key, x in settings.items() if key in keys} | dict(own)
      configs.check_trainable(load_config(config, applied, trust=trust))
    except UserError as error:
      raise UserError(f"{name}: {error}") from error
    unused -= keys.keys()
    place = folder / ablation.folder_name(str(name))
    planned[name] = ablation.Row(str(name), config, applied, place)
  if planned and unused:
    raise UserError(f"{min(unused)} is not a config key of any row of this table.")
  result = ablation.compare(
    [*planned.values()], seeds, baseline, split, functools.partial(train, trust=trust)
  )
  hosts.on_leader(lambda: typesetting.save(result, folder, "table"))
  return result


def report(
  workdir: File,
  out: File,
  split: str = "test",
  settings: Settings | None = None,
  *,
  count: int = 40,
  checkpoint: str | None = None,
  trust: Trust = (),
) -> dict[str, object]:
  """Writes one HTML page of `count` images, with their captions, graphs and attention.

  Returns the `file`, and its number of `images`.

  Example:
    experiment.report("run", "report.html", count=4)
  """
  path = outputs.named_file("--out", out, ".html", ".htm")
  check_choice("--split", split, SPLITS)
  shown = sorted(f"{key}={value}" for key, value in (settings or {}).items())
  source = [str(storage.absolute(workdir)), split, shown, checkpoint]
  hosts.on_leader(lambda: outputs.check_may_write(path, None, source))
  with _opened("report", workdir, settings, trust, checkpoint) as model:
    history.read(model.folder.path)  # Fail on a damaged log before the slow work.
    evaluation = Evaluation.load(model)
    gathered = reporting.gather(evaluation, evaluation.results(split), count)
  page = reporting.render(gathered).encode()
  hosts.on_leader(lambda: outputs.write(path, page, source))
  return {"file": str(path), "images": len(gathered["images"])}


def submit(
  workdir: File,
  out: File | None = None,
  settings: Settings | None = None,
  *,
  checkpoint: str | None = None,
  ensemble: Sequence[File] = (),
  trust: Trust = (),
) -> dict[str, object]:
  """Captions COCO's val2014 and test2014, and packs them as its test server took them.

  That server has closed, and nothing is sent.
  """
  path = outputs.named_file("--out", out, ".zip") if out else None
  job = f"submit at {checkpoint} with {len(ensemble)} others"
  with _opened(job, workdir, settings, trust, checkpoint, ensemble) as model:
    return submission.submit(model, path)


def export(
  workdir: File,
  out: File,
  *,
  checkpoint: str | None = None,
  peft: bool = False,
  trust: Trust = (),
) -> dict[str, object]:
  """Writes a run's model, with its card, into the new or empty folder `out`.

  With `peft`, a pretrained captioner's adapter is also written for `transformers`.
  Returns the `folder`, its `files` and their `bytes`.

  Example:
    experiment.export("run", "my_model")
    print(inference.load("my_model")("photo.jpg").caption)
  """
  folder = _workdir(workdir)
  with trusted.trusting(trust), terminal.root_logger_kept():
    model = TrainedModel.load(folder, None, checkpoint)
    return exporting.write(model, storage.absolute(out), peft)


def differences(old: ConfigDict, new: ConfigDict) -> list[str]:
  """Lists the keys that differ between two configs and can change the weights.

  Paths of data are left out, since only their contents count.

  Example:
    experiment.differences(defaults.captioning(), defaults.wang2019())
  """
  changed = configs.differences(old, new)
  networks = schema.having(schema.Effect.NETWORK, changed, new.job)
  networks += changed.keys() & {"train.init_from"}
  return sorted({*networks, *schema.lacking(schema.Effect.RESUMABLE, changed, new.job)})


class _Job(NamedTuple):
  """The functions that implement one kind of job: captioning or graph parsing."""

  prepare: Callable[[ConfigDict, Workdir | None], PreparedData | PreparedGraphs]
  train: Callable[[ConfigDict, Workdir], Run | ParserRun]
  open: Callable[[TrainedModel], Run | ParserRun]
  evaluate: Callable[[TrainedModel, str], Scores]


def _train_parser(config: ConfigDict, workdir: Workdir) -> ParserRun:
  parsing_job.run(config, Corpus(ParserSettings.read(config)), workdir)
  return ParserRun(TrainedModel.load(workdir, config))


def _evaluate_captioner(model: TrainedModel, split: str) -> Scores:
  evaluation = Evaluation.load(model)
  with evaluation.scorers_started():
    return evaluation.results(split, again=True).scores


_JOBS = {
  "captioning": _Job(
    PreparedData,
    lambda config, workdir: Run(*captioning_job.run(config, workdir)),
    Run,
    _evaluate_captioner,
  ),
  "parsing": _Job(
    lambda config, _: PreparedGraphs(config),
    _train_parser,
    ParserRun,
    parsing_job.evaluate,
  ),
}


@contextlib.contextmanager
def _configured(
  config: File | ConfigDict,
  settings: Settings | None,
  workdir: Workdir | None,
  trust: Trust,
) -> Iterator[ConfigDict]:
  """Loads a config, applies `settings`, and yields the checked result.

  During the block, the classes that the user's config or settings name may be imported.
  """
  settings = settings or {}
  with trusted.trusting(trust), terminal.root_logger_kept():
    if isinstance(config, ConfigDict):
      is_stored, has_inherited = False, True
      config = configs.from_values(config.to_dict())
    else:
      is_stored = has_inherited = config_files.is_stored(os.fspath(config))
      config = configs.from_file(os.fspath(config))
    named = [str(x) for key, x in settings.items() if key.endswith(".target")]
    named += () if is_stored else trusted.targets(config).values()
    with trusted.trusting((), named):
      yield ancestry.inherit_settings(config, settings, workdir, has_inherited)


@contextlib.contextmanager
def _opened(
  job: str,
  workdir: File,
  settings: Settings | None,
  trust: Trust,
  checkpoint: str | None,
  ensemble: Sequence[File] = (),
) -> Iterator[TrainedModel]:
  """Loads and yields the model in `workdir`, with `settings` overriding its config."""
  folder = _workdir(workdir)
  others = [ensemble] if isinstance(ensemble, str | os.PathLike) else ensemble
  with trusted.trusting(trust), terminal.root_logger_kept():
    config = configs.override(folder.config(), settings or {})
    startup.start(job, config, folder.path)
    members = [_workdir(x) for x in others if x]
    yield TrainedModel.load(folder, config, checkpoint, members, on_all_hosts=True)


def _workdir(name: File) -> Workdir:
  (folder := Workdir(storage.absolute(name))).check_is_no_export()
  return folder


def _run_or_file(name: File, trust: Trust) -> Run | File:
  if not storage.absolute(name).is_dir():
    return name
  if isinstance(run := open(name, trust=trust), Run):
    return run
  raise UserError(f"{run.workdir} holds a parser, not a captioner.")


def _default_workdir(config: File | ConfigDict) -> str:
  """Returns `runs/<config name>`, or the run's folder for a run's `config.json`."""
  if isinstance(config, ConfigDict):
    raise UserError("A config that has no file needs a workdir.")
  if not config_files.is_stored(name := os.fspath(config)):
    return f"runs/{Path(name.replace('.py:', '_')).name.removesuffix('.py')}"
  file = storage.absolute(name)
  is_own = file.name == CONFIG and (file.parent / DATA).exists()
  return str(file.parent) if is_own else f"runs/{file.stem}"
