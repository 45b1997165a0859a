"""Cuts scene graphs down to their best parts, and pads them to fixed shapes."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from sgcap_jax import _boxes
from sgcap_jax.data._io.issues import DataIssues
from sgcap_jax.data._records import Fields, Graph
from sgcap_jax.structs import SceneGraph

Encode = Callable[[Sequence[str]], list[int]]
MOST_ATTRIBUTES = 4  # of an object, in a batch
_MOST_TRIPLES = 500_000  # for word2vec, which would take minutes over all of COCO's


def keep_best(graph: Graph, max_objects: int, max_relations: int) -> Graph:
  """The best objects, and the best relations among them, best first.

  Scores decide. Among equals, as in an annotated graph, objects in a relation come
  before the others, and large ones before small ones.
  """
  area = _boxes.area(graph.boxes)
  is_related = np.bincount(graph.pairs.ravel(), minlength=len(area)) > 0
  objects = np.lexsort((-area, ~is_related, -graph.object_scores))[:max_objects]
  relations = np.lexsort((-area[graph.pairs].prod(axis=1), -graph.relation_scores))
  return select(graph, objects, relations, max_relations)


def select(
  graph: Graph, objects: np.ndarray, relations: np.ndarray, most: int | None = None
) -> Graph:
  """These objects, and at `most` so many of these relations as join them, in order."""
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
  """The graph without repeated relations, or those of an object to itself."""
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
  """Makes FACTUAL's `stove, is, white` an attribute, unless `white` has relations."""
  is_copula = np.array([name == "is" for name in graph.predicates], bool)
  others = {*graph.pairs[:, 0], *graph.pairs[~is_copula, 1]}
  attributes, moved = [list(own) for own in graph.attributes], set()
  for s, o in graph.pairs[is_copula]:
    if o not in others:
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
  """One `SceneGraph` of NumPy arrays with a leading image axis.

  A captioner's has attributes where there are any, and scores where any is not 1.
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
      for row, own in zip(rows, graph.attributes, strict=False):
        row[: len(own)] = encode_labels(own[:MOST_ATTRIBUTES])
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


def all_labels(graphs: Iterable[Graph]) -> Iterator[str]:
  """The label of each object, relation and attribute, to count a vocabulary from."""
  for graph in graphs:
    yield from (*graph.labels, *graph.predicates)
    yield from (x for own in graph.attributes for x in own[:MOST_ATTRIBUTES])


def sentences(graphs: Sequence[Graph]) -> list[list[str]]:
  """The words of each triple, to train word2vec on. Very many are thinned evenly."""
  total = sum(len(graph.predicates) for graph in graphs)
  kept = graphs[:: 1 + total // _MOST_TRIPLES]
  return [" ".join(triple).split() for graph in kept for triple in graph.triples()]
