"""Captioners that combine several predictions of a word: ensembles, and guidance."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from sgcap_jax.models._captioner import Captioner, Embedded, Memory, Output, State
from sgcap_jax.structs import Regions, SceneGraph


class Ensemble(Captioner):
  """A captioner whose p(y_t) is the mean of its members' probabilities.

  It takes a focus, a phrase that the caption should name, if every member does.

  Attributes:
    members: captioners with one vocabulary of words. The parameters of the n-th, from
      0, go under `members_n`.
    label_ids: for each member, its own id of every graph label. By default they share
      their labels.
    vector_columns: for each member, the start and stop of the columns that it reads in
      the graph's word vectors. By default each reads them all.
  """

  members: Sequence[Captioner]
  label_ids: Sequence[Sequence[int]] | None = None
  vector_columns: Sequence[tuple[int, int]] | None = None

  def __post_init__(self) -> None:
    # Flax would give a module that occurs twice one set of parameters.
    self.members = tuple(member.copy(parent=None) for member in self.members)
    super().__post_init__()

  def encode(
    self, regions: Regions | None, graph: SceneGraph | None
  ) -> tuple[Memory, State]:
    encoded = (
      member.encode(regions, graph and self._seen_by(number, graph))
      for number, member in enumerate(self.members)
    )
    memories, states = zip(*encoded, strict=True)
    return memories, states

  def _seen_by(self, member: int, graph: SceneGraph) -> SceneGraph:
    """Translates the graph to a member's own labels and word vectors."""
    if self.label_ids is not None:
      ids = jnp.array(self.label_ids[member])
      graph = dataclasses.replace(
        graph,
        labels=ids[graph.labels],
        predicates=ids[graph.predicates],
        attributes=None if graph.attributes is None else ids[graph.attributes],
      )
    if self.vector_columns is None:
      return graph
    part = slice(*self.vector_columns[member])
    vectors = {k: x for k, x in vars(graph).items() if k.endswith("_vectors")}
    return dataclasses.replace(graph, **jax.tree.map(lambda x: x[..., part], vectors))

  def reserve(self, state: State, length: int) -> State:
    pairs = zip(self.members, state, strict=True)
    return tuple(member.reserve(x, length) for member, x in pairs)

  @property
  def can_steer(self) -> bool:
    return super().can_steer and all(member.can_steer for member in self.members)

  def steer(self, state: State, focus: Array) -> State:
    pairs = zip(self.members, state, strict=True)
    return tuple(member.steer(x, focus) for member, x in pairs)

  def embed(self, word: Array) -> Embedded:
    return tuple(member.embed(word) for member in self.members)

  def step(
    self, memory: Memory, state: State, embedded: Embedded
  ) -> tuple[State, Output]:
    inputs = zip(self.members, memory, state, embedded, strict=True)
    states, outputs = zip(*(member.step(*xs) for member, *xs in inputs), strict=True)
    return states, outputs

  def readout(self, output: Output) -> Array:
    """Returns the [V] logarithms of the mean probabilities."""
    pairs = zip(self.members, output, strict=True)
    logits = [member.readout(x) for member, x in pairs]
    log_probs = jax.nn.log_softmax(jnp.stack(logits).astype(jnp.float32))
    return jax.nn.logsumexp(log_probs, axis=0) - jnp.log(len(logits))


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
