"""Tests this machine's devices against its CPU, with random weights and no data."""

import dataclasses
import logging
import math
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from ml_collections import ConfigDict

from sgcap_jax import decoding, defaults, tasks
from sgcap_jax._errors import UserError
from sgcap_jax._pipeline import stages, startup
from sgcap_jax._pipeline.config.sections import CaptionerSettings
from sgcap_jax._pipeline.runs import networks
from sgcap_jax._pipeline.runs.lexicon import Lexicon
from sgcap_jax._pytrees import Params, PyTree
from sgcap_jax._runtime import hardware, hosts
from sgcap_jax._runtime.parallel import AXIS, Parallel
from sgcap_jax._text.vocabulary import NUM_SPECIAL, Vocabulary
from sgcap_jax._text.word_vectors import WordVectors
from sgcap_jax.data._batches.random_batches import random_batch
from sgcap_jax.structs import Batch
from sgcap_jax.training import TrainState, _feeding

_log = logging.getLogger(__name__)
Finding = dict[str, Any]  # with `passed`
_TOLERANCES = {"float32": 1e-3, "bfloat16": 0.05}  # of a gradient, relative to its norm
_NEGLIGIBLE = 1e-3  # of the largest gradient's norm
_LEAST_IMAGES = 64
_LARGE_TABLE = (
  60_000,
  36,
  2048,
)  # bytes. Like COCO's features, it has over 2**32 items.


def check() -> dict[str, Any]:
  """Tests the devices against the CPU, without data, as `sgcap check` does.

  Returns what was found, with `passed`.
  """
  startup.cache_compilations()
  _log.info("Devices: %s.", hardware.describe(jax.devices()))
  startup.advise_on_cards()
  with (
    hardware.if_out_of_memory("Stop other programs that use it."),
    jax.default_matmul_precision("highest"),  # A user's TF32 is no fault of a device.
  ):
    return _check()


