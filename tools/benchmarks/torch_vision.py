"""Times vision networks in `transformers`, in a process without JAX."""

import functools
import time
from collections.abc import Callable
from typing import Any


@functools.cache
def _siglip(side: int, device: str) -> Callable[[Any], Any]:
  import transformers

  config = transformers.SiglipVisionConfig(image_size=side)
  model = transformers.SiglipVisionModel(config).eval().to(device)
  return lambda pixels: model(pixels).last_hidden_state


@functools.cache
def _owl(side: int, device: str) -> Callable[[Any], Any]:
  """The image tower and both heads. The text tower is left out, as it is in ours."""
  import transformers

  config = transformers.OwlViTConfig(vision_config={"image_size": side})
  model = transformers.OwlViTForObjectDetection(config).eval().to(device)

  def detect(pixels: Any) -> Any:
    feature_map = model.image_embedder(pixels)[0]
    tokens = feature_map.flatten(1, 2)
    model.class_predictor(tokens)
    return model.box_predictor(tokens, feature_map)

  return detect


def seconds(name: str, side: int, images: int, device: str) -> float:
  """Times one batch of `siglip` or `owl`, with random weights and no preprocessing."""
  import torch

  network = {"siglip": _siglip, "owl": _owl}[name](side, device)
  pixels = torch.rand(images, 3, side, side)
  with torch.inference_mode():
    start = time.perf_counter()
    network(pixels.to(device)).cpu()
    return time.perf_counter() - start
