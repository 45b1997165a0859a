"""Several trained captioners as one."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from sgcap_jax.models._captioners.protocol import Captioner
from sgcap_jax.structs import Regions, SceneGraph


class Ensemble(Captioner):
  """p(y_t) is the mean of its members' probabilities. They share their words.

  Attributes:
    members: the parameters of the n-th are under `members_n`.
    label_ids: for each, its own id of every graph label.
    vector_columns: for each, where its word vectors start and stop in the graph's.
  """

  members: Sequence[Captioner]
  label_ids: Sequence[Sequence[int]]
  vector_columns: Sequence[tuple[int, int]]

  def encode(
    self, regions: Regions | None, graph: SceneGraph | None
  ) -> tuple[Any, Any]:
    encoded = (
      member.encode(regions, graph and self._seen_by(number, graph))
      for number, member in enumerate(self.members)
    )
    memories, states = zip(*encoded, strict=True)
    return memories, states

  def _seen_by(self, member: int, graph: SceneGraph) -> SceneGraph:
    ids, own = jnp.array(self.label_ids[member]), slice(*self.vector_columns[member])
    assert graph.label_vectors is not None and graph.predicate_vectors is not None
    return dataclasses.replace(
      graph,
      labels=ids[graph.labels],
      predicates=ids[graph.predicates],
      label_vectors=graph.label_vectors[:, own],
      predicate_vectors=graph.predicate_vectors[:, own],
    )

  def embed(self, word: Array) -> Any:
    return tuple(member.embed(word) for member in self.members)

  def step(self, memory: Any, state: Any, embedded: Any) -> tuple[Any, Any]:
    inputs = zip(self.members, memory, state, embedded, strict=True)
    states, outputs = zip(*(member.step(*own) for member, *own in inputs), strict=True)
    return states, outputs

  def readout(self, output: Any) -> Array:
    logits = [x.readout(own) for x, own in zip(self.members, output, strict=True)]
    log_probs = jax.nn.log_softmax(jnp.stack(logits).astype(jnp.float32))
    return jax.nn.logsumexp(log_probs, axis=0) - jnp.log(len(logits))
