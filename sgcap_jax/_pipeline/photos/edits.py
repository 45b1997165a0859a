"""Finds what a user's graph says that the photograph's own does not, for a caption."""

import collections
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from sgcap_jax._text import english
from sgcap_jax._text.vocabulary import Vocabulary
from sgcap_jax.data._records import Graph, Triple

_ROUNDING = 0.005  # A printed box is within this share of the image of the true one.


def says_the_same(given: Graph, seen: Graph) -> bool:
  """Tells whether two graphs have the same words, whatever their order and scores."""

  def said(graph: Graph) -> collections.Counter[Triple]:
    objects = zip(graph.labels, graph.attributes, strict=True)
    described = [" ".join([*sorted(words), label]) for label, words in objects]
    relations = zip(graph.pairs, graph.predicates, strict=True)
    triples = [
      (described[s], predicate, described[o]) for (s, o), predicate in relations
    ]
    return collections.Counter([*triples, *((x,) for x in described)])

  return said(given) == said(seen)


def subjects(given: Graph, seen: Graph) -> Iterator[Triple]:
  """Yields what a caption of the `given` graph could be about, best first.

  First come its triples that the `seen` graph lacks, or in which an object has a new
  attribute. Then come its objects with new attributes or labels, and last its other
  triples and objects.
  """
  new_words = [_new_attributes(given, seen, i) for i in range(len(given.labels))]
  names = [
    " ".join([*x[:1], label]) for x, label in zip(new_words, given.labels, strict=True)
  ]
  relations = zip(given.pairs, given.predicates, strict=True)
  triples = [(names[s], predicate, names[o]) for (s, o), predicate in relations]
  old_triples = set(seen.triples())
  new_labels = set(given.labels) - set(seen.labels)
  new_objects = [
    name
    for name, label in zip(names, given.labels, strict=True)
    if name != label or label in new_labels
  ]
  is_new = [plain not in old_triples for plain in given.triples()]
  yield from itertools.compress(triples, is_new)
  yield from (x for x in triples if x not in old_triples)
  yield from ((name,) for name in new_objects)
  yield from triples
  for label, words in zip(given.labels, given.attributes, strict=True):
    yield (" ".join([*words[:1], label]),)


def _new_attributes(given: Graph, seen: Graph, position: int) -> Sequence[str]:
  """Lists the attributes of a `given` object that it did not have in the `seen` graph.

  It was the object with its box or, if it has no such box, any object with its label.
  """
  earlier = [i for i, x in enumerate(seen.labels) if x == given.labels[position]]
  is_same_box = abs(seen.boxes - given.boxes[position]).max(axis=1) < _ROUNDING
  if is_same_box.sum() == 1:
    earlier = [int(is_same_box.argmax())]
  old = {word for i in earlier for word in seen.attributes[i]}
  return [word for word in given.attributes[position] if word not in old]


def with_agreeing_articles(
  tokens: np.ndarray, graph: Graph, vocabulary: Vocabulary
) -> np.ndarray:
  """Makes "a" or "an" suit the graph's words that follow it, in [N, T] captions.

  A model writes the article before it copies an edit's word, as in "a orange cat" or
  "a snow". Before an uncounted noun or a plural, the article becomes "the".
  """
  ids = {x: i for i, x in enumerate(vocabulary.tokens) if x in ("a", "an", "the")}
  phrases = [*graph.labels, *itertools.chain(*graph.attributes)]
  copied, tokens = set(" ".join(phrases).split()), tokens.copy()
  is_indefinite = np.isin(tokens[:, :-1], [ids.get("a", -1), ids.get("an", -1)])
  for row, t in np.argwhere(is_indefinite):
    following = (vocabulary.tokens[i] for i in tokens[row, t + 1 :])
    words = list(
      itertools.takewhile(lambda x: {x, english.singular(x)} & copied, following)
    )
    if words and english.is_english(vocabulary.decode(tokens[row])):
      is_one = words[-1] not in english.UNCOUNTED and words[-1] in copied
      article = english.indefinite_article(words[0]) if is_one else "the"
      tokens[row, t] = ids.get(article, tokens[row, t])
  return tokens
