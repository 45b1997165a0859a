"""Scene graphs of photographs, from the captions of similar training images."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from sgcap_jax._pipeline.config.sections import GraphSettings
from sgcap_jax._pipeline.sources.source import (
  Inputs,
  Source,
  graph_record,
  graph_settings,
)
from sgcap_jax.data._graphs.retrieval import GraphIndex
from sgcap_jax.data._records import Record


def network_settings(regions: Record) -> Record:
  """Returns those settings of regions that decide the feature of a whole image."""
  return {key: x for key, x in regions.items() if key not in ("count", "parser")}


@dataclasses.dataclass(eq=False)
class RetrievedGraphs(Source):
  """Looks each image's whole-image feature up in an index of the training images.

  The index is None until the training images' features have been computed.
  """

  graphs: GraphSettings
  index: GraphIndex | None
  reads: Source | None = None
  kind = "graphs"
  has_boxes = False
  is_per_photo = False

  @property
  def settings(self) -> Record:
    assert self.index is not None
    return graph_settings(self.graphs) | {"index": self.index.checksum}

  def __call__(
    self, images: Iterable[Inputs], barred: Sequence[np.ndarray] = ()
  ) -> Iterator[Record]:
    """Yields the graphs. `barred` has each image's index rows that may not vote."""
    assert self.index is not None
    features = np.array([regions["whole"] for _, regions in images if regions])
    return (graph_record(x, self.graphs) for x in self.index.graphs(features, barred))
