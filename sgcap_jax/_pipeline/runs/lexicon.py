"""Builds and saves a run's caption vocabulary, graph labels and word vectors."""

import dataclasses
import hashlib
import io
import logging
import zipfile
from collections.abc import Mapping, Sequence

import numpy as np
from etils.epath import Path

from sgcap_jax._errors import UserError
from sgcap_jax._pipeline.config.sections import DataSettings, Sources
from sgcap_jax._runtime import storage
from sgcap_jax._text import word_vectors
from sgcap_jax._text.spelling import Spelling
from sgcap_jax._text.vocabulary import Vocabulary
from sgcap_jax.data._batches.batching import StoredExample
from sgcap_jax.data._graphs import graphs as graph_ops
from sgcap_jax.data._io import limits
from sgcap_jax.data._store import digests
from sgcap_jax.metrics import DocumentFrequencies

_log = logging.getLogger(__name__)
FILES = _VOCABULARY, _VECTORS = "vocabulary.json", "word_vectors.npz"
_MOST_SPELLED = 100_000  # Case and punctuation are learned from so many captions.
_STAND_IN_LABEL = "object"  # A lexicon without any label would mean "no graphs".
Splits = Mapping[str, Sequence[StoredExample]]


@dataclasses.dataclass(frozen=True)
class Lexicon:
  words: Vocabulary
  labels: Vocabulary  # of objects and predicates
  vectors: word_vectors.WordVectors | None  # None without graphs

  @classmethod
  def empty(cls) -> "Lexicon":
    """Returns the lexicon of a pretrained captioner that has had no training data."""
    return cls(Vocabulary([]), Vocabulary([]), None)

  @classmethod
  def fit(
    cls, splits: Splits, sources: Sources, parent: "Lexicon | None" = None
  ) -> "Lexicon":
    """Builds the vocabularies and word vectors from the training data.

    When fine-tuning, every word and label of the `parent` lexicon is kept.
    """
    words, examples = count_words(splits, sources.data), splits["train"]
    if parent:
      words = parent.words.extended(words)
      limits.check(len(words.words), "words in a vocabulary", "With train.init_from")
    if sources.is_pretrained:  # It reads labels as text, and only scores need words.
      return cls(words, Vocabulary([]), None)
    if not words.words:
      raise UserError(
        f"No word occurs {sources.data.min_count} times in the training captions. "
        "Lower data.min_count."
      )
    graphs = [example.graph for example in examples if example.graph is not None]
    if not graphs:
      return cls(words, Vocabulary([]), None)
    labels = Vocabulary.count(graph_ops.all_labels(graphs), sources.graphs.min_count)
    labels = parent.labels.extended(labels) if parent else labels
    if sources.grounds_graphs and not any(graph.labels for graph in graphs):
      _log.warning(
        "The detector is sure of no object in any training image, so the graphs are "
        "empty. Lower detector.threshold, or save time with graphs.source=none."
      )
      labels = labels if labels.words else Vocabulary([_STAND_IN_LABEL])
    if not labels.words:
      raise UserError(
        f"No label occurs {sources.graphs.min_count} times in the training graphs. "
        "Lower graphs.min_count."
      )

    if sources.vectors.file:
      needed = (word for label in labels.words for word in label.split())
      vectors = word_vectors.read(Path(sources.vectors.file), needed)
    elif parent and parent.vectors:  # Fine-tuning must keep the same vectors.
      vectors = parent.vectors
    else:
      _log.info("Training word vectors on the captions and triples.")
      captions = [text.split() for example in examples for text in example.tokens]
      sentences = (
        captions
        + graph_ops.sentences(graphs)
        + [label.split() for label in labels.words]
      )
      vectors = word_vectors.train(sentences, sources.vectors.width, sources.seed)
    return cls(words, labels, vectors)

  def label_vectors(self) -> np.ndarray | None:
    return self.vectors.for_labels(self.labels.tokens) if self.vectors else None

  def save(self, folder: Path) -> None:
    lists = {"words": self.words.words, "labels": self.labels.words}
    storage.write_json(folder / _VOCABULARY, lists)
    if self.vectors:
      with storage.replacing(folder / _VECTORS) as scratch:
        np.savez(scratch, **vars(self.vectors))

  def hashes(self) -> dict[str, str]:
    """Returns checksums of the vocabulary and the word vectors, by file name."""
    hashes = {_VOCABULARY: digests.of_value([self.words.words, self.labels.words])}
    if vectors := self.vectors:
      numbers = hashlib.sha256(np.ascontiguousarray(vectors.vectors).data).hexdigest()
      hashes[_VECTORS] = digests.of_value([vectors.words, numbers, vectors.mean_norm])
    return hashes

  @classmethod
  def load(cls, folder: Path) -> "Lexicon":
    vectors = None
    with storage.parsing_json(folder / _VOCABULARY) as lists:
      words, labels = Vocabulary(lists["words"]), Vocabulary(lists["labels"])
    if labels.words:
      data = io.BytesIO((folder / _VECTORS).read_bytes())
      with (
        storage.parsing(folder / _VECTORS, zipfile.BadZipFile, EOFError),
        np.load(data, allow_pickle=False) as stored,
      ):
        vectors = word_vectors.WordVectors(
          stored["words"].tolist(), stored["vectors"], float(stored["mean_norm"])
        )
    return cls(words, labels, vectors)


def encoded(
  examples: Sequence[StoredExample], words: Vocabulary
) -> list[list[list[int]]]:
  """Returns each image's captions as word ids."""
  return [[words.encode(text.split()) for text in e.tokens] for e in examples]


def frequencies(
  examples: Sequence[StoredExample], words: Vocabulary
) -> DocumentFrequencies:
  """Counts the n-grams of the images' captions. With no image, all weigh the same."""
  if examples:
    return DocumentFrequencies.of(encoded(examples, words))
  none = np.zeros(0, np.uint64), np.zeros(0, np.int32)
  return DocumentFrequencies(*none, images=np.array(2, np.int32))


def spelling(
  examples: Sequence[StoredExample], words: Vocabulary, parent: Spelling | None
) -> Spelling:
  """Learns how the images' captions are written, and keeps a `parent`'s capitals."""
  pairs = [x for e in examples for x in zip(e.captions, e.tokens, strict=True)]
  sample = [(text, x.split()) for text, x in pairs[:: 1 + len(pairs) // _MOST_SPELLED]]
  learned = Spelling.fit(sample, words.words)
  if not parent:
    return learned
  return learned.with_forms_of(parent, {word for _, x in sample for word in x})


def count_words(splits: Splits, data: DataSettings) -> Vocabulary:
  examples = [*splits["train"], *(splits["val"] if data.count_val_words else ())]
  tokens = (word for x in examples for text in x.tokens for word in text.split())
  words = Vocabulary.count(tokens, data.min_count)
  where = f"With data.min_count={data.min_count}"
  limits.check(len(words.words), "words in a vocabulary", where)
  return words
