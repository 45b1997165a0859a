"""Truncates, pads and stacks scene graphs, and corrupts them for ablations."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np
from numpy.random import Generator

from sgcap_jax import _boxes
from sgcap_jax.data._io.issues import DataIssues
from sgcap_jax.data._records import Fields, Graph
from sgcap_jax.structs import SceneGraph

T = TypeVar("T")
Encode = Callable[[Sequence[str]], list[int]]
MOST_ATTRIBUTES = 4  # A batch has room for this many attributes of each object.
_MOST_TRIPLES = 500_000  # This cap keeps word2vec fast on a data set like COCO.


def keep_best(graph: Graph, max_objects: int, max_relations: int) -> Graph:
  """Keeps the top-scoring objects and the top relations among them, sorted by score.

  Ties go to objects that are in a relation, and then to larger boxes.
  """
  area = _boxes.area(graph.boxes)
  is_related = np.bincount(graph.pairs.ravel(), minlength=len(area)) > 0
  objects = np.lexsort((-area, ~is_related, -graph.object_scores))[:max_objects]
  relations = np.lexsort((-area[graph.pairs].prod(axis=1), -graph.relation_scores))
  return select(graph, objects, relations, max_relations)


def select(
  graph: Graph, objects: np.ndarray, relations: np.ndarray, most: int | None = None
) -> Graph:
  """Returns the subgraph with these object and relation indices, in the given order.

  Relations that lose an endpoint are dropped, and at most `most` relations are kept.
  """
  position = np.full(len(graph.labels), -1, np.int32)
  position[objects] = np.arange(len(objects))
  pairs = position[graph.pairs]
  relations = relations[(pairs[relations] >= 0).all(axis=1)][:most]
  return Graph(
    labels=[graph.labels[i] for i in objects],
    boxes=graph.boxes[objects],
    object_scores=graph.object_scores[objects],
    pairs=pairs[relations],
    predicates=[graph.predicates[i] for i in relations],
    relation_scores=graph.relation_scores[relations],
    attributes=[graph.attributes[i] for i in objects],
  )


def without_repeats(graph: Graph, where: str, issues: DataIssues) -> Graph:
  """Drops duplicate relations and self-relations, and notes each in `issues`."""
  kept: dict[tuple[int, str, int], int] = {}
  for i, (s, o) in enumerate(graph.pairs.tolist()):
    if s == o:
      issues.note("relations of an object to itself: left out", where)
    elif kept.setdefault((s, graph.predicates[i], o), i) != i:
      issues.note("repeated relations: left out", where)
  if len(kept) == len(graph.pairs):
    return graph
  return select(graph, np.arange(len(graph.labels)), np.array([*kept.values()], int))


def with_is_as_attributes(graph: Graph) -> Graph:
  """Turns a relation like (stove, is, white) into the attribute "white" of "stove".

  The relation is left unchanged if "white" is also the subject of some relation, or the
  object of a predicate other than "is".
  """
  is_copula = np.array([name == "is" for name in graph.predicates], bool)
  in_other_relations = {*graph.pairs[:, 0], *graph.pairs[~is_copula, 1]}
  attributes = [list(words) for words in graph.attributes]
  moved = set()
  for s, o in graph.pairs[is_copula]:
    if o not in in_other_relations:
      attributes[s].append(graph.labels[o])
      moved.add(o)
  kept = np.array([i for i in range(len(attributes)) if i not in moved], int)
  graph = dataclasses.replace(graph, attributes=attributes)
  return select(graph, kept, np.arange(len(is_copula)))


def stack(
  graphs: Sequence[Graph],
  encode_labels: Encode,
  encode_predicates: Encode,
  max_objects: int,
  max_relations: int,
  for_captioner: bool = False,
) -> SceneGraph:
  """Pads graphs, and stacks them into one `SceneGraph` of NumPy arrays.

  With `for_captioner`, the result also has `attributes` (unless no object has any) and
  `scores` (unless every score is 1).
  """
  objects, relations = (len(graphs), max_objects), (len(graphs), max_relations)
  arrays: Fields = dict(
    labels=np.zeros(objects, np.int32),
    boxes=np.zeros((*objects, 4), np.float32),
    object_mask=np.zeros(objects, bool),
    pairs=np.zeros((*relations, 2), np.int32),
    predicates=np.zeros(relations, np.int32),
    relation_mask=np.zeros(relations, bool),
  )
  scores = np.ones((len(graphs), max_objects + max_relations), np.float32)
  if for_captioner and any(any(graph.attributes) for graph in graphs):
    arrays["attributes"] = np.zeros((*objects, MOST_ATTRIBUTES), np.int32)
    for rows, graph in zip(arrays["attributes"], graphs, strict=True):
      for row, words in zip(rows, graph.attributes, strict=False):
        row[: len(words)] = encode_labels(words[:MOST_ATTRIBUTES])
  for i, graph in enumerate(graphs):
    n, e = len(graph.labels), len(graph.predicates)
    arrays["labels"][i, :n] = encode_labels(graph.labels)
    arrays["boxes"][i, :n] = graph.boxes
    arrays["object_mask"][i, :n] = True
    arrays["pairs"][i, :e] = graph.pairs
    arrays["predicates"][i, :e] = encode_predicates(graph.predicates)
    arrays["relation_mask"][i, :e] = True
    scores[i, :n] = graph.object_scores
    scores[i, max_objects:][:e] = graph.relation_scores
  if for_captioner and (scores != 1).any():
    arrays["scores"] = scores
  return SceneGraph(**arrays)


def with_all_fields(stacked: SceneGraph, has_attributes: bool) -> SceneGraph:
  """Fills in the fields that `stack` left out, so that all batches share a program."""
  (count, objects), relations = stacked.labels.shape, stacked.predicates.shape[1]
  arrays: Fields = {}
  if stacked.scores is None:
    arrays["scores"] = np.ones((count, objects + relations), np.float32)
  if stacked.attributes is None and has_attributes:
    arrays["attributes"] = np.zeros((count, objects, MOST_ATTRIBUTES), np.int32)
  return dataclasses.replace(stacked, **arrays)


def all_labels(graphs: Iterable[Graph]) -> Iterator[str]:
  """Yields every object, predicate and attribute label, for building a vocabulary."""
  for graph in graphs:
    yield from (*graph.labels, *graph.predicates)
    yield from (x for words in graph.attributes for x in words[:MOST_ATTRIBUTES])


def phrases(graph: Graph) -> list[str]:
  """Writes a graph's triples, and then its other objects, as in "brown dog on sofa"."""
  objects = zip(graph.attributes, graph.labels, strict=True)
  names = [" ".join([*words, label]) for words, label in objects]
  relations = zip(graph.pairs, graph.predicates, strict=True)
  triples = [f"{names[s]} {predicate} {names[o]}" for (s, o), predicate in relations]
  return triples + [name for i, name in enumerate(names) if i not in graph.pairs]


