"""Tokenisers, which split a caption into words and join words into a caption."""

import abc
import re
import unicodedata
from collections.abc import Iterator, Sequence

from sgcap_jax._text import unicode_words

# These patterns follow Stanford's PTB tokeniser 3.4.1, which the COCO suite uses.
_TYPOGRAPHY = str.maketrans(
  {"\u2018": "`", "\u2019": "'", "\u201c": '"', "\u201d": '"'}
  | {"\u2013": " -- ", "\u2014": " -- ", "\u2026": "..."}
  | dict.fromkeys("\u00ad\u200c\u200d")  # Soft hyphens and joiners divide no word.
)
# The vowel signs of Indic, Arabic and other scripts are parts of words.
_MARKS = "".join(
  x for x in map(chr, range(0x2000)) if unicodedata.category(x)[0] == "M"
)
_LETTER = rf"(?:[^\W\d_]|[{_MARKS}])"
_ALNUM = rf"(?:[^\W_]|[{_MARKS}])"
_PART = rf"(?:[dol]'(?={_ALNUM}{{2}}))?{_ALNUM}+"  # o'clock
_CLITIC = rf"'(?:s|m|d|re|ve|ll)(?!{_LETTER})"
# Each rule matches one kind of token. The longest match wins.
_RULES = [
  re.compile(rule)
  for rule in (
    rf"{_LETTER}+n't(?!{_LETTER})",
    rf"{_PART}(?:[-_]{_PART})*",  # t-shirt
    r"[a-z0-9]+(?:-[a-z]+){0,2}(?:/[a-z0-9]+(?:-[a-z]+){0,2}){1,2}",  # cats/dogs
    rf"{_LETTER}{_ALNUM}*(?:[.!?]{_LETTER}{_ALNUM}*)+",  # flickr.com
    r"[a-z0-9][a-z0-9.,]{0,30}(?:-[a-z0-9]+)+",  # 1.5-inch
    r"[-+]?\d*(?:[.:,]\d+)+|[-+]\d+",  # 1,000 and 5:30
    rf"(?:[a-z]\.)+|(?:{unicode_words.ABBREVIATIONS})\.",  # u.s.
    rf"{_CLITIC}|'n'|'n(?!{_LETTER})|'(?:em|till?|cause|[2-9]0s)(?!{_LETTER})",
    rf"{_LETTER}+[aeiouy]'[aeiou]{_LETTER}*",  # ma'am
    rf"[#@]{_LETTER}+",
    r"[?!]+|\.+|-+|\*+|_+|.",
  )
]
_CONTRACTION = re.compile(r"(.+)(n't)|(can)(not)|(gon|wan)(na)|(got)(ta)|(lem|gim)(me)")
_DROPPED = re.compile(r"""['`".?!,:;]|\.+|-+""")


class Tokenizer(abc.ABC):
  """Splits captions into words for training and scoring, and joins a model's words.

  A subclass defines `split`, and `join` too if its words are not written with spaces.

  Example:
    class SpaceTokenizer(tokenizers.Tokenizer):
      def split(self, caption):
        return caption.lower().split()

    vocabulary = data.Vocabulary(["a", "dog."], SpaceTokenizer())
    assert vocabulary.encode("A dog.") == [4, 5]
  """

  version = 1  # Increase it when `split` changes, so that cached tokens are rebuilt.

  @abc.abstractmethod
  def split(self, caption: str) -> list[str]:
    """Returns the caption's words, each non-empty and without white space."""

  def join(self, words: Sequence[str]) -> str:
    """Writes a caption that `split` turns back into these words."""
    return " ".join(words)


class PtbTokenizer(Tokenizer):
  """Splits any text by the Penn Treebank's rules, and joins words with spaces."""

  def split(self, caption: str) -> list[str]:
    text = unicodedata.normalize("NFC", caption).translate(_TYPOGRAPHY)
    tokens: list[str] = []
    for chunk in text.replace("&amp;", "&").split():
      if chunk.isalpha():
        tokens += _split_contraction(chunk.lower())
        continue
      for position, piece in enumerate(unicode_words.AMPERSAND.split(chunk)):
        tokens += [piece.lower()] if position % 2 else _scan(piece.lower())
    return tokens


def _scan(chunk: str) -> Iterator[str]:
  for token in unicode_words.longest_matches(chunk, _RULES):
    if token.isprintable() and not _DROPPED.fullmatch(token):
      yield from _split_contraction(unicode_words.BRACKETS.get(token, token))


def _split_contraction(word: str) -> list[str]:
  match = _CONTRACTION.fullmatch(word)
  return [part for part in match.groups() if part] if match else [word]


class UnicodeTokenizer(Tokenizer):
  """Splits any script: English by the Penn Treebank's rules, Chinese by character."""

  def split(self, caption: str) -> list[str]:
    return unicode_words.split(caption)

  def join(self, words: Sequence[str]) -> str:
    return unicode_words.join(words)
