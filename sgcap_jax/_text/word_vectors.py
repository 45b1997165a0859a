"""Word vectors, which are read from a word2vec or GloVe file or trained by gensim.

gensim's reader is not used, since it would load every row, trust the header, broadcast
a lone number over a whole vector, and fail on a word that contains a space.
"""

import dataclasses
import hashlib
import io
import itertools
import lzma
import re
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import BinaryIO

import numpy as np
from etils.epath import Path

from sgcap_jax._errors import UserError, some
from sgcap_jax._runtime import storage

# Published tables have a few million rows of up to 1,000 numbers.
_MAX_ROWS, _MAX_WIDTH = 100_000_000, 10_000
_MAX_LINE, _MAX_WORD = 1_000_000, 10_000  # characters a line, and bytes a word
_CHUNK = 1 << 20
_HEADER = re.compile(r"[ \t]*([0-9]{1,99})[ \t]+([0-9]{1,99})\s*")
# Small corpora need more epochs, so training reads about this many words in all.
_WORDS_TO_TRAIN_ON = 3_000_000
_MIN_EPOCHS, _MAX_EPOCHS = 3, 30
# Training must read at least this many words, or all the vectors stay nearly parallel.
_FEWEST_WORDS, _MAX_EPOCHS_FOR_FEWEST = 500_000, 1000
_ROWS_FOR_NORM = 10_000
_Row = tuple[int, str, bytes]  # a line's or record's number, its word, and its vector


@dataclasses.dataclass(frozen=True)
class WordVectors:
  """The vectors of selected words, taken from a larger table of word vectors."""

  words: list[str]
  vectors: np.ndarray  # [len(words), W]
  mean_norm: float  # the mean length of the first vectors in the whole table

  def for_labels(self, labels: Sequence[str]) -> np.ndarray:
    """Returns [len(labels), W] vectors, each the mean of a label's known words.

    A label with no known word gets a random vector, seeded by the label's text.
    """
    rows = dict(zip(self.words, self.vectors, strict=True))

    def vector(label: str) -> np.ndarray:
      if known := [rows[word] for word in label.split() if word in rows]:
        return np.mean(known, axis=0)
      seed = np.frombuffer(hashlib.sha256(label.encode()).digest(), "<u4")
      # `RandomState` is stable across NumPy versions, so saved models keep working.
      draw = np.random.RandomState(seed).standard_normal(self.vectors.shape[1])
      return draw * self.mean_norm / np.linalg.norm(draw)

    return np.array([vector(label) for label in labels], np.float32)


def read(path: Path, words: Iterable[str], key: str = "vectors.file") -> WordVectors:
  """Reads the vectors of `words` from a word2vec or GloVe file. Errors name `key`."""
  wanted = sorted(set(words))
  rows, vectors = read_rows(path, wanted, _ROWS_FOR_NORM)
  if not rows:
    raise UserError(f"{key}: {path} has no word of any label: {some(wanted)}.")
  return WordVectors(list(rows), vectors[list(rows.values())], _mean_norm(vectors))


def _mean_norm(vectors: np.ndarray) -> float:
  return float(np.linalg.norm(vectors[:_ROWS_FOR_NORM], axis=1).mean())


