"""Reads the charts that the package draws as SVG."""

import re
from xml.etree import ElementTree

import numpy as np


def vertices(svg, name):
  """Returns the [N, 2] places in the picture of a chart's line."""
  path = ElementTree.fromstring(svg).find(f".//*[@id='{name}']/{{*}}path")
  return np.array(re.findall(r"[ML] (\S+) (\S+)", path.get("d")), float)
