"""A finished parser, and the small folder that holds it."""

import dataclasses
import functools
import hashlib
from collections.abc import Sequence

import jax
import numpy as np
from etils.epath import Path
from flax import traverse_util
from ml_collections import ConfigDict

from sgcap_jax._pipeline.config import configs
from sgcap_jax._pipeline.config.sections import ParserSettings
from sgcap_jax._pipeline.runs import networks
from sgcap_jax._pipeline.runs.workdir import FORMAT_VERSION, Seal, Workdir, check_format
from sgcap_jax._pytrees import Params
from sgcap_jax._runtime import storage
from sgcap_jax.data._records import Record
from sgcap_jax.data._store import digests
from sgcap_jax.tasks._parsing import Parsing
from sgcap_jax.vision import _weights

_DESCRIPTION = "parser.json"


@dataclasses.dataclass(frozen=True)
class TrainedParser:
  config: ConfigDict
  params: dict[str, Params]  # by stage, with the backbone's `channels`
  classes: list[str]
  predicates: list[str]
  backbone: str | None  # the hash of the backbone that it was trained on
  key: str  # the hash of all that decided its training
  coco_ids: list[str]  # of the images that it was trained and validated on
  scores: Record  # on its test split
  held_out: Sequence[str] = ()  # identifiers of the images that it was kept from
  seen: Sequence[str] = ()  # identifiers, other than `coco_ids`, of the images it saw

  @functools.cached_property
  def settings(self) -> ParserSettings:
    return ParserSettings.read(self.config)

  @functools.cached_property
  def parsing(self) -> Parsing:
    return networks.make_parsing(self.settings, len(self.classes), len(self.predicates))

  @property
  def frozen(self) -> dict[str, Params]:
    """The weights that `Parsing` takes as frozen, without the backbone's."""
    return {name: x for name, x in self.params.items() if name != "relations"}

  @functools.cached_property
  def digest(self) -> str:
    """A hash that differs for any parser that would answer differently."""
    contents = hashlib.sha256()
    for array in jax.tree.leaves(self.params):
      contents.update(np.ascontiguousarray(array).data)
    return digests.of_value([self.key, contents.hexdigest()])

  @functools.cached_property
  def checksum(self) -> str:
    """A hash of its weights, and of the labels that they stand for."""
    return digests.of_value([self.digest, self.classes, self.predicates, self.backbone])

  def save(self, folder: Path) -> None:
    """Writes the weights and then `parser.json`, which marks the folder as whole."""
    (folder / _DESCRIPTION).unlink(missing_ok=True)
    storage.write_bytes(folder / _weights.WEIGHTS, _weights.to_bytes(self.params))
    names = (field.name for field in dataclasses.fields(self) if field.name != "params")
    fields = {name: getattr(self, name) for name in names}
    fields |= {"format_version": FORMAT_VERSION, "config": self.config.to_dict()}
    seal = Seal(configs.sealed(self.config), {_DESCRIPTION: self.checksum})
    storage.write_json(folder / _DESCRIPTION, fields | {"seal": vars(seal)})

  @classmethod
  def find(cls, folder: Path) -> "TrainedParser | None":
    if not (folder / _DESCRIPTION).is_file():
      return None
    with storage.parsing_json(file := folder / _DESCRIPTION) as fields:
      check_format(version := fields.pop("format_version"), folder)
      # A parser inside a run's folder is trusted no more than that whole folder.
      stored = folder.parent if folder.name == "parser" else folder
      config = configs.from_stored(fields.pop("config"), file, stored)
      seal = Seal(**fields.pop("seal")) if version > 1 else None
      with _weights.reading(
        storage.local(folder / _weights.WEIGHTS), "The parser", "whole"
      ) as tensors:
        parser = cls(config, traverse_util.unflatten_dict({**tensors}, "/"), **fields)
    if seal:
      seal.check_settings(configs.sealed(config), file)
      seal.check_files({_DESCRIPTION: parser.checksum}, folder)
    return parser

  @classmethod
  def of_captioner(cls, workdir: Workdir) -> "TrainedParser | None":
    """Loads the parser that is stored in a captioner's workdir, if there is one."""
    if parser := cls.find(workdir.parser):
      workdir.check_contents({workdir.parser.name: parser.checksum})
    return parser
