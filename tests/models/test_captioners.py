"""The captioners against their equations."""

import dataclasses
import functools

import equations
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import samples

from sgcap_jax import UserError, decoding, models
from sgcap_jax._text.vocabulary import BOS

CAPTIONS = samples.captions(0, [[4, 2]] * 3, 4)
every_model = pytest.mark.parametrize("name", samples.MODELS)


@functools.partial(jax.jit, static_argnums=0)
def logits(model, params, inputs, keys=None):
  decoder = decoding.Decoder(model, params)
  encoding = decoder.encode(*inputs, keys)
  return decoding.teacher_forced_logits(decoder, encoding, CAPTIONS)


def setting(name, seed):
  model, inputs = samples.MODELS[name], samples.inputs(name, seed)
  return model, samples.params(model, *inputs, seed), inputs


@every_model
def test_logits_follow_the_equations(name):
  for seed in range(4):
    model, params, inputs = setting(name, seed)
    found = np.asarray(logits(model, params, inputs))
    for image, slot in np.ndindex(CAPTIONS.shape[:2]):
      words = [BOS, *CAPTIONS[image, slot, :-1]]
      expected = equations.logits(model, params, inputs, image, words)
      np.testing.assert_allclose(found[image, slot], expected, atol=2e-5)


# These have every kind of layer. The equations, which all are held to, know no padding.
@pytest.mark.parametrize("name", ["obj+rel-a", "rel-lstm", "i+g", "combined"])
def test_more_padding_changes_nothing(name):
  model, params, inputs = setting(name, 1)
  noise = samples.inputs(name, 2, sizes=[(0, 0, 0)] * 3, room=(2, 3, 4))
  regions, graph = jax.tree.map(lambda *x: np.concatenate(x, axis=1), inputs, noise)
  regions = regions and regions.replace(whole=inputs[0].whole)
  np.testing.assert_allclose(
    logits(model, params, (regions, graph)), logits(model, params, inputs), atol=1e-5
  )


@every_model
def test_the_order_of_regions_and_objects_changes_nothing(name):
  model, params, (regions, graph) = setting(name, 2)
  expected = logits(model, params, (regions, graph))

  def reorder(struct, order, *fields):
    return struct.replace(**{f: getattr(struct, f)[:, order] for f in fields})

  rng = np.random.default_rng(0)
  for _ in range(5):
    if regions:
      regions = reorder(regions, rng.permutation(4), "features", "boxes", "mask")
    if graph:
      order = rng.permutation(5)
      graph = reorder(graph, order, "labels", "boxes", "object_mask", "label_vectors")
      graph = graph.replace(pairs=np.argsort(order)[graph.pairs])
    found = logits(model, params, (regions, graph))
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_an_ensemble_averages_probabilities():
  model, params, inputs = setting("combined", 0)
  members = {"members_0": params, "members_1": samples.params(model, *inputs, 1)}
  probs = [
    np.exp(equations.log_softmax(np.asarray(logits(model, own, inputs))))
    for own in members.values()
  ]
  found = logits(models.Ensemble((model, model)), members, inputs)
  np.testing.assert_allclose(np.exp(found), np.mean(probs, axis=0), atol=1e-5)


def test_a_repeated_triple_gives_its_place_to_the_next():
  graph = jax.tree.map(lambda x: x[0], samples.inputs("rel", 0)[1])
  graph = graph.replace(
    labels=np.array([1, 2, 1, 3, 0]),
    pairs=np.array([[0, 1], [2, 1], [1, 0], [0, 3], [3, 0], [0, 0]]),
    predicates=np.zeros(6, int),
    label_vectors=np.float32([[3], [30], [3], [300], [0]]),
    predicate_vectors=np.zeros((6, 1), np.float32),
  )
  items = jax.jit(models.TripleEncoder(count=3).apply)({}, graph)
  np.testing.assert_allclose(items.values[:, 0], [11, 11, 101], rtol=1e-6)
  assert items.mask.all()


def test_an_empty_graph_has_finite_gradients():
  model, inputs = samples.MODELS["combined"], samples.inputs("", 0, [(0, 0, 0)] * 3)
  params = samples.params(model, *inputs)
  grads = jax.jit(jax.grad(lambda p: logits(model, p, inputs).sum()))(params)
  assert all(np.isfinite(g).all() for g in jax.tree.leaves(grads))


def test_dropout_follows_the_image_and_differs_between_its_captions():
  model, params, inputs = setting("combined", 0)
  same = jax.tree.map(lambda x: x[[0, 0, 0]], inputs)
  keys = jax.random.split(jax.random.key(0))[jnp.array([0, 1, 0])]
  first_word = np.asarray(logits(model, params, same, keys))[:, :, 0]
  np.testing.assert_allclose(first_word[0], first_word[2], atol=1e-6)
  assert not np.allclose(first_word[0], first_word[1], atol=1e-3)
  assert not np.allclose(first_word[0, 0], first_word[0, 1], atol=1e-3)


@pytest.mark.parametrize(
  ("name", "changes", "hidden_input", "message"),
  [
    ("obj", {}, "no-regions", "regions.source"),
    ("rel-mean", {}, "no-graph", "graphs.source"),
    ("i+g", {}, "no-graph", "graphs.source"),
    ("i", {}, "no-regions", "regions.source"),
    ("i", {"variant": "x"}, "", r"choose one of: i, g, i\+g"),
    ("combined", {"encoder": None}, "", "model.encoder"),
    ("combined", {"triple_encoder": None}, "", "model.triple_encoder"),
    ("rel-mean", {"encoder": None}, "", "model.encoder"),
  ],
)
def test_a_missing_input_names_its_key(name, changes, hidden_input, message):
  model = dataclasses.replace(samples.MODELS[name], **changes)
  with pytest.raises(UserError, match=message):
    samples.params(model, *samples.inputs(hidden_input, 0))


def test_a_scored_gcn_starts_from_modulated_embeddings():
  graph = jax.tree.map(lambda x: x[0], samples.inputs("g", 0)[1])
  scores = np.array([1, 0.5, 0.1, 0.01, 0, *[0.3] * 6], np.float32)
  gcn = models.GatedGCN(samples.LABELS, 4, layers=0, scored=True)
  p = jax.jit(gcn.init)(jax.random.key(0), graph)["params"]
  e = p["embed"]["embedding"][np.hstack([graph.labels, graph.predicates])]
  for given, s in ((scores, scores), (None, np.ones(11))):
    z = 0.5 + np.log(np.maximum(s, 0.01))[:, None] / 4
    found = jax.jit(gcn.apply)({"params": p}, graph.replace(scores=given)).values[:, :4]
    np.testing.assert_allclose(
      found, e * (1 + p["gamma"] * z) + p["beta"] * z, atol=1e-5
    )
