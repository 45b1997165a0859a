"""Takes what a caption denies out of its phrases.

A denial covers a list, as in "no cars, buses or signs of life". Where it is unclear
whether an item belongs to the list, the item is left out: a graph may lack a fact, but
must not state a false one.
"""

import itertools
from collections.abc import Iterator

from sgcap_jax._text import english as classes
from sgcap_jax._text.phrases import Kind, Phrase, split

# Stands in for a denied noun, so that its relations do not pass to another noun.
DENIED = "<denied>"
_NOMINAL = (Kind.NOUN, Kind.ADJECTIVES, Kind.PRONOUN, Kind.POSSESSIVE)
_VERBAL = (Kind.VERB, Kind.COPULA)
_DENYING = (Kind.NEGATION, Kind.ABSENCE)
_ALTERNATIVES = ("or", "nor")
_LONGEST_CLAUSE = 256  # phrases that are searched for the subject of "is absent"


def denies(text: str) -> bool:
  """Whether English text has a word of denial."""
  return any(phrase.kind in _DENYING for phrase in split(text))


def affirmed(phrases: list[Phrase]) -> list[Phrase]:
  """The phrases without those that are denied, or with `DENIED` in their place."""
  if not any(x.kind in _DENYING for x in phrases):
    return phrases
  kept: list[Phrase] = []
  for _, group in itertools.groupby(phrases, lambda x: x.kind is Kind.BREAK):
    kept += _affirmed_in_clause(list(group))
  return kept


def _affirmed_in_clause(clause: list[Phrase]) -> list[Phrase]:
  kept: list[Phrase] = []
  has_noun = has_verb = False
  for opening, rest in _cut_at_denials(clause):
    if opening is None:
      kept += rest
    elif opening.kind is Kind.ABSENCE and not (rest and rest[0].kind is Kind.NOUN):
      kept[-_LONGEST_CLAUSE:] = _without_subject(kept[-_LONGEST_CLAUSE:])
      kept += [Phrase(Kind.VERB, "lacks"), _placeholder(), *rest]
    else:
      is_subject = not has_noun or kept[-1].kind is Kind.CONJUNCTION
      is_subject &= opening.text not in (*classes.WITHOUT, "not")
      is_aside = opening.text in classes.WITHOUT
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


def _cut_at_denials(
  clause: list[Phrase],
) -> Iterator[tuple[Phrase | None, list[Phrase]]]:
  """Yields each word of denial with the phrases up to the next; the first has none."""
  opening: Phrase | None = None
  following: list[Phrase] = []
  for phrase in clause:
    if opening is not None and _repeats_denial(phrase, following):
      following.append(Phrase(Kind.CONJUNCTION, "nor"))
    elif phrase.kind in _DENYING:
      yield opening, following
      opening, following = phrase, []
    else:
      following.append(phrase)
  yield opening, following


def _repeats_denial(phrase: Phrase, denied: list[Phrase]) -> bool:
  """Whether a word adds to a denied list, as "nor" and the second "no" in it do."""
  if phrase.text != "no" or len(denied) < 2:
    return phrase.text == "nor"
  is_bare = len(denied) == 2 or denied[-3].text == "nor"
  return is_bare and [x.kind for x in denied[-2:]] == [Kind.NOUN, Kind.CONJUNCTION]


def _placeholder() -> Phrase:
  return Phrase(Kind.NOUN, DENIED)


