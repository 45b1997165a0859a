"""ResNet against a NumPy transcription that works on PyTorch's tensors."""

import jax
import numpy as np
import pytest
import safetensors.numpy
from numpy.lib.stride_tricks import sliding_window_view
from random_networks import random_tensors

from sgcap_jax import UserError, vision
from sgcap_jax.vision import _backbones


def windows(x, size, stride):
  padded = np.pad(x, [(0, 0)] + [(size // 2, size // 2)] * 2)
  return sliding_window_view(padded, (size, size), (1, 2))[:, ::stride, ::stride]


def features(tensors, pixels):
  def layer(x, conv, norm, stride=1):
    kernel = tensors[f"{conv}.weight"].astype(np.float64)
    y = np.tensordot(
      windows(x, kernel.shape[-1], stride), kernel, ([0, 3, 4], [1, 2, 3])
    )
    y = (y - tensors[f"{norm}.running_mean"]) / np.sqrt(
      tensors[f"{norm}.running_var"] + 1e-5
    )
    return np.moveaxis(y * tensors[f"{norm}.weight"] + tensors[f"{norm}.bias"], -1, 0)

  x = np.moveaxis((pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225], -1, 0)
  x = windows(layer(x, "conv1", "bn1", 2).clip(0), 3, 2).max(axis=(-2, -1))
  for block in sorted({key[:8] for key in tensors if key.startswith("layer")}):
    stride = 2 if block in ("layer2.0", "layer3.0", "layer4.0") else 1
    y = layer(x, f"{block}.conv1", f"{block}.bn1").clip(0)
    y = layer(y, f"{block}.conv2", f"{block}.bn2", stride).clip(0)
    y = layer(y, f"{block}.conv3", f"{block}.bn3")
    if f"{block}.downsample.0.weight" in tensors:
      x = layer(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
    x = (x + y).clip(0)
  return np.moveaxis(x, 0, -1)


def assert_agrees(name):
  backbone, pixels = (
    vision.load_backbone(name),
    np.random.default_rng(0).random((64, 64, 3)),
  )
  expected = features(safetensors.numpy.load_file(_backbones.locate(name)[0]), pixels)
  found = jax.jit(lambda net: net(255 * pixels[None]).last[0])(backbone)
  assert expected.shape == (2, 2, 2048)
  assert expected.max() > 1
  np.testing.assert_allclose(found, expected, atol=1e-4 * expected.max())


def test_random_weights_from_a_folder(tmp_path):
  safetensors.numpy.save_file(random_tensors(), tmp_path / "model.safetensors")
  assert_agrees(str(tmp_path))


def test_the_default_weights(downloads):
  assert_agrees("timm/resnet50.a1_in1k")


def test_other_files_are_refused(tmp_path):
  tensors = {k: v for k, v in random_tensors().items() if "conv3" not in k}
  safetensors.numpy.save_file(tensors, tmp_path / "other")
  (tmp_path / "text").write_text("version https://git-lfs.github.com/spec/v1")
  safetensors.numpy.save_file({"cls_token": np.ones(3)}, tmp_path / "unknown")
  for name in ("other", "text", "unknown"):
    with pytest.raises(UserError, match=r"is not a .*SigLIP, .* ResNet or VGG-16"):
      vision.load_backbone(tmp_path / name)
