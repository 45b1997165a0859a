"""Scene graphs of photographs, from the captions of similar training images."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from sgcap_jax._errors import UserError
from sgcap_jax._pipeline.config.sources import Sources
from sgcap_jax.data._graphs import graphs
from sgcap_jax.data._graphs.retrieval import GraphIndex
from sgcap_jax.data._records import Graph, Record
from sgcap_jax.data._store.digests import Fingerprint


def network_of(settings: Record) -> Record:
  """The settings of regions that decide the feature of a whole image."""
  return {key: x for key, x in settings.items() if key not in ("count", "parser")}


class Retriever:
  """Makes graphs from the records of regions that have these `settings`."""

  def __init__(self, sources: Sources, index: GraphIndex, settings: Record) -> None:
    was, now = Fingerprint(index.settings, {}), Fingerprint(network_of(settings), {})
    if changes := now.changes_since(was):
      raise UserError(
        f"The run finds its graphs by other features: {'; '.join(changes)}. Use the "
        "settings that it was trained with."
      )
    self.index, self._graphs = index, sources.graphs
    keys = ("source", "max_objects", "max_relations", "attributes")
    self.settings = {f"graphs.{key}": sources.graphs[key] for key in keys}
    self.settings["index"] = index.checksum

  def __call__(
    self, regions: Iterable[Record], barred: Sequence[np.ndarray] = ()
  ) -> Iterator[Graph]:
    """`barred` has, for each image, the rows of the index that may not vote for it."""
    limits = self._graphs.max_objects, self._graphs.max_relations
    for graph in self.index.graphs(np.array([x["whole"] for x in regions]), barred):
      if not self._graphs.attributes:
        graph = dataclasses.replace(graph, attributes=())
      yield graphs.keep_best(graph, *limits)
