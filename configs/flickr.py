"""The combined captioner on Flickr8k or Flickr30k. `:small` is sized for a laptop."""

import pathlib
import runpy

from ml_collections import ConfigDict


def get_config(preset: str = "full") -> ConfigDict:
  coco = runpy.run_path(str(pathlib.Path(__file__).with_name("coco.py")))
  config = coco["get_config"](preset)
  config.data.update(source="flickr", max_length=None)
  config.decode.max_length = None
  return config