def sentences(graphs: Sequence[Graph]) -> list[list[str]]:
  """Returns each triple as a list of words for word2vec. Large inputs are sampled."""
  total = sum(len(graph.predicates) for graph in graphs)
  kept = graphs[:: 1 + total // _MOST_TRIPLES]
  return [" ".join(triple).split() for graph in kept for triple in graph.triples()]


def corrupt(
  graphs: Sequence[Graph], shares: Mapping[str, float], seed: int
) -> list[Graph]:
  """Corrupts graphs at random, to measure how much a captioner relies on them.

  `shares` maps each key of `CORRUPTIONS` to the fraction to corrupt. For a fixed
  `seed`, a larger fraction corrupts a superset of what a smaller one does.
  """
  for number, (kind, damage) in enumerate(CORRUPTIONS.items()):
    if shares[kind]:
      graphs = damage(graphs, shares[kind], np.random.default_rng([seed, number]))
  return list(graphs)


def _drop_relations(graph: Graph, share: float, rng: Generator) -> Graph:
  kept = np.flatnonzero(rng.random(len(graph.pairs)) >= share)
  return select(graph, np.arange(len(graph.labels)), kept)


def _rewire_relations(graph: Graph, share: float, rng: Generator) -> Graph:
  """Reattaches each relation to another pair of objects, with probability `share`."""
  if (n := len(graph.labels)) < 2:
    return graph
  subjects, objects = graph.pairs.T
  chosen = rng.random(len(subjects)) < share
  # Each (subject, object) pair has a number below n * (n - 1). Adding a random nonzero
  # offset to that number always gives a different pair.
  old = subjects * (n - 1) + (objects - subjects - 1) % n
  new = (old + rng.integers(1, n * (n - 1), len(old))) % (n * (n - 1))
  subjects, gaps = np.divmod(new, n - 1)
  pairs = np.column_stack([subjects, (subjects + gaps + 1) % n]).astype(np.int32)
  return dataclasses.replace(graph, pairs=np.where(chosen[:, None], pairs, graph.pairs))


def _shuffle(items: Sequence[T], share: float, rng: Generator) -> list[T]:
  """Picks each item with probability `share`, and permutes the picked items."""
  positions = np.arange(len(items))
  chosen = rng.permutation(np.flatnonzero(rng.random(len(items)) < share))
  positions[chosen] = np.roll(chosen, 1)
  return [items[i] for i in positions.tolist()]


def _swap_names(
  field: str, graphs: Sequence[Graph], share: float, rng: Generator
) -> Iterator[Graph]:
  """Shuffles "labels" or "predicates" across graphs, which keeps their frequencies."""
  names = iter(_shuffle([x for y in graphs for x in getattr(y, field)], share, rng))
  for graph in graphs:
    swapped: Fields = {field: [next(names) for _ in getattr(graph, field)]}
    yield dataclasses.replace(graph, **swapped)


CORRUPTIONS: dict[str, Callable[[Sequence[Graph], float, Generator], list[Graph]]] = {
  "drop": lambda graphs, *draw: [_drop_relations(x, *draw) for x in graphs],
  "rewire": lambda graphs, *draw: [_rewire_relations(x, *draw) for x in graphs],
  "predicates": lambda *arguments: list(_swap_names("predicates", *arguments)),
  "labels": lambda *arguments: list(_swap_names("labels", *arguments)),
  "shuffle": _shuffle,
}
