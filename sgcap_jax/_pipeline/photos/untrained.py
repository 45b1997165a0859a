"""Captions and parses photographs with the pretrained networks alone, without a run."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np

from sgcap_jax._pipeline.config import configs
from sgcap_jax._pipeline.config.sections import CaptionerSettings
from sgcap_jax._pipeline.model import TrainedModel
from sgcap_jax._pipeline.photos.captioner import Describer, Request, Written
from sgcap_jax._pipeline.prepare import resolve
from sgcap_jax._pipeline.runs.lexicon import Lexicon, frequencies
from sgcap_jax._pipeline.sources import stated_graphs
from sgcap_jax._pipeline.sources.owl_boxes import boxes_from_record
from sgcap_jax._pipeline.sources.perception import Perceived, Perception, Resized
from sgcap_jax._pytrees import Params
from sgcap_jax._runtime import storage
from sgcap_jax.data._graphs import graphs
from sgcap_jax.data._store import digests
from sgcap_jax.metrics import DocumentFrequencies


@dataclasses.dataclass(frozen=True, eq=False)
class _Captioned(Perceived):
  """What was found in a photograph, with the caption that its graph was made of."""

  written: Written


class _StatedPerception(Perception):
  """Finds a photograph's regions, captions it, and makes a graph of that caption.

  Args:
    settings: the captioner's.
    write: captions photographs, given their regions.
  """

  def __init__(
    self,
    settings: CaptionerSettings,
    write: Callable[[Sequence[Perceived]], list[Written]],
  ) -> None:
    super().__init__(settings.sources, cache_dir=storage.cache_dir())
    self._write, self._queries = write, dict[str, np.ndarray]()
    self._writing = dict(settings.model), vars(settings.decode), settings.train.dtype
    self.steps.append(self.boxes)
    for source in self.steps:
      source.check()

  @functools.cached_property
  def _key(self) -> str:
    threshold = self.settings.detector.threshold
    return digests.of_value([super()._key, self._writing, threshold])

  def extract(self, images: Sequence[Resized]) -> list[Perceived]:
    records = self._records(images)
    photos = self._perceived(images, records)
    captions = self._write(photos)
    texts = [written.texts[0] for written in captions]
    nouns = {noun for text in texts for noun in stated_graphs.nouns(text)}
    if new := sorted(nouns - self._queries.keys()):
      self._queries |= dict(zip(new, self.boxes.queries(new), strict=True))
    described: list[Perceived] = []
    for seen, written, record in zip(
      photos, captions, records[self.boxes], strict=True
    ):
      graph = stated_graphs.stated_graph(
        written.texts[0],
        boxes_from_record(record),
        self._queries.__getitem__,
        self.settings.detector.threshold,
      )
      graph = graphs.keep_best(graph, *self.settings.graphs.limits)
      described.append(_Captioned(seen.size, graph, seen.regions, self._key, written))
    return described


@dataclasses.dataclass(frozen=True)
class _UntrainedModel(TrainedModel):
  """The pretrained captioner without an adapter. It has no folder."""

  @functools.cached_property
  def lexicon(self) -> Lexicon:
    return Lexicon.empty()

  def params(self) -> Params:
    return {}

  def frequencies(self) -> DocumentFrequencies:
    return frequencies([], self.lexicon.words)

  @property
  def obeys_graphs(self) -> bool:
    return True


class UntrainedDescriber(Describer):
  """Captions photographs with the pretrained captioner as it was published."""

  def __init__(self, settings: configs.Settings) -> None:
    super().__init__(_UntrainedModel(None, resolve.without_a_run(settings)))  # type: ignore[arg-type]

  def _perception(self) -> Perception:
    def write(photos: Sequence[Perceived]) -> list[Written]:
      requests, index = [Request(x) for x in photos], np.zeros(len(photos), int)
      return self._write(requests, None, self.seed, index)

    return _StatedPerception(self.model.settings, write)

  def _write(
    self, requests: Sequence[Request], count: int | None, seed: int, index: np.ndarray
  ) -> list[Written]:
    """Reuses the captions that the graphs were made of, for a plain request."""
    first, is_sampled = requests[0], self.model.settings.decode.method == "sample"
    is_plain = not (count or is_sampled or first.is_edited) and first.focus is None
    earlier = [x.seen.written for x in requests if isinstance(x.seen, _Captioned)]
    if is_plain and len(earlier) == len(requests):
      return earlier
    return super()._write(requests, count, seed, index)
