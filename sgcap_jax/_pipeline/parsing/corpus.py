"""Reads, splits and batches the annotated graphs that a parser learns from."""

import dataclasses
import functools
import json
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np
import safetensors.numpy
from etils.epath import Path

from sgcap_jax._errors import UserError, some
from sgcap_jax._pipeline.config.sections import ParserDataSettings, ParserSettings
from sgcap_jax._pipeline.runs import image_hashes, networks
from sgcap_jax._pipeline.runs.parser import backbone_files_hash
from sgcap_jax._runtime import hosts, prefetching, storage
from sgcap_jax._runtime.prefetching import grain
from sgcap_jax.data._batches.batching import Batched, GraphBatches
from sgcap_jax.data._datasets import scenes
from sgcap_jax.data._graphs import annotations
from sgcap_jax.data._graphs.formats import genome_subsets
from sgcap_jax.data._images import photo_files
from sgcap_jax.data._io.issues import DataIssues
from sgcap_jax.data._records import AnnotatedImage, Annotations, Fields, Record
from sgcap_jax.data._store import builders, digests
from sgcap_jax.data._store.digests import Fingerprint, hashed_fraction
from sgcap_jax.structs import GraphBatch
from sgcap_jax.vision import _backbones
from sgcap_jax.vision._per_image import PerImage

_log = logging.getLogger(__name__)
_LOG_EVERY, _SAVED_AT_ONCE = 500, 50  # photographs


def feature_map(backbone: _backbones.Backbone, pixels: jax.Array) -> jax.Array:
  """Computes one image's [rows, columns, D] feature map from its [S, S, 3] pixels."""
  return backbone(pixels[None]).fine[0]


class CachedMaps(Batched[GraphBatch]):
  """A parser's batches, with cached backbone feature maps in place of pixels.

  Each map is a float16 file named by its photograph's hash, so runs with different
  splits can share it.

  Args:
    photos: the batches with pixels.
    hashes: the hash of each image's photograph.
    folder: the cache folder, which is specific to a backbone and an image size.
  """

  def __init__(self, photos: GraphBatches, hashes: Sequence[str], folder: Path) -> None:
    self._photos, self._folder = photos, folder
    self._names = [
      f"{digest}{'-upright' * photos.photo(position)[1]}.safetensors"
      for position, digest in enumerate(hashes)
    ]

  def __len__(self) -> int:
    return len(self._names)

  def complete(self, backbone: Callable[[], _backbones.Backbone]) -> None:
    """Computes and caches the missing feature maps, dividing them among the hosts."""
    positions = list({name: i for i, name in enumerate(self._names)}.values())
    self._compute(hosts.share(positions), backbone)
    hosts.wait()
    self._compute(positions, backbone)  # The hosts may not share a disk.
    hosts.wait()

  def _compute(
    self, positions: Sequence[int], backbone: Callable[[], _backbones.Backbone]
  ) -> None:
    files = self._folder.iterdir() if self._folder.exists() else ()
    present = {file.name for file in files}
    if not (missing := [i for i in positions if self._names[i] not in present]):
      return
    extract = PerImage(feature_map, backbone().convolutions())
    pixels = grain.MapDataset.source(missing).map(self._photos.pixels)
    maps = extract(prefetching.in_background(pixels, _SAVED_AT_ONCE))
    with ThreadPoolExecutor() as threads:  # Saving is mostly a wait for the disk.
      for done in range(0, len(missing), _SAVED_AT_ONCE):
        if done % _LOG_EVERY == 0:
          _log.info("Feature maps: %d of %d, in %s.", done, len(missing), self._folder)
        list(threads.map(self._save, missing[done : done + _SAVED_AT_ONCE], maps))

  def _save(self, position: int, features: np.ndarray) -> None:
    contents = safetensors.numpy.save({"map": features.astype(np.float16)})
    storage.write_bytes(self._folder / self._names[position], contents)

  def load(self, index: np.ndarray, epoch: np.ndarray | int = 0) -> GraphBatch:
    maps = [_read(self._folder / self._names[position]) for position in index]
    features: Fields = {"features": np.stack(maps, dtype=np.float32)}
    return dataclasses.replace(self._photos.load_graphs(index), **features)


