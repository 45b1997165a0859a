"""The settings that a run takes from its own workdir, or from its parent run."""

import copy
import logging
from collections.abc import Callable, Mapping

from ml_collections import ConfigDict

from sgcap_jax._errors import UserError
from sgcap_jax._pipeline.config import configs, schema
from sgcap_jax._pipeline.config.schema import Effect
from sgcap_jax._pipeline.config.sections import PRETRAINED_BACKBONE
from sgcap_jax._pipeline.runs import exports
from sgcap_jax._pipeline.runs.exports import model_in
from sgcap_jax._pipeline.runs.workdir import Workdir
from sgcap_jax._runtime import storage
from sgcap_jax.data._store.digests import Fingerprint
from sgcap_jax.vision import _weights

_log = logging.getLogger(__name__)


def apply(
  config: ConfigDict,
  settings: configs.Settings,
  workdir: Workdir | None,
  has_inherited: bool,
) -> ConfigDict:
  """A config, with the inherited settings over it, and then the given ones.

  One that `has_inherited`, such as a run's own, already holds its parent's.
  """
  parent = None if has_inherited else config.get("train.init_from")
  parent = settings.get("train.init_from", parent)
  is_started = workdir and workdir.is_started()
  if exports.is_hub_name(
    name := settings.get("train.init_from", config.get("train.init_from"))
  ):
    # A started run keeps the commit that it began with, and needs no network.
    own = workdir and is_started and workdir.config().get("train.init_from")
    place = own or str(exports.locate(str(name)))
    settings, parent = {**settings, "train.init_from": place}, parent and place
  if workdir and is_started:
    stored = workdir.config()
    if stored.job != config.job:
      raise UserError(
        f"{workdir.path} holds a {stored.job} job, and this is a {config.job} job. "
        "Name another --workdir."
      )
    config = configs.with_keys_of(config, stored, _settled_keys(config, workdir))
    if parent and stored.get("train.init_from"):  # Which may be gone by now.
      config = _inherited(config, workdir)
  elif parent and config.job == "captioning":
    run = model_in(storage.absolute(str(parent)))
    if run.config().job != config.job:
      raise UserError(f"train.init_from: {run.path} holds a parser, not a captioner.")
    config = _inherited(config, run)
    _log.info(
      "The model, its features and its graphs are set as in %s, but for any flags.",
      run.path,
    )
  config = configs.override(config, settings)
  return _as_started(config, stored) if is_started else config


def pinned(config: ConfigDict, fingerprints: Mapping[str, Fingerprint]) -> ConfigDict:
  """Returns a config that names the hub's commit of each network that made the data."""
  config = copy.deepcopy(config)
  used = {key for fingerprint in fingerprints.values() for key in fingerprint.settings}
  if config.get("regions.network.target", PRETRAINED_BACKBONE) != PRETRAINED_BACKBONE:
    used.discard("regions.backbone")  # The user's code reads that name in its own way.
  for key in used & {"regions.backbone", "detector.weights"}:
    config.update_from_flattened_dict({key: _weights.pinned(config[key])})
  return config


def _as_started(config: ConfigDict, stored: ConfigDict) -> ConfigDict:
  """Takes the values that a run made of the same settings when it began."""
  values = configs.flatten(stored.to_dict())
  networks = schema.having(Effect.NETWORK, values, stored.job)
  keys = [key for key in networks if configs.pins(key, stored[key], config[key])]
  if stored.get("train.round_batch_size"):
    keys += ["train.round_batch_size", "train.batch_size", "parser.train.batch_size"]
    _log.info("The run keeps its train.batch_size of %d.", stored.train.batch_size)
  return configs.with_keys_of(config, stored, keys.__contains__)


def _inherited(config: ConfigDict, run: Workdir) -> ConfigDict:
  chose_tokenizer = _chose_tokenizer(run)

  def takes(key: str) -> bool:
    is_passed_on = chose_tokenizer or not key.startswith("data.tokenizer.")
    return is_passed_on and Effect.INHERITED in schema.lookup(key).effects

  return configs.with_keys_of(config, run.config(), takes)


def _settled_keys(config: ConfigDict, run: Workdir) -> Callable[[str], bool]:
  """Selects those that the config leaves to the data, or that a release decided."""
  keys = [*configs.open_keys(config), *configs.PIXEL_KEYS]
  if not _chose_tokenizer(run):
    keys.append("data.tokenizer.target")
  return keys.__contains__


def _chose_tokenizer(run: Workdir) -> bool:
  """A run begun in format 1, which has no seal, had no choice of tokeniser."""
  return run.description().seal is not None
