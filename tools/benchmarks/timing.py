"""Times workloads in interleaved rounds."""

import dataclasses
import functools
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax

_LEAST_TURN = 1  # seconds; a quicker call is repeated
_WARMING_CALLS = 2  # after the one that compiles, while the heap grows


@dataclasses.dataclass
class Workload:
  """One call of something.

  Attributes:
    call: returns arrays to wait for.
    items: the images, or captions, of a call.
    describe: more to report, given what `call` returned. May have `gflop`.
    peer: makes the peer's call, and returns its seconds and result.
    compare: how far the two results agree.
    repeats: how often `call` does the work. Figures are for once.
  """

  call: Callable[[], Any]
  items: int
  describe: Callable[[Any], dict[str, Any]] = lambda result: {}
  peer: Callable[[], tuple[float, Any]] | None = None
  compare: Callable[[Any, Any], dict[str, Any]] = lambda ours, theirs: {}
  repeats: int = 1


def measure(
  workloads: Mapping[str, Workload], rounds: int
) -> dict[str, dict[str, Any]]:
  """Medians over rounds in which each workload, and then its peer, has a turn."""
  reports: dict[str, dict[str, Any]] = {}
  for name, work in workloads.items():
    print(f"Warming up {name}.", file=sys.stderr)
    first, result = _timed(work.call)
    reports[name] = {"first_s": first} | work.describe(result)
    for _ in range(_WARMING_CALLS):
      _timed(work.call)
    if work.peer:
      reports[name] |= work.compare(result, work.peer()[1])

  ours: dict[str, list[float]] = {name: [] for name in workloads}
  theirs: dict[str, list[float]] = {name: [] for name in workloads}
  for number in range(rounds):
    print(f"Round {number + 1} of {rounds}.", file=sys.stderr)
    for name, work in workloads.items():
      ours[name].append(_turn(functools.partial(_timed, work.call)) / work.repeats)
      if work.peer:
        theirs[name].append(_turn(work.peer))

  for name, report in reports.items():
    seconds = statistics.median(ours[name])
    report["compile_s"] = max(0, report.pop("first_s") - seconds)
    report |= {"ms": 1000 * seconds, "per_s": workloads[name].items / seconds}
    report["rounds_ms"] = [1000 * s for s in ours[name]]
    if theirs[name]:
      report["peer_ms"] = 1000 * statistics.median(theirs[name])
      report["peer_rounds_ms"] = [1000 * s for s in theirs[name]]
  return reports


def memory_mb(compiled: Any, *args: Any) -> float:
  """A compiled program's peak: its arguments, scratch space and results."""
  found = compiled.lower(*args).compile().memory_analysis()
  parts = (found.argument_size_in_bytes, found.temp_size_in_bytes)
  return (sum(parts) + found.output_size_in_bytes - found.alias_size_in_bytes) / 1e6


def _turn(timed: Callable[[], tuple[float, Any]]) -> float:
  calls = [timed()[0]]
  while sum(calls) < _LEAST_TURN:
    calls.append(timed()[0])
  return statistics.median(calls)


def _timed(call: Callable[[], Any]) -> tuple[float, Any]:
  start = time.perf_counter()
  result = jax.block_until_ready(call())
  return time.perf_counter() - start, result
