"""Estimates a run's remaining time and disk use, and checks for free space."""

import collections
import dataclasses
import functools
import logging
import math
import os
import pathlib
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from etils.epath import Path

from sgcap_jax._errors import UserError
from sgcap_jax._pipeline.config.sections import CaptionerSettings
from sgcap_jax._pipeline.runs.workdir import STAGES, Workdir
from sgcap_jax._pipeline.trial import Trial, zeros_like
from sgcap_jax._pytrees import Params
from sgcap_jax._runtime import hosts, storage
from sgcap_jax._runtime.checkpoints import Checkpoints
from sgcap_jax._runtime.parallel import Parallel
from sgcap_jax._text.vocabulary import NUM_SPECIAL
from sgcap_jax.data._records import Record
from sgcap_jax.training import Schedule

_log = logging.getLogger(__name__)
T = TypeVar("T")
_MINUTE, _HOUR, _DAY = 60, 3600, 86400
# Speed is measured over this many images (or steps) or this many seconds, whichever
# limit is reached first.
_TIMED_IMAGES, _SECONDS_OF_IMAGES = 256, 30
_TIMED_STEPS, _SECONDS_OF_STEPS = 20, 90
_QUICK_SHARE = 0.15  # A step's time is this quantile of the timed ones.
# The per-image costs of one self-critical sample, of validation and of one beam,
# relative to cross-entropy training on five captions. They were measured on a CPU.
_PER_SAMPLE, _VALIDATION, _PER_BEAM = 0.24, 0.5, 0.1
_SECOND_COMPILATION = 2  # the second stage's compile time, relative to the first's
_LONGEST_PERIOD = 2000  # the most steps over which an accelerator is timed
_SCORING_SECONDS = 60  # to compile decoding, and to start Java for the metrics
_KEPT_CHECKPOINTS = 3  # per stage: the two latest and the best
# Timing a training step costs a compilation, so it is done during feature extraction
# only if that has at least this many seconds left.
_SECONDS_TO_REHEARSE = 300
# The first of these steps compiles, and the next three may wait for fresh memory.
_REHEARSED_STEPS = 7


class Part(NamedTuple):
  """A remaining phase of a run, with its estimated time and disk use in `folder`."""

  name: str
  seconds: float | None  # None until it can be timed
  bytes: int = 0
  folder: Path | None = None


def check_disk(parts: Sequence[Part]) -> None:
  """Raises if any disk lacks the space that `parts` will write to it."""
  hosts.on_leader(lambda: _check_disk(parts))


def _check_disk(parts: Sequence[Part]) -> None:
  by_disk = collections.defaultdict(list)
  for part in parts:
    if part.bytes and part.folder and not storage.is_remote(part.folder):
      folder = pathlib.Path(part.folder)
      existing = next(x for x in (folder, *folder.parents) if x.exists())
      by_disk[os.stat(existing).st_dev].append((part, existing))
  for on_disk in by_disk.values():
    free = shutil.disk_usage(on_disk[0][1]).free
    if sum(part.bytes for part, _ in on_disk) > free:
      needs = (f"{size(x.bytes)} for {x.name} in {x.folder}" for x, _ in on_disk)
      raise UserError(
        f"This run needs {', '.join(needs)}, but that disk has only {size(free)} free. "
        "Free some space, put data.dir or --workdir on another disk, or lower "
        "data.max_images."
      )


def report(parts: Sequence[Part]) -> None:
  """Logs the estimated time and disk use of each phase of the run in `parts`.

  If a run on a CPU would take more than a day, it also suggests smaller configs.
  """
  timed = [part.seconds for part in parts if part.seconds is not None]
  rows = [*parts]
  if len(parts) > 1 and len(timed) == len(parts):
    rows.append(Part("in all", sum(timed), sum(part.bytes for part in parts)))
  lines = [
    f"  {row.name:<16}{duration(row.seconds):>14}"
    + (f"{size(row.bytes):>10} of disk" if row.bytes else "")
    for row in rows
  ]
  _log.info("At this speed, what is left will take about:\n%s", "\n".join(lines))
  if sum(timed) > _DAY and jax.default_backend() == "cpu":
    _log.warning(
      "This run would take %s on this CPU. configs/coco.py:small and "
      "configs/flickr.py:small are sized for a CPU, and take over the features that "
      "are stored by then. --config.data.max_images=6000 shortens every part.",
      duration(sum(timed)),
    )


