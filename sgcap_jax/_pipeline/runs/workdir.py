"""Reads and writes a run's workdir, and checks that its files belong together."""

import dataclasses
import hashlib
import logging
import shlex
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import safetensors
import safetensors.numpy
from etils.epath import Path
from ml_collections import ConfigDict

from sgcap_jax._errors import UserError, check_choice, some
from sgcap_jax._pipeline.config import configs, trust
from sgcap_jax._pipeline.config.sections import (
  DTYPE_KEY,
  PARSER_STAGES,
  STAGES,
  Sources,
)
from sgcap_jax._pipeline.runs import lexicon, own_code
from sgcap_jax._pipeline.runs.description import Description, Seal
from sgcap_jax._pipeline.runs.grounder import Grounder
from sgcap_jax._pipeline.runs.lexicon import Lexicon
from sgcap_jax._pytrees import Params
from sgcap_jax._runtime import history, storage
from sgcap_jax._runtime.checkpoints import Checkpoints
from sgcap_jax._text.spelling import Spelling
from sgcap_jax.data._graphs.retrieval import GraphIndex
from sgcap_jax.data._store import digests
from sgcap_jax.data._store.digests import Fingerprint
from sgcap_jax.metrics import DocumentFrequencies

_log = logging.getLogger(__name__)
# RULES is the version of the code that reads caption files. Increase it when that code
# gives new output for the same files. New runs then prepare the data again, and
# existing runs keep their cache.
RULES = 3
CONFIG, DATA, TRAINED_ON = "config.json", "data.json", "trained_on.json"
FREQUENCIES = "document_frequencies.safetensors"
GRAPH_INDEX = "graph_index.safetensors"
GROUNDER = "grounder.safetensors"
SPELLING = "spelling.json"  # A pretrained captioner has none, nor has an older run.
ANCESTORS = "ancestors.json"  # Only a fine-tuned run has it.
MANIFEST = "export.json"  # Only an export has it.
MODEL_FILES = (
  *lexicon.FILES,
  GRAPH_INDEX,
  GROUNDER,
  FREQUENCIES,
  SPELLING,
  TRAINED_ON,
  ANCESTORS,
)
_WRITTEN = (
  CONFIG,
  DATA,
  *MODEL_FILES,
  history.FILE,
  "checkpoints",
  "results",
  "parser",
)
# With fewer validation images than this, a run uses its last checkpoint, not its best.
_FEWEST_TO_CHOOSE = 10


def frequencies_hash(frequencies: DocumentFrequencies) -> str:
  contents = b"".join(np.asarray(x).tobytes() for x in frequencies)
  return hashlib.sha256(contents).hexdigest()[:24]


class Checkpoint(NamedTuple):
  """Identifies saved weights by training stage and step, with any validation score."""

  stage: str
  step: int
  validation_score: float | None


class TrainedOn(NamedTuple):
  """Short hashes that identify the images that a run's weights have learned from."""

  own: list[str]  # the run's own training images
  ancestors: list[str]  # the images of the runs that it was fine-tuned from


