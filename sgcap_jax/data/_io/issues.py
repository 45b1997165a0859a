"""Logs the problems found in users' data files, and how each was handled."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from typing import Any, TypedDict

from etils.epath import Path

from sgcap_jax._errors import UserError
from sgcap_jax._runtime import hosts, storage
from sgcap_jax.data._store import digests

_log = logging.getLogger(__name__)
_EXAMPLES, _SKIPPED_SHOWN = 3, 20


class _Count(TypedDict):
  count: int
  first: list[str]


class _RefusedError(UserError):
  """An error about a bad data entry, whose message already has advice on skipping."""


@dataclasses.dataclass
class DataIssues:
  """Counts the harmless flaws in data, and raises on bad entries or skips them.

  Attributes:
    skips: whether to skip bad entries (`data.skip_bad`); None if that is not offered.
    handled: for each kind of harmless flaw, its `count` and its `first` few locations.
    skipped: for each skipped entry, its `image_id`, if it has one, and `why`.
  """

  skips: bool | None = None
  handled: dict[str, _Count] = dataclasses.field(default_factory=dict)
  skipped: list[dict[str, Any]] = dataclasses.field(default_factory=list)

  def note(self, what: str, where: str) -> None:
    """Counts one harmless flaw, described by `what` and found at location `where`."""
    kind = self.handled.setdefault(what, {"count": 0, "first": []})
    kind["count"] += 1
    if len(kind["first"]) < _EXAMPLES and where not in kind["first"]:
      kind["first"].append(where)

  def refuse(self, why: str, image_id: str | None = None) -> None:
    """Rejects a bad data entry: raises `why`, or only logs it if `skips` is set."""
    if not self.skips:
      raise self.error(why)
    self.skip(why, image_id)

  def skip(self, why: str, image_id: str | None) -> None:
    self.skipped.append({"image_id": image_id, "why": why})

  @contextlib.contextmanager
  def record(self, image_id: str | None = None) -> Iterator[None]:
    """Wraps the reading of one data entry, so that a bad entry can be skipped.

    A `UserError` in the block is logged if `skips` is set, and is raised otherwise.
    """
    try:
      yield
    except _RefusedError:
      raise
    except UserError as error:
      self.refuse(str(error), image_id)

  def add(self, other: "DataIssues") -> None:
    self.skipped += other.skipped
    for what, kind in other.handled.items():
      total = self.handled.setdefault(what, {"count": 0, "first": []})
      total["count"] += kind["count"]
      total["first"] = [*total["first"], *kind["first"]][:_EXAMPLES]

  def report(self, data_dir: Path) -> dict[str, Any]:
    """Returns the counts of flaws, and saves the skipped entries under `data_dir`."""
    skipped: dict[str, Any] = {"count": len(self.skipped)}
    if self.skipped:
      path = data_dir / "sgcap_skipped" / f"{digests.of_value(self.skipped)}.json"
      if hosts.is_leader() and not path.exists():
        storage.write_json(path, self.skipped)
      first = [record["why"] for record in self.skipped[:_SKIPPED_SHOWN]]
      skipped |= {"first": first, "listed_in": str(path)}
    return {"handled": self.handled, "skipped": skipped}

  def log(self, data_dir: Path | None = None) -> None:
    """Logs the counts of flaws. Saves the skipped entries under `data_dir`, if set."""
    for what, kind in self.handled.items():
      _log.info("%d %s (first: %s).", kind["count"], what, kind["first"][0])
    if self.skipped and data_dir is None:
      first = " ".join(record["why"] for record in self.skipped[:_EXAMPLES])
      _log.warning("Skipped %d records. The first: %s", len(self.skipped), first)
    elif self.skipped and data_dir is not None:
      path = self.report(data_dir)["skipped"]["listed_in"]
      _log.warning("Skipped %d records, which %s lists.", len(self.skipped), path)

  def error(self, why: str) -> UserError:
    """Makes a `UserError` with the message `why`, extended with a hint.

    If skipping is off, the hint says how to skip bad entries. If entries were skipped,
    it says why the first one was.
    """
    if self.skips is False:
      why += " To leave out bad records and list them: --config.data.skip_bad=True."
    elif self.skipped:
      why += f" The first record that was skipped: {self.skipped[0]['why']}"
    return _RefusedError(why)
