"""Scene graphs from the user's own `data.GraphSource`, which `graphs.maker` names."""

import functools
from collections.abc import Iterable, Iterator

from PIL import Image

from sgcap_jax import _targets
from sgcap_jax._errors import UserError
from sgcap_jax._pipeline.config.sections import GraphSettings
from sgcap_jax._pipeline.runs import own_code
from sgcap_jax._pipeline.sources.source import (
  Inputs,
  Source,
  graph_record,
  graph_settings,
)
from sgcap_jax.data._graph_source import GraphSource
from sgcap_jax.data._graphs import graphs
from sgcap_jax.data._io.issues import DataIssues
from sgcap_jax.data._records import Graph, Record, checked_graph
from sgcap_jax.data._store import digests

_KEY = "graphs.maker"


def maker_hash(settings: GraphSettings) -> str:
  """Hashes the code and the arguments of `graphs.maker`, but not its module's name."""
  code = own_code.hash_of(_targets.resolve(settings.maker, _KEY))
  return digests.of_value([code, {**settings.maker, "target": None}])


class OwnGraphs(Source):
  """Calls the user's source on each photograph, and checks what it returns."""

  kind = "graphs"

  def __init__(self, settings: GraphSettings) -> None:
    self._graphs, kind = settings, _targets.resolve(settings.maker, _KEY)
    if not (isinstance(kind, type) and issubclass(kind, GraphSource)):
      raise UserError(f"{_KEY}.target should be a subclass of data.GraphSource.")
    self.side, self.has_boxes = kind.side, kind.has_boxes

  @functools.cached_property
  def _maker(self) -> GraphSource:
    return _targets.build_instance(self._graphs.maker, _KEY, GraphSource)

  @functools.cached_property
  def settings(self) -> Record:
    return graph_settings(self._graphs) | {_KEY: maker_hash(self._graphs)}

  def resize(self, image: Image.Image) -> Image.Image:
    image = image.copy()  # Other sources read the same image.
    image.thumbnail((self.side, self.side))
    return image

  def __call__(self, images: Iterable[Inputs]) -> Iterator[Record]:
    name = self._graphs.maker["target"]
    for photo, _ in images:
      if not isinstance(graph := self._maker(photo), Graph):
        raise UserError(f"{name} should return a data.Graph, not {graph!r:.80}.")
      graph = checked_graph(graph, f"In a graph from {name}, ")
      graph = graphs.without_repeats(graph, str(name), DataIssues())
      yield graph_record(graph, self._graphs)
