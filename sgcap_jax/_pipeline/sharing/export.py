"""Writes what it takes to use a run's model, and nothing of its owner's."""

import contextlib
import copy
import dataclasses
import os
from collections.abc import Iterator

import jax
from etils.epath import Path
from ml_collections import ConfigDict

from sgcap_jax._errors import UserError, some
from sgcap_jax._pipeline.config import configs, schema
from sgcap_jax._pipeline.config.schema import Effect
from sgcap_jax._pipeline.config.sources import Sources
from sgcap_jax._pipeline.parsing import scoring
from sgcap_jax._pipeline.parsing.trained import TrainedParser
from sgcap_jax._pipeline.runs import exports, frequencies, leaks, results
from sgcap_jax._pipeline.runs.seals import Seal
from sgcap_jax._pipeline.runs.workdir import (
  FREQUENCIES,
  GRAPH_INDEX,
  MANIFEST,
  TRAINED_ON,
  Checkpoint,
  Description,
  Workdir,
)
from sgcap_jax._pipeline.sharing import card
from sgcap_jax._runtime import gcs, storage
from sgcap_jax.data._store import digests
from sgcap_jax.data._store.fingerprints import Fingerprint
from sgcap_jax.vision import _weights

_CARD = "README.md"


def write(run: Workdir, out: Path, checkpoint: str | None) -> dict[str, object]:
  """The manifest is written last, and marks the folder as whole."""
  stored, target, chosen = run.config(), Workdir(out), None
  config = _without_paths(stored)
  if stored.job == "captioning":
    chosen = run.choose(checkpoint)
    parser = TrainedParser.needed_by(run, Sources.of(stored))
  elif checkpoint:
    raise UserError(f"{run.path} holds a parser, which has no checkpoints to choose.")
  else:
    parser = scoring.finished(run)
  # Their inputs name the owner's files. The word vectors are now the export's own.
  fingerprints = {
    name: Fingerprint(x.settings, {})
    for name, x in run.fingerprints().items()
    if name != "vectors"
  }
  with _filling(out):
    hashes = _write_captioner(run, chosen, target) if chosen else {}
    if parser:
      parser = dataclasses.replace(parser, config=_without_paths(parser.config))
      parser.save(target.parser)
      hashes[target.parser.name] = parser.checksum
    seal = Seal(configs.sealed(config), hashes)
    target.describe(config, Description(fingerprints, seal, "last"))
    files = [name for name in exports.FILES if (out / name).exists()]
    scores = _scores(run, chosen) if chosen else {}
    storage.write_text(out / _CARD, card.render(config, files, chosen, scores, parser))
    manifest = dict(format_version=exports.FORMAT_VERSION, files=files)
    storage.write_json(
      out / MANIFEST, manifest | {"checkpoint": chosen and chosen._asdict()}
    )
  files += [_CARD, MANIFEST]
  size = sum((out / name).stat().length for name in files)
  return {"folder": str(out), "files": files, "bytes": size}


def _write_captioner(
  run: Workdir, chosen: Checkpoint, target: Workdir
) -> dict[str, str]:
  """Returns the hashes to seal."""
  out, lexicon = target.path, run.lexicon()
  contents = _weights.to_bytes(run.params(chosen))
  with storage.replacing(out / _weights.WEIGHTS) as scratch:
    scratch.write_bytes(contents)
    hashes = lexicon.hashes() | {
      _weights.WEIGHTS: digests.joined([Path(scratch)], None)
    }
  lexicon.save(out)
  trained_on = leaks.trained_on(run, run.sources())._asdict()
  storage.write_json(out / TRAINED_ON, trained_on, indent=None)
  hashes[TRAINED_ON] = digests.of_value(trained_on)
  if (run.path / FREQUENCIES).exists():
    frequencies.save(ngrams := frequencies.load(run), target)
    hashes[FREQUENCIES] = frequencies.checksum(ngrams)
  if index := run.graph_index():
    target.save_graph_index(index)
    hashes[GRAPH_INDEX] = index.checksum
  return hashes


def _without_paths(config: ConfigDict) -> ConfigDict:
  """Local networks and a task's own files keep their names alone, as `./NAME`."""
  config = copy.deepcopy(config)
  for key, value in configs.flatten(config.to_dict()).items():
    effects = schema.lookup(key, config.job).effects
    if Effect.PATH in effects:
      config.update_from_flattened_dict({key: None})
    elif any(map(_is_path, jax.tree.leaves(value))):
      if not (Effect.NETWORK in effects or ".task." in key) or isinstance(value, list):
        raise UserError(
          f"{key} is {value}, a path on this machine, which the model needs and an "
          "export cannot hold. Share the workdir, with that file."
        )
      config.update_from_flattened_dict({key: f"./{Path(value).name}"})
  return config


def _is_path(value: object) -> bool:
  return isinstance(value, str) and (
    os.path.isabs(os.path.expanduser(value)) or gcs.is_remote(value)
  )


def _scores(run: Workdir, chosen: Checkpoint) -> dict[str, results.Scores]:
  """By split, those that the run has stored for these weights."""
  found = {}
  for split in ("val", "test"):
    if (file := run.results(split) / results.SCORES).exists():
      with storage.parsing(file):
        scored = (scores := storage.read_json(file))["checkpoint"]
        if (scored["stage"], scored["step"]) == chosen[:2]:
          found[split] = scores
  return found


@contextlib.contextmanager
def _filling(out: Path) -> Iterator[None]:
  """Takes a new or empty folder, such as a fresh clone, and empties it on failure."""
  if out.is_file():
    raise UserError(f"--out is {out}, which is a file. Name a new folder.")
  if taken := [x.name for x in storage.children(out) if not x.name.startswith(".")]:
    raise UserError(f"{out} already holds {some(taken)}. Name a new or empty folder.")
  try:
    yield
  except BaseException:
    for name in (*exports.FILES, _CARD):
      (out / name).unlink(missing_ok=True)
    if (out / "parser").exists():
      (out / "parser").rmdir()
    raise
