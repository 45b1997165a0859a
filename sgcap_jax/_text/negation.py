"""Removes what a caption negates: "a man with no hat" keeps only the man.

A negation covers a list, as in "no cars, buses or signs of life". Where it is unclear
whether an item belongs to the list, the item is left out: a graph may lack a fact, but
must not state a false one.
"""

import itertools
from collections.abc import Iterator

from sgcap_jax._text import english
from sgcap_jax._text.phrases import Kind, Phrase, split

# This placeholder replaces a negated noun. If the noun were simply deleted, its
# relations would attach to a neighbouring noun.
DENIED = "<denied>"
_NOMINAL = (Kind.NOUN, Kind.ADJECTIVES, Kind.PRONOUN, Kind.POSSESSIVE)
_VERBAL = (Kind.VERB, Kind.COPULA)
_DENYING = (Kind.NEGATION, Kind.ABSENCE)
_ALTERNATIVES = ("or", "nor")
_LONGEST_CLAUSE = 256  # The subject of "is absent" is sought among this many phrases.
Phrases = list[Phrase]
_ListItem = tuple[Phrases, Phrases]  # the conjunctions before an item, and its phrases


def denies(text: str) -> bool:
  return any(phrase.kind in _DENYING for phrase in split(text))


def without_denied(phrases: Phrases) -> Phrases:
  """Removes negated phrases ("no hat"), or replaces them with a `DENIED` noun."""
  if not any(x.kind in _DENYING for x in phrases):
    return phrases
  kept: Phrases = []
  for _, group in itertools.groupby(phrases, lambda x: x.kind is Kind.BREAK):
    kept += _clause_without_denied(list(group))
  return kept


def _clause_without_denied(clause: Phrases) -> Phrases:
  kept: Phrases = []
  has_noun = has_verb = False
  for denial, rest in _cut_at_denials(clause):
    if denial is None:
      kept += rest
    elif denial.kind is Kind.ABSENCE and not (rest and rest[0].kind is Kind.NOUN):
      kept[-_LONGEST_CLAUSE:] = _without_subject(kept[-_LONGEST_CLAUSE:])
      kept += [Phrase(Kind.VERB, "lacks"), _placeholder(), *rest]
    else:
      is_subject = not has_noun or kept[-1].kind is Kind.CONJUNCTION
      is_subject &= denial.text not in (*english.WITHOUT, "not")
      is_aside = denial.text in english.WITHOUT
      if kept and kept[-1].text == "with":
        is_aside = True
        kept.pop()
      is_governed = bool(kept) and kept[-1].kind in (Kind.VERB, Kind.PREPOSITION)
      lead, places, rest = _without_list(rest, is_subject, is_subject or has_verb)
      if is_subject and has_noun:
        kept.append(Phrase(Kind.BREAK, ";"))
      if is_subject or (not is_aside and (lead or is_governed)):
        kept += [*([] if is_subject else lead), _placeholder(), *places]
      kept += rest
    has_noun |= any(x.kind is Kind.NOUN for x in kept[-len(rest) - 1 :])
    has_verb |= any(x.kind in _VERBAL for x in rest)
  return kept


def _cut_at_denials(clause: Phrases) -> Iterator[tuple[Phrase | None, Phrases]]:
  """Splits a clause before each negation. Yields (negation or None, what follows)."""
  denial: Phrase | None = None
  following: Phrases = []
  for phrase in clause:
    if denial is not None and _repeats_denial(phrase, following):
      following.append(Phrase(Kind.CONJUNCTION, "nor"))
    elif phrase.kind in _DENYING:
      yield denial, following
      denial, following = phrase, []
    else:
      following.append(phrase)
  yield denial, following


def _repeats_denial(phrase: Phrase, denied: Phrases) -> bool:
  """Tells whether `phrase` continues a negated list, as in "no cars nor buses"."""
  if phrase.text != "no" or len(denied) < 2:
    return phrase.text == "nor"
  is_bare = len(denied) == 2 or denied[-3].text == "nor"
  return is_bare and [x.kind for x in denied[-2:]] == [Kind.NOUN, Kind.CONJUNCTION]


def _placeholder() -> Phrase:
  return Phrase(Kind.NOUN, DENIED)


