"""Teacher forcing: a model reads given captions, for their loss or its attention."""

import dataclasses

import jax
import jax.numpy as jnp
import optax
from flax import traverse_util
from jax import Array

from sgcap_jax import _jaxprs
from sgcap_jax._pytrees import PyTree
from sgcap_jax._text.vocabulary import BOS, PAD
from sgcap_jax.decoding import _bound, _time_loop
from sgcap_jax.decoding._bound import Encoding
from sgcap_jax.decoding._decoder import Decoder, as_inputs, bind
from sgcap_jax.decoding._sampling import draw
from sgcap_jax.decoding._stepper import Pass, TokenLoss, words_before
from sgcap_jax.structs import Regions, SceneGraph, Totals


def teacher_forcing(
  decoder: Decoder, encoding: Encoding, captions: Array
) -> tuple[Array, dict[str, Totals]]:
  """Computes the logits of given captions, and the losses that the model sows.

  It computes every position, PAD too, so `skip_padding` does not speed it up.

  Args:
    decoder: the model.
    encoding: B images.
    captions: [B, K, T] words, EOS, then PAD.

  Returns:
    The [B, K, T, V] logits of each token, given those before; and the sown losses by
    `loss/<name>`, as `tasks.Task` describes them.

  Example:
    logits, sown = decoding.teacher_forcing(decoder, encoding, batch.captions)
  """
  plain = dataclasses.replace(decoder, skip_padding=False)
  forward = plain.stepper(encoding).teacher_force(captions, captions)
  return jnp.moveaxis(forward.logits, 0, 2), forward.sown


def teacher_forced_logits(
  decoder: Decoder, encoding: Encoding, captions: Array
) -> Array:
  """Computes the [B, K, T, V] logits of each token of [B, K, T] captions.

  Raises:
    UserError: if it is differentiated for a model that sows losses. Use
      `teacher_forcing`, which returns them.
  """
  logits, sown = teacher_forcing(decoder, encoding, captions)
  return _forbid_gradient(logits, sown, "teacher_forced_logits")


def token_log_probs(decoder: Decoder, encoding: Encoding, captions: Array) -> Array:
  """Computes log p(y_t | y_<t, image) for each token of given captions.

  Args:
    decoder: the model.
    encoding: B images.
    captions: [B, K, T] words, EOS, then PAD.

  Returns:
    [B, K, T] log-probabilities, 0 at PAD. A caption's sum is its score in `beam_search`
    without a length penalty.

  Raises:
    UserError: if it is differentiated for a model that sows losses. Use
      `teacher_forcing`, which returns them.

  Example:
    log_probs = decoding.token_log_probs(decoder, encoding, batch.captions)
    likeliest = log_probs.sum(axis=-1).argmax(axis=-1)  # of each image's captions
  """
  forward = decoder.stepper(encoding).teacher_force(captions, captions)
  token_nll = forward.token_losses(optax.softmax_cross_entropy_with_integer_labels)
  log_probs = jnp.moveaxis(0 - token_nll, 0, 2)
  return _forbid_gradient(log_probs, forward.sown, "token_log_probs")


def teacher_forced_loss(
  decoder: Decoder,
  encoding: Encoding,
  captions: Array,
  *,
  weights: Array | None = None,
  token_loss: TokenLoss = optax.softmax_cross_entropy_with_integer_labels,
  history: Array | None = None,
) -> Array:
  """Computes the weighted sum of the losses of all tokens but PAD.

  Args:
    decoder: the model.
    encoding: B images.
    captions: [B, K, T] words, EOS, then PAD.
    weights: [B, K] for each caption; 1 if None. They receive no gradient.
    token_loss: maps [..., V] logits and [...] tokens to [...] losses.
    history: [B, K, T] what the model reads in place of `captions`.

  Raises:
    UserError: if it is differentiated for a model that sows losses. Use
      `teacher_forced_totals`, which returns them.

  Example:
    total = decoding.teacher_forced_loss(decoder, encoding, batch.captions)
    perplexity = jnp.exp(total / jnp.sum(batch.captions != decoding.PAD))
  """
  totals = teacher_forced_totals(
    decoder, encoding, captions, weights=weights, token_loss=token_loss, history=history
  )
  loss = totals.pop("loss")
  return _forbid_gradient(loss.total, totals, "teacher_forced_loss")