def _check() -> dict[str, Any]:
  parallel = Parallel()
  try:
    cpu = Parallel(devices=jax.local_devices(backend="cpu")[:1])
  except RuntimeError as error:
    raise UserError("`check` needs the CPU too. Add cpu to JAX_PLATFORMS.") from error
  platform, count = parallel.platform, len(parallel.devices)
  dtype = networks.compute_type("auto", platform)
  trial = _Trial(_small_config(), 500, 64, count * -(-_LEAST_IMAGES // count))

  _log.info("Checking a collective.")
  findings = {"collective": _collective(parallel)}
  memory = hardware.memory_limit(parallel.own_devices[0]) or 0
  if all(hosts.gather(memory > 2 * math.prod(_LARGE_TABLE))):
    _log.info("Checking resident features.")
    findings["large_table"] = _large_table(parallel, _LARGE_TABLE)
  _log.info("Checking a training step.")
  expected = trial.gradients(cpu, trial.reference)
  for name in dict.fromkeys(("float32", dtype)):
    found = trial.gradients(parallel, trial.captioning(platform, name))
    findings[f"step_{name}"] = _compare_gradients(found, expected, _TOLERANCES[name])
  _log.info("Checking beam search.")
  findings["search"] = _compare_beams(
    trial.beams(parallel, trial.captioning(platform, "float32")),
    trial.beams(cpu, trial.reference),
  )
  _log.info("Timing a training step.")
  return {
    "devices": hardware.describe(parallel.devices),
    "jax": jax.__version__,
    "compute_type": dtype,
    "checks": findings,
    "rate": _rate(parallel, dtype),
    "passed": all(finding["passed"] for finding in findings.values()),
  }


def _small_config() -> ConfigDict:
  config = defaults.captioning()
  config.model.update(hidden=64, attention=32)
  config.model.encoder.hidden = 64
  config.regions.count, config.data.max_length = 8, 8
  config.graphs.update(max_objects=6, max_relations=8)
  return config


class _Trial:
  """A config's captioner, with random weights and one random batch."""

  def __init__(self, config: ConfigDict, words: int, width: int, images: int) -> None:
    names = [str(number) for number in range(words - NUM_SPECIAL)]
    labels, rng = names[:200], np.random.default_rng(0)
    vectors = rng.standard_normal((len(labels), config.vectors.width), np.float32)
    self._settings = CaptionerSettings.read(config)
    self._lexicon = Lexicon(
      Vocabulary(names), Vocabulary(labels), WordVectors(labels, vectors, 1.0)
    )
    self._batch = random_batch(
      images,
      words=words,
      labels=len(labels),
      length=config.data.max_length,
      regions=config.regions.count,
      width=width,
      objects=config.graphs.max_objects,
      relations=config.graphs.max_relations,
    )
    # The plain computation: no unrolling, and no skipping of padding.
    model = networks.make_model(self._settings.model, self._lexicon, config.train.focus)
    table = self._lexicon.label_vectors()
    self.reference = tasks.Captioning(model, label_vectors=table)
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
      params = jax.jit(self.reference.init)(jax.random.key(0), self._batch)
    self._params = jax.device_get(params)

  def captioning(self, platform: str, dtype: str) -> tasks.Captioning:
    """The captioner as a run on that platform would have it."""
    train = dataclasses.replace(self._settings.train, dtype=dtype)
    settings = dataclasses.replace(self._settings, train=train)
    return networks.make_captioning(settings, self._lexicon, platform=platform)

  def steps(
    self, parallel: Parallel, captioning: tasks.Captioning, **optimizer: object
  ) -> Iterator[TrainState]:
    """Yields the state after each of endless cross-entropy steps."""
    train, task = self._settings.train, tasks.CrossEntropy(captioning)
    train = dataclasses.replace(train, optimizer={**train.optimizer, **optimizer})
    stage = stages.make_stage(train, "cross_entropy", task, images=10**6)
    update = stage.compile_update(parallel)
    state = parallel.replicate(TrainState.create(self._params, stage.optimizer))
    constants = parallel.replicate((jax.random.key(0), task.constants))
    batch = self._shard(parallel)
    while True:
      state, _ = update(state, constants, batch)
      yield state

  def gradients(self, parallel: Parallel, captioning: tasks.Captioning) -> Params:
    """The gradients of one step with dropout, read from the momentum's state."""
    state = next(self.steps(parallel, captioning, name="momentum", clip_norm=0))
    leaves = jax.device_get(jax.tree.leaves(state.optimizer))
    return jax.tree.unflatten(jax.tree.structure(self._params), leaves)

  def beams(self, parallel: Parallel, captioning: tasks.Captioning) -> list[np.ndarray]:
    """The tokens and the score of each image's best caption."""

    def search(params: Params, vectors: PyTree, batch: Batch) -> PyTree:
      encoded = captioning.encode(params, vectors, batch)
      # So strong a reward for length keeps the captions of random weights from ending.
      return decoding.beam_search(*encoded, max_length=8, beam_size=3, length_penalty=4)

    params, vectors = parallel.replicate((self._params, captioning.label_vectors))
    found = parallel.map(search, is_update=False)(
      params, vectors, self._shard(parallel)
    )
    images = len(self._batch.index)
    return [np.asarray(x).reshape(images, -1) for x in parallel.collect(found)]

  def _shard(self, parallel: Parallel) -> Batch:
    rows = parallel.own_rows(len(self._batch.index))
    return parallel.shard(jax.tree.map(lambda x: x[rows], self._batch))


def _collective(parallel: Parallel) -> Finding:
  """An all-reduce of a megabyte from each device, in whole numbers."""
  count = len(parallel.devices)
  parts = np.random.default_rng(0).integers(0, 256, (count, 2**18)).astype(np.float32)
  summed = parallel.map(lambda _, __, x: (None, jax.lax.psum(x, AXIS)), is_update=True)
  _, total = summed(None, None, parallel.shard(parts[parallel.own_rows(count)]))
  copies = (np.asarray(shard.data)[0] for shard in total.addressable_shards)
  return {"passed": all(np.array_equal(x, parts.sum(axis=0)) for x in copies)}


def _large_table(parallel: Parallel, shape: tuple[int, ...]) -> Finding:
  """The last rows of resident features come back, and no other has changed."""
  count = len(parallel.devices)
  index = shape[0] - 1 - np.arange(count, dtype=np.int32)
  rows = np.random.default_rng(0).integers(1, 256, (count, *shape[1:]), np.uint8)
  own = parallel.own_rows(count)
  batch = parallel.shard((index[own], rows[own]))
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


def _compare_gradients(found: Params, expected: Params, tolerance: float) -> Finding:
  """Each parameter by itself, as a small one's error would vanish in a common norm."""
  ours, true = (traverse_util.flatten_dict(x, sep="/") for x in (found, expected))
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


def _compare_beams(found: list[np.ndarray], expected: list[np.ndarray]) -> Finding:
  """Rounding may break a tie the other way, but only in a few images."""
  same = (found[0] == expected[0]).all(axis=1)
  same &= np.isclose(found[1], expected[1], rtol=1e-4)[:, 0]
  return {"passed": bool(same.mean() >= 0.95), "same_captions": float(same.mean())}


def _rate(parallel: Parallel, dtype: str) -> dict[str, Any]:
  """The speed of the default captioner's cross-entropy step, at COCO's sizes."""
  platform, config = parallel.platform, defaults.captioning()
  per_device, steps = (4, 2) if platform == "cpu" else (config.train.batch_size, 200)
  images = per_device * len(parallel.devices)
  trial = _Trial(config, 9488, 2048, images)
  states = trial.steps(parallel, trial.captioning(platform, dtype))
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
