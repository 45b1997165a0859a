"""A row of Li and Jiang's (2019) tables: `configs/li2019.py:ROW[,DATA]`.

DATA is `coco` or `vg-coco`. `docs/papers.md` lists the rows, and the files they need.
"""

from ml_collections import ConfigDict

from sgcap_jax import defaults


def get_config(choice: str = "obj+rel-a") -> ConfigDict:
  return defaults.li2019(*choice.split(",", 1))
