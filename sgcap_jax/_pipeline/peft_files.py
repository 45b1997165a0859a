"""Writes a pretrained captioner's adapter in PEFT's format, for `transformers`."""

import re

import numpy as np
import safetensors.numpy
from etils.epath import Path
from ml_collections import ConfigDict

from sgcap_jax._pytrees import Params
from sgcap_jax._runtime import storage
from sgcap_jax.models._llama import TORCH_PREFIX

FOLDER = "peft"
FILES = f"{FOLDER}/adapter_config.json", f"{FOLDER}/adapter_model.safetensors"


def write(config: ConfigDict, adapter: Params, out: Path) -> None:
  """Writes `FILES` into `out`. `config` is that of the export."""
  base, _, commit = config.regions.backbone.partition("@")
  # The tower has layers of the same names, so the pattern gives their whole paths.
  matrices = "|".join(map(re.escape, sorted(adapter)))
  settings = {
    "peft_type": "LORA",
    "base_model_name_or_path": base,
    "revision": commit or None,
    "r": config.model.rank,
    "lora_alpha": config.model.alpha,
    "lora_dropout": 0.0,
    "bias": "none",
    "target_modules": rf"{re.escape(TORCH_PREFIX)}\.layers\.\d+\.({matrices})",
    "inference_mode": True,
  }
  tensors = {
    f"base_model.model.{TORCH_PREFIX}.layers.{i}.{name}.lora_{side.upper()}.weight": (
      np.ascontiguousarray(matrix.T)
    )
    for name, sides in adapter.items()
    for side, matrices_by_layer in sides.items()
    for i, matrix in enumerate(matrices_by_layer)
  }
  storage.write_json(out / FILES[0], settings)
  storage.write_bytes(out / FILES[1], safetensors.numpy.save(tensors, {"format": "pt"}))
