"""Turns what captions state into labels for a detector's boxes."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from sgcap_jax._text import english
from sgcap_jax._text.tuples import Tuple
from sgcap_jax.data._graphs import retrieval
from sgcap_jax.data._graphs.retrieval import Shares
from sgcap_jax.data._records import Graph

_MOST_NOUNS, _MOST_ATTRIBUTES, _MOST_PREDICATES = 600, 48, 64
_FEW_IMAGES = 50  # From this many images on, a word must be said of two of them.
_LEAST_PLURAL_SHARE = 0.04  # A noun that is plural less often names stuff, like "snow".
_USUAL_PLURAL_SHARE = 0.1  # Of all the nouns in COCO's captions, twice as many are.
_MATCH_MARGIN = 1.0  # A noun fits a box within this many logits of the box's own name.
_LEAST_SYNONYM_SHARE = 0.1
_SMOOTHING = 5  # A noun's predicates are counted with so many more of the usual ones.
# These attributes give a number or an opinion, or repeat what a noun says.
_NOT_LOOKS = {
  *("several", "group of", "different", "single", "nice", "beautiful", "pretty"),
  *("male", "female", "looking"),
}
# These predicates say why or when, which no pair of boxes shows.
_NOT_PLACES = {"for", "to", "from", "during", "of", "show", "include", "do", "make"}
_VAGUE_NOUNS = english.PLACES | english.QUANTITIES


def stated(captions: Sequence[str]) -> dict[Tuple, float]:
  """Maps each tuple about things with a box to the share of `captions` that have it."""
  shares: dict[Tuple, float] = collections.defaultdict(float)
  for parts, share in retrieval.stated(captions).items():
    if all(map(_has_box, parts[::2])):
      named = retrieval.as_labels(parts)
      shares[named] = min(1, shares[named] + share)
      if parts[0] == "people":
        shares["person", "several"] = share
  return dict(shares)


def _has_box(noun: str) -> bool:
  head = noun.split()[-1]
  is_vague = head in english.UNBOXABLE or noun in _VAGUE_NOUNS
  parts_of_speech = english.lemmas(head).keys()
  return not is_vague and (not parts_of_speech or "NOUN" in parts_of_speech)


@dataclasses.dataclass(frozen=True)
class Words:
  """The commonest words of the training captions, in each role, commonest first."""

  nouns: list[str]
  attributes: list[str]
  predicates: list[str]

  @classmethod
  def count(cls, images: Sequence[Shares]) -> "Words":
    least = 1 if len(images) < _FEW_IMAGES else 2

    def commonest(length: int, most: int, unwanted: Iterable[str] = ()) -> list[str]:
      said = ({x[length > 1] for x in image if len(x) == length} for image in images)
      counts = collections.Counter(word for words in said for word in words)
      words = {x for x in counts if counts[x] >= least and not x.isdecimal()}
      return sorted(words - {*unwanted}, key=lambda x: (-counts[x], x))[:most]

    return cls(
      commonest(1, _MOST_NOUNS),
      commonest(2, _MOST_ATTRIBUTES, _NOT_LOOKS),
      commonest(3, _MOST_PREDICATES, _NOT_PLACES),
    )


def noun_shares(images: Sequence[Shares], nouns: Sequence[str]) -> np.ndarray:
  """Returns the [I, Q] share of each image's captions that have each noun."""
  shares, columns = np.zeros((len(images), len(nouns)), np.float16), positions(nouns)
  for row, image in zip(shares, images, strict=True):
    for parts, share in image.items():
      if len(parts) == 1 and parts[0] in columns:
        row[columns[parts[0]]] = share
  return shares


def are_countable(images: Sequence[Shares], nouns: Sequence[str]) -> np.ndarray:
  """Tells which nouns the captions count, or put in the plural."""
  said, plural = collections.Counter[str](), collections.Counter[str]()
  for image in images:
    said.update(x[0] for x in image if len(x) == 1)
    pairs = (x for x in image if len(x) == 2)
    plural.update({noun for noun, x in pairs if x == "several" or x.isdecimal()})
  # Captions that seldom have any plural tell nothing of what is stuff.
  least = _LEAST_PLURAL_SHARE * (plural.total() >= _USUAL_PLURAL_SHARE * said.total())
  # Adding one keeps a rare noun countable, since little is known of it.
  return np.array([plural[x] + 1 >= least * said[x] for x in nouns])


