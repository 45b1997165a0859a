"""Boxes, RoIAlign and the proposal network, against plain Python."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from parsing_samples import iou, random_boxes, truth_of

from sgcap_jax import _boxes
from sgcap_jax.tasks import _parser_tasks
from sgcap_jax.vision._proposals import AnchorScores, ProposalNetwork


def test_deltas_are_faster_rcnns_and_decode_undoes_them():
  box, anchor = np.array([0.2, 0.1, 0.6, 0.9]), np.array([0.2, 0.2, 0.4, 0.6])
  expected = [0.5, 0.25, math.log(2), math.log(2)]
  np.testing.assert_allclose(_boxes.encode(box, anchor), expected, rtol=1e-5)
  boxes, anchors = random_boxes(0, 50), random_boxes(1, 50)
  again = jax.jit(lambda x: _boxes.decode(_boxes.encode(x, anchors), anchors))(boxes)
  np.testing.assert_allclose(again, boxes, atol=1e-5)


def test_a_box_without_area_gives_finite_numbers_and_matches_itself():
  line, other = np.array([0.5, 0.1, 0.5, 0.9]), np.array([0.0, 0, 1, 1])
  assert np.isfinite([_boxes.encode(line, other), _boxes.encode(other, line)]).all()
  assert (_boxes.iou(line, line), _boxes.iou(line, other)) == (1, 0)


@pytest.mark.parametrize("seed", range(3))
def test_suppression_is_greedy_within_each_group(seed):
  rng, boxes = np.random.default_rng(seed), random_boxes(seed, 40)
  scores = np.where(rng.random(40) < 0.8, rng.random(40), -np.inf)
  groups, expected = rng.integers(2, size=40), []
  for i in np.argsort(-scores)[: np.isfinite(scores).sum()]:
    if all(groups[i] != groups[j] or iou(boxes[i], boxes[j]) <= 0.2 for j in expected):
      expected.append(i)
  nms = jax.jit(_boxes.nms, static_argnums=3)
  kept, mask = jax.device_get(nms(boxes, scores, 0.2, 45, groups))
  assert 5 < len(expected) < 30
  assert kept[mask].tolist() == expected


def test_roi_align_is_the_mean_of_bilinear_samples():
  features, boxes = np.random.default_rng(0).random((5, 7, 2), "f"), random_boxes(0, 4)
  boxes[0] = [0, 0, 1, 1]

  def sample(x, y, channel):
    row = [np.interp(7 * x - 0.5, range(7), line) for line in features[..., channel]]
    return np.interp(5 * y - 0.5, range(5), row)

  expected = np.zeros((4, 3, 3, 2))
  for box, i, j, channel in itertools.product(range(4), range(6), range(6), range(2)):
    left, top, right, bottom = boxes[box]
    x, y = left + (right - left) * (j + 0.5) / 6, top + (bottom - top) * (i + 0.5) / 6
    expected[box, i // 2, j // 2, channel] += sample(x, y, channel) / 4
  bins = jax.jit(_boxes.roi_align, static_argnums=2)(features, boxes, 3)
  np.testing.assert_allclose(bins, expected, atol=1e-5)


@pytest.mark.parametrize(("positives", "negatives"), [(9, 20), (2, 20), (9, 1), (0, 0)])
def test_a_draw_is_at_most_half_positive_and_filled_with_negatives(
  positives, negatives
):
  kinds = np.repeat([0, 1, 2], [positives, negatives, 30 - positives - negatives])
  first = np.arange(30) == 1
  draw = jax.jit(_parser_tasks.subsample, static_argnums=3)
  chosen, mask = jax.device_get(
    draw(jax.random.key(0), kinds == 0, kinds == 1, 8, first)
  )
  taken = min(positives, 4)
  counts = np.bincount(kinds[chosen[mask]], minlength=3)
  assert counts.tolist() == [taken, min(negatives, 8 - taken), 0]
  assert len(set(chosen.tolist())) == 8
  assert (1 in chosen[mask]) == (positives > 0)


def test_the_anchors_loss_is_faster_rcnns():
  truth = truth_of([1, 1], [[0.1, 0.1, 0.5, 0.5], [0.6, 0.6, 0.9, 0.9]], [], pad=1)
  anchors = np.float32(
    [
      [0.1, 0.1, 0.5, 0.5],  # positive
      [0.1, 0.1, 0.5, 0.55],  # positive, by its IoU alone
      [0.6, 0.6, 0.8, 0.8],  # positive, as the best for the second box
      [0.6, 0.0, 0.9, 0.3],  # negative
      [0.1, 0.1, 0.5, 0.3],  # neither
      [0.6, 0.6, 1.01, 0.9],  # crosses the border
    ]
  )
  rng = np.random.default_rng(0)
  logits, deltas = rng.standard_normal((6, 2)), 0.2 * rng.standard_normal((6, 4))
  total = 0
  for i, box in enumerate([0, 0, 1, None]):
    total += np.logaddexp(*logits[i]) - logits[i, int(box is not None)]
    if box is not None:
      errors = np.abs(deltas[i] - _boxes.encode(truth.boxes[box], anchors[i]))
      total += np.where(errors < 1 / 9, 4.5 * errors**2, errors - 1 / 18).sum()
  scored = AnchorScores(anchors, jnp.asarray(logits), jnp.asarray(deltas))
  found = jax.jit(lambda key: _parser_tasks.anchor_loss(scored, truth, key, 256))(
    jax.random.key(0)
  )
  assert found == pytest.approx(total / 4, rel=1e-5)

  # With the border's anchors, the last is the second box's best, and the third is not.
  positive, negative, _ = jax.jit(_parser_tasks.label_anchors)(
    anchors, truth, border_anchors=True
  )
  assert np.flatnonzero(positive).tolist() == [0, 1, 5]
  assert np.flatnonzero(negative).tolist() == [3]


def test_each_cell_scores_the_anchors_around_it():
  network, features = ProposalNetwork((0.2, 0.4), width=4), np.zeros((4, 5, 3))
  params = jax.jit(network.init)(jax.random.key(0), features)
  features[0, 4] = 1
  anchors, logits, _ = jax.device_get(jax.jit(network.apply)(params, features))
  centres, sides = jax.device_get(_boxes.centres_and_sides(anchors))
  np.testing.assert_allclose(sides[:6, 1] / sides[:6, 0], [0.5, 1, 2] * 2, rtol=1e-5)
  np.testing.assert_allclose(sides[:6].prod(1), np.repeat([0.04, 0.16], 3), rtol=1e-5)
  is_near = (centres[:, 0] > 0.6) & (centres[:, 1] < 0.5)
  assert logits[is_near].any()
  assert not logits[~is_near].any()
