"""SmolVLM-256M's workloads, with its published weights, beside transformers."""

import dataclasses
import functools
import multiprocessing
from concurrent import futures

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks import timing, torch_pretrained
from benchmarks.torch_pretrained import BEAMS, CAPTIONS, NAME, NEW_TOKENS
from sgcap_jax import data, decoding, experiment, tasks, training, vision
from sgcap_jax.structs import Batch

# A caption is this sentence, cut to 8 to 13 words. With its full stop and its end, it
# has 12.5 tokens on average, about as COCO's have.
_SENTENCE = "A man in a red coat is riding a small horse along the beach"
_ROOM = 28  # the padded length of a caption, as a run on COCO chooses it


class PretrainedWorkloads:
  """Both sides compute in `dtype`, see one tile, and have LoRA of rank 8."""

  def __init__(self, dtype: str, with_transformers: bool) -> None:
    self._dtype, self._pool = dtype, None
    if with_transformers:
      self._pool = futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

  @functools.cached_property
  def _captioning(self) -> tasks.Captioning:
    return experiment.load_pretrained({"train.dtype": self._dtype})

  def tower(self, images: int) -> timing.Workload:
    extract = vision.grid_extractor(vision.load_backbone(NAME), self._dtype)
    pixels = np.random.default_rng(0).integers(0, 256, (images, 512, 512, 3), np.uint8)
    work = timing.Workload(lambda: list(extract(pixels)), images)
    return self._beside_peer(work, "tower", images)

  def cross_entropy(self, images: int) -> timing.Workload:
    """An update of the adapter. Both sides start from the tower's cached tokens."""
    batch, task = self._batch(images), tasks.CrossEntropy(self._captioning)
    optimizer = optax.adamw(1e-4)
    params = jax.jit(self._captioning.init)(jax.random.key(0), batch)
    inputs = training.TrainState.create(params, optimizer), batch, None, task.constants
    step, inputs = jax.jit(training.make_step(task, optimizer)), jax.device_put(inputs)
    work = timing.Workload(lambda: step(*inputs), images)
    return self._beside_peer(work, "step", _texts(images))

  def search(self, images: int, beams: int) -> timing.Workload:
    """Decoding from cached tokens, to a fixed length, so that both do equal work."""
    batch = self._batch(images)
    params = jax.jit(self._captioning.init)(jax.random.key(0), batch)
    captioning, params = self._captioning.merged(params)
    beam_search = functools.partial(decoding.beam_search, beam_size=beams)
    method = decoding.greedy if beams == 1 else beam_search

    @jax.jit
    def search(constants: dict[str, jax.Array], batch: Batch) -> object:
      encoded = captioning.with_constants(constants).encode(params, None, batch)
      return method(*encoded, max_length=NEW_TOKENS, min_length=NEW_TOKENS)

    inputs = jax.device_put((captioning.constants, batch))
    work = timing.Workload(lambda: search(*inputs), images)
    return self._beside_peer(work, "generate", images, beams)

  def greedy(self, images: int) -> timing.Workload:
    return self.search(images, 1)

  def beam(self, images: int) -> timing.Workload:
    return self.search(images, BEAMS)

  def _batch(self, images: int) -> Batch:
    tokens = self._captioning.model.base.tokens
    captions = np.zeros((images * CAPTIONS, _ROOM), np.int32)
    for row, text in zip(captions, _texts(images), strict=True):
      ids = [*tokens.encode(text), decoding.EOS]
      row[: len(ids)] = ids
    batch = data.random_batch(images, regions=64, width=576)
    assert batch.regions is not None
    regions = dataclasses.replace(batch.regions, mask=jnp.ones((images, 64), bool))
    by_image = jnp.asarray(captions.reshape(images, CAPTIONS, _ROOM))
    return dataclasses.replace(batch, regions=regions, graph=None, captions=by_image)

  def _beside_peer(
    self, work: timing.Workload, name: str, *arguments: object
  ) -> timing.Workload:
    if not (pool := self._pool):
      return work
    device = "cpu" if jax.default_backend() == "cpu" else "cuda"
    options = self._dtype, device, self._captioning.model.prompt

    def theirs() -> tuple[float, None]:
      call = pool.submit(torch_pretrained.seconds, options, name, *arguments)
      return call.result(), None

    return dataclasses.replace(work, peer=theirs)


def _texts(images: int) -> list[str]:
  lengths = np.random.default_rng(0).integers(8, 14, images * CAPTIONS)
  return [" ".join(_SENTENCE.split()[:length]) + "." for length in lengths]
