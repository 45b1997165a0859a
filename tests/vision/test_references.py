"""Our networks against stored outputs of torchvision and transformers.

This needs no PyTorch. `make_references.py` makes the outputs.
"""

import json

import jax
import numpy as np
import pytest
import random_networks as networks

from sgcap_jax import vision
from sgcap_jax.vision import _backbones

REFERENCES = json.loads(networks.REFERENCES.read_text())


@pytest.fixture(autouse=True)
def _float32():
  with jax.default_matmul_precision("highest"):
    yield


def assert_agrees(name, found):
  expected = np.array(REFERENCES[name]["values"])
  assert list(found.shape) == REFERENCES[name]["shape"]
  assert expected.std() > 0.05
  tolerance = 1e-4 * np.abs(expected).max()
  np.testing.assert_allclose(networks.sample(found), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", networks.RESNETS)
def test_resnets(name):
  backbone = _backbones.from_torch(networks.resnet(*networks.RESNETS[name]))
  maps = jax.jit(vision.Backbone.__call__)(backbone, networks.pixels(64, 90))
  assert_agrees(f"{name}.fine", maps.fine)
  assert_agrees(f"{name}.last", maps.last)


def test_vgg16_in_both_layouts():
  @jax.jit
  def outputs(backbone, pixels):
    maps = backbone(pixels)
    return maps, backbone.describe_whole(jax.tree.map(lambda x: x[0], maps))

  tensors, pixels = networks.vgg16(), networks.pixels(224, 224)
  for layout in (tensors, networks.as_timm(tensors)):
    backbone = _backbones.from_torch(layout)
    maps, fc7 = outputs(backbone, pixels)
    assert_agrees("vgg16.fine", maps.fine)
    assert_agrees("vgg16.last", maps.last)
    assert_agrees("vgg16.fc7", fc7[None])
  features, *_, whole = jax.eval_shape(vision.grid_regions, backbone, pixels[0])
  assert (features.shape, whole.shape) == ((49, 4096), (4096,))


def test_detr(tmp_path):
  module, params = vision.load_detr(networks.write_detr(tmp_path))
  pixels = networks.pixels(96, 150)

  @jax.jit
  def outputs(params, pixels):
    raw = module.apply({"params": params}, pixels / 255)
    return raw, vision.detect(module, 14, params, pixels[0])

  raw, ((features, boxes, mask, _), labels, probs) = jax.device_get(
    outputs(params, pixels)
  )
  assert_agrees("detr.logits", raw.logits)
  assert_agrees("detr.boxes", raw.boxes)
  assert vision.detr_classes(tmp_path) == list("abcde")

  every = np.exp(raw.logits[0]) / np.exp(raw.logits[0]).sum(axis=1, keepdims=True)
  query, label = np.unravel_index(every[:, :-1].argmax(), (12, 5))
  assert (labels[0], probs[0]) == (label, pytest.approx(every[query, label], 1e-4))
  np.testing.assert_allclose(boxes[0], raw.boxes[0, query].clip(0, 1), atol=1e-5)
  assert features.shape == (14, 512) and mask[0] and not mask[12:].any()


@pytest.mark.parametrize("kind", networks.VITS)
def test_vision_transformers(tmp_path, kind):
  backbone = vision.load_backbone(networks.write_vit(tmp_path, kind))
  for height, width in ((64, 64), (96, 48)):
    maps = jax.jit(vision.Backbone.__call__)(backbone, networks.pixels(height, width))
    assert_agrees(f"{kind}.{height}.fine", maps.fine)
    assert_agrees(f"{kind}.{height}.pooled", maps.pooled)


def assert_owl_agrees(name, weights, side):
  boxes = jax.jit(vision.Owl.__call__)(
    vision.load_owl(weights), networks.pixels(side, side)[0]
  )
  assert_agrees(
    f"{name}.logits", boxes.logits(vision.owl_queries(networks.OWL_TEXTS, weights))
  )
  assert_agrees(f"{name}.boxes", boxes.boxes)


@pytest.mark.parametrize("side", [64, 96])
def test_owl_vit(tmp_path, side):
  assert_owl_agrees(f"owl.{side}", networks.write_owl(tmp_path), side)


def test_the_published_owl_vit(downloads):
  assert_owl_agrees("owl.real", "google/owlvit-base-patch32", 768)


def test_roi_align_iou_and_nms():
  features, boxes, scores = networks.boxes_on_a_map()
  assert_agrees("roi_align", jax.jit(lambda: vision.roi_align(features, boxes, 7))())
  assert_agrees("iou", jax.jit(vision.iou)(boxes[:, None], boxes))
  kept, mask = jax.device_get(vision.nms(boxes, scores, 0.3, 60))
  assert_agrees("nms", kept[mask])
