"""From pixels to regions, in float32. But for OWL-ViT's, the weights are random."""

import dataclasses
import functools
import multiprocessing
from concurrent import futures
from typing import Any

import jax
import numpy as np

from benchmarks import flops, timing, torch_vision
from sgcap_jax import vision

_COCO_CLASSES = 91
_BATCHES = 4  # so that reading results overlaps the device's work


def grid(side: int) -> timing.Workload:
  network = vision.ResNet()
  return _workload(
    vision.grid_regions, vision.Backbone(network, _weights(network)), side
  )


def vit(side: int, with_transformers: bool) -> timing.Workload:
  """SigLIP's base model. Its peer is the same network in `transformers`."""
  network = vision.ViT(trained_side=side // 16)
  backbone = vision.Backbone(network, _weights(network))
  work = _workload(vision.grid_regions, backbone, side)
  return _beside_transformers(work, "siglip", side) if with_transformers else work


def owl(side: int, with_transformers: bool) -> timing.Workload:
  """OWL-ViT's image tower and heads, with its published weights."""
  work = _workload(vision.Owl.__call__, vision.load_owl(), side)
  return _beside_transformers(work, "owl", side) if with_transformers else work


def _beside_transformers(
  work: timing.Workload, name: str, side: int
) -> timing.Workload:
  pool = futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
  device = "cpu" if jax.default_backend() == "cpu" else "cuda"

  def theirs() -> tuple[float, None]:
    return pool.submit(
      torch_vision.seconds, name, side, work.items, device
    ).result(), None

  return dataclasses.replace(work, peer=theirs)


def detections(side: int, count: int) -> timing.Workload:
  network = vision.Detr(vision.ResNet(), _COCO_CLASSES)
  detect = functools.partial(vision.detect, network, count)
  return _workload(detect, _weights(network), side)


def _weights(network: Any) -> Any:
  rng, pixels = np.random.default_rng(0), np.zeros((1, 32, 32, 3), np.float32)
  shapes = jax.eval_shape(network.init, jax.random.key(0), pixels)["params"]
  return jax.tree.map(lambda x: 0.02 * rng.standard_normal(x.shape, np.float32), shapes)


def _workload(function: Any, weights: Any, side: int) -> timing.Workload:
  extract, device = vision.PerImage(function, weights), jax.devices()[0]
  one = np.zeros((side, side, 3), np.uint8)
  memory = (device.memory_stats() or {}).get("bytes_limit")
  images = extract.images_per_device(one, memory) * _BATCHES
  pixels = np.random.default_rng(0).integers(0, 256, (images, *one.shape), np.uint8)

  def describe(_: Any) -> dict[str, Any]:
    return {
      "gflop": images * flops.count(function, weights, one) / 1e9,
      "peak_mb": timing.memory_mb(extract.trace(one, device, memory)),
    }

  return timing.Workload(lambda: list(extract(pixels)), images, describe)
