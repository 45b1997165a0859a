"""The terminal: logging, progress bars, and the handling of Ctrl-C and SIGTERM.

The `sgcap` command installs log and signal handlers. The Python API, as used in a
notebook, leaves the calling program's handlers in place.
"""

import contextlib
import functools
import json
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import TYPE_CHECKING

from sgcap_jax._errors import Stopped

if TYPE_CHECKING:
  import tqdm

_command: list[str] = []
_EXIT_SECONDS = 20  # After a signal, the process has this long to stop by itself.
_JOINERS = "\u200c\u200d"  # These invisible joiners are part of some words.


def command() -> list[str]:
  """Returns the running `sgcap` command line, or [] under the Python API."""
  return list(_command)


@contextlib.contextmanager
def owned(arguments: Sequence[str], is_quiet: bool) -> Iterator[None]:
  """Sets up logging to stderr for an `sgcap` command, and records its `arguments`."""
  log = logging.getLogger("sgcap_jax")
  before = log.handlers, log.propagate, log.level
  _command[:] = ["sgcap", *arguments]
  log.handlers, log.propagate = [_AboveProgressBars()], False
  log.setLevel(logging.ERROR if is_quiet else logging.INFO)
  _hide_orbax_tracebacks()
  try:
    yield
  finally:
    _command.clear()
    log.handlers, log.propagate, level = before
    log.setLevel(level)


@contextlib.contextmanager
def root_logger_kept() -> Iterator[None]:
  """Stops absl, which Orbax, Grain and TFDS log with, from configuring the root logger.

  absl does so only if the root logger has no handler, so one is added during the block.
  """
  handler = logging.StreamHandler()
  handler.setLevel(logging.WARNING)
  if not logging.root.handlers:
    logging.root.addHandler(handler)
  try:
    yield
  finally:
    logging.root.removeHandler(handler)


def progress_bar(
  name: str, total: int, unit: str, *, initial: int = 0, leave: bool = True
) -> "tqdm.tqdm":
  """Makes a tqdm bar, shown on host 0 if stderr is a terminal.

  With `leave`, the `sgcap` command also shows the bar when stderr is redirected.
  """
  import tqdm

  from sgcap_jax._runtime import hosts

  is_terminal = sys.stderr.isatty()
  return tqdm.tqdm(
    desc=name,
    total=total,
    unit=unit,
    initial=initial,
    leave=leave,
    smoothing=0.05,
    mininterval=0.5 if is_terminal else 10,
    disable=not (hosts.is_leader() and (is_terminal or (leave and _command))),
  )


class _AboveProgressBars(logging.Handler):
  def emit(self, record: logging.LogRecord) -> None:
    import tqdm

    tqdm.tqdm.write(escaped(self.format(record)), file=sys.stderr)


@functools.cache
def _hide_orbax_tracebacks() -> None:
  """Hides the traceback that Orbax prints for each array of a failed save.

  Orbax abandons the pending writes, which log errors when they end or are garbage
  collected. That may happen as the process exits, so the filters are never removed.
  """
  hook = sys.unraisablehook

  def unraisable(event: "sys.UnraisableHookArgs") -> None:
    if str(event.exc_value) != "Event loop is closed":
      hook(event)

  sys.unraisablehook = unraisable
  logging.getLogger("absl").addFilter(
    lambda record: not (record.exc_info and "orbax" in record.pathname)
  )
  # asyncio's message about a failed task names the file of its coroutine.
  logging.getLogger("asyncio").addFilter(
    lambda record: "/orbax/checkpoint/" not in record.getMessage()
  )


@contextlib.contextmanager
def stopping_on_signals() -> Iterator[None]:
  """Makes SIGTERM and Ctrl-C raise `Stopped`. Files are safe, as writes are atomic."""
  timers = []

  def stop(number: int, _: FrameType | None) -> None:
    # Python ignores an exception raised inside `__del__` or a garbage collector's hook,
    # so a timer ends the process if it is still running later.
    timers.append(timer := threading.Timer(_EXIT_SECONDS, os._exit, [128 + number]))
    timer.daemon = True
    timer.start()
    raise Stopped(number)

  try:
    with _handled_by(stop):
      yield
  finally:
    for timer in timers:
      timer.cancel()


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
  """Records SIGTERM and Ctrl-C in the yielded list. Only a second Ctrl-C raises.

  Outside the `sgcap` command, no handler is installed and the list stays empty.
  """
  received: list[int] = []

  def note(number: int, _: FrameType | None) -> None:
    if number == signal.SIGINT and number in received:
      raise Stopped(number)
    received.append(number)

  with _handled_by(note) if command() else contextlib.nullcontext():
    yield received


@contextlib.contextmanager
def _handled_by(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
  is_main = threading.current_thread() is threading.main_thread()
  numbers = (signal.SIGTERM, signal.SIGINT) if is_main else ()
  before = {number: signal.signal(number, handler) for number in numbers}
  try:
    yield
  finally:
    for number, old in before.items():
      signal.signal(number, old)


def escaped(text: str) -> str:
  """Escapes control characters, except newlines, so that text is safe to print."""
  return "".join(
    x if x.isprintable() or x in _JOINERS or x == "\n" else json.dumps(x)[1:-1]
    for x in text
  )
