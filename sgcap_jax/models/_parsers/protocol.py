"""What training, scoring and captioning ask of a parser."""

from collections.abc import Iterable
from typing import Any

import flax.linen as nn

from sgcap_jax.structs import Candidates, Parse, SceneGraph


class Parser(nn.Module):
  """Maps one image's `Candidates` to a `Parse`. Padding must change no result.

  Attributes:
    num_classes: with the background.
    num_predicates: with "none".
  """

  num_classes: int
  num_predicates: int

  @property
  def reads_pixels(self) -> bool:
    """If so, it gets a feature map and proposals, and must give classes and deltas."""
    return True

  @property
  def learns_from_labels(self) -> bool:
    """If so, training hides some of the labels, so that it learns to do without."""
    return False

  def __call__(self, candidates: Candidates) -> Parse:
    raise NotImplementedError

  @nn.nowrap
  def _start(self, params: Any, graphs: Iterable[SceneGraph], fc_layers: Any) -> Any:
    """Improves on random parameters, from training graphs or VGG-16's fc6 and fc7."""
    return params
