"""The runs whose weights a run was fine-tuned from, named without any local path."""

import re
from typing import NamedTuple

from etils.epath import Path

from sgcap_jax._errors import UserError
from sgcap_jax._pipeline.runs.exports import model_in
from sgcap_jax._pipeline.runs.workdir import ANCESTORS, Workdir
from sgcap_jax._runtime import storage

_IN_HUB_CACHE = re.compile(r".*/models--([^/]+?)--([^/]+)/snapshots/([0-9a-f]{40})")


class Ancestor(NamedTuple):
  """A run that another run descends from.

  Attributes:
    name: of its folder, or its `OWNER/MODEL` on Hugging Face. None stands for earlier
      runs that are known to exist, but whose names were never recorded.
    commit: on Hugging Face, if it came from there.
    source: its `data.source`. None if it could no longer be read, in which case its own
      ancestors are unknown too.
  """

  name: str | None
  commit: str | None = None
  source: str | None = None


def record(workdir: Workdir, parent: str | None) -> None:
  """Stores a new run's ancestors, since their folders may be gone when it is shared."""
  save(_from_parent(parent, {workdir.path}) if parent else [], workdir)


def save(ancestors: list[Ancestor], workdir: Workdir) -> None:
  if ancestors:
    storage.write_json(workdir.path / ANCESTORS, [x._asdict() for x in ancestors])
  else:
    (workdir.path / ANCESTORS).unlink(missing_ok=True)


def of(run: Workdir, visited: set[Path] | None = None) -> list[Ancestor]:
  """The run's parent, then its grandparent, and so on."""
  if (file := run.path / ANCESTORS).exists():
    with storage.parsing(file):
      return [Ancestor(**fields) for fields in storage.read_json(file)]
  # Earlier releases stored only the parent's path, and left even that out of an export.
  if parent := run.sources().parent:
    return _from_parent(parent, {run.path, *(visited or ())})
  trained_on = run.trained_on()
  return [Ancestor(None)] if trained_on and trained_on.ancestors else []


def _from_parent(folder: str, visited: set[Path]) -> list[Ancestor]:
  parent = model_in(folder)
  named = Ancestor(parent.path.name)
  if cached := _IN_HUB_CACHE.fullmatch(folder):
    named = Ancestor(f"{cached[1]}/{cached[2]}", cached[3])
  if parent.path in visited:  # Its folder now holds one of its descendants.
    return [named]
  try:
    return [named._replace(source=parent.sources().data.source), *of(parent, visited)]
  except UserError:
    return [named]
