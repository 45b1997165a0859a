"""Handles SIGTERM and Ctrl-C: stops at once, or waits until training has saved."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

from sgcap_jax._errors import Stopped
from sgcap_jax._runtime import terminal

_EXIT_SECONDS = 20


@contextlib.contextmanager
def stopping_at_once() -> Iterator[None]:
  """Makes SIGTERM and Ctrl-C raise `Stopped`. Files are safe, as writes are atomic."""
  timers = []

  def stop(number: int, _: FrameType | None) -> None:
    # Python drops an exception that lands in a finaliser or a collector's callback,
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
def deferred() -> Iterator[list[int]]:
  """Yields a list that collects SIGTERM and Ctrl-C. Only a second Ctrl-C raises.

  Under the Python API the list stays empty, since the program keeps its own handlers.
  """
  received: list[int] = []

  def note(number: int, _: FrameType | None) -> None:
    if number == signal.SIGINT and number in received:
      raise Stopped(number)
    received.append(number)

  with _handled_by(note) if terminal.command() else contextlib.nullcontext():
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
