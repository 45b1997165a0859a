"""The two-LSTM decoder under both Wang et al.'s captioner and the combined one."""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from sgcap_jax.models._attention import KeyedItems
from sgcap_jax.models._captioners.layers import word_embedding, word_logits
from sgcap_jax.models._captioners.protocol import Captioner
from sgcap_jax.models._dropout import Dropout
from sgcap_jax.models._lstm import LSTMState

State = tuple[LSTMState, LSTMState]


class Memory(NamedTuple):
  image_gates: Array  # [4H] the first LSTM's product with the means
  items: dict[str, KeyedItems]


class TwoLayerCaptioner(Captioner):
  """An attention LSTM under a language LSTM (Anderson et al. 2018).

    h1_t = LSTM_1([h2_{t-1}; means; e(y_{t-1})])
    h2_t = LSTM_2([h1_t; attend(h1_t)])
    p(y_t) = softmax(W_p h2_t + b_p)

  A subclass says what is encoded and how it is attended to.
  """

  vocab_size: int
  hidden: int = 1024
  dropout: float = 0.5

  def setup(self) -> None:
    self.embedding = word_embedding(self.vocab_size, self.hidden)
    self.word_gates = nn.Dense(4 * self.hidden)
    self.image_gates = nn.Dense(4 * self.hidden, use_bias=False)
    self.first_gates = nn.Dense(4 * self.hidden, use_bias=False)
    self.second_gates = nn.Dense(4 * self.hidden)
    self.drop = Dropout(self.dropout)
    self.logits = word_logits(self.vocab_size)

  def _attend(self, items: dict[str, KeyedItems], h1: Array) -> list[Array]:
    """The contexts that the second LSTM reads."""
    raise NotImplementedError

  def _start(
    self, means: list[Array], items: dict[str, KeyedItems]
  ) -> tuple[Memory, State]:
    image_gates = self.image_gates(jnp.concatenate(means))
    zeros = LSTMState.zeros(self.hidden, image_gates.dtype)
    return Memory(image_gates, items), (zeros, zeros)

  def embed(self, word: Array) -> Array:
    return self.word_gates(self.embedding(word))

  def step(self, memory: Memory, state: State, embedded: Array) -> tuple[State, Array]:
    first, second = state
    recurrent = self.first_gates(jnp.concatenate([second.h, first.h]))
    first = first.update(embedded + memory.image_gates + recurrent)
    contexts = self._attend(memory.items, first.h)
    inputs = jnp.concatenate([first.h, *contexts, second.h])
    second = second.update(self.second_gates(inputs))
    return (first, second), second.h

  def readout(self, output: Array) -> Array:
    return self.logits(self.drop(output))
