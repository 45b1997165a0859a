"""Captions photographs, with a run or none. It imports neither the trainer nor TFDS."""

import importlib.util
import itertools
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import overload

from sgcap_jax._errors import UserError
from sgcap_jax._pipeline.config.trust import trusting
from sgcap_jax._pipeline.photos.captioner import PhotoCaptioner
from sgcap_jax._pipeline.photos.descriptions import (
  Description,
  Entries,
  RankedDescription,
  printed,
)
from sgcap_jax._pipeline.photos.drawing import draw, draw_svg
from sgcap_jax._pipeline.photos.loading import load_describer, load_perception
from sgcap_jax._pipeline.search import Search
from sgcap_jax._pipeline.sources.perception import Given, Perceived, Perception, is_one
from sgcap_jax._runtime import terminal

__all__ = [
  "Description",
  "Perceived",
  "PhotoCaptioner",
  "PhotoParser",
  "RankedDescription",
  "Search",
  "draw",
  "draw_svg",
  "load",
  "load_parser",
  "serve",
]


class PhotoParser:
  """Gives photographs their scene graphs. `inference.load_parser` makes one.

  A graph is a dict with the `objects` and `triples` of a `Description`. A captioner
  takes it, perhaps edited, as `graph=`.
  """

  def __init__(self, perception: Perception) -> None:
    self._perception = perception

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
    seen = itertools.chain.from_iterable(self._perception.batches(photo))
    graphs: list[dict[str, Entries]] = [
      printed(x.graph, x.size, self._perception.has_boxes) for x in seen
    ]
    return graphs[0] if is_one(photo) else graphs


def load(
  workdir: str | os.PathLike[str] | None = None,
  settings: Mapping[str, object] | None = None,
  *,
  checkpoint: str | None = None,
  ensemble: Sequence[str | os.PathLike[str]] = (),
  trust: str | Iterable[str] = (),
) -> PhotoCaptioner:
  """Loads a run's captioner, which needs none of its data, or the pretrained one.

  Args:
    workdir: the run's folder, an export, or the name of one on Hugging Face, as
      `OWNER/MODEL[@REVISION]`. Without one, SmolVLM-256M captions as it was published,
      and the graph is its caption's, where OWL-ViT finds the objects. The first use
      downloads those two, 1.1 GB.
    settings: values in place of the run's, such as `{"decode.beam_size": 3}`.
    checkpoint: `STAGE[:best|last|STEP]`; by default the run's best.
    ensemble: other runs or exports to decode with. They need the same features and
      words.
    trust: modules in which its stored settings may name any target.

  Example:
    captioner = inference.load("run", {"decode.method": "sample"})
    print(captioner("photo.jpg", seed=0).caption)
  """
  with trusting(trust), terminal.root_logger_kept():
    describer = load_describer(workdir, settings or {}, checkpoint, ensemble)
  seed = describer.seed if "seed" in (settings or {}) else None
  return PhotoCaptioner(describer, seed)


def load_parser(
  workdir: str | os.PathLike[str] | None = None,
  settings: Mapping[str, object] | None = None,
  *,
  trust: str | Iterable[str] = (),
) -> PhotoParser:
  """Loads a parser of photographs from a parser's or a captioner's run, or from none.

  It takes the arguments of `load`. With a parser's run, `settings` are a captioner's
  keys for it, such as `{"graphs.max_relations": 10}`.
  """
  with trusting(trust), terminal.root_logger_kept():
    return PhotoParser(load_perception(workdir, settings or {}))


def serve(
  workdir: str | os.PathLike[str] | None = None,
  settings: Mapping[str, object] | None = None,
  *,
  host: str = "127.0.0.1",
  port: int = 8000,
  checkpoint: str | None = None,
  ensemble: Sequence[str | os.PathLike[str]] = (),
  trust: str | Iterable[str] = (),
) -> None:
  """Serves a web page and a JSON endpoint to try a captioner, until it is interrupted.

  It takes the arguments of `load`, and needs the extra `serve`. It prints its address
  once it is ready, and `port` 0 takes any free one. The server has no password, so on
  another `host` anyone who can reach it can use it.
  """
  if not all(map(importlib.util.find_spec, ("starlette", "uvicorn"))):
    raise UserError(
      "Serving needs the extra `serve`, which `pip install starlette uvicorn` adds."
    )
  from sgcap_jax._pipeline.web import server, uploads

  with server.listen(host, port) as listener:
    with trusting(trust), terminal.root_logger_kept():
      photos = uploads.Uploads(
        load_describer(workdir, settings or {}, checkpoint, ensemble)
      )
      photos.warm_up()
    if not server.is_local(listener):
      print("Anyone who can reach this machine can use the server.", file=sys.stderr)
    print(
      f"Open {server.address_of(listener)} in a browser. Ctrl-C stops it.", flush=True
    )
    server.make_server(photos, listener, host).run([listener])
