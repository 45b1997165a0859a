"""The base class of a user's own source of scene graphs."""

import abc
from typing import ClassVar

from PIL import Image

from sgcap_jax.data._records import Graph


class GraphSource(abc.ABC):
  """Gives a photograph its scene graph. `graphs.maker.target` names a subclass.

  The other keys of `graphs.maker` are the arguments of its `__init__`, which is only
  called if there is a photograph left to do.

  Attributes:
    side: a larger photograph is first shrunk until its longer side has so many pixels.
    has_boxes: False if its graphs have no boxes, so that none is printed or drawn.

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