def teacher_forced_totals(
  decoder: Decoder,
  encoding: Encoding,
  captions: Array,
  *,
  weights: Array | None = None,
  token_loss: TokenLoss = optax.softmax_cross_entropy_with_integer_labels,
  history: Array | None = None,
) -> dict[str, Totals]:
  """Computes `teacher_forced_loss` and the losses that the model sows, for a task.

  It takes the arguments of `teacher_forced_loss`.

  Returns:
    What a `tasks.Task` returns. `loss` has that function's sum and the number of tokens
    that are not PAD. Each sown loss is `loss/<name>`; `weights` do not apply to it.

  Example:
    totals = decoding.teacher_forced_totals(decoder, encoding, batch.captions)
    loss = sum(x.total / jnp.maximum(x.count, 1) for x in totals.values())
  """
  history = captions if history is None else history
  forward = decoder.stepper(encoding).teacher_force(captions, history)
  return loss_totals(forward, captions, weights, token_loss)


def loss_totals(
  forward: Pass, captions: Array, weights: Array | None, token_loss: TokenLoss
) -> dict[str, Totals]:
  """Computes `teacher_forced_totals` from a forward pass over the captions."""
  weights = jnp.ones(()) if weights is None else jax.lax.stop_gradient(weights)
  total = forward.total(token_loss, weights)
  return {"loss": Totals(total, jnp.sum(captions != PAD))} | forward.sown


def _forbid_gradient(result: Array, dropped: _bound.Sown, function: str) -> Array:
  """Returns `result`. If sown losses were `dropped`, differentiating it is an error."""
  message = (
    f"The model sows {', '.join(sorted(dropped))}, which a gradient of "
    f"decoding.{function} would leave out. Use decoding.teacher_forced_totals or "
    "decoding.teacher_forcing, which return the sown losses as well."
  )
  return _jaxprs.without_derivative(result, message) if dropped else result


def scheduled_history(
  decoder: Decoder, encoding: Encoding, captions: Array, keys: Array, probability: Array
) -> Array:
  """Swaps each token for the model's own draw with a probability (Bengio et al. 2015).

  Each draw follows the history with its earlier swaps. `keys` has one for each image.
  """
  _, slots, length = captions.shape
  step = decoder.stepper(encoding)

  def advance(carry: PyTree, now: PyTree) -> PyTree:
    true_words, dropout_keys, draw_keys, coin_keys = now
    state, words = carry
    state, logits = step(state, words, true_words != PAD, dropout_keys)
    swap = jax.vmap(jax.vmap(jax.random.uniform))(coin_keys) < probability
    words = jnp.where(swap, draw(logits, draw_keys), true_words)
    return (state, words), words

  draw_keys = _bound.token_keys(keys, slots, length)
  dropout_keys = _bound.dropout_keys(encoding, slots, length)
  true_words = jnp.moveaxis(captions, 2, 0)
  by_time = (true_words, dropout_keys, draw_keys, _bound.fold_keys(draw_keys, 0))
  start = (step.start(slots, length), jnp.full_like(true_words[0], BOS))
  _, history = _time_loop.scan(advance, start, by_time, decoder.unroll)
  return jnp.moveaxis(history, 0, 2)


_SOWN_BY_NAME = ("attend_", "triple_relations")


def attention_weights(
  decoder: Decoder, regions: Regions | None, graph: SceneGraph | None, captions: Array
) -> dict[str, Array]:
  """Computes the attention weights with which a model reads captions, without dropout.

  Args:
    decoder: the model.
    regions: of B images, as `Decoder.encode` takes them.
    graph: likewise.
    captions: [B, T] one for each image.

  Returns:
    By the name of each `models.Attention` that `step` calls, its [B, T, items] weights.
    So too for what it sows in `intermediates` as `attend_<name>`: the Transformer's
    are its last layer's, as the mean of the heads.
    A `TripleEncoder` adds `triple_relations`: [B, items] positions in the graph.

  Example:
    tokens = decoding.greedy(decoder, encoding, max_length=8)
    weights = decoding.attention_weights(decoder, batch.regions, batch.graph, tokens)
  """
  model = bind(decoder)

  def run(method: str, *arguments: PyTree) -> tuple[PyTree, dict[str, Array]]:
    result, variables = model.apply(method, *arguments, mutable="intermediates")
    sown = traverse_util.flatten_dict(variables.get("intermediates", {}))
    weights = {path[-2]: x[-1] for path, x in sown.items() if path[-1] == "weights"}
    named = (path for path in sown if path[-1].startswith(_SOWN_BY_NAME))
    return result, weights | {path[-1]: sown[path][-1] for path in named}

  def image_weights(
    regions: Regions | None, graph: SceneGraph | None, words: Array
  ) -> dict[str, Array]:
    (memory, state), chosen = run("encode", regions, graph)

    def advance(state: PyTree, word: Array) -> PyTree:
      (state, _), weights = run("step", memory, state, run("embed", word)[0])
      return state, weights

    state = model.reserve(state, words.shape[0])
    return chosen | jax.lax.scan(advance, state, words)[1]

  regions, graph = as_inputs(regions, graph)
  words = words_before(captions[:, None])[..., 0].T
  return jax.vmap(image_weights)(regions, graph, words)
