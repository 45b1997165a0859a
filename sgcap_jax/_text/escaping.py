"""Escapes control characters, so that users' text reaches a terminal as text alone."""

import json

_JOINERS = "\u200c\u200d"  # These invisible joiners are part of some words.


def escaped(text: str) -> str:
  """Spells control characters as JSON does, except for line feeds."""
  return "".join(
    x if x.isprintable() or x in _JOINERS or x == "\n" else json.dumps(x)[1:-1]
    for x in text
  )