def train(sentences: Sequence[Sequence[str]], width: int, seed: int) -> WordVectors:
  """Trains skip-gram word2vec, with one worker so that the result is reproducible."""
  from gensim import models

  words = max(1, sum(map(len, sentences)))
  epochs = min(max(_WORDS_TO_TRAIN_ON // words, _MIN_EPOCHS), _MAX_EPOCHS)
  table = models.Word2Vec(
    sentences,
    vector_size=width,
    sg=1,
    min_count=1,
    epochs=max(epochs, min(_FEWEST_WORDS // words, _MAX_EPOCHS_FOR_FEWEST)),
    seed=seed,
    workers=1,
  ).wv
  return WordVectors(list(table.index_to_key), table.vectors, _mean_norm(table.vectors))


def read_rows(
  path: Path, words: Collection[str], first: int
) -> tuple[dict[str, int], np.ndarray]:
  """Reads the `first` rows of a word2vec or GloVe file, and the rows of `words`.

  Returns:
    A dictionary from each word that was found to its row, and the [rows, W] vectors.
  """
  from gensim import utils

  local = storage.local(path)
  wanted = set(words)
  try:
    with utils.open(str(local), "rb") as file:
      binary = _is_binary(file.read(_MAX_LINE))
      file.seek(0)
      rows = list((_binary_rows if binary else _text_rows)(file, wanted, first))
    places = {row[1]: place for place, row in reversed([*enumerate(rows)])}
    word_rows = {word: places[word] for word in sorted(wanted & places.keys())}
    return word_rows, _parse_vectors(rows, binary)
  except (OSError, ValueError, EOFError, zlib.error, lzma.LZMAError) as error:
    raise UserError(
      f"Cannot read {path} as word2vec or GloVe vectors: {error!s:.200}. "
      "Give a whole file, plain or .gz (unpack a .zip). Text must be UTF-8, with "
      "spaces between the numbers."
    ) from error


def _is_binary(start: bytes) -> bool:
  """Tells from a file's first bytes whether it is in word2vec's binary format."""
  line, _, rest = start.decode("utf-8-sig", "replace").partition("\n")
  if not (header := _HEADER.fullmatch(line)):
    return False
  if _count_numbers(_split_fields(rest.partition("\n")[0])) == int(header[2]):
    return False
  return re.search(r"[\0-\x08\ufffd]", rest[:4096]) is not None


def _parse_header(line: str) -> tuple[int, int] | None:
  if not (header := _HEADER.fullmatch(line)):
    return None
  count, width = map(int, header.groups())
  if not (0 < count <= _MAX_ROWS and 0 < width <= _MAX_WIDTH):
    raise ValueError(
      f"its first line promises {count:,} rows of {width:,} numbers, and the limits "
      f"are 1 to {_MAX_ROWS:,} and 1 to {_MAX_WIDTH:,}"
    )
  return count, width


def _binary_rows(file: BinaryIO, words: set[str], first: int) -> Iterator[_Row]:
  """Yields the `first` rows of a binary word2vec file, and the rows of `words`."""
  header = _parse_header(file.readline().decode("utf-8-sig"))
  assert header is not None
  count, width = header
  buffer, at, has_newlines = b"", 0, False
  for number in range(1, count + 1):
    if len(buffer) - at < _MAX_WORD + 4 * width + 2:
      buffer, at = buffer[at:] + file.read(_CHUNK), 0
    space = buffer.find(b" ", at, at + _MAX_WORD + 1)
    if space < 0 and len(buffer) - at > _MAX_WORD:
      raise ValueError(f"record {number} has a word of over {_MAX_WORD:,} bytes")
    end = space + 1 + 4 * width
    if space < 0 or end > len(buffer):
      raise ValueError(f"it ends in record {number} of the {count} that it promises")
    # word2vec cuts long words short, even in the middle of a character.
    word = buffer[at:space].decode(errors="replace")
    if number == 1:
      has_newlines = buffer.startswith(b"\n", end)
    if "\n" in word or (has_newlines and buffer[end : end + 1] not in (b"\n", b"")):
      raise ValueError(f"record {number} is not a word and {width} numbers")
    if number <= first or word in words:
      yield number, word, buffer[space + 1 : end]
    at = end + has_newlines
  if (buffer[at:] + file.read(_CHUNK)).strip(b"\n"):
    raise ValueError(f"the file goes on after record {count}, its declared last")


def _text_rows(file: BinaryIO, words: set[str], first: int) -> Iterator[_Row]:
  # Bad bytes are escaped so that the error can name their line.
  text = io.TextIOWrapper(file, "utf-8-sig", "surrogateescape")
  count = promised = width = 0
  for number, line in enumerate(iter(lambda: text.readline(_MAX_LINE + 1), ""), 1):
    if len(line) > _MAX_LINE:
      raise ValueError(f"line {number} has over {_MAX_LINE:,} characters")
    if not line.isascii() and re.search(r"[\udc80-\udcff]", line):
      raise ValueError(f"line {number} is not UTF-8")
    if not (fields := _split_fields(line)):
      continue
    if not width and (header := _parse_header(line)):
      promised, width = header
      continue
    width = width or _count_numbers(fields)
    if not 0 < width <= _MAX_WIDTH:
      raise ValueError(f"line {number} is not a word and 1 to {_MAX_WIDTH:,} numbers")
    # A few of GloVe's words have spaces (". . ."), but no later part is a number.
    pieces, numbers = fields[:-width], fields[-width:]
    word = " ".join(pieces)
    count += 1
    is_needed = count <= first or word in words
    if (
      not pieces
      or any(_is_number(piece) or re.match(r"[-+.]*\d", piece) for piece in pieces[1:])
      or not all(map(_is_number, numbers if is_needed else (numbers[0], numbers[-1])))
    ):
      raise ValueError(f"line {number} is not a word and {width} numbers: {line!r:.60}")
    if is_needed:
      yield number, word, " ".join(numbers).encode()
  if not count or promised not in (0, count):
    raise ValueError(f"it has {count} rows and should have {promised or 'some'}")


def _split_fields(line: str) -> list[str]:
  """Splits a line only at spaces and tabs, since words may contain no-break spaces."""
  return list(filter(None, line.rstrip("\r\n").replace("\t", " ").split(" ")))


def _is_number(field: str) -> bool:
  try:
    float(field)
  except ValueError:
    return False
  return True


def _count_numbers(fields: list[str]) -> int:
  """Counts the numbers that end a row. The first field is a word, even if "1984"."""
  return len(list(itertools.takewhile(_is_number, reversed(fields[1:]))))


def _parse_vectors(rows: list[_Row], binary: bool) -> np.ndarray:
  with np.errstate(all="ignore"):
    if binary:
      vectors = np.array([np.frombuffer(x, "<f4") for *_, x in rows], "f4")
    else:
      vectors = np.array([[*map(float, x.decode().split())] for *_, x in rows], "f4")
    is_finite = np.isfinite(np.linalg.norm(vectors, axis=1))
  if not is_finite.all():
    number, word, _ = rows[is_finite.argmin()]
    raise ValueError(
      f"{'record' if binary else 'line'} {number} ({word!r:.40}) holds numbers that "
      "are not finite, or far too large"
    )
  return vectors
