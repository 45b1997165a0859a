"""Teaches a captioner to write from a graph and a focus alone, as for an edit."""

import array
import dataclasses
import functools
import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from etils.epath import Path

from sgcap_jax._text import english
from sgcap_jax._text.tuples import Tuple
from sgcap_jax._text.vocabulary import EOS, PAD
from sgcap_jax.data._batches.focuses import CaptionTuples, Focuses, remembered_table
from sgcap_jax.data._records import Fields, Graph
from sgcap_jax.structs import Batch

_CONTINUES_A_NOUN = ("of", "'s")  # A caption is never cut before these.


class Excerpts(NamedTuple):
  """The beginnings of captions that a graph and a focus account for.

  A caption mostly names more than its image's graph has. A model that learned it whole,
  without seeing the image, would learn to make things up.
  """

  names: list[str]  # as in `CaptionTuples`
  rows: np.ndarray  # [M, 5] a focus as in `CaptionTuples`, then its excerpt's length

  @classmethod
  def find(
    cls, stated: CaptionTuples, tokens: Sequence[str], graphs: Sequence[Graph]
  ) -> "Excerpts":
    """Finds the excerpts of tokenised captions, given the graph of each one's image."""
    names, rows = {"": 0}, array.array("i")
    head = functools.cache(lambda noun: english.as_label(noun.split()[-1]))
    each_row = map(np.ndarray.tolist, stated.rows)
    for position, group in itertools.groupby(each_row, lambda row: row[0]):
      tuples = [tuple(stated.names[i] for i in row[1:] if i) for row in group]
      words, graph = tokens[position].split(), graphs[position]
      for focus, length in _excerpts(words, tuples, graph, head):
        ids = (names.setdefault(x, len(names)) for x in (*focus, "", "")[:3])
        rows.extend([position, *ids, length])
    return cls(list(names), np.array(rows, np.int32).reshape(-1, 5))

  @classmethod
  def cached(
    cls,
    stated: CaptionTuples,
    tokens: Sequence[str],
    graphs: Sequence[Graph],
    data_dir: Path,
  ) -> "Excerpts":
    graph_words = [(x.labels, x.attributes, x.pairs.tolist()) for x in graphs]
    inputs = stated.names, zlib.crc32(stated.rows.tobytes()), tokens, graph_words
    find = functools.partial(cls.find, stated, tokens, graphs)
    names, numbers = remembered_table(data_dir, "excerpts", inputs, find)
    return cls(names, numbers.reshape(-1, 5))

  @property
  def focuses(self) -> CaptionTuples:
    return CaptionTuples(self.names, self.rows[:, :4])

  @property
  def lengths(self) -> np.ndarray:
    return self.rows[:, 4]


def _excerpts(
  words: list[str], tuples: list[Tuple], graph: Graph, head: Callable[[str], str]
) -> Iterator[tuple[Tuple, int]]:
  """Yields each focus of one caption that leaves an excerpt, and the excerpt's length.

  The excerpt stops short of the first noun that neither the focus nor the graph
  accounts for. It contains the focus and, unless it is the whole caption, at least two
  nouns. A noun of the focus gets the adjective before it, unless the graph has that.
  """
  ends = _noun_ends(words, [x[0] for x in tuples if len(x) == 1])
  in_graph = dict(
    zip(ends, _accounted_for([*map(head, ends)], graph, head), strict=True)
  )
  described = zip(graph.labels, graph.attributes, strict=True)
  looks = {(word, head(label)) for label, said in described for word in said}

  def with_adjective(noun: str) -> str:
    start = ends[noun] - len(noun.split())
    word = words[start - 1] if start > 0 else ""
    is_news = (f"{word} {noun}",) in tuples and (word, head(noun)) not in looks
    return f"{word} {noun}" if is_news else noun

  for focus in tuples:
    first, last = focus[0], focus[-1]
    if first not in ends or last not in ends or ends[first] > ends[last]:
      continue
    is_known = (x in (first, last) or in_graph[x] for x in ends)
    known = len(list(itertools.takewhile(bool, is_known)))
    cuts = [
      end
      for end in list(ends.values())[1:known]
      if end < len(words) and words[end] not in _CONTINUES_A_NOUN
    ]
    length = len(words) if known == len(ends) else max(cuts, default=0)
    if length >= ends[last]:
      parts = (x if i == 1 else with_adjective(x) for i, x in enumerate(focus))
      yield tuple(parts), length


def _accounted_for(
  nouns: list[str], graph: Graph, head: Callable[[str], str]
) -> Iterator[bool]:
  """Tells whether a graph has each of a caption's nouns, given as their heads.

  From the third noun on, the graph must also relate it to an earlier one.
  """
  labels = [*map(head, graph.labels)]
  related = [{labels[i], labels[j]} for i, j in graph.pairs.tolist()]
  for place, noun in enumerate(nouns):
    is_related = any({noun, earlier} in related for earlier in nouns[:place])
    yield noun in labels and (place < 2 or is_related)


def _noun_ends(words: list[str], names: list[str]) -> dict[str, int]:
  """Maps a caption's nouns, in order, to the number of words through each one's last.

  `names` are the caption's objects in `CaptionTuples`, where "red car" follows "car".
  If the tokeniser has split a noun otherwise, the result is empty.
  """
  ends: dict[str, int] = {}
  end = 0
  for name in names:
    if name.partition(" ")[2] in ends:
      continue
    if (last := name.split()[-1]) not in words[end:]:
      return {}
    ends[name] = end = words.index(last, end) + 1
  return ends


class GraphOnly:
  """Marks a share of the images `graph_only` in each epoch, and gives them focuses.

  Args:
    images: the number of images.
    share: the probability that an image is drawn.
    seed: determines which are, together with the epoch.
    focuses: draws a focus for each caption of those images; None for no focus.
    lengths: for each of its tuples, the number of words to which the caption is cut.
      A caption without a focus is then left out, and an image without any is not
      marked. With None, captions stay whole.
  """

  def __init__(
    self,
    images: int,
    share: float,
    seed: int,
    focuses: Focuses | None = None,
    lengths: np.ndarray | None = None,
  ) -> None:
    self._focuses = focuses
    self._lengths = None if lengths is None else np.append(lengths, -1)
    # The last number tells this stream from that of the focuses.
    self._drawn = functools.lru_cache(4)(
      lambda epoch: np.random.default_rng([seed, epoch, 1]).random(images) < share
    )

  def apply(self, batch: Batch, positions: np.ndarray, epochs: np.ndarray) -> Batch:
    """Changes a batch. `positions` and `epochs` are as `Focuses.load` takes them."""
    drawn = zip(epochs.tolist(), batch.index, strict=True)
    is_marked = np.array([self._drawn(epoch)[i] for epoch, i in drawn])
    changes: Fields = {"graph_only": is_marked}
    if self._focuses:
      rows = self._focuses.choose(positions, epochs)
      if self._lengths is not None:
        is_marked &= (rows >= 0).any(axis=1)
        captions = changes["captions"] = np.array(batch.captions)
        captions[is_marked] = _cut(captions[is_marked], self._lengths[rows[is_marked]])
      if is_marked.any():
        changes["focus"] = np.array(batch.focus)
        changes["focus"][is_marked] = self._focuses.encode(rows[is_marked])
    return dataclasses.replace(batch, **changes)


def _cut(captions: np.ndarray, lengths: np.ndarray) -> np.ndarray:
  """Ends [..., T] captions after [...] words. A length of -1 leaves only padding."""
  beyond = np.arange(captions.shape[-1]) - lengths[..., None]
  return np.select([beyond < 0, beyond == 0], [captions, EOS], PAD)
