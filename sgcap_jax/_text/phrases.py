"""Cuts an English caption into noun phrases, verbs, prepositions and the rest."""

import dataclasses
import enum
import re
import unicodedata

from sgcap_jax._text import english
from sgcap_jax._text import english as classes

_TOKEN = re.compile(r"'(?:s|re)\b|\w+(?:(?:-|(?<=\d)\.(?=\d))\w+)*|[,&.;:!?]")
_PRESENT, _ABSENT = ("|".join(sorted(x)) for x in (classes.PRESENT, classes.ABSENCES))
_FILLERS = r"(?:(?:be|been|to|well|yet|\w+ly) ){0,3}"
# Spellings that are replaced, in this order, so that fewer forms are left to parse.
_REWRITES = [
  (re.compile(pattern), replacement)
  for pattern, replacement in {
    r"(?<=\d),(?=\d{3}\b)": "",
    r"\b(inside|outside|off) of\b": r"\1",
    r" in color\b": "",
    r"\be\.g\.,?": "such as",
  }.items()
]
_MAY_DENY = re.compile(
  r"\b(?:no|ne[gv]|nil|zero|w/o|fail|unable|unlikely|cannot|gone|hardly|absent|missing|ruled)|n'?t\b"
)
_DENIAL_REWRITES = [
  (re.compile(pattern), replacement)
  for pattern, replacement in {
    r"\b(?:can'?t|cannot|can not|won'?t)\b": "could not",
    r"n't\b|\b(is|are|was|were|do|does|did|has|have)nt\b": r"\1 not",
    r"\b(?:never|no longer|nowhere(?= to| in)|unable to|fail(?:s|ed)? to)\b": "not",
    r"\bw/o\b": "without",
    r"\b(?:not (?:only|just)|no (?:more|less|fewer) than|nothing but)\b": "",
    r"\bnot (?:too |very )?far (?:away )?from\b": "near",
    r"\b(?:nobody|no[ -]one|nothing)\b": "no thing",
    r"\b(?:zero|hardly any)\b(?!-)": "no",
    r"\bnor (?:is|are|was|were) there\b": "nor",
    r"\b(for|of|no|without)(?: the following)?:": r"\1",
    rf"(^|[.;] )(?:{_ABSENT}|negative|not (?:{_PRESENT})):": r"\1no",
    rf"\bnot {_FILLERS}(?:{_ABSENT})\b": "",  # "cannot be ruled out"
    rf"\bnot {_FILLERS}(?:{_PRESENT}|there|here)\b(?! by\b)": "absent",
    r"[:?=-] ?(?:absent\b|none\b(?! of))": " absent",
    r"[:?=-] ?(?:no|nil|negative)(?= ?(?:[.,;]|$))": " absent",
    r"\b(is|are|was|were) (?:gone|none|unlikely|negative(?! for))\b": r"\1 absent",
    r" in sight\b": "",
  }.items()
]
_MOST_MODIFIERS = 12  # words of a noun phrase


class Kind(enum.Enum):
  NOUN = enum.auto()  # a noun phrase; while tagging, any word of one
  ADJECTIVES = enum.auto()  # a noun phrase without its noun
  VERB = enum.auto()
  PREPOSITION = enum.auto()
  COPULA = enum.auto()
  CONJUNCTION = enum.auto()
  RELATIVE = enum.auto()
  POSSESSIVE = enum.auto()
  PRONOUN = enum.auto()
  DETERMINER = enum.auto()
  NEGATION = enum.auto()
  ABSENCE = enum.auto()
  BREAK = enum.auto()


_CLOSED = {
  word: kind
  for kind, words in {
    Kind.DETERMINER: classes.DETERMINERS,
    Kind.PRONOUN: classes.PRONOUNS,
    Kind.COPULA: classes.COPULAS | classes.AUXILIARIES,
    Kind.CONJUNCTION: classes.CONJUNCTIONS,
    Kind.RELATIVE: classes.RELATIVES,
    Kind.BREAK: classes.BREAKS,
    Kind.NEGATION: classes.NEGATIONS,
    Kind.ABSENCE: classes.ABSENCES,
    Kind.PREPOSITION: classes.PREPOSITIONS,
    Kind.POSSESSIVE: {"'s"},
  }.items()
  for word in words
}
_OF_SEVERAL_WORDS = {*_CLOSED, *classes.COMPOUNDS, *classes.QUANTITIES}


