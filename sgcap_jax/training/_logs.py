"""Logs training to `metrics.jsonl`, TensorBoard, a progress bar and XProf."""

import collections
import contextlib
import json
import logging
import math
import pathlib
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from etils.epath import Path

from sgcap_jax._errors import UserError
from sgcap_jax._pytrees import PyTree
from sgcap_jax._runtime import history, hosts, storage, terminal

_log = logging.getLogger(__name__)
T = TypeVar("T")
_EVENTS = "events.out.tfevents."
_FLUSH_SECONDS = 60
_SKIPPED = 5  # A trace starts after this many steps, which compile and fill the queues.
_TRACED = 10  # A trace covers this many steps.
Speed = dict[str, float]  # `images_per_second` and `input_wait`, or empty
Metrics = dict[str, PyTree]  # scalars, on the device or not


class _Event(NamedTuple):
  step: int
  time: float
  name: str
  value: float


def _write_events(file: Path, events: Iterable[_Event]) -> None:
  """Writes a file for TensorBoard, whose library is slow to import."""
  from tensorboardX import record_writer, summary
  from tensorboardX.proto.event_pb2 import Event

  with storage.replacing(file) as scratch:
    records = record_writer.RecordWriter(str(scratch))
    records.write(Event(file_version="brain.Event:2").SerializeToString())
    for x in events:
      scalar = summary.scalar(x.name, x.value)
      event = Event(wall_time=x.time, step=x.step, summary=scalar)
      records.write(event.SerializeToString())
    records.close()


class Logs:
  """Logs a training stage's metrics asynchronously, so that no step waits for them.

  `gs://` cannot append, so each flush rewrites `metrics.jsonl` and adds a TensorBoard
  file. When training resumes from step `start`, old entries after it are dropped.
  """

  def __init__(self, workdir: Path, stage: str, start: int, steps: int) -> None:
    self._stage = stage
    self._writes = hosts.is_leader()
    self._path = workdir / history.FILE
    self.board = workdir / "tensorboard" / stage
    self._pending: collections.deque[tuple[int, Metrics, Speed]] = collections.deque()
    self._lines: dict[str, list[str]] = collections.defaultdict(list)  # by stage
    self._events: list[_Event] = []
    self._flushed = time.monotonic()
    if self._writes:
      self._read_up_to(start)
    self._bar = terminal.progress_bar(stage, steps, "step", initial=start)

  def advance(self) -> None:
    """Advances the progress bar, and logs the queued metrics that are ready."""
    self._bar.update()
    while self._pending and self._pending[0][1]["loss"].is_ready():
      self._record(*self._pending.popleft())
    if self._events and time.monotonic() - self._flushed > _FLUSH_SECONDS:
      self._write()

  def add(self, step: int, metrics: Metrics, speed: Speed) -> None:
    """Queues a step's metrics for writing.

    `speed` stays out of `metrics.jsonl`, so that the file is reproducible.
    """
    if self._writes:
      self._pending.append((step, metrics, speed))

  def flush(self) -> None:
    while self._pending:
      self._record(*self._pending.popleft())
    if self._writes:
      self._write()

  def close(self) -> None:
    self._bar.close()

  def check_finite(self, step: int, metrics: Metrics) -> dict[str, float]:
    """Fetches a step's metrics from the devices, and raises if any is not finite."""
    values = {name: float(value) for name, value in jax.device_get(metrics).items()}
    if not all(map(math.isfinite, values.values())):
      if self._writes:
        self._write()  # Keeps the log of the steps that led to the divergence.
      raise UserError(
        f"Training diverged by step {step} of {self._stage}: {values}. Nothing was "
        f"saved after that. Lower train.{self._stage}.learning_rate, in a new workdir."
      )
    return values

  def _record(self, step: int, metrics: Metrics, speed: Speed) -> None:
    values = self.check_finite(step, metrics)
    row = {"stage": self._stage, "step": step, **values}
    self._lines[self._stage].append(json.dumps(row))
    for name, value in (values | speed).items():
      self._events.append(_Event(step, time.time(), f"{self._stage}/{name}", value))
    shown: dict[str, str] = {
      name: f"{values[name]:.3f}" for name in ("loss", "reward") if name in values
    }
    if speed:
      shown["images/s"] = f"{speed['images_per_second']:,.0f}"
      shown["input wait"] = f"{speed['input_wait']:.0%}"
    self._bar.set_postfix(shown, refresh=False)

  def _write(self) -> None:
    with storage.replacing(self._path) as scratch:
      lines = (line for stage in self._lines.values() for line in stage)
      scratch.write_text("".join(f"{line}\n" for line in lines))
    if self._events:
      name = f"{_EVENTS}{self._events[0].step:010d}"
      _write_events(self.board / name, self._events)
    self._events, self._flushed = [], time.monotonic()

  def _read_up_to(self, step: int) -> None:
    """Loads the earlier logs, and drops what this stage logged after `step`."""
    for row in history.read(self._path.parent):
      if row["stage"] != self._stage or row["step"] <= step:
        self._lines[row["stage"]].append(json.dumps(row))
    for file in storage.children(self.board):
      first = file.name.removeprefix(_EVENTS)
      if first.isdecimal() and int(first) > step:
        file.unlink()


class Profiler:
  """Records an XProf trace of a few training steps on host 0, if `folder` is given.

  Training runs from step `start` to `stop`. The trace goes to `folder/plugins/profile`.
  """

  def __init__(self, folder: Path | None, start: int, stop: int) -> None:
    self._folder = folder if hosts.is_leader() else None
    self._first = max(start, min(start + _SKIPPED, stop - 1)) + 1
    self._scratch: pathlib.Path | None = None

  def before(self, step: int, state: PyTree) -> None:
    """Starts or ends the trace, if due. Call it before each step, with the state."""
    if self._folder and step in (self._first, self._first + _TRACED):
      jax.block_until_ready(state)
      if step > self._first:
        return self.close()
      self._scratch = pathlib.Path(tempfile.mkdtemp())  # The folder may be in gs://.
      options = jax.profiler.ProfileOptions()
      options.python_tracer_level = 0  # Tracing Python would starve the devices.
      jax.profiler.start_trace(self._scratch, profiler_options=options)

  def close(self) -> None:
    scratch, self._scratch = self._scratch, None
    if scratch and self._folder:
      jax.profiler.stop_trace()
      for file in scratch.rglob("*.xplane.pb"):
        with storage.replacing(self._folder / file.relative_to(scratch)) as copy:
          shutil.copyfile(file, copy)
      shutil.rmtree(scratch)
      _log.info("Wrote a trace. Open it with: xprof --logdir=%s", self._folder)


class Throughput:
  """Measures images per second, leaving out the first step, which compiles."""

  def __init__(
    self, batch_size: int, clock: Callable[[], float] = time.perf_counter
  ) -> None:
    self._batch_size = batch_size
    self._clock = clock
    self._images = 0
    self._waited = 0.0
    self._origin: float | None = None
    self._laps: dict[str, np.ndarray] = {}  # the totals at the last `lap` of each name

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

  def lap(self, name: str) -> Speed:
    """Returns the speed since the last call with this `name`, or {} if no step ran."""
    elapsed = 0.0 if self._origin is None else self._clock() - self._origin
    totals = np.array([self._images, elapsed, self._waited])
    images, seconds, waited = (totals - self._laps.get(name, 0)).tolist()
    self._laps[name] = totals
    if not images or seconds <= 0:
      return {}
    return {"images_per_second": images / seconds, "input_wait": waited / seconds}
