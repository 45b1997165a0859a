"""The package's exceptions, and helpers that word them."""

import signal
from collections.abc import Collection


class UserError(ValueError):
  """A mistake in a file, flag or setting. The message names it and the remedy."""


class UnavailableError(RuntimeError):
  """A metric or the official tokeniser cannot run on this machine."""


class Stopped(KeyboardInterrupt):
  """By the signal whose number is its argument."""


def explain(error: BaseException) -> tuple[int, str | None]:
  """The exit status, and the message unless it is a fault that needs a traceback."""
  if isinstance(error, KeyboardInterrupt):
    number = error.args[0] if isinstance(error, Stopped) else signal.SIGINT
    return 128 + number, "Stopped."
  return 1, f"Error: {error}" if isinstance(error, UserError | OSError) else None


def check_choice(key: str, value: object, choices: Collection[str]) -> None:
  if value not in choices:
    raise UserError(f"{key} is {value!r}; choose one of: {', '.join(choices)}.")


def some(items: Collection[object], shown: int = 5) -> str:
  """Lists the first few items and counts the rest."""
  text = ", ".join(str(item) for item in list(items)[:shown])
  return text if len(items) <= shown else f"{text} and {len(items) - shown:,} more"
