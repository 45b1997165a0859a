"""Saves and loads a trained scene-graph parser, and runs it on an image."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Sequence

import jax
import numpy as np
from etils.epath import Path
from flax import traverse_util
from ml_collections import ConfigDict
from PIL import Image

from sgcap_jax._errors import UserError
from sgcap_jax._pipeline.config import configs
from sgcap_jax._pipeline.config.schema import Effect
from sgcap_jax._pipeline.config.sections import ParserSettings, Sources
from sgcap_jax._pipeline.runs import networks
from sgcap_jax._pipeline.runs.description import FORMAT_VERSION, Seal, check_format
from sgcap_jax._pipeline.runs.workdir import Workdir
from sgcap_jax._pytrees import Params, PyTree
from sgcap_jax._runtime import storage
from sgcap_jax.data._images import photos
from sgcap_jax.data._records import Record
from sgcap_jax.data._store import digests
from sgcap_jax.structs import Parse
from sgcap_jax.tasks._parsing import Objects, Parsing
from sgcap_jax.vision import _backbones, _weights

_DESCRIPTION = "parser.json"


@dataclasses.dataclass(frozen=True)
class TrainedParser:
  config: ConfigDict
  params: dict[str, Params]  # by training stage, plus the backbone's `channels`
  classes: list[str]
  predicates: list[str]
  backbone: str | None  # the hash of the backbone that it was trained on
  key: str  # a hash of its training settings and data
  coco_ids: list[str]  # the COCO ids of its training and validation images
  scores: Record  # its scores on the test split
  held_out: Sequence[str] = ()  # identifiers of images excluded from its training
  seen: Sequence[str] = ()  # identifiers, other than COCO ids, of images it has seen

  @functools.cached_property
  def settings(self) -> ParserSettings:
    return ParserSettings.read(self.config)

  @functools.cached_property
  def parsing(self) -> Parsing:
    return networks.make_parsing(self.settings, len(self.classes), len(self.predicates))

  @property
  def frozen(self) -> dict[str, Params]:
    """The weights that stay frozen while the relation model trains."""
    return {name: x for name, x in self.params.items() if name != "relations"}

  @functools.cached_property
  def digest(self) -> str:
    """A hash of the parser's weights and of its training settings and data."""
    contents = hashlib.sha256()
    for array in jax.tree.leaves(self.params):
      contents.update(np.ascontiguousarray(array).data)
    return digests.of_value([self.key, contents.hexdigest()])

  @functools.cached_property
  def checksum(self) -> str:
    """A hash of the parser's `digest`, its label names and its backbone."""
    return digests.of_value([self.digest, self.classes, self.predicates, self.backbone])

  def has_settings(self, config: ConfigDict) -> bool:
    """Tells whether the parser was trained with `config`.

    Keys that may change when training resumes, such as `train.log_every`, are ignored.
    """
    return not configs.changes(self.config, config, Effect.RESUMABLE)

  def save(self, folder: Path) -> None:
    """Writes the weights, then `parser.json`, which marks the save as complete."""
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
      # If the parser lies in a run's folder, no code in that whole folder is trusted.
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
  def in_captioner(cls, workdir: Workdir) -> "TrainedParser | None":
    """Loads the parser that is stored in a captioner's workdir, if there is one."""
    if parser := cls.find(workdir.parser):
      workdir.check_contents({workdir.parser.name: parser.checksum})
    return parser


def backbone_files_hash(
  name: str, cache_dir: Path | None, key: str = "regions.backbone"
) -> str:
  """Returns a hash of a pretrained backbone's files, or `name` if it has none."""
  files = _backbones.locate(name, key)
  return digests.joined(files, cache_dir) if files else name


class RunningParser:
  """Runs a scene-graph parser and its backbone on one image at a time.

  Its methods take `weights` as an argument, so that `jit` does not embed them.

  Args:
    settings: the parser's settings.
    load: returns the trained parser. It is called when the weights are first needed.
      Without it, the parser can be inspected but not run.
    moved_backbone: a new location of the backbone, used if its weights match.
    cache_dir: where file hashes are cached, if anywhere.
  """

  def __init__(
    self,
    settings: ParserSettings,
    load: Callable[[], TrainedParser] | None = None,
    moved_backbone: str = "",
    cache_dir: Path | None = None,
  ) -> None:
    key, self._backbone, side = settings.network
    self._settings, self._key, self._load = settings, f"parser.{key}", load
    self._moved_backbone, self._cache_dir = moved_backbone, cache_dir
    self.side = side if networks.reads_pixels(settings) else 0

  @classmethod
  def loaded(
    cls, trained: TrainedParser, sources: Sources, cache_dir: Path | None = None
  ) -> "RunningParser":
    """Wraps a trained parser. `sources` may give its backbone a new location."""
    section, name = trained.settings.network.key.split(".")
    moved_backbone = sources.parser[section][name]
    return cls(trained.settings, lambda: trained, moved_backbone, cache_dir)

  @functools.cached_property
  def trained(self) -> TrainedParser:
    assert self._load is not None
    return self._load()

  @functools.cached_property
  def weights(self) -> PyTree:
    weights = {"parser": self.trained.params["relations"], **self.trained.frozen}
    if self.side:
      weights["backbone"] = networks.load_backbone(
        self._settings, self.backbone_name(), self._key
      ).convolutions()
    return jax.device_put(weights)

  def backbone_name(self) -> str:
    """Returns the backbone's name or path. Raises if its weights have changed."""
    moved, learned_on = self._moved_backbone, self.trained.backbone
    is_local = Path(moved).is_absolute() and Path(moved).exists()
    if is_local and backbone_files_hash(moved, self._cache_dir) == learned_on:
      return moved
    if backbone_files_hash(self._backbone, self._cache_dir, self._key) != learned_on:
      raise UserError(
        f"{self._backbone} is not the backbone that the parser learned on: its weights "
        f"have changed. Set {self._key} to where the earlier ones are now."
      )
    return self._backbone

  def pretrained(self) -> dict[str, str]:
    return {self._key: self._backbone} if self.side else {}

  def resize(self, image: Image.Image) -> np.ndarray | None:
    return photos.squash(image, self.side, self.side) if self.side else None

  def _features(self, weights: PyTree, pixels: PyTree) -> PyTree:
    batch = self.trained.parsing.features(
      weights, None if pixels is None else pixels[None]
    )
    return jax.tree.map(lambda x: x[0], batch)

  def propose(self, weights: PyTree, pixels: PyTree, count: int) -> Objects:
    return self.trained.parsing.candidates(
      weights, self._features(weights, pixels), count
    )

  def detect(self, weights: PyTree, pixels: PyTree) -> tuple[Objects, Parse]:
    features = self._features(weights, pixels)
    return self.trained.parsing.detect(weights["parser"], weights, features)

  def parse(self, weights: PyTree, pixels: PyTree, objects: Objects) -> Parse:
    return self.trained.parsing.parse(
      weights["parser"], self._features(weights, pixels), objects
    )
