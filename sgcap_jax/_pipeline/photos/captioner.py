"""Captions photographs with a trained model, without its training data."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, cast, overload

import jax
import numpy as np

from sgcap_jax._errors import UserError
from sgcap_jax._pipeline.config import schema
from sgcap_jax._pipeline.model import TrainedModel
from sgcap_jax._pipeline.photos import descriptions, edits
from sgcap_jax._pipeline.photos.descriptions import (
  Description,
  GivenGraph,
  RankedDescription,
)
from sgcap_jax._pipeline.search import METHODS
from sgcap_jax._pipeline.sources.perception import Given, Perceived, Perception, is_one
from sgcap_jax._pytrees import PyTree
from sgcap_jax._runtime.parallel import Parallel
from sgcap_jax._text.focus import FocusWords
from sgcap_jax._text.subwords import Subwords
from sgcap_jax._text.vocabulary import EOS, PAD
from sgcap_jax.data._batches import batching
from sgcap_jax.data._graphs import graphs
from sgcap_jax.data._records import Fields, Json, Triple
from sgcap_jax.structs import Batch

_MOST_SENTENCES = 32  # the most captions per photograph that are scored in one call
_MOST_PACKED = 256  # the same in tokens, which a pretrained captioner reads as one text
Focus = str | Sequence[str] | Mapping[str, Json]


class Request(NamedTuple):
  """What one caption is to be written from."""

  seen: Perceived  # with the user's graph, if one was given
  focus: np.ndarray | None = None  # word ids as `FocusWords` gives them, or tokens
  is_edited: bool = False  # whether the graph says something else than the photograph's
  is_forced: bool = True  # whether the search must say the focus


class Written(NamedTuple):
  """One photograph's captions, best first."""

  texts: list[str]
  log_probs: list[float]  # 0 unless a count of captions was asked for


