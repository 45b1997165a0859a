"""Measures a stage's images a second, and the share of its time that input takes."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Reading:
  """The images, seconds and seconds of waiting for input since a stage started."""

  images: int = 0
  seconds: float = 0.0
  waited: float = 0.0

  def since(self, earlier: "Reading") -> dict[str, float]:
    """Returns the speed since an earlier reading; empty if no step was timed since."""
    images, seconds = self.images - earlier.images, self.seconds - earlier.seconds
    if not images or seconds <= 0:
      return {}
    waited = self.waited - earlier.waited
    return {"images_per_second": images / seconds, "input_wait": waited / seconds}


class Throughput:
  """Measures training's speed, from the end of the first step, which compiles."""

  def __init__(
    self, batch_size: int, clock: Callable[[], float] = time.perf_counter
  ) -> None:
    self._batch_size = batch_size
    self._clock = clock
    self._images = 0
    self._waited = 0.0
    self._origin: float | None = None

  def timed(self, batches: Iterable[T]) -> Iterator[T]:
    """Yields the batches, counting their images and the time spent waiting for each."""
    asked = None
    for batch in batches:
      if asked is not None:
        self._images += self._batch_size
        self._waited += self._clock() - asked
      yield batch
      asked = self._clock()
      self._origin = asked if self._origin is None else self._origin

  @contextlib.contextmanager
  def paused(self) -> Iterator[None]:
    """Stops the clock for a block, such as a validation."""
    start = self._clock()
    yield
    if self._origin is not None:
      self._origin += self._clock() - start

  def read(self) -> Reading:
    seconds = 0.0 if self._origin is None else self._clock() - self._origin
    return Reading(self._images, seconds, self._waited)
