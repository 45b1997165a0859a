"""The interface of whatever makes the regions or the graph of a photograph."""

import abc
import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from PIL import Image

from sgcap_jax._pytrees import PyTree
from sgcap_jax.data._records import Record
from sgcap_jax.vision import PerImage


class Inputs(NamedTuple):
  """What a source is given of one image."""

  pixels: PyTree  # the result of the source's `resize`
  record: Record | None  # the image's record from the source that this one `reads`


class Source(abc.ABC):
  """Makes a record for each photograph: `prepare` stores it, and `caption` uses it.

  Building a source loads no weights, so that a model card can ask it what it runs.

  Attributes:
    kind: what its records hold: `regions`, `detections` or `graphs`.
    side: the longest side, in pixels, of the image that it reads; 0 if it reads none.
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
    """The settings and weights that decide its records. Their hash names its store."""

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

  def example_input(self) -> PyTree:
    """Returns an input with the shapes that its `network` takes, to trace that with."""
    return self.resize(Image.new("RGB", (640, 480)))
