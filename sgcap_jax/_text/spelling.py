"""Restores the case and punctuation that a tokeniser drops, from counts in captions.

A word takes its commonest form, and the gap between two words its commonest marks.
Where a pair of words usually differs from that, as in "New York", the pair decides.
"""

import collections
import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from sgcap_jax._text import unicode_words
from sgcap_jax._text.tokenizers import Tokenizer

# Quotation marks are left out, since a model without them could not pair them.
_STOPS = ".!?\u2026\u3002\uff01\uff1f\u061f\u06d4\u0589\u0964\u1362"
_PAUSES = ",;:\u2013\u2014\u3001\uff0c\uff1b\uff1a\u060c\u061b-"
_NOT_A_MARK = re.compile(f"[^ {_STOPS}{_PAUSES}]")
_FEWEST_FOR_A_MARK = 3  # One word implies a mark only if it was seen with so many.
_USUAL_SHARE = 0.1  # A pair seen once counts if its form has this share of the word's.
_BY_CHANCE = 0.001  # An erratic word's pair counts if its votes are this unlikely.
_FEWEST_IN_A_TITLE = 3
_Votes = Mapping[str, collections.Counter[str]]


class _Piece(NamedTuple):
  """A word of a caption."""

  word: str  # as the tokeniser gives it
  form: str  # as it is written
  gap: str  # the text between it and the next word, or the caption's end


@dataclasses.dataclass(frozen=True)
class Spelling:
  """How a set of captions is written. The default changes nothing.

  Attributes:
    capitalises: whether a sentence starts with a capital.
    ending: the marks after a caption's last word.
    forms: each word that is usually not in lower case, as it is written.
    forms_before: the form of the first word of a pair, where it differs from that.
    forms_after: likewise, that of the second. `forms_before` has priority.
    gaps: the marks between "WORD NEXT", or else after "WORD ", or else before " NEXT".
  """

  capitalises: bool = False
  ending: str = ""
  forms: dict[str, str] = dataclasses.field(default_factory=dict)
  forms_before: dict[str, str] = dataclasses.field(default_factory=dict)
  forms_after: dict[str, str] = dataclasses.field(default_factory=dict)
  gaps: dict[str, str] = dataclasses.field(default_factory=dict)

  @classmethod
  def fit(
    cls, captions: Iterable[tuple[str, Sequence[str]]], known: Iterable[str]
  ) -> "Spelling":
    """Learns from (text, its words) pairs. Only the `known` words are recorded."""
    # Normalising would lose the width of Chinese commas, so it is only the second try.
    aligned = (
      _pieces(text, x) or _pieces(unicode_words.normalize(text), x)
      for text, x in captions
    )
    sentences, words = [x for x in aligned if x], set(known)
    # A few captions In Title Case, or in capitals, say nothing about the others.
    plain = [x for x in sentences if not _is_title(x)]
    cased = plain if 2 * len(plain) > len(sentences) else sentences
    capitals = [x[0].form[0].isupper() for x in sentences if _is_cased(x[0].form[0])]
    endings = collections.Counter(_marks(x[-1].gap).rstrip() for x in sentences)
    tables = *_fit_forms(cased), _fit_gaps(sentences)
    return cls(
      2 * sum(capitals) > len(capitals),
      _commonest(endings) if endings else "",
      *({k: x for k, x in t.items() if words.issuperset(k.split())} for t in tables),
    )

  def with_forms_of(self, parent: "Spelling", words: set[str]) -> "Spelling":
    """Adds a `parent` run's forms, for all but the `words` that were learned anew.

    Its pairs of words are left out, since they may be names from private captions.
    """
    inherited = {word: x for word, x in parent.forms.items() if word not in words}
    return dataclasses.replace(self, forms=inherited | self.forms)

  def write(self, caption: str, tokenizer: Tokenizer) -> str:
    """Gives a caption, as `tokenizer` joined it, its case and punctuation."""
    if self == Spelling() or not (pieces := _pieces(caption, tokenizer.split(caption))):
      return caption
    words = ["", *(piece.word for piece in pieces), ""]
    text, starts_sentence = caption[: caption.index(pieces[0].form)], True
    for previous, (word, form, gap), following in zip(
      words, pieces, words[2:], strict=False
    ):
      form = (
        self.forms_before.get(f"{word} {following}")
        or self.forms_after.get(f"{previous} {word}")
        or self.forms.get(word, form)
      )
      if starts_sentence and self.capitalises and form.islower():  # not iPhone
        form = form[0].title() + form[1:]
      marks = _gap(self.gaps, word, following) if following else self.ending
      starts_sentence = any(mark in _STOPS for mark in marks)
      text += form + (marks.removeprefix("." * form.endswith(".")) if marks else gap)
    return text


def _pieces(text: str, words: Sequence[str]) -> list[_Piece]:
  """Finds the `words` in their text. Returns [] if the tokeniser has changed any."""
  # Only the dotted capital I would become two characters, and shift the others.
  lower, spans, end = text.replace("\u0130", "i").lower(), [], 0
  for word in words:
    spelled = unicode_words.BRACKET_BY_TOKEN.get(word, word)
    start = lower.find(spelled, end)
    if start < 0 or (start > end + 1 and any(map(str.isalnum, lower[end:start]))):
      return []
    spans.append((start, end := start + len(spelled)))
  ends = [start for start, _ in spans[1:]] + [len(text)]
  return [
    _Piece(word, text[start:end], text[end:following])
    for word, (start, end), following in zip(words, spans, ends, strict=False)
  ]


