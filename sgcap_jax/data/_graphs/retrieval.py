"""Predicts an image's scene graph from the captions of similar training images."""

import collections
import dataclasses
import functools
import hashlib
import json
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import safetensors.numpy
import threadpoolctl
from numpy.typing import ArrayLike

from sgcap_jax._text import english
from sgcap_jax._text.tuples import Tuple, caption_tuples
from sgcap_jax.data._graphs import graphs
from sgcap_jax.data._io import boxes
from sgcap_jax.data._records import Graph, Record

MOST_IMAGES = 32_768  # This cap on an index's images bounds the cost of a search.
_NEIGHBOURS = 128
_SHARPNESS, _RIDGE = 2.0, 0.5  # the kernel regression's exponent scale and ridge term
# Score thresholds by tuple length: 1 is an object, 2 an attribute and 3 a relation.
_LEAST_SCORES = {1: 0.08, 2: 0.05, 3: 0.015}
# An attribute is kept only if its score is at least this fraction of its object's.
_LEAST_ATTRIBUTE_SHARE = 0.2
_QUERIES_AT_ONCE = 256
_IMAGES_TO_JUDGE_LANGUAGE = 2048
Shares = Mapping[Tuple, float]  # the fraction of an image's captions with each tuple


def is_english_enough(images: Sequence[Sequence[str]]) -> bool:
  """Tells whether at least a third of `images` have an English caption.

  Each item of `images` is one image's list of captions.
  """
  # The sample is random, since a file may alternate between its languages.
  sample = random.Random(0).sample(images, min(len(images), _IMAGES_TO_JUDGE_LANGUAGE))
  return 3 * sum(any(map(english.is_english, x)) for x in sample) >= len(sample)


def stated(captions: Sequence[str]) -> dict[Tuple, float]:
  """Maps each object, attribute and triple to the fraction of `captions` that have it.

  Nouns are made singular. A plural without a number gets the attribute "several".
  """
  counts: collections.Counter[Tuple] = collections.Counter()
  for caption in captions:
    tuples = caption_tuples(caption)
    counted = {x[0] for x in tuples if len(x) == 2 and x[1].isdecimal()}
    plurals = (x[0] for x in tuples if english.singular(x[0]) != x[0])
    tuples += [(noun, "several") for noun in set(plurals) - counted]
    counts.update({*map(_in_singular, tuples)})
  return {x: count / len(captions) for x, count in counts.items()}


def _in_singular(parts: Tuple) -> Tuple:
  return tuple(x if i == 1 else english.singular(x) for i, x in enumerate(parts))


def as_labels(parts: Tuple) -> Tuple:
  """Writes a tuple's nouns as a grounded graph has them: "people" becomes "person"."""
  return tuple(x if i == 1 else english.as_label(x) for i, x in enumerate(parts))


def in_base_form(predicate: str) -> str:
  """Lemmatises a predicate's verb: "sitting on" becomes "sit on"."""
  first, *rest = predicate.split()
  is_verb = first.endswith(("ing", "ed", "s"))
  return " ".join([(is_verb and english.verb(first)) or first, *rest])


