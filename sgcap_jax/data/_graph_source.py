"""The base class that users extend to compute scene graphs with their own code."""

import abc
from typing import ClassVar

from PIL import Image

from sgcap_jax.data._records import Graph


class GraphSource(abc.ABC):
  """Computes a photograph's scene graph. Set `graphs.maker.target` to your subclass.

  The other keys of `graphs.maker` are passed to `__init__`. The class is only
  constructed if some photograph has no cached graph yet.

  Attributes:
    side: a photograph's longer side is first shrunk to at most this many pixels.
    has_boxes: False if the graphs have no real boxes. Boxes are then not shown.

  Example:
    class Sky(data.GraphSource):
      has_boxes = False

      def __call__(self, photo):
        red, _, blue = photo.getpixel((0, 0))
        return data.Graph.from_relations(["sky"] if blue > red else [])
  """

  side: ClassVar[int] = 640
  has_boxes: ClassVar[bool] = True

  @abc.abstractmethod
  def __call__(self, photo: Image.Image) -> Graph:
    """Returns the graph of an upright RGB photograph."""
