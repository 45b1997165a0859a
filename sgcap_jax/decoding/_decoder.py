"""`Decoder`, which every decoding function takes: a captioner with its weights."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from sgcap_jax import _precision
from sgcap_jax._pytrees import Params, PyTree
from sgcap_jax.decoding._bound import BoundModel, Encoding
from sgcap_jax.decoding._packing import PromptStepper, SkippingPromptStepper
from sgcap_jax.decoding._stepper import Stepper
from sgcap_jax.models import Captioner, PretrainedCaptioner
from sgcap_jax.structs import Regions, SceneGraph


@dataclasses.dataclass(frozen=True)
class Decoder:
  """A captioner with its parameters. Make it inside the function that is jitted.

  Attributes:
    model: the captioner.
    params: its parameters, in float32.
    skip_padding: in float32, its dense layers do no work for finished captions, which
      pays on a CPU. The results are the same, but only `jax.grad`, once, can
      differentiate them. A pretrained captioner skips its padding in any type.
    dtype: the compute type, which is that of its matmuls' operands. All else, the
      logits and the sums of gradients included, stays in float32.
    unroll: teacher forcing, sampling and greedy decoding are compiled without a loop
      and run to their full length, which pays on an accelerator.
    precomputed: what `precompute` returned for these same parameters and options.
    frozen: the model's Flax collection `frozen`, if it has one.

  Example:
    @jax.jit
    def caption(params, batch):
      decoder = decoding.Decoder(model, params)
      encoding = decoder.encode(batch.regions, batch.graph)
      return decoding.greedy(decoder, encoding, max_length=8)

    tokens = caption(params, batch)
  """

  model: Captioner
  params: Params
  skip_padding: bool = False
  dtype: DTypeLike = jnp.float32
  unroll: bool = False
  precomputed: PyTree = dataclasses.field(default=None, kw_only=True, repr=False)
  frozen: Params = dataclasses.field(default=None, kw_only=True, repr=False)

  def encode(
    self,
    regions: Regions | None,
    graph: SceneGraph | None,
    dropout_keys: Array | None = None,
  ) -> Encoding:
    """Encodes B images.

    Args:
      regions: with a leading B axis, as in a `Batch`. Float16 features are widened.
      graph: likewise.
      dropout_keys: with [B] keys, dropout is on here and in all that follows.
    """
    inputs = as_inputs(regions, graph)
    (memory, state), sown = bind(self).method("encode", 1)(dropout_keys, *inputs)
    return Encoding(memory, state, dropout_keys, sown)

  def precompute(self, vocab_size: int) -> PyTree:
    """Does the part of decoding that depends on the parameters alone.

    Returns:
      A pytree to pass as `precomputed`, so that many batches share the work. It is
      None unless `skip_padding` is in effect.
    """
    return self._stepper_type().precompute(bind(self), vocab_size)

  def stepper(self, encoding: Encoding, *, beams: bool = False) -> Stepper:
    """Makes the step function of a decoding method. Call it outside the time loop.

    Args:
      encoding: B images.
      beams: a hint that an image's K captions often have equal states.

    Returns:
      `step`. `step.start(K, T)` gives the [B, K, ...] first states for T steps, and
      `step(state, words, alive)` the next states and [B, K, V] logits after [B, K]
      words. They are valid where the [B, K] mask `alive` is true, and have no
      gradient. [B, K] keys as a fourth argument turn dropout on.
    """
    return self._stepper_type()(bind(self), encoding, beams)

  def _stepper_type(self) -> type[Stepper]:
    if isinstance(self.model, PretrainedCaptioner):
      return SkippingPromptStepper if self.skip_padding else PromptStepper
    if self.skip_padding and jnp.dtype(self.dtype) == jnp.float32:
      from sgcap_jax.decoding._skip_padding import SkippingStepper

      return SkippingStepper
    return Stepper


def bind(decoder: Decoder) -> BoundModel:
  fields = dataclasses.fields(BoundModel)
  return BoundModel(**{x.name: getattr(decoder, x.name) for x in fields})


def as_inputs(
  regions: Regions | None, graph: SceneGraph | None
) -> tuple[Regions | None, SceneGraph | None]:
  """Converts a batch's regions and graph to JAX arrays, with floats in float32."""
  # Mapped NumPy arrays fail in a nested trace, and in JAX 0.12's softmax.
  return jax.tree.map(jnp.asarray, _precision.widen((regions, graph)))