def _without_list(
  phrases: Phrases, is_subject: bool, has_predicate: bool
) -> tuple[Phrases, Phrases, Phrases]:
  """Removes the negated nouns that start `phrases`, such as "cars or buses".

  Args:
    phrases: the phrases after a negation such as "no".
    is_subject: whether the negated nouns are the subject, as in "no man rides a horse".
      If so, the objects of the subject's verbs are negated too.
    has_predicate: whether the clause already has a verb. If so, a list item with its
      own verb starts a new clause, which is not negated.

  Returns:
    The verbs and prepositions before the first noun, the places that exist despite the
    negation (the sofa in "not on the sofa"), and the remaining phrases.
  """
  items = _split_at_conjunctions(phrases)
  first_lead, first_head, _ = _lead_head_tail(items[0][1])
  first_noun = first_head[0] if first_head else _placeholder()
  places: Phrases = []
  remaining: Phrases = []
  closers = _closing_conjunctions(items)
  for position, (_, item) in enumerate(items):
    closer = closers[position]
    if position and not _continues_list(item, closer, first_noun, has_predicate):
      if is_subject:
        remaining.append(Phrase(Kind.BREAK, ";"))
      remaining += [x for pair in items[position:] for part in pair for x in part]
      break
    lead, head, tail = _lead_head_tail(item)
    governor = (lead or first_lead)[-1:]
    if governor and _is_place(governor[0]) and head and _is_definite(head[0]):
      places += [Phrase(Kind.PREPOSITION, "in"), *head]
      places += [Phrase(Kind.PREPOSITION, "in"), _placeholder()]
    if is_subject:
      tail = _without_objects(tail)
    elif any(x.kind in _VERBAL for x in tail[:-1]):  # A new clause has begun.
      later = [x for pair in items[position + 1 :] for part in pair for x in part]
      return first_lead, places, [*remaining, *tail, *later]
    elif len(tail) == 1 and position + 1 < len(items) and closers[position + 1] == "or":
      tail = []  # In "no wall thickening or ...", "thickening" is not a verb.
    if remaining and tail and tail[0].kind is Kind.PREPOSITION:
      # Insert a placeholder noun, so that this prepositional phrase does not attach to
      # the noun of the previous one.
      remaining += [tail[0], _placeholder()]
    remaining += tail
  return first_lead, places, remaining


def _split_at_conjunctions(phrases: Phrases) -> list[_ListItem]:
  items: list[_ListItem] = [([], [])]
  for phrase in phrases:
    is_conjunction = phrase.kind is Kind.CONJUNCTION
    if is_conjunction and items[-1][1]:
      items.append(([], []))
    items[-1][0 if is_conjunction else 1].append(phrase)
  return items


def _closing_conjunctions(items: list[_ListItem]) -> list[str]:
  """Returns the conjunction that ends each item's list: "or" for all of "a, b or c".

  It is "and", "or" or "but", or "," if the commas lead to none of these.
  """
  closers: list[str] = []
  closer = ","
  for conjunctions, item in reversed(items):
    words = {x.text for x in conjunctions}
    if words & english.CONTRASTS:
      closers.append("but")
      closer = ","
      continue
    if words - {","}:
      closer = "and" if words.isdisjoint(_ALTERNATIVES) else "or"
    elif _is_clause(item):
      closer = ","
    closers.append(closer)
  return closers[::-1]


def _is_clause(item: Phrases) -> bool:
  has_copula = any(x.kind is Kind.COPULA for x in item)
  return has_copula or any(x.kind is Kind.VERB for x in item[:-1])


def _continues_list(
  item: Phrases, closer: str, first_noun: Phrase, has_predicate: bool
) -> bool:
  """Tells whether a negation extends to `item`, as to "buses" in "no cars or buses".

  `first_noun` starts the negated list, and `closer` is the conjunction that ends it.
  """
  if closer in ("or", "but") or not item:
    return closer == "or"
  first = item[0]
  if first.kind is not Kind.NOUN:
    is_gerund = len(item) == 1 and first.kind is Kind.VERB
    return is_gerund and not first_noun.determiner and closer != ","
  verbs = [x for x in item if x.kind in _VERBAL]
  if first.determiner not in ("", "any"):
    determiners = {x.determiner.replace("an", "a") for x in (first, first_noun)}
    return len(determiners) == 1 and not (verbs and (has_predicate or closer == ","))
  if _is_particular(first) and not _is_particular(first_noun):
    return False
  words = {word for x in item for word in (x.text, *x.attributes)}
  return not (has_predicate and _is_clause(item) and words.isdisjoint(english.PRESENT))


