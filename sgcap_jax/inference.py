"""Captions photographs with a trained run. It imports neither the trainer nor TFDS."""

import os
from collections.abc import Iterable, Mapping

from sgcap_jax._pipeline.captioning import parse
from sgcap_jax._pipeline.captioning.caption import PhotoCaptioner
from sgcap_jax._pipeline.captioning.descriptions import Description, RankedDescription
from sgcap_jax._pipeline.captioning.drawing import draw, draw_svg
from sgcap_jax._pipeline.captioning.parse import PhotoParser
from sgcap_jax._pipeline.captioning.search import Search
from sgcap_jax._pipeline.config.trust import trusting
from sgcap_jax._pipeline.runs import hub
from sgcap_jax._pipeline.runs.exports import model_in
from sgcap_jax._runtime import terminal

__all__ = [
  "Description",
  "PhotoCaptioner",
  "PhotoParser",
  "RankedDescription",
  "Search",
  "draw",
  "draw_svg",
  "load",
  "load_parser",
]


def load(
  workdir: str | os.PathLike[str],
  settings: Mapping[str, object] | None = None,
  *,
  checkpoint: str | None = None,
  trust: str | Iterable[str] = (),
) -> PhotoCaptioner:
  """Loads a run's captioner, which needs none of its data.

  Args:
    workdir: the run's folder, an export, or the name of one on Hugging Face, as
      `OWNER/MODEL[@REVISION]`.
    settings: in place of its own, such as `{"decode.beam_size": 3}`.
    checkpoint: `STAGE[:best|last|STEP]`; by default the run's best.
    trust: modules in which its stored settings may name any target.

  Example:
    captioner = inference.load("run", {"decode.method": "sample"})
    print(captioner("photo.jpg", seed=0).caption)
  """
  with trusting(trust), terminal.root_logger_kept():
    return PhotoCaptioner(model_in(hub.locate(workdir)), settings, checkpoint)


def load_parser(
  workdir: str | os.PathLike[str],
  settings: Mapping[str, object] | None = None,
  *,
  trust: str | Iterable[str] = (),
) -> PhotoParser:
  """Loads what gives photographs their graphs, from a parser's or a captioner's run.

  It takes the arguments of `load`. With a parser's run, `settings` are a captioner's
  keys for it, such as `{"graphs.max_relations": 10}`.
  """
  with trusting(trust), terminal.root_logger_kept():
    return parse.load(model_in(hub.locate(workdir)), settings or {})