def _without_list(
  phrases: list[Phrase], is_subject: bool, has_predicate: bool
) -> tuple[list[Phrase], list[Phrase], list[Phrase]]:
  """Removes the denied list with which `phrases` begin.

  Args:
    phrases: those after a word of denial.
    is_subject: whether the list is its clause's subject, whose verbs are denied too.
    has_predicate: whether the clause needs no further verb, so that one starts another.

  Returns:
    The verbs and prepositions before the list's first noun, the places that exist
    although nothing is there ("not on the sofa"), and the phrases that remain.
  """
  items = _items(phrases)
  first_lead, first_head, _ = _parts(items[0][1])
  model = first_head[0] if first_head else _placeholder()
  places: list[Phrase] = []
  remaining: list[Phrase] = []
  closers = _closers(items)
  for position, (_, item) in enumerate(items):
    if position and not _continues(item, closers[position], model, has_predicate):
      remaining += [Phrase(Kind.BREAK, ";")] * is_subject
      remaining += [x for pair in items[position:] for part in pair for x in part]
      break
    lead, head, tail = _parts(item)
    governor = (lead or first_lead)[-1:]
    if governor and _is_place(governor[0]) and head and _is_definite(head[0]):
      places += [Phrase(Kind.PREPOSITION, "in"), *head]
      places += [Phrase(Kind.PREPOSITION, "in"), _placeholder()]
    if is_subject:
      tail = _without_objects(tail)
    elif any(x.kind in _VERBAL for x in tail[:-1]):  # The sentence has moved on.
      later = [x for pair in items[position + 1 :] for part in pair for x in part]
      return first_lead, places, [*remaining, *tail, *later]
    elif len(tail) == 1 and position + 1 < len(items) and closers[position + 1] == "or":
      tail = []  # "wall thickening or ..." has no verb.
    if remaining and tail and tail[0].kind is Kind.PREPOSITION:
      remaining += [tail[0], _placeholder()]  # Its place is not in the one before.
    remaining += tail
  return first_lead, places, remaining


def _items(phrases: list[Phrase]) -> list[tuple[list[Phrase], list[Phrase]]]:
  """Cuts phrases at conjunctions, into each item's conjunctions and its own phrases."""
  items: list[tuple[list[Phrase], list[Phrase]]] = [([], [])]
  for phrase in phrases:
    is_joint = phrase.kind is Kind.CONJUNCTION
    if is_joint and items[-1][1]:
      items.append(([], []))
    items[-1][0 if is_joint else 1].append(phrase)
  return items


def _closers(items: list[tuple[list[Phrase], list[Phrase]]]) -> list[str]:
  """For each item, the conjunction that closes its run of commas, or else a comma."""
  closers: list[str] = []
  closer = ","
  for joints, item in reversed(items):
    words = {x.text for x in joints}
    if words & classes.CONTRASTS:
      closers.append("but")
      closer = ","
      continue
    if words - {","}:
      closer = "and" if words.isdisjoint(_ALTERNATIVES) else "or"
    elif any(x.kind is Kind.COPULA for x in item) or _acts(item):
      closer = ","
    closers.append(closer)
  return closers[::-1]


def _acts(item: list[Phrase]) -> bool:
  """Whether an item has a verb with something after it."""
  return any(x.kind is Kind.VERB for x in item[:-1])


def _continues(
  item: list[Phrase], closer: str, model: Phrase, has_predicate: bool
) -> bool:
  """Whether an item goes on with a denied list, whose first item is `model`."""
  if closer in ("or", "but") or not item:
    return closer == "or"
  first = item[0]
  if first.kind is not Kind.NOUN:
    is_gerund = len(item) == 1 and first.kind is Kind.VERB
    return is_gerund and not model.determiner and closer != ","
  verbs = [x for x in item if x.kind in _VERBAL]
  if first.determiner not in ("", "any"):
    is_parallel = len({x.determiner.replace("an", "a") for x in (first, model)}) == 1
    return is_parallel and not (verbs and (has_predicate or closer == ","))
  if _is_particular(first) and not _is_particular(model):
    return False
  is_clause = has_predicate and (_acts(item) or Kind.COPULA in (x.kind for x in verbs))
  return not is_clause or any(
    not classes.PRESENT.isdisjoint([x.text, *x.attributes]) for x in item
  )


