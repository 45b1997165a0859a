"""Carries settings into resumed and fine-tuned runs, and tracks their lineage."""

import copy
import logging
import re
from collections.abc import Mapping
from typing import NamedTuple

from etils.epath import Path
from ml_collections import ConfigDict

from sgcap_jax._errors import UserError
from sgcap_jax._pipeline.config import configs, schema
from sgcap_jax._pipeline.config.schema import Effect
from sgcap_jax._pipeline.config.sections import PRETRAINED_BACKBONE, is_pretrained
from sgcap_jax._pipeline.runs import exports
from sgcap_jax._pipeline.runs.exports import model_in
from sgcap_jax._pipeline.runs.workdir import ANCESTORS, Workdir
from sgcap_jax._runtime import storage
from sgcap_jax.data._store.digests import Fingerprint
from sgcap_jax.vision import _weights

_log = logging.getLogger(__name__)
_OF_PROMPT = ("prompt", "first_words", "one_sentence", "own_graph")
_IN_HUB_CACHE = re.compile(r".*/models--([^/]+?)--([^/]+)/snapshots/([0-9a-f]{40})")


def inherit_settings(
  config: ConfigDict,
  settings: configs.Settings,
  workdir: Workdir | None,
  has_inherited: bool,
) -> ConfigDict:
  """Returns `config` with the settings of the run being resumed or fine-tuned.

  The overrides in `settings` are applied last. `has_inherited` means that `config`
  already holds the settings of the run in `train.init_from`, as a saved config does.
  """
  parent = None if has_inherited else config.get("train.init_from")
  parent = settings.get("train.init_from", parent)
  is_started = workdir and workdir.is_started()
  name = settings.get("train.init_from", config.get("train.init_from"))
  if exports.is_hub_name(name):
    # A resumed run keeps the Hugging Face commit it began with, so it works offline.
    begun_with = workdir and is_started and workdir.config().get("train.init_from")
    place = begun_with or str(exports.locate(str(name)))
    settings, parent = {**settings, "train.init_from": place}, parent and place
  if workdir and is_started:
    stored = workdir.config()
    if stored.job != config.job:
      raise UserError(
        f"{workdir.path} holds a {stored.job} job, and this is a {config.job} job. "
        "Name another --workdir."
      )
    settled = [*configs.open_keys(config), *configs.PIXEL_KEYS]
    # The oldest workdirs, which have no checksums, all used the same tokeniser.
    if not workdir.description().seal:
      settled.append("data.tokenizer.target")
    if stored.get("graphs.source") == "grounded" and configs.is_default_detector(
      config.detector.weights
    ):
      settled.append("detector.weights")  # The run took OWL-ViT in the default's place.
    config = configs.with_keys_of(config, stored, settled.__contains__)
    _take_chosen_prompt(config, stored)
    if parent and stored.get("train.init_from"):
      # The run in `train.init_from` may be gone, so use the settings saved here.
      config = _inherited(config, workdir)
  elif parent and config.job == "captioning":
    run = model_in(storage.absolute(str(parent)))
    _check_can_start_from(run, config)
    own, config = config, _inherited(config, run)
    if settings.get("graphs.source", config.graphs.source) != config.graphs.source:
      config = _without_fitted_detector(config, own)
    _log.info(
      "The model, its features and its graphs are set as in %s, but for any flags.",
      run.path,
    )
  config = configs.override(config, settings)
  return _as_started(config, stored) if is_started else config


def _check_can_start_from(parent: Workdir, config: ConfigDict) -> None:
  if (stored := parent.config()).job != config.job:
    raise UserError(f"train.init_from: {parent.path} holds a parser, not a captioner.")
  if is_pretrained(stored) and not is_pretrained(config):
    raise UserError(
      f"train.init_from: {parent.path} holds a pretrained captioner, which needs its "
      "own recipe. Use configs/pretrained.py, or the preset `pretrained`."
    )
  if is_pretrained(config) and not is_pretrained(stored):
    raise UserError(
      f"train.init_from: {parent.path} holds a captioner trained from scratch, "
      "and this config is for a pretrained one. Use configs/custom.py."
    )


