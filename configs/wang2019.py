"""A row of Wang, Beck and Cohn's (2019) tables: `configs/wang2019.py:ROW[,DATA]`.

DATA is `coco` or `coco-gt`. `docs/papers.md` lists the rows, and the files they need.
"""

from ml_collections import ConfigDict

from sgcap_jax import defaults


def get_config(choice: str = "i+g") -> ConfigDict:
  return defaults.wang2019(*choice.split(",", 1))
