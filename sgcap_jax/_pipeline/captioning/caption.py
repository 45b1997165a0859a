"""From photographs to their captions, with nothing but a workdir."""

import dataclasses
import functools
import secrets
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, overload

import jax
import numpy as np

from sgcap_jax._errors import UserError
from sgcap_jax._pipeline.captioning import given_graphs, parse
from sgcap_jax._pipeline.captioning.captioner import make_captioning
from sgcap_jax._pipeline.captioning.descriptions import Description, RankedDescription
from sgcap_jax._pipeline.captioning.given_focus import read_focus
from sgcap_jax._pipeline.captioning.given_graphs import GivenGraph
from sgcap_jax._pipeline.captioning.given_photos import Photo, is_one
from sgcap_jax._pipeline.captioning.search import METHODS, Search
from sgcap_jax._pipeline.config import configs, schema
from sgcap_jax._pipeline.config.sources import Sources
from sgcap_jax._pipeline.prepare.vision.perception import Resized
from sgcap_jax._pipeline.runs import frequencies
from sgcap_jax._pipeline.runs.workdir import Workdir
from sgcap_jax._runtime.parallel import Parallel
from sgcap_jax._text.focus import FocusWords
from sgcap_jax._text.vocabulary import EOS, PAD, Vocabulary
from sgcap_jax.data._batches import batching
from sgcap_jax.data._graphs import graphs
from sgcap_jax.data._records import Graph, Json
from sgcap_jax.structs import Batch

_MOST_SENTENCES = 32  # in a batch
Focus = str | Sequence[str] | Mapping[str, Json]