@dataclasses.dataclass
class Phrase:
  """`text` is a noun phrase's noun, and otherwise the words as they were written."""

  kind: Kind
  text: str
  attributes: list[str] = dataclasses.field(default_factory=list)
  determiner: str = ""  # the last before a noun phrase: "the" in "all the dogs"


def split(caption: str) -> list[Phrase]:
  """A caption's phrases, in order. Determiners and adverbs are no phrases."""
  words = _words(caption)
  phrases: list[Phrase] = []
  run: list[str] = []  # the words of the noun phrase so far
  before = Phrase(Kind.BREAK, "")  # the latest word but for adverbs
  determiner = ""
  for word, after in zip(words, [*words[1:], "."], strict=False):
    kind = _kind(word, after, run, before)
    if kind is Kind.CONJUNCTION and run and _is_quality(run[-1]) and _modifies(after):
      continue  # "black and white"
    if kind is not Kind.NOUN or len(run) == _MOST_MODIFIERS:
      phrases += _noun_phrase(run, determiner, phrases)
      determiner = "" if run or kind not in (None, Kind.DETERMINER) else determiner
      run = []
    if kind is Kind.NOUN:
      run.append(word)
    elif kind is Kind.DETERMINER:
      determiner = determiner if word in classes.DEGREES else word
    elif kind:
      phrases.append(Phrase(kind, word))
    before = Phrase(kind, word) if kind else before
  return phrases + _noun_phrase(run, determiner, phrases)


def _words(caption: str) -> list[str]:
  """Its tokens, with those of a fixed phrase joined, such as "on top of"."""
  text = unicodedata.normalize("NFKC", caption).lower().replace("\u2019", "'")
  text = " ".join(text.split())
  for pattern, replacement in _REWRITES + _DENIAL_REWRITES * bool(
    _MAY_DENY.search(text)
  ):
    text = pattern.sub(replacement, text)
  words: list[str] = []
  for token in _TOKEN.findall(english.without_other_scripts(text)):
    words.append(token)
    for count in (3, 2):
      if " ".join(words[-count:]) in _OF_SEVERAL_WORDS:
        words[-count:] = [" ".join(words[-count:])]
    match words[-4:]:
      case [*_, first, "the" | "a", place, "of"] if _names_place(first, place):
        words[-4:] = [f"{'on' if place == 'top' else first} {place} of"]
      case [*_, first, place, "of"] if _names_place(first, place):
        words[-3:] = [f"{first} {place} of"]
  return words


def _names_place(preposition: str, noun: str) -> bool:
  return preposition in classes.PREPOSITIONS and noun in classes.PLACES


def _kind(word: str, after: str, run: list[str], before: Phrase) -> Kind | None:
  """A word's part in the caption, given the noun phrase so far. None for an adverb."""
  if word == "one":
    return Kind.PRONOUN if after in _CLOSED else Kind.DETERMINER
  if word == "that" and before.kind in (Kind.PREPOSITION, Kind.VERB, Kind.BREAK):
    return Kind.DETERMINER
  if word == "no" and before.text in ("a", "the"):
    return Kind.NOUN  # "a no parking sign"
  if word in _CLOSED or word.endswith(" of"):
    return _CLOSED.get(word, Kind.PREPOSITION)
  if word in classes.PARTICLES and before.kind is Kind.VERB:
    return None
  if _is_adverb(word):
    return Kind.NOUN if word.endswith("ly") and _is_quality(after) else None
  return Kind.VERB if _is_verb(word, after, run, before) else Kind.NOUN


