"""The interface of whatever turns photographs into records: regions or graphs."""

import abc
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from PIL import Image

from sgcap_jax._errors import UserError
from sgcap_jax._pytrees import PyTree
from sgcap_jax.data._records import Record


class Extractor(abc.ABC):
  kind = "regions"  # of its records; or `detections`, or `graphs`
  settings: dict[str, Any]  # with a photograph, these decide its record
  side: int  # no side of its networks' input is longer

  @abc.abstractmethod
  def resize(self, image: Image.Image) -> PyTree:
    """The pixels that the networks take. It may be called from several threads."""

  @abc.abstractmethod
  def __call__(self, inputs: Iterable[PyTree]) -> Iterator[Record]:
    """A record for each input."""


def region_record(
  key: str, features: np.ndarray, boxes: np.ndarray, mask: np.ndarray, whole: np.ndarray
) -> Record:
  """Regions as they are stored. `key` is the setting that names their network."""
  if not all(np.all(np.abs(x) < np.finfo(np.float16).max) for x in (features, whole)):
    raise UserError(f"The network in {key} gives features that are not finite.")
  return {
    "features": features[mask].astype(np.float16),
    "boxes": boxes[mask],
    "whole": whole.astype(np.float16),
  }
