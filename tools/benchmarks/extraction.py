"""From pixels to regions, in float32. Random weights spare a download."""

import functools
from typing import Any

import jax
import numpy as np

from benchmarks import flops, timing
from sgcap_jax._pipeline.vision import detector, per_image, regions
from sgcap_jax.models._vision import backbones, detr, resnet

_COCO_CLASSES = 91


def grid(side: int) -> timing.Workload:
  network = resnet.ResNet()
  return _workload(regions.grid, backbones.Backbone(network, _weights(network)), side)


def detections(side: int, count: int) -> timing.Workload:
  network = detr.Detr(resnet.ResNet(), _COCO_CLASSES)
  detect = functools.partial(detector.detect, network, count)
  return _workload(detect, _weights(network), side)


def _weights(network: Any) -> Any:
  rng, pixels = np.random.default_rng(0), np.zeros((1, 32, 32, 3), np.float32)
  shapes = jax.eval_shape(network.init, jax.random.key(0), pixels)["params"]
  return jax.tree.map(lambda x: 0.02 * rng.standard_normal(x.shape, np.float32), shapes)


def _workload(function: Any, weights: Any, side: int) -> timing.Workload:
  shape = (per_image._per_device(), side, side, 3)
  pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
  extract = per_image.PerImage(function, weights)

  def describe(_: Any) -> dict[str, Any]:
    return {
      "gflop": len(pixels) * flops.count(function, weights, pixels[0]) / 1e9,
      "peak_mb": timing.memory_mb(*extract._on(1), pixels),
    }

  return timing.Workload(lambda: extract(list(pixels)), len(pixels), describe)
