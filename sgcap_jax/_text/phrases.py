"""Cuts an English caption into noun phrases, verbs, prepositions and the rest."""

import dataclasses
import enum
import re
import unicodedata

from sgcap_jax._text import english

_TOKEN = re.compile(r"'(?:s|re)\b|\w+(?:(?:-|(?<=\d)\.(?=\d))\w+)*|[,&.;:!?]")
_PRESENT, _ABSENT = ("|".join(sorted(x)) for x in (english.PRESENT, english.ABSENCES))
_FILLERS = r"(?:(?:be|been|to|well|yet|\w+ly) ){0,3}"
# These regex replacements are applied in order, to simplify a caption before parsing.
_REWRITES = {
  r"(?<=\d),(?=\d{3}\b)": "",
  r"\b(inside|outside|off) of\b": r"\1",
  r" in color\b": "",
  r"\be\.g\.,?": "such as",
}
# `_DENIAL_REWRITES` are slow, so they run only on text that matches this pattern.
_MAY_DENY = re.compile(
  r"\b(?:no|ne[gv]|nil|zero|w/o|fail|unable|unlikely|cannot|gone|hardly|absent|missing|ruled)|n'?t\b"
)
_DENIAL_REWRITES = {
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
  rf"\bnot {_FILLERS}(?:{_ABSENT})\b": "",  # "cannot be ruled out" denies nothing.
  rf"\bnot {_FILLERS}(?:{_PRESENT}|there|here)\b(?! by\b)": "absent",
  r"[:?=-] ?(?:absent\b|none\b(?! of))": " absent",
  r"[:?=-] ?(?:no|nil|negative)(?= ?(?:[.,;]|$))": " absent",
  r"\b(is|are|was|were) (?:gone|none|unlikely|negative(?! for))\b": r"\1 absent",
  r" in sight\b": "",
}
_MOST_NOUN_WORDS = 12


class Kind(enum.Enum):
  NOUN = enum.auto()  # a noun phrase, or one of its words while it is being read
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


# These words have the same part of speech in every context.
_FIXED_KINDS = {
  word: kind
  for kind, words in {
    Kind.DETERMINER: english.DETERMINERS,
    Kind.PRONOUN: english.PRONOUNS,
    Kind.COPULA: english.COPULAS | english.AUXILIARIES,
    Kind.CONJUNCTION: english.CONJUNCTIONS,
    Kind.RELATIVE: english.RELATIVES,
    Kind.BREAK: english.BREAKS,
    Kind.NEGATION: english.NEGATIONS,
    Kind.ABSENCE: english.ABSENCES,
    Kind.PREPOSITION: english.PREPOSITIONS,
    Kind.POSSESSIVE: {"'s"},
  }.items()
  for word in words
}
_FIXED_PHRASES = {*_FIXED_KINDS, *english.COMPOUNDS, *english.QUANTITIES}


@dataclasses.dataclass
class Phrase:
  """A phrase of a caption. For a noun phrase, `text` is the noun without adjectives."""

  kind: Kind
  text: str
  attributes: list[str] = dataclasses.field(default_factory=list)
  determiner: str = ""  # a noun phrase's last determiner: "the" in "all the dogs"


def split(caption: str) -> list[Phrase]:
  """Splits a caption into phrases. Determiners and adverbs are not phrases."""
  words = _tokenize(caption)
  phrases: list[Phrase] = []
  pending: list[str] = []  # the words of the noun phrase that is being read
  before = Phrase(Kind.BREAK, "")  # the previous word, not counting adverbs
  determiner = ""
  for word, after in zip(words, [*words[1:], "."], strict=False):
    kind = _kind(word, after, pending, before)
    follows_adjective = pending and _is_quality(pending[-1])
    if kind is Kind.CONJUNCTION and follows_adjective and _continues_noun(after):
      continue  # The "and" in "black and white cat" does not end the noun phrase.
    if kind is not Kind.NOUN or len(pending) == _MOST_NOUN_WORDS:
      phrases += _noun_phrase(pending, determiner, phrases)
      determiner = "" if pending or kind not in (None, Kind.DETERMINER) else determiner
      pending = []
    if kind is Kind.NOUN:
      pending.append(word)
    elif kind is Kind.DETERMINER:
      determiner = determiner if word in english.DEGREES else word
    elif kind:
      phrases.append(Phrase(kind, word))
    before = Phrase(kind, word) if kind else before
  return phrases + _noun_phrase(pending, determiner, phrases)


def _tokenize(caption: str) -> list[str]:
  """Splits a caption into words. An expression such as "on top of" is one word."""
  text = unicodedata.normalize("NFKC", caption).lower().replace("\u2019", "'")
  text = " ".join(text.split())
  rewrites = _REWRITES | _DENIAL_REWRITES if _MAY_DENY.search(text) else _REWRITES
  for pattern, replacement in rewrites.items():
    text = re.sub(pattern, replacement, text)
  words: list[str] = []
  for token in _TOKEN.findall(english.without_other_scripts(text)):
    words.append(token)
    for count in (3, 2):
      if " ".join(words[-count:]) in _FIXED_PHRASES:
        words[-count:] = [" ".join(words[-count:])]
    match words[-4:]:
      case [*_, first, "the" | "a", place, "of"] if _names_place(first, place):
        words[-4:] = [f"{'on' if place == 'top' else first} {place} of"]
      case [*_, first, place, "of"] if _names_place(first, place):
        words[-3:] = [f"{first} {place} of"]
  return words


def _names_place(preposition: str, noun: str) -> bool:
  return preposition in english.PREPOSITIONS and noun in english.PLACES


