"""Cuts a caption in any script into lower-case words, and joins words again.

English gets the Penn Treebank's tokens, as from the COCO suite's tokeniser. A script
without spaces is cut into grapheme clusters (UAX #29), and Tibetan into syllables.
"""

import functools
import html
import html.entities
import re
import unicodedata
from collections.abc import Iterator, Sequence

import regex

from sgcap_jax._text import english


def pattern(text: str) -> regex.Pattern[str]:
  return regex.compile(text, regex.V1)


# Hanzi, kana and similar scripts take no space beside a number or a Latin word.
_IDEOGRAPHIC = (
  r"[[\p{L}\p{Nl}]&&[\p{Ideographic}\p{Han}\p{Bopomofo}\p{Yi}"
  r"\p{scx=Hiragana}\p{scx=Katakana}]]"
)
# Ideographic scripts, Thai, Lao, Khmer, Burmese and others put no spaces between words.
_UNSPACED = (
  rf"[{_IDEOGRAPHIC}[\p{{L}}&&"
  r"[\p{Line_Break=Complex_Context}\p{Javanese}\p{Balinese}\p{Buginese}\p{Batak}]]]"
)
_LETTER = rf"[[\p{{L}}\p{{Co}}]--{_UNSPACED}]"
_ALPHANUMERIC = rf"[[\p{{L}}\p{{Co}}\p{{N}}]--{_UNSPACED}]"
# These are the zero-width non-joiner and joiner, and Mongolian's vowel separator.
_JOINER = r"[\u200c\u200d\u180e]"
_ATTACHED = rf"[\p{{M}}{_JOINER}]"

# Patterns for `normalize`.
_ENTITY = pattern(r"&(?:#[0-9]{1,7};|#[xX][0-9a-fA-F]{1,6};|([a-zA-Z][a-zA-Z0-9]*;))")
# These variants become plain letters: full- and half-width forms, ligatures, Arabic's
# positional forms, Kangxi radicals and mathematical fonts.
_VARIANTS = pattern(
  r"[\p{dt=Wide}\p{dt=Narrow}\p{dt=Small}\p{dt=Vertical}\p{dt=Initial}\p{dt=Medial}"
  r"\p{dt=Final}\p{dt=Isolated}\ufb00-\ufb4f\u2f00-\u2fd5\U0001d400-\U0001d7ff]+"
)
_GAPS = pattern(r"[\u200b\p{Cc}\p{Cs}]")
# These are dropped: bidi marks, soft hyphens, Arabic's tatweel, variation selectors and
# Armenian's marks inside words. Joiners and the tags of a flag emoji are kept.
_IGNORED = pattern(
  r"[[\p{Cf}\u0640\u055b\u055c\u055e\ufe00-\ufe0f\U000e0100-\U000e01ef]"
  rf"--[{_JOINER}\U000e0020-\U000e007f]]"
)
_EQUIVALENTS = str.maketrans({"\u2019": "'", "\u2010": "-", "\u2011": "-"})
# Ukrainian's apostrophe may be typed as a letter, and Uzbek's okina as a quote.
_APOSTROPHE = pattern(r"(?<=\p{L})\u02bc(?=\p{L})")
_TURNED_COMMA = pattern(r"(?<=[oOgG])\u2018(?!s\b)(?=\p{L})")
# Older text spells some Malayalam and Bengali letters (chillus, khanda ta) as several
# code points. This maps each such spelling to the single modern code point.
_ATOMIC = {
  f"{letter}\u0d4d\u200d": chr(0x0D7A + number)
  for number, letter in enumerate("\u0d23\u0d28\u0d30\u0d32\u0d33\u0d15")
} | {"\u09a4\u09cd\u200d": "\u09ce"}
_COMPOSITE = pattern("|".join(_ATOMIC))
# Thai's and Lao's vowel AM may be typed as two parts, which NFC does not compose.
_AM = pattern(r"\u0e4d([\u0e48-\u0e4b]?)\u0e32|\u0ecd([\u0ec8-\u0ecb]?)\u0eb2")

