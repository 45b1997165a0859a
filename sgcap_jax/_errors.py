"""The package's exceptions, and helpers that write their messages."""

import signal
from collections.abc import Collection


class UserError(ValueError):
  """A mistake in a file, flag or setting. The message names it and the remedy."""


class UnavailableError(RuntimeError):
  """A metric or COCO's official tokeniser cannot run on this machine."""


class Stopped(KeyboardInterrupt):
  """A signal stopped the program. The argument is the signal's number."""


def explain(error: BaseException) -> tuple[int, str | None]:
  """Returns an error's exit status and message, which is None if it is unexpected."""
  if isinstance(error, KeyboardInterrupt):
    number = error.args[0] if isinstance(error, Stopped) else signal.SIGINT
    return 128 + number, "Stopped."
  return 1, f"Error: {error}" if isinstance(error, UserError | OSError) else None


def check_choice(key: str, value: object, choices: Collection[str]) -> None:
  if value not in choices:
    raise UserError(f"{key} is {value!r}; choose one of: {', '.join(choices)}.")


def some(items: Collection[object], shown: int = 5) -> str:
  """Formats the first `shown` items and counts the rest: "a, b and 3 more"."""
  text = ", ".join(str(item) for item in list(items)[:shown])
  return text if len(items) <= shown else f"{text} and {len(items) - shown:,} more"
