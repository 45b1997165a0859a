"""Tells whether the files of a stored run belong together.

This catches slips, such as an edited vocabulary. It is no signature: `trust` is what
makes a stranger's run safe to open.
"""

import dataclasses
from collections.abc import Mapping

from etils.epath import Path

from sgcap_jax._errors import UserError
from sgcap_jax._pipeline.config import migrations
from sgcap_jax.data._store import digests


@dataclasses.dataclass(frozen=True)
class Seal:
  """What a run's weights were trained with."""

  settings: dict[str, object]
  files: dict[str, str]  # the hash of each one's contents, by name

  @property
  def key(self) -> str:
    """Each checkpoint is saved with it."""
    return digests.of_value([self.settings, self.files])

  def check_settings(self, now: Mapping[str, object], file: Path) -> None:
    # A later release may have more keys, but a model's own arguments are all listed.
    sealed = migrations.renamed(self.settings)
    keys = [*sealed, *(key for key in now if key.startswith("model."))]
    if edits := [
      f"{key} was {sealed.get(key)!r} and is {now.get(key)!r}"
      for key in dict.fromkeys(keys)
      if digests.of_value(sealed.get(key)) != digests.of_value(now.get(key))
    ]:
      raise UserError(
        f"{file} is not what the weights beside it were trained with: "
        f"{'; '.join(edits)}. Put that back. Flags change settings for one command."
      )

  def check_files(self, hashes: Mapping[str, str], folder: Path) -> None:
    for name, found in hashes.items():
      if found != self.files.get(name):
        raise UserError(
          f"{folder / name} is not what the weights beside it were trained with: it "
          "was edited, or is another run's. Restore it from a copy."
        )

  def check_owners(self, owners: Mapping[int, str | None], folder: Path) -> None:
    for step, owner in owners.items():
      if owner != self.key:
        raise UserError(
          f"The checkpoint {folder / str(step)} was trained with other words, data or "
          "settings than this run has. Move it back to its own workdir."
        )
