"""The public step, against Optax applied by hand to a plainly written objective."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from sgcap_jax import training
from sgcap_jax.tasks import Totals

RNG = np.random.default_rng(0)
BATCH = RNG.normal(size=(16, 3)).astype(np.float32), RNG.integers(0, 4, (16, 2))
PARAMS = {"w": jnp.array([1.0, -2.0, 0.5])}


class TwoLosses:
  """Each row has its own count in each loss, as it has tokens and objects."""

  constants = None

  def loss(self, params, constants, batch, key, epoch):
    (x, counts), w = batch, params["w"]
    return {
      "loss": Totals(counts[:, 0] @ (x @ w - 1) ** 2, counts[:, 0].sum()),
      "loss/size": Totals(counts[:, 1] @ (x**2 @ w**2), counts[:, 1].sum()),
      "only_logged": Totals(100 * w.sum(), jnp.int32(1)),
    }


def objective(params):
  (x, counts), w = BATCH, params["w"]
  losses = (x @ w - 1) ** 2, x**2 @ w**2
  return sum(jnp.average(y, weights=counts[:, i]) for i, y in enumerate(losses))


@pytest.mark.parametrize(
  ("optimizer", "accumulate", "is_mapped"),
  [
    # Plain SGD alone shows any error in the gradient's scale.
    *(
      (optax.sgd(0.1), pieces, mapped) for pieces in (1, 2) for mapped in (False, True)
    ),
    (optax.adamw(0.1), 2, True),
    (optax.lbfgs(), 1, False),
    (optax.lbfgs(), 2, True),
  ],
)
def test_any_optimiser_minimises_each_loss_over_its_own_count(
  optimizer, accumulate, is_mapped
):
  @jax.jit
  def by_hand(params, state):
    value, grads = jax.value_and_grad(objective)(params)
    updates, state = optimizer.update(
      grads, state, params, value=value, grad=grads, value_fn=objective
    )
    return optax.apply_updates(params, updates), state

  state, batch = training.TrainState.create(PARAMS, optimizer), BATCH
  step = jax.jit(training.make_step(TwoLosses(), optimizer, accumulate=accumulate))
  if is_mapped:
    parallel = training.Parallel()
    stage = training.Stage("fit", TwoLosses(), optimizer, training.Schedule(1))
    update = stage.compile_update(parallel, accumulate=accumulate)
    state, batch = parallel.replicate(jax.device_get(state)), parallel.shard(BATCH)

    def step(state, batch):
      return update(state, (jax.random.key(0), None), batch)

  expected = PARAMS, optimizer.init(PARAMS)
  for _ in range(3):
    before, expected = objective(expected[0]), by_hand(*expected)
    state, means = step(state, batch)
    assert float(means["loss"] + means["loss/size"]) == pytest.approx(
      float(before), rel=1e-4
    )
  np.testing.assert_allclose(state.params["w"], expected[0]["w"], atol=1e-4)
  assert objective(state.params) < objective(PARAMS)


def test_a_runs_optimiser_can_be_chained():
  own, found = training.make_optimizer(0.1), []
  for optimizer in (own, optax.chain(own, optax.scale(0.5))):
    step = jax.jit(training.make_step(TwoLosses(), optimizer))
    state, _ = step(training.TrainState.create(PARAMS, optimizer), BATCH)
    found.append(state.params["w"] - PARAMS["w"])
  np.testing.assert_allclose(found[1], found[0] / 2, rtol=1e-4)


@pytest.mark.parametrize(
  ("mode", "batch_size", "accumulate"),
  [
    ("shard_map", 2, 1),
    ("shard_map", 13, 1),
    ("shard_map", 16, 3),
    ("shard_map", 5, 8),
    ("pmap", 11, 2),
  ],
)
def test_a_batch_that_does_not_divide_gives_the_same_update(
  mode, batch_size, accumulate
):
  parallel, optimizer = training.Parallel(mode), optax.sgd(0.1)
  x, counts = batch = tuple(rows[:batch_size] for rows in BATCH)
  step = training.make_step(
    TwoLosses(),
    optimizer,
    accumulate=accumulate,
    axis=parallel.axis,
    batch_size=batch_size,
  )
  update = parallel.map(lambda state, _, rows: step(state, rows), is_update=True)
  state = jax.device_get(training.TrainState.create(PARAMS, optimizer))
  state, means = update(
    parallel.replicate(state), None, parallel.shard(batch, batch_size)
  )
  w, shares = np.asarray(PARAMS["w"]), counts / counts.sum(axis=0)
  gradient = 2 * (shares[:, 0] * (x @ w - 1)) @ x + 2 * w * (shares[:, 1] @ x**2)
  np.testing.assert_allclose(state.params["w"], w - 0.1 * gradient, rtol=1e-5)
  assert float(means["loss"]) == pytest.approx(shares[:, 0] @ (x @ w - 1) ** 2, 1e-5)