# Patterns for `split`.
_BRACKET_TOKENS = ("-lrb-", "-rrb-", "-lsb-", "-rsb-", "-lcb-", "-rcb-")
BRACKETS = dict(zip("()[]{}", _BRACKET_TOKENS, strict=True))
_CLITIC = "'(?:s|m|d|re|ve|ll)"
ABBREVIATIONS = (
  "mr|mrs|ms|dr|prof|jr|sr|st|mt|ft|ave|blvd|rd|inc|co|corp|ltd|bros|dept|etc|vs|"
  "jan|feb|aug|sept|oct|nov|dec"
)
_END = rf"(?![{_LETTER}{_ATTACHED}])"
_RUN = rf"{_ALPHANUMERIC}[{_ALPHANUMERIC}{_ATTACHED}]*"
_LATIN = r"\p{Latin}[\p{Latin}0-9\p{M}]*"
_INSIDE = "|".join(
  (
    rf"(?<=[\p{{L}}\p{{M}}])(?!{_CLITIC}{_END}|'n')'(?={_LETTER})",  # l'homme, o'clock
    r"(?<=\d)'(?![sx])(?=\p{Latin}{2})",  # Turkish 1990'da
    r"(?<=\p{Hebrew})[\u05f3\u05f4\u05be\"](?=\p{Hebrew})",  # Hebrew's inner marks
    r"(?<=l)\u00b7(?=l)",  # Catalan's dot between two l's
  )
)
_GERESH = r"(?<=\p{Hebrew})\u05f3|(?<=[\u05d2\u05d6\u05e5\u05e6])'"
_PART = rf"{_RUN}(?:(?:{_INSIDE}){_RUN})*(?:{_GERESH})?"
# Each rule matches one kind of token. The longest match wins.
_RULES = [
  pattern(rule)
  for rule in (
    rf"{_PART}(?:[-_]{_PART})*",  # t-shirt
    r"[a-z0-9]+(?:-[a-z]+){0,2}(?:/[a-z0-9]+(?:-[a-z]+){0,2}){1,2}" + _END,  # cats/dogs
    rf"{_LATIN}(?:[.!?]{_LATIN})+",  # flickr.com
    r"[a-z0-9][a-z0-9.,]{0,30}(?:-[a-z0-9]+)+" + _END,  # 1.5-inch
    r"[-+]?\d*(?:[.:,\u066b\u066c]\d+)+|[-+]\d+",  # 1,000 and 5:30
    rf"(?:[a-z]\.)+|(?:{ABBREVIATIONS})\.",  # u.s.
    rf"'n'|(?:{_CLITIC}|'n|'em|'till?|'cause|'[2-9]0s){_END}",
    rf"[#@]{_LETTER}[{_LETTER}{_ATTACHED}]*",
    r"</?[a-z][a-z0-9_]*>|-[lr][rsc]b-",  # <unk>, and brackets that are tokens already
    r"https?://[a-z0-9./?=_%~\-]*[a-z0-9/]|[a-z0-9][a-z0-9._]*@[a-z0-9.]*[a-z0-9]",
    r"c\+\+|[cf]#",
    r"[?!]+|\.+|-+|\*+|_+|(?=[\p{S}--\p{ASCII}])\X|.",  # An emoji is one cluster.
  )
]
_UNSPACED_RUN = pattern(rf"({_UNSPACED}[{_UNSPACED}{_ATTACHED}]*)")
# This matches a grapheme cluster, plus the Burmese vowel signs that `\X` splits off.
_CLUSTER = pattern(rf"\X(?:(?={_ATTACHED})\X)*")
AMPERSAND = re.compile(r"([A-Z]+(?:[&+][A-Z]+)+)")  # a name such as AT&T
_CONTRACTION = re.compile(
  r"([a-z]+)(n't)|(can)(not)|(gon|wan)(na)|(got)(ta)|(lem|gim)(me)"
)
# This matches a zero-width joiner that ends a word, unless after a virama or an emoji.
_IDLE_JOINERS = pattern(rf"(?<![\p{{M}}\p{{S}}]){_JOINER}+(?![\p{{L}}{_ATTACHED}])")
_WORD = pattern(r"[\p{L}\p{N}\p{Co}%&#@\u066a\u2030[\p{S}--`]]")
_TREEBANK_PUNCTUATION = re.compile(r"-[lr][rsc]b-|[?!]{2,}|\*+|_+|[/\\]")
_TURKISH = re.compile("[\u0130\u0131\u011e\u011f\u015e\u015f]")
_ROMANIAN = re.compile("[\u0103\u0163\u021b]", re.IGNORECASE)

# Patterns for `join`.
BRACKET_BY_TOKEN = {token: bracket for bracket, token in BRACKETS.items()}
_NAME = re.compile(r"[a-z]+(?:[&+][a-z]+)+")  # `split` keeps at&t whole only as AT&T.
_TSHEG = "\u0f0b"  # This mark separates Tibetan's syllables.
_IS_IDEOGRAPHIC, _IS_UNSPACED = pattern(_IDEOGRAPHIC), pattern(_UNSPACED)
_TIBETAN, _HANGUL = pattern(r"[\p{Tibetan}&&\p{L}]"), pattern(r"\p{Hangul}")
# This matches two tokens, such as "$ 5" or "dog 's", that are written with no space.
_NO_SPACE = pattern(
  rf"[(\[{{] | [)\]}}]$| [?!]+$| (?:{_CLITIC}|n't)$"
  r"|^[\p{Sc}#] \d|\d [%\u066a\u2030\u00b0]$|^\u00b0 [cf]$"
  r"|^(?:gon na|wan na|got ta|lem me|gim me)$"
)


