"""The commands behind `main.py`. Each imports only what it needs, to start quickly."""

import dataclasses
import itertools
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sgcap_jax._errors import UserError
from sgcap_jax._pipeline import configs


def run(config_name: str, workdir: str | None, overrides: Sequence[str]) -> None:
  config = configs.override(configs.from_file(config_name), overrides)
  from sgcap_jax._pipeline import run
  from sgcap_jax._pipeline.parsing import job
  from sgcap_jax._pipeline.parsing.corpus import Corpus
  from sgcap_jax._pipeline.workdir import Workdir

  _cache_compilations()
  name = Path(config_name.replace(".py:", "_")).name.removesuffix(".py")
  folder = Workdir(configs.local_path(workdir or f"runs/{name}"))
  if config.job == "parsing":
    return _print(job.run(Corpus(config), folder).scores)
  results = run.run(config, folder)
  _print(results.scores)
  for image_id in itertools.islice(results.captions, config.evaluate.show):
    print(f"\nImage {image_id}\n  caption:    {results.captions[image_id]}")
    for reference in results.references[image_id]:
      print(f"  reference:  {' '.join(reference.split())}")


def prepare(config_name: str, workdir: str | None, overrides: Sequence[str]) -> None:
  config = configs.override(configs.from_file(config_name), overrides)
  from sgcap_jax._pipeline import prepare
  from sgcap_jax._pipeline.parsing.corpus import Corpus
  from sgcap_jax._pipeline.workdir import Workdir

  _cache_compilations()
  folder = Workdir(configs.local_path(workdir)) if workdir else None
  data = Corpus(config) if config.job == "parsing" else prepare.prepare(config, folder)
  _print(data.summary())


def evaluate(workdir: str, split: str, overrides: Sequence[str]) -> None:
  from sgcap_jax._pipeline import evaluate
  from sgcap_jax._pipeline.parsing import job
  from sgcap_jax._pipeline.workdir import Workdir

  _cache_compilations()
  folder = Workdir(configs.local_path(workdir))
  config = configs.override(folder.config(), overrides)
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
  folder = Workdir(configs.local_path(workdir))
  captioner = caption.PhotoCaptioner(folder, overrides)
  files = [file for path in paths for file in photos.expand(Path(path).expanduser())]
  album = drawing.Album(configs.local_path(draw), files) if draw else None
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
  candidates = coco.read_results(configs.local_path(results))
  truths = captions.read_references(configs.local_path(references))
  try:
    _print(_coco.score_captions(candidates, truths, names))
  except UserError as error:
    raise UserError(f"Scoring {results} against {references}: {error}") from error


def _print(value: Any) -> None:
  print(json.dumps(value, indent=1))


def _cache_compilations() -> None:
  """Keeps compiled programs on disk: in JAX_COMPILATION_CACHE_DIR, if that is set."""
  import jax

  if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    jax.config.update("jax_compilation_cache_dir", str(cache / "sgcap_jax" / "xla"))