def _read(file: Path) -> np.ndarray:
  try:
    return safetensors.numpy.load(file.read_bytes())["map"]
  except (OSError, KeyError, safetensors.SafetensorError) as error:
    raise UserError(
      f"The feature map {file} cannot be read. Delete it, and it is computed again."
    ) from error


class _Contents(NamedTuple):
  splits: dict[str, list[AnnotatedImage]]
  annotated: dict[str, int]  # relations per split, including out-of-vocabulary ones
  classes: list[str]
  predicates: list[str]
  left_out: dict[str, int]  # the number of dropped images, by reason


class GraphFiles:
  """The scene-graph annotation files in a parser's `data.root`, read on demand.

  `key` is the config key that error messages tell the user to set for the folder.
  """

  def __init__(self, data: ParserDataSettings, key: str = "data.root") -> None:
    self._data, self._data_dir = data, builders.data_dir(data.dir)
    if data.source == "scenes":
      self._root = scenes.write(self._data_dir, data.scenes, data.split_seed)
    elif data.root:
      self._root = Path(data.root)
    else:
      raise UserError(f"Set {key} to a folder with one of:\n{annotations.CHOICES}")
    self._files = annotations.find(self._root, key)
    self.name = str(self._root)
    self.is_gqa = self._files.format == genome_subsets.Gqa.name
    if data.photos and not Path(data.photos).is_dir():
      raise UserError(f"data.photos is {data.photos}, which is not a folder.")

  def hashes(self) -> dict[str, str]:
    files = self._files.by_name()
    hashes = digests.of_files(list(files.values()), self._data_dir)
    return dict(zip(files, hashes, strict=True))

  def read(self, issues: DataIssues) -> Annotations:
    return annotations.read(self._files, issues)

  def locate_photos(self, read: Annotations, issues: DataIssues) -> dict[str, Path]:
    coco = Path(self._data.photos) if self._data.photos else None
    return annotations.locate_photos(read.images, self._root, coco, issues)


@dataclasses.dataclass(frozen=True)
class GivenGraphs:
  """Annotated images that are passed in from Python, with their files by image id."""

  images: Sequence[AnnotatedImage]
  photos: Mapping[str, Path] = dataclasses.field(default_factory=dict)
  name = "the given images"
  is_gqa = False

  def hashes(self) -> dict[str, str]:
    fields = [dataclasses.asdict(image) for image in self.images]
    return {self.name: digests.of_value(json.dumps(fields, default=np.ndarray.tolist))}

  def read(self, issues: DataIssues) -> Annotations:
    return Annotations(self.images)

  def locate_photos(self, read: Annotations, issues: DataIssues) -> dict[str, Path]:
    return dict(self.photos)


