"""The tasks that train a captioner: cross-entropy, and self-critical training."""

import dataclasses
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from sgcap_jax import _precision, decoding
from sgcap_jax._errors import UserError, check_choice
from sgcap_jax._pytrees import Params, PyTree
from sgcap_jax._text.vocabulary import EOS, PAD
from sgcap_jax.decoding import _rules, _sampling, _teacher
from sgcap_jax.metrics import CiderD
from sgcap_jax.metrics._cider import References
from sgcap_jax.models import Captioner, PretrainedCaptioner
from sgcap_jax.structs import Batch, Regions, SceneGraph, Totals
from sgcap_jax.tasks._task import example_keys

# CIDEr-D against one caption is far noisier than its mean over five. At full weight, a
# focused sample's reward would drown out what the samples without a focus teach.
_FOCUS_WEIGHT = 0.2
_FOCUS_SHARE = 0.5  # In self-critical training, this share of images may get a focus.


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
    passed = [name for name in self.constants if constants.get(name) is not None]
    return dataclasses.replace(self, **{name: constants[name] for name in passed})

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

    The regions' features are zero where the batch is `graph_only`.

    Args:
      batch: B images. The results keep that axis.
      label_vectors: the [labels, W] table; None for this object's own. Passed through
        `jax.jit` as an argument, it is not compiled into the program.
    """
    graph = batch.graph
    vectors = self.label_vectors if label_vectors is None else label_vectors
    if graph is not None and vectors is not None:
      graph = graph.with_vectors(jnp.asarray(vectors))
    regions, graph = _precision.widen((batch.regions, graph))
    if regions is not None and batch.graph_only is not None:
      regions = jax.vmap(_blanked)(regions, batch.graph_only)
    return regions, graph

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

  def merged(self, params: Params) -> tuple["Captioning", Params]:
    """Folds any adapter into the frozen weights, which makes decoding faster.

    Returns a copy and its parameters. They write the same captions, but cannot learn.
    """
    if not (isinstance(self.model, PretrainedCaptioner) and self.model.rank):
      return self, params
    model, frozen = self.model.merged(self.frozen, params)
    return dataclasses.replace(self, model=model, frozen=frozen), {}


def _blanked(regions: Regions, is_blank: Array) -> Regions:
  """Zeroes an image's features if `is_blank`. Its boxes and mask stay."""
  features, whole = (
    jnp.where(is_blank, 0, x) for x in (regions.features, regions.whole)
  )
  return dataclasses.replace(regions, features=features, whole=whole)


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
    captioning, params = captioning.merged(params)
    encoded = captioning.encode(params, None, batch)
    return decoding.greedy(*encoded, max_length=captioning.max_length)

  def validation_loss(self, params: Params, constants: PyTree, batch: Batch) -> Totals:
    """Returns each image's [B] negative log-likelihood, and its count of tokens.

    It has no dropout or label smoothing, and so is the same measure in every stage.
    """
    captioning, params = self.captioning.with_constants(constants).merged(params)
    packs = isinstance(captioning.model, PretrainedCaptioner)
    skips = packs and captioning.skip_padding
    plain = dataclasses.replace(captioning, skip_padding=skips, unroll=False)
    encoded = plain.encode(params, None, batch)
    # The logits are large, so a CPU takes one caption of each image at a time, unless
    # they are packed. An accelerator takes them all, in fewer launches.
    pieces = 1 if packs or captioning.unroll else batch.captions.shape[1]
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


class SelfCritical(CaptionTask):
  """Self-critical training: REINFORCE on sampled captions (Rennie et al. 2017).

    L = -sum_k sum_t (r_k - b_k) log p(y_kt) / (total tokens)

  Tokens run through the first EOS. The update sees the distribution that was sampled:
  the same temperature and dropout masks, and no PAD, BOS or UNK.

  Where a batch has `focus`, half of the images draw one of their captions. If that has
  a focus, all K samples are given it, and their reward is a fifth of their CIDEr-D
  against that caption alone. The image's other captions would reward ignoring it. Only
  those images stay `graph_only`, since the others' rewards count in full.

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
    if focus is not None and batch.graph_only is not None:
      has_focus = _has_focus(focus)[:, 0]
      batch = dataclasses.replace(batch, graph_only=batch.graph_only & has_focus)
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
    """Draws each image's [B, 1, ...] focus, if the batch has any.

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
    focus *= jnp.expand_dims(is_used, range(1, focus.ndim))

    def focused_or_plain(tokens: Array) -> Array:
      captions = words(tokens)
      focused = _FOCUS_WEIGHT * cider.pairwise(captions, reference)[..., 0]
      return jnp.where(_has_focus(focus), focused, reward(captions, batch.index))

    return focus, focused_or_plain


def _has_focus(focus: Array) -> Array:
  """Marks the [B, K] captions whose [B, K, ...] focus is not empty."""
  return focus.reshape(*focus.shape[:2], -1).any(axis=-1)
