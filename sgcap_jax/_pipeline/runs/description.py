"""A run's `data.json`, which says what data and settings its weights belong to."""

import dataclasses
import json
from collections.abc import Mapping

from etils.epath import Path

from sgcap_jax._errors import UserError
from sgcap_jax._pipeline.config import configs
from sgcap_jax._runtime import storage
from sgcap_jax.data._store import digests
from sgcap_jax.data._store.digests import Fingerprint

FORMAT_VERSION = 3  # of a workdir


def check_format(version: int, folder: Path) -> None:
  if version > FORMAT_VERSION:
    raise UserError(f"{folder} was written by a newer sgcap_jax. Upgrade to read it.")


@dataclasses.dataclass(frozen=True)
class Seal:
  """The settings and file checksums that a run's weights were trained with.

  It catches accidents, such as an edited vocabulary. It is not a signature: the `trust`
  module is what makes a stranger's run safe to open.
  """

  settings: dict[str, object]
  files: dict[str, str]  # checksums by file name

  @property
  def key(self) -> str:
    """A hash of the settings and checksums. Each checkpoint of the run stores it."""
    return digests.of_value([self.settings, self.files])

  def check_settings(self, now: Mapping[str, object], file: Path) -> None:
    # Keys that later releases added are ignored, but a new model argument is an edit.
    sealed = configs.with_renamed_keys(self.settings)
    now = {k: x for k, x in now.items() if k in sealed or k.startswith("model.")}
    configs.require_same(
      sealed,
      json.loads(json.dumps(now)),  # The stored values have passed through JSON too.
      f"{file} is not what the weights beside it were trained with",
      "Undo the edit in that file. Flags change settings for one command.",
    )

  def check_files(self, hashes: Mapping[str, str], folder: Path) -> None:
    for name, digest in hashes.items():
      if digest != self.files.get(name):
        raise UserError(
          f"{folder / name} is not what the weights beside it were trained with: it "
          "was edited, or is another run's. Restore it from a copy."
        )


@dataclasses.dataclass(frozen=True)
class Description:
  """A run's metadata, as saved in its `data.json`.

  Attributes:
    fingerprints: the settings and input hashes of each kind of prepared data.
    seal: the run's settings and file checksums; None in the oldest workdirs.
    keeps: how the final checkpoint is chosen: `last`; `best` on validation, with ties
      going to the later; or, in the oldest workdirs, `first_best`.
    code: the hashes of the user's custom code, by config key.
    edits: the changes to that code that the user accepted while the run trained.
  """

  fingerprints: dict[str, Fingerprint]
  seal: Seal | None = None
  keeps: str = "first_best"
  code: dict[str, str] = dataclasses.field(default_factory=dict)
  edits: list[str] = dataclasses.field(default_factory=list)

  @classmethod
  def read(cls, file: Path) -> "Description":
    with storage.parsing_json(file) as data:
      check_format(data.pop("format_version"), file.parent)
      fingerprints = {
        name: Fingerprint(**fingerprint)
        for name, fingerprint in data.pop("recipes").items()
      }
      if not fingerprints:
        raise KeyError("recipes")
      seal = data.get("seal") and Seal(**data["seal"])
      return cls(**data | {"fingerprints": fingerprints, "seal": seal})

  def write(self, file: Path) -> None:
    data = {"format_version": FORMAT_VERSION} | dataclasses.asdict(self)
    data["recipes"] = data.pop("fingerprints")
    storage.write_json(file, data, indent=None)

  def data_changes(self, fingerprints: Mapping[str, Fingerprint]) -> list[str]:
    """Describes how new data differ from the run's training data.

    `fingerprints` holds the new data's settings and input hashes, by kind of data.
    """
    old, none = self.fingerprints, Fingerprint({}, {})
    was, now = old.get("captions"), fingerprints.get("captions")
    if was and now and was.settings.get("rules") != now.settings.get("rules"):
      # Two versions of sgcap_jax prepared the old and the new captions, and saved
      # different settings. So only the input files can be compared.
      files = Fingerprint({}, now.inputs).changes_since(Fingerprint({}, was.inputs))
      changes = [f"captions: {x}" for x in files or ["read by a later release's rules"]]
      return changes + self.data_changes({**fingerprints, "captions": was})
    return [
      f"{name}: {change}"
      for name in sorted({*old, *fingerprints})
      for change in fingerprints.get(name, none).changes_since(old.get(name, none))
    ]