def _is_particular(noun: Phrase) -> bool:
  """Whether a noun has a count, a colour or a degree, as things that are there do."""
  words = {*noun.attributes, *noun.text.split()}
  is_described = not words.isdisjoint(classes.AFFIRMING | classes.COLOURS)
  return is_described or any(map(str.isdecimal, words))


def _parts(item: list[Phrase]) -> tuple[list[Phrase], list[Phrase], list[Phrase]]:
  """Cuts "wearing | a trace of paint | on his face" into its lead, head and tail."""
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


def _passes_denial(phrases: list[Phrase]) -> bool:
  """Whether a denied noun and the words after it deny the next noun too."""
  noun, *link = phrases
  is_evidence = bool(noun.text) and classes.singular(noun.text) in classes.EVIDENCE
  if is_evidence and link[-1].text in ("for", "with"):
    return True
  if verbs := [classes.verb(x.text) for x in link if x.kind is Kind.VERB]:
    return not classes.VERBS_OF_EVIDENCE.isdisjoint(verbs)
  return link[-1].text in classes.SPECIFYING


def _is_place(phrase: Phrase) -> bool:
  return phrase.kind is Kind.PREPOSITION and phrase.text not in ("of", "for", "with")


def _is_definite(phrase: Phrase) -> bool:
  return phrase.determiner == "the"


def _without_objects(tail: list[Phrase]) -> list[Phrase]:
  """Denies the objects of a denied subject, as in "nobody is riding a horse"."""
  kept: list[Phrase] = []
  is_denied = True
  for phrase in tail:
    if phrase.kind in (Kind.VERB, Kind.PREPOSITION) and phrase.text != "of":
      is_denied = not _is_place(phrase)
    is_object = phrase.kind is Kind.NOUN and is_denied and not _is_definite(phrase)
    kept.append(_placeholder() if is_object else phrase)
  return kept


def _without_subject(phrases: list[Phrase]) -> list[Phrase]:
  """Denies the subject of the "absent" that follows these phrases."""
  end = len(phrases)
  while end and (
    phrases[end - 1].kind in (Kind.COPULA, Kind.RELATIVE)
    or phrases[end - 1].text in ("has", "have", "had", "appears", "remains", "seems")
  ):
    end -= 1
  copulas = {x.text for x in phrases[end:]}
  takes_one = not copulas.isdisjoint(("is", "was", "has"))
  start, is_list = end, False
  while start:
    phrase = phrases[start - 1]
    if phrase.kind is Kind.BREAK or phrase.text in (DENIED, *classes.CONTRASTS):
      break
    if phrase.kind in _VERBAL and _has_own_subject(phrases[start:end], phrase):
      start += _next_item(phrases[start:end])
      break
    if phrase.text == "with" and (not copulas or "that" in copulas):
      break
    if phrase.kind is Kind.CONJUNCTION:
      is_list |= phrase.text in _ALTERNATIVES or (phrase.text != "," and not takes_one)
      if not is_list and (takes_one or not copulas):
        break
    start -= 1
  subject: list[Phrase] = []
  for joints, item in _items(phrases[start:end]):
    subject += [*joints, _placeholder(), *_without_objects(_parts(item)[2])]
  is_clause = start and phrases[start - 1].kind is Kind.CONJUNCTION
  return [*phrases[:start], *[Phrase(Kind.BREAK, ";")] * bool(is_clause), *subject]


def _has_own_subject(following: list[Phrase], verb: Phrase) -> bool:
  """Whether a verb belongs to an earlier clause than the phrases that follow it."""
  is_modifier = verb.kind is Kind.VERB and verb.text.endswith(("ing", "ed"))
  has_object = bool(following) and following[0].kind is not Kind.CONJUNCTION
  return not is_modifier or (has_object and _next_item(following) > 0)


def _next_item(phrases: list[Phrase]) -> int:
  """The position after the first conjunction, or 0 if there is none."""
  return next((i + 1 for i, x in enumerate(phrases) if x.kind is Kind.CONJUNCTION), 0)
