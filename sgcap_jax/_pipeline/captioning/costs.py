"""Projects the time and the disk of a captioner's training from one timed step."""

import collections
import dataclasses
import functools
import logging
import math
import time
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from sgcap_jax import _targets
from sgcap_jax._pipeline import forecast, programs, stages
from sgcap_jax._pipeline.config.sections import CaptionerSettings
from sgcap_jax._pipeline.forecast import Part
from sgcap_jax._pipeline.runs.networks import make_captioning
from sgcap_jax._pipeline.runs.workdir import STAGES, Workdir
from sgcap_jax._pytrees import Params
from sgcap_jax._runtime import hosts
from sgcap_jax._runtime.checkpoints import Checkpoints
from sgcap_jax._runtime.parallel import Parallel
from sgcap_jax._text import focus
from sgcap_jax._text.vocabulary import NUM_SPECIAL
from sgcap_jax.data._records import Record
from sgcap_jax.structs import Batch
from sgcap_jax.tasks import Captioning
from sgcap_jax.training import Schedule, TrainState

_log = logging.getLogger(__name__)
# The time for an image, as a share of a cross-entropy step's time for one with five
# captions. These are rounded from timings of the shipped models on a CPU.
_PER_SAMPLE, _VALIDATION, _PER_BEAM = 0.24, 0.5, 0.1
_SCORING_SECONDS = 60  # to compile the search, and to start Java
_KEPT_CHECKPOINTS = 3  # of a stage: the two latest and the best
_FEWEST_TO_REHEARSE = 2000  # photographs. With fewer, real steps follow soon enough.
_REHEARSED_STEPS = 4


class TrainingForecast(forecast.Forecast):
  """The forecast of a captioner's whole run.

  Args:
    settings: the run's.
    workdir: its folder.
    parallel: its devices.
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
    self._timers = collections.defaultdict[str, forecast.StepTimer](forecast.StepTimer)
    self._checkpoint_bytes = 0
    self._rehearsed: float | None = None

  def later_parts(self, regions: Record | None, images_left: int) -> list[Part]:
    """Before a long extraction on a CPU, it times a few steps on made-up features."""
    captioning, batch = self._stand_ins(regions)
    params = jax.eval_shape(captioning.init, jax.random.key(0), batch)
    self.note_size(params)
    is_alone = self._parallel.platform == "cpu" and not self._parallel.spans_hosts
    if is_alone and images_left >= _FEWEST_TO_REHEARSE and self._rehearsed is None:
      _log.info("Timing a few training steps, to tell what this run will cost.")
      self._rehearsed = self._rehearse(captioning, params, batch)
    saved = {x: Checkpoints(self._workdir.checkpoints(x)).steps() for x in STAGES}
    stage = STAGES[1] if saved[STAGES[1]] else STAGES[0]
    return self._parts(self._rehearsed, stage, max(saved[stage], default=0))

  def note_size(self, params: Params) -> None:
    """Takes the size of a checkpoint from the parameters, or from their shapes."""
    moments = 2 if self._train.optimizer["name"].startswith("adam") else 1
    numbers = sum(math.prod(x.shape) for x in jax.tree.leaves(params))
    self._checkpoint_bytes = 4 * numbers * (1 + moments)

  def check_checkpoints_fit(self) -> None:
    forecast.check_disk(self._parts(None, STAGES[0], 0))

  def note_step(self, stage: str, step: int) -> None:
    """Logs the forecast once the first steps of a stage are timed."""
    if (seconds := self._timers[stage].tick()) and hosts.is_leader():
      forecast.report(self._parts(seconds / self._step_cost(stage), stage, step))

  def _step_cost(self, stage: str) -> float:
    """The time of a stage's step, in steps of cross-entropy."""
    samples = self._train.stages[stage].task.get("samples")
    return _PER_SAMPLE * samples if stage == STAGES[1] and samples else 1

  def _parts(self, seconds: float | None, stage: str, step: int) -> list[Part]:
    """What follows a stage's `step`, if a cross-entropy step takes these seconds."""
    train = self._train
    batches = {split: len(x) / train.batch_size for split, x in self._captions.items()}
    parts = []
    for name in STAGES[STAGES.index(stage) :]:
      total = Schedule(train.stages[name].epochs, train.max_steps).steps(self._epoch)
      if (steps := total - (step if name == stage else 0)) <= 0:
        continue
      validations = math.ceil(
        steps / (train.stages[name].validate_every * self._epoch) - 1e-6
      )
      work = steps * self._step_cost(name) + validations * _VALIDATION * batches["val"]
      saves = validations + steps // train.checkpoint_every
      stored = len(Checkpoints(self._workdir.checkpoints(name)).steps())
      disk = max(0, min(saves, _KEPT_CHECKPOINTS - stored)) * self._checkpoint_bytes
      parts.append(Part(name, seconds and seconds * work, disk, self._workdir.path))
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

  def _stand_ins(self, regions: Record | None) -> tuple[Captioning, Batch]:
    """The model, and a made-up image with its shapes."""
    regions = regions or {"count": 1, "width": 1}
    lexicon, batch = programs.stand_ins(
      self._settings.sources, self._vocabulary_size, regions["width"], regions["count"]
    )
    return make_captioning(self._settings, lexicon), batch

  def _rehearse(self, captioning: Captioning, shapes: Params, image: Batch) -> float:
    """The seconds of a cross-entropy step. Its captions are as long as real ones."""
    train, parallel, name = self._train, self._parallel, STAGES[0]
    images = self._captions["train"]
    slots = int(np.quantile([*map(len, images)], 0.99, method="higher"))
    captions = np.zeros((train.batch_size, slots, image.captions.shape[-1]), np.int32)
    for row, position in enumerate(np.linspace(0, len(images) - 1, len(captions))):
      for slot, text in enumerate(images[int(position)][:slots]):
        captions[row, slot, : len(text.split()) + 1] = NUM_SPECIAL
    batch = jax.tree.map(lambda x: np.repeat(x, len(captions), axis=0), image)
    batch = dataclasses.replace(batch, captions=captions)
    if train.focus and captioning.model.can_steer:
      none = np.zeros((*captions.shape[:2], *focus.SHAPE), np.int32)
      batch = dataclasses.replace(batch, focus=none)

    offered = dict(captioning=captioning, references=[[[NUM_SPECIAL]]])
    task = _targets.build(train.stages[name].task, f"train.{name}.task", **offered)
    stage = stages.make_stage(train, name, task, len(images))
    update = stage.compile_update(
      parallel, self._epoch, train.accumulate, train.batch_size
    )
    params = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
    state = parallel.replicate(TrainState.create(params, stage.optimizer))
    constants = parallel.replicate((jax.random.key(0), task.constants))
    sharded, seconds = parallel.shard(batch, train.batch_size), []
    for _ in range(_REHEARSED_STEPS):  # The first compiles.
      start = time.monotonic()
      state, _ = jax.block_until_ready(update(state, constants, sharded))
      seconds.append(time.monotonic() - start)
    return min(seconds)
