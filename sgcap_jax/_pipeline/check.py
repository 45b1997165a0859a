"""Tests this machine's devices against its CPU, with random weights and no data."""

import dataclasses
import functools
import logging
import math
import time

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from sgcap_jax import decoding, defaults
from sgcap_jax._pipeline import startup
from sgcap_jax._pipeline.config.sections import CaptionerSettings
from sgcap_jax._pipeline.runs import networks
from sgcap_jax._pipeline.trial import Trial, shard
from sgcap_jax._pytrees import Params, PyTree
from sgcap_jax._runtime import hardware, hosts
from sgcap_jax._runtime.parallel import AXIS, Parallel
from sgcap_jax.data._records import Record
from sgcap_jax.structs import Batch
from sgcap_jax.tasks import Captioning
from sgcap_jax.training import _feeding

_log = logging.getLogger(__name__)
Finding = Record  # one check's measurements, and whether it `passed`
_TOLERANCES = {"float32": 1e-3, "bfloat16": 0.05}
_NEGLIGIBLE = 1e-3  # Gradient norms are floored at this share of the largest norm.
_LEAST_IMAGES = 64
_LARGE_TABLE = (60_000, 36, 2048)  # over 2**32 elements, like COCO's features


def check() -> Record:
  """Tests the devices against the CPU, without data, as `sgcap check` does.

  Returns a report of the checks, whose `passed` is True if all of them passed.
  """
  startup.cache_compilations()
  _log.info("Devices: %s.", hardware.describe(jax.devices()))
  startup.advise_on_cards()
  with (
    hardware.if_out_of_memory("Stop other programs that use it."),
    jax.default_matmul_precision("highest"),  # Even if the user chose TF32.
  ):
    return _check()


def _check() -> Record:
  parallel = Parallel()
  cpu = Parallel(devices=[hardware.cpu_for("`check`")])
  platform, count = parallel.platform, len(parallel.devices)
  dtype = networks.compute_type("auto", platform)
  images = count * math.ceil(_LEAST_IMAGES / count)
  trial = Trial(_small_settings(), words=500, regions=8, width=64, images=images)
  params = _initial_params(trial)
  in_type = functools.partial(dataclasses.replace, trial.captioning(platform))

  _log.info("Checking a collective.")
  findings = {"collective": _collective(parallel)}
  memory = hardware.memory_limit(parallel.own_devices[0]) or 0
  if all(hosts.gather(memory > 2 * math.prod(_LARGE_TABLE))):
    _log.info("Checking resident features.")
    findings["large_table"] = _large_table(parallel, _LARGE_TABLE)
  _log.info("Checking a training step.")
  expected = _gradients(trial, params, cpu, _plain(trial))
  for name in dict.fromkeys(("float32", dtype)):
    actual = _gradients(trial, params, parallel, in_type(dtype=jnp.dtype(name)))
    findings[f"step_{name}"] = _compare_gradients(actual, expected, _TOLERANCES[name])
  _log.info("Checking beam search.")
  findings["search"] = _compare_beams(
    _beams(trial.batch, params, parallel, in_type(dtype=jnp.dtype("float32"))),
    _beams(trial.batch, params, cpu, _plain(trial)),
  )
  _log.info("Timing a training step.")
  return {
    "devices": hardware.describe(parallel.devices),
    "jax": jax.__version__,
    "compute_type": dtype,
    "checks": findings,
    "rate": _rate(parallel),
    "passed": all(finding["passed"] for finding in findings.values()),
  }


def _small_settings() -> CaptionerSettings:
  config = defaults.captioning()
  config.model.update(hidden=64, attention=32)
  config.model.encoder.hidden = 64
  config.data.max_length = 8
  config.graphs.update(max_objects=6, max_relations=8)
  config.train.optimizer.update(name="momentum", clip_norm=0)
  return CaptionerSettings.read(config)


def _initial_params(trial: Trial) -> Params:
  with jax.default_device(jax.local_devices(backend="cpu")[0]):
    init = jax.jit(_plain(trial).init)
    return jax.device_get(init(jax.random.key(0), trial.batch))


def _plain(trial: Trial) -> Captioning:
  """Builds the reference captioner, without the optimisations that are under test.

  It does not unroll loops, and does not skip padding.
  """
  return dataclasses.replace(trial.captioning("cpu"), skip_padding=False)


def _gradients(
  trial: Trial, params: Params, parallel: Parallel, captioning: Captioning
) -> Params:
  """Returns one training step's gradients, read from the optimiser's momentum."""
  state = next(trial.steps(parallel, captioning, params, trial.batch))
  leaves = jax.device_get(jax.tree.leaves(state.optimizer))
  return jax.tree.unflatten(jax.tree.structure(params), leaves)


