"""Each kind of damage changes its share of one thing, and nothing else."""

import collections

import numpy as np
import pytest

from sgcap_jax.data._graphs import graphs as editing
from sgcap_jax.data._records import Graph


def invent(image, rng):
  """Every label and predicate is unique."""
  n = rng.integers(0, 6)
  pairs = [rng.choice(n, 2, replace=False) for _ in range(rng.integers(5) * (n > 1))]
  relations = [(s, f"{image} p{k}", o) for k, (s, o) in enumerate(pairs)]
  return Graph.certain(
    [f"{image} o{k}" for k in range(n)], rng.random((n, 4)), relations
  )


GRAPHS = [invent(i, np.random.default_rng(i)) for i in range(600)]


def damaged(kind, share, seed=0, graphs=GRAPHS):
  shares = dict.fromkeys(editing.CORRUPTIONS, 0) | {kind: share}
  return editing.corrupt(graphs, shares, seed)


def column(graphs, field):
  return [str(x) for graph in graphs for x in getattr(graph, field)]


@pytest.mark.parametrize("share", [0.3, 1])
@pytest.mark.parametrize(
  ("kind", "own"), [("rewire", "pairs"), ("predicates",) * 2, ("labels",) * 2]
)
def test_a_share_of_one_field_changes(kind, own, share):
  after = damaged(kind, share)
  for field in vars(GRAPHS[0]):
    changed = np.mean(np.array(column(GRAPHS, field)) != column(after, field))
    assert changed == pytest.approx(share * (field == own), abs=0.04 * (share < 1))
  if kind != "rewire":
    assert sorted(column(after, own)) == sorted(column(GRAPHS, own))


def test_a_relation_is_rewired_to_any_other_pair_alike():
  graph = Graph.certain([*"abc"], np.zeros((3, 4)), [(2, "on", 0)] * 5000)
  counts = collections.Counter(map(tuple, damaged("rewire", 1, 0, [graph])[0].pairs))
  assert set(counts) == {(0, 1), (0, 2), (1, 0), (1, 2), (2, 1)}
  assert min(counts.values()) > 900


def test_dropping_keeps_objects_and_what_a_larger_share_keeps():
  kept = [set(column(damaged("drop", x), "predicates")) for x in (0, 0.3, 0.6, 1)]
  assert kept[0] > kept[1] > kept[2] > kept[3] == set()
  assert len(kept[1]) / len(kept[0]) == pytest.approx(0.7, abs=0.04)
  assert column(damaged("drop", 1), "labels") == column(GRAPHS, "labels")


@pytest.mark.parametrize("share", [0.3, 1])
def test_shuffling_gives_images_each_others_graphs(share):
  after = damaged("shuffle", share)
  assert sorted(map(id, after)) == sorted(map(id, GRAPHS))
  moved = np.mean([a is not b for a, b in zip(after, GRAPHS, strict=True)])
  assert moved == pytest.approx(share, abs=0.06 * (share < 1))


@pytest.mark.parametrize("kind", editing.CORRUPTIONS)
def test_the_seed_decides(kind):
  first, again, other = (
    repr(damaged(kind, 0.5, seed, GRAPHS[:20])) for seed in (1, 1, 2)
  )
  assert first == again != other
  assert damaged(kind, 1, 0, []) == []