class Corpus:
  """The annotated graphs that a parser is trained and tested on.

  They load lazily, since a trained parser needs only their hashes (`fingerprints`).

  Args:
    settings: the parser's settings.
    graphs: the annotations; by default, the files that `settings.data` names.
    held_out: the identifiers of images to exclude from training and validation.
    vocabulary: a trained parser's classes and predicates, to use instead of new ones.
    seen: for each split, the identifiers of images to drop from it, because the parser
      was trained on them.
  """

  def __init__(
    self,
    settings: ParserSettings,
    graphs: GraphFiles | GivenGraphs | None = None,
    held_out: Collection[str] = (),
    vocabulary: tuple[list[str], list[str]] | None = None,
    seen: Mapping[str, Collection[str]] | None = None,
  ) -> None:
    self.reads_pixels = networks.reads_pixels(settings)
    self._settings, self._data = settings, settings.data
    self._graphs, self.held_out = graphs or GraphFiles(settings.data), held_out
    self._vocabulary, self._seen = vocabulary, seen or {}
    self._data_dir = builders.data_dir(settings.data.dir)
    self._issues = DataIssues(settings.data.skip_bad)

  @functools.cached_property
  def fingerprints(self) -> dict[str, Fingerprint]:
    held_out = {"held out": digests.of_value(sorted(self.held_out))}
    fingerprints = {"graphs": Fingerprint(held_out, self._graphs.hashes())}
    if self.reads_pixels:
      key, name, _ = self._settings.network
      weights = backbone_files_hash(name, self._data_dir, key)
      hashes = digests.of_many(list(self._photos.values()), self._data_dir)
      inputs = {f"image {i}": h for i, h in zip(self._photos, hashes, strict=True)}
      fingerprints["photos"] = Fingerprint({key: weights}, inputs)
    keys = {name: fingerprint.key for name, fingerprint in fingerprints.items()}
    hosts.check_same(keys, "a parser's data")
    return fingerprints

  @functools.cached_property
  def _annotations(self) -> Annotations:
    return self._graphs.read(self._issues)

  @functools.cached_property
  def _located(self) -> dict[str, Path]:
    issues = self._issues if self.reads_pixels else DataIssues(skips=True)
    return self._graphs.locate_photos(self._annotations, issues)

  @functools.cached_property
  def _identifiers(self) -> image_hashes.Identifiers:
    images = self._annotations.images
    return image_hashes.identify_annotated(images, self._located, self._data_dir)

  @functools.cached_property
  def _photo_hashes(self) -> dict[str, str]:
    return {
      image_id: identifier
      for image_id, identifiers in self._identifiers.items()
      for identifier in identifiers
      if identifier.startswith(image_hashes.PHOTO)
    }

  @functools.cached_property
  def _photos(self) -> dict[str, Path]:
    photos = self._located
    if self._issues.skips:
      photos = photo_files.readable(photos, self._data_dir, self._issues)
    if not photos:
      raise UserError(
        f"This parser reads pixels, but no graph in {self._graphs.name} has a "
        "photograph there, or one of COCO's by its coco_id. Add them, set data.photos "
        "to COCO's folder, or use the parser's preset `labels`, which needs none."
      )
    return photos

  def _split(self, left_out: dict[str, int]) -> dict[str, list[AnnotatedImage]]:
    """Splits the usable images, and counts dropped ones by reason in `left_out`."""
    data, images = self._data, list(self._annotations.images)
    unrelated = {x.image_id for x in images if not x.graph.predicates}
    # Split before dropping images without photographs, so all parsers get one split.
    images = _leave_out(images, unrelated, "without relations", left_out)
    if data.fold and any(image.split for image in images):
      raise UserError(
        f"data.fold is {data.fold}, but {self._graphs.name} has its own splits."
      )
    fractions = data.val_fraction, data.test_fraction
    splits = annotations.split(
      images, data.split_seed, *fractions, self._photo_hashes, data.fold
    )
    for name, images in splits.items():
      if name != "test":
        held_out = image_hashes.shared(self._identifiers, self.held_out)
        images = _leave_out(images, held_out, "held out", left_out)
      if name in self._seen:
        seen = image_hashes.shared(self._identifiers, self._seen[name])
        images = _leave_out(images, seen, "trained on", left_out)
      if self.reads_pixels:
        missing = {x.image_id for x in images} - self._photos.keys()
        images = _leave_out(images, missing, "without photographs", left_out)
      if data.max_images:
        images.sort(key=lambda x: hashed_fraction(x.image_id, "sample"))
      splits[name] = images[: data.max_images]
    return splits

  @functools.cached_property
  def _contents(self) -> _Contents:
    data, read = self._data, self._annotations
    left_out: dict[str, int] = {}
    splits = self._split(left_out)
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
      emptied = {x.image_id for x in images if not x.graph.predicates}
      splits[name] = _leave_out(images, emptied, "with no known triple", left_out)
    reasons = some([f"{n:,} {why}" for why, n in left_out.items() if n]) or "none"
    _log.info("Graphs from %s; left out: %s.", self._graphs.name, reasons)
    self._issues.log(self._data_dir)
    if empty := [name for name in splits if not splits[name]]:
      raise UserError(
        f"{self._graphs.name} leaves the {some(empty)} split without graphs (left out: "
        f"{reasons}). Add graphs, or raise data.val_fraction or data.test_fraction."
      )
    return _Contents(splits, annotated, classes, predicates, left_out)

  @property
  def vocabulary(self) -> tuple[list[str], list[str]]:
    """The names of the classes and of the predicates."""
    return self._contents.classes, self._contents.predicates

  def is_split_by_ids_alone(self) -> bool:
    """Tells whether hashing the image ids alone would reproduce the split.

    It is False if GQA's files define the split, or if some photographs are duplicates.
    """
    copies = list(self._photo_hashes.values())
    is_given = self._graphs.is_gqa and any(x.split for x in self._annotations.images)
    return not is_given and len(set(copies)) == len(copies)

  def seen_images(self) -> tuple[list[str], list[str]]:
    """Returns the identifiers of the training and validation images, as two lists.

    The first has COCO ids. The second has the rest, such as the photographs' hashes.
    """
    images = [x for name in ("train", "val") for x in self._contents.splits[name]]
    others = {i for x in images for i in self._identifiers[x.image_id] - {x.coco_id}}
    return sorted({x.coco_id for x in images if x.coco_id}), sorted(others)

  def batches(self, split: str) -> GraphBatches:
    """Batches a split, with its photographs if the parser reads pixels."""
    if not self.reads_pixels:
      return self.graph_batches(split)
    photos = {i: self._photos[other] for i, other in self._shown(split).items()}
    images, size = self._contents.splits[split], self._settings.network.image_size
    return GraphBatches(images, *self.vocabulary, photos, size, self._data.pixel_rules)

  def graph_batches(self, split: str) -> GraphBatches:
    """Batches a split without its photographs."""
    return GraphBatches(self._contents.splits[split], *self.vocabulary, None, 0)

  def inputs(self, split: str) -> GraphBatches | CachedMaps:
    """Returns a split's batches for the model.

    If `regions.cache` is on, they hold cached feature maps in place of pixels.
    """
    if not self.reads_pixels or not self._settings.regions.cache:
      return self.batches(split)
    photos, side = self.fingerprints["photos"], self._settings.network.image_size
    key = digests.of_value([photos.settings, side, self._data.pixel_rules])
    hashes = [photos.inputs[f"image {i}"] for i in self._shown(split).values()]
    folder = self._data_dir / "sgcap_maps" / key
    maps = CachedMaps(self.batches(split), hashes, folder)
    maps.complete(functools.partial(networks.load_backbone, self._settings))
    return maps

  def _shown(self, split: str) -> dict[str, str]:
    """Maps each image id to the id of the image whose pixels go with its graph.

    That is its own id, or another image's if `data.shuffle_photos` is on.
    """
    ids = [image.image_id for image in self._contents.splits[split]]
    if not self._data.shuffle_photos:
      return dict(zip(ids, ids, strict=True))
    ring = sorted(ids, key=lambda i: hashed_fraction(i, "shuffled photographs"))
    others = dict(zip(ring, [*ring[1:], ring[0]], strict=True))
    return {i: others[i] for i in ids}

  def summary(self) -> Record:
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

  def issues(self) -> Record:
    """Reports the problems that have been met in the files so far."""
    return self._issues.report(self._data_dir)


def _leave_out(
  images: list[AnnotatedImage], ids: Collection[str], why: str, counts: dict[str, int]
) -> list[AnnotatedImage]:
  """Drops the images whose id is in `ids`, and adds their number to `counts[why]`."""
  kept = [image for image in images if image.image_id not in ids]
  counts[why] = counts.get(why, 0) + len(images) - len(kept)
  return kept


def _relations(images: list[AnnotatedImage]) -> int:
  return sum(len(image.graph.predicates) for image in images)
