"""Records each command that trains in a workdir: its versions, timings and log."""

import contextlib
import datetime
import importlib.metadata
import logging
import platform
import shlex
import sys
import time
from collections.abc import Iterator, Sequence

import jax
from etils.epath import Path

from sgcap_jax._errors import UserError, explain
from sgcap_jax._runtime import hardware, hosts, storage, terminal
from sgcap_jax._runtime.terminal import escaped
from sgcap_jax.data._records import Record

_log = logging.getLogger(__name__)
_FOLDER, _PREFIX = "logs", "start-"
_SAVE_SECONDS = 60
_PACKAGES = (
  *("sgcap_jax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy"),
  *("tensorflow-datasets", "gensim", "pycocoevalcap", "ml-collections", "pillow"),
)
Start = Record


def read(workdir: Path) -> list[Start]:
  """Loads the metadata of each training command run in `workdir`, oldest first."""
  files = storage.children(workdir / _FOLDER)
  records = (x for x in files if x.name.startswith(_PREFIX) and x.suffix == ".json")
  return [*map(storage.read_json, records)]


class Journal(logging.Handler):
  """A log handler that saves a training command's log and metadata in the workdir.

  It writes `logs/start-TIME.json` and `.log` only once training takes a step, so a
  command that fails its checks, or has nothing left to do, leaves no files.
  """

  def __init__(
    self, workdir: Path, devices: Sequence[jax.Device], parent: str | None = None
  ) -> None:
    super().__init__()
    self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    now = datetime.datetime.now(datetime.UTC)
    self._stem = workdir / _FOLDER / f"{_PREFIX}{now:%Y%m%d-%H%M%S-%f}"
    self._lines: list[str] = []
    self._saved: float | None = None
    self._running: tuple[str, float] | None = None  # the timed part, and its start
    self._shown_from: int | None = None  # the lowest level passed to the root logger
    self._record: Start = {
      "started": now.isoformat(timespec="seconds"),
      "command": shlex.join(terminal.command() or sys.orig_argv),
      "versions": _versions(),
      "devices": hardware.describe(devices),
      "parent": parent,
      "seconds": {},
      "outcome": "unfinished",
    }

  @contextlib.contextmanager
  def kept(self) -> Iterator["Journal"]:
    """Records the block's log and outcome, without changing what the terminal shows."""
    log = logging.getLogger("sgcap_jax")
    level, propagates, effective = log.level, log.propagate, log.getEffectiveLevel()
    if hosts.is_leader():
      self._shown_from = effective if propagates else None
      log.setLevel(min(effective, logging.INFO))
      log.propagate = False
      log.addHandler(self)
    try:
      yield self
      self._record["outcome"] = "finished"
    except BaseException as error:
      self._record["outcome"] = explain(error)[1] or repr(error)
      raise
    finally:
      log.removeHandler(self)
      log.setLevel(level)
      log.propagate = propagates
      if self._saved is not None:
        self._save()

  @contextlib.contextmanager
  def timing(self, part: str) -> Iterator[None]:
    self._running = part, time.monotonic()
    try:
      yield
    finally:
      self._count_seconds()
      self._running = None

  def _count_seconds(self) -> None:
    if self._running:
      part, start = self._running
      self._record["seconds"][part] = round(time.monotonic() - start, 1)

  def note_step(self) -> None:
    is_due = self._saved is None or time.monotonic() - self._saved > _SAVE_SECONDS
    if is_due and hosts.is_leader():
      self._save()

  def emit(self, record: logging.LogRecord) -> None:
    self._lines.append(escaped(self.format(record)) + "\n")
    if self._shown_from is not None and record.levelno >= self._shown_from:
      logging.root.handle(record)

  def _save(self) -> None:
    self._saved = time.monotonic()
    self._count_seconds()  # A killed run then keeps the time that it had taken.
    try:
      storage.write_json(self._stem.with_suffix(".json"), self._record)
      storage.write_text(self._stem.with_suffix(".log"), "".join(self._lines))
    except UserError as error:
      _log.warning("The log was not saved. %s", error)


def _versions() -> dict[str, str]:
  versions = {"python": platform.python_version()}
  for name in _PACKAGES:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
      versions[name] = importlib.metadata.version(name)
  return versions
