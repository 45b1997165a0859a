"""The annotated graphs of a parser's config: read, split and numbered."""

import functools
import logging
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from etils.epath import Path
from ml_collections import ConfigDict

from sgcap_jax._errors import UserError, some
from sgcap_jax._pipeline.parsing import holding_out
from sgcap_jax._pipeline.parsing.cached_maps import CachedMaps
from sgcap_jax._pipeline.prepare.vision.backbone import digest_of_files
from sgcap_jax._runtime import hosts
from sgcap_jax.data._batches.graph_batching import GraphBatches
from sgcap_jax.data._captions.splits import hashed_fraction
from sgcap_jax.data._datasets import scenes
from sgcap_jax.data._graphs import annotations
from sgcap_jax.data._graphs.formats import gqa
from sgcap_jax.data._images import photo_files
from sgcap_jax.data._images.photos import PixelRules
from sgcap_jax.data._io.issues import DataIssues
from sgcap_jax.data._records import AnnotatedImage, Annotations
from sgcap_jax.data._store import builders, digests
from sgcap_jax.data._store.digests import Fingerprint

_log = logging.getLogger(__name__)


class _Contents(NamedTuple):
  splits: dict[str, list[AnnotatedImage]]
  annotated: dict[str, int]  # relations of each split, whatever their labels
  classes: list[str]
  predicates: list[str]
  left_out: dict[str, int]  # images, by the reason