def _marks(gap: str) -> str:
  """Returns a gap's punctuation with its spaces, such as ", ", or "" if it has none."""
  if gap == " " or not (marks := _NOT_A_MARK.sub("", gap)).strip():
    return ""
  return re.sub(r" +(?=[ ,.])", "", marks)  # Some data sets put a space before these.


def _is_cased(letter: str) -> bool:
  return letter.lower() != letter.upper()


def _is_title(pieces: list[_Piece]) -> bool:
  later = [piece.form[0] for piece in pieces[1:] if _is_cased(piece.form[0])]
  return len(later) >= _FEWEST_IN_A_TITLE and all(map(str.isupper, later))


def _commonest(votes: collections.Counter[str]) -> str:
  return votes.most_common(1)[0][0]


def _tally(pairs: Iterable[tuple[str, str]]) -> _Votes:
  """Counts the values of each key in (key, value) `pairs`."""
  votes = collections.defaultdict[str, collections.Counter[str]](collections.Counter)
  for (key, value), count in collections.Counter(pairs).items():
    votes[key][value] = count
  return votes


def _majority(
  votes: collections.Counter[str], of_word: collections.Counter[str]
) -> str | None:
  """Returns what most of a pair's `votes` are for, unless that may be one slip."""
  choice, count = votes.most_common(1)[0]
  is_usual = count > 1 or of_word[choice] >= _USUAL_SHARE * of_word.total()
  return choice if 2 * count > votes.total() and is_usual else None


def _free_forms(sentences: list[list[_Piece]]) -> Iterator[tuple[str, str, str, str]]:
  """Yields (previous word, word, next word, form), where no capital is forced."""
  for pieces in sentences:
    words, gap = ["", *(piece.word for piece in pieces), ""], "."
    for previous, piece, following in zip(words, pieces, words[2:], strict=False):
      starts_sentence = gap != " " and any(mark in _STOPS for mark in gap)
      if not starts_sentence or piece.form[1:] != piece.form[1:].lower():
        yield previous, piece.word, following, piece.form
      gap = piece.gap


def _fit_forms(sentences: list[list[_Piece]]) -> list[dict[str, str]]:
  """Returns `Spelling`'s tables `forms`, `forms_before` and `forms_after`."""
  by_word = _tally((word, form) for _, word, _, form in _free_forms(sentences))
  usual = {word: _commonest(votes) for word, votes in by_word.items()}
  varied = [x for x in _free_forms(sentences) if len(by_word[x[1]]) > 1]
  befores = _tally((f"{word} {then}", form) for _, word, then, form in varied if then)
  afters = _tally((f"{last} {word}", form) for last, word, _, form in varied if last)
  tables = [{word: form for word, form in usual.items() if form.lower() != form}]
  # A word is erratic if its form varies even before one word, as "TV" and "tv" do.
  unexplained = collections.Counter[str]()
  for pair, votes in befores.items():
    unexplained[pair.split()[0]] += votes.total() - max(votes.values())
  for position, by_pair in enumerate((befores, afters)):
    tables.append({})
    for pair, votes in by_pair.items():
      forms = by_word[word := pair.split()[position]]
      if not (form := _majority(votes, forms)) or form == usual[word]:
        continue
      is_erratic = unexplained[word] > _USUAL_SHARE * (
        forms.total() - forms[usual[word]]
      )
      if not is_erratic or (forms[form] / forms.total()) ** votes[form] < _BY_CHANCE:
        tables[-1][pair] = form
  # The word before counts only if it has a capital, as in "Empire State". Were it
  # "in", which may mostly come before "New", it would change "in new shoes" too.
  names = {*tables[0], *(pair.split()[0] for pair in tables[1])}
  tables[2] = {pair: x for pair, x in tables[2].items() if pair.split()[0] in names}
  return tables


def _gap(gaps: Mapping[str, str], word: str, following: str) -> str:
  keys = f"{word} {following}", f"{word} ", f" {following}"
  return next((gaps[key] for key in keys if key in gaps), "")


def _fit_gaps(sentences: list[list[_Piece]]) -> dict[str, str]:
  """Returns `Spelling`'s table `gaps`."""
  neighbours = (pair for x in sentences for pair in itertools.pairwise(x))
  by_pair = _tally((f"{a.word} {b.word}", _marks(a.gap)) for a, b in neighbours)
  by_word = collections.defaultdict[str, collections.Counter[str]](collections.Counter)
  for pair, votes in by_pair.items():
    word, following = pair.split()
    by_word[f"{word} "].update(votes)
    by_word[f" {following}"].update(votes)
  gaps = {}
  for key, votes in by_word.items():
    if (marks := _majority(votes, votes)) and votes[marks] >= _FEWEST_FOR_A_MARK:
      gaps[key] = marks
  for pair, votes in by_pair.items():
    word, following = pair.split()
    marks = _majority(votes, by_word[f"{word} "])
    if marks is not None and marks != _gap(gaps, word, following):
      gaps[pair] = marks
  return gaps
