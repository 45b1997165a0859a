"""Finds the collectives in the text of a compiled XLA program."""

import collections
import math
import re
from typing import Any

_KINDS = (
  "all-reduce|all-gather|all-to-all|reduce-scatter|collective-(?:permute|broadcast)"
)
# Of one that runs in the background, the end has the result's shape.
_COLLECTIVE = re.compile(rf" = (.*?) ({_KINDS})(?:-done)?\(")
_COMPUTATION = re.compile(r"^(?:ENTRY )?%([\w.-]+) [^\n]*\{\n(.*?)^\}", re.M | re.S)
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")


def of_program(text: str) -> list[dict[str, Any]]:
  """For each kind, in loops and out of them, their count and their results' bytes."""
  bodies = dict(_COMPUTATION.findall(text))
  if not bodies:
    raise ValueError("XLA's text has a layout that is not known here.")
  looped: set[str] = set()
  waiting = re.findall(r"\b(?:body|condition)=%([\w.-]+)", text)
  while waiting:
    if (name := waiting.pop()) in bodies and name not in looped:
      looped.add(name)
      waiting += re.findall(r"%([\w.-]+)", bodies[name])
  sizes = collections.defaultdict(list)
  for name, body in bodies.items():
    for shape, kind in _COLLECTIVE.findall(body):
      sizes[kind, name in looped].append(_bytes(shape))
  return [
    dict(kind=kind, in_loop=in_loop, count=len(each), bytes=sum(each))
    for (kind, in_loop), each in sizes.items()
  ]


def _bytes(shape: str) -> int:
  return sum(
    int(bits or 8) // 8 * math.prod(map(int, filter(None, sides.split(","))))
    for bits, sides in _ARRAY.findall(shape)
  )
