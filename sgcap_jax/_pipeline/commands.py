"""The commands behind `main.py`. Each imports only what it needs, to start quickly."""

import dataclasses
import itertools
import json
import os
from collections.abc import Sequence
from typing import Any

import jax
from etils.epath import Path
from ml_collections import ConfigDict

from sgcap_jax import _files, _hosts
from sgcap_jax._errors import UserError
from sgcap_jax._pipeline import configs


def run(
  config_name: str, workdir: str | None, overrides: Sequence[str], dead_after: int
) -> None:
  config = configs.override(configs.from_file(config_name), overrides)
  from sgcap_jax._pipeline import lease, run
  from sgcap_jax._pipeline.parsing import job
  from sgcap_jax._pipeline.parsing.corpus import Corpus
  from sgcap_jax._pipeline.workdir import Workdir

  _cache_compilations()
  name = Path(config_name.replace(".py:", "_")).name.removesuffix(".py")
  folder = Workdir(_files.absolute(workdir or f"runs/{name}"))
  _check_hosts_agree("run", config, folder.path)
  folder.check_is_ours()
  with lease.held(folder.path, dead_after):
    if config.job == "parsing":
      return _print(job.run(Corpus(config), folder).scores)
    results = run.run(config, folder)
  _print(results.scores)
  shown = config.evaluate.show if _hosts.is_leader() else 0
  for image_id in itertools.islice(results.captions, shown):
    print(f"\nImage {image_id}\n  caption:    {results.captions[image_id]}")
    for reference in results.references[image_id]:
      print(f"  reference:  {' '.join(reference.split())}")


def prepare(
  config_name: str, workdir: str | None, export: str | None, overrides: Sequence[str]
) -> None:
  config = configs.override(configs.from_file(config_name), overrides)
  if export and config.get("graphs.source", "none") == "none":
    raise UserError("--export_graphs needs a captioner's config that has graphs.")
  if export and not export.lower().endswith(".jsonl"):
    raise UserError(f"--export_graphs is {export}, but its name should end in .jsonl.")
  from sgcap_jax._pipeline import fitting, prepare, summary
  from sgcap_jax._pipeline.parsing.corpus import Corpus
  from sgcap_jax._pipeline.workdir import Workdir

  _cache_compilations()
  folder = Workdir(_files.absolute(workdir)) if workdir else None
  _check_hosts_agree("prepare", config, folder and folder.path)
  if config.job == "parsing":
    corpus = Corpus(config)
    return _print(corpus.summary() | corpus.flaws())
  prepared = prepare.prepare(config := fitting.fitted(config), folder)
  if export and _hosts.is_leader():
    summary.export_graphs(prepared, _files.absolute(export))
  _print(summary.summarise(prepared, config))


def evaluate(workdir: str, split: str, overrides: Sequence[str]) -> None:
  from sgcap_jax._pipeline import evaluate
  from sgcap_jax._pipeline.parsing import job
  from sgcap_jax._pipeline.workdir import Workdir

  _cache_compilations()
  folder = Workdir(_files.absolute(workdir))
  config = configs.override(folder.config(), overrides)
  _check_hosts_agree(f"evaluate {split}", config, folder.path)
  if config.job == "parsing":
    return _print(job.evaluate(config, folder, split))
  _print(evaluate.evaluate(config, folder, split).scores)


def caption(
  workdir: str, paths: Sequence[str], draw: str | None, overrides: Sequence[str]
) -> None:
  """Prints a line for each photograph. Raises at the end if any could not be read."""
  from sgcap_jax._data import photos
  from sgcap_jax._pipeline import caption, drawing
  from sgcap_jax._pipeline.workdir import Workdir

  _cache_compilations()
  folder = Workdir(_files.absolute(workdir))
  captioner = caption.PhotoCaptioner(folder, overrides)
  files = [file for path in paths for file in photos.expand(Path(path).expanduser())]
  album = drawing.Album(_files.absolute(draw), files) if draw else None
  failed = 0
  for file in files:
    try:
      if file.is_dir():
        raise UserError(f"The folder {file} has no photographs, or cannot be read.")
      image = photos.load(file)
    except UserError as error:
      line, failed = {"error": str(error)}, failed + 1
    else:
      found = captioner(image)
      line = dataclasses.asdict(found)
      if album:
        line["drawing"] = str(album.add(file, drawing.draw(image, found)))
    print(json.dumps({"file": str(file), **line}), flush=True)
  if failed:
    raise UserError(f"{failed:,} of {len(files):,} paths got an error and no caption.")


def score(results: str, references: str, names: Sequence[str] | None) -> None:
  from sgcap_jax._data import captions
  from sgcap_jax._data.formats import coco
  from sgcap_jax.metrics import _coco

  names = _coco.metric_names(_coco.DEFAULT_METRICS if names is None else names)
  candidates = coco.read_results(_files.absolute(results))
  truths = captions.read_references(_files.absolute(references))
  try:
    candidates = captions.by_reference_ids(candidates, truths)
    _print(_coco.score_captions(candidates, truths, names))
  except UserError as error:
    raise UserError(f"Scoring {results} against {references}: {error}") from error


def _check_hosts_agree(command: str, config: ConfigDict, workdir: Any) -> None:
  """Paths may differ, as mount points do, if they lead to the same files."""
  from sgcap_jax._data import builders

  settings = configs.flatten(config.to_dict())
  for key in settings.keys() & {*configs.INPUTS, *configs.NETWORKS, "train.init_from"}:
    settings[key] = bool(settings[key])
  settings |= {"the command": command, "--workdir": bool(workdir)}
  _hosts.check_same({key: repr(value) for key, value in settings.items()}, "settings")
  if workdir:
    _hosts.check_shared(workdir, "--workdir")
  _hosts.check_shared(builders.data_dir(config.data.dir), "data.dir")


def _print(value: Any) -> None:
  if _hosts.is_leader():
    text = json.dumps(value, indent=1, ensure_ascii=False)
    print(
      "".join(x if x.isprintable() or x == "\n" else json.dumps(x)[1:-1] for x in text)
    )


def _cache_compilations() -> None:
  """Keeps compiled programs on disk: in JAX_COMPILATION_CACHE_DIR, if that is set."""
  if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    jax.config.update("jax_compilation_cache_dir", str(_files.cache_dir() / "xla"))
