"""Seeded random weights in PyTorch's layouts, and inputs, made with NumPy alone.

`make_references.py` runs the original libraries on them, and stores samples of their
outputs in `references.json`. After a change here, run it again.
"""

import json
import zlib
from pathlib import Path

import numpy as np
import safetensors.numpy

REFERENCES = Path(__file__).with_name("references.json")
RESNETS = {"resnet18": ((2, 2, 2, 2), False), "resnet50": ((3, 4, 6, 3), True)}
DETR = dict(num_queries=12, d_model=32, id2label=dict(enumerate("abcde")))
for _part, _layers in (("encoder", 2), ("decoder", 3)):
  DETR |= {f"{_part}_layers": _layers, f"{_part}_ffn_dim": 24}
  DETR |= {f"{_part}_attention_heads": 4}
VITS = ("siglip", "clip", "dinov2", "vit")
VIT = dict(hidden_size=24, num_hidden_layers=2, num_attention_heads=3)
VIT |= dict(intermediate_size=96, patch_size=16, image_size=64)
OWL_TEXT = dict(hidden_size=16, num_hidden_layers=2, num_attention_heads=2)
OWL_TEXT |= dict(intermediate_size=32, max_position_embeddings=16)
OWL_TEXTS = ["a photo of a dog", "Two dogs' 12 cafés!", "", "the " * 30]
_PERIOD = 100_003  # A prime. Longer tensors repeat, since fc6 would take seconds.


def _random(name):
  """Unlike a `Generator`'s, these streams are the same in every version of NumPy."""
  return np.random.RandomState(zlib.crc32(name.encode()))


def sample(array):
  """The same 64 elements of any array of this shape."""
  flat = np.asarray(array).ravel()
  return flat[_random("sample").permutation(len(flat))[:64]]


