"""What the captioning tasks share: feeding a batch to the model, and validation."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from sgcap_jax import _precision, decoding
from sgcap_jax.decoding import _keys
from sgcap_jax.models import Captioner
from sgcap_jax.structs import Batch


@dataclasses.dataclass(frozen=True)
class Captioning:
  """A run's model and how it is run, which a task receives as `captioning`.

  Attributes:
    model: the captioner.
    score: judges the [I, T] captions of the validation images.
    max_length: of those captions.
    label_vectors: [labels, W] frozen word vectors; None without graphs.
    dtype: the compute type, which is that of the matmuls' operands.
    skip_padding: whether dense layers skip finished captions; see `decoding.Decoder`.
    unroll: whether a training step's loops over time are unrolled.
  """

  model: Captioner
  score: Callable[[np.ndarray], float]
  max_length: int
  label_vectors: Any = None
  dtype: Any = jnp.float32
  skip_padding: bool = False
  unroll: bool = False

  def encode(
    self, params: Any, label_vectors: Any, batch: Batch, key: Array | None = None
  ) -> tuple[decoding.Decoder, decoding.Encoding]:
    """Encodes a batch. A step's key turns dropout on."""
    decoder = self._decoder(params)
    keys = None if key is None else _keys.fold(key, batch.index)
    return decoder, decoder.encode(*self._inputs(label_vectors, batch), keys)

  def _decoder(self, params: Any) -> decoding.Decoder:
    return decoding.Decoder(
      self.model, params, self.skip_padding, self.dtype, self.unroll
    )

  def _init(self, key: Array, label_vectors: Any, batch: Batch) -> Any:
    """Random float32 parameters."""
    image = jax.tree.map(lambda x: x[0], self._inputs(label_vectors, batch))
    return self.model.init(key, *image, batch.captions[0, 0, 0])["params"]

  def _inputs(self, label_vectors: Any, batch: Batch) -> tuple[Any, Any]:
    graph = batch.graph
    if graph is not None and label_vectors is not None:
      table = jnp.asarray(label_vectors)
      graph = dataclasses.replace(
        graph,
        label_vectors=table[graph.labels],
        predicate_vectors=table[graph.predicates],
      )
    return _precision.widen((batch.regions, graph))

  def _for_inference(self) -> "Captioning":
    """Decoding is run too few times to repay the compiling of an unrolled loop."""
    return dataclasses.replace(self, unroll=False)


class CaptionTask:
  """A task that is validated on its greedy captions."""

  def __init__(self, captioning: Captioning) -> None:
    self.captioning = captioning
    self.constants: dict[str, Any] = {"label_vectors": captioning.label_vectors}

  def predict(self, params: Any, constants: Any, batch: Batch) -> Array:
    captioning = self.captioning._for_inference()
    encoded = captioning.encode(params, constants["label_vectors"], batch)
    return decoding.greedy(*encoded, max_length=self.captioning.max_length)

  def score(self, predictions: np.ndarray) -> float:
    return self.captioning.score(predictions)
