"""What training and decoding ask of a captioner."""

from typing import Any

import flax.linen as nn
from jax import Array

from sgcap_jax.structs import Regions, SceneGraph


class Captioner(nn.Module):
  """A recurrent captioner, written for one image and one caption.

  `sgcap_jax.decoding` adds the batch axes. So it can encode an image once for all its
  captions, run `embed` and `readout` outside the time loop, drop finished captions
  from `step`, and give each caption its own dropout key.

  Parameters and inputs are float32. For bfloat16, `decoding` casts the matmuls.
  """

  def encode(
    self, regions: Regions | None, graph: SceneGraph | None
  ) -> tuple[Any, Any]:
    """Returns the image's memory and the first recurrent state: pytrees of arrays."""
    raise NotImplementedError

  def embed(self, word: Array) -> Any:
    """Returns all that depends on the previous word alone, given its scalar id."""
    raise NotImplementedError

  def step(self, memory: Any, state: Any, embedded: Any) -> tuple[Any, Any]:
    """Returns the next state, and the output that `readout` takes."""
    raise NotImplementedError

  def readout(self, output: Any) -> Array:
    """Returns [V] logits of the next word."""
    raise NotImplementedError

  def __call__(
    self, regions: Regions | None, graph: SceneGraph | None, word: Array
  ) -> Array:
    """The logits after one word. It touches every parameter, as `init` needs."""
    memory, state = self.encode(regions, graph)
    _, output = self.step(memory, state, self.embed(word))
    return self.readout(output)
