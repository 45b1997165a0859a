"""Writes the files that stand beside a captioner's weights, and hashes them."""

from typing import NamedTuple

from sgcap_jax._pipeline.runs.grounder import Grounder
from sgcap_jax._pipeline.runs.lexicon import Lexicon
from sgcap_jax._pipeline.runs.workdir import (
  FREQUENCIES,
  GRAPH_INDEX,
  GROUNDER,
  SPELLING,
  TRAINED_ON,
  TrainedOn,
  Workdir,
  frequencies_hash,
)
from sgcap_jax._runtime import storage
from sgcap_jax._text.spelling import Spelling
from sgcap_jax.data._graphs.retrieval import GraphIndex
from sgcap_jax.data._store import digests
from sgcap_jax.metrics import DocumentFrequencies


class CaptionerFiles(NamedTuple):
  """What a workdir or an export stores beside a captioner's weights."""

  lexicon: Lexicon
  trained_on: TrainedOn
  frequencies: DocumentFrequencies | None
  graph_index: GraphIndex | None
  grounder: Grounder | None
  spelling: Spelling | None

  def hashes(self) -> dict[str, str]:
    """Returns each file's checksum, by file name."""
    hashes = self.lexicon.hashes()
    hashes[TRAINED_ON] = digests.of_value(self.trained_on._asdict())
    if self.frequencies:
      hashes[FREQUENCIES] = frequencies_hash(self.frequencies)
    if self.graph_index:
      hashes[GRAPH_INDEX] = self.graph_index.checksum
    if self.grounder:
      hashes[GROUNDER] = self.grounder.checksum
    if self.spelling:
      hashes[SPELLING] = digests.of_value(vars(self.spelling))
    return hashes

  def save(self, workdir: Workdir) -> None:
    self.lexicon.save(folder := workdir.path)
    storage.write_json(folder / TRAINED_ON, self.trained_on._asdict(), indent=None)
    if self.frequencies:
      workdir.save_frequencies(self.frequencies)
    if self.graph_index:
      storage.write_bytes(folder / GRAPH_INDEX, self.graph_index.to_bytes())
    if self.grounder:
      storage.write_bytes(folder / GROUNDER, self.grounder.to_bytes())
    if self.spelling:
      storage.write_json(folder / SPELLING, vars(self.spelling), indent=None)