def pixels(height, width):
  """[1, height, width, 3] bytes: noise on coloured blocks, so that places differ."""
  rng = _random("pixels")
  blocks = rng.randint(0, 192, (1, 8, 8, 3))
  rows, columns = (np.arange(side) * 8 // side for side in (height, width))
  noise = rng.randint(0, 64, (1, height, width, 3))
  return (blocks[:, rows][:, :, columns] + noise).astype(np.uint8)


def boxes_on_a_map():
  """A [9, 13, 5] map, 60 boxes and their scores."""
  rng = _random("boxes")
  boxes = np.sort(rng.rand(60, 2, 2), axis=1).reshape(-1, 4)
  return [x.astype(np.float32) for x in (rng.randn(9, 13, 5), boxes, rng.rand(60))]


def _draw(name, shape, mean, deviation):
  values = _random(name).normal(mean, deviation, min(np.prod(shape), _PERIOD))
  return {name: np.resize(values.astype(np.float32), shape)}


def _layer(name, *shape, bias=True):
  weight = _draw(f"{name}.weight", shape, 0, (2 / np.prod(shape[1:])) ** 0.5)
  return weight | (_draw(f"{name}.bias", shape[:1], 0, 0.1) if bias else {})


def _norm(name, width, scale=1.0):
  weight = _draw(f"{name}.weight", (width,), scale, 0.1)
  return weight | _draw(f"{name}.bias", (width,), 0, 0.1)


def resnet(depths, bottleneck):
  """Without the classifier."""
  tensors = {}

  def add(conv, norm, outputs, inputs, size):
    tensors.update(_layer(conv, outputs, inputs, size, size, bias=False))
    tensors.update(_norm(norm, outputs, scale=0.7))
    tensors.update(_draw(f"{norm}.running_mean", (outputs,), 0, 0.1))
    tensors.update(_draw(f"{norm}.running_var", (outputs,), 1, 0.1))

  add("conv1", "bn1", 64, 3, 7)
  inputs = 64
  for stage, depth in enumerate(depths):
    width = 64 * 2**stage
    plan = [(width, 1), (width, 3), (4 * width, 1)] if bottleneck else [(width, 3)] * 2
    for block in range(depth):
      name, first = f"layer{stage + 1}.{block}", inputs
      for number, (outputs, size) in enumerate(plan, 1):
        add(f"{name}.conv{number}", f"{name}.bn{number}", outputs, inputs, size)
        inputs = outputs
      if first != inputs:
        add(f"{name}.downsample.0", f"{name}.downsample.1", inputs, first, 1)
  return tensors


def random_tensors():
  """A shallow ResNet-50, which has no stored reference."""
  rng, tensors = np.random.default_rng(0), {}

  def add(conv, norm, outputs, inputs, size):
    kernel = rng.standard_normal((outputs, inputs, size, size), np.float32)
    tensors[f"{conv}.weight"] = kernel / np.float32(size * inputs**0.5)
    for name in ("weight", "bias", "running_mean", "running_var"):
      tensors[f"{norm}.{name}"] = rng.random(outputs, np.float32) + 0.5

  add("conv1", "bn1", 64, 3, 7)
  inputs = 64
  for block in ("layer1.0", "layer1.1", "layer2.0", "layer3.0", "layer4.0"):
    width = 32 * 2 ** int(block[5])
    add(f"{block}.conv1", f"{block}.bn1", width, inputs, 1)
    add(f"{block}.conv2", f"{block}.bn2", width, width, 3)
    add(f"{block}.conv3", f"{block}.bn3", 4 * width, width, 1)
    if block.endswith("0"):
      add(f"{block}.downsample.0", f"{block}.downsample.1", 4 * width, inputs, 1)
    inputs = 4 * width
  return tensors


def vgg16():
  """In torchvision's layout, up to fc7."""
  tensors, place, inputs = {}, 0, 3
  for width, depth in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
    for _ in range(depth):
      tensors |= _layer(f"features.{place}", width, inputs, 3, 3)
      place, inputs = place + 2, width
    place += 1
  tensors |= _layer("classifier.0", 4096, 512 * 7 * 7)
  return tensors | _layer("classifier.3", 4096, 4096)


def as_timm(vgg):
  """The same VGG-16 in timm's layout, where fc6 and fc7 are convolutions."""
  tensors = {name: x for name, x in vgg.items() if name.startswith("features")}
  for old, new, side in (("classifier.0", "fc1", 7), ("classifier.3", "fc2", 1)):
    weight = vgg[f"{old}.weight"].reshape(4096, -1, side, side)
    tensors[f"pre_logits.{new}.weight"] = weight
    tensors[f"pre_logits.{new}.bias"] = vgg[f"{old}.bias"]
  return tensors


def write_vit(folder, kind):
  """A small ViT of one of the `VITS`, in the files and the names of published ones."""
  width, tensors, is_clip_like = VIT["hidden_size"], {}, kind in ("siglip", "clip")
  if is_clip_like:
    blocks, norms, mlp = (
      "layers",
      ("layer_norm1", "layer_norm2"),
      ("mlp.fc1", "mlp.fc2"),
    )
    attention = [f"self_attn.{role}_proj" for role in ("q", "k", "v", "out")]
    is_clip = kind == "clip"
    tensors |= _layer("embeddings.patch_embedding", width, 3, 16, 16, bias=not is_clip)
    tensors |= _draw(
      "embeddings.position_embedding.weight", (16 + is_clip, width), 0, 1
    )
    tensors |= _norm("post_layernorm", width)
  else:
    blocks, norms, mlp = "layer", ("norm1", "norm2"), ("mlp.fc1", "mlp.fc2")
    attention = [f"attention.attention.{role}" for role in ("query", "key", "value")]
    attention.append("attention.output.dense")
    tensors |= _layer("embeddings.patch_embeddings.projection", width, 3, 16, 16)
    tensors |= _draw("embeddings.position_embeddings", (1, 17, width), 0, 1)
    tensors |= _draw("embeddings.cls_token", (1, 1, width), 0, 1)
    tensors |= _norm("layernorm", width)
  if kind == "siglip":
    tensors |= _draw("head.probe", (1, 1, width), 0, 1) | _norm("head.layernorm", width)
    tensors |= _draw("head.attention.in_proj_weight", (3 * width, width), 0, 0.3)
    tensors |= _draw("head.attention.in_proj_bias", (3 * width,), 0, 0.3)
    tensors |= _layer("head.attention.out_proj", width, width)
    tensors |= _layer("head.mlp.fc1", 96, width) | _layer("head.mlp.fc2", width, 96)
  elif kind == "clip":
    tensors |= _draw("embeddings.class_embedding", (width,), 0, 1)
    tensors |= _norm("pre_layrnorm", width)
  elif kind == "dinov2":
    tensors |= _draw("embeddings.mask_token", (1, width), 0, 1)
  else:
    norms = "layernorm_before", "layernorm_after"
    mlp = "intermediate.dense", "output.dense"
  for number in range(VIT["num_hidden_layers"]):
    block = f"encoder.{blocks}.{number}"
    for name in attention:
      tensors |= _layer(f"{block}.{name}", width, width)
    for place, name in enumerate(norms, 1):
      tensors |= _norm(f"{block}.{name}", width)
      if kind == "dinov2":
        tensors |= _draw(f"{block}.layer_scale{place}.lambda1", (width,), 0.5, 0.2)
    tensors |= _layer(f"{block}.{mlp[0]}", 96, width)
    tensors |= _layer(f"{block}.{mlp[1]}", width, 96)
  prefix = "vision_model." if is_clip_like else "vit." if kind == "vit" else ""
  named = {prefix + name: x for name, x in tensors.items()}
  safetensors.numpy.save_file(named, folder / "model.safetensors", {"format": "pt"})
  config = {"model_type": kind} | ({"vision_config": VIT} if is_clip_like else VIT)
  (folder / "config.json").write_text(json.dumps(config))
  if kind == "siglip":
    (folder / "preprocessor_config.json").write_text(json.dumps({"resample": 3}))
  if kind == "vit":  # The others have their family's.
    own = {"image_mean": [0.2, 0.4, 0.6], "image_std": [0.3, 0.2, 0.1]}
    (folder / "preprocessor_config.json").write_text(json.dumps(own))
  return folder


def write_detr(folder):
  """A small DETR on ResNet-18, in the files of the published one."""
  width, backbone = DETR["d_model"], resnet(*RESNETS["resnet18"])
  tensors = {f"model.backbone.conv_encoder.model.{k}": x for k, x in backbone.items()}
  tensors |= _layer("model.input_projection", width, 512, 1, 1)
  queries = DETR["num_queries"], width
  tensors |= _draw("model.query_position_embeddings.weight", queries, 0, 1)
  for part, kinds in {"encoder": ["self"], "decoder": ["self", "encoder"]}.items():
    for number in range(DETR[f"{part}_layers"]):
      name, inner = f"model.{part}.layers.{number}", DETR[f"{part}_ffn_dim"]
      for kind in kinds:
        tensors |= _norm(f"{name}.{kind}_attn_layer_norm", width)
        for role in ("q", "k", "v", "out"):
          tensors |= _layer(f"{name}.{kind}_attn.{role}_proj", width, width)
      tensors |= _layer(f"{name}.fc1", inner, width)
      tensors |= _layer(f"{name}.fc2", width, inner)
      tensors |= _norm(f"{name}.final_layer_norm", width)
  tensors |= _norm("model.decoder.layernorm", width)
  tensors |= _layer("class_labels_classifier", len(DETR["id2label"]) + 1, width)
  for number, outputs in enumerate((width, width, 4)):
    tensors |= _layer(f"bbox_predictor.layers.{number}", outputs, width)
  (folder / "config.json").write_text(json.dumps(DETR))
  safetensors.numpy.save_file(tensors, folder / "model.safetensors")
  return folder


def write_owl(folder):
  """A small OWL-ViT, in the files of the published one. Its tokens are mostly bytes."""
  folder.mkdir(parents=True, exist_ok=True)
  printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
  letters = [*map(chr, printable), *(chr(256 + i) for i in range(256 - len(printable)))]
  merges = ["d o", "do g</w>", "t h", "th e</w>", "o f</w>", "p h", "o t", "ph ot"]
  tokens = [
    *letters,
    *(f"{x}</w>" for x in letters),
    *(x.replace(" ", "") for x in merges),
  ]
  tokens += ["<|startoftext|>", "<|endoftext|>"]
  (folder / "vocab.json").write_text(json.dumps({x: i for i, x in enumerate(tokens)}))
  (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *merges, ""]))

  width, narrow, tensors = VIT["hidden_size"], OWL_TEXT["hidden_size"], {}
  for tower, sizes in (("vision", VIT), ("text", OWL_TEXT)):
    outer, inner = sizes["hidden_size"], sizes["intermediate_size"]
    for number in range(sizes["num_hidden_layers"]):
      block = f"owlvit.{tower}_model.encoder.layers.{number}"
      for role in ("q", "k", "v", "out"):
        tensors |= _layer(f"{block}.self_attn.{role}_proj", outer, outer)
      tensors |= _norm(f"{block}.layer_norm1", outer) | _norm(
        f"{block}.layer_norm2", outer
      )
      tensors |= _layer(f"{block}.mlp.fc1", inner, outer)
      tensors |= _layer(f"{block}.mlp.fc2", outer, inner)
  image, text = "owlvit.vision_model", "owlvit.text_model"
  tensors |= _layer(f"{image}.embeddings.patch_embedding", width, 3, 16, 16, bias=False)
  tensors |= _draw(f"{image}.embeddings.position_embedding.weight", (17, width), 0, 1)
  tensors |= _draw(f"{image}.embeddings.class_embedding", (width,), 0, 1)
  for name in (f"{image}.pre_layernorm", f"{image}.post_layernorm", "layer_norm"):
    tensors |= _norm(name, width)
  tensors |= _draw(
    f"{text}.embeddings.token_embedding.weight", (len(tokens), narrow), 0, 1
  )
  tensors |= _draw(f"{text}.embeddings.position_embedding.weight", (16, narrow), 0, 1)
  tensors |= _norm(f"{text}.final_layer_norm", narrow)
  tensors |= _layer("owlvit.text_projection", narrow, narrow, bias=False)
  tensors |= _layer("owlvit.visual_projection", narrow, width, bias=False)
  tensors["owlvit.logit_scale"] = np.ones((), np.float32)
  heads = {"box_head.dense0": width, "box_head.dense1": width, "box_head.dense2": 4}
  heads |= {"class_head.dense0": narrow, "class_head.logit_shift": 1}
  for name, outputs in (heads | {"class_head.logit_scale": 1}).items():
    tensors |= _layer(name, outputs, width)
  safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
  config = dict(model_type="owlvit", projection_dim=narrow, vision_config=VIT)
  config["text_config"] = OWL_TEXT | {"vocab_size": len(tokens)}
  (folder / "config.json").write_text(json.dumps(config))
  (folder / "preprocessor_config.json").write_text(json.dumps({"resample": 3}))
  return folder
