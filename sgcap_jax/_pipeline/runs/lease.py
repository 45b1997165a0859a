"""Locks a workdir with a lease: a lock file that expires unless its job renews it."""

import contextlib
import logging
import os
import socket
import sys
import threading
import time
import uuid
from collections.abc import Iterator

from etils.epath import Path

from sgcap_jax._errors import UserError
from sgcap_jax._runtime import hosts, storage, terminal
from sgcap_jax.data._records import Record

_log = logging.getLogger(__name__)
FILE = "lease.json"
_RENEWALS = 6  # A lease is renewed this many times within its duration.
_SETTLE_SECONDS = 0.2  # A job waits this long to see if another overwrote its lease.
_LATEST = 1e15  # A lease file is corrupt if a time in it reaches this many seconds.
_lost: dict[Path, str] = {}  # a message for each workdir that another job took over


class _DamagedError(UserError):
  """The lease's file is damaged, or was not written by this package."""


@contextlib.contextmanager
def held(folder: Path, seconds: float, waits: bool = False) -> Iterator[None]:
  """Locks a workdir against other jobs. Process 0 holds the lock for all hosts.

  Args:
    folder: the workdir.
    seconds: how long the lock lasts unless it is renewed.
    waits: whether to wait, rather than raise, if another job holds the lock.
  """
  with contextlib.ExitStack() as stack:
    hosts.on_leader(lambda: stack.enter_context(_Lease(folder, seconds).held(waits)))
    yield
    check(folder)
    hosts.wait()


def check(folder: Path) -> None:
  """Raises if another job has taken over this job's lock on `folder`."""
  if message := _lost.pop(folder, None):
    raise UserError(message)


class _Lease:
  def __init__(self, folder: Path, seconds: float) -> None:
    self._path, self._seconds, self._job = folder / FILE, seconds, uuid.uuid4().hex

  @contextlib.contextmanager
  def held(self, waits: bool) -> Iterator[None]:
    above = () if storage.is_remote(self._path) else self._path.parents
    made = [folder for folder in above if not folder.exists()]
    _lost.pop(self._path.parent, None)
    self._take(waits)
    is_over = threading.Event()
    renewer = threading.Thread(target=self._renew, args=(is_over,), daemon=True)
    renewer.start()
    try:
      yield
    finally:
      is_over.set()
      renewer.join()
      with contextlib.suppress(OSError, ValueError):  # A leftover lease will expire.
        if not self._rival_unless_damaged():
          self._path.unlink()
        for folder in made:
          os.rmdir(folder)  # This fails unless the folder is empty.

  def _take(self, waits: bool) -> None:
    while True:
      rival = self._rival()
      if rival and self._is_alive(rival):
        if not waits:
          raise UserError(
            f"{self._path.parent} is in use by {_name(rival)}. Stop that job, or name "
            "another --workdir."
          )
        continue
      self._write()
      time.sleep(_SETTLE_SECONDS)
      if not self._rival():
        return

  def _rival(self) -> Record | None:
    """Returns the lease file's contents if another job wrote them, otherwise None."""
    try:
      lease = self._read()
    except UserError:
      if not self._path.exists():
        return None
      lease = self._read()  # Another job may have written it just now.
    return None if lease["job"] == self._job else lease

  def _rival_unless_damaged(self) -> Record | None:
    """Returns another job's lease, or None if there is none or the file is corrupt."""
    try:
      return self._rival()
    except _DamagedError:
      return None

  def _read(self) -> Record:
    try:
      if _is_lease(lease := storage.read_json(self._path)):
        return lease
    except UserError as error:
      if isinstance(error.__cause__, OSError):
        raise
    raise _DamagedError(
      f"{self._path} should say which job uses the folder, but is damaged or not ours. "
      "If no job is running there, delete it or move it away."
    )

  def _is_alive(self, rival: Record) -> bool:
    """Tells whether another job still runs, by waiting for it to renew its lease."""
    left = rival["seconds"] - max(0, time.time() - rival["renewed"])
    if left <= 0 or _has_exited(rival):
      return False
    _log.info("Waiting up to %.0f s to see if %s still runs.", left, _name(rival))
    deadline = time.monotonic() + left
    while time.monotonic() < deadline:
      time.sleep(min(1, self._seconds / _RENEWALS))
      if (now := self._rival()) != rival:
        return now is not None
    return False

  def _write(self) -> None:
    lease = dict(job=self._job, machine=_machine(), pid=os.getpid())
    storage.write_json(
      self._path, lease | dict(renewed=time.time(), seconds=self._seconds)
    )

  def _renew(self, is_over: threading.Event) -> None:
    while not is_over.wait(self._seconds / _RENEWALS):
      try:
        if rival := self._rival_unless_damaged():
          return self._give_up(rival)
        self._write()
      except Exception as error:  # Storage clients raise many kinds.
        _log.warning("The lease was not renewed, and is tried again. %s", error)

  def _give_up(self, rival: Record) -> None:
    """Stops this job, since the job `rival` has taken over its workdir.

    The `sgcap` command exits at once, since cleaning up could write to the workdir.
    Under the Python API, the next call of `check` raises.
    """
    message = (
      f"{self._path.parent} was taken over by {_name(rival)} while this job was "
      "silent, so this one stops."
    )
    if terminal.command():
      print(f"Error: {message}", file=sys.stderr, flush=True)
      os._exit(1)
    _lost[self._path.parent] = message


def _is_lease(content: object) -> bool:
  match content:
    case {
      "job": str(),
      "machine": [str(), _],
      "pid": int(pid),
      "renewed": int(renewed) | float(renewed),
      "seconds": int(seconds) | float(seconds),
    }:
      return 0 < pid < 2**31 and all(abs(x) < _LATEST for x in (renewed, seconds))
  return False


def _machine() -> list[str | int]:
  """Returns the host name and PID namespace, since containers may share a name."""
  namespace = "/proc/self/ns/pid"
  return [socket.gethostname(), os.path.exists(namespace) and os.stat(namespace).st_ino]


def _has_exited(lease: Record) -> bool:
  try:
    if lease["machine"] == _machine():
      os.kill(lease["pid"], 0)
  except OSError as error:
    return isinstance(error, ProcessLookupError)
  return False


def _name(lease: Record) -> str:
  return f"process {lease['pid']} on {lease['machine'][0]}"
