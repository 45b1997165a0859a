"""A small SmolVLM with random weights, in the files of the published one.

It imports nothing of sgcap_jax. After a change here, run `make_references.py` again.
"""

import itertools
import json

import numpy as np
import safetensors.numpy
import tokenizers
from PIL import Image
from random_networks import VIT, _draw, _layer, _norm, pixels

TEXT = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=2, head_dim=8)
TEXT |= dict(num_attention_heads=4, num_key_value_heads=2, model_type="llama")
TEXT |= dict(rope_theta=1000, rms_norm_eps=1e-5, vocab_size=384, pad_token_id=2)
MATRICES = {
  **{f"self_attn.{x}_proj": (32, 32) for x in "qo"},
  **{f"self_attn.{x}_proj": (16, 32) for x in "kv"},
  **{f"mlp.{x}_proj": (48, 32) for x in ("gate", "up")},
  "mlp.down_proj": (32, 48),
}
RANK, ALPHA = 2, 6
INSTRUCTION = "Write a short caption."
# The texts that follow the image in the user's turn, and the model's answers.
TURNS = (
  (INSTRUCTION, "A red disc lies on paper."),
  (INSTRUCTION, "Zwölf!"),
  (f"{INSTRUCTION} Mention: disc on paper.", "A disc."),
)
_WORDS = """A red green blue yellow disc lies on paper table a short caption Mention
  Scene Describe this image in one sentence"""
_SPECIAL = (
  *("<|im_start|>", "<fake_token_around_image>", "<global-img>", "<image>"),
  "<end_of_utterance>",
)


def photograph():
  return Image.fromarray(pixels(45, 70)[0])


def tokenizer():
  """Its tokens are bytes, the beginnings of a few words, and the special ones."""
  byte_level = tokenizers.pre_tokenizers.ByteLevel
  words = [f"Ġ{x}" for x in _WORDS.split()] + ["User", "Assistant", "Write"]
  merges = list(dict.fromkeys((x[:i], x[i]) for x in words for i in range(1, len(x))))
  tokens = [*sorted(byte_level.alphabet()), *map("".join, merges)]
  code = tokenizers.Tokenizer(
    tokenizers.models.BPE(dict(zip(tokens, itertools.count())), merges)
  )
  code.pre_tokenizer = byte_level(add_prefix_space=False)
  code.decoder = tokenizers.decoders.ByteLevel()
  code.add_special_tokens(list(_SPECIAL))
  assert code.get_vocab_size() <= TEXT["vocab_size"]
  return code


def write(folder):
  folder.mkdir(parents=True, exist_ok=True)
  tower, wide = "model.vision_model", VIT["hidden_size"]
  tensors = _layer(f"{tower}.embeddings.patch_embedding", wide, 3, 16, 16)
  tensors |= _draw(f"{tower}.embeddings.position_embedding.weight", (16, wide), 0, 1)
  tensors |= _norm(f"{tower}.post_layernorm", wide)
  for number in range(VIT["num_hidden_layers"]):
    block = f"{tower}.encoder.layers.{number}"
    for role in ("q", "k", "v", "out"):
      tensors |= _layer(f"{block}.self_attn.{role}_proj", wide, wide)
    tensors |= _norm(f"{block}.layer_norm1", wide) | _norm(f"{block}.layer_norm2", wide)
    tensors |= _layer(f"{block}.mlp.fc1", 96, wide) | _layer(
      f"{block}.mlp.fc2", wide, 96
    )
  width, size, text = TEXT["hidden_size"], TEXT["vocab_size"], "model.text_model"
  connector = "model.connector.modality_projection.proj"
  tensors |= _layer(connector, width, 4 * wide, bias=False)
  tensors |= _draw(f"{text}.embed_tokens.weight", (size, width), 0, 1)
  tensors |= _draw("lm_head.weight", (size, width), 0, 0.4)
  tensors |= _draw(f"{text}.norm.weight", (width,), 1, 0.1)
  for number in range(TEXT["num_hidden_layers"]):
    for name, shape in MATRICES.items():
      tensors |= _draw(f"{text}.layers.{number}.{name}.weight", shape, 0, 0.15)
    for name in ("input_layernorm", "post_attention_layernorm"):
      tensors |= _draw(f"{text}.layers.{number}.{name}.weight", (width,), 1, 0.1)
  safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})

  (code := tokenizer()).save(str(folder / "tokenizer.json"))
  config = dict(model_type="idefics3", scale_factor=2, tie_word_embeddings=False)
  config |= dict(image_token_id=code.token_to_id("<image>"), pad_token_id=2)
  config |= dict(vision_config=VIT, text_config=TEXT)
  (folder / "config.json").write_text(json.dumps(config))
  preprocessor = dict(image_mean=[0.5] * 3, image_std=[0.5] * 3, resample=1)
  preprocessor |= dict(size={"longest_edge": 100}, max_image_size={"longest_edge": 64})
  (folder / "preprocessor_config.json").write_text(json.dumps(preprocessor))
  return folder


def adapter():
  """A random adapter's tensors, by PEFT's names."""
  tensors = {}
  for number in range(TEXT["num_hidden_layers"]):
    for name, (outputs, inputs) in MATRICES.items():
      path = f"base_model.model.model.text_model.layers.{number}.{name}"
      tensors |= _draw(f"{path}.lora_A.weight", (RANK, inputs), 0, 0.2)
      tensors |= _draw(f"{path}.lora_B.weight", (outputs, RANK), 0, 0.1)
  return tensors


def adapter_params():
  """The same adapter, as our model's parameters."""
  tensors = adapter()

  def stacked(name, side):
    own = (x for path, x in tensors.items() if f"{name}.lora_{side}" in path)
    return np.stack([x.T for x in own])

  return {name: {"a": stacked(name, "A"), "b": stacked(name, "B")} for name in MATRICES}
