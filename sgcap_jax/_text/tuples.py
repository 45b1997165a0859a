"""Finds the objects, attributes and relations that an English caption states."""

import re

from sgcap_jax._text import english, negation, phrases
from sgcap_jax._text.phrases import Kind, Phrase

Tuple = tuple[str, ...]
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+")
_REVERSED = "<"  # This prefix marks a passive verb, whose subject and object swap.
_MOST_JOINED = 8  # A relation applies to at most this many nouns joined by "and".


def caption_tuples(text: str) -> list[Tuple]:
  """Splits an English caption into the objects, attributes and triples that it states.

  It follows the conventions of FACTUAL (Li et al. 2023). Nouns stay as written, in
  lower case. Verbs become their lemmas and numbers digits. A passive becomes active,
  and a part or a possession is joined to its owner by `have`. Negated things are left
  out, and a caption in another language gives no tuples.

  Returns:
    Distinct `(object,)`, `(object, attribute)` and `(subject, predicate, object)`
    tuples, in the order in which they are stated.

  Example:
    tuples = data.caption_tuples("Two dogs are sitting on a sofa.")
    assert tuples == [("dogs",), ("dogs", "2"), ("sofa",), ("dogs", "sit on", "sofa")]
  """
  if not english.is_english(text):
    return []
  if len(sentences := _SENTENCE_END.split(text.strip())) > 1:
    text = " ".join(filter(english.is_english, sentences))
  collector = _TupleCollector()
  parts = _without_quantities(negation.without_denied(phrases.split(text)))
  for position, phrase in enumerate(parts):
    collector.read(phrase, parts[position + 1 : position + 3])
  collector.end_clause()
  return [x for x in collector.tuples if negation.DENIED not in x]


def _without_quantities(parts: list[Phrase]) -> list[Phrase]:
  """Reduces "a group of people" to "people"."""
  kept: list[Phrase] = []
  for phrase in parts:
    match kept[-2:]:
      case [Phrase(Kind.NOUN, noun), Phrase(text="of")] if (
        english.singular(noun) in english.QUANTITIES
      ):
        del kept[-2:]
        if noun == "group":
          phrase.attributes.append("group of")
    if kept or phrase.text != "of":
      kept.append(phrase)
  return kept


