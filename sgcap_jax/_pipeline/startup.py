"""Sets up a job: checks its hosts, logs its devices, and enables the XLA cache."""

import logging
import os

import jax
from etils.epath import Path
from ml_collections import ConfigDict

from sgcap_jax._pipeline.config import configs, schema
from sgcap_jax._pipeline.config.sections import has_own_backbone, is_pretrained
from sgcap_jax._pipeline.runs.networks import compute_type
from sgcap_jax._pipeline.runs.workdir import Workdir
from sgcap_jax._runtime import hardware, hosts, storage
from sgcap_jax.vision import _backbones

_log = logging.getLogger(__name__)
# A program is cached if it took this many seconds to compile, unless the user says.
_LEAST_TIME_KEY = "jax_persistent_cache_min_compile_time_secs"
_OUR_LEAST_TIME, _JAXS_LEAST_TIME = 0.1, 1.0


def start(job: str, config: ConfigDict, workdir: Path | None) -> None:
  """Checks a job's hosts and backbones, enables the XLA cache, and logs the devices.

  `job` is the command's name, such as `train`, and must be the same on all hosts.
  """
  hosts.check_joined()
  cache_compilations()
  _check_hosts_agree(job, config, workdir)
  if job in ("train", "prepare"):
    _check_new_backbones(config, workdir)
  dtype = "float32" if job == "prepare" else config.get("train.dtype", "float32")
  dtype = compute_type(dtype, is_pretrained=is_pretrained(config))
  _log.info("Devices: %s. Compute type: %s.", hardware.describe(jax.devices()), dtype)
  advise_on_cards()


def advise_on_cards() -> None:
  if advice := hardware.unused_card_advice():
    _log.warning("%s", advice)


def _check_new_backbones(config: ConfigDict, workdir: Path | None) -> None:
  """Checks the backbones' preprocessing configs, unless resuming or fine-tuning."""
  if config.get("train.init_from") or (workdir and Workdir(workdir).is_started()):
    return
  keys = ["parser.regions.backbone"] if "parser" in config else []
  if not has_own_backbone(config):
    keys.append("regions.backbone")
  for key in keys:
    _backbones.check_preprocessor(config[key], key)


def _check_hosts_agree(job: str, config: ConfigDict, workdir: Path | None) -> None:
  """Raises if the hosts' settings differ. Paths to shared files may differ."""
  from sgcap_jax.data._store import builders

  settings = configs.flatten(config.to_dict())
  places = schema.Effect.PATH | schema.Effect.NETWORK
  settings |= {
    x: bool(settings[x]) for x in schema.having(places, settings, config.job)
  }
  settings |= {"the command": job, "--workdir": bool(workdir)}
  hosts.check_same({key: repr(value) for key, value in settings.items()}, "settings")
  if workdir:
    hosts.check_shared(workdir, "--workdir")
  hosts.check_shared(builders.data_dir(config.data.dir), "data.dir")


def cache_compilations() -> None:
  """Enables JAX's persistent compilation cache, in JAX's configured folder if any.

  Only process 0 writes to the cache. If it alone had a cache hit, the other hosts would
  hang waiting for it to join their autotuning. So all hosts must share the folder.
  """
  default = os.environ.get(
    "JAX_COMPILATION_CACHE_DIR", str(storage.cache_dir() / "xla")
  )
  folder = jax.config.jax_compilation_cache_dir or default  # type: ignore[attr-defined]
  is_used = all(hosts.gather(bool(folder))) and not hosts.blind_to(Path(folder))
  jax.config.update("jax_compilation_cache_dir", folder if is_used else None)
  is_default = getattr(jax.config, _LEAST_TIME_KEY) == _JAXS_LEAST_TIME
  if is_default and _LEAST_TIME_KEY.upper() not in os.environ:
    jax.config.update(_LEAST_TIME_KEY, _OUR_LEAST_TIME)
