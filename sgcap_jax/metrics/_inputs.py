"""Checks the captions that a user asks to have scored, and tokenises them.

English goes to COCO's official tokeniser. The choice is made for each image, so that a
caption and its references are always tokenised by the same rules.
"""

import logging
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from sgcap_jax._errors import UnavailableError, UserError, some
from sgcap_jax._text import english, unicode_words
from sgcap_jax._text.tokenizers import PtbTokenizer, Tokenizer, UnicodeTokenizer
from sgcap_jax.metrics._measures import Tokenized, official_tokens

_log = logging.getLogger(__name__)
_BUILT_IN = {UnicodeTokenizer: "unicode", PtbTokenizer: "ptb"}
# The official tokeniser handles European letters, common symbols and English marks.
# This finds any other character, which it would delete or take for a word.
_UNSUPPORTED = unicode_words.pattern(
  r"[^\s\x20-\x7e\xa2-\xa6\xa8-\xb5\xb8-\xbe\xc0-\u02c1\u0386\u0388-\u03ce\u0400-\u0481"
  r"\u1e00-\u1eff\u2012-\u2015\u2018\u201c\u201d\u2026\u2039\u203a\u20ac\u2100-\u214f"
  r"\u2153-\u215e\u2190-\u2307\u2500-\u2767]"
)
# This finds a letter beyond ASCII, or a foreign apostrophe, as in l'eau.
_FOREIGN = unicode_words.pattern(
  r"[\p{L}--\p{ASCII}]|(?i)[a-z](?<!\bo)'(?!(?:s|t|m|d|re|ve|ll|n|am)\b)[a-z]"
)
_MOST_FOREIGN_WORDS = 0.05  # English references may have this share of foreign words.
Captions = Mapping[Any, str | Collection[str]]  # one caption or several, by image id
CaptionLists = dict[Hashable, list[str]]


class TokenizedCaptions(NamedTuple):
  """Tokenised captions of each compared system, and the tokenised references."""

  systems: list[Tokenized]
  references: Tokenized
  tokenizer_name: str
  is_english: bool | None  # whether the references are English, or None if in doubt


def caption_lists(results: object) -> CaptionLists:
  """Returns `results` with a list of captions for each image. Raises if it is empty."""
  if not (by_image := _mapping(results, "results")):
    raise UserError("There are no captions to score.")
  return {i: _texts(x, f"The result for image {i}") for i, x in by_image.items()}


def one_caption_each(results: Captions) -> dict[Hashable, str]:
  captions = caption_lists(results)
  for image_id, texts in captions.items():
    if len(texts) != 1:
      raise UserError(
        f"Image {image_id} has {len(texts)} results. Give one caption, as one string. "
        "The results come before the references."
      )
  return {image_id: text for image_id, (text,) in captions.items()}


def references_of(references: Captions, ids: Collection[Hashable]) -> CaptionLists:
  """Returns the reference captions of the images `ids`. Raises if one has none."""
  known = _mapping(references, "references")
  by_image = {i: _texts(known.get(i, ()), f"The references of image {i}") for i in ids}
  if unknown := [image_id for image_id in ids if not by_image[image_id]]:
    raise UserError(f"There are no references for images {some(unknown)}.")
  return by_image


def tokenizer_or_default(value: object) -> Tokenizer:
  if value is None:
    return UnicodeTokenizer()
  if not isinstance(value, Tokenizer):
    raise UserError(
      f"The tokeniser is {value!r:.80}, and should be an instance of a subclass of "
      "sgcap_jax.tokenizers.Tokenizer."
    )
  return value


def _mapping(value: object, name: str) -> Captions:
  if not isinstance(value, Mapping):
    raise UserError(
      f"The {name} should map image ids to captions, and are a {type(value).__name__}."
    )
  return value


def _texts(value: object, name: str) -> list[str]:
  if isinstance(value, str):
    return [value]
  if isinstance(value, Collection) and not isinstance(value, Mapping | bytes):
    texts = list(value)
    if all(isinstance(text, str) for text in texts):
      return texts
  raise UserError(f"{name} should be a string or a list of them, not {value!r:.80}.")


def target(tokenizer: Tokenizer) -> str:
  kind = type(tokenizer)
  module = "sgcap_jax.tokenizers" if kind in _BUILT_IN else kind.__module__
  return f"{module}:{kind.__qualname__}"


def tokenize(
  systems: Sequence[Mapping[Hashable, str]],
  references: CaptionLists,
  tokenizer: Tokenizer,
) -> TokenizedCaptions:
  """Tokenises the references, and the captions of each system that is being scored."""
  # COCO's tokeniser looks at the next line, so reordering these can change the scores.
  lines = [(i, captions[i]) for captions in systems for i in references]
  lines += [(i, text) for i, captions in references.items() for text in captions]
  split = UnicodeTokenizer().split
  words = {i: [x for y in texts for x in split(y)] for i, texts in references.items()}
  all_words = [word for image in words.values() for word in image]
  is_english = english.has_function_words(all_words)
  normal = [(i, unicode_words.normalize(text)) for i, text in lines]
  normal_references = (text for _, text in normal[len(systems) * len(references) :])

  name = _BUILT_IN.get(type(tokenizer), target(tokenizer))
  official = {}
  suits_official = is_english or not any(map(_FOREIGN.search, normal_references))
  if type(tokenizer) in _BUILT_IN and suits_official:
    in_english = {i for i in words if is_english and english.may_be_english(words[i])}
    unsuited = {i for i, text in normal if _UNSUPPORTED.search(text)}
    unsuited |= {i for i, x in normal if i not in in_english and _FOREIGN.search(x)}
    if rows := {row: text for row, (i, text) in enumerate(normal) if i not in unsuited}:
      try:
        official = dict(zip(rows, official_tokens([*rows.values()]), strict=True))
        name = f"official+{name}" if unsuited else "official"
      except UnavailableError as why:
        _log.warning("Using the Python tokeniser and not the official one: %s.", why)
        name = name if unsuited else "python"

  stream = (
    official[row] if row in official else _split_checked(tokenizer, text)
    for row, (_, text) in enumerate(lines)
  )
  # The language is uncertain if the tests by stop words and by alphabet disagree.
  foreign = sum(not word.isascii() and word[0].isalpha() for word in all_words)
  has_english_letters = foreign <= _MOST_FOREIGN_WORDS * len(all_words)
  return TokenizedCaptions(
    [{i: [next(stream)] for i in references} for _ in systems],
    {i: [next(stream) for _ in captions] for i, captions in references.items()},
    name,
    is_english if is_english == has_english_letters else None,
  )


def _split_checked(tokenizer: Tokenizer, text: str) -> str:
  words = tokenizer.split(text)
  if isinstance(words, Sequence) and all(isinstance(word, str) for word in words):
    joined = " ".join(words)
    if not isinstance(words, str) and joined.split() == list(words):
      return joined
  raise UserError(
    f"{target(tokenizer)} split {text!r:.80} into {words!r:.80}. It should return a "
    "list of words, none of them empty or with white space."
  )