def pinned(config: ConfigDict, fingerprints: Mapping[str, Fingerprint]) -> ConfigDict:
  """Returns a copy of `config` with its Hugging Face models pinned as `NAME@COMMIT`.

  Only models that were used to prepare the data, as `fingerprints` show, are pinned.
  """
  config = copy.deepcopy(config)
  used = {key for fingerprint in fingerprints.values() for key in fingerprint.settings}
  if config.get("regions.network.target", PRETRAINED_BACKBONE) != PRETRAINED_BACKBONE:
    used.discard("regions.backbone")  # A custom backbone interprets the name itself.
  for key in used & {"regions.backbone", "detector.weights"}:
    config.update_from_flattened_dict({key: _weights.pinned(config[key])})
  return config


def _as_started(config: ConfigDict, stored: ConfigDict) -> ConfigDict:
  """Returns `config` with the values that a resumed run settled when it began.

  These are the commits of its pretrained models and any batch size that it rounded.
  `stored` is the run's saved config.
  """
  networks = configs.values_having(Effect.NETWORK, stored)
  keys = [key for key in networks if configs.pins(key, stored[key], config[key])]
  if stored.get("train.round_batch_size"):
    keys += ["train.round_batch_size", "train.batch_size", "parser.train.batch_size"]
    _log.info("The run keeps its train.batch_size of %d.", stored.train.batch_size)
  return configs.with_keys_of(config, stored, keys.__contains__)


def _take_chosen_prompt(config: ConfigDict, stored: ConfigDict) -> None:
  """Gives a pretrained captioner without a prompt the one that its run began with."""
  if configs.lacks_prompt(config):
    config.model.update({x: stored.model[x] for x in _OF_PROMPT if x in stored.model})


def _without_fitted_detector(config: ConfigDict, own: ConfigDict) -> ConfigDict:
  """Takes back `own` values of the keys that a parent fitted to its source of graphs.

  The parent's detector stays if its regions come from it.
  """
  keys = ["train.graph_only", "detector.threshold"]
  if config.regions.source != "detr":
    keys += ["detector.weights", "detector.image_size"]
  return configs.with_keys_of(config, own, keys.__contains__)


def _inherited(config: ConfigDict, run: Workdir) -> ConfigDict:
  """Returns `config` with the model and input settings of `run`."""
  # The oldest workdirs, which have no checksums, could not choose a tokeniser.
  chose_tokenizer = bool(run.description().seal)

  def takes(key: str) -> bool:
    is_passed_on = chose_tokenizer or not key.startswith("data.tokenizer.")
    return is_passed_on and Effect.INHERITED in schema.lookup(key).effects

  return configs.with_keys_of(config, run.config(), takes)


class Ancestor(NamedTuple):
  """A run from which another was fine-tuned, directly or indirectly.

  Attributes:
    name: its folder's name, or `OWNER/MODEL` on Hugging Face. None stands for earlier
      runs that are known to exist, but whose names were never recorded.
    commit: its commit on Hugging Face, if it came from there.
    source: its `data.source`. None if the run's folder could no longer be read, in
      which case the runs that it was fine-tuned from are unknown too.
  """

  name: str | None
  commit: str | None = None
  source: str | None = None


def record(workdir: Workdir, parent: str | None) -> None:
  """Saves which runs a new run is fine-tuned from, in case they are later deleted."""
  save(_from_parent(parent, {workdir.path}) if parent else [], workdir)


def save(ancestors: list[Ancestor], workdir: Workdir) -> None:
  if ancestors:
    storage.write_json(workdir.path / ANCESTORS, [x._asdict() for x in ancestors])
  else:
    (workdir.path / ANCESTORS).unlink(missing_ok=True)


def ancestors_of(run: Workdir, visited: set[Path] | None = None) -> list[Ancestor]:
  """Lists the run that `run` was fine-tuned from, then that run's parent, and so on."""
  if (file := run.path / ANCESTORS).exists():
    with storage.parsing_json(file) as entries:
      return [Ancestor(**fields) for fields in entries]
  # Older releases saved only `train.init_from`, and their exports omitted even that.
  if parent := run.sources().parent:
    return _from_parent(parent, {run.path, *(visited or ())})
  trained_on = run.trained_on()
  return [Ancestor(None)] if trained_on and trained_on.ancestors else []


def _from_parent(folder: str, visited: set[Path]) -> list[Ancestor]:
  parent = model_in(folder)
  named = Ancestor(parent.path.name)
  if cached := _IN_HUB_CACHE.fullmatch(folder):
    named = Ancestor(f"{cached[1]}/{cached[2]}", cached[3])
  if parent.path in visited:  # The parent's folder was reused by a later run.
    return [named]
  try:
    source = parent.sources().data.source
    return [named._replace(source=source), *ancestors_of(parent, visited)]
  except UserError:
    return [named]
