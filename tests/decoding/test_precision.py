"""bfloat16 against float32, and float32 at the precision that users get."""

import dataclasses
import re
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import samples
from flax import traverse_util
from samples import matmuls

from sgcap_jax import decoding, metrics, models, tasks
from sgcap_jax._runtime.parallel import Parallel
from sgcap_jax.data._batches.random_batches import random_batch

WORDS, LABELS, WIDTH = 300, 40, 32
KEY = jax.random.key(0)
VECTORS = np.random.default_rng(0).normal(size=(LABELS, 16)).astype(np.float32)


def batch_of(images):
  sizes = dict(length=6, regions=6, width=24, objects=8, relations=10)
  return random_batch(images, words=WORDS, labels=LABELS, **sizes)


def documented(name):
  """A class of docs/extending.md, as it stands there."""
  page = (Path(__file__).parents[2] / "docs" / "extending.md").read_text("utf-8")
  blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
  scope = {"__name__": __name__}
  exec(next(block for block in blocks if f"class {name}(" in block), scope)
  return scope[name]


class Bare(models.Captioner):
  """It has no Flax layers, so nothing can know its table, kernels and bias by type."""

  def setup(self):
    def param(name, *shape):
      return self.param(name, nn.initializers.normal(0.2), shape)

    self.table, self.bias = param("table", WORDS, WIDTH), param("bias", 1, WIDTH)
    self.start, self.kernel = param("start", 24, WIDTH), param("kernel", WIDTH, WIDTH)

  def encode(self, regions, graph):
    return (), regions.whole @ self.start

  def embed(self, word):
    return word

  def step(self, memory, h, word):
    h = jnp.tanh(
      jnp.einsum("h,gh->g", h, self.kernel) + self.table[word] + self.bias[0]
    )
    return h, h

  def readout(self, h):
    return self.table @ h


def captioner(name):
  gcn, triples = models.GatedGCN(LABELS, WIDTH), models.TripleEncoder("lstm")
  if name == "documented":
    encoder = documented("TripleMLP")(LABELS, WIDTH)
    return documented("GatedGRU")(WORDS, encoder, WIDTH)
  return {
    "combined": models.CombinedCaptioner(WORDS, WIDTH, 0.5, 16, gcn, normalize=True),
    "cascade": models.CascadeCaptioner(WORDS, WIDTH, encoder=gcn),
    "hierarchical": models.HierarchicalCaptioner(WORDS, hidden=WIDTH, encoder=triples),
    "bare": Bare(),
  }[name]


def errors(found, exact):
  """By name, for each gradient that is not negligible."""
  found, exact = (traverse_util.flatten_dict(x, sep="/") for x in (found, exact))
  norms = {name: np.linalg.norm(x) for name, x in exact.items()}
  return {
    name: np.linalg.norm(found[name] - exact[name]) / norm
    for name, norm in norms.items()
    if norm > 1e-4 * max(norms.values())
  }


@pytest.mark.parametrize(
  ("name", "options"),
  [
    ("combined", dict(unroll=True)),
    ("cascade", {}),
    ("hierarchical", dict(skip_padding=True)),
    ("documented", {}),
    ("bare", dict(unroll=True)),
  ],
)
def test_each_bfloat16_gradient_is_near_the_float32_one(name, options, request):
  if name != "bare":
    request.getfixturevalue("lengthy")
  batch, exact = batch_of(384), tasks.Captioning(captioner(name), None, 0, VECTORS)
  params = jax.jit(exact.init)(KEY, batch)

  def gradients(captioning):
    task = tasks.CrossEntropy(captioning)

    def loss(params, batch):
      return task.loss(params, task.constants, batch, KEY, 0)["loss"].total

    return jax.jit(jax.grad(loss))(params, batch)

  rough = gradients(dataclasses.replace(exact, dtype=jnp.bfloat16, **options))
  assert {x.dtype.name for x in jax.tree.leaves(rough)} == {"float32"}
  found = errors(rough, gradients(exact))
  tables = [x for x in traverse_util.flatten_dict(params, sep="/") if "embedding" in x]
  assert set(tables) <= found.keys()
  assert {name: error for name, error in found.items() if not error < 0.05} == {}
  assert max(found.values()) > 1e-3  # So it was bfloat16.


