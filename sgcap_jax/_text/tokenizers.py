"""Tokenisers: what a word is, and how words are written out as a caption."""

import abc
from collections.abc import Sequence

from sgcap_jax._text import ptb, unicode_words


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

  version = 1  # Part of the key of prepared captions: raise it when the words change.

  @abc.abstractmethod
  def split(self, caption: str) -> list[str]:
    """The caption's words. None is empty or holds white space."""

  def join(self, words: Sequence[str]) -> str:
    """A caption that `split` turns back into these words."""
    return " ".join(words)


class PtbTokenizer(Tokenizer):
  """The Penn Treebank's rules for any text, with a space between all words."""

  def split(self, caption: str) -> list[str]:
    return ptb.tokenize(caption)


class UnicodeTokenizer(Tokenizer):
  """Words in any script: the Penn Treebank's in English, characters in Chinese."""

  def split(self, caption: str) -> list[str]:
    return unicode_words.split(caption)

  def join(self, words: Sequence[str]) -> str:
    return unicode_words.join(words)