def _beams(
  batch: Batch, params: Params, parallel: Parallel, captioning: Captioning
) -> list[np.ndarray]:
  """Returns the tokens and the score of each image's best caption."""

  def search(params: Params, vectors: PyTree, batch: Batch) -> PyTree:
    encoded = captioning.encode(params, vectors, batch)
    # The large length bonus stops random weights from ending the captions at once.
    return decoding.beam_search(*encoded, max_length=8, beam_size=3, length_penalty=4)

  params, vectors = parallel.replicate((params, captioning.label_vectors))
  best = parallel.map(search, is_update=False)(params, vectors, shard(parallel, batch))
  return [np.asarray(x).reshape(len(batch.index), -1) for x in parallel.collect(best)]


def _collective(parallel: Parallel) -> Finding:
  """Checks that a sum over all devices, of a megabyte from each, is exact."""
  count = len(parallel.devices)
  parts = np.random.default_rng(0).integers(0, 256, (count, 2**18)).astype(np.float32)
  summed = parallel.map(lambda _, __, x: (None, jax.lax.psum(x, AXIS)), is_update=True)
  _, total = summed(None, None, parallel.shard(parts[parallel.own_rows(count)]))
  copies = (np.asarray(shard.data)[0] for shard in total.addressable_shards)
  return {"passed": all(np.array_equal(x, parts.sum(axis=0)) for x in copies)}


def _large_table(parallel: Parallel, shape: tuple[int, ...]) -> Finding:
  """Checks that writing the last rows of a huge table changes those rows alone."""
  count = len(parallel.devices)
  index = shape[0] - 1 - np.arange(count, dtype=np.int32)
  rows = np.random.default_rng(0).integers(1, 256, (count, *shape[1:]), np.uint8)
  local = parallel.own_rows(count)
  batch = parallel.shard((index[local], rows[local]))
  table = jax.jit(
    lambda: jnp.zeros(shape, np.uint8), out_shardings=parallel.replicated
  )()
  table, _ = parallel.map(_feeding.keep, is_update=True)(table, None, batch)
  fetched = parallel.map(_feeding.fetch, is_update=False)(table, None, batch[0])
  is_same = np.array_equal(
    np.asarray(parallel.collect(fetched)).reshape(rows.shape), rows
  )
  written = jax.jit(lambda x: x.max(axis=(1, 2)).astype(bool).sum())(table)
  return {"passed": is_same and int(written) == count}


def _compare_gradients(actual: Params, expected: Params, tolerance: float) -> Finding:
  """Compares gradients with `expected`, by each parameter's relative error.

  One norm over all parameters would let large gradients hide an error in a small one.
  """
  ours, true = (traverse_util.flatten_dict(x, sep="/") for x in (actual, expected))
  norms = {name: np.linalg.norm(x) for name, x in true.items()}
  floor = _NEGLIGIBLE * max(norms.values())
  errors = {
    name: float(np.linalg.norm(ours[name] - true[name]) / max(norm, floor))
    for name, norm in norms.items()
  }
  errors = {name: float(np.nan_to_num(x, nan=1e9)) for name, x in errors.items()}
  worst = max(errors, key=errors.__getitem__)
  return {
    "passed": errors[worst] <= tolerance,
    "worst_gradient": worst,
    "relative_error": errors[worst],
    "tolerance": tolerance,
  }


def _compare_beams(actual: list[np.ndarray], expected: list[np.ndarray]) -> Finding:
  """Checks that at least 95% of the captions and their scores match `expected`.

  A few may differ, since rounding can break a tie between beams differently.
  """
  same = (actual[0] == expected[0]).all(axis=1)
  same &= np.isclose(actual[1], expected[1], rtol=1e-4)[:, 0]
  return {"passed": bool(same.mean() >= 0.95), "same_captions": float(same.mean())}


def _rate(parallel: Parallel) -> Record:
  """Times the default captioner's cross-entropy step, at COCO's sizes."""
  platform, config = parallel.platform, defaults.captioning()
  per_device, steps = (4, 2) if platform == "cpu" else (config.train.batch_size, 200)
  images = per_device * len(parallel.devices)
  trial = Trial(
    CaptionerSettings.read(config), 9488, config.regions.count, 2048, images
  )
  states = trial.steps(
    parallel, trial.captioning(), _initial_params(trial), trial.batch
  )
  for _ in range(2):
    jax.block_until_ready(next(states))
  start = time.perf_counter()
  for _ in range(steps):
    state = next(states)
  jax.block_until_ready(state)
  seconds = (time.perf_counter() - start) / steps
  return {
    "batch_size": images,
    "step_ms": round(1000 * seconds, 2),
    "images_per_second": round(images / seconds, 1),
  }
