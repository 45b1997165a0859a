"""Maps caption words and graph labels to integer ids, and back."""

import collections
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from sgcap_jax._errors import UserError
from sgcap_jax._text.tokenizers import Tokenizer, UnicodeTokenizer

PAD, BOS, EOS, UNK = range(4)
_SPECIAL = ("<pad>", "<bos>", "<eos>", "<unk>")
NUM_SPECIAL = len(_SPECIAL)
Texts = Any  # a string, or nested lists of strings


class Vocabulary:
  """Maps words to token ids and back. Ids 0 to 3 are PAD, BOS, EOS and UNK.

  Args:
    words: the words, which get the ids 4, 5, 6 and so on.
    tokenizer: splits and joins text. By default, a `tokenizers.UnicodeTokenizer`.

  Attributes:
    words: as given.
    tokens: the text of each id, the special tokens first.
    tokenizer: as given.

  Example:
    vocabulary = data.Vocabulary(["a", "dog", "runs"])
    ids = vocabulary.encode("A dog sleeps.")
    assert ids == [4, 5, 3]
    assert vocabulary.decode(jnp.array(ids)) == "a dog <unk>"
  """

  def __init__(self, words: Iterable[str], tokenizer: Tokenizer | None = None) -> None:
    self.words = tuple(words)
    self.tokens = _SPECIAL + self.words
    self.tokenizer = UnicodeTokenizer() if tokenizer is None else tokenizer
    self._ids = {word: i for i, word in enumerate(self.words, NUM_SPECIAL)}

  @classmethod
  def count(
    cls, words: Iterable[str], min_count: int = 1, tokenizer: Tokenizer | None = None
  ) -> "Vocabulary":
    """Builds a vocabulary of words seen `min_count` times or more, commonest first."""
    counts = collections.Counter(words)
    kept = (word for word, count in counts.items() if count >= min_count)
    return cls(sorted(kept, key=lambda word: (-counts[word], word)), tokenizer)

  def __len__(self) -> int:
    return len(self.tokens)

  def __repr__(self) -> str:
    return f"<Vocabulary of {len(self):,} tokens>"

  def encode(self, words: str | Iterable[str]) -> list[int]:
    """Returns the ids of a text's words, or of a list of words. No EOS is added."""
    if isinstance(words, str):
      words = self.tokenizer.split(words)
    return [self._ids.get(word, UNK) for word in words]

  def decode(
    self, ids: ArrayLike, join: Callable[[Sequence[str]], str] | None = None
  ) -> Texts:
    """Converts [T] ids to text, up to the first EOS or PAD. [B, T] gives a list.

    Args:
      ids: a list, or a NumPy or JAX array.
      join: joins the words into text, in place of the tokeniser's `join`.
    """
    array = np.atleast_1d(np.asarray(ids))
    if array.ndim > 1:
      return [self.decode(row, join) for row in array]
    if array.size and array.dtype.kind not in "iu":
      raise UserError(f"Token ids should be integers, and these are {array.dtype}.")
    kept = list(itertools.takewhile(lambda x: x not in (EOS, PAD), array.tolist()))
    if unknown := [x for x in kept if not 0 <= x < len(self)]:
      raise UserError(f"{unknown[0]} is no id in a vocabulary of {len(self):,} tokens.")
    return (join or self.tokenizer.join)([self.tokens[token] for token in kept])

  def extended(self, other: "Vocabulary") -> "Vocabulary":
    """Returns a vocabulary with `other`'s new words appended. Existing ids are kept."""
    return Vocabulary(dict.fromkeys(self.words + other.words), self.tokenizer)

  def positions_in(self, other: Self) -> np.ndarray:
    """Returns each token's id in `other`, or -1 where `other` lacks it."""
    shared = [other._ids.get(word, -1) for word in self.words]
    return np.array([*range(NUM_SPECIAL), *shared])