def predicate_odds(images: Iterable[Shares], words: Words) -> np.ndarray:
  """Returns [2, Q, P]: log P(predicate | noun) / P(predicate), for either role."""
  nouns, predicates = positions(words.nouns), positions(words.predicates)
  counts = np.zeros((2, len(nouns), len(predicates)), np.float32)
  for parts in (x for image in images for x in image if len(x) == 3):
    for role, noun in enumerate(parts[::2]):
      if noun in nouns and parts[1] in predicates:
        counts[role, nouns[noun], predicates[parts[1]]] += 1
  overall = counts.sum(axis=(0, 1)) + 1
  overall /= overall.sum()
  smoothed = counts + _SMOOTHING * overall
  return np.log(smoothed / smoothed.sum(axis=2, keepdims=True) / overall)


def positions(words: Sequence[str]) -> dict[str, int]:
  return {word: position for position, word in enumerate(words)}


class Matched(NamedTuple):
  """An image's detected objects, with what its captions say of them."""

  graph: Graph  # the objects, and the relations that the captions state
  objects: dict[str, int]  # the object that each noun of the captions most likely names
  attributes: dict[int, dict[str, float]]  # for those, the share of each attribute


def match(
  image: Shares, objects: Graph, logits: np.ndarray, nouns: Mapping[str, int]
) -> Matched:
  """Ties the tuples of an image's captions to its detected objects.

  Args:
    image: the share of its captions that state each tuple.
    objects: a graph without relations.
    logits: [N, Q] the detector's, for each object and noun.
    nouns: each noun's column in `logits`.
  """
  named = logits[np.arange(len(logits)), [nouns[x] for x in objects.labels]]
  fits = {}  # for each noun, the [N] logits of the objects that it can name
  for noun in sorted(x[0] for x in image if len(x) == 1 and x[0] in nouns):
    column = logits[:, nouns[noun]]
    if (can_name := column >= named - _MATCH_MARGIN).any():
      has_name = np.array([label == noun for label in objects.labels])
      fits[noun] = np.where(can_name, column + has_name, -np.inf)

  best = {noun: int(scores.argmax()) for noun, scores in fits.items()}
  attributes: dict[int, dict[str, float]] = {position: {} for position in best.values()}
  relations: list[tuple[int, str, int]] = []
  closeness = _closeness(objects.boxes)
  for parts, share in sorted(image.items()):
    if not fits.keys() >= {*parts[::2]}:
      continue
    if len(parts) == 2:
      attributes[best[parts[0]]][parts[1]] = min(1, share / image[parts[:1]])
    elif len(parts) == 3:
      pairs = fits[parts[0]][:, None] + fits[parts[2]] + closeness
      if np.isfinite(pairs.max()):
        subject, target = divmod(int(pairs.argmax()), len(pairs))
        relations.append((subject, parts[1], target))
  graph = Graph.certain(objects.labels, objects.boxes, list(dict.fromkeys(relations)))
  return Matched(graph, best, attributes)


def _closeness(boxes: np.ndarray) -> np.ndarray:
  """Scores [N, N] pairs in logits: 0 if they touch, and less the wider their gap."""
  low, high = boxes[:, :2], boxes[:, 2:]
  gaps = np.maximum(low[:, None], low) - np.minimum(high[:, None], high)
  scores = -10 * np.linalg.norm(gaps.clip(0), axis=-1)
  return np.where(np.eye(len(boxes), dtype=bool), -np.inf, scores)


def synonyms(images: Iterable[Matched]) -> dict[str, list[str]]:
  """Lists for each noun the other labels that its object often has, commonest first."""
  counts: dict[str, collections.Counter[str]] = collections.defaultdict(
    collections.Counter
  )
  for image in images:
    for noun, position in image.objects.items():
      counts[noun][image.graph.labels[position]] += 1
  table = {
    noun: [
      label
      for label, count in labels.most_common()
      if label != noun and count >= max(2, _LEAST_SYNONYM_SHARE * labels.total())
    ]
    for noun, labels in counts.items()
  }
  return {noun: labels for noun, labels in table.items() if labels}
