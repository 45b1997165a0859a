"""The two-LSTM decoder under both Wang et al.'s captioner and the combined one."""

from typing import NamedTuple, TypeAlias

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from sgcap_jax.models._attention import KeyedItems
from sgcap_jax.models._captioner import Captioner
from sgcap_jax.models._layers import Dropout, LSTMState, word_embedding, word_logits

TwoLayerState: TypeAlias = tuple[LSTMState, LSTMState]


class TwoLayerMemory(NamedTuple):
  """What the two LSTMs read of an image at every word."""

  image_gates: Array  # [4H] the means' term in the first LSTM's gates
  items: dict[str, KeyedItems]


class TwoLayerCaptioner(Captioner):
  """An attention LSTM under a language LSTM (Anderson et al. 2018).

    h1_t = LSTM_1([h2_{t-1}; means; e(y_{t-1})])
    h2_t = LSTM_2([h1_t; contexts(h1_t)])
    p(y_t) = softmax(W_p h2_t + b_p)

  It is the decoder of Wang et al. 2019 (section 2.3), and a base class. A subclass
  calls `super().setup()`, ends its `encode` with `start`, and defines `contexts`.

  Attributes:
    vocab_size: V.
    hidden: H, the width of the word embedding and of both LSTMs.
    dropout: the rate on the h2_t that is read out.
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

  def contexts(self, items: dict[str, KeyedItems], h1: Array) -> list[Array]:
    """Attends to the image, and returns the vectors that the second LSTM reads.

    Args:
      items: as given to `start`.
      h1: [H] the first LSTM's new hidden state.
    """
    raise NotImplementedError

  def start(
    self, means: list[Array], items: dict[str, KeyedItems]
  ) -> tuple[TwoLayerMemory, TwoLayerState]:
    """Builds the result of `encode`: the memory, and zero states for both LSTMs.

    Args:
      means: vectors of any widths that summarise the image for the first LSTM.
      items: the sets that `contexts` attends to, by any names.
    """
    image_gates = self.image_gates(jnp.concatenate(means))
    zeros = LSTMState.zeros(self.hidden, image_gates.dtype)
    return TwoLayerMemory(image_gates, items), (zeros, zeros)

  def embed(self, word: Array) -> Array:
    """Returns the word's [4H] term in the first LSTM's gates."""
    return self.word_gates(self.embedding(word))

  def step(
    self, memory: TwoLayerMemory, state: TwoLayerState, embedded: Array
  ) -> tuple[TwoLayerState, Array]:
    """Updates both LSTMs, given the word's [4H] term. The output is h2_t, [H]."""
    first, second = state
    recurrent = self.first_gates(jnp.concatenate([second.h, first.h]))
    first = first.update(embedded + memory.image_gates + recurrent)
    contexts = self.contexts(memory.items, first.h)
    inputs = jnp.concatenate([first.h, *contexts, second.h])
    second = second.update(self.second_gates(inputs))
    return (first, second), second.h

  def readout(self, output: Array) -> Array:
    """Maps [H] h2_t to the [V] logits of p(y_t)."""
    return self.logits(self.drop(output))
