"""A captioner that follows its focus more strongly than it learned to."""

import jax
from jax import Array

from sgcap_jax.models._captioners.protocol import (
  Captioner,
  Embedded,
  Memory,
  Output,
  State,
)
from sgcap_jax.structs import Regions, SceneGraph


class Guided(Captioner):
  """Classifier-free guidance (Ho and Salimans 2022), word by word.

    logits = log p(y | focus) + weight (log p(y | focus) - log p(y))

  So a word loses by being likely without the focus too. It runs the model twice.

  Attributes:
    model: has `steer`. Its parameters go under `model`.
    weight: 0 is the model itself.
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
    steps = (self.model.step(memory, own, embedded) for own in state)
    states, outputs = zip(*steps, strict=True)
    return states, outputs

  def readout(self, output: Output) -> Array:
    focused, plain = (jax.nn.log_softmax(self.model.readout(own)) for own in output)
    return focused + self.weight * (focused - plain)
