"""The error that a user can mend, and helpers that word it."""

from collections.abc import Collection


class UserError(ValueError):
  """A mistake in a file, flag or setting. The message names it and the remedy."""


def check_choice(key: str, value: object, choices: Collection[str]) -> None:
  if value not in choices:
    raise UserError(f"{key} is {value!r}; choose one of: {', '.join(choices)}.")


def some(items: Collection[object], shown: int = 5) -> str:
  """Lists the first few items and counts the rest."""
  text = ", ".join(str(item) for item in list(items)[:shown])
  return text if len(items) <= shown else f"{text} and {len(items) - shown:,} more"
