"""The interface between the training loop and what it trains."""

from typing import Protocol

from jax import Array

from sgcap_jax._pytrees import Params, PyTree
from sgcap_jax.decoding import _bound
from sgcap_jax.structs import Totals


class Task(Protocol):
  """A training objective with its validation: a loss, predictions and a score.

  `loss` and `predict` are pure functions of one device's share of a batch.

  `loss` returns `Totals` by name. Training minimises the sum of total / count over the
  entry `loss` and every entry `loss/<name>`, each total and count being summed over the
  whole batch first. Other entries are only logged.

  A captioner adds an auxiliary loss with `self.sow("losses", name, value)` in `encode`,
  `embed`, `step` or `readout`, or in any submodule. The value is a `Totals`, or an
  array, which stands for its sum and its size. It is summed over the images and, from
  the last three methods, over the tokens that are not PAD. Values of one name add up,
  wherever they are sown. To weight a loss, scale its total. Inside `nn.scan` or
  `nn.vmap`, Flax keeps it only if `variable_axes` names `losses`.

  `CrossEntropy`, `SelfCritical` and `Relations` return each as `loss/<name>`. A task of
  your own gets them from `decoding.teacher_forced_totals` or
  `decoding.teacher_forcing`. The functions that cannot return them, such as
  `decoding.teacher_forced_loss`, raise `UserError` if they are differentiated. Decoding
  and evaluation ignore them.

  A task may have `validation_loss(params, constants, batch)` too, which returns the
  `Totals` of each example. The trainer logs their mean at each validation. A string
  `score_name`, if the task has one, says in the log what the score measures.

  Attributes:
    constants: a pytree of the arrays that every device needs, such as reward tables. It
      comes back as an argument, so that it is not compiled into the program.

  Example:
    class FirstCaption(tasks.CaptionTask):  # which has `predict` and `score`
      def loss(self, params, constants, batch, key, epoch):
        captioning = self.captioning.with_constants(constants)
        decoder, encoding = captioning.encode(params, None, batch, key)
        return decoding.teacher_forced_totals(decoder, encoding, batch.captions[:, :1])

    task = FirstCaption(tasks.Captioning(model))
    totals = jax.jit(task.loss)(params, task.constants, batch, jax.random.key(0), 0)
  """

  constants: PyTree

  def loss(
    self, params: Params, constants: PyTree, batch: PyTree, key: Array, epoch: Array
  ) -> dict[str, Totals]:
    """Returns `loss`, any `loss/<name>`, and anything else to log.

    `key` is the same on all devices: `example_keys` gives each example its own.
    """
    ...

  def predict(self, params: Params, constants: PyTree, batch: PyTree) -> PyTree:
    """Returns arrays with a leading example axis."""
    ...

  def score(self, predictions: PyTree) -> float:
    """Scores the predictions for the whole validation split. Higher is better."""
    ...


def example_keys(key: Array, index: Array) -> Array:
  """Derives a random key for each example, whatever its batch or device.

  Args:
    key: one typed key, from `jax.random.key`.
    index: [B] the examples' positions in their split, as in `Batch.index`.

  Returns:
    [B] keys, each `jax.random.fold_in(key, index[b])`.
  """
  return _bound.fold_keys(key, index)