def duration(seconds: float | None) -> str:
  if seconds is None:
    return "not yet timed"
  if seconds >= 2 * _DAY:
    return f"{seconds / _DAY:.1f} days"
  if seconds >= 2 * _HOUR:
    return f"{seconds / _HOUR:.1f} h"
  return (
    f"{seconds / _MINUTE:.0f} min" if seconds >= 2 * _MINUTE else f"{seconds:.0f} s"
  )


def size(count: int) -> str:
  return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.3g} MB"


class ImageTimer:
  """Times a stream of images, and calls `on_timed(seconds_each, images_done)` once."""

  def __init__(self, on_timed: Callable[[float, int], None]) -> None:
    self._on_timed: Callable[[float, int], None] | None = on_timed
    self._images, self._start = 0, 0.0

  def timed(self, records: Iterable[T]) -> Iterator[T]:
    """Yields `records`, timing all but the first, which includes compilation."""
    for record in records:
      self._start = self._start if self._images else time.monotonic()
      seconds, images = time.monotonic() - self._start, self._images
      self._images += 1
      if self._on_timed and (seconds > _SECONDS_OF_IMAGES or images == _TIMED_IMAGES):
        on_timed, self._on_timed = self._on_timed, None
        on_timed(seconds / images, self._images)
      yield record


class StepTimer:
  """Measures the usual time of a step, from a stage's first ones."""

  def __init__(self) -> None:
    self._ends: list[float] = []
    self._is_done = False

  def tick(self) -> float | None:
    """Marks the end of a step.

    Returns the seconds per step on the call that ends the timing, and None on every
    other call.
    """
    if self._is_done:
      return None
    self._ends.append(time.monotonic())
    steps, seconds = len(self._ends) - 1, self._ends[-1] - self._ends[0]
    if steps < _TIMED_STEPS and (steps < 3 or seconds < _SECONDS_OF_STEPS):
      return None
    self._is_done = True
    # Most of a large model's first steps wait for fresh memory, so a median is high.
    return float(np.quantile(np.diff(self._ends), _QUICK_SHARE))


class CycleTimer:
  """Measures an accelerator's mean step time over `period` steps, after a warm-up.

  Steps run asynchronously, so single steps cannot be timed. `period` should span one
  validation and one checkpoint, since those can take longer than a short epoch.
  """

  def __init__(self, period: int) -> None:
    self._period, self._steps, self._start = period, 0, 0.0

  def tick(self) -> float | None:
    """Marks the dispatch of a step.

    Returns the mean seconds per step on the call that ends the timing, and None on
    every other call.
    """
    self._steps += 1
    if self._steps == self._period + 1:
      self._start = time.monotonic()
    is_over = self._steps == 2 * self._period + 1
    return (time.monotonic() - self._start) / self._period if is_over else None


