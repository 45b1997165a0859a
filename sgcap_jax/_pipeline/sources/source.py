"""The interface of whatever makes the regions or the graph of a photograph."""

import abc
import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax
import numpy as np
from PIL import Image

from sgcap_jax._errors import UserError
from sgcap_jax._pytrees import PyTree
from sgcap_jax.data._records import Record
from sgcap_jax.vision import PerImage


class Inputs(NamedTuple):
  """What a source is given of one image."""

  pixels: PyTree  # from its `resize`; None if it reads no pixels
  record: Record | None  # made by the source that it `reads`


class Source(abc.ABC):
  """Makes a record for each photograph: `prepare` stores it, and `caption` uses it.

  Building a source loads no weights, so that a model card can ask it what it runs.

  Attributes:
    kind: of its records: `regions`, `detections` or `graphs`.
    side: no side of the image that it reads is longer. It is 0 if it reads no pixels.
    reads: another source, whose record of the same photograph it is given.
    program: the name of its compiled `network` in `experiment.programs`, if it has one.
    has_boxes: whether the objects of its graphs have real boxes.
    is_per_photo: whether a record depends on no other image, so that a store may be
      filled from the photographs alone.
  """

  kind = "regions"
  side = 0
  reads: "Source | None" = None
  program: str | None = None
  has_boxes = True
  is_per_photo = True

  @property
  @abc.abstractmethod
  def settings(self) -> Record:
    """All that decides a record beside the photograph. It names the source's store."""

  @abc.abstractmethod
  def __call__(self, images: Iterable[Inputs]) -> Iterator[Record]:
    """Yields a record for each image, in order."""

  @functools.cached_property
  def network(self) -> PerImage:
    """The compiled function of one image, if the source has a `program`."""
    raise NotImplementedError

  def resize(self, image: Image.Image) -> PyTree:
    """Returns the pixels that the source reads. Several threads may call it at once."""
    return None

  def pretrained(self) -> dict[str, str]:
    """Returns the names of the pretrained networks that it runs, by config key."""
    return {}

  def notes(self) -> list[str]:
    """Returns what a reader of the scores should know about this source."""
    return []

  def check(self) -> None:  # noqa: B027
    """Raises for mistakes in the settings that can be found without a parser."""

  def trace(self, device: jax.Device, memory: int | None) -> jax.stages.Traced:
    """Traces its `network` for a device with so many bytes of memory."""
    return self.network.trace(self.resize(Image.new("RGB", (640, 480))), device, memory)


def region_record(
  key: str, features: np.ndarray, boxes: np.ndarray, mask: np.ndarray, whole: np.ndarray
) -> Record:
  """Returns regions as they are stored. `key` is the setting that names the network."""
  if not all(np.all(np.abs(x) < np.finfo(np.float16).max) for x in (features, whole)):
    raise UserError(f"The network in {key} gives features that are not finite.")
  return {
    "features": features[mask].astype(np.float16),
    "boxes": boxes[mask],
    "whole": whole.astype(np.float16),
  }
