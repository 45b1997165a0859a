"""Maximum-likelihood training."""

import jax
import jax.numpy as jnp
import optax
from jax import Array

from sgcap_jax import decoding
from sgcap_jax._pytrees import Params, PyTree
from sgcap_jax.decoding import _teacher
from sgcap_jax.structs import Batch, Totals
from sgcap_jax.tasks._captioning import Captioning, CaptionTask
from sgcap_jax.tasks._task import example_keys


class CrossEntropy(CaptionTask):
  """Cross-entropy training, by teacher forcing on the reference captions.

  The loss is the mean of -log p(y_t | y_<t, image) over their tokens, EOS included. A
  caption that has a `focus` in the batch is predicted given that too.

  Args:
    captioning: the model and how it is run.
    label_smoothing: the share of each target that is spread over all words.
    scheduled_sampling: the highest probability of reading the model's own word in
      place of the true one (Bengio et al. 2015); 0 for never.
    sampling_increase: that probability starts at 0 and rises by this much,
    sampling_every: once in this many epochs.

  Example:
    task = tasks.CrossEntropy(tasks.Captioning(model), label_smoothing=0.1)
    totals = jax.jit(task.loss)(params, task.constants, batch, jax.random.key(0), 0)
    loss = totals["loss"].total / totals["loss"].count
  """

  def __init__(
    self,
    captioning: Captioning,
    label_smoothing: float = 0.0,
    scheduled_sampling: float = 0.0,
    sampling_increase: float = 0.05,
    sampling_every: int = 5,
  ) -> None:
    super().__init__(captioning)
    self._smoothing = label_smoothing
    self._sampling = (scheduled_sampling, sampling_increase, sampling_every)

  def loss(
    self, params: Params, constants: PyTree, batch: Batch, key: Array, epoch: Array
  ) -> dict[str, Totals]:
    """Returns `loss`, counted in tokens, and each sown loss as `loss/<name>`."""
    dropout_key, sampling_key = jax.random.split(key)
    vectors = constants["label_vectors"]
    decoder, encoding = self.captioning.encode(params, vectors, batch, dropout_key)
    encoded = decoder, encoding.focused(batch.focus)
    most, increase, every = self._sampling
    history = None
    if most:
      history = _teacher.scheduled_history(
        *encoded,
        batch.captions,
        example_keys(sampling_key, batch.index),
        jnp.minimum(most, increase * (epoch // every)),
      )
    return decoding.teacher_forced_totals(
      *encoded, batch.captions, token_loss=self._token_loss, history=history
    )

  def _token_loss(self, logits: Array, targets: Array) -> Array:
    token_nll = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
    if not self._smoothing:
      return token_nll
    # `optax.smooth_labels` would need a one-hot row for each token.
    uniform = jax.nn.logsumexp(logits, axis=-1) - logits.mean(axis=-1)
    return (1 - self._smoothing) * token_nll + self._smoothing * uniform
