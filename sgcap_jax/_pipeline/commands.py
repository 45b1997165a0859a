"""The commands behind `main.py`. Each imports only what it needs, to start quickly."""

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
  from sgcap_jax._pipeline.workdir import Workdir

  _cache_compilations()
  name = Path(config_name.replace(".py:", "_")).name.removesuffix(".py")
  results = run.run(config, Workdir(configs.local_path(workdir or f"runs/{name}")))
  _print(results.scores)
  for image_id in itertools.islice(results.captions, config.evaluate.show):
    print(f"\nImage {image_id}\n  caption:    {results.captions[image_id]}")
    for reference in results.references[image_id]:
      print(f"  reference:  {' '.join(reference.split())}")


def prepare(config_name: str, overrides: Sequence[str]) -> None:
  config = configs.override(configs.from_file(config_name), overrides)
  from sgcap_jax._pipeline import prepare

  _cache_compilations()
  _print(prepare.prepare(config).summary())


def evaluate(workdir: str, split: str, overrides: Sequence[str]) -> None:
  from sgcap_jax._pipeline import evaluate
  from sgcap_jax._pipeline.workdir import Workdir

  _cache_compilations()
  folder = Workdir(configs.local_path(workdir))
  config = configs.override(folder.config(), overrides)
  _print(evaluate.evaluate(config, folder, split).scores)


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
