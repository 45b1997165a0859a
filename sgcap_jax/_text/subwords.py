"""The tokens of a pretrained language model, and the prompts written in them."""

import functools
import re
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from sgcap_jax._errors import UserError
from sgcap_jax._text import english
from sgcap_jax._text.focus import refuse_denial
from sgcap_jax._text.tokenizers import Tokenizer
from sgcap_jax._text.unicode_words import ABBREVIATIONS
from sgcap_jax._text.vocabulary import EOS, NUM_SPECIAL, PAD, UNK, Texts, Vocabulary

# A focus and a graph are padded to a multiple of these numbers of tokens.
FOCUS_TOKENS, GRAPH_TOKENS = 16, 64
_END = "<end_of_utterance>"
_AROUND_IMAGE = "<fake_token_around_image>"
_FULL_STOPS = (".", '."', "!", "?")
# In a token, "Ġ" stands for the space before a word.
_ABBREVIATION = re.compile(rf"Ġ?(\d+|[A-Z])|Ġ(?=[A-Z])(?i:{ABBREVIATIONS})")
_MOST_WORD_IDS = 2**16  # CIDEr-D takes no more.


class Prompt(NamedTuple):
  """The token ids of SmolVLM's chat template, in their order."""

  opening: list[int]
  before_image: list[int]
  after_image: list[int]
  instruction: list[int]  # Any graph and focus follow this.
  closing: list[int]  # It ends the user's turn, and begins the model's.


class _Spaces(Tokenizer):
  def split(self, caption: str) -> list[str]:
    return caption.split()


class Subwords(Vocabulary):
  """Maps text, with its case and punctuation, to a language model's tokens and back.

  As in any `Vocabulary`, ids 0 to 3 are PAD, BOS, EOS and UNK, so each of the model's
  own ids is raised by four. Each run of white space counts as one space.

  Args:
    definition: the contents of the model's `tokenizer.json`.
    size: the rows of the model's embedding, which may exceed its tokens.

  Attributes:
    end: the id of the token that ends the model's turn. EOS stands for it in a caption.
  """

  def __init__(self, definition: str, size: int) -> None:
    import tokenizers

    self._template, self._code = (
      tokenizers.Tokenizer.from_str(definition) for _ in range(2)
    )
    # In a user's text, "<end_of_utterance>" is text like any other.
    self._code.encode_special_tokens = True
    super().__init__((self._code.id_to_token(i) or "" for i in range(size)), _Spaces())
    self.end = self._ids[_END]

  def encode(self, words: str | Iterable[str]) -> list[int]:
    """Returns the ids of a text, or of a list of its words, as they follow a space."""
    words = words.split() if isinstance(words, str) else words
    return self._text_ids("".join(f" {word}" for word in words))

  def decode(
    self, ids: ArrayLike, join: Callable[[Sequence[str]], str] | None = None
  ) -> Texts:
    """Converts [T] ids to text, up to the first EOS or PAD. [B, T] gives a list."""
    return super().decode(ids, self._text)

  def _text(self, tokens: Sequence[str]) -> str:
    ids = [self._ids[x] - NUM_SPECIAL for x in tokens if x in self._ids]
    return " ".join(self._code.decode(ids).split())

  def _text_ids(self, text: str) -> list[int]:
    ids = self._code.encode(text, add_special_tokens=False).ids
    return [x + NUM_SPECIAL for x in ids]

  def prompt(self, instruction: str) -> Prompt:
    """Returns the prompt that asks for a caption of one tile by this instruction."""

    def marks(text: str) -> list[int]:
      ids = self._template.encode(text, add_special_tokens=False).ids
      return [x + NUM_SPECIAL for x in ids]

    return Prompt(
      marks("<|im_start|>User:"),
      marks(f"{_AROUND_IMAGE}<global-img>"),
      marks(_AROUND_IMAGE),
      self._text_ids(instruction),
      marks(f"{_END}\nAssistant:"),
    )

  def focus(self, parts: Sequence[str]) -> np.ndarray:
    """Returns the padded [F] ids that ask for an object, or for a triple's 3 parts."""
    for part in parts:
      refuse_denial(part)
    if not all(part.split() for part in parts):
      raise UserError("A focus needs words. Write 'red car', or 'dog, on, sofa'.")
    # A model that has seen few focuses copies their words, as in "a dog sit on a sofa".
    parts = [english.with_participle(x) if i == 1 else x for i, x in enumerate(parts)]
    return _padded([self.encode(focus_text(parts))], FOCUS_TOKENS)[0]

  def focuses(self, focuses: Iterable[Sequence[str]]) -> np.ndarray:
    """Returns [N, `FOCUS_TOKENS`] ids, all PAD for an empty or a longer focus."""
    rows = [self.encode(focus_text(parts)) if parts else [] for parts in focuses]
    return _padded([x if len(x) <= FOCUS_TOKENS else [] for x in rows], FOCUS_TOKENS)

  def graphs(self, graphs: Iterable[Sequence[str]], is_cut: bool) -> np.ndarray:
    """Returns the padded [B, G] ids that describe graphs, each a list of its phrases.

    If `is_cut`, a graph loses its last phrases until it fits in `GRAPH_TOKENS`.
    """
    rows = []
    for phrases in map(list, graphs):
      while len(ids := self.encode(graph_text(phrases))) > GRAPH_TOKENS and is_cut:
        phrases.pop()
      rows.append(ids)
    return _padded(rows, GRAPH_TOKENS)

  def to_words(self, words: Vocabulary, tokens: np.ndarray) -> np.ndarray:
    """Converts [..., T] captions to their `word_ids`, then EOS, then PAD.

    Words past the T-th are lost.
    """
    rows = tokens.reshape(-1, tokens.shape[-1])
    converted = np.full(rows.shape, PAD, np.int32)
    for row, caption in zip(converted, rows, strict=True):
      ids = word_ids(words, words.tokenizer.split(self.decode(caption)))
      ids = [*ids, *[EOS] * (EOS in caption)][: len(row)]
      row[: len(ids)] = ids
    return converted.reshape(tokens.shape)

  @functools.cached_property
  def full_stops(self) -> list[int]:
    """The ids of the tokens that can end a sentence."""
    return [self._ids[x] for x in _FULL_STOPS if x in self._ids]

  @functools.cached_property
  def abbreviations(self) -> list[int]:
    """The ids of the tokens after which a full stop need not end a sentence."""
    return [i for token, i in self._ids.items() if _ABBREVIATION.fullmatch(token)]


def word_ids(words: Vocabulary, said: Sequence[str]) -> list[int]:
  """Encodes words, and gives each that `words` lacks an id beyond its own, by a hash.

  A language model can write any word. As UNK, all the new ones would match each other.
  """
  spare = _MOST_WORD_IDS - len(words)
  return [
    len(words) + zlib.crc32(word.encode()) % spare if i == UNK and spare > 0 else i
    for word, i in zip(said, words.encode(said), strict=True)
  ]


def focus_text(parts: Sequence[str]) -> str:
  return f"Mention: {' '.join(parts)}."


def graph_text(phrases: Sequence[str]) -> str:
  return f"Scene: {', '.join(phrases)}." if phrases else ""


def _padded(rows: Sequence[Sequence[int]], multiple: int) -> np.ndarray:
  longest = max(1, *map(len, rows))
  padded = np.full((len(rows), longest + -longest % multiple), PAD, np.int32)
  for row, ids in zip(padded, rows, strict=True):
    row[: len(ids)] = ids
  return padded