def normalize(text: str) -> str:
  """Decodes HTML entities, folds variant letters, and drops invisible marks."""
  while "&" in text and (decoded := _ENTITY.sub(_decode_entity, text)) != text:
    text = decoded  # A scraper may have escaped the text twice.
  if text.isascii() and text.isprintable():
    return text
  text = _VARIANTS.sub(lambda match: unicodedata.normalize("NFKC", match[0]), text)
  text = _IGNORED.sub("", _GAPS.sub(" ", text)).translate(_EQUIVALENTS)
  text = _TURNED_COMMA.sub("\u02bb", _APOSTROPHE.sub("'", text))
  text = _COMPOSITE.sub(lambda match: _ATOMIC[match[0]], text)
  return _AM.sub(_compose_am, unicodedata.normalize("NFC", text))


def _decode_entity(match: regex.Match[str]) -> str:
  if name := match[1]:
    return html.entities.html5.get(name, match[0])
  return html.unescape(match[0])


def _compose_am(match: regex.Match[str]) -> str:
  return match[1] + "\u0e33" if match[1] is not None else match[2] + "\u0eb3"


def split(caption: str) -> list[str]:
  """Splits a caption into words, and drops the punctuation that COCO's metrics drop."""
  text = normalize(caption)
  if text.isascii():
    return [word for chunk in text.split() for word in _split_chunk(chunk)]
  chunks = _lower_turkish(text).split()
  words = [word for chunk in chunks for word in _split_chunk(chunk)]
  if english.may_be_english(words):
    return words
  kept = (word for word in words if not _TREEBANK_PUNCTUATION.fullmatch(word))
  return [word.removesuffix(".") if word.count(".") == 1 else word for word in kept]


@functools.lru_cache(maxsize=1 << 16)
def _split_chunk(chunk: str) -> tuple[str, ...]:
  words: list[str] = []
  for number, part in enumerate(_UNSPACED_RUN.split(chunk)):
    if number % 2:
      words += [_IDLE_JOINERS.sub("", x) for x in _CLUSTER.findall(part)]
      continue
    for position, piece in enumerate(AMPERSAND.split(_IDLE_JOINERS.sub("", part))):
      lower = unicodedata.normalize("NFC", piece.lower())
      words += [lower] if position % 2 else _scan(lower)
  return tuple(words)


def _lower_turkish(text: str) -> str:
  """Lower-cases the dotless and the dotted I, if the text looks Turkish."""
  if not _TURKISH.search(text):
    return text
  if not (_ROMANIAN.search(text) or english.has_function_words(text.lower().split())):
    text = text.replace("I", "\u0131")
  return text.replace("\u0130", "i")


def longest_matches(
  text: str, rules: Sequence[re.Pattern[str] | regex.Pattern[str]]
) -> Iterator[str]:
  """Splits `text` into tokens, taking the longest match of any rule at each point."""
  start = 0
  while start < len(text):
    end = max(match.end() for rule in rules if (match := rule.match(text, start)))
    yield text[start:end]
    start = end


def _scan(text: str) -> Iterator[str]:
  for token in (BRACKETS.get(x, x) for x in longest_matches(text, _RULES)):
    if _WORD.search(token) or _TREEBANK_PUNCTUATION.fullmatch(token):
      yield from _split_contraction(_IDLE_JOINERS.sub("", token))


def _split_contraction(word: str) -> list[str]:
  if match := _CONTRACTION.fullmatch(word):
    first, second = filter(None, match.groups())
    return [*_split_contraction(first), second]
  return [word]


def join(words: Sequence[str]) -> str:
  """Joins words into text.

  A space is left out, as in "dog's", only if `split` would recover the same words.
  """
  spelled = [
    x.upper() if _NAME.fullmatch(x) else BRACKET_BY_TOKEN.get(x, x) for x in words
  ]
  ideographs = sum(bool(_IS_IDEOGRAPHIC.match(word)) for word in words)
  is_ideographic = 2 * ideographs >= len(words)
  chunks, start = spelled[:1], 0
  for at in range(1, len(words)):
    separator = _separator(spelled[at - 1], spelled[at], is_ideographic)
    longer = chunks[-1] + separator + spelled[at]
    if separator != " " and _split_chunk(longer) == tuple(words[start : at + 1]):
      chunks[-1] = longer
    else:
      chunks.append(spelled[at])
      start = at
  return " ".join(chunks)


def _separator(left: str, right: str, is_ideographic: bool) -> str:
  pair = (left, right)
  if all(map(_TIBETAN.match, pair)):
    return _TSHEG
  if all(map(_IS_UNSPACED.match, pair)) or _NO_SPACE.search(f"{left} {right}"):
    return ""
  has_ideograph = is_ideographic and any(map(_IS_IDEOGRAPHIC.match, pair))
  return "" if has_ideograph and not any(map(_HANGUL.match, pair)) else " "