class Corpus:
  """A parser's graphs, read lazily: a finished parser needs only the `fingerprints`.

  Args:
    data: that section of a parser's config.
    regions: likewise; None if the parser reads no pixels.
    held_out: marks, as `holding_out` has them, of images that may only be tested on.
    key: the config key that names the root, for messages.
    vocabulary: a finished parser's classes and predicates.
    seen: for a split to be scored, the marks of what a finished parser has seen.
  """

  def __init__(
    self,
    data: ConfigDict,
    regions: ConfigDict | None,
    held_out: Collection[str] = (),
    key: str = "data.root",
    vocabulary: tuple[list[str], list[str]] | None = None,
    seen: Mapping[str, Collection[str]] | None = None,
  ) -> None:
    self._data, self._regions, self.held_out = data, regions, held_out
    self._vocabulary, self._seen = vocabulary, seen or {}
    self._pixel_rules = PixelRules.of(data)
    self.reads_pixels = regions is not None
    self._data_dir = builders.data_dir(data.dir)
    if data.source == "scenes":
      self._root = scenes.write(self._data_dir, data.scenes, data.split_seed)
    elif data.root:
      self._root = Path(data.root)
    else:
      raise UserError(f"Set {key} to a folder with one of:\n{annotations.CHOICES}")
    self._source, self._issues = (
      annotations.find(self._root, key),
      DataIssues(data.skip_bad),
    )
    self._files = self._source.paths()
    if data.photos and not Path(data.photos).is_dir():
      raise UserError(f"data.photos is {data.photos}, which is no folder.")

  @functools.cached_property
  def fingerprints(self) -> dict[str, Fingerprint]:
    files = self._source.by_name()
    hashes = digests.of_files(list(files.values()), self._data_dir)
    inputs = dict(zip(files, hashes, strict=True))
    fingerprints = {
      "graphs": Fingerprint(
        {"held out": digests.of_value(sorted(self.held_out))}, inputs
      )
    }
    if self._regions is not None:
      weights = digest_of_files(self._regions.backbone, self._data_dir)
      hashes = digests.of_many(list(self._photos.values()), self._data_dir)
      inputs = {f"image {i}": h for i, h in zip(self._photos, hashes, strict=True)}
      fingerprints["photos"] = Fingerprint({"regions.backbone": weights}, inputs)
    hosts.check_same(
      {name: r.key for name, r in fingerprints.items()}, "a parser's data"
    )
    return fingerprints

  @functools.cached_property
  def _annotations(self) -> Annotations:
    return annotations.read(self._source, self._issues)

  @functools.cached_property
  def _located(self) -> dict[str, Path]:
    images, data = self._annotations.images, self._data
    issues = self._issues if self.reads_pixels else DataIssues(skips=True)
    coco = Path(data.photos) if data.photos else None
    return annotations.locate_photos(images, self._root, coco, issues)

  @functools.cached_property
  def _marks(self) -> holding_out.Marks:
    images = list(self._annotations.images)
    return holding_out.of_annotated(images, self._located, self._data_dir)

  @functools.cached_property
  def _photos(self) -> dict[str, Path]:
    found = self._located
    if self._issues.skips:
      found = photo_files.readable(found, self._data_dir, self._issues)
    if not found:
      raise UserError(
        f"This parser reads pixels, but no graph in {self._root} has a photograph "
        "there, or one of COCO's by its coco_id. Add them, set data.photos to COCO's "
        "folder, or use the parser's preset `labels`, which needs none."
      )
    return found

  @functools.cached_property
  def _contents(self) -> _Contents:
    data, read = self._data, self._annotations
    left_out: dict[str, int] = {}

    def keep(
      images: list[AnnotatedImage], why: str, test: Callable[[AnnotatedImage], object]
    ) -> list[AnnotatedImage]:
      kept = list(filter(test, images))
      left_out[why] = left_out.get(why, 0) + len(images) - len(kept)
      return kept

    def lacks(marks: Collection[str]) -> Callable[[AnnotatedImage], bool]:
      known = set(marks)
      return lambda x: not known or known.isdisjoint(self._marks[x.image_id])

    # Split before looking for photographs, so that all parsers share their splits.
    images = keep(list(read.images), "without relations", lambda x: x.graph.predicates)
    photos = holding_out.photos(self._marks)
    if data.fold and any(image.split for image in images):
      raise UserError(f"data.fold is {data.fold}, but {self._root} has its own splits.")
    splits = annotations.split(
      images, data.split_seed, data.val_fraction, data.test_fraction, photos, data.fold
    )
    for name, images in splits.items():
      if name != "test":
        images = keep(images, "held out", lacks(self.held_out))
      if name in self._seen:
        images = keep(images, "trained on", lacks(self._seen[name]))
      if self.reads_pixels:
        images = keep(
          images, "without photographs", lambda x: x.image_id in self._photos
        )
      if data.max_images:
        images.sort(key=lambda x: hashed_fraction(x.image_id, "sample"))
      splits[name] = images[: data.max_images]

    graphs = [image.graph for image in splits["train"]]
    classes, predicates = self._vocabulary or (read.classes, read.predicates)
    classes = classes or annotations.commonest(
      (label for graph in graphs for label in graph.labels), data.max_classes
    )
    predicates = predicates or annotations.commonest(
      (name for graph in graphs for name in graph.predicates), data.max_predicates
    )
    known = set(classes), set(predicates)
    annotated = {name: _relations(images) for name, images in splits.items()}
    for name, images in splits.items():
      images = [annotations.restrict(image, *known) for image in images]
      splits[name] = keep(images, "with no known triple", lambda x: x.graph.predicates)
    counts = [f"{count:,} {why}" for why, count in left_out.items() if count]
    _log.info(
      "Graphs from %s; left out: %s.", some(self._files), some(counts) or "none"
    )
    self._issues.log(self._data_dir)
    if empty := [name for name in splits if not splits[name]]:
      raise UserError(
        f"{self._root} leaves the {some(empty)} split without graphs (left out: "
        f"{some(counts) or 'none'}). Add graphs, or raise data.val_fraction or "
        "data.test_fraction."
      )
    return _Contents(splits, annotated, classes, predicates, left_out)

  @property
  def vocabulary(self) -> tuple[list[str], list[str]]:
    """Classes and predicates."""
    return self._contents.classes, self._contents.predicates

  def is_split_by_ids_alone(self) -> bool:
    """Whether neither GQA's files nor copies of a photograph decide any split."""
    copies = list(holding_out.photos(self._marks).values())
    is_given = self._source.format == gqa.FORMAT.name and any(
      image.split for image in self._annotations.images
    )
    return not is_given and len(set(copies)) == len(copies)

  def coco_ids(self) -> list[str]:
    """The COCO ids of the images that training and validation see."""
    seen = (self._contents.splits[name] for name in ("train", "val"))
    return sorted({x.coco_id for images in seen for x in images if x.coco_id})

  def other_marks(self) -> list[str]:
    """The names of the same images, and the hashes of their photographs."""
    seen = (x for name in ("train", "val") for x in self._contents.splits[name])
    return sorted(
      {mark for x in seen for mark in self._marks[x.image_id] - {x.coco_id}}
    )

  def batches(self, split: str) -> GraphBatches:
    """A split, with photographs if the parser reads pixels."""
    if self._regions is None:
      return self.graph_batches(split)
    photos = {i: self._photos[other] for i, other in self._shown(split).items()}
    images, size = self._contents.splits[split], self._regions.image_size
    return GraphBatches(images, *self.vocabulary, photos, size, self._pixel_rules)

  def graph_batches(self, split: str) -> GraphBatches:
    """A split without its photographs."""
    return GraphBatches(self._contents.splits[split], *self.vocabulary, None, 0)

  def inputs(self, split: str) -> GraphBatches | CachedMaps:
    """A split as a run reads it: with `regions.cache`, maps in place of pixels."""
    if self._regions is None or not self._regions.cache:
      return self.batches(split)
    photos, regions = self.fingerprints["photos"], self._regions
    key = digests.of_value([photos.settings, regions.image_size, self._pixel_rules])
    hashes = [photos.inputs[f"image {i}"] for i in self._shown(split).values()]
    folder = self._data_dir / "sgcap_maps" / key
    maps = CachedMaps(self.batches(split), hashes, folder)
    maps.complete(regions.backbone)
    return maps

  def _shown(self, split: str) -> dict[str, str]:
    """By image id, the id of the image whose photograph goes with its graph."""
    ids = [image.image_id for image in self._contents.splits[split]]
    if not self._data.shuffle_photos:
      return dict(zip(ids, ids, strict=True))
    ring = sorted(ids, key=lambda i: hashed_fraction(i, "shuffled photographs"))
    others = dict(zip(ring, [*ring[1:], ring[0]], strict=True))
    return {i: others[i] for i in ids}

  def summary(self) -> dict[str, Any]:
    counts = {
      name: {
        "images": len(xs),
        "relations": _relations(xs),
        "relations_with_other_labels": self._contents.annotated[name] - _relations(xs),
      }
      for name, xs in self._contents.splits.items()
    }
    classes, predicates = map(len, self.vocabulary)
    left_out = self._contents.left_out
    return counts | dict(classes=classes, predicates=predicates, left_out=left_out)

  def issues(self) -> dict[str, Any]:
    """The issues that have been met so far."""
    return self._issues.report(self._data_dir)


def _relations(images: list[AnnotatedImage]) -> int:
  return sum(len(image.graph.predicates) for image in images)
