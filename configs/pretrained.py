"""The pretrained captioner on your own photographs, which needs only `data.root`.

The folder holds them and a table such as captions.csv, with the columns file_name and
caption. `docs/pretrained.md` has the rest.
"""

from ml_collections import ConfigDict

from sgcap_jax import defaults


def get_config() -> ConfigDict:
  config = defaults.pretrained()
  config.data.source = "custom"
  config.evaluate.show = 3
  return config
