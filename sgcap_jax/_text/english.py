"""Whether text is English, by its words."""

import functools
import itertools
import unicodedata
from collections.abc import Sequence

import regex

from sgcap_jax._text import word_classes

# NLTK's 153 English stop words.
STOP_WORDS = frozenset(
  """a about above after again against ain all am an and any are aren as at be because
  been before being below between both but by can couldn d did didn do does doesn doing
  don down during each few for from further had hadn has hasn have haven having he her
  here hers herself him himself his how i if in into is isn it its itself just ll m ma
  me mightn more most mustn my myself needn no nor not now o of off on once only or
  other our ours ourselves out over own re s same shan she should shouldn so some such t
  than that the their theirs them themselves then there these they this those through to
  too under until up ve very was wasn we were weren what when where which while who whom
  why will with won wouldn y you your yours yourself yourselves""".split()  # noqa: SIM905
)
# Without those that are common words of other languages' captions.
_TELLING = frozenset(x for x in STOP_WORDS if len(x) > 1 or x == "a") - {
  *("am", "as", "do", "ma", "me", "no", "so", "ve")
}
_SHARE = 0.2  # They are some 45% of the words of COCO's captions.
# Function words of other languages in Latin script, in this order: German,
# Dutch, Scandinavian, French, Spanish, Portuguese, Italian, Romanian, Slavic, Finnish
# and Hungarian, Turkish, Indonesian, Tagalog and Swahili.
_FOREIGN = frozenset(
  """ein eine einem einen einer eines der das dem des und mit auf im ist sind zwei drei
  vor neben von zu zum zur bei beim aus kein keine nicht unter
  een het op zijn aan voor naast bij twee staat zit naar geen
  ett og och med av af som til ved
  le la les un une du et est sur en dans avec au aux deux sont pour devant
  sous qui pas de
  el una unos unas del con por sobre junto dos que al se su
  um uma em na da com ao nas uns
  il gli uno di che sul sulla nel nella della dei su
  pe cu si unui unei
  ze od przy jest na je po
  ja ovat kanssa egy az
  bir ve ile bu iki
  yang di dan dengan sebuah seekor seorang sedang itu ini dari ke
  ang ng mga sa isang wa ya kwa katika""".split()  # noqa: SIM905
)
# These are words of English and of other languages alike, and so decide nothing.
_SHARED = frozenset(
  """am an as come den die do door er hat in is las los ma man me men met no on par per
  pod so son ten to van ve war was we""".split()  # noqa: SIM905
)
_ENGLISH_PAIRS = frozenset((word, "a") for word in ("in", "on", "is", "to"))
_FOR_ENGLISH, _FOR_FOREIGN = 4, -5  # what a function word counts
_WORD = regex.compile(
  r"(?:\p{Latin}\p{M}*)+|\p{Han}|[\p{L}\p{M}--\p{Latin}\p{Han}]+", regex.V1
)
_OTHER_SCRIPT = regex.compile(r"(?:[\p{L}--\p{Latin}]\p{M}*){2,}|\p{Han}", regex.V1)
# Endings of English words that the dictionary lacks, many of them technical.
_ENGLISH_ENDING = regex.compile(
  r"..(?:ed|[^aeiouj]y|ic|ics|ous|ness|less|ism|sis|itis|oid|ax|[ui]lar|[^aeiou]ial)$"
)


def is_likely(words: Sequence[str]) -> bool:
  """Whether these lower-case words have the function words of English sentences."""
  return sum(word in _TELLING for word in words) >= _SHARE * len(words)


def is_possible(words: Sequence[str]) -> bool:
  """Whether one caption may be English, perhaps with a foreign word in it."""
  foreign = sum(not x.isascii() and any(map(str.isalpha, x)) for x in words)
  return not foreign or (3 * foreign <= len(words) and not _TELLING.isdisjoint(words))


def is_english(caption: str) -> bool:
  """Whether a caption's words speak more for English than against it.

  It needs no function word, so that "Brown dog running across grass" is English.
  """
  words = _WORD.findall(unicodedata.normalize("NFKC", caption).lower())
  scores = [_evidence(word) for word in words]
  if _FOR_FOREIGN in scores and _FOR_ENGLISH not in scores:
    # Nouns such as "table" and "orange" are French too, but "in a" is only English.
    return not _ENGLISH_PAIRS.isdisjoint(itertools.pairwise(words))
  return sum(scores) >= -1


def without_other_scripts(text: str) -> str:
  """The text without the words that are written in another script than Latin."""
  return text if text.isascii() else _OTHER_SCRIPT.sub(" ", text)


@functools.lru_cache(maxsize=2**16)
def _evidence(word: str) -> int:
  """How much a lower-case word speaks for English, or against it if negative."""
  if word in _FOREIGN:
    return _FOR_FOREIGN
  if not word.isascii():
    return -2
  if word in _SHARED or len(word) == 1:
    return int(word == "a")
  if word in STOP_WORDS or word in word_classes.PREPOSITIONS:
    return _FOR_ENGLISH
  if word_classes.is_listed(word):
    return 2 if len(word) > 3 else 1
  return 0 if _ENGLISH_ENDING.search(word) else -1