class _TupleCollector:
  """Collects objects, attributes and triples from a caption's phrases, in order."""

  def __init__(self) -> None:
    self.tuples: dict[Tuple, None] = {}  # a set that keeps its order
    self._subjects: list[str] = []  # the subjects of the current clause
    self._nouns: list[str] = []  # the latest noun, and any that "and" joins to it
    self._owner: str | None = None  # the noun before a possessive 's
    self._link: list[Phrase] = []  # the phrases since the latest noun
    # The subjects and predicate of the relation whose object is the latest noun.
    self._relation: tuple[list[str], str] | None = None
    self._has_verb = False

  def read(self, phrase: Phrase, ahead: list[Phrase]) -> None:
    if phrase.kind is Kind.NOUN:
      self._read_noun(phrase, ahead)
    elif phrase.kind is Kind.ADJECTIVES:
      self._describe(phrase.attributes)
    elif phrase.kind is Kind.PRONOUN:
      self._read_pronoun(phrase.text)
    elif phrase.kind is Kind.BREAK:
      self.end_clause()
      if phrase.text not in ("while", "whilst"):
        self._subjects, self._nouns, self._has_verb = [], [], False
    elif phrase.kind is not Kind.POSSESSIVE:
      self._link.append(phrase)

  def end_clause(self) -> None:
    """Turns a clause's final participle into an attribute, as in "a man smiling"."""
    verbs = [x.text for x in self._link if x.kind is Kind.VERB]
    if verbs and verbs[-1].endswith(("ing", "ed")):
      self._describe(verbs[-1:])
    self._link = []

  def _read_pronoun(self, word: str) -> None:
    """Resolves "it": "a bowl with flowers in it" gives (flowers, in, bowl)."""
    match self._relation, self._link:
      case ([holder], "with"), [Phrase(Kind.PREPOSITION, "in" | "on" as place)] if (
        word in ("it", "them")
      ):
        for noun in self._nouns:
          self.tuples.pop((holder, "with", noun), None)
          self._add_triples([noun], place, holder)
    self._link = []

  def _describe(self, attributes: list[str]) -> None:
    nouns = self._nouns if self._link_has(Kind.RELATIVE) else self._subjects
    self._add(*((noun, x) for noun in nouns for x in attributes))
    self._link = []

  def _link_has(self, kind: Kind) -> bool:
    return any(phrase.kind is kind for phrase in self._link)

  def _read_noun(self, phrase: Phrase, ahead: list[Phrase]) -> None:
    noun = phrase.text
    self._add((noun,), *((noun, x) for x in phrase.attributes))
    if self._owner:
      self._add((self._owner, "have", noun))
    following = [x.kind for x in ahead]
    self._owner = noun if following[:2] == [Kind.POSSESSIVE, Kind.NOUN] else None
    if self._owner:
      return
    kinds = {x.kind for x in self._link}
    if self._subjects and kinds & {Kind.VERB, Kind.PREPOSITION}:
      self._relate(noun)
    elif self._subjects and kinds == {Kind.CONJUNCTION}:
      self._join(noun, following)
    else:
      self._subjects, self._nouns, self._relation = [noun], [noun], None
    self._link = []

  def _join(self, noun: str, following: list[Kind]) -> None:
    """Handles a noun after "and": it joins the previous noun, or starts a clause."""
    has_own_verb = following[:1] in ([Kind.VERB], [Kind.COPULA])
    if self._relation and has_own_verb and self._has_verb:
      self._subjects, self._nouns, self._relation = [noun], [noun], None
      return
    self._nouns = [*self._nouns, noun][-_MOST_JOINED:]
    if self._relation:
      self._add_triples(*self._relation, noun)
    else:
      self._subjects = self._nouns

  def _relate(self, noun: str) -> None:
    verbs = [i for i, x in enumerate(self._link) if x.kind is Kind.VERB]
    start = verbs[-1] if verbs else 0
    words = [x.text for x in self._link[start:] if x.kind is Kind.PREPOSITION]
    preposition = words[-1].replace("in between", "between") if words else ""
    refers_to_subject = self._link_has(Kind.COPULA) or self._link_has(Kind.CONJUNCTION)
    if verbs:
      written = self._link[start].text
      lemma = english.verb(written) or written
      is_passive = not written.endswith(("ing", "s")) and written != lemma
      is_relative = self._link_has(Kind.RELATIVE)
      refers_to_nearest = is_relative or (is_passive and not refers_to_subject)
      subjects = self._nouns if refers_to_nearest and self._has_verb else self._subjects
      predicate = f"{'lay' if lemma == 'lie' else lemma} {preposition}".strip()
      if is_passive and preposition == "by" and lemma not in english.VERBS_OF_PLACE:
        predicate = _REVERSED + lemma
      self._has_verb = True
    else:
      subjects = self._subjects if refers_to_subject else self._nouns
      predicate = preposition
    self._relation, self._nouns = (subjects, predicate), [noun]
    self._add_triples(subjects, predicate, noun)

  def _add_triples(self, subjects: list[str], predicate: str, noun: str) -> None:
    self._add(*(_triple(subject, predicate, noun) for subject in subjects))

  def _add(self, *tuples: Tuple) -> None:
    self.tuples |= dict.fromkeys(tuples)


def _triple(subject: str, predicate: str, noun: str) -> Tuple:
  if predicate.startswith(_REVERSED):
    return noun, predicate.removeprefix(_REVERSED), subject
  if predicate == "of":
    whole = english.singular(subject)
    if whole in english.CONTAINERS:
      return noun, "on" if whole in ("plate", "tray", "platter") else "in", subject
    if whole in english.AREAS:
      return subject, "have", noun
    if whole not in english.DEPICTIONS:
      return noun, "have", subject
  if predicate == "full of":
    return subject, "have", noun
  if predicate in ("in", "dress in") and noun.split()[-1] in english.CLOTHES:
    return subject, "wear", noun
  return subject, predicate, noun