class PhotoCaptioner:
  """A trained run that captions photographs. `inference.load` makes one.

  A photograph is a path, a file's `bytes`, a file that is open in binary, a Pillow
  image, or a uint8 array: [H, W, 3] or [H, W].

  Attributes:
    vocabulary: its words.

  Example:
    captioner = inference.load("run")
    print([found.caption for found in captioner(["photo.jpg", "photo.jpg"])])
    print(captioner("photo.jpg", count=3).captions)
    print(captioner.log_probs("photo.jpg", "a red circle").sum())
  """

  def __init__(
    self,
    workdir: Workdir,
    settings: configs.Settings | None = None,
    checkpoint: str | None = None,
  ) -> None:
    config = configs.override(workdir.config(), settings := settings or {})
    if config.job != "captioning":
      raise UserError(
        f"{workdir.path} holds a parser, not a captioner. Train one on its graphs with "
        f"--config=configs/coco.py --config.graphs.parser={workdir.path}."
      )
    workdir.warn_of_edits(config)
    self._perception = parse.of_captioner(workdir, config, settings)
    self._parser = parse.PhotoParser(self._perception)
    sources, chosen = Sources.of(config), workdir.choose(checkpoint)
    self._sources = sources
    self._limits = sources.graphs.max_objects, sources.graphs.max_relations
    self._config_seed = config.seed
    self._seed = config.seed if "seed" in settings else None
    self._needs_ranking = not METHODS[config.decode.method].ranks
    lexicon, self._tokenizer = workdir.lexicon(), sources.tokenizer()
    self.vocabulary = Vocabulary(lexicon.words.words, self._tokenizer)
    self._labels, self._parallel = lexicon.labels, Parallel(devices=jax.local_devices())
    length = config.decode.max_length
    captioning = make_captioning(config.model, config.train, lexicon, length)
    self._takes_focus = bool(config.train.focus) and captioning.model.can_steer
    self._search = Search(
      captioning,
      workdir.params(chosen),
      len(self.vocabulary),
      config.decode,
      self._parallel,
      lambda: frequencies.load(workdir),
    )

  @overload
  def __call__(
    self,
    photo: Photo,
    *,
    count: int | None = None,
    seed: int | None = None,
    graph: GivenGraph | None = None,
    focus: Focus | None = None,
  ) -> Description: ...

  @overload
  def __call__(
    self,
    photo: list[Photo] | tuple[Photo, ...],
    *,
    count: int | None = None,
    seed: int | None = None,
    graph: GivenGraph | None = None,
    focus: Focus | None = None,
  ) -> list[Description]: ...

  def __call__(
    self,
    photo: Photo | Iterable[Photo],
    *,
    count: int | None = None,
    seed: int | None = None,
    graph: GivenGraph | None = None,
    focus: Focus | None = None,
  ) -> Description | list[Description]:
    """Describes a photograph. A list gives a list, and is decoded in batches.

    Args:
      photo: one, or several.
      count: gives a `RankedDescription` of so many. The beam widens to hold them, and
        diverse beam search has a group for each.
      seed: for `decode.method=sample`, which otherwise draws anew on each call.
      graph: read in place of each photograph's own: a `Description`, a `data.Graph`, a
        line of `--export_graphs`, or `objects` and `triples` as they are printed. An
        object may be its label, and a triple `"dog, on, sofa"`.
      focus: what the caption should be about: an object such as `"red car"`, a triple
        such as `"dog, on, sofa"`, or an entry of `objects` or `triples`.
    """
    if count is not None and count not in range(1, schema.MAX_LENGTH + 1):
      raise UserError(f"count is {count!r}, but must be from 1 to {schema.MAX_LENGTH}.")
    seed = next(x for x in (seed, self._seed, secrets.randbits(31)) if x is not None)
    ids = self._focus_ids(focus)
    found: list[Description] = []
    for loaded in self._parser._chunks(photo):
      options = count and int(count), seed, len(found), graph, ids
      found += self._describe(loaded, *options)
    return found[0] if is_one(photo) else found

  def log_probs(
    self, photo: Photo | Sequence[Photo], caption: str | Sequence[str]
  ) -> np.ndarray | list[np.ndarray]:
    """The log-probability of each token of a caption: its words, and then its end.

    Their sum is the caption's `log_prob`. A word that the run lacks counts as `<unk>`.
    Several captions, several photographs, or as many of each, give a list.
    """
    texts = [caption] if isinstance(caption, str) else list(caption)
    if is_one(photo):
      found = self._log_probs(self._batch([self._parser._load(photo)])[0], [texts])[0]  # type: ignore[arg-type]
      return found[0] if isinstance(caption, str) else found
    several: list[Photo] = list(photo)  # type: ignore[arg-type]
    texts = texts * len(several) if isinstance(caption, str) else texts
    if len(texts) != len(several):
      raise UserError(
        f"There are {len(several)} photographs and {len(texts)} captions."
      )
    rows: list[list[np.ndarray]] = []
    for loaded in self._parser._chunks(several):
      own = [[text] for text in texts[len(rows) :][: len(loaded)]]
      rows += self._log_probs(self._batch(loaded)[0], own)
    return [row[0] for row in rows]

  def _focus_ids(self, focus: Focus | None) -> np.ndarray | None:
    if focus is None:
      return None
    if not self._takes_focus:
      raise UserError(
        "This run was not trained to take a focus. That needs English captions, "
        "train.focus above 0, and a model with `steer`, as configs/coco.py's have."
      )
    return self._focus_words.encode(read_focus(focus))

  @functools.cached_property
  def _focus_words(self) -> FocusWords:
    return FocusWords(self.vocabulary)

  def _batch(
    self,
    loaded: Sequence[Resized],
    start: int | None = 0,
    edited: GivenGraph | None = None,
  ) -> tuple[Batch, list[Graph]]:
    """A batch with a power of two on each device, so that few sizes are compiled.

    Samples follow a photograph's position from `start`; with None, all draw alike.
    """
    networks, devices = self._perception, len(self._parallel.devices)
    size = devices * _power_of_two(-(-len(loaded) // devices))
    regions, found = networks.extract(loaded)
    if edited is not None:
      found = [self._read(edited, *x) for x in zip(loaded, found, strict=True)]
    rows = np.minimum(np.arange(size), len(loaded) - 1)
    parts: dict[str, Any] = dict(regions=None, graph=None, captions=None)
    if networks.regions and self._sources.uses_regions:
      records, settings = (regions[i] for i in rows), networks.regions.settings
      parts["regions"] = batching.stack_regions(records, size, settings)
    if self._sources.uses_graphs:
      encode, own = self._labels.encode, [found[i] for i in rows]
      parts["graph"] = graphs.stack(own, encode, encode, *self._limits, True)
    parts["index"] = (0 * rows if start is None else start + rows).astype(np.int32)
    return Batch(**parts), found

  def _read(self, edited: GivenGraph, photo: Resized, own: Graph) -> Graph:
    """A label of the photograph's `own` graph is taken, however rare it is."""
    if not self._sources.uses_graphs:
      raise UserError(
        "This run was trained with graphs.source=none: it reads no graph."
      )
    graph = given_graphs.read(edited, photo.size)
    if any(graph.attributes) and not self._sources.graphs.attributes:
      raise UserError("This run was trained without graphs.attributes: it reads none.")
    known = {*self._labels.words, *graphs.all_labels([own])}
    given_graphs.check_fits(graph, known, self._limits)
    return graph

  def _describe(
    self,
    loaded: Sequence[Resized],
    count: int | None,
    seed: int,
    start: int | None = 0,
    edited: GivenGraph | None = None,
    focus: np.ndarray | None = None,
  ) -> list[Description]:
    batch, found = self._batch(loaded, start, edited)
    if focus is not None:
      of_each = np.broadcast_to(focus, (len(batch.index), 1, *focus.shape))
      batch = dataclasses.replace(batch, focus=of_each)  # type: ignore[arg-type]
    search = self._search.captions(count or 1, seed)
    tokens = np.concatenate(np.asarray(search(self._parallel.shard(batch))))
    totals = np.zeros(tokens.shape[:2])
    if count:  # A caption that was cut short gets its end, as in `log_probs`.
      ends = np.where(np.isin(tokens[..., -1:], (EOS, PAD)), PAD, EOS).astype(np.int32)
      totals = self._score(batch, np.concatenate([tokens, ends], axis=-1)).sum(-1)
    described: list[Description] = []
    for photo, graph, rows, sums in zip(loaded, found, tokens, totals, strict=False):
      order = (
        np.argsort(-sums, kind="stable") if self._needs_ranking else range(len(rows))
      )
      captions = [
        {"caption": self.vocabulary.decode(rows[i]), "log_prob": float(sums[i])}
        for i in order
        if rows[i, 0] != PAD  # Where a small vocabulary has no more to say.
      ]
      best = self.vocabulary.decode(rows[order[0]])
      parts = self._parser._printed(graph, photo)
      described.append(
        RankedDescription(best, **parts, captions=captions)
        if count
        else Description(best, **parts)
      )
    return described

  def _log_probs(
    self, batch: Batch, texts: Sequence[Sequence[str]]
  ) -> list[list[np.ndarray]]:
    """For as many captions of each of a batch's first images."""
    ids = [[[*self.vocabulary.encode(text), EOS] for text in own] for own in texts]
    longest = max((len(x) for own in ids for x in own), default=1)
    if longest > schema.MAX_LENGTH:
      raise UserError(
        f"A caption has {longest:,} tokens; the most is {schema.MAX_LENGTH}."
      )
    found: list[list[np.ndarray]] = [[] for _ in ids]
    slots = min(_power_of_two(len(ids[0])), _MOST_SENTENCES)
    for start in range(0, len(ids[0]), slots):
      shape = len(batch.index), slots, max(16, _power_of_two(longest))
      tokens, parts = np.zeros(shape, np.int32), [own[start:][:slots] for own in ids]
      for rows, part in zip(tokens, parts, strict=False):
        for row, own in zip(rows, part, strict=False):
          row[: len(own)] = own
      for kept, rows, part in zip(
        found, self._score(batch, tokens), parts, strict=False
      ):
        kept += [row[: len(own)] for row, own in zip(rows, part, strict=False)]
    return found

  def _score(self, batch: Batch, tokens: np.ndarray) -> np.ndarray:
    given = self._parallel.shard(dataclasses.replace(batch, captions=tokens))  # type: ignore[arg-type]
    return np.concatenate(np.asarray(self._search.log_probs(given)))


def _power_of_two(least: int) -> int:
  return 1 << max(least - 1, 0).bit_length()
