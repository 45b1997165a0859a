"""A small DETR with random weights, in the files of the published one."""

import numpy as np
import runs
import safetensors.numpy

NAMES = ["N/A", "Red Circle", "blue square", "kite", "zebra"]


def write(folder, seed=0, **changes):
  rng, tensors = np.random.default_rng(seed), {}

  def add(name, *shape, bias=True):
    scale = (2 / np.prod(shape[1:])) ** 0.5
    weights = rng.normal(0, scale, shape) if len(shape) > 1 else np.ones(shape)
    tensors[f"{name}.weight"] = weights.astype("f")
    if bias:
      tensors[f"{name}.bias"] = np.zeros(shape[0], "f")

  def conv(name, norm, outputs, inputs, size):
    name, norm = (f"model.backbone.conv_encoder.model.{x}" for x in (name, norm))
    add(name, outputs, inputs, size, size, bias=False)
    add(norm, outputs)
    tensors[f"{norm}.running_mean"] = np.zeros(outputs, "f")
    tensors[f"{norm}.running_var"] = np.full(outputs, 2, "f")

  conv("conv1", "bn1", 64, 3, 7)
  for stage, width in enumerate((64, 128, 256, 512), 1):
    block, inputs = f"layer{stage}.0", max(64, width // 2)
    conv(f"{block}.conv1", f"{block}.bn1", width, inputs, 3)
    conv(f"{block}.conv2", f"{block}.bn2", width, width, 3)
    if stage > 1:
      conv(f"{block}.downsample.0", f"{block}.downsample.1", width, inputs, 1)
  add("model.input_projection", 16, 512, 1, 1)
  tensors["model.query_position_embeddings.weight"] = rng.normal(0, 4, (12, 16)).astype(
    "f"
  )
  for part, kinds in {"encoder": ["self"], "decoder": ["self", "encoder"]}.items():
    layer = f"model.{part}.layers.0"
    for kind in kinds:
      add(f"{layer}.{kind}_attn_layer_norm", 16)
      for role in ("q", "k", "v", "out"):
        add(f"{layer}.{kind}_attn.{role}_proj", 16, 16)
    add(f"{layer}.fc1", 8, 16)
    add(f"{layer}.fc2", 16, 8)
    add(f"{layer}.final_layer_norm", 16)
  add("model.decoder.layernorm", 16)
  add("class_labels_classifier", len(NAMES) + 1, 16)
  for layer, width in enumerate((16, 16, 4)):
    add(f"bbox_predictor.layers.{layer}", width, 16)

  settings = dict(num_queries=12, d_model=16, id2label=dict(enumerate(NAMES)))
  for part in ("encoder", "decoder"):
    settings |= {
      f"{part}_attention_heads": 2,
      f"{part}_ffn_dim": 8,
      f"{part}_layers": 1,
    }
  runs.write(folder / "config.json", settings | changes)
  safetensors.numpy.save_file(tensors, folder / "model.safetensors")
  return folder
