"""Keeps a log of the flaws in users' files, and of what was done about each."""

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
  """An error whose message already says how to skip bad records."""


@dataclasses.dataclass
class DataIssues:
  """Counts the known flaws in data, and raises for bad records or skips them.

  Attributes:
    skips: the user's `data.skip_bad`; None where there is no such option.
    handled: for each known kind of flaw, its `count` and its `first` few places.
    skipped: for each skipped record, its `image_id`, if it has one, and `why`.
  """

  skips: bool | None = None
  handled: dict[str, _Count] = dataclasses.field(default_factory=dict)
  skipped: list[dict[str, Any]] = dataclasses.field(default_factory=list)

  def note(self, what: str, where: str) -> None:
    """Counts one flaw of the kind `what`, which the reader has dealt with."""
    kind = self.handled.setdefault(what, {"count": 0, "first": []})
    kind["count"] += 1
    if len(kind["first"]) < _EXAMPLES and where not in kind["first"]:
      kind["first"].append(where)

  def refuse(self, why: str, image_id: str | None = None) -> None:
    """Raises an error for a bad record, or logs it if bad records are skipped."""
    if not self.skips:
      raise self.error(why)
    self.skip(why, image_id)

  def skip(self, why: str, image_id: str | None) -> None:
    self.skipped.append({"image_id": image_id, "why": why})

  @contextlib.contextmanager
  def record(self, image_id: str | None = None) -> Iterator[None]:
    """Treats a UserError in the block as one bad record, and not as a bad file."""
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
    """Gives the counts for a summary, and lists every skipped record in a file."""
    skipped: dict[str, Any] = {"count": len(self.skipped)}
    if self.skipped:
      path = data_dir / "sgcap_skipped" / f"{digests.of_value(self.skipped)}.json"
      if hosts.is_leader() and not path.exists():
        storage.write_json(path, self.skipped)
      first = [record["why"] for record in self.skipped[:_SKIPPED_SHOWN]]
      skipped |= {"first": first, "listed_in": str(path)}
    return {"handled": self.handled, "skipped": skipped}

  def log(self, data_dir: Path | None = None) -> None:
    """Logs the counts. Given a `data_dir`, lists the skipped records in a file."""
    for what, kind in self.handled.items():
      _log.info("%d %s (first: %s).", kind["count"], what, kind["first"][0])
    if self.skipped and data_dir is None:
      first = " ".join(record["why"] for record in self.skipped[:_EXAMPLES])
      _log.warning("Skipped %d records. The first: %s", len(self.skipped), first)
    elif self.skipped and data_dir is not None:
      path = self.report(data_dir)["skipped"]["listed_in"]
      _log.warning("Skipped %d records, which %s lists.", len(self.skipped), path)

  def error(self, why: str) -> UserError:
    """Makes an error that says how to skip bad records, or which was skipped first."""
    if self.skips is False:
      why += " To leave out bad records and list them: --config.data.skip_bad=True."
    elif self.skipped:
      why += f" The first record that was skipped: {self.skipped[0]['why']}"
    return _RefusedError(why)
