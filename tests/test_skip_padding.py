"""The packed loop against the plain one."""

import jax
import numpy as np
import pytest
import samples

from sgcap_jax import decoding

MODELS = samples.MODELS | {"unusual": samples.Unusual()}


@pytest.mark.parametrize("name", ["nic", "obj+rel-a", "i+g", "combined", "unusual"])
def test_loss_and_gradients_are_those_of_the_plain_loop(name):
  model, inputs = MODELS[name], samples.inputs(name, 0)
  params = samples.params(model, *inputs)
  keys = jax.random.split(jax.random.key(1), 3)

  def loss(params, captions, weights, skip_padding):
    decoder = decoding.Decoder(model, params)
    encoding = decoder.encode(*inputs, keys)
    return 3 * decoding.teacher_forced_loss(
      decoder, encoding, captions, weights=weights, skip_padding=skip_padding
    )

  both = jax.jit(jax.value_and_grad(loss), static_argnums=3)
  rng = np.random.default_rng(0)
  extremes = [np.full((3, 4), length) for length in (0, 1, 6)]
  for seed, lengths in enumerate([*extremes, *rng.integers(0, 7, (12, 3, 4))]):
    arguments = params, samples.captions(seed, lengths, 6), rng.normal(size=(3, 4))
    jax.tree.map(
      lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-3, atol=2e-4),
      both(*arguments, True),
      both(*arguments, False),
    )
  assert both._cache_size() == 2, "the token count must not set a compiled shape"