def _kind(word: str, after: str, pending: list[str], before: Phrase) -> Kind | None:
  """Returns the part of speech of `word`, or None for an adverb.

  `after` is the next word, and `pending` holds the current noun phrase's words so far.
  """
  if word == "one":
    return Kind.PRONOUN if after in _FIXED_KINDS else Kind.DETERMINER
  if word == "that" and before.kind in (Kind.PREPOSITION, Kind.VERB, Kind.BREAK):
    return Kind.DETERMINER
  if word == "no" and before.text in ("a", "the"):
    return Kind.NOUN  # "a no parking sign" denies nothing.
  if word in _FIXED_KINDS or word.endswith(" of"):
    return _FIXED_KINDS.get(word, Kind.PREPOSITION)
  if word in english.PARTICLES and before.kind is Kind.VERB:
    return None
  if _is_adverb(word):
    return Kind.NOUN if word.endswith("ly") and _is_quality(after) else None
  return Kind.VERB if _is_verb(word, after, pending, before) else Kind.NOUN


def _is_verb(word: str, after: str, pending: list[str], before: Phrase) -> bool:
  if not (lemma := english.verb(word)) or lemma == "have":
    return bool(lemma)
  if any(_is_quality(x) or _is_adverb(x) or x in english.NUMBERS for x in pending[-1:]):
    return False
  if not pending and before.kind in (Kind.DETERMINER, Kind.POSSESSIVE):
    return False
  if before.text in ("no", "not"):
    return before.text == "not" and word not in english.COLOURS
  has_object = _FIXED_KINDS.get(after) is Kind.DETERMINER or after in english.NUMBERS
  if word in english.NOUNS_IN_ING or word == "colored":
    return has_object
  is_noun, is_common = "NOUN" in english.lemmas(word), lemma in english.COMMON_VERBS
  follows_subject = before.kind in (Kind.RELATIVE, Kind.PRONOUN)
  if _is_participle(word) or (word in ("left", "stuck") and not _continues_noun(after)):
    is_continuous = before.kind is Kind.CONJUNCTION and word.endswith("ing")
    follows_subject |= is_continuous or before.kind is Kind.COPULA
    # Otherwise the participle is an adjective, as in "running water".
    return bool(pending) or follows_subject or not _continues_noun(after)
  if not pending:
    is_infinitive = before.text == "to" and word == lemma
    is_infinitive &= is_common or lemma in english.VERBS_OF_EVIDENCE
    may_follow = before.kind in (Kind.CONJUNCTION, Kind.PREPOSITION, Kind.COPULA)
    return follows_subject or is_infinitive or (may_follow and has_object)
  if _FIXED_KINDS.get(after) is Kind.COPULA or after == "of":
    return False
  agrees = word.endswith("s") != english.is_plural(pending[-1])
  if is_common:
    is_followed = has_object or _FIXED_KINDS.get(after) is Kind.PREPOSITION
    return is_followed or not is_noun or (agrees and after != ".")
  return not is_noun or (has_object and agrees)


def _is_participle(word: str) -> bool:
  if english.verb(word) in (None, word) or word.endswith("s"):
    return False
  return word.endswith(("ing", "ed")) or "NOUN" not in english.lemmas(word)


def _is_adverb(word: str) -> bool:
  return set(english.lemmas(word)) == {"ADV"} or word in english.ADVERBS


def _continues_noun(word: str) -> bool:
  """Tells whether `word` can continue a noun phrase, which "on" or "is" cannot."""
  return word not in _FIXED_KINDS and not word.endswith(" of")


def _is_quality(word: str) -> bool:
  """Tells whether a word is an adjective that is seldom a noun."""
  parts = english.lemmas(word)
  if word in english.COLOURS or (not parts and word.endswith(("less", "ish", "ful"))):
    return True
  return "ADJ" in parts and "NOUN" not in parts and word not in english.PLACES


def _is_adjective(word: str) -> bool:
  """Tells whether `word` acts as an adjective before a noun, as in "metal pole"."""
  if word in english.PLACES or word in english.COMPOUNDING:
    return False
  is_listed = word in english.MATERIALS or word in english.NUMBERS
  if is_listed or word.isdecimal() or _is_quality(word) or _is_participle(word):
    return word not in english.NOUNS_IN_ING
  return "ADJ" in english.lemmas(word) or "-" in word


def _noun_phrase(
  words: list[str], determiner: str, earlier: list[Phrase]
) -> list[Phrase]:
  if not words:
    return []
  is_predicate = bool(earlier) and earlier[-1].kind is Kind.COPULA
  lacks_noun = is_predicate or (_is_quality(words[-1]) and words[-1] != "orange")
  if words[-1] in english.NUMBERS or (lacks_noun and all(map(_is_adjective, words))):
    return [Phrase(Kind.ADJECTIVES, "", _attributes(words))]
  start = len(words) - 1
  while start and not _is_adjective(words[start - 1]):
    start -= 1
  noun = " ".join(words[start:])
  return [Phrase(Kind.NOUN, noun, _attributes(words[:start]), determiner)]


def _attributes(words: list[str]) -> list[str]:
  """Turns a noun's modifiers into attributes: two, dark, green -> "2", "dark green"."""
  attributes: list[str] = []
  for before, word in zip(["", *words], words, strict=False):
    is_shade = before in english.SHADES and word in english.COLOURS
    if is_shade or _is_adverb(before):
      attributes[-1] += f" {word}"
    elif word not in ("colored", "color"):
      attributes.append(english.NUMBERS.get(word, word))
  return attributes
