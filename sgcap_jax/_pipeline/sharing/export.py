"""Writes what it takes to use a run's model, and nothing of its owner's."""

import copy
import dataclasses
import logging
import os
import tempfile

import jax
from etils.epath import Path
from ml_collections import ConfigDict

from sgcap_jax._errors import UserError
from sgcap_jax._pipeline.config import configs, schema
from sgcap_jax._pipeline.config.schema import Effect
from sgcap_jax._pipeline.model import TrainedModel
from sgcap_jax._pipeline.prepare import leaks
from sgcap_jax._pipeline.runs import ancestry, exports, image_hashes, outputs
from sgcap_jax._pipeline.runs.parser import TrainedParser
from sgcap_jax._pipeline.runs.workdir import (
  FREQUENCIES,
  GRAPH_INDEX,
  MANIFEST,
  TRAINED_ON,
  Checkpoint,
  Description,
  Seal,
  Workdir,
  frequencies_hash,
)
from sgcap_jax._pipeline.sharing import card
from sgcap_jax._runtime import storage
from sgcap_jax.data._graphs.retrieval import GraphIndex
from sgcap_jax.data._store import digests
from sgcap_jax.data._store.digests import Fingerprint
from sgcap_jax.vision import _weights

_log = logging.getLogger(__name__)
_CARD = "README.md"


def write(model: TrainedModel, out: Path) -> dict[str, object]:
  """Builds the export in a scratch folder, and then copies it to `out`."""
  with tempfile.TemporaryDirectory(prefix="sgcap-export-") as scratch:
    files = _build(model, Workdir(Path(scratch)))
    outputs.deliver(Path(scratch), files, out)
  size = sum((out / name).stat().length for name in files)
  return {"folder": str(out), "files": files, "bytes": size}


def _build(model: TrainedModel, target: Workdir) -> list[str]:
  """Returns the files' names. The manifest is last, as it marks a folder as whole."""
  run, chosen, parser = model.folder, model.chosen, model.parser
  config, out = _without_paths(model.config), target.path
  # Their inputs name the owner's files. The word vectors are now the export's own.
  fingerprints = {
    name: Fingerprint(x.settings, {})
    for name, x in run.fingerprints().items()
    if name != "vectors"
  }
  ancestors, hashes, scores = [], {}, {}
  if chosen:
    ancestors = ancestry.of(run)
    hashes, scores = _write_captioner(run, chosen, target), _scores(run, chosen)
    if stored_index := run.graph_index():
      index = _without_ancestors_rows(stored_index, run) if ancestors else stored_index
      target.save_graph_index(index)
      hashes[GRAPH_INDEX] = index.checksum
      if index is not stored_index:
        settings = fingerprints["graphs"].settings | {"index": index.checksum}
        fingerprints["graphs"], scores = Fingerprint(settings, {}), {}
  if parser:
    parser = _without_names(parser) if ancestors else parser
    parser = dataclasses.replace(parser, config=_without_paths(parser.config))
    parser.save(target.parser)
    hashes[target.parser.name] = parser.checksum
  seal = Seal(configs.sealed(config), hashes)
  target.describe(
    config, Description(fingerprints, seal, "last", run.description().code)
  )
  ancestry.save(ancestors, target)
  files = [name for name in exports.FILES if (out / name).exists()]
  text = card.render(config, files, chosen, scores, parser, ancestors)
  storage.write_text(out / _CARD, text)
  manifest = dict(format_version=exports.FORMAT_VERSION, files=files)
  storage.write_json(
    out / MANIFEST, manifest | {"checkpoint": chosen and chosen._asdict()}
  )
  return [*files, _CARD, MANIFEST]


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
    target.save_frequencies(ngrams := run.frequencies())
    hashes[FREQUENCIES] = frequencies_hash(ngrams)
  return hashes


def _without_ancestors_rows(index: GraphIndex, run: Workdir) -> GraphIndex:
  """An earlier release put a parent's images in the index, after the run's own."""
  kept = index.first(int(run.frequencies().images))
  if left_out := len(index.features) - len(kept.features):
    _log.warning(
      "The run's index has %d images of the runs that it was fine-tuned from, and the "
      "export leaves them out. Its graphs and captions can therefore differ from the "
      "workdir's, and its card has no scores. Fine-tune again to get a model with "
      "scores of its own.",
      left_out,
    )
  return kept


def _without_names(parser: TrainedParser) -> TrainedParser:
  """A fine-tuned run's parser may be an ancestor's, and list that one's file names."""
  hashes = [mark for mark in parser.seen if mark.startswith(image_hashes.PHOTO)]
  return dataclasses.replace(parser, held_out=(), seen=hashes)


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
    os.path.isabs(os.path.expanduser(value)) or storage.is_remote(value)
  )


def _scores(run: Workdir, chosen: Checkpoint) -> dict[str, outputs.Scores]:
  """By split, those that the run has stored for these weights."""
  found = {}
  for split in ("val", "test"):
    if (file := run.results(split) / outputs.SCORES).exists():
      with storage.parsing(file):
        scored = (scores := storage.read_json(file))["checkpoint"]
        if (scored["stage"], scored["step"]) == chosen[:2]:
          found[split] = scores
  return found
