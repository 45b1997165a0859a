"""A captioner that follows its focus more strongly than it learned to."""

import jax
from jax import Array

from sgcap_jax.models._captioner import Captioner, Embedded, Memory, Output, State
from sgcap_jax.structs import Regions, SceneGraph


class Guided(Captioner):
  """Classifier-free guidance (Ho and Salimans 2022), word by word.

    logits = log p(y | focus) + weight (log p(y | focus) - log p(y))

  So a word is penalised for being likely without the focus too. Each step runs the
  model twice, and the state is the pair (with the focus, without it).

  Attributes:
    model: a captioner that takes a focus. Its parameters go under `model`.
    weight: the strength of the guidance; 0 leaves the model as it is.
  """

  model: Captioner
  weight: float

  def encode(
    self, regions: Regions | None, graph: SceneGraph | None
  ) -> tuple[Memory, State]:
    return self.model.encode(regions, graph)

  def reserve(self, state: State, length: int) -> State:
    return self.model.reserve(state, length)

  def steer(self, state: State, focus: Array) -> State:
    return self.model.steer(state, focus), state

  def embed(self, word: Array) -> Embedded:
    return self.model.embed(word)

  def step(
    self, memory: Memory, state: State, embedded: Embedded
  ) -> tuple[State, Output]:
    steps = (self.model.step(memory, x, embedded) for x in state)
    states, outputs = zip(*steps, strict=True)
    return states, outputs

  def readout(self, output: Output) -> Array:
    focused, plain = (jax.nn.log_softmax(self.model.readout(x)) for x in output)
    return focused + self.weight * (focused - plain)
