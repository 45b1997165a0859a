"""Caption tokenisation in Python, after the COCO suite's Stanford PTB 3.4.1."""

import re
import unicodedata

_BRACKETS = {
  "(": "-lrb-",
  ")": "-rrb-",
  "[": "-lsb-",
  "]": "-rsb-",
  "{": "-lcb-",
  "}": "-rcb-",
}
_TYPOGRAPHY = str.maketrans(
  {"\u2018": "`", "\u2019": "'", "\u201c": '"', "\u201d": '"'}
  | {"\u2013": " -- ", "\u2014": " -- ", "\u2026": "..."}
  | dict.fromkeys("\u00ad\u200c\u200d")  # Soft hyphens and joiners divide no word.
)
_ABBREVIATIONS = (
  "mr|mrs|ms|dr|prof|jr|sr|st|mt|ft|ave|blvd|rd|inc|co|corp|ltd|bros|dept|etc|vs|"
  "jan|feb|aug|sept|oct|nov|dec"
)
# The vowel signs of Indic, Arabic and other scripts are parts of words.
_MARKS = "".join(
  x for x in map(chr, range(0x2000)) if unicodedata.category(x)[0] == "M"
)
_LETTER = rf"(?:[^\W\d_]|[{_MARKS}])"
_ALNUM = rf"(?:[^\W_]|[{_MARKS}])"
_PART = rf"(?:[dol]'(?={_ALNUM}{{2}}))?{_ALNUM}+"  # o'clock
_CLITIC = rf"'(?:s|m|d|re|ve|ll)(?!{_LETTER})"

# As in a lexer, the rule with the longest match wins, and the first among equals.
_RULES = [
  re.compile(rule)
  for rule in (
    rf"{_LETTER}+n't(?!{_LETTER})",
    rf"{_PART}(?:[-_]{_PART})*",  # t-shirt
    r"[a-z0-9]+(?:-[a-z]+){0,2}(?:/[a-z0-9]+(?:-[a-z]+){0,2}){1,2}",  # cats/dogs
    rf"{_LETTER}{_ALNUM}*(?:[.!?]{_LETTER}{_ALNUM}*)+",  # flickr.com
    r"[a-z0-9][a-z0-9.,]{0,30}(?:-[a-z0-9]+)+",  # 1.5-inch
    r"[-+]?\d*(?:[.:,]\d+)+|[-+]\d+",  # 1,000 and 5:30
    rf"(?:[a-z]\.)+|(?:{_ABBREVIATIONS})\.",  # u.s.
    rf"{_CLITIC}|'n'|'n(?!{_LETTER})|'(?:em|till?|cause|[2-9]0s)(?!{_LETTER})",
    rf"{_LETTER}+[aeiouy]'[aeiou]{_LETTER}*",  # ma'am
    rf"[#@]{_LETTER}+",
    r"[?!]+|\.+|-+|\*+|_+|.",
  )
]
_AMPERSAND = re.compile(r"([A-Z]+(?:[&+][A-Z]+)+)")  # AT&T, in capitals only
_CONTRACTION = re.compile(r"(.+)(n't)|(can)(not)|(gon|wan)(na)|(got)(ta)|(lem|gim)(me)")
_DROPPED = re.compile(r"""['`".?!,:;]|\.+|-+""")


def tokenize(caption: str) -> list[str]:
  """Splits a caption into lower-case words, without punctuation."""
  text = unicodedata.normalize("NFC", caption).translate(_TYPOGRAPHY)
  tokens: list[str] = []
  for chunk in text.replace("&amp;", "&").split():
    if chunk.isalpha():
      tokens += _split_contraction(chunk.lower())
      continue
    for position, piece in enumerate(_AMPERSAND.split(chunk)):
      tokens += [piece.lower()] if position % 2 else _scan(piece.lower())
  return tokens


def _scan(chunk: str) -> list[str]:
  tokens: list[str] = []
  start = 0
  while start < len(chunk):
    end = max(match.end() for rule in _RULES if (match := rule.match(chunk, start)))
    token, start = chunk[start:end], end
    if token.isprintable() and not _DROPPED.fullmatch(token):
      tokens += _split_contraction(_BRACKETS.get(token, token))
  return tokens


def _split_contraction(word: str) -> list[str]:
  match = _CONTRACTION.fullmatch(word)
  return [part for part in match.groups() if part] if match else [word]
