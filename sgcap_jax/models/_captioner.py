"""The base class of captioners, whose methods training and decoding call."""

from typing import TypeAlias

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from sgcap_jax._pytrees import PyTree
from sgcap_jax._text import focus as focus_words
from sgcap_jax.structs import Regions, SceneGraph

# The pytrees of arrays that pass between a captioner's methods. Each model has its own.
Memory: TypeAlias = PyTree  # what `encode` makes of an image; the same at every word
State: TypeAlias = PyTree  # what one `step` hands to the next
Embedded: TypeAlias = PyTree  # what `embed` makes of a word
Output: TypeAlias = PyTree  # what `step` hands to `readout`


class Captioner(nn.Module):
  """The base class of captioners, written for one image and one caption.

  A subclass defines `encode`, `embed`, `step` and `readout`. `sgcap_jax.decoding` adds
  the batch axes. So it can encode an image once for all its captions, run `embed` and
  `readout` outside the time loop, drop finished captions from `step`, and give each
  caption its own dropout key. `reserve`, `forward` and `steer` are optional.

  Parameters and inputs are float32. For bfloat16, `decoding` casts the matmuls.

  Weights that are never trained go in the Flax collection `frozen`, as in
  `self.variable("frozen", name, initialiser)`. `tasks.Captioning` supplies them.

  Example:
    import flax.linen as nn

    class ShowAndTell(models.Captioner):
      vocab_size: int

      def setup(self):
        self.start, self.cell = nn.Dense(16), nn.GRUCell(16)
        self.table = nn.Embed(self.vocab_size, 16)
        self.logits = nn.Dense(self.vocab_size)

      def encode(self, regions, graph):
        return (), jnp.tanh(self.start(regions.whole))

      def embed(self, word):
        return self.table(word)

      def step(self, memory, state, embedded):
        return self.cell(state, embedded)

      def readout(self, output):
        return self.logits(output)

    model, word = ShowAndTell(vocab_size=100), jnp.int32(decoding.BOS)
    logits, _ = model.init_with_output(jax.random.key(0), regions, None, word)
    assert logits.shape == (100,)
  """

  def encode(
    self, regions: Regions | None, graph: SceneGraph | None
  ) -> tuple[Memory, State]:
    """Returns the image's memory and the first recurrent state: pytrees of arrays.

    Args:
      regions: one image's, or None if the run uses none.
      graph: that image's, or None if the run uses none.
    """
    raise NotImplementedError

  def embed(self, word: Array) -> Embedded:
    """Computes all that depends on the previous word alone, given its scalar id."""
    raise NotImplementedError

  def step(
    self, memory: Memory, state: State, embedded: Embedded
  ) -> tuple[State, Output]:
    """Reads one word. Returns the next state, and the output that `readout` takes.

    Args:
      memory: from `encode`.
      state: from `encode` or the last step. Its shapes and dtypes must not change.
      embedded: the previous word, from `embed`.
    """
    raise NotImplementedError

  def readout(self, output: Output) -> Array:
    """Returns [V] logits of the next word, given the output of `step`."""
    raise NotImplementedError

  def reserve(self, state: State, length: int) -> State:
    """Returns the first state with room for `length` steps, as a cache needs.

    Optional: by default the state from `encode` serves for any length.
    """
    return state

  def forward(self, memory: Memory, state: State, words: Array) -> Array:
    """Returns the [T, V] logits after each of [T] words, computed in one pass.

    Optional: by default `step` is scanned. Without dropout it must equal `embed`,
    `step` and `readout` applied word by word, which decoding still calls. It is not
    used if any of those three sows a loss, or is overridden by a subclass that does
    not override this too.

    Args:
      memory: from `encode`.
      state: from `encode`.
      words: BOS, and then all but the last token of a caption.
    """
    raise NotImplementedError

  def steer(self, state: State, focus: Array) -> State:
    """Returns the first state of a caption that should be about a focus.

    Optional. It may have another structure than `state`, and `step` and `forward` then
    take either. It is not used if a subclass overrides one of the methods that read
    words, and not this too.

    Args:
      state: from `reserve`.
      focus: [3, L, F] as `data.FocusWords` gives it; all 0 for none.
    """
    raise NotImplementedError

  @property
  def can_steer(self) -> bool:
    """Whether the model takes a focus, through its `steer`."""
    others = {"embed", "step", "readout", "forward"}
    is_enabled = getattr(self, "steerable", True)
    return is_enabled and has_current_method(self, "steer", others)

  def __call__(
    self, regions: Regions | None, graph: SceneGraph | None, word: Array
  ) -> Array:
    """Returns [V] logits after one word. It uses every parameter, as `init` needs."""
    memory, state = self.encode(regions, graph)
    if self.can_steer:
      state = self.steer(state, jnp.zeros(focus_words.SHAPE, jnp.int32))
    _, output = self.step(memory, state, self.embed(word))
    return self.readout(output)


def has_current_method(model: Captioner, name: str, depends_on: set[str]) -> bool:
  """Tells whether a model has an optional method that no subclass has made stale.

  A subclass makes it stale by overriding a method in `depends_on`, but not `name`.
  """
  names = {name, *depends_on}
  latest = next(kind for kind in type(model).__mro__ if names & vars(kind).keys())
  return latest is not Captioner and name in vars(latest)