@dataclasses.dataclass(frozen=True, eq=False)
class GraphIndex:
  """A nearest-neighbour index of M training images and their captions' tuples.

  A tuple is an object, an (object, attribute) pair or a triple. Each image has one
  entry for each tuple in its captions, stored like a sparse CSR matrix.

  Attributes:
    settings: the settings of the network that computed the features.
    tuples: all distinct tuples, in alphabetical order.
    features: [M, D] each whole image's feature.
    starts: [M + 1] where each image's entries begin in `ids` and `shares`.
    ids: each entry's index into `tuples`.
    shares: for each entry, the fraction of the image's captions that have the tuple.
    families: [M] cluster ids. Near-duplicates share one, as do images that the data set
      groups together. It is None if no two images share a cluster.
  """

  settings: Record
  tuples: list[Tuple]
  features: np.ndarray
  starts: np.ndarray
  ids: np.ndarray
  shares: np.ndarray
  families: np.ndarray | None = None

  @classmethod
  def build(
    cls,
    settings: Record,
    images: Sequence[tuple[np.ndarray, Shares]],
    families: np.ndarray | None = None,
  ) -> "GraphIndex":
    """Builds an index from one (feature, caption fraction by tuple) pair per image."""
    tuples = sorted({x for _, shares in images for x in shares})
    ids = {x: number for number, x in enumerate(tuples)}
    entries = [(ids[x], shares[x]) for _, shares in images for x in sorted(shares)]
    return cls(
      settings,
      tuples,
      np.array([features for features, _ in images], np.float16),
      np.cumsum([0, *(len(shares) for _, shares in images)], dtype=np.int64),
      np.array([number for number, _ in entries], np.int32),
      np.array([share for _, share in entries], np.float16),
      families,
    )

  def first(self, count: int) -> "GraphIndex":
    """Returns an index of only the first `count` images and their captions' tuples."""
    if count >= len(self.features):
      return self
    end = self.starts[count]
    stated_ids, ids = np.unique(self.ids[:end], return_inverse=True)
    return GraphIndex(
      self.settings,
      [self.tuples[i] for i in stated_ids],
      self.features[:count],
      self.starts[: count + 1],
      ids.astype(np.int32),
      self.shares[:end],
      None if self.families is None else self.families[:count],
    )

  def to_bytes(self) -> bytes:
    text = json.dumps([self.settings, self.tuples], sort_keys=True).encode()
    arrays = {x: getattr(self, x) for x in ("features", "starts", "ids", "shares")}
    if self.families is not None:
      arrays["families"] = self.families
    return safetensors.numpy.save(arrays | {"names": np.frombuffer(text, np.uint8)})

  @classmethod
  def from_bytes(cls, contents: bytes) -> "GraphIndex":
    arrays = safetensors.numpy.load(contents)
    settings, tuples = json.loads(arrays.pop("names").tobytes())
    return cls(settings, [*map(tuple, tuples)], **arrays)

  @functools.cached_property
  def checksum(self) -> str:
    return hashlib.sha256(self.to_bytes()).hexdigest()[:24]

  def rows_of(self, features: Iterable[np.ndarray]) -> np.ndarray:
    """Returns the indices of the images whose feature equals one of `features`."""
    keys = (x.astype(np.float16).tobytes() for x in features)
    return np.array([row for key in keys for row in self._rows.get(key, ())], int)

  def graphs(
    self, features: np.ndarray, barred: Sequence[np.ndarray] = ()
  ) -> Iterator[Graph]:
    """Predicts a graph for each of the [Q, D] `features` from its nearest neighbours.

    To keep a query's own captions from leaking into its graph, some indexed images are
    never used as its neighbours: its near-duplicates, all images in the same cluster as
    its closest duplicate, and, for query q, the images with the indices `barred[q]`.

    A tuple's score estimates the fraction of the query's captions that would contain
    it, by kernel ridge regression. The neighbours have the weights (K + r I)^-1 k,
    where K_ij = exp(g (cos_ij - 1)) compares neighbours, and k is the same kernel
    between each neighbour and the query.
    """
    for start in range(0, len(features), _QUERIES_AT_ONCE):
      queries = self._normalised(features[start : start + _QUERIES_AT_ONCE])
      similarities = enumerate(queries @ self._keys.T, start)
      # Use one BLAS thread. On a busy machine with many cores, several threads wait for
      # each other, and the small linear solve for each query then takes seconds.
      with threadpoolctl.threadpool_limits(1, "blas"):
        chunk = [self._graph(x, barred[i] if barred else ()) for i, x in similarities]
      yield from chunk

  def _graph(self, cosines: np.ndarray, barred: ArrayLike) -> Graph:
    """Predicts one query's graph from its [M] cosines with the indexed images."""
    may_vote = cosines < self._copy_cosine
    if not may_vote.all():
      may_vote &= self._families != self._families[cosines.argmax()]
    may_vote[np.asarray(barred, int)] = False
    rows = np.flatnonzero(may_vote)
    if len(rows) > _NEIGHBOURS:
      rows = rows[np.argpartition(-cosines[rows], _NEIGHBOURS)[:_NEIGHBOURS]]
    near = self._keys[rows]
    kernel = np.exp(_SHARPNESS * (near @ near.T - 1))
    weights = np.linalg.solve(
      kernel + _RIDGE * np.eye(len(rows)), np.exp(_SHARPNESS * (cosines[rows] - 1))
    )
    return _make_graph(self._votes(rows, weights))

  def _votes(self, rows: np.ndarray, weights: np.ndarray) -> dict[Tuple, float]:
    """Scores tuples by a weighted sum over the neighbour images `rows`.

    Returns the tuples that reach their score threshold, highest first.
    """
    firsts, counts = self.starts[rows], self.starts[rows + 1] - self.starts[rows]
    entries = np.repeat(firsts - np.cumsum(counts) + counts, counts)
    entries += np.arange(len(entries))
    ids, which = np.unique(self.ids[entries], return_inverse=True)
    scores = np.bincount(which, self.shares[entries] * np.repeat(weights, counts))
    # A tuple that only one neighbour has is dropped as noise, unless the index is too
    # small to supply all `_NEIGHBOURS` neighbours.
    is_shared = np.bincount(which) > (len(rows) == _NEIGHBOURS)
    kept = np.flatnonzero(is_shared & (scores >= self._least_scores[ids]))
    kept = kept[np.argsort(-scores[kept], kind="stable")]
    return {self.tuples[ids[i]]: min(scores[i], 1) for i in kept}

  @functools.cached_property
  def _copy_cosine(self) -> float:
    """The cosine similarity at or above which two images count as near-duplicates.

    It is 0.9, or higher in a data set whose distinct images are very similar.
    """
    rows = np.arange(0, len(self._keys), 1 + len(self._keys) // _QUERIES_AT_ONCE)
    cosines = self._keys[rows] @ self._keys.T
    cosines[self._families[rows, None] == self._families] = -1
    cosines[np.arange(len(rows)), rows] = 1
    fifth_nearest = np.sort(cosines)[:, -min(6, len(self._keys))]
    return float(np.clip(1 - (1 - np.median(fifth_nearest)) / 4, 0.9, 0.998))

  @functools.cached_property
  def _families(self) -> np.ndarray:
    return np.arange(len(self.features)) if self.families is None else self.families

  @functools.cached_property
  def _rows(self) -> dict[bytes, list[int]]:
    rows = collections.defaultdict(list)
    for row, features in enumerate(self.features):
      rows[features.tobytes()].append(row)
    return rows

  @functools.cached_property
  def _least_scores(self) -> np.ndarray:
    return np.array([_LEAST_SCORES[len(parts)] for parts in self.tuples])

  @functools.cached_property
  def _mean(self) -> np.ndarray:
    return _unit(self.features).mean(axis=0)

  @functools.cached_property
  def _keys(self) -> np.ndarray:
    return self._normalised(self.features)

  def _normalised(self, features: np.ndarray) -> np.ndarray:
    return _unit(_unit(features) - self._mean)


def _unit(vectors: np.ndarray) -> np.ndarray:
  """Scales rows to length 1, after adding a tiny column so that no row is all zeros."""
  vectors = vectors.astype(np.float32)
  vectors = np.column_stack([vectors, np.full(len(vectors), 1e-4, np.float32)])
  return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def _make_graph(scores: Mapping[Tuple, float]) -> Graph:
  """Builds a graph from scored objects, attributes and triples, sorted best first.

  Each pair of objects keeps only its highest-scoring relation.
  """
  positions = {x[0]: i for i, x in enumerate(x for x in scores if len(x) == 1)}
  attributes: list[list[str]] = [[] for _ in positions]
  relations: dict[frozenset[str], Tuple] = {}
  for parts in scores:
    ends = frozenset(parts[::2])
    if len(parts) == 2 and parts[0] in positions:
      if scores[parts] >= _LEAST_ATTRIBUTE_SHARE * scores[parts[:1]]:
        attributes[positions[parts[0]]].append(parts[1])
    elif len(ends) == 2 and ends <= positions.keys():
      relations.setdefault(ends, parts)
  graph = Graph.certain(
    list(positions),
    boxes.whole(len(positions)),
    [(positions[s], p, positions[o]) for s, p, o in relations.values()],
    [words[: graphs.MOST_ATTRIBUTES] for words in attributes],
  )
  graph.object_scores[:] = [scores[(label,)] for label in positions]
  graph.relation_scores[:] = [scores[parts] for parts in relations.values()]
  return graph