def _is_particular(noun: Phrase) -> bool:
  """Tells whether a noun has a count, a colour or an adjective such as "mild".

  Such a noun is seldom negated: in "no cars, two buses", the buses are there.
  """
  words = {*noun.attributes, *noun.text.split()}
  is_described = not words.isdisjoint(english.AFFIRMING | english.COLOURS)
  return is_described or any(map(str.isdecimal, words))


def _lead_head_tail(item: Phrases) -> tuple[Phrases, Phrases, Phrases]:
  """Splits phrases around their first noun: "wearing | a trace of paint | on him"."""
  start = next((i for i, x in enumerate(item) if x.kind in _NOMINAL), len(item))
  end = start
  for position in range(start, len(item)):
    phrase = item[position]
    if phrase.kind in _NOMINAL:
      is_adjacent = position == end
      if not is_adjacent and not _passes_denial(item[end - 1 : position]):
        break
      end = position + 1
  return item[:start], item[start:end], item[end:]


def _passes_denial(phrases: Phrases) -> bool:
  """Tells whether a negation extends to the noun that comes after `phrases`.

  `phrases` is a noun and its linking words: "sign of" in "no sign of rot".
  """
  noun, *link = phrases
  is_evidence = bool(noun.text) and english.singular(noun.text) in english.EVIDENCE
  if is_evidence and link[-1].text in ("for", "with"):
    return True
  if verbs := [english.verb(x.text) for x in link if x.kind is Kind.VERB]:
    return not english.VERBS_OF_EVIDENCE.isdisjoint(verbs)
  return link[-1].text in english.SPECIFYING


def _is_place(phrase: Phrase) -> bool:
  return phrase.kind is Kind.PREPOSITION and phrase.text not in ("of", "for", "with")


def _is_definite(phrase: Phrase) -> bool:
  return phrase.determiner == "the"


def _without_objects(tail: Phrases) -> Phrases:
  """Marks the objects of a negated subject as `DENIED`: "nobody rides a horse"."""
  kept: Phrases = []
  is_denied = True
  for phrase in tail:
    if phrase.kind in (Kind.VERB, Kind.PREPOSITION) and phrase.text != "of":
      is_denied = not _is_place(phrase)
    is_object = phrase.kind is Kind.NOUN and is_denied and not _is_definite(phrase)
    kept.append(_placeholder() if is_object else phrase)
  return kept


def _without_subject(phrases: Phrases) -> Phrases:
  """Marks the subject as `DENIED`, given the phrases before a word such as "absent"."""
  end = len(phrases)
  while end and (
    phrases[end - 1].kind in (Kind.COPULA, Kind.RELATIVE)
    or phrases[end - 1].text in ("has", "have", "had", "appears", "remains", "seems")
  ):
    end -= 1
  copulas = {x.text for x in phrases[end:]}
  is_singular = not copulas.isdisjoint(("is", "was", "has"))
  start, is_list = end, False
  while start:
    phrase = phrases[start - 1]
    if phrase.kind is Kind.BREAK or phrase.text in (DENIED, *english.CONTRASTS):
      break
    if phrase.kind in _VERBAL and _has_own_subject(phrases[start:end], phrase):
      start += _after_conjunction(phrases[start:end])
      break
    if phrase.text == "with" and (not copulas or "that" in copulas):
      break
    if phrase.kind is Kind.CONJUNCTION:
      joins_plural = phrase.text != "," and not is_singular
      is_list |= phrase.text in _ALTERNATIVES or joins_plural
      if not is_list and (is_singular or not copulas):
        break
    start -= 1
  subject: Phrases = []
  for conjunctions, item in _split_at_conjunctions(phrases[start:end]):
    _, _, tail = _lead_head_tail(item)
    subject += [*conjunctions, _placeholder(), *_without_objects(tail)]
  if start and phrases[start - 1].kind is Kind.CONJUNCTION:
    subject.insert(0, Phrase(Kind.BREAK, ";"))
  return [*phrases[:start], *subject]


def _has_own_subject(following: Phrases, verb: Phrase) -> bool:
  """Tells whether `verb` belongs to an earlier clause than the `following` phrases."""
  is_modifier = verb.kind is Kind.VERB and verb.text.endswith(("ing", "ed"))
  has_object = bool(following) and following[0].kind is not Kind.CONJUNCTION
  return not is_modifier or (has_object and _after_conjunction(following) > 0)


def _after_conjunction(phrases: Phrases) -> int:
  """Returns the index after the first conjunction, or 0 if there is none."""
  return next((i + 1 for i, x in enumerate(phrases) if x.kind is Kind.CONJUNCTION), 0)
