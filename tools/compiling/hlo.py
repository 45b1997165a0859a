"""Counts the collectives and kernel launches in the text of a compiled XLA program."""

import collections
import math
import re
from typing import TypedDict

_KINDS = (
  "all-reduce|all-gather|all-to-all|reduce-scatter|collective-(?:permute|broadcast)"
)
# Of one that runs in the background, the end has the result's shape.
_COLLECTIVE = re.compile(rf" = (.*?) ({_KINDS})(?:-done)?\(")
_COMPUTATION = re.compile(r"^(?:ENTRY )?%([\w.-]+) [^\n]*\{\n(.*?)^\}", re.M | re.S)
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%[\w.-]+ = .*? ([a-z][\w-]*)\((.*)$", re.M)
_FREE = ("parameter", "tuple", "get-tuple-element", "bitcast", "constant")
_GUESSED_TRIPS = 12  # of a loop whose length depends on the data: a caption's tokens


class Collective(TypedDict):
  kind: str
  in_loop: bool
  count: int
  bytes: int


class Launches(TypedDict):
  launches: int
  loops: int
  loops_of_unknown_length: int


def collectives(text: str) -> list[Collective]:
  """For each kind, in loops and out of them, their count and their results' bytes."""
  bodies = _computations(text)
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
    Collective(kind=kind, in_loop=in_loop, count=len(each), bytes=sum(each))
    for (kind, in_loop), each in sizes.items()
  ]


def launches(text: str) -> Launches:
  """Every scheduled instruction but parameters, tuples, bitcasts and constants.

  A loop's body counts once for each trip, and a conditional as its longest branch.
  """
  bodies, trips = _computations(text), []

  def count(name: str) -> int:
    total = 0
    for kind, rest in _INSTRUCTION.findall(bodies[name]):
      if kind == "while":
        known = re.search(r'"known_trip_count":\{"n":"(\d+)"', rest)
        trips.append(known and int(known[1]))
        inner = sum(map(count, re.findall(r"\b(?:body|condition)=%([\w.-]+)", rest)))
        total += inner * (int(known[1]) if known else _GUESSED_TRIPS)
      elif kind in ("call", "conditional"):
        named = (x for x in re.findall(r"%([\w.-]+)", rest) if x in bodies)
        total += max(map(count, named))
      elif kind not in _FREE:
        total += 1
    return total

  (entry,) = re.findall(r"^ENTRY %([\w.-]+)", text, re.M)
  return Launches(
    launches=count(entry), loops=len(trips), loops_of_unknown_length=trips.count(None)
  )


def _computations(text: str) -> dict[str, str]:
  if bodies := dict(_COMPUTATION.findall(text)):
    return bodies
  raise ValueError("XLA's text has a layout that is not known here.")


def _bytes(shape: str) -> int:
  return sum(
    int(bits or 8) // 8 * math.prod(map(int, filter(None, sides.split(","))))
    for bits, sides in _ARRAY.findall(shape)
  )
