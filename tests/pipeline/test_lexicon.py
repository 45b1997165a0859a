"""A run's vocabularies and word vectors."""

import numpy as np
import runs

from sgcap_jax._pipeline.config.sections import Sources
from sgcap_jax._pipeline.runs import lexicon
from sgcap_jax._text import word_vectors
from sgcap_jax.data._batches.batching import StoredExample
from sgcap_jax.data._graphs import graphs
from sgcap_jax.data._records import Graph


def test_of_many_triples_a_sample_is_read_and_every_label_has_a_vector(monkeypatch):
  def example(i):
    graph = Graph.certain([f"man{i}", "hat"], np.zeros(8), [(0, "in", 1), (1, "on", 0)])
    return StoredExample(str(i), [], ["hello"], graph, None)

  def train(sentences, *rest):
    triples.extend(words for words in sentences if len(words) == 3)
    return real_train(sentences, *rest)

  triples, real_train = [], word_vectors.train
  monkeypatch.setattr(word_vectors, "train", train)
  monkeypatch.setattr(graphs, "_MOST_TRIPLES", 30)
  splits = {"train": [example(i) for i in range(100)]}
  fitted = lexicon.Lexicon.fit(splits, Sources.of(runs.tiny_config()))
  assert 15 <= len(triples) <= 30 and ["hat", "on", "man98"] in triples
  assert {f"man{i}" for i in range(100)} <= set(fitted.vectors.words)
