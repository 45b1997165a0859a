"""The two tasks that train a captioner: cross-entropy, and self-critical training."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax import Array

from sgcap_jax import decoding
from sgcap_jax._errors import UserError, check_choice
from sgcap_jax._pytrees import Params, PyTree
from sgcap_jax._text.vocabulary import EOS, PAD
from sgcap_jax.decoding import _rules, _sampling, _teacher
from sgcap_jax.metrics import CiderD
from sgcap_jax.metrics._cider import References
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
    sampling_increase: that probability starts at 0, and rises in steps of this size.
    sampling_every: the epochs between two such steps.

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
    captioning = self.captioning.with_constants(constants)
    decoder, encoding = captioning.encode(params, None, batch, dropout_key)
    encoded = decoder, encoding.focused(batch.focus)
    most, increase, every = self._sampling
    history = None
    if most:
      keys = example_keys(sampling_key, batch.index)
      probability = jnp.minimum(most, increase * (epoch // every))
      history = _teacher.scheduled_history(*encoded, batch.captions, keys, probability)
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


# CIDEr-D against one caption varies several times as much as its mean over five, and at
# full weight its noise drowns what the plain samples teach.
_FOCUS_WEIGHT = 0.2
_FOCUS_SHARE = 0.5  # of the images, which may be given a focus


class SelfCritical(CaptionTask):
  """Self-critical training: REINFORCE on sampled captions (Rennie et al. 2017).

    L = -sum_k sum_t (r_k - b_k) log p(y_kt) / (total tokens)

  Tokens run through the first EOS. The update sees the distribution that was sampled:
  the same temperature and dropout masks, and no PAD, BOS or UNK.

  Where a batch has `focus`, half of the images draw one of their captions. If that has
  a focus, all K samples are given it, and their reward is a fifth of their CIDEr-D
  against that caption alone. The image's other captions would reward ignoring it.

  Args:
    captioning: the model and how it is run.
    reward: a pytree that maps [B, K, T] word ids and [B] image indices to [B, K].
    samples: K.
    baseline: b_k is the mean reward of the other samples (`leave_one_out`, Luo 2020),
      or the reward of the `greedy` caption without dropout.
    temperature: divides the logits. Below 1, samples come nearer to the captions that
      beam search would find, so less of the training goes to sharpening the model.
    dropout: whether the model's dropout is on in this stage.
    references: the training captions, for that CIDEr-D if `reward` is another kind.

  Example:
    reward = metrics.CiderD.from_references(references)
    task = tasks.SelfCritical(tasks.Captioning(model), reward, samples=2)
    totals = jax.jit(task.loss)(params, task.constants, batch, jax.random.key(0), 0)
    mean_reward = totals["reward"].total / totals["reward"].count
  """

  def __init__(
    self,
    captioning: Captioning,
    reward: Callable[[Array, Array], Array],
    samples: int = 5,
    baseline: str = "leave_one_out",
    temperature: float = 1.0,
    dropout: bool = True,
    references: References | None = None,
  ) -> None:
    check_choice("The self-critical baseline", baseline, ("leave_one_out", "greedy"))
    if samples < (least := 2 if baseline == "leave_one_out" else 1):
      raise UserError(f"The {baseline} baseline needs {least} or more samples.")
    super().__init__(captioning)
    self.constants["reward"] = reward
    if references and captioning.model.can_steer and not isinstance(reward, CiderD):
      self.constants["cider"] = CiderD.from_references(references)
    self._samples = samples
    self._baseline = baseline
    self._temperature = temperature
    self._dropout = dropout

  def loss(
    self, params: Params, constants: PyTree, batch: Batch, key: Array, epoch: Array
  ) -> dict[str, Totals]:
    """Returns `loss`, each sown loss as `loss/<name>`, `reward` and `sample_length`.

    Sown losses are those of the samples, and are not weighted by the advantage.
    """
    dropout_key, sampling_key = jax.random.split(key)
    captioning = self.captioning.with_constants(constants)
    focus, reward = self._focus_and_reward(constants, batch, jax.random.fold_in(key, 2))
    decoder, encoding = captioning.encode(
      params, None, batch, dropout_key if self._dropout else None
    )
    length = batch.captions.shape[-1]
    keys = example_keys(sampling_key, batch.index)
    captions, forward = _sampling.rollout(
      decoder, encoding.focused(focus), keys, length, self._samples, self._temperature
    )

    r = reward(captions)  # [B, K]
    if self._baseline == "greedy":
      plain = captioning.encode(params, None, batch)[1].focused(focus)
      b = reward(decoding.greedy(decoder, plain, max_length=length)[:, None])
    else:
      b = (r.sum(axis=1, keepdims=True) - r) / (self._samples - 1)
    totals = _teacher.loss_totals(forward, captions, r - b, self._token_nll)
    count = jnp.asarray(r.size)
    return totals | {
      "reward": Totals(r.sum(), count),
      "sample_length": Totals(totals["loss"].count, count),
    }

  def _token_nll(self, logits: Array, tokens: Array) -> Array:
    """Returns each token's -log p under the distribution that it was sampled from.

    EOS stands in for PAD, whose loss would be infinite.
    """
    return optax.softmax_cross_entropy_with_integer_labels(
      _rules.ban_special(logits / self._temperature),
      jnp.where(tokens == PAD, EOS, tokens),
    )

  def _focus_and_reward(
    self, constants: PyTree, batch: Batch, key: Array
  ) -> tuple[Array | None, Callable[[Array], Array]]:
    """Draws each image's [B, 1, 3, L, F] focus, if the batch has any.

    Returns:
      The focuses, and the function that maps [B, K, T] tokens to their [B, K] rewards.
    """
    reward, words = constants["reward"], self.captioning.words
    if batch.focus is None:
      return None, lambda tokens: reward(words(tokens), batch.index)
    if not isinstance(cider := constants.get("cider", reward), CiderD):
      raise UserError(
        "With a focus, SelfCritical needs `references` or a CiderD reward."
      )
    slot_logits = jnp.where(batch.captions[..., 0] == PAD, -1e9, 0.0)
    slot_keys, coin_keys = (example_keys(x, batch.index) for x in jax.random.split(key))
    slots = jax.vmap(jax.random.categorical)(slot_keys, slot_logits)
    chosen = jnp.arange(len(slots))[:, None], slots[:, None]
    focus = jnp.asarray(batch.focus)[chosen]
    reference = words(jnp.asarray(batch.captions)[chosen])
    is_used = jax.vmap(jax.random.uniform)(coin_keys) < _FOCUS_SHARE
    focus *= is_used.reshape(-1, 1, 1, 1, 1)

    def focused_or_plain(tokens: Array) -> Array:
      captions = words(tokens)
      focused = _FOCUS_WEIGHT * cider.pairwise(captions, reference)[..., 0]
      has_focus = focus.any(axis=(2, 3, 4))
      return jnp.where(has_focus, focused, reward(captions, batch.index))

    return focus, focused_or_plain
