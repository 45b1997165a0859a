"""The base class for extracting regions or a scene graph from a photograph."""

import abc
import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image

from sgcap_jax._pytrees import PyTree
from sgcap_jax.data._records import Record
from sgcap_jax.vision import PerImage


class Inputs(NamedTuple):
  """The inputs that a `Source` receives for one image."""

  pixels: PyTree  # the result of the source's `resize`
  # What an earlier step computed for this image, such as the detected objects that a
  # scene graph is built from. It is None if the source needs only the pixels.
  record: Record | None
  whole: np.ndarray | None = None  # the image's vector, from the source's `context`


class Source(abc.ABC):
  """Computes a record (a dict of regions or of a scene graph) for each photograph.

  `prepare` caches the records, and `caption` uses them directly. The constructor loads
  no weights, so that a model card can cheaply list the networks that a source runs.

  Attributes:
    kind: what its records hold: `regions`, `detections` or `graphs`.
    side: the longest side, in pixels, of the image that it reads; 0 if it reads none.
    reads: another source whose output this source takes as input, such as the object
      detector that a scene graph is built from; None if it needs only the pixels.
    context: a source of regions whose vector for the whole image it takes too, if any.
    program: the name of its compiled `network` in `experiment.programs`, if it has one.
    has_boxes: whether the objects of its graphs have real boxes.
    is_per_photo: whether each record depends only on its own photograph.
  """

  kind = "regions"
  side = 0
  reads: "Source | None" = None
  context: "Source | None" = None
  program: str | None = None
  has_boxes = True
  is_per_photo = True

  @property
  @abc.abstractmethod
  def settings(self) -> Record:
    """The settings and weights that determine this source's output.

    Their hash names the cache that holds the output.
    """

  @abc.abstractmethod
  def __call__(self, images: Iterable[Inputs]) -> Iterator[Record]:
    """Yields a dict of regions or of a scene graph for each image, in order."""

  @functools.cached_property
  def network(self) -> PerImage:
    """The compiled per-image function. Only sources that set `program` have one."""
    raise NotImplementedError

  def resize(self, image: Image.Image) -> PyTree:
    """Returns the pixels that the source reads. Several threads may call it at once."""
    return None

  def pretrained(self) -> dict[str, str]:
    """Returns the names of the pretrained networks this source runs, by config key."""
    return {}

  def notes(self) -> list[str]:
    """Returns caveats about this source, to report alongside evaluation scores."""
    return []

  def check(self) -> None:  # noqa: B027
    """Raises on invalid settings. Checks that need a trained parser are left out."""

  def example_input(self) -> PyTree:
    """Returns a dummy input of the right shapes for tracing `network`."""
    return self.resize(Image.new("RGB", (640, 480)))
