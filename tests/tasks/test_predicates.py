"""The predicate that a pair of boxes gets, given what captions would say of it."""

import numpy as np
import pytest

from sgcap_jax.tasks._grounding import likeliest_triples
from sgcap_jax.tasks._parsing import Objects
from sgcap_jax.tasks._predicates import Predicates

STREET, BUS, KITE = [0, 0.6, 1, 1], [0.2, 0.3, 0.6, 0.7], [0.7, 0, 0.8, 0.1]
MAN, BAT = [0.3, 0.2, 0.6, 0.9], [0.5, 0.3, 0.7, 0.4]


@pytest.mark.parametrize(
  ("said", "boxes", "expected"),
  [
    ({"park on": 0.4, "drive down": 0.3, "on": 0.1}, (BUS, STREET), ("on", 0.8)),
    ({"park on": 0.6, "on": 0.3}, (BUS, STREET), ("park on", 0.6)),
    ({"ride": 0.4, "ride on": 0.2, "on": 0.3}, (BUS, STREET), ("ride", 0.6)),
    ({"swing": 0.4, "hold": 0.3, "with": 0.2}, (MAN, BAT), ("hold", 0.7)),
    ({"in front of": 0.4, "in": 0.3}, (BUS, STREET), ("in front of", 0.4)),
    ({"on": 0.7, "over": 0.2}, (KITE, STREET), ("over", 0.2)),
    ({"on": 0.7, "under": 0.1}, (STREET, [0.4, 0.6, 0.5, 0.7]), ("under", 0.1)),
    ({"hold": 0.5, "with": 0.2, "fly": 0.3}, (MAN, KITE), ("fly", 0.3)),
    ({"sur": 0.5, "dans": 0.2}, (KITE, STREET), ("sur", 0.5)),
  ],
)
def test_the_most_exact_sure_predicate_that_the_boxes_allow(said, boxes, expected):
  predicates = Predicates(list(said))
  chances = predicates.chances(np.array([[*said.values()]]), *np.array(boxes)[:, None])
  (chosen,), (chance,) = predicates.choose(chances)
  assert (list(said)[chosen], chance) == (expected[0], pytest.approx(expected[1]))


def test_a_triple_is_surer_with_surer_objects_and_padding_scores_nothing():
  def scores(object_score):
    boxes, mask = np.array([BUS, STREET, STREET]), np.array([True, True, False])
    objects = Objects(boxes, np.ones(3, int), np.array([object_score, 0.9, 0]), mask)
    probabilities = np.tile([0.2, 0.8], (6, 1))
    return likeliest_triples(Predicates(["on"]), objects, probabilities).scores

  odds = np.exp(2.9) * 0.8**1.33 * (0.8 * 0.9) ** 4
  assert scores(0.8)[0] == pytest.approx(odds / (1 + odds))
  assert scores(0.9)[0] > scores(0.8)[0]
  assert not scores(0.8)[np.array([1, 3, 4, 5])].any()
