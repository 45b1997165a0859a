"""What training, scoring and captioning ask of a parser."""

from collections.abc import Iterable

import flax.linen as nn

from sgcap_jax._pytrees import Params
from sgcap_jax.structs import Candidates, Parse, SceneGraph


class Parser(nn.Module):
  """The base class of scene-graph parsers, which map `Candidates` to a `Parse`.

  A parser is written for one image. Padding must change no result.

  Attributes:
    num_classes: object classes, with the background.
    num_predicates: predicates, with "none".
  """

  num_classes: int
  num_predicates: int

  @property
  def reads_pixels(self) -> bool:
    """Whether it gets a feature map and proposals, and gives classes and deltas."""
    return True

  @property
  def learns_from_labels(self) -> bool:
    """Whether it reads labels. Training then hides some, so it can do without."""
    return False

  def __call__(self, candidates: Candidates) -> Parse:
    """Classifies the [E] pairs and, if it reads pixels, the [N] boxes."""
    raise NotImplementedError

  @nn.nowrap
  def initial_params(
    self, params: Params, graphs: Iterable[SceneGraph], fc_layers: Params
  ) -> Params:
    """Initialises parameters from the training graphs or VGG-16's fc6 and fc7."""
    return params
