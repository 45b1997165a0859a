"""Ties the noun phrases of an English caption to the objects of a scene graph."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from sgcap_jax._text import english, negation, phrases

_NO_KINDS = ("hot dog", "teddy bear", "home plate")  # A hot dog is no kind of dog.
_PUNCTUATION = '.,;:!?"()\u201c\u201d'
_SPELLED = {digits: word for word, digits in english.NUMBERS.items()}


class NounPhrase(NamedTuple):
  words: str  # as the caption has them, such as "two brown dogs"
  noun: str
  attributes: list[str]


def find_phrase(words: list[str], phrase: list[str], start: int) -> int | None:
  """Returns where `phrase` first occurs in `words` from `start` on, if it does.

  Case does not count, nor does a possessive or the punctuation around a word.
  """
  words, phrase = [*map(_plain, words)], [*map(_plain, phrase)]
  places = range(start, len(words))
  return next((i for i in places if words[i : i + len(phrase)] == phrase), None)


def _plain(word: str) -> str:
  return word.lower().strip(_PUNCTUATION).removesuffix("'s")


def noun_phrases(caption: str) -> Iterator[NounPhrase]:
  """Yields the noun phrases of a caption."""
  written, start = caption.split(), 0
  words = [*map(_plain, written)]
  for phrase in negation.without_denied(phrases.split(caption)):
    noun = phrase.text.split()
    if phrase.kind is not phrases.Kind.NOUN:
      continue
    if (first := find_phrase(words, noun, start)) is None:
      continue
    end = first + len(noun)
    modifiers = {w for x in phrase.attributes for w in _SPELLED.get(x, x).split()}
    while first > start and (
      words[first - 1] in modifiers
      or (
        words[first - 1] == "and"
        and first - 1 > start
        and words[first - 2] in modifiers
      )
    ):
      first -= 1
    if first > start and words[first - 1] == phrase.determiner:
      first -= 1
    text = " ".join(written[first:end]).strip(_PUNCTUATION)
    yield NounPhrase(text, phrase.text, phrase.attributes)
    start = end


def ground(
  caption: str,
  labels: Sequence[str],
  attributes: Sequence[Sequence[str]],
  synonyms: Mapping[str, Sequence[str]],
) -> list[tuple[str, int]]:
  """Pairs each noun phrase with the position of each object that it names.

  A phrase in the singular takes one object: one that no earlier phrase took, with its
  attributes if there is such a one, and otherwise the first. A plural takes as many as
  it counts, or all. A phrase that names no object is left out.

  Args:
    caption: a sentence, or several.
    labels: the graph's objects, best first.
    attributes: those of each object.
    synonyms: for a noun, the other labels that it can name, best first.
  """
  pairs: list[tuple[str, int]] = []
  # A label may hold an attribute, as "red circle" does.
  described = [
    {*x, *label.split()} for label, x in zip(labels, attributes, strict=True)
  ]
  for phrase in noun_phrases(caption):
    taken = {position for _, position in pairs}
    ranks = [_rank(english.as_label(phrase.noun), x, synonyms) for x in labels]
    named = [
      (i in taken, rank, set(phrase.attributes).isdisjoint(described[i]), i)
      for i, rank in enumerate(ranks)
      if rank == 0 or (rank is not None and i not in taken)
    ]
    count = next((int(x) for x in phrase.attributes if x in _SPELLED), None)
    count = count if english.is_plural(phrase.noun) else 1
    pairs += [(phrase.words, position) for *_, position in sorted(named)[:count]]
  return pairs


def _rank(noun: str, label: str, synonyms: Mapping[str, Sequence[str]]) -> int | None:
  """Tells how well a noun names a label: 0 is exactly, and None is not at all."""
  if noun == english.as_label(label):
    return 0
  longer, shorter = sorted((noun, label), key=len, reverse=True)
  if longer.endswith(f" {shorter}") and longer not in _NO_KINDS:
    return 1
  others = list(synonyms.get(noun, ()))
  return 2 + others.index(label) if label in others else None