class TrainingForecast:
  """Estimates the time and disk space that a captioner's training and scoring need.

  Args:
    settings: the run's settings.
    workdir: the run's folder.
    parallel: the run's devices.
    captions: by split, each image's captions as tokens joined by spaces.
  """

  def __init__(
    self,
    settings: CaptionerSettings,
    workdir: Workdir,
    parallel: Parallel,
    captions: Mapping[str, Sequence[Sequence[str]]],
  ) -> None:
    self._settings, self._workdir, self._parallel = settings, workdir, parallel
    self._captions, self._train = captions, settings.train
    self._epoch = math.ceil(len(captions["train"]) / settings.train.batch_size)
    self._on_cpu = parallel.platform == "cpu"
    self._timers = {
      name: StepTimer() if self._on_cpu else CycleTimer(self._period(name))
      for name in STAGES
    }
    self._began, self._seconds_to_start = time.monotonic(), 0.0
    self._checkpoint_bytes = 0
    self._rehearsed: float | None = None

  def later_parts(self, regions: Record | None, seconds_left: float) -> list[Part]:
    """Estimates the time and disk use of the training and scoring that remain.

    On a CPU, it may first time a few training steps on made-up data.

    Args:
      regions: the `count` and `width` of an image's regions, if it has any.
      seconds_left: the wait before training can start.
    """
    count, width = (regions["count"], regions["width"]) if regions else (1, 1)
    trial = Trial(self._settings, self._vocabulary_size, count, width)
    params = jax.eval_shape(trial.captioning().init, jax.random.key(0), trial.batch)
    self.note_size(params)
    is_one_cpu = self._on_cpu and not self._parallel.spans_hosts
    if is_one_cpu and seconds_left >= _SECONDS_TO_REHEARSE and self._rehearsed is None:
      _log.info("Timing a few training steps, to tell what this run will cost.")
      self._rehearsed = self._rehearse(trial, zeros_like(params))
    saved = {x: Checkpoints(self._workdir.checkpoints(x)).steps() for x in STAGES}
    stage = STAGES[1] if saved[STAGES[1]] else STAGES[0]
    return self._parts(self._rehearsed, stage, max(saved[stage], default=0))

  def note_size(self, params: Params) -> None:
    """Estimates a checkpoint's size from the shapes of `params`."""
    moments = 2 if self._train.optimizer["name"].startswith("adam") else 1
    numbers = sum(math.prod(x.shape) for x in jax.tree.leaves(params))
    self._checkpoint_bytes = 4 * numbers * (1 + moments)

  def check_checkpoints_fit(self) -> None:
    check_disk(self._parts(None, STAGES[0], 0))

  def note_step(self, stage: str, step: int) -> None:
    """Logs the forecast once the first steps of a stage are timed."""
    self._seconds_to_start = self._seconds_to_start or time.monotonic() - self._began
    if (seconds := self._timers[stage].tick()) and hosts.is_leader():
      report(self._parts(seconds / self._step_cost(stage), stage, step))

  def _period(self, stage: str) -> int:
    steps = self._train.stages[stage].validate_every * self._epoch
    return max(1, min(math.ceil(steps), _LONGEST_PERIOD))

  def _step_cost(self, stage: str) -> float:
    """Estimates the time of a stage's step, in units of a cross-entropy step."""
    samples = self._train.stages[stage].task.get("samples")
    return _PER_SAMPLE * samples if stage == STAGES[1] and samples else 1

  def _parts(self, seconds: float | None, stage: str, step: int) -> list[Part]:
    """Estimates the time and disk use of each phase left after `step` of `stage`.

    `seconds` is the time of one cross-entropy step, or None if that is not known yet.
    """
    train = self._train
    batches = {split: len(x) / train.batch_size for split, x in self._captions.items()}
    parts = []
    for name in STAGES[STAGES.index(stage) :]:
      total = Schedule(train.stages[name].epochs, train.max_steps).steps(self._epoch)
      if (steps := total - (step if name == stage else 0)) <= 0:
        continue
      between_validations = train.stages[name].validate_every * self._epoch
      validations = math.ceil(steps / between_validations - 1e-6)
      work, compiling = steps * self._step_cost(name), 0.0
      if self._on_cpu:
        work += validations * _VALIDATION * batches["val"]
      elif name != stage:
        compiling = _SECOND_COMPILATION * self._seconds_to_start
      saves = validations + steps // train.checkpoint_every
      stored = len(Checkpoints(self._workdir.checkpoints(name)).steps())
      disk = max(0, min(saves, _KEPT_CHECKPOINTS - stored)) * self._checkpoint_bytes
      time_left = seconds and seconds * work + compiling
      parts.append(Part(name, time_left, disk, self._workdir.path))
    decode = self._settings.decode
    beams = 1 if decode.method in ("greedy", "sample") else decode.beam_size
    beams += decode.voters if decode.method == "consensus" else 0
    work = _PER_BEAM * beams * (batches["val"] + batches["test"])
    return [*parts, Part("scoring", seconds and seconds * work + _SCORING_SECONDS)]

  @functools.cached_property
  def _vocabulary_size(self) -> int:
    texts = (text for image in self._captions["train"] for text in image)
    counts = collections.Counter(word for text in texts for word in text.split())
    least = self._settings.sources.data.min_count
    return NUM_SPECIAL + max(1, sum(count >= least for count in counts.values()))

  def _rehearse(self, trial: Trial, params: Params) -> float:
    """Times a cross-entropy step on made-up captions that are as long as real ones."""
    images, size = self._captions["train"], self._train.batch_size
    slots = int(np.quantile([*map(len, images)], 0.99, method="higher"))
    captions = np.zeros((size, slots, trial.batch.captions.shape[-1]), np.int32)
    for row, position in enumerate(np.linspace(0, len(images) - 1, size)):
      for slot, text in enumerate(images[int(position)][:slots]):
        captions[row, slot, : len(text.split()) + 1] = NUM_SPECIAL
    batch = jax.tree.map(lambda x: np.repeat(x, size, axis=0), trial.batch)
    batch = dataclasses.replace(batch, captions=captions)
    states, seconds = trial.steps(self._parallel, trial.captioning(), params, batch), []
    for _ in range(_REHEARSED_STEPS):
      start = time.monotonic()
      jax.block_until_ready(next(states))
      seconds.append(time.monotonic() - start)
    return min(seconds)
