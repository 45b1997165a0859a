"""Scene graphs of photographs, from the captions of similar training images."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from sgcap_jax._pipeline.config.sections import GraphSettings
from sgcap_jax._pipeline.sources.source import Inputs, Source
from sgcap_jax.data._graphs import graphs
from sgcap_jax.data._graphs.retrieval import GraphIndex
from sgcap_jax.data._records import Record, graph_to_record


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
    keys = ("source", "max_objects", "max_relations", "attributes")
    settings = {f"graphs.{key}": getattr(self.graphs, key) for key in keys}
    return settings | {"index": self.index.checksum}

  def __call__(
    self, images: Iterable[Inputs], barred: Sequence[np.ndarray] = ()
  ) -> Iterator[Record]:
    """Yields the graphs. `barred` has each image's index rows that may not vote."""
    assert self.index is not None
    features = np.array([regions["whole"] for _, regions in images if regions])
    for graph in self.index.graphs(features, barred):
      if not self.graphs.attributes:
        graph = dataclasses.replace(graph, attributes=())
      yield graph_to_record(graphs.keep_best(graph, *self.graphs.limits))
