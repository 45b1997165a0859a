"""What the readers of region features have in common."""

import abc
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from etils.epath import Path

from sgcap_jax._data.flaws import Flaws


class Regions(NamedTuple):
  features: np.ndarray  # [R, D]
  pixels: np.ndarray | None  # [R, 4] left, top, right and bottom
  size: list[float] | None = None  # the image's width and height


class RegionFiles(abc.ABC):
  """Files of features. A `place` in them is a JSON value that finds one image."""

  has_boxes = True
  has_sizes = False

  @abc.abstractmethod
  def paths(self) -> list[Path]: ...

  @abc.abstractmethod
  def places(self, flaws: Flaws) -> Iterator[tuple[str, Any]]:
    """What each image is called, and its place."""

  @abc.abstractmethod
  def where(self, place: Any) -> str:
    """For messages."""

  @abc.abstractmethod
  def shape(self, place: Any) -> tuple[int, int]:
    """Of its features, within the limits, without reading them."""

  @abc.abstractmethod
  def load(self, place: Any) -> Regions: ...
