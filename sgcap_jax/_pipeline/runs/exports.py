"""Loads an exported model, local or on Hugging Face, as a one-checkpoint workdir."""

import dataclasses
import logging
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

import safetensors.numpy
from etils.epath import Path
from flax import traverse_util

from sgcap_jax._errors import UserError
from sgcap_jax._pipeline.runs import workdir
from sgcap_jax._pipeline.runs.description import Description
from sgcap_jax._pipeline.runs.workdir import MANIFEST, STAGES, Checkpoint, Workdir
from sgcap_jax._pytrees import Params
from sgcap_jax._runtime import storage
from sgcap_jax.data._store import digests
from sgcap_jax.vision import _weights
from sgcap_jax.vision._weights import WEIGHTS

_log = logging.getLogger(__name__)
_HUB_NAME = re.compile(r"(?P<owner>\w[\w-]*)/\w[\w.-]*(@(?P<revision>\S+))?")
FORMAT_VERSION = 2
_PARSER_FILES = ("parser/parser.json", f"parser/{WEIGHTS}")
FILES = (workdir.CONFIG, workdir.DATA, WEIGHTS, *workdir.MODEL_FILES, *_PARSER_FILES)


class _Manifest(NamedTuple):
  files: list[str]
  checkpoint: Checkpoint | None  # None for an exported parser


@dataclasses.dataclass(frozen=True)
class Export(Workdir):
  def manifest(self) -> _Manifest:
    with storage.parsing_json(file := self.path / MANIFEST) as manifest:
      if manifest["format_version"] > FORMAT_VERSION:
        raise UserError(
          f"{file} is of format {manifest['format_version']}, from a newer sgcap_jax. "
          "Upgrade to read it."
        )
      if not set(files := manifest["files"]) <= set(FILES):
        raise KeyError("files")
      return _Manifest(
        files, manifest["checkpoint"] and Checkpoint(**manifest["checkpoint"])
      )

  def description(self) -> Description:
    for file in (self.path / name for name in self.manifest().files):
      if not file.is_file():
        raise UserError(f"{file} is missing. Copy the whole export.")
    if not (description := super().description()).seal:
      file = self.path / workdir.DATA
      raise UserError(f"{file} has no checksums. Restore it from a copy.")
    return description

  def is_started(self) -> bool:
    return True

  def kept(self, stages: Sequence[str] = STAGES) -> list[Checkpoint]:
    return [x for x in [self.manifest().checkpoint] if x and x.stage in stages]

  def find_best(self, stages: Sequence[str] = STAGES) -> Checkpoint | None:
    return next(iter(self.kept(stages)), None)

  def params(self, checkpoint: Checkpoint) -> Params:
    file, seal = storage.local(self.path / WEIGHTS), self.description().seal
    if not seal or seal.files.get(WEIGHTS) != digests.joined([Path(file)], None):
      raise UserError(
        f"{self.path / WEIGHTS} is damaged, or is another model's. Copy or download it "
        "again."
      )
    with storage.parsing(self.path / WEIGHTS, safetensors.SafetensorError):
      return traverse_util.unflatten_dict(safetensors.numpy.load_file(file), "/")


def model_in(folder: Path | str) -> Workdir:
  """Opens `folder` as an `Export` if it has an `export.json`, else as a `Workdir`."""
  folder = Path(folder)
  return Export(folder) if (folder / MANIFEST).exists() else Workdir(folder)


def is_hub_name(place: object) -> bool:
  """Tells whether `place` is a Hugging Face `OWNER/MODEL[@REVISION]`, not a path.

  `runs/NAME` and `EXISTING_FOLDER/NAME` count as paths even if they do not exist, so
  that a mistyped path is not looked up on Hugging Face.
  """
  if not (match := isinstance(place, str) and _HUB_NAME.fullmatch(place)):
    return False
  is_slip = match["owner"] == "runs" or os.path.exists(match["owner"])
  return not os.path.exists(match[0]) and bool(match["revision"] or not is_slip)


def locate(place: str | os.PathLike[str]) -> Path:
  """Returns a model's folder, downloading it first if `place` is on Hugging Face."""
  if not is_hub_name(place):
    return storage.absolute(place)
  name, _, revision = str(place).partition("@")
  folder = _download(name, MANIFEST, revision or None).parent
  for file in Export(folder).manifest().files:  # `folder.name` is the commit hash.
    _download(name, file, folder.name)
  _log.info("%s is Hugging Face's %s@%s.", place, name, folder.name)
  return folder


def _download(name: str, file: str, revision: str | None) -> Path:
  subject = f"{name} is not a folder here, and its {file} is not"
  return _weights.download(name, file, subject, revision)
