"""Trains and scores a scene-graph parser: `configs/parser.py:PRESET[,MODEL]`.

PRESET is `labels` (or `vrd`, where it was tuned), `full`, `small` or `scenes`. MODEL
is `fusion`, which is `small`'s default; `message_passing`, which is the others';
`factorizable` or `frequency`. `docs/parsers.md` explains them.
"""

from ml_collections import ConfigDict

from sgcap_jax import defaults


def get_config(choice: str = "labels") -> ConfigDict:
  preset, _, model = choice.partition(",")
  preset = "labels" if preset == "vrd" else preset
  return defaults.parsing(preset, model or None)