@dataclasses.dataclass(frozen=True)
class Workdir:
  path: Path

  def saved(self, stage: str) -> Checkpoints:
    return Checkpoints(self.checkpoints(stage))

  def has_checkpoints(self, stage: str) -> bool:
    return bool(self.saved(stage).steps())

  def is_started(self) -> bool:
    """Tells whether the run has a checkpoint. Without one, it may start afresh."""
    return any(map(self.has_checkpoints, (*STAGES, *PARSER_STAGES)))

  def check_is_no_export(self) -> None:
    if (self.path / MANIFEST).exists():
      raise UserError(
        f"{self.path} is an export, which has no data or training state. It can "
        "caption and parse, and start a new run as train.init_from."
      )

  def check_is_ours(self) -> None:
    """Raises if training here would overwrite files that do not belong to a run."""
    self.check_is_no_export()
    try:
      self.description()
    except UserError as error:
      if self.is_started():
        raise
      if taken := [name for name in _WRITTEN if (self.path / name).exists()]:
        raise UserError(
          f"{self.path} is not the workdir of a run, and a run would write over its "
          f"{some(taken)}. Name another --workdir."
        ) from error

  def begin(
    self,
    config: ConfigDict,
    fingerprints: dict[str, Fingerprint],
    hashes: dict[str, str],
    validation_images: int,
  ) -> None:
    """Writes a new run's config and metadata. `hashes` are its files' checksums."""
    seal = Seal(configs.sealed(config), hashes)
    keeps = "best" if validation_images >= _FEWEST_TO_CHOOSE else "last"
    code = own_code.hashes(trust.targets(config))
    self.describe(config, Description(fingerprints, seal, keeps, code))
    (self.path / history.FILE).unlink(missing_ok=True)

  def resume(self, config: ConfigDict) -> None:
    """Saves a resumed run's new config, and the current hashes of the user's code."""
    old, code = self.description(), own_code.hashes(trust.targets(config))
    edits = old.edits + self.accepted_edits(config, of_training=True)
    self.describe(config, dataclasses.replace(old, code=code, edits=edits))

  def describe(self, config: ConfigDict, description: Description) -> None:
    """Writes the run's `config.json` and `data.json`."""
    description.write(self.path / DATA)
    values = config.to_dict()
    values["train"]["accept_edited_code"] = False  # It applies to one command only.
    storage.write_json(self.path / CONFIG, values)

  def edits(self, config: ConfigDict, of_training: bool = False) -> list[str]:
    """Names the user's code that has been edited since the weights were trained.

    Code used only in training, such as a loss, counts only if `of_training` is set and
    its training stage has a checkpoint.
    """
    stored, targets, edits = self.description().code, trust.targets(config), []
    for key in filter(targets.__contains__, stored):
      section, stage, *_ = key.split(".")
      if section != "train" or (of_training and self.has_checkpoints(stage)):
        digest = own_code.hashes({key: targets[key]}).get(key, stored[key])
        if digest != stored[key]:
          code = f"the code of {targets[key]} ({key.removesuffix('.target')})"
          edits.append(f"{code} was edited, and now has the hash {digest[:8]}")
    return edits

  def accepted_edits(self, config: ConfigDict, of_training: bool = False) -> list[str]:
    """Lists edits of the user's code, and raises unless the config accepts them."""
    edits = self.edits(config, of_training)
    if edits and not config.train.accept_edited_code:
      raise UserError(
        f"Since {self.path} was trained, {'; '.join(edits)}. Put the old code back, or "
        "train in a new --workdir. To run the new code on these weights, add "
        "--config.train.accept_edited_code=True."
      )
    return edits

  def warn_of_edits(self, config: ConfigDict) -> None:
    for edit in self.edits(config):
      _log.warning("Since %s was trained, %s.", self.path, edit)

  def description(self) -> Description:
    return Description.read(self.path / DATA)

  def config(self) -> ConfigDict:
    """Loads the run's config, and refuses one that is unsafe or has been edited."""
    if not (file := self.path / CONFIG).exists():
      raise UserError(f"{self.path} is not the workdir of a run: it has no {CONFIG}.")
    seal = self.description().seal
    config = configs.from_stored(storage.read_json(file), file, self.path)
    if seal:
      seal.check_settings(configs.sealed(config), file)
    return config

  def sources(self) -> Sources:
    return Sources.of(self.config())

  def fingerprints(self) -> dict[str, Fingerprint]:
    return self.description().fingerprints

  def has_todays_rules(self) -> bool:
    """Tells whether the run's captions were prepared by the current reader version."""
    return self.fingerprints()["captions"].settings.get("rules") == RULES

  def check_contents(self, hashes: Mapping[str, str]) -> None:
    """Raises if `hashes`, by file name, differ from those saved in training."""
    if seal := self.description().seal:
      seal.check_files(hashes, self.path)

  def check_same_features(self, fingerprints: Mapping[str, Fingerprint]) -> None:
    """Raises if new data have different input features from this run's training data.

    `fingerprints` holds the new data's settings and input hashes, by kind of data.
    """

    def features(fingerprints: Mapping[str, Fingerprint]) -> dict[str, object]:
      settings: dict[str, object] = {"regions.source": "none"}
      if "regions" in fingerprints:
        settings = fingerprints["regions"].settings
      if settings["regions.source"] == "files":  # Imported regions may vary in number.
        settings = settings | {"count": None}
      vectors = fingerprints["vectors"].inputs if "vectors" in fingerprints else {}
      return {**settings, **vectors, "use of graphs": "graphs" in fingerprints}

    self.require_inputs(features(self.fingerprints()), features(fingerprints))

  def require_inputs(
    self, was: Mapping[str, object], now: Mapping[str, object], advice: str = ""
  ) -> None:
    """Raises if the input settings `now` differ from `was`, those used in training."""
    configs.require_same(
      {**was, DTYPE_KEY: None},
      {**now, DTYPE_KEY: None},
      f"The weights in {self.path} were trained on other features",
      advice or f"Use the files and settings that its {CONFIG} names.",
    )

  @property
  def parser(self) -> Path:
    """The folder of the trained scene-graph parser that this run made or uses."""
    return self.path / "parser"

  def lexicon(self) -> Lexicon:
    loaded = Lexicon.load(self.path)
    self.check_contents(loaded.hashes())
    return loaded

  def graph_index(self) -> GraphIndex | None:
    """Loads the index that the run's graphs are retrieved from, if it has one."""
    if not self.sources().retrieves_graphs:
      return None
    if not (file := self.path / GRAPH_INDEX).exists():
      raise UserError(f"{file} is missing. Copy the whole workdir.")
    with storage.parsing(file, safetensors.SafetensorError):
      index = GraphIndex.from_bytes(file.read_bytes())
    self.check_contents({GRAPH_INDEX: index.checksum})
    return index

  def grounder(self) -> Grounder | None:
    """Loads what makes the run's graphs, if they are grounded."""
    if not self.sources().grounds_graphs:
      return None
    if not (file := self.path / GROUNDER).exists():
      raise UserError(f"{file} is missing. Copy the whole workdir.")
    grounder = Grounder.read(file)
    self.check_contents({GROUNDER: grounder.checksum})
    return grounder

  def spelling(self) -> Spelling | None:
    """Loads the case and punctuation of the training captions, if the run kept them."""
    seal = self.description().seal
    if not seal or SPELLING not in seal.files:
      return None
    with storage.parsing_json(self.path / SPELLING) as tables:
      self.check_contents({SPELLING: digests.of_value(tables)})
      return Spelling(**tables)

  def has_frequencies(self) -> bool:
    return (self.path / FREQUENCIES).exists()

  def frequencies(self) -> DocumentFrequencies:
    """Loads the n-gram counts of the training captions, for consensus decoding."""
    if not (file := self.path / FREQUENCIES).exists():
      flags = f"--config={self.path / CONFIG}", f"--workdir={self.path}"
      raise UserError(
        f"Consensus decoding needs {file}. This adds it, without training again: "
        f"sgcap train {shlex.join(flags)}"
      )
    with storage.parsing(file, safetensors.SafetensorError):
      frequencies = DocumentFrequencies(**safetensors.numpy.load(file.read_bytes()))
    self.check_contents({FREQUENCIES: frequencies_hash(frequencies)})
    return frequencies

  def save_frequencies(self, frequencies: DocumentFrequencies) -> None:
    arrays = {name: np.asarray(x) for name, x in frequencies._asdict().items()}
    storage.write_bytes(self.path / FREQUENCIES, safetensors.numpy.save(arrays))

  def trained_on(self) -> TrainedOn | None:
    """Loads the hashes of the run's training images. The oldest workdirs have none."""
    if not self.description().seal:
      return None
    with storage.parsing_json(self.path / TRAINED_ON) as lists:
      self.check_contents({TRAINED_ON: digests.of_value(lists)})
      return TrainedOn(**lists)

  def results(
    self,
    split: str,
    changes: Sequence[str] = (),
    fingerprints: Sequence[Fingerprint] = (),
  ) -> Path:
    """Returns the folder for a split's evaluation results.

    `changes` lists how the evaluation differs from the run. If there are any, the
    folder's name gets a hash suffix, so that the run's own results are kept.
    """
    if changes:
      _log.warning("This evaluation differs from the run: %s.", "; ".join(changes))
      split += f"-{digests.of_value([changes, [x.key for x in fingerprints]])[:8]}"
    return self.path / "results" / split

  def checkpoints(self, stage: str) -> Path:
    return self.path / "checkpoints" / stage

  def best(self, stages: Sequence[str] = STAGES) -> Checkpoint:
    """Returns the run's best checkpoint among the training stages `stages`."""
    if not (best := self.find_best(stages)):
      raise UserError(
        f"{self.path} has no validated checkpoint yet. Finish its training."
      )
    return best

  def find_best(self, stages: Sequence[str] = STAGES) -> Checkpoint | None:
    """Returns the best checkpoint, or None if none has been validated yet.

    Raises if the best checkpoint is missing, or if any belongs to another run.
    """
    keeps, bests = self.description().keeps, []
    for stage in stages:
      self._checked_steps(stage)
      if best := self.saved(stage).best():
        bests.append(Checkpoint(stage, best[1], best[0]))
    if not bests:
      return None
    order = bests if keeps == "first_best" else bests[::-1]
    kept = order[0]
    if keeps != "last":
      kept = max(order, key=lambda checkpoint: checkpoint.validation_score or 0)
    folder = self.checkpoints(kept.stage)
    if kept.step not in Checkpoints(folder).steps():
      raise UserError(
        f"The run's best checkpoint, {folder / str(kept.step)}, is missing. Restore it "
        f"from a copy, or delete {folder} and train that stage again."
      )
    return kept

  def kept(self, stages: Sequence[str] = STAGES) -> list[Checkpoint]:
    """Lists the checkpoints that are still on disk, in training order."""
    rows = history.read(self.path)
    scores = {(x["stage"], x["step"]): x.get("validation_score") for x in rows}
    places = ((stage, step) for stage in stages for step in self._checked_steps(stage))
    return [Checkpoint(*place, scores.get(place)) for place in places]

  def _checked_steps(self, stage: str) -> list[int]:
    """Lists a stage's saved steps, and refuses any that another run saved."""
    seal, owners = self.description().seal, self.saved(stage).owners()
    for step, owner in owners.items():
      if seal and owner != seal.key:
        raise UserError(
          f"The checkpoint {self.checkpoints(stage) / str(step)} was trained with "
          "other words, data or settings than this run. Move it back to its workdir."
        )
    return sorted(owners)

  def choose(self, name: str | None) -> Checkpoint:
    """Finds the checkpoint named `STAGE[:best|last|STEP]`, `last`, or `best`."""
    stage, _, which = (name or "best").partition(":")
    stages: Sequence[str] = [stage]
    if stage in ("best", "last") and not which:
      stages, which = STAGES, stage
    else:
      check_choice("The checkpoint's stage", stage, STAGES)
    if which in ("", "best"):
      if stages is STAGES:
        return self.best()
      matches = [x for x in [self.find_best(stages)] if x]
    else:
      matches = [x for x in self.kept(stages) if which in ("last", str(x.step))]
    if not matches:
      kept = ", ".join(f"{x.stage}:{x.step}" for x in self.kept()) or "none"
      raise UserError(f"{self.path} has no checkpoint {name!r}. It keeps: {kept}.")
    return matches[-1]

  def checksum(self, checkpoint: Checkpoint) -> int:
    return self.saved(checkpoint.stage).checksum(checkpoint.step)

  def params(self, checkpoint: Checkpoint) -> Params:
    return self.saved(checkpoint.stage).params(checkpoint.step)
