"""What the captioning tasks share: feeding a batch to the model, and validation."""

import dataclasses
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from sgcap_jax import _precision, decoding
from sgcap_jax._errors import UserError
from sgcap_jax._pytrees import Params, PyTree
from sgcap_jax.models import Captioner
from sgcap_jax.structs import Batch, Regions, SceneGraph, Totals
from sgcap_jax.tasks._task import example_keys


@dataclasses.dataclass(frozen=True)
class Captioning:
  """A captioner and how it is run, which a task receives as `captioning`.

  Attributes:
    model: the captioner.
    score: maps the [I, T] word ids of the validation images' greedy captions to a
      score; None for a task that is not validated.
    max_length: T.
    label_vectors: [labels, W] frozen word vectors of the graphs' labels; None to leave
      a batch's graph as it is.
    dtype: the compute type, which is that of the matmuls' operands.
    skip_padding: whether dense layers skip finished captions; see `decoding.Decoder`.
    unroll: whether a training step's loops over time are unrolled.
    frozen: the model's Flax collection `frozen`, if it has one. It is no part of the
      parameters, so it is never differentiated, optimised or saved.
    to_words: for a model whose tokens are not words. It maps a NumPy array of [..., T]
      token ids to as many word ids, then EOS, then PAD, for rewards and `score`.
    score_name: what the log calls `score`, such as "CIDEr-D of greedy captions".

  Example:
    captioning = tasks.Captioning(model)
    fresh = jax.jit(captioning.init)(jax.random.key(0), batch)
    decoder = captioning.decoder(fresh)
    encoding = decoder.encode(*captioning.inputs(batch))
  """

  model: Captioner
  score: Callable[[np.ndarray], float] | None = None
  max_length: int = 20
  label_vectors: Array | np.ndarray | None = None
  dtype: DTypeLike = jnp.float32
  skip_padding: bool = False
  unroll: bool = False
  frozen: Params = None
  to_words: Callable[[np.ndarray], np.ndarray] | None = None
  score_name: str = ""

  @property
  def constants(self) -> dict[str, PyTree]:
    """The arrays to pass to a compiled function: `label_vectors` and `frozen`."""
    return {"label_vectors": self.label_vectors, "frozen": self.frozen}

  def with_constants(self, constants: Mapping[str, PyTree]) -> "Captioning":
    """Returns a copy that reads these `constants`, or a task's, in place of its own.

    Call it inside a compiled function, so that they are not compiled into the program.
    """
    given = [name for name in self.constants if constants.get(name) is not None]
    return dataclasses.replace(self, **{name: constants[name] for name in given})

  def init(self, key: Array, batch: Batch) -> Params:
    """Initialises float32 parameters, for inputs shaped like those of the batch."""
    image = jax.tree.map(lambda x: jnp.asarray(x[0]), self.inputs(batch))
    return self.model.init(key, *image, jnp.int32(decoding.BOS))["params"]

  def decoder(self, params: Params) -> decoding.Decoder:
    """Binds the model to parameters, with this object's options."""
    options = self.skip_padding, self.dtype, self.unroll
    return decoding.Decoder(self.model, params, *options, frozen=self.frozen)

  def inputs(
    self, batch: Batch, label_vectors: ArrayLike | None = None
  ) -> tuple[Regions | None, SceneGraph | None]:
    """Returns a batch's regions and graph in float32, with its labels' word vectors.

    Args:
      batch: B images. The results keep that axis.
      label_vectors: the [labels, W] table; None for this object's own. Passed through
        `jax.jit` as an argument, it is not compiled into the program.
    """
    graph = batch.graph
    vectors = self.label_vectors if label_vectors is None else label_vectors
    if graph is not None and vectors is not None:
      graph = graph.with_vectors(jnp.asarray(vectors))
    return _precision.widen((batch.regions, graph))

  def encode(
    self,
    params: Params,
    label_vectors: ArrayLike | None,
    batch: Batch,
    key: Array | None = None,
  ) -> tuple[decoding.Decoder, decoding.Encoding]:
    """Encodes a batch, and returns the first two arguments of `decoding`'s functions.

    Args:
      params: the model's parameters.
      label_vectors: as `inputs` takes them; None after `with_constants`.
      batch: B images.
      key: one key, such as a training step's, which turns dropout on.
    """
    decoder = self.decoder(params)
    keys = None if key is None else example_keys(key, batch.index)
    return decoder, decoder.encode(*self.inputs(batch, label_vectors), keys)

  def words(self, tokens: Array) -> Array:
    """Applies any `to_words` to [..., T] tokens, on the host, also under `jax.jit`."""
    if (to_words := self.to_words) is None:
      return tokens
    return jax.pure_callback(
      lambda ids: np.asarray(to_words(np.asarray(ids)), np.int32),
      jax.ShapeDtypeStruct(tokens.shape, jnp.int32),
      tokens,
      vmap_method="expand_dims",
    )

  def for_inference(self) -> "Captioning":
    """Returns a copy without `unroll`, whose compile time only training repays."""
    return dataclasses.replace(self, unroll=False)


class CaptionTask:
  """The base of captioning tasks, validated on greedy captions. Add `loss` to it.

  Attributes:
    captioning: the model and how it is run.
    constants: a dict that starts as `captioning.constants`. A subclass may add arrays.
  """

  def __init__(self, captioning: Captioning) -> None:
    self.captioning = captioning
    self.constants = captioning.constants
    self.score_name = captioning.score_name

  def predict(self, params: Params, constants: PyTree, batch: Batch) -> Array:
    """Decodes [B, T] greedy captions, without dropout."""
    captioning = self.captioning.with_constants(constants).for_inference()
    encoded = captioning.encode(params, None, batch)
    return decoding.greedy(*encoded, max_length=captioning.max_length)

  def validation_loss(self, params: Params, constants: PyTree, batch: Batch) -> Totals:
    """Returns each image's [B] negative log-likelihood, and its count of tokens.

    It has no dropout or label smoothing, and so is the same measure in every stage.
    """
    plain = dataclasses.replace(self.captioning, skip_padding=False, unroll=False)
    encoded = plain.with_constants(constants).encode(params, None, batch)
    # The logits are large, so a CPU takes one caption of each image at a time. An
    # accelerator takes them all, in fewer launches.
    pieces = 1 if self.captioning.unroll else batch.captions.shape[1]
    log_probs = jax.lax.map(
      lambda captions: decoding.token_log_probs(*encoded, captions),
      jnp.stack(jnp.split(batch.captions, pieces, axis=1)),
    )
    tokens = jnp.sum(batch.captions != decoding.PAD, axis=(1, 2))
    return Totals(-log_probs.sum(axis=(0, 2, 3)), tokens)

  def score(self, predictions: np.ndarray) -> float:
    """Scores the [I, T] captions of the validation images by `captioning.score`."""
    if self.captioning.score is None:
      raise UserError(
        "This task cannot be validated: its Captioning has no score function. "
        "Pass Captioning(model, score=...), which maps [I, T] captions to a number."
      )
    to_words = self.captioning.to_words
    return self.captioning.score(to_words(predictions) if to_words else predictions)