def _is_verb(word: str, after: str, run: list[str], before: Phrase) -> bool:
  if not (lemma := classes.verb(word)) or lemma == "have":
    return bool(lemma)
  if run and (
    _is_quality(run[-1]) or _is_adverb(run[-1]) or run[-1] in classes.NUMBERS
  ):
    return False
  if not run and before.kind in (Kind.DETERMINER, Kind.POSSESSIVE):
    return False
  if before.text in ("no", "not"):
    return before.text == "not" and word not in classes.COLOURS
  has_object = _CLOSED.get(after) is Kind.DETERMINER or after in classes.NUMBERS
  if word in classes.NOUNS_IN_ING or word == "colored":
    return has_object
  is_noun, is_common = "NOUN" in classes.lemmas(word), lemma in classes.COMMON_VERBS
  follows_subject = before.kind in (Kind.RELATIVE, Kind.PRONOUN)
  if _is_participle(word) or (word in ("left", "stuck") and not _modifies(after)):
    is_continuous = before.kind is Kind.CONJUNCTION and word.endswith("ing")
    follows_subject |= is_continuous or before.kind is Kind.COPULA
    return bool(run) or follows_subject or not _modifies(after)  # "running water"
  if not run:
    is_infinitive = before.text == "to" and word == lemma
    is_infinitive &= is_common or lemma in classes.VERBS_OF_EVIDENCE
    may_follow = before.kind in (Kind.CONJUNCTION, Kind.PREPOSITION, Kind.COPULA)
    return follows_subject or is_infinitive or (may_follow and has_object)
  if _CLOSED.get(after) is Kind.COPULA or after == "of":
    return False
  agrees = word.endswith("s") != classes.is_plural(run[-1])
  if is_common:
    is_followed = has_object or _CLOSED.get(after) is Kind.PREPOSITION
    return is_followed or not is_noun or (agrees and after != ".")
  return not is_noun or (has_object and agrees)


def _is_participle(word: str) -> bool:
  if classes.verb(word) in (None, word) or word.endswith("s"):
    return False
  return word.endswith(("ing", "ed")) or "NOUN" not in classes.lemmas(word)


def _is_adverb(word: str) -> bool:
  return set(classes.lemmas(word)) == {"ADV"} or word in classes.ADVERBS


def _modifies(word: str) -> bool:
  """Whether it may go on with a noun phrase."""
  return word not in _CLOSED and not word.endswith(" of")


def _is_quality(word: str) -> bool:
  """Whether it is an adjective that is seldom a noun."""
  parts = classes.lemmas(word)
  if word in classes.COLOURS or (not parts and word.endswith(("less", "ish", "ful"))):
    return True
  return "ADJ" in parts and "NOUN" not in parts and word not in classes.PLACES


def _is_adjective(word: str) -> bool:
  """Whether, before a noun, it describes that and makes no compound with it."""
  if word in classes.PLACES or word in classes.COMPOUNDING:
    return False
  is_listed = word in classes.MATERIALS or word in classes.NUMBERS
  if is_listed or word.isdecimal() or _is_quality(word) or _is_participle(word):
    return word not in classes.NOUNS_IN_ING
  return "ADJ" in classes.lemmas(word) or "-" in word


def _noun_phrase(
  words: list[str], determiner: str, earlier: list[Phrase]
) -> list[Phrase]:
  if not words:
    return []
  is_predicate = bool(earlier) and earlier[-1].kind is Kind.COPULA
  lacks_noun = is_predicate or (_is_quality(words[-1]) and words[-1] != "orange")
  if words[-1] in classes.NUMBERS or (lacks_noun and all(map(_is_adjective, words))):
    return [Phrase(Kind.ADJECTIVES, "", _attributes(words))]
  start = len(words) - 1
  while start and not _is_adjective(words[start - 1]):
    start -= 1
  noun = " ".join(words[start:])
  return [Phrase(Kind.NOUN, noun, _attributes(words[:start]), determiner)]


def _attributes(words: list[str]) -> list[str]:
  """Numbers become digits, and "dark green" or "partly cloudy" is one attribute."""
  found: list[str] = []
  for before, word in zip(["", *words], words, strict=False):
    is_shade = before in classes.SHADES and word in classes.COLOURS
    if is_shade or _is_adverb(before):
      found[-1] += f" {word}"
    elif word not in ("colored", "color"):
      found.append(classes.NUMBERS.get(word, word))
  return found