class Describer:
  """Decodes and scores captions, given photographs' extracted regions and graphs."""

  def __init__(self, model: TrainedModel) -> None:
    self.model, self._sources = model, model.settings.sources
    self.seed = model.settings.seed
    self.perception = self._perception()
    self.vocabulary = model.vocabulary
    self._parallel = Parallel(devices=jax.local_devices())
    self._search = model.search(self._parallel)

  def _perception(self) -> Perception:
    return self.model.perception()

  def focus_ids(self, focus: Focus | None) -> np.ndarray | None:
    """Encodes `focus`, the phrase that a caption should be about, as word ids."""
    if focus is None:
      return None
    if not self.model.takes_focus:
      subject = "A member of this ensemble" if self.model.others else "This run"
      raise UserError(
        f"{subject} was not trained to take a focus. That needs English captions, "
        "train.focus above 0, and a model with `steer`, as configs/coco.py's have."
      )
    return self._encode_focus(descriptions.read_focus(focus))

  @functools.cached_property
  def _encode_focus(self) -> Callable[[Sequence[str]], np.ndarray]:
    if isinstance(self.vocabulary, Subwords):
      return self.vocabulary.focus
    return FocusWords(self.vocabulary).encode

  @property
  def reads_graphs(self) -> bool:
    return self._sources.uses_graphs or self.model.obeys_graphs

  def request(
    self, seen: Perceived, given: GivenGraph | None, focus: np.ndarray | None
  ) -> Request:
    """Combines a photograph with any graph and focus. Raises if they are unreadable.

    A model that was trained to obey is not shown the regions under an edited graph. If
    there is no focus, the edit becomes one, which the search does not force.
    """
    if given is None:
      return Request(seen, focus)
    if not self.reads_graphs:
      raise UserError(
        "This run was trained with graphs.source=none: it reads no graph."
      )
    graph = descriptions.read_graph(given, seen.size)
    if any(graph.attributes) and not self._sources.graphs.attributes:
      raise UserError("This run was trained without graphs.attributes: it reads none.")
    is_edit = bool(graph.labels) and not edits.says_the_same(graph, seen.graph)
    obeys = is_edit and self.model.obeys_graphs
    request = Request(dataclasses.replace(seen, graph=graph), focus, obeys)
    # Accept labels from the predicted graph too, even if they are out of vocabulary.
    known = {*self.model.lexicon.labels.words, *graphs.all_labels([seen.graph])}
    if self._sources.is_pretrained:  # It reads any label, as text.
      known = set(graphs.all_labels([graph]))
      if is_edit and not (obeys or self.model.settings.model.get("own_graph")):
        raise UserError(
          "This run would not read the graph: it was trained with train.graph_only=0 "
          "and without model.own_graph."
        )
    if obeys and self.model.takes_focus:
      subject, ids = self._first_sayable(edits.subjects(graph, seen.graph))
      if focus is None:
        request = request._replace(focus=ids, is_forced=False)
      said = f" {' '.join(subject)} "  # A focus needs only words that captions have.
      known |= {label for label in graphs.all_labels([graph]) if f" {label} " in said}
    descriptions.check_fits(graph, known, self._sources.graphs.limits)
    return request

  def _first_sayable(
    self, subjects: Iterable[Triple]
  ) -> tuple[Triple, np.ndarray | None]:
    """Returns the first of `subjects` that the model has the words for, and its ids."""
    for subject in subjects:
      with contextlib.suppress(UserError):
        return subject, self._encode_focus(subject)
    return (), None

  def describe(
    self, requests: Sequence[Request], count: int | None, seed: int, start: int | None
  ) -> list[Description]:
    """Captions a batch. With `count`, each photograph gets that many captions.

    Sampling is seeded by `seed` and each photograph's index, counted from `start`. If
    `start` is None, every index is 0, so results do not depend on the batching.
    """
    groups = collections.defaultdict(list)  # Each kind of request is its own program.
    for row, x in enumerate(requests):
      groups[
        None if x.focus is None else x.focus.shape, x.is_edited, x.is_forced
      ].append(row)
    described: dict[int, Description] = {}
    for rows in groups.values():
      index = np.zeros(len(rows), int) if start is None else start + np.array(rows)
      alike = self._describe([requests[row] for row in rows], count, seed, index)
      described |= dict(zip(rows, alike, strict=True))
    return [described[row] for row in range(len(requests))]

  def _describe(
    self, requests: Sequence[Request], count: int | None, seed: int, index: np.ndarray
  ) -> list[Description]:
    """Captions requests of one kind, whose focuses have one shape."""
    described: list[Description] = []
    captions = self._write(requests, count, seed, index)
    for (seen, *_), (texts, log_probs) in zip(requests, captions, strict=True):
      graph = descriptions.printed(seen.graph, seen.size, self.perception.has_boxes)
      graph["grounding"] = descriptions.grounded(
        texts[0], seen.graph, self.perception.grounder
      )
      spelled = [*map(self.model.spelled, texts)]
      best: Fields = dict(caption=texts[0], text=spelled[0], **graph)
      if count:
        keys, rows = (
          ("caption", "text", "log_prob"),
          zip(texts, spelled, log_probs, strict=True),
        )
        ranked = [dict(zip(keys, row, strict=True)) for row in rows]
        described.append(RankedDescription(**best, captions=ranked))
      else:
        described.append(Description(**best))
    return described

  def _write(
    self, requests: Sequence[Request], count: int | None, seed: int, index: np.ndarray
  ) -> list[Written]:
    """Decodes the captions of requests of one kind."""
    photos, first = [x.seen for x in requests], requests[0]
    batch, rows = self._batch(photos, index, first.is_edited)
    steering: Fields = {}
    if first.focus is not None:
      steering["focus"] = np.array([[requests[i].focus] for i in rows])
    if first.is_edited:
      steering["graph_only"] = np.ones(len(rows), bool)
    batch = dataclasses.replace(batch, **steering)
    search = self._search.captions(count or 1, seed, first.is_forced)
    tokens = np.concatenate(np.asarray(search(self._parallel.shard(batch))))
    if first.is_edited and not isinstance(self.vocabulary, Subwords):
      for row, photo in enumerate(photos):
        tokens[row] = edits.with_agreeing_articles(
          tokens[row], photo.graph, self.vocabulary
        )
    totals = np.zeros(tokens.shape[:2])
    if count:  # A caption that was cut short is scored with an end token.
      ends = np.where(np.isin(tokens[..., -1:], (EOS, PAD)), PAD, EOS).astype(np.int32)
      totals = self._score(batch, np.concatenate([tokens, ends], axis=-1)).sum(-1)
    is_ranked = METHODS[self.model.settings.decode.method].ranks
    self.model.warn_of_cuts(tokens[: len(photos)])
    written = []
    for captions, log_probs in zip(tokens[: len(photos)], totals, strict=False):
      order = np.argsort(
        np.arange(len(captions)) if is_ranked else -log_probs, kind="stable"
      )
      # A tiny vocabulary may give fewer than `count`.
      order = order[(captions[order, 0] != PAD) | (order == order[0])]
      if is_ranked:  # Mending an article may have made two captions the same.
        order = order[np.sort(np.unique(captions[order], axis=0, return_index=True)[1])]
      texts = self.vocabulary.decode(captions[order])
      written.append(Written(texts, log_probs[order].tolist()))
    return written

  def log_probs(
    self, photos: Sequence[Perceived], texts: Sequence[Sequence[str]]
  ) -> list[list[np.ndarray]]:
    """Returns the log-probability of each token of each caption in `texts`.

    `texts[i]` lists the captions of `photos[i]`. All the lists must be equally long.
    """
    batch, _ = self._batch(photos, np.arange(len(photos)))
    ids = [[[*self.vocabulary.encode(text), EOS] for text in image] for image in texts]
    longest = max((len(caption) for image in ids for caption in image), default=1)
    if longest > schema.MAX_TOKENS:
      raise UserError(
        f"A caption has {longest:,} tokens; the most is {schema.MAX_TOKENS:,}."
      )
    shape = (
      len(batch.index),
      _power_of_two(len(ids[0])),
      max(16, _power_of_two(longest)),
    )
    tokens = np.zeros(shape, np.int32)
    for row, captions in enumerate(ids):
      for slot, caption in enumerate(captions):
        tokens[row, slot, : len(caption)] = caption
    scores = self._score(batch, tokens)
    return [
      [scores[row, slot, : len(caption)] for slot, caption in enumerate(captions)]
      for row, captions in enumerate(ids)
    ]

  def _batch(
    self, photos: Sequence[Perceived], index: np.ndarray, is_edited: bool = False
  ) -> tuple[Batch, np.ndarray]:
    """Builds a batch, padded to a power of two per device to limit recompilation.

    It also returns which of `photos` is in each row.
    """
    devices = len(self._parallel.devices)
    size = devices * _power_of_two(-(-len(photos) // devices))
    rows = np.minimum(np.arange(size), len(photos) - 1)
    parts: Fields = dict(regions=None, graph=None, captions=None)
    if source := self.perception.regions:
      records = (photos[i].regions or {} for i in rows)
      parts["regions"] = batching.stack_regions(records, size, source.settings)
    if self._sources.uses_graphs or is_edited:
      vocabularies = self.vocabulary, self.model.lexicon.labels
      shown, limits = [photos[i].graph for i in rows], self._sources.graphs.limits
      stacked = batching.stack_graphs(shown, *vocabularies, limits, not is_edited)
      parts["graph"] = graphs.with_all_fields(stacked, self._sources.graphs.attributes)
    parts["index"] = index[rows].astype(np.int32)
    return Batch(**parts), rows

  def _score(self, batch: Batch, tokens: np.ndarray) -> np.ndarray:
    """Returns the log-probabilities of [B, K, T] tokens, a few captions at a time."""
    _, count, length = tokens.shape
    most = _MOST_PACKED // length if self._sources.is_pretrained else _MOST_SENTENCES
    slots = max(1, min(count, most))
    padded: PyTree = np.pad(tokens, [(0, 0), (0, -count % slots), (0, 0)])
    scores = []
    for start in range(0, count, slots):
      part = dataclasses.replace(batch, captions=padded[:, start : start + slots])
      scores.append(
        np.concatenate(np.asarray(self._search.log_probs(self._parallel.shard(part))))
      )
    return np.concatenate(scores, axis=1)[:, :count]


def _power_of_two(least: int) -> int:
  return 1 << max(least - 1, 0).bit_length()


class PhotoCaptioner:
  """A trained run that captions photographs. `inference.load` makes one.

  A photograph is a path, a file's `bytes`, a file that is open in binary, a Pillow
  image, a uint8 array ([H, W, 3] or [H, W]), or what `perceive` returned for one.

  Attributes:
    vocabulary: the words, or a pretrained model's sub-words, that it can write.

  Example:
    captioner = inference.load("run")
    print([result.caption for result in captioner(["photo.jpg", "photo.jpg"])])
    seen = captioner.perceive("photo.jpg")
    print(captioner(seen, count=3).captions)
    print(captioner.log_probs(seen, "a red circle").sum())
  """

  def __init__(self, describer: Describer, seed: int | None = None) -> None:
    self._describer, self._seed = describer, seed
    self._batches = describer.perception.batches
    self.vocabulary = describer.vocabulary

  @overload
  def perceive(self, photo: Given) -> Perceived: ...

  @overload
  def perceive(self, photo: list[Given] | tuple[Given, ...]) -> list[Perceived]: ...

  def perceive(self, photo: Given | Iterable[Given]) -> Perceived | list[Perceived]:
    """Extracts a photograph's regions and graph, for reuse across captioning calls."""
    seen = list(itertools.chain.from_iterable(self._batches(photo)))
    return seen[0] if is_one(photo) else seen

  @overload
  def __call__(
    self,
    photo: Given,
    *,
    count: int | None = None,
    seed: int | None = None,
    graph: GivenGraph | None = None,
    focus: Focus | None = None,
  ) -> Description: ...

  @overload
  def __call__(
    self,
    photo: list[Given] | tuple[Given, ...],
    *,
    count: int | None = None,
    seed: int | None = None,
    graph: GivenGraph | None = None,
    focus: Focus | None = None,
  ) -> list[Description]: ...

  def __call__(
    self,
    photo: Given | Iterable[Given],
    *,
    count: int | None = None,
    seed: int | None = None,
    graph: GivenGraph | None = None,
    focus: Focus | None = None,
  ) -> Description | list[Description]:
    """Describes a photograph. A list gives a list, and is decoded in batches.

    Args:
      photo: a photograph, or a list of them.
      count: asks for a `RankedDescription` with this many captions. The beam widens to
        hold them, and diverse beam search has a group for each.
      seed: the seed for `decode.method=sample`. By default, each call is random.
      graph: a graph to replace the predicted one: a `Description`, a `data.Graph`, a
        line of `--export_graphs`, or `objects` and `triples` as they are printed. An
        object may be its label, and a triple `"dog, on, sofa"`. If it differs from the
        photograph's own, a run with `train.graph_only` writes from it alone.
      focus: what the caption should be about: an object such as `"red car"`, a triple
        such as `"dog, on, sofa"`, or an entry of `objects` or `triples`.
    """
    if count is not None and count not in range(1, schema.MAX_LENGTH + 1):
      raise UserError(f"count is {count!r}, but must be from 1 to {schema.MAX_LENGTH}.")
    seed = next(x for x in (seed, self._seed, secrets.randbits(31)) if x is not None)
    describer, focus_ids = self._describer, self._describer.focus_ids(focus)
    described: list[Description] = []
    for batch in self._batches(photo):
      requests = [describer.request(seen, graph, focus_ids) for seen in batch]
      described += describer.describe(
        requests, count and int(count), seed, len(described)
      )
    return described[0] if is_one(photo) else described

  def log_probs(
    self, photo: Given | Sequence[Given], caption: str | Sequence[str]
  ) -> np.ndarray | list[np.ndarray]:
    """Returns the log-probability of each word of `caption`, and of the end token.

    Their sum is the caption's `log_prob`. An unknown word counts as `<unk>`. A
    pretrained captioner scores its sub-words, so case and punctuation count.
    A list of captions, of photographs, or of both (paired up) returns a list.
    """
    texts = [caption] if isinstance(caption, str) else list(caption)
    if is_one(photo):
      (scores,) = self._describer.log_probs(next(self._batches(photo)), [texts])
      return scores[0] if isinstance(caption, str) else scores
    photos = list(cast(Iterable[Given], photo))
    texts = texts * len(photos) if isinstance(caption, str) else texts
    if len(texts) != len(photos):
      raise UserError(f"There are {len(photos)} photographs and {len(texts)} captions.")
    rows: list[list[np.ndarray]] = []
    for batch in self._batches(photos):
      batch_texts = texts[len(rows) : len(rows) + len(batch)]
      rows += self._describer.log_probs(batch, [[text] for text in batch_texts])
    return [row[0] for row in rows]
