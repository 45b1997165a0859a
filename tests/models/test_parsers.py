"""The parsers against NumPy transcriptions of their equations."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from parsing_samples import CLASSES, PREDICATES, candidates, iou, truth_of

from sgcap_jax import models, vision
from sgcap_jax.models import _frequency, _message_passing, _parser

SIZES = dict(num_classes=CLASSES, num_predicates=PREDICATES, pool_size=2)
GRAPHS = [
  jax.device_get(truth_of(labels, [[0, 0, 1, 1]] * len(labels), triples))
  for labels, triples in [
    ([1, 2, 2], [(0, 3, 1), (0, 3, 2), (1, 1, 2)]),
    ([1, 2, 3], [(0, 1, 1), (2, 2, 1)]),
  ]
]


def passing(**settings):
  return models.MessagePassing(**SIZES, hidden=6, fc_width=7, **settings)


PARSERS = {
  "pixels": passing(),
  "labels": passing(inputs="labels, geometry", pooling="gated_mean"),
  "both": passing(inputs="pixels,labels,geometry", pooling="max"),
  "factorizable": models.FactorizableNet(**SIZES, hidden=8, subgraphs=20),
  "frequency": models.FrequencyBaseline(**SIZES, inputs="labels,pixels", fc_width=7),
  "fusion": models.Fusion(CLASSES, PREDICATES, hidden=6, fc_width=7),
  "rivals": models.Fusion(CLASSES, PREDICATES, "pixels,rivals", hidden=6, fc_width=7),
}


def random_params(model):
  rng = np.random.default_rng(0)
  shapes = jax.eval_shape(model.init, jax.random.key(0), candidates())["params"]
  params = jax.tree.map(lambda x: rng.normal(0.05, 0.4, x.shape).astype("f"), shapes)
  return model.initial_params(params, GRAPHS, None)


def run(model, params, asked):
  return jax.jit(model.apply)({"params": params}, asked)


def relu(x):
  return np.maximum(x, 0)


def sigmoid(x):
  return 1 / (1 + np.exp(-x))


def affine(layer, x):
  return x @ layer["kernel"] + layer.get("bias", 0)


def union(a, b):
  return np.concatenate([np.minimum(a, b)[:2], np.maximum(a, b)[2:]])


roi_align = jax.jit(vision.roi_align, static_argnums=(2, 3))


def pooled(asked, box):
  return np.asarray(roi_align(asked.features, box[None], 2), float)[0]


def assert_parse(found, predicates, classes, deltas):
  np.testing.assert_allclose(found.predicate_logits, predicates, atol=2e-4, rtol=2e-4)
  np.testing.assert_allclose(found.class_logits, classes, atol=2e-4, rtol=2e-4)
  np.testing.assert_allclose(found.deltas.reshape(4, -1), deltas, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize(
  ("pooling", "rounds"),
  [("gated", 2), ("gated", 0), ("gated_mean", 2), ("mean", 1), ("max", 2)],
)
def test_message_passing_follows_its_equations(pooling, rounds):
  model, asked = passing(pooling=pooling, rounds=rounds), candidates()
  p, boxes = random_params(model), np.asarray(asked.boxes)
  pairs = [tuple(pair) for pair in asked.pairs.tolist()]

  def gru(name, x, h):
    wz, wr, wc = np.split(affine(p[name]["W"], x), 3)
    uz, ur = np.split(affine(p[name]["U_gates"], h), 2)
    z, r = sigmoid(wz + uz), sigmoid(wr + ur)
    return (1 - z) * h + z * np.tanh(wc + affine(p[name]["U"], r * h))

  def read(kind, box):
    x = relu(affine(p[f"{kind}_pixels"]["fc6"], pooled(asked, box).ravel()))
    return affine(p[f"{kind}_input"], relu(affine(p[f"{kind}_pixels"]["fc7"], x)))

  def gate(name, h, e):
    return sigmoid(affine(p[name], np.r_[h, e])) if "gated" in pooling else 1

  pool = {"mean": np.mean, "max": np.max}
  h = [gru("node_gru", read("node", box), np.zeros(6)) for box in boxes]
  e = {
    (i, j): gru("edge_gru", relu(read("edge", union(boxes[i], boxes[j]))), np.zeros(6))
    for i, j in pairs
  }
  for _ in range(rounds):
    for (i, j), edge in list(e.items()):
      sent = [gate("w1", h[i], edge) * h[i], gate("w2", h[j], edge) * h[j]]
      e[i, j] = gru("edge_gru", pool.get(pooling, np.sum)(sent, axis=0), edge)
    for i in range(4):
      sent = [gate("w3", h[i], e[s, o]) * e[s, o] for s, o in pairs if s == i]
      sent += [gate("w4", h[i], e[s, o]) * e[s, o] for s, o in pairs if o == i]
      message = (pool | {"gated_mean": np.mean}).get(pooling, np.sum)(sent, axis=0)
      h[i] = gru("node_gru", message, h[i])
  assert_parse(
    run(model, p, asked),
    [affine(p["predicates"], e[pair]) for pair in pairs],
    affine(p["classes"], np.array(h)),
    affine(p["deltas"], np.array(h)),
  )


def clustered(asked, most):
  asked = jax.device_get(asked)
  boxes, pairs, scores = asked.boxes, asked.pairs.tolist(), asked.scores
  unions = [union(boxes[i], boxes[j]) for i, j in pairs]
  founders, home = [], {}
  for pair in sorted(
    range(len(pairs)), key=lambda k: -scores[np.array(pairs[k])].prod()
  ):
    if pair not in home and len(founders) < most:
      for other, box in enumerate(unions):
        if other not in home and iou(box, unions[pair]) >= 0.5:
          home[other] = len(founders)
      founders.append(unions[pair])
  nearest = [np.argmax([iou(box, founder) for founder in founders]) for box in unions]
  return founders, [home.get(pair, nearest[pair]) for pair in range(len(pairs))]


@pytest.mark.parametrize("most", [3, 40])
def test_subgraphs_are_founded_and_claimed_best_first(most):
  founders, expected = clustered(candidates(9), most)
  boxes, home = jax.jit(_message_passing.cluster, static_argnums=1)(candidates(9), most)
  assert 3 <= len(founders) < 30
  assert home.tolist() == expected
  np.testing.assert_array_equal(boxes[: len(founders)], founders)


def test_factorizable_net_follows_its_equations():
  model, asked = PARSERS["factorizable"], candidates()
  p, pairs = random_params(model), asked.pairs.tolist()
  founders, home = clustered(asked, 20)
  members = [
    sorted({i for pair, k in zip(pairs, home, strict=True) if k == g for i in pair})
    for g in range(len(founders))
  ]
  assert min(map(len, members)) < 4

  def conv(name, x):
    padded, kernel = np.pad(x, [(1, 1), (1, 1), (0, 0)]), p[name]["kernel"]
    terms = (padded[i : i + 2, j : j + 2] @ kernel[i, j] for i, j in np.ndindex(3, 3))
    return sum(terms) + p[name]["bias"]

  def of(name, x):
    return affine(p[name], relu(x))

  def attend(scores, values):
    weights = np.exp((scores - scores.max()) / 2)  # sqrt(hidden / 2) = 2
    return weights / weights.sum() @ values

  o = np.array([pooled(asked, box).ravel() for box in asked.boxes])
  o = of("object2", affine(p["object1"], o))
  s = [
    conv("subgraph2", relu(conv("subgraph1", pooled(asked, box)))) for box in founders
  ]
  s = np.reshape(s, (len(founders), 4, 8))
  new_o, new_s = o.copy(), s.copy()
  for i in range(4):
    cells = np.concatenate([s[k] for k in range(len(s)) if i in members[k]])
    new_o[i] += of("W_objects", attend(of("B", cells) @ of("A", o[i]), cells))
  for k, x in np.ndindex(len(s), 4):
    inside = o[members[k]]
    new_s[k, x] += of("W_subgraphs", attend(of("D", inside) @ of("C", s[k, x]), inside))
  maps = [
    of("W_s", new_o[i]) + of("W_o", new_o[j]) + of("W_r", new_s[k])
    for (i, j), k in zip(pairs, home, strict=True)
  ]
  predicates = [
    of("predicates", of("relation", of("bottleneck", z).ravel())) for z in maps
  ]
  assert_parse(run(model, p, asked), predicates, of("classes", new_o), of("deltas", o))


def test_the_frequency_baseline_counts():
  model = models.FrequencyBaseline(CLASSES, PREDICATES)
  params = model.initial_params({}, GRAPHS, None)
  asked = candidates().replace(
    labels=jnp.array([1, 2, 0, 2]), pairs=jnp.array([[0, 1], [1, 0], [1, 3], [2, 1]])
  )
  counts = np.exp(run(model, params, asked).predicate_logits)
  expected = [[4, 1, 0, 2], [4, 0, 0, 0], [3, 1, 0, 0], [7, 2, 1, 2]]
  np.testing.assert_allclose(counts, expected, atol=1e-5)


def smoothed_prior(subject, object_):
  def n(s, o):
    counts = np.zeros(PREDICATES)
    for graph in GRAPHS:
      pairs = itertools.permutations(range(len(graph.labels)), 2)
      related = zip(graph.pairs, graph.predicates, strict=True)
      for (i, j), predicate in [*((pair, 0) for pair in pairs), *related]:
        counts[predicate] += s in (0, graph.labels[i]) and o in (0, graph.labels[j])
    return counts

  def unit(x):
    return x / x.sum()

  base = unit(n(0, 0) + 1)
  apart = unit(n(subject, 0) + 300 * base) * unit(n(0, object_) + 300 * base) / base
  return unit(n(subject, object_) + 30 * unit(apart))


def test_fusion_follows_its_equations():
  model, asked = PARSERS["fusion"], candidates().replace(labels=jnp.array([1, 2, 0, 3]))
  p, boxes = random_params(model), np.asarray(asked.boxes)
  means = np.asarray(roi_align(asked.features, boxes, 8, 1)).mean(axis=(1, 2))
  v = relu(
    affine(p["box"], means) + affine(p["place"], jax.jit(_parser.box_geometry)(boxes))
  )
  classes = affine(p["classes"], v)
  labels = [1, 2, classes[2, 1:].argmax() + 1, 3]
  nodes = p["labels"]["embedding"][labels] + affine(p["pixels"], v) / 10
  places, predicates = jax.jit(_parser.pair_geometry)(*boxes[asked.pairs.T]), []
  for (i, j), g in zip(asked.pairs.tolist(), np.asarray(places), strict=True):
    prior = smoothed_prior(labels[i], labels[j])
    related = 1 - prior[0]
    read = np.r_[np.log(related) / 2 + 1.5, 3 * np.sqrt(prior[1:] / related), g]
    x = relu(affine(p["W"], read) + nodes[i, :6] + nodes[j, 6:])
    predicates.append(np.log(prior) + affine(p["W_2"], relu(affine(p["W_1"], x))))
  assert_parse(run(model, p, asked), predicates, classes, affine(p["deltas"], v))


def test_a_shirt_is_shared_among_the_men_by_their_overlap_and_scores():
  shirt, wearer, beside = [0.1, 0.2, 0.3, 0.4], [0, 0, 0.4, 1], [0.25, 0, 0.6, 1]
  asked = candidates(pad=1).replace(
    boxes=jnp.array([shirt, wearer, beside, [0.8, 0, 1, 1], shirt]),
    scores=jnp.array([1, 0.8, 0.5, 0.9, 1]),
  )
  shares = _frequency._shares_among_rivals(asked, jnp.array([1, 2, 2, 3, 2]))
  men = np.array([1.01 * 0.8, 0.26 * 0.5])
  np.testing.assert_allclose(shares[0], [0, *men / men.sum(), 1, 0], atol=1e-5)


def test_in_training_the_prior_is_that_of_the_other_images():
  model = models.Fusion(CLASSES, PREDICATES, inputs="labels,geometry", hidden=6)
  params = random_params(model)
  asked = candidates().replace(labels=jnp.array([1, 2, 0, 2]))
  triples = [(0, 3, 1), (0, 3, 2), (1, 1, 2)]
  own = truth_of([1, 2, 2], [[0, 0, 1, 1]] * 3, triples, pad=2)
  found, without, whole = (
    run(model, *x).predicate_logits
    for x in [
      (params, asked.replace(counted=own)),
      (model.initial_params(params, GRAPHS[1:], None), asked),
      (params, asked),
    ]
  )
  np.testing.assert_allclose(found, without, atol=1e-5)
  assert np.abs(found - whole).max() > 0.1


@pytest.mark.parametrize("name", PARSERS)
def test_padding_changes_nothing_and_no_objects_is_ordinary(name):
  model = PARSERS[name]
  params = random_params(model)
  plain, padded = (run(model, params, candidates(pad=pad)) for pad in (0, 3))
  for a, b in zip(jax.tree.leaves(plain), jax.tree.leaves(padded), strict=True):
    np.testing.assert_allclose(a, np.asarray(b)[: len(a)], atol=1e-4, rtol=1e-4)

  def total(params):
    parse = model.apply({"params": params}, candidates(0, pad=3))
    return sum(x.sum() for x in jax.tree.leaves(parse))

  results = jax.jit(jax.value_and_grad(total))(params)
  assert all(np.isfinite(x).all() for x in jax.tree.leaves(results))


def test_fc6_and_fc7_start_from_the_backbones_if_they_fit():
  model = PARSERS["pixels"]
  params = random_params(model)
  layers = jax.tree.map(np.ones_like, params["node_pixels"])
  started = model.initial_params(params, [], layers)
  assert started["node_pixels"] is started["edge_pixels"] is layers
  assert (
    model.initial_params(params, [], jax.tree.map(lambda x: x[1:], layers)) is params
  )
