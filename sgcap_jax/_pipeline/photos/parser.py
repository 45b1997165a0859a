"""From photographs to their regions and scene graphs, in batches."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar, cast, overload

import jax
from etils.epath import Path

from sgcap_jax._errors import UserError
from sgcap_jax._pipeline.config import configs
from sgcap_jax._pipeline.model import Place, TrainedModel
from sgcap_jax._pipeline.photos.descriptions import Entries, Size, printed
from sgcap_jax._pipeline.photos.given import Photo, is_one, load_photo
from sgcap_jax._pipeline.sources.perception import Perception, Resized
from sgcap_jax._runtime import prefetching
from sgcap_jax._runtime.quiet_imports import grain
from sgcap_jax.data._records import Graph, Record
from sgcap_jax.data._store import digests

T = TypeVar("T")


@dataclasses.dataclass(frozen=True, eq=False)
class Perceived:
  """What the vision networks found in a photograph. `captioner.perceive` makes it.

  A captioner takes it in place of the photograph, and then runs no vision network.

  Attributes:
    size: the width and height of the upright photograph.
    graph: its scene graph, as a `data.Graph`.
    regions: the arrays `features`, `boxes` and `whole`; None if the model reads none.
    made_by: a hash of the networks and settings that found them.
  """

  size: Size
  graph: Graph
  regions: Record | None = dataclasses.field(repr=False)
  made_by: str


Given = Photo | Perceived


class Perceiver:
  """Runs a model's sources on photographs, a batch at a time."""

  def __init__(self, perception: Perception) -> None:
    self.perception = perception
    made = [source.settings for source in perception.steps]
    self._key = digests.of_value([made, perception.decoding.rules])

  def batches(self, photos: Given | Iterable[Given]) -> Iterator[list[Perceived]]:
    """Yields what is seen in one photograph or in several, in batches."""
    several = cast(Iterable[Given], [photos] if is_one(photos) else photos)
    loaded = map(self._load, several)
    while batch := list(itertools.islice(loaded, _batch_size())):
      yield self._perceive(batch)

  def stream(
    self, files: Sequence[Path], describe: Callable[[list[Perceived]], Iterable[T]]
  ) -> Iterator[T | UserError]:
    """Yields each file's description or error, in order. Threads decode ahead."""

    def load(file: Path) -> Resized | UserError:
      if file.is_dir():
        return UserError(f"The folder {file} has no photographs, or cannot be read.")
      try:
        return self.perception.load(file)
      except UserError as error:
        return UserError(str(error))  # The original's traceback holds the pixels.

    size = _batch_size()
    source = grain.MapDataset.source(files).map(load)
    loaded: Iterator[Resized | UserError] = prefetching.in_background(source, size)
    while batch := list(itertools.islice(loaded, size)):
      readable = [x for x in batch if isinstance(x, Resized)]
      results = iter(describe(self._perceive(readable)) if readable else ())
      yield from (next(results) if isinstance(x, Resized) else x for x in batch)

  def printed(self, seen: Perceived) -> dict[str, Entries]:
    """Returns the `objects` and `triples` of a `Description`."""
    source = self.perception.graphs
    return printed(seen.graph, seen.size, source.has_boxes if source else True)

  def _load(self, photo: Given) -> Resized | Perceived:
    if not isinstance(photo, Perceived):
      return load_photo(photo, self.perception.load)
    if photo.made_by != self._key:
      raise UserError(
        "This photograph was perceived by a model with other vision networks or "
        "settings. Give this model the photograph itself."
      )
    return photo

  def _perceive(self, batch: Sequence[Resized | Perceived]) -> list[Perceived]:
    unseen = [x for x in batch if isinstance(x, Resized)]
    extracted = self.perception.extract(unseen) if unseen else []
    seen = (
      Perceived(photo.size, graph, regions, self._key)
      for photo, (regions, graph) in zip(unseen, extracted, strict=True)
    )
    return [next(seen) if isinstance(x, Resized) else x for x in batch]


def load_perceiver(place: Place, settings: configs.Settings) -> Perceiver:
  """Loads the sources of graphs of a parser's or a captioner's folder."""
  model = TrainedModel.load_for_photos(place, settings)
  if model.is_parser:
    return Perceiver(model.parser_perception(settings))
  if not model.settings.sources.uses_graphs:
    raise UserError(
      f"{model.folder.path} was trained with graphs.source=none: it has none."
    )
  return Perceiver(model.perception())


def _batch_size() -> int:
  """Chooses a batch size. On a CPU, a large batch only delays the first results."""
  return 16 if jax.default_backend() == "cpu" else 64


class PhotoParser:
  """Gives photographs their scene graphs. `inference.load_parser` makes one.

  A graph is a dict with the `objects` and `triples` of a `Description`. A captioner
  takes it, perhaps edited, as `graph=`.
  """

  def __init__(self, perceiver: Perceiver) -> None:
    self._perceiver = perceiver

  @overload
  def __call__(self, photo: Given) -> dict[str, Entries]: ...

  @overload
  def __call__(
    self, photo: list[Given] | tuple[Given, ...]
  ) -> list[dict[str, Entries]]: ...

  def __call__(
    self, photo: Given | Iterable[Given]
  ) -> dict[str, Entries] | list[dict[str, Entries]]:
    """Parses a photograph, given as to a captioner. A list gives a list."""
    seen = itertools.chain.from_iterable(self._perceiver.batches(photo))
    graphs = list(map(self._perceiver.printed, seen))
    return graphs[0] if is_one(photo) else graphs
