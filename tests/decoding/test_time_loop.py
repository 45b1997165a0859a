"""The loop that defers its weights' gradients, against `lax.scan`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import runs
import samples
from samples import assert_close, matmuls

from sgcap_jax import decoding, metrics, tasks
from sgcap_jax.decoding import _time_loop
from sgcap_jax.structs import Batch

LENGTH = 5
KEYS = jax.random.split(jax.random.key(1), 3)


def weights(seed):
  rng = np.random.default_rng(seed)
  shapes = dict(kernel=(4, 4), table=(7, 4), memory=(3, 6, 4), start=(3, 4))
  shapes |= dict(vector=(4,), inputs=(LENGTH, 3, 4))
  return {name: rng.normal(0, 0.5, x).astype(np.float32) for name, x in shapes.items()}


def loss(scan, w):
  """A kernel used thrice and on either side, a batched operand, and chosen look-ups."""

  def step(carry, x):
    h, word = carry
    h = jnp.tanh(h @ w["kernel"] + (jnp.exp(w["kernel"]) @ x.T).T + w["table"][word])
    scores = jnp.einsum("bd,bnd->bn", h @ w["kernel"], w["memory"])
    h = jnp.einsum("bn,bnd->bd", jax.nn.softmax(scores), w["memory"])
    word = jnp.argmax(h @ jax.lax.stop_gradient(w["table"]).T, axis=-1)
    return (h, word), (h @ w["vector"], word)

  (h, _), (ys, words) = scan(step, (w["start"], jnp.arange(3)), w["inputs"])
  return jnp.sum(h**2) + jnp.sum(jnp.sin(ys) * (1 + words))


@pytest.mark.parametrize("unroll", [False, True])
def test_every_derivative_is_that_of_a_plain_scan(unroll):
  def derivatives(scan, w, direction):
    f = functools.partial(loss, scan)
    forward = jax.jvp(f, (w,), (direction,))
    second = jax.jvp(jax.grad(f), (w,), (direction,))
    some = jax.grad(lambda table: f(w | {"table": table}))(w["table"])
    mapped = jax.vmap(jax.grad(f))(jax.tree.map(lambda *x: jnp.stack(x), w, direction))
    return forward, second, some, mapped

  ours = jax.jit(
    functools.partial(derivatives, functools.partial(_time_loop.scan, unroll=unroll))
  )
  plain = jax.jit(functools.partial(derivatives, jax.lax.scan))
  for seed in range(5):
    arguments = weights(seed), weights(seed + 9)
    assert_close(ours(*arguments), plain(*arguments))


def test_a_kernels_gradient_is_one_matmul_after_the_loop():
  def total(kernel):
    def step(h, _):
      return jnp.tanh(h @ kernel), None

    return _time_loop.scan(step, jnp.ones((3, 4)), jnp.arange(LENGTH), False)[0].sum()

  jaxpr = jax.make_jaxpr(jax.grad(total))(jnp.ones((4, 4))).jaxpr
  (dot,) = (x for x in matmuls(jaxpr) if x.outvars[0].aval.shape == (4, 4))
  assert dot in jaxpr.eqns
  assert [x.aval.shape for x in dot.invars] == [(LENGTH, 3, 4)] * 2


@pytest.mark.parametrize(("length", "has_loop"), [(32, False), (33, True)])
def test_only_short_captions_are_unrolled_in_full(length, has_loop):
  def run(xs):
    return _time_loop.scan(lambda total, x: (total + x, None), 0.0, xs, unroll=True)

  assert ("while" in jax.jit(run).lower(jnp.ones(length)).as_text()) == has_loop


# `test_steering` and `test_precision` have the unrolled gradients of the combined one.
@pytest.mark.parametrize(
  "name", [pytest.param("combined", marks=runs.exhaustive), "unusual"]
)
def test_unrolling_changes_no_caption_loss_or_gradient(name):
  model = samples.Unusual() if name == "unusual" else samples.MODELS[name]
  inputs = samples.inputs(name, 0)
  params = samples.params(model, *inputs)
  batch = Batch(np.arange(3), *inputs, samples.captions(0, [[3, 2], [2, 0], [1, 3]], 3))
  reward = metrics.CiderD.from_references([[[4, 5, 6]], [[5, 6]], [[7, 8], [9]]])

  @functools.partial(jax.jit, static_argnums=0)
  def results(unroll, params):
    captioning = tasks.Captioning(model, None, 3, unroll=unroll)
    both = (
      tasks.CrossEntropy(captioning, scheduled_sampling=0.5),
      tasks.SelfCritical(captioning, reward),
    )

    def loss(params):
      return sum(
        x.loss(params, x.constants, batch, KEYS[0], 99)["loss"].total for x in both
      )

    encoded = captioning.encode(params, None, batch, KEYS[0])
    drawn = decoding.sample(*encoded, KEYS, max_length=3, count=4, no_repeat_ngram=1)
    return jax.value_and_grad(loss)(params), drawn

  assert_close(results(True, params), results(False, params))


def test_unrolling_copies_no_kernel_that_a_vector_scales():
  model, inputs = samples.Normalised(), samples.inputs("", 0)
  captions = samples.captions(0, [[2, 2]] * 3, 2)

  def loss(params):
    decoder = decoding.Decoder(model, params, unroll=True)
    return decoding.teacher_forced_loss(decoder, decoder.encode(*inputs), captions)

  text = jax.jit(jax.grad(loss)).lower(samples.params(model, *inputs)).as_text()
  assert "<3x2x6xf32>" in text and "<3x2x6x6xf32>" not in text
