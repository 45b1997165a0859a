"""Trains and scores a scene-graph parser: `configs/parser.py:PRESET[,MODEL]`.

PRESET is `labels` (or `vrd`, where it was tuned), `detector`, `full`, `small` or
`scenes`. MODEL is `fusion`, the default of `detector` and `small`; `message_passing`,
the others'; `factorizable` or `frequency`. `docs/parsers.md` explains them.
"""

from ml_collections import ConfigDict

from sgcap_jax import defaults


def get_config(choice: str = "labels") -> ConfigDict:
  preset, _, model = choice.partition(",")
  preset = "labels" if preset == "vrd" else preset
  return defaults.parsing(preset, model or None)
