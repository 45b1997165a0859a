"""Ranking triples, scoring them, and drawing what a parser learns from."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from parsing_samples import CLASSES, PREDICATES, iou, random_boxes, truth_of

from sgcap_jax import _boxes, defaults, models
from sgcap_jax.metrics import _recall
from sgcap_jax.structs import GraphBatch, Parse
from sgcap_jax.tasks._parser_tasks import Relations
from sgcap_jax.tasks._parsing import DELTA_SCALE, Objects, Parsing

PARSING = Parsing(models.MessagePassing(CLASSES, PREDICATES), triple_nms=0.4)
N = 13
PAIRS = list(itertools.permutations(range(N), 2))


def image(seed):
  """A true graph, and objects that are near copies of its own, with random logits."""
  rng, boxes = np.random.default_rng(seed), random_boxes(seed, 6)
  labels = rng.integers(1, 3, 6)
  triples = rng.integers([0, 1, 0], [6, PREDICATES - 1, 6], (rng.integers(1, 9), 3))
  source = np.arange(N) % 6
  objects = Objects(
    boxes=jnp.array(boxes[source] + rng.normal(0, 0.02, (N, 4))),
    labels=jnp.array(np.where(rng.random(N) < 0.9, labels[source], 4)),
    scores=jnp.array(rng.uniform(0.3, 1, N)),
    mask=jnp.arange(N) < N - 1,
  )
  truth = truth_of(labels, boxes, triples, pad=8 - len(triples) + 1)
  return truth, objects, rng.standard_normal((len(PAIRS), PREDICATES))


def best_first(objects, logits, constrained):
  scores, offers = np.asarray(objects.scores), []
  for (s, o), row in zip(PAIRS, logits, strict=True):
    probs = np.exp(row) / np.exp(row).sum()
    ours = [(scores[s] * probs[p] * scores[o], s, p, o) for p in range(1, PREDICATES)]
    if max(s, o) < N - 1:
      offers += [max(ours)] if constrained else ours
  return [offer[1:] for offer in sorted(offers, reverse=True)]


def same(a, triple, b, other, threshold):
  return triple[1] == other[1] and all(
    a.labels[i] == b.labels[j] and iou(a.boxes[i], b.boxes[j]) >= threshold
    for i, j in zip(triple[::2], other[::2], strict=True)
  )


@pytest.mark.parametrize("constrained", [True, False])
def test_recalls_are_those_of_an_exhaustive_count(constrained):
  rank = jax.jit(lambda o, x: PARSING.rank(o, Parse(x), 100, constrained).graph)
  tally, found = _recall.Recall(PREDICATES), []
  for truth, objects, logits in map(image, range(8)):
    places = np.asarray(jax.jit(_recall.ranks)(truth, rank(objects, logits)))
    truth, objects = jax.device_get((truth, objects))
    mask, offers = truth.relation_mask, best_first(objects, logits, constrained)
    tally.add(places[mask], truth.predicates[mask])
    found.append([])
    for (s, o), p in zip(truth.pairs[mask], truth.predicates[mask], strict=True):
      hits = [same(truth, (s, p, o), objects, offer, 0.5) for offer in offers]
      found[-1].append((p, [any(hits[:k]) for k in (20, 50, 100)]))

  def recall(predicates):
    hits = ([hit for p, hit in rows if p in predicates] for rows in found)
    return np.mean([np.mean(x, axis=0) for x in hits if x], axis=0)

  # No image has predicate 3, which counts as 0.
  expected = [*recall({1, 2}), *(recall({1}) + recall({2})) / 3]
  assert 0 < expected[0] < expected[1] < expected[2] < 1
  assert list(tally.scores()) == [
    f"{r}@{k}" for r in ("R", "mR") for k in (20, 50, 100)
  ]
  assert list(tally.scores().values()) == pytest.approx(expected)


def test_a_triple_like_a_better_one_is_suppressed():
  _, objects, logits = image(0)
  offers, plain, expected = (
    best_first(objects, logits, True),
    jax.device_get(objects),
    [],
  )
  for offer in offers:
    if not any(same(plain, offer, plain, kept, 0.4) for kept in expected):
      expected.append(offer)
  graph = jax.jit(lambda *x: PARSING.rank(*x, 30, distinct=True))(
    objects, Parse(logits)
  ).graph
  triples = zip(graph.pairs.tolist(), graph.predicates.tolist(), strict=True)
  assert [(s, p, o) for (s, o), p in triples] == expected[:30] != offers[:30]


def relations(**settings):
  settings = defaults.parsing("full").train.relations.task.to_dict() | settings
  counts = np.array([0, 1, 4, 4, 16]), np.array([0, 1, 4, 16])
  return Relations(PARSING, {}, *counts, **settings)


@pytest.mark.parametrize("proposes", [True, False])
def test_drawn_boxes_and_pairs_have_the_targets_of_what_they_cover(proposes):
  boxes = np.float32([[0, 0, 0.4, 0.4], [0.5, 0.5, 1, 1], [0, 0.6, 0.3, 1]])
  truth = truth_of(
    [2, 3, 4], boxes, [(0, 1, 1), (0, 3, 1), (0, 3, 1), (2, 2, 2)], pad=2
  )
  nearby = np.concatenate([boxes + np.float32([0.02, 0.02, 0, 0]), random_boxes(0, 9)])
  proposed = Objects(nearby, np.zeros(12, int), np.ones(12), np.arange(12) < 11)
  asked, targets = jax.device_get(
    jax.jit(relations(boxes=16, pairs=200).draw)(
      truth, proposed if proposes else None, None, jax.random.key(0)
    )
  )
  assert asked.object_mask.sum() == (14 if proposes else 3)
  covers = {}
  for i in np.flatnonzero(asked.object_mask):
    overlaps = [iou(asked.boxes[i], box) for box in boxes]
    covers[i] = np.argmax(overlaps) if max(overlaps) >= 0.5 else None
    assert targets.classes[i] == (0 if covers[i] is None else covers[i] + 2)
    if covers[i] is not None:
      moved = jax.jit(_boxes.decode)(targets.deltas[i] * DELTA_SCALE, asked.boxes[i])
      np.testing.assert_allclose(moved, boxes[covers[i]], atol=1e-5)
  pairs = asked.pairs[asked.pair_mask].tolist()
  assert sorted(map(tuple, pairs)) == list(itertools.permutations(covers, 2))
  assert targets.predicates[asked.pair_mask].tolist() == [
    [0, 0.5, 0, 0.5] if (covers[s], covers[o]) == (0, 1) else [1, 0, 0, 0]
    for s, o in pairs
  ]


def test_the_loss_is_the_weighted_sum_of_its_three_parts():
  task = relations(predicate_weight=2, box_weight=0.5, smooth_boxes=True, balance=0.5)
  boxes, rng = random_boxes(0, 2), np.random.default_rng(0)
  truth = truth_of([1, 4], boxes, [(0, 2, 1)], pad=1)
  asked, targets = jax.device_get(
    jax.jit(task.draw)(truth, None, None, jax.random.key(0))
  )
  shapes = (6, PREDICATES), (3, CLASSES), (3, CLASSES, 4)
  parse = Parse(*(rng.normal(0, 2, shape) for shape in shapes))

  def wrong(logits, true):
    return np.log(np.exp(logits).sum()) - logits[true]

  class_weights = {1: 25 / 9, 4: 25 / 36}
  expected = 0
  for i in np.flatnonzero(asked.object_mask):
    label = int(asked.labels[i])
    errors = np.abs(parse.deltas[i, label])
    expected += class_weights[label] * wrong(parse.class_logits[i], label) / 2
    expected += 0.5 * np.where(errors < 1, errors**2 / 2, errors - 0.5).sum() / 2
  for e in np.flatnonzero(asked.pair_mask):
    weight, true = (1.5, 2) if asked.labels[asked.pairs[e, 0]] == 1 else (1, 0)
    expected += 2 * weight * wrong(parse.predicate_logits[e], true) / 2
  found = jax.jit(task._losses)(parse, asked, targets, True)
  assert found["loss"] == pytest.approx(expected, rel=1e-5)


class ByLabels(models.Parser):
  """Its logits are parameters, one row for each pair of labels."""

  reads_pixels = False

  def __call__(self, candidates):
    table = self.get_variable("params", "table")
    return Parse(table[*candidates.labels[candidates.pairs.T]])


def test_each_pair_counts_by_its_weight_and_an_unknown_pair_not_at_all():
  rng, triples = np.random.default_rng(0), [(0, 1, 1), (1, 2, 2), (2, 3, 0)]
  truth = truth_of([1, 2, 3], random_boxes(0, 3), triples, pad=1)
  weights = rng.uniform(0.2, 2, (2, 4, 4)).astype(np.float32)
  weights[0, 1, 2] = weights[0, 1, 0] = weights[1] = 0
  graphs = jax.tree.map(lambda x: np.stack([x, x]), truth)
  batch = GraphBatch(np.arange(2), None, graphs, pair_weights=weights)
  table = rng.normal(size=(CLASSES, CLASSES, PREDICATES)).astype(np.float32)
  # There is room for the four known pairs alone, so an unknown one would oust one.
  task = relations(pairs=4, predicate_weight=1, balance=0)
  task.parsing = Parsing(ByLabels(CLASSES, PREDICATES))
  totals = jax.jit(task.loss)({"table": table}, {}, batch, jax.random.key(0), 0)

  nll = np.log(np.exp(table).sum(-1, keepdims=True)) - table
  known = [(0, 1, 1), (2, 3, 0), (0, 0, 2), (2, 0, 1)]
  expected = np.mean([weights[0, s, o] * nll[s + 1, o + 1, p] for s, p, o in known])
  assert totals["loss"].total == pytest.approx(expected, rel=1e-5)


def test_as_annotated_every_true_pair_weighs_the_same_and_none_is_proposed():
  class NoProposals(Parsing):
    finds_objects = True

    def propose(self, frozen, features):
      raise AssertionError

  sparse = truth_of([1, 2], random_boxes(0, 2), [(0, 1, 1)], pad=2)
  crowded = truth_of([1, 2, 3], random_boxes(1, 3), [(0, 2, 1), (2, 3, 0)], pad=1)
  graphs = jax.tree.map(lambda *x: np.stack(x), sparse, crowded)
  table = np.random.default_rng(0).normal(size=(CLASSES, CLASSES, PREDICATES))
  task = relations(pairs=12, predicate_weight=1, balance=0, as_annotated=True)
  task.parsing = NoProposals(ByLabels(CLASSES, PREDICATES))
  batch = GraphBatch(np.arange(2), None, graphs)
  totals = jax.jit(task.loss)({"table": table}, {}, batch, jax.random.key(0), 0)

  nll = np.log(np.exp(table).sum(-1, keepdims=True)) - table
  related = nll[1, 2, 1] + nll[1, 2, 2] + nll[3, 1, 3]
  unrelated = nll[[2, 2, 1, 2, 3], [1, 1, 3, 3, 2], 0].sum()
  assert totals["loss"].total == pytest.approx((related + unrelated) / 12, rel=1e-5)


def test_a_pair_with_a_box_that_matches_no_object_weighs_one():
  boxes = np.float32([[0, 0, 0.4, 0.4], [0.5, 0.5, 1, 1], [0, 0.6, 0.3, 1]])
  truth = truth_of([2, 3], boxes[:2], [(0, 1, 1)])
  proposed = Objects(boxes[2:], np.zeros(1, int), np.ones(1), np.ones(1, bool))
  weights = np.float32([[0, 0.5], [0, 0]])
  draw = jax.jit(relations(boxes=16, pairs=200).draw)
  asked, targets = jax.device_get(
    draw(truth, proposed, None, jax.random.key(0), weights)
  )
  labels = map(tuple, asked.labels[asked.pairs[asked.pair_mask]].tolist())
  drawn = dict(zip(labels, targets.pair_weights[asked.pair_mask], strict=True))
  assert drawn == {(2, 3): 0.5, (2, 0): 1, (0, 2): 1, (3, 0): 1, (0, 3): 1}
