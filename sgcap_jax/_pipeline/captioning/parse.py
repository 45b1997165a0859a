"""From photographs to their scene graphs, with nothing but a workdir."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar, overload

import jax
from etils.epath import Path
from ml_collections import ConfigDict

from sgcap_jax import defaults
from sgcap_jax._errors import UserError
from sgcap_jax._pipeline.captioning import descriptions, given_photos
from sgcap_jax._pipeline.captioning.descriptions import Entries
from sgcap_jax._pipeline.captioning.given_photos import Photo, is_one
from sgcap_jax._pipeline.config import configs, schema
from sgcap_jax._pipeline.config.sources import Sources
from sgcap_jax._pipeline.parsing.trained import TrainedParser
from sgcap_jax._pipeline.prepare.vision.perception import Perception, Resized
from sgcap_jax._pipeline.runs.workdir import Workdir
from sgcap_jax._runtime import prefetching
from sgcap_jax._runtime.quiet_imports import grain
from sgcap_jax.data._images import photos
from sgcap_jax.data._records import Graph
from sgcap_jax.data._store.digests import Fingerprint

T = TypeVar("T")


class PhotoParser:
  """Gives photographs their scene graphs. `inference.load_parser` makes one.

  A graph is a dict with the `objects` and `triples` of a `Description`. A captioner
  takes it, perhaps edited, as `graph=`.
  """

  def __init__(self, networks: Perception) -> None:
    self._networks = networks

  @overload
  def __call__(self, photo: Photo) -> dict[str, Entries]: ...

  @overload
  def __call__(
    self, photo: list[Photo] | tuple[Photo, ...]
  ) -> list[dict[str, Entries]]: ...

  def __call__(
    self, photo: Photo | Iterable[Photo]
  ) -> dict[str, Entries] | list[dict[str, Entries]]:
    """The graph of a photograph, given as to a captioner. A list gives a list."""
    found = [x for loaded in self._chunks(photo) for x in self._parse(loaded)]
    return found[0] if is_one(photo) else found

  def _parse(self, loaded: Sequence[Resized]) -> list[dict[str, Entries]]:
    return list(map(self._printed, self._networks.extract(loaded)[1], loaded))

  def _printed(self, graph: Graph, photo: Resized) -> dict[str, Entries]:
    return descriptions.printed(graph, photo.size, not self._networks.retriever)

  def _chunks(self, photo: Photo | Iterable[Photo]) -> Iterator[list[Resized]]:
    loaded = map(self._load, [photo] if is_one(photo) else photo)  # type: ignore[arg-type]
    return iter(lambda: list(itertools.islice(loaded, _batch_size())), [])

  def _load(self, photo: Photo) -> Resized:
    return given_photos.load(photo, self._networks.load)

  def _stream(
    self, files: Sequence[Path], describe: Callable[[list[Resized]], Iterable[T]]
  ) -> Iterator[T | UserError]:
    """Each file's result or error, in order. Threads decode a batch ahead."""

    def load(file: Path) -> Resized | UserError:
      if file.is_dir():
        return UserError(f"The folder {file} has no photographs, or cannot be read.")
      try:
        return self._networks.load(file)
      except UserError as error:
        return UserError(str(error))  # Its traceback would keep the pixels.

    size = _batch_size()
    source = grain.MapDataset.source(files).map(load)
    loaded: Iterator[Resized | UserError] = prefetching.in_background(source, size)
    while chunk := list(itertools.islice(loaded, size)):
      good = [x for x in chunk if isinstance(x, Resized)]
      results = iter(describe(good) if good else ())
      yield from (next(results) if isinstance(x, Resized) else x for x in chunk)


def _batch_size() -> int:
  """A CPU gains little from a large batch, and its first lines would come later."""
  return 16 if jax.default_backend() == "cpu" else 64


def load(workdir: Workdir, settings: configs.Settings) -> PhotoParser:
  """The parser of a parser's or a captioner's workdir."""
  workdir.warn_of_edits(stored := workdir.config())
  if stored.job == "parsing":
    return PhotoParser(_of_parser(workdir, stored, settings))
  if stored.graphs.source == "none":
    raise UserError(f"{workdir.path} was trained with graphs.source=none: it has none.")
  return PhotoParser(
    of_captioner(workdir, configs.override(stored, settings), settings)
  )


def _of_parser(
  workdir: Workdir, stored: ConfigDict, settings: configs.Settings
) -> Perception:
  """As a captioner would run it: on DETR's objects, if it reads no pixels."""
  if not (parser := TrainedParser.find(workdir.parser)):
    raise UserError(f"{workdir.path} holds no finished parser. Finish its training.")
  config = defaults.captioning()
  config.regions.source = "none"
  config.data.update(photos.PixelRules.of(stored.data)._asdict())
  keys = ("detector.", "graphs.max_", "graphs.objects", "graphs.label_map")
  for key in settings:
    if not key.startswith((*keys, "parser.regions.backbone")):
      raise UserError(
        f"A parse cannot change {key}, only detector, parser.regions.backbone, and the "
        "objects, label_map and limits of graphs."
      )
  sources = Sources.of(configs.override(config, settings))
  if sources.needs_parser_boxes and not parser.backbone:
    raise UserError("This parser reads no pixels, so graphs.objects must be detr.")
  return Perception(sources, parser, cache_dir=None)


def of_captioner(
  workdir: Workdir, config: ConfigDict, settings: configs.Settings
) -> Perception:
  """The networks that a run's features came from. Any others are refused."""
  for key in schema.lacking(schema.Effect.CAPTION, settings):
    raise UserError(
      f"A caption cannot change {key}, only decode, seed, train.dtype, and the "
      "places of the pretrained networks."
    )
  for kind in ("regions", "graphs"):
    if config[kind].source == "files":
      raise UserError(
        f"{workdir.path} was trained on {kind} imported from files, and a bare "
        f"photograph has none. Train with a {kind}.source that computes them."
      )
  sources = Sources.of(config)
  parser = TrainedParser.needed_by(workdir, sources)
  networks = Perception(sources, parser, None, workdir.graph_index())
  makers = {
    "regions": networks.regions,
    "graphs": networks.graphs or networks.retriever,
  }
  for name, trained_on in workdir.fingerprints().items():
    if maker := makers.get(name):
      now = Fingerprint(maker.settings, {})
      if changes := now.changes_since(Fingerprint(trained_on.settings, {})):
        raise UserError(
          f"{workdir.path} was trained on other {name}: {'; '.join(changes)}. Name "
          "the weights that it was trained with."
        )
  return networks
