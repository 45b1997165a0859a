"""Tokenises captions for scoring, and chooses the tokeniser for it.

English goes to the official tokeniser. The choice is made for an image, so that a
caption and its references are always cut by the same rules.
"""

import dataclasses
import enum
import logging
from collections.abc import Hashable, Mapping, Sequence

from sgcap_jax._errors import UnavailableError, UserError
from sgcap_jax._text import english, unicode_words
from sgcap_jax._text.tokenizers import PtbTokenizer, Tokenizer, UnicodeTokenizer
from sgcap_jax._text.unicode_words import pattern
from sgcap_jax.metrics import _java
from sgcap_jax.metrics._measures import Tokenized

_log = logging.getLogger(__name__)
_OURS = {UnicodeTokenizer: "unicode", PtbTokenizer: "ptb"}
# What the official tokeniser reads rightly: European letters, the common symbols, and
# English punctuation. It deletes most else, or takes it for a word.
_DAMAGED = pattern(
  r"[^\s\x20-\x7e\xa2-\xa6\xa8-\xb5\xb8-\xbe\xc0-\u02c1\u0386\u0388-\u03ce\u0400-\u0481"
  r"\u1e00-\u1eff\u2012-\u2015\u2018\u201c\u201d\u2026\u2039\u203a\u20ac\u2100-\u214f"
  r"\u2153-\u215e\u2190-\u2307\u2500-\u2767]"
)
# Beyond ASCII letters, or an apostrophe that is not English, which it would cut at.
_FOREIGN = pattern(
  r"[\p{L}--\p{ASCII}]|(?i)[a-z](?<!\bo)'(?!(?:s|t|m|d|re|ve|ll|n|am)\b)[a-z]"
)
_FEW = 0.05  # of the references' words


class Language(enum.Enum):
  ENGLISH = enum.auto()
  OTHER = enum.auto()
  UNSURE = enum.auto()


@dataclasses.dataclass(frozen=True)
class Words:
  """Tokenised captions, with spaces between their words."""

  systems: list[Tokenized]
  references: Tokenized
  tokenizer: str  # what cut them
  language: Language  # of the references


def target(tokenizer: Tokenizer) -> str:
  kind = type(tokenizer)
  module = "sgcap_jax.tokenizers" if kind in _OURS else kind.__module__
  return f"{module}:{kind.__qualname__}"


def cut(
  systems: Sequence[Mapping[Hashable, str]],
  references: Mapping[Hashable, list[str]],
  tokenizer: Tokenizer,
) -> Words:
  """Tokenises the references, and each system's caption for each of their images."""
  # The official tokeniser looks ahead a line, so this order is part of the scores.
  lines = [(i, own[i]) for own in systems for i in references]
  lines += [(i, text) for i, own in references.items() for text in own]
  texts = [text for _, text in lines]
  normal = [unicode_words.normalize(text) for text in texts]
  split = UnicodeTokenizer().split
  sample = {i: [x for y in own for x in split(y)] for i, own in references.items()}
  every = [word for words in sample.values() for word in words]
  is_english = english.is_likely(every)
  in_english = {i for i in sample if is_english and english.is_possible(sample[i])}
  of_references = normal[len(systems) * len(references) :]

  name = _OURS.get(type(tokenizer), target(tokenizer))
  official: dict[int, str] = {}
  if type(tokenizer) in _OURS and (
    is_english or not any(map(_FOREIGN.search, of_references))
  ):
    pairs = zip(lines, normal, strict=True)
    apart = {i for (i, _), text in pairs if _is_damaged(text, i in in_english)}
    if rows := [row for row, (i, _) in enumerate(lines) if i not in apart]:
      try:
        found = _java.official_tokens([normal[row] for row in rows])
        official = dict(zip(rows, found, strict=True))
        name = f"official+{name}" if apart else "official"
      except UnavailableError as error:
        _log.warning(
          "Using the Python tokeniser in place of the official one: %s.", error
        )
        name = name if apart else "python"

  stream = (
    official[row] if row in official else _split(tokenizer, text)
    for row, text in enumerate(texts)
  )
  return Words(
    [{i: [next(stream)] for i in references} for _ in systems],
    {i: [next(stream) for _ in own] for i, own in references.items()},
    name,
    _language(every, is_english),
  )


def _is_damaged(text: str, is_english: bool) -> bool:
  return bool(_DAMAGED.search(text) or (not is_english and _FOREIGN.search(text)))


def _split(tokenizer: Tokenizer, text: str) -> str:
  words = tokenizer.split(text)
  if isinstance(words, Sequence) and all(isinstance(word, str) for word in words):
    joined = " ".join(words)
    if not isinstance(words, str) and joined.split() == list(words):
      return joined
  raise UserError(
    f"{target(tokenizer)} split {text!r:.80} into {words!r:.80}. It should return a "
    "list of words, none of them empty or with white space."
  )


def _language(words: Sequence[str], is_english: bool) -> Language:
  foreign = sum(not word.isascii() and word[0].isalpha() for word in words)
  if foreign <= _FEW * len(words):
    return Language.ENGLISH if is_english else Language.UNSURE
  return Language.UNSURE if is_english else Language.OTHER
