"""Encodes what a caption should name, a focus or a graph's objects, as word ids."""

import collections
import difflib
import functools
from collections.abc import Sequence

import numpy as np

from sgcap_jax._errors import UserError, some
from sgcap_jax._text import english, negation
from sgcap_jax._text.vocabulary import NUM_SPECIAL, Vocabulary

# A focus is a triple that the caption should mention. It is held as word ids, with
# the axes: role (subject, predicate or object), word, and inflected form.
SHAPE = _, _WORDS, _FORMS = 3, 3, 4
NAME_SHAPE = 2, 2  # the last words of an object's name, and the forms of each
_MOST_WORDS = 6  # A long subject or object may have up to this many words.
_ARTICLES = ("a", "an", "the", "some")
_SPELLED = {"1": "one"} | {digits: word for word, digits in english.NUMBERS.items()}
_COUNTS = {*_SPELLED.values(), *english.COUNTS}


def refuse_denial(text: str) -> None:
  if negation.denies(text):
    raise UserError(
      f"The focus denies something, in {text!r}. A focus can only say what a caption "
      "should name."
    )


def _lemma(word: str, is_predicate: bool) -> str:
  return (english.verb(word) or word) if is_predicate else english.singular(word)


class WordForms:
  """Finds a word's inflected forms in a vocabulary, as a noun or as a predicate."""

  def __init__(self, vocabulary: Vocabulary) -> None:
    self._tokens, self._ids = vocabulary.tokens, collections.defaultdict(list)
    for number, word in enumerate(vocabulary.words, NUM_SPECIAL):
      for is_predicate in (False, True):
        self._ids[_lemma(word, is_predicate), is_predicate].append(number)

  def ids(self, word: str, is_predicate: bool) -> list[int]:
    return self._ids.get((_lemma(word, is_predicate), is_predicate), [])

  def encode_part(
    self, words: Sequence[str], is_predicate: bool, length: int = _WORDS
  ) -> np.ndarray:
    """Returns [`length`, forms] word ids for a subject, a predicate or an object.

    If there are more than `length` words, the first word and the last ones are kept.
    """
    ids = np.zeros((length, _FORMS), np.int32)
    kept = [*words[:1], *words[1:][1 - length :]]
    for from_end, (row, word) in enumerate(zip(ids[::-1], kept[::-1], strict=False)):
      forms = self.ids(word, is_predicate)[:_FORMS]
      if from_end and word in english.COLOURS:  # An orange cat is no "oranges cat".
        forms = [x for x in forms if self._tokens[x] == word] or forms
      row[: len(forms)] = forms
    return ids

  def encode_names(self, graphs: Sequence[Sequence[str]], objects: int) -> np.ndarray:
    """Returns the [graphs, `objects`, L, F] `names` of a `SceneGraph`, given labels."""
    length, most_forms = NAME_SHAPE
    names = np.zeros((len(graphs), objects, *NAME_SHAPE), np.int32)
    forms_of = functools.cache(lambda word: (*self.ids(word, False)[:most_forms],))
    for rows, labels in zip(names, graphs, strict=True):
      taken: set[tuple[int, ...]] = {()}
      for row, label in zip(rows, labels, strict=False):
        for slots, word in zip(row[::-1], label.split()[::-1][:length], strict=False):
          if (forms := forms_of(word)) not in taken:
            taken.add(forms)
            slots[: len(forms)] = forms
    return names


@functools.lru_cache(4)
def word_forms(vocabulary: Vocabulary) -> WordForms:
  return WordForms(vocabulary)


class FocusWords:
  """Encodes a focus, the object or triple that a caption should name, as word ids.

  Args:
    vocabulary: the captioner's vocabulary, of English words.

  Example:
    words = data.FocusWords(data.Vocabulary(["dog", "on", "sofa", "dogs"]))
    focus = words.encode(["a dog", "on", "the sofa"])
    assert focus[:, -1].tolist() == [[4, 7, 0, 0], [5, 0, 0, 0], [6, 0, 0, 0]]
  """

  def __init__(self, vocabulary: Vocabulary) -> None:
    self._vocabulary = vocabulary
    self._forms = word_forms(vocabulary)

  def encode(self, parts: Sequence[str]) -> np.ndarray:
    """Returns the [3, L, F] ids of an object, or of a subject, predicate and object.

    Each part has L = 3 rows, or 6 if the subject or object has more than 3 words. Its
    words fill the last rows, each with its F = 4 commonest inflections; the rest is 0.
    A colour before a noun is not inflected.
    After a count, as in "two dogs", the row starts with the id of "dogs" twice. The
    repeat tells the decoder to accept no other form of the noun.

    Raises:
      UserError: with the nearest known words, if a word has no form in the vocabulary.
        Also if the focus denies something, as "no dog" does.
    """
    if isinstance(parts, str) or len(parts) not in (1, 3):
      raise UserError(f"A focus is a list of one part or three, not {parts!r}.")
    words = [self._known_words(part, place == 1) for place, part in enumerate(parts)]
    length = _WORDS if max(map(len, words[::2])) <= _WORDS else _MOST_WORDS
    focus = np.zeros((3, length, _FORMS), np.int32)
    for place, part_words in enumerate(words):
      focus[place] = self._forms.encode_part(part_words, place == 1, length)
      if place != 1 and part_words[0] in _COUNTS:
        is_plural = part_words[0] != "one"
        focus[place, -1] = self._agree_with_count(focus[place, -1], is_plural)
    return focus

  def _agree_with_count(self, forms: np.ndarray, is_plural: bool) -> np.ndarray:
    """Reorders a noun's word ids `forms` to agree with a count, as in "two dogs".

    The plural id, or the singular one unless `is_plural`, is put in the first two
    slots. The repeat tells the decoder to accept no other form of the noun.
    """
    for form in forms[forms != 0]:
      word = self._vocabulary.tokens[form]
      if (english.singular(word) != word) == is_plural:
        return np.array([form, form, *forms[forms != form]])[: len(forms)]
    return forms

  def _known_words(self, part: str, is_predicate: bool) -> list[str]:
    """Splits text into words, without articles. Raises if a word is unknown."""
    refuse_denial(part)
    words = self._vocabulary.tokenizer.split(part)
    skipped = (*_ARTICLES, "is", "are") if is_predicate else _ARTICLES
    words = [word for word in words if word not in skipped] or words
    if not words or (len(words) > _MOST_WORDS and not is_predicate):
      raise UserError(
        f"Each part of a focus has 1 to {_MOST_WORDS} words, and {part!r} has "
        f"{len(words)}. Write 'red car', or 'dog, on, sofa'."
      )
    for position, word in enumerate(words):
      if word in _SPELLED and self._forms.ids(_SPELLED[word], is_predicate):
        words[position] = _SPELLED[word]
      elif not self._forms.ids(word, is_predicate):
        known = sorted(self._vocabulary.words)
        nearest = difflib.get_close_matches(word, known, 5, cutoff=0)
        raise UserError(
          f"The focus has {word!r}, which this run does not know. The nearest words "
          f"are {some(nearest, 5)}."
        )
    return words
