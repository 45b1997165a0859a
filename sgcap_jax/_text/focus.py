"""A focus as the word ids that a captioner reads."""

import collections
import difflib
from collections.abc import Callable, Sequence

import numpy as np

from sgcap_jax._errors import UserError, some
from sgcap_jax._text import english, negation
from sgcap_jax._text.vocabulary import NUM_SPECIAL, Vocabulary

SHAPE = _, _WORDS, _FORMS = 3, 3, 4
_MOST_WORDS = 6  # of a subject or an object
_ARTICLES = ("a", "an", "the", "some")
_AUXILIARIES = ("is", "are")
_SPELLED = {"1": "one"} | {digits: word for word, digits in english.NUMBERS.items()}
_COUNTS = {*_SPELLED.values(), *english.COUNTS}


def refuse_denial(text: str) -> None:
  if negation.denies(text):
    raise UserError(
      f"The focus denies something, in {text!r}. A focus can only say what a caption "
      "should name."
    )


class FocusWords:
  """Numbers the words of a focus, each with its inflections in a vocabulary.

  Args:
    vocabulary: of English words.

  Example:
    words = data.FocusWords(data.Vocabulary(["dog", "on", "sofa", "dogs"]))
    focus = words.encode(["a dog", "on", "the sofa"])
    assert focus[:, -1].tolist() == [[4, 7, 0, 0], [5, 0, 0, 0], [6, 0, 0, 0]]
  """

  def __init__(self, vocabulary: Vocabulary) -> None:
    self._vocabulary = vocabulary
    self._lemmas = english.singular, lambda word: english.verb(word) or word
    self._forms = [self._grouped(lemma) for lemma in self._lemmas]

  def _grouped(self, lemma: Callable[[str], str]) -> dict[str, list[int]]:
    groups = collections.defaultdict(list)
    for number, word in enumerate(self._vocabulary.words, NUM_SPECIAL):
      groups[lemma(word)].append(number)
    return dict(groups)

  def encode(self, parts: Sequence[str]) -> np.ndarray:
    """The [3, L, F] ids of an object, or of a subject, a predicate and an object.

    Each part has up to L words, the last one last, and each word its F = 4 commonest
    forms. All else is 0. L is 3, or 6 if the subject or the object has more words.
    After a count, the noun's first form stands twice, and a search takes no other.

    Raises:
      UserError: with the nearest known words, if a word has no form in the vocabulary.
        Also if the focus denies something, as "no dog" does.
    """
    if isinstance(parts, str) or len(parts) not in (1, 3):
      raise UserError(f"A focus is a list of one part or three, not {parts!r}.")
    words = [self._known_words(part, place == 1) for place, part in enumerate(parts)]
    length = _WORDS if max(map(len, words[::2])) <= _WORDS else _MOST_WORDS
    focus = np.zeros((3, length, _FORMS), np.int32)
    for place, of_part in enumerate(words):
      focus[place] = self._part(of_part, place == 1, length)
      if place != 1 and of_part[0] in _COUNTS:
        focus[place, -1] = self._agreeing(focus[place, -1], of_part[0] != "one")
    return focus

  def _agreeing(self, forms: np.ndarray, is_plural: bool) -> np.ndarray:
    """A counted noun's [F] forms, led twice by any that agrees with the count."""
    for form in forms[forms != 0]:
      word = self._vocabulary.tokens[form]
      if (english.singular(word) != word) == is_plural:
        return np.array([form, form, *forms[forms != form]])[: len(forms)]
    return forms

  def _known_words(self, part: str, is_predicate: bool) -> list[str]:
    """A part's words without articles, and with small numbers spelled out."""
    refuse_denial(part)
    words = self._vocabulary.tokenizer.split(part)
    skipped = _ARTICLES + _AUXILIARIES * is_predicate
    words = [word for word in words if word not in skipped] or words
    if not words or (len(words) > _MOST_WORDS and not is_predicate):
      raise UserError(
        f"Each part of a focus has 1 to {_MOST_WORDS} words, and {part!r} has "
        f"{len(words)}. Write 'red car', or 'dog, on, sofa'."
      )
    for position, word in enumerate(words):
      if word in _SPELLED and self._forms_of(_SPELLED[word], is_predicate):
        words[position] = _SPELLED[word]
      elif not self._forms_of(word, is_predicate):
        known = sorted(self._vocabulary.words)
        nearest = difflib.get_close_matches(word, known, 5, cutoff=0)
        raise UserError(
          f"The focus has {word!r}, which this run does not know. The nearest words "
          f"are {some(nearest, 5)}."
        )
    return words

  def _part(
    self, words: Sequence[str], is_predicate: bool, length: int = _WORDS
  ) -> np.ndarray:
    """[L, F] ids. A longer part keeps its first word and its last ones."""
    ids = np.zeros((length, _FORMS), np.int32)
    kept = [*words[:1], *words[1:][1 - length :]]
    for row, word in zip(ids[::-1], kept[::-1], strict=False):
      forms = self._forms_of(word, is_predicate)[:_FORMS]
      row[: len(forms)] = forms
    return ids

  def _forms_of(self, word: str, is_predicate: bool) -> list[int]:
    return self._forms[is_predicate].get(self._lemmas[is_predicate](word), [])