def test_large_logits_are_not_rounded():
  model, inputs = samples.MODELS["obj"], samples.inputs("obj", 0)
  params = samples.params(model, *inputs)
  params["logits"]["kernel"] *= 20
  params["logits"]["bias"] *= 0
  captions = samples.captions(0, [[5, 5]] * 3, 5)

  @jax.jit
  def run(params):
    decoder = decoding.Decoder(model, params, dtype=jnp.bfloat16)
    return decoding.teacher_forced_logits(decoder, decoder.encode(*inputs), captions)

  logits = np.asarray(run(params))
  assert logits.dtype == jnp.float32 and np.abs(logits).max() > 8
  assert np.mean(logits == logits.astype(jnp.bfloat16)) < 0.01


ONE_LAYER = captioner("combined").clone(encoder=models.GatedGCN(LABELS, WIDTH, 1))


def matmuls_of_a_step(stage, dtype):
  batch = batch_of(2)
  captioning = tasks.Captioning(ONE_LAYER, None, 0, VECTORS, dtype)
  task = tasks.CrossEntropy(captioning)
  if stage == "self_critical":
    reward = metrics.CiderD.from_references([[[4, 5]], [[5]]])
    task = tasks.SelfCritical(captioning, reward, baseline="greedy")

  def loss(params):
    return task.loss(params, task.constants, batch, KEY, 0)["loss"].total

  params = jax.eval_shape(captioning.init, KEY, batch)
  found = list(matmuls(jax.make_jaxpr(jax.grad(loss))(params).jaxpr))
  assert len(found) > 50
  return found


@pytest.mark.parametrize("stage", ["cross_entropy", "self_critical"])
def test_every_matmul_has_the_compute_type(stage):
  rough = matmuls_of_a_step(stage, jnp.bfloat16)
  wide = [x for x in rough if {v.aval.dtype.name for v in x.invars} != {"bfloat16"}]
  # Only the forward pass of `encode`, which the greedy baseline repeats.
  one = jax.tree.map(lambda x: x[0], batch_of(2))
  model = ONE_LAYER
  inputs = tasks.Captioning(model).inputs(one, VECTORS)
  params = jax.eval_shape(model.init, KEY, *inputs, np.int32(0))
  encode = jax.make_jaxpr(lambda *args: model.apply(*args, method="encode"))
  passes = 2 if stage == "self_critical" else 1
  assert len(wide) == passes * len(list(matmuls(encode(params, *inputs).jaxpr)))
  assert {dot.params["precision"] for dot in wide} == {(jax.lax.Precision.HIGH,) * 2}
  exact = matmuls_of_a_step(stage, jnp.float32)
  assert {dot.params["precision"] for dot in exact} == {
    (jax.lax.Precision.HIGHEST,) * 2
  }


@pytest.mark.parametrize(("chosen", "text"), [(None, "HIGHEST"), ("high", "HIGH")])
def test_any_task_computes_in_float32_unless_the_user_says_otherwise(chosen, text):
  parallel = Parallel(devices=jax.devices()[:1])
  batch = parallel.shard(np.ones((2, 2), np.float32))
  with jax.default_matmul_precision(chosen):
    mapped = parallel.map(lambda _, __, x: x @ x, is_update=False)
    assert f"precision = [{text}, {text}]" in mapped.lower(0, 0, batch).as_text()


class Narrow(Bare):
  """It names the compute type itself."""

  def encode(self, regions, graph):
    return (), jnp.zeros(WIDTH, jnp.bfloat16)


def test_a_model_may_start_its_state_in_bfloat16_from_numpy_inputs():
  batch = batch_of(2)
  params = jax.jit(tasks.Captioning(Narrow()).init)(KEY, batch)

  @jax.jit
  def loss(params):
    decoder = decoding.Decoder(Narrow(), params, dtype="bfloat16")
    encoding = decoder.encode(batch.regions, batch.graph)
    return decoding.teacher_forced_loss(decoder, encoding, batch.captions)

  uniform = np.log(WORDS) * np.count_nonzero(batch.captions)
  assert float(loss(params)) == pytest.approx(uniform, rel=0.1)
