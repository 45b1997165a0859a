"""Computes and caches the region features and scene graphs of every image."""

import collections
import functools
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
from etils.epath import Path
from scipy.cluster.hierarchy import DisjointSet

from sgcap_jax._errors import UserError
from sgcap_jax._pipeline import forecast
from sgcap_jax._pipeline.config.sections import GraphSettings
from sgcap_jax._pipeline.forecast import Part, TrainingForecast
from sgcap_jax._pipeline.prepare.importing import BUILDERS, Importer
from sgcap_jax._pipeline.runs.workdir import Workdir
from sgcap_jax._pipeline.sources.perception import Perception
from sgcap_jax._pipeline.sources.scene_graphs import RetrievedGraphs, network_settings
from sgcap_jax._pipeline.sources.source import Inputs, Source
from sgcap_jax._runtime import hardware, hosts, prefetching
from sgcap_jax._runtime.prefetching import grain
from sgcap_jax._text import english
from sgcap_jax.data._graphs import retrieval
from sgcap_jax.data._graphs.retrieval import GraphIndex
from sgcap_jax.data._images import copies, photo_files, photos
from sgcap_jax.data._io import fields
from sgcap_jax.data._records import Record
from sgcap_jax.data._store import builders, digests
from sgcap_jax.data._store.digests import Fingerprint, hashed_fraction
from sgcap_jax.data._store.store import Store

_log = logging.getLogger(__name__)
_BUILDERS = BUILDERS | {"detections": builders.SgcapDetections}
_PHOTOS_AHEAD = 128
_GRAPH_BYTES = 2000  # the rough size of a graph of 36 objects and 50 relations
_SMALLER = (
  "Lower detector.image_size, regions.image_size or graphs.max_objects, or stop other "
  "programs that use the device."
)


def fill_stores(
  perception: Perception,
  paths: Mapping[str, Path],
  data_dir: Path,
  origin: str,
  plan: TrainingForecast | None = None,
  imported_regions: Store | None = None,
) -> dict[Source, Store]:
  """Runs each per-photograph extraction step, and returns each step's cache.

  It first checks that the disk has room for the caches and for the checkpoints that
  `plan` forecasts. `imported_regions` is used only to estimate the checkpoints' size.
  """
  names = [f"{path.name} (image {image_id})" for image_id, path in paths.items()]
  hashes = photo_files.fingerprints(list(paths.values()), data_dir, perception.decoding)
  inputs = dict(zip(names, hashes, strict=True))
  stores = {
    x: Store(_BUILDERS[x.kind], data_dir, Fingerprint(x.settings, inputs), origin)
    for x in perception.steps
    if x.is_per_photo
  }
  waiting = [source for source, store in stores.items() if not store.is_complete()]
  if not waiting:
    return stores
  left = {source: stores[source].images_left(list(paths)) for source in waiting}
  parts = [
    Part(source.kind, None, left[source].to_write * _record_bytes(source), data_dir)
    for source in waiting
  ]
  regions = imported_regions.fingerprint.settings if imported_regions else None
  regions = perception.regions.settings if perception.regions else regions
  forecast.check_disk(parts + (plan.later_parts(regions, 0) if plan else []))
  if plan:  # This may time training steps, which is slow, so it follows the disk check.
    parts += plan.later_parts(regions, sum(x.to_compute for x in left.values()))
  for position, source in enumerate(waiting):
    report = functools.partial(_report, parts[position:], left[source].to_compute)
    with hardware.if_out_of_memory(_SMALLER):
      _fill(source, stores, paths, perception.decoding, forecast.ImageTimer(report))
  return stores


def _fill(
  source: Source,
  stores: Mapping[Source, Store],
  paths: Mapping[str, Path],
  decoding: photos.Decoding,
  timer: forecast.ImageTimer,
) -> None:
  """Runs the extraction step `source` on every photograph, and caches its output.

  Background threads decode the next photographs in the meantime.
  """
  rows = {image_id: row for row, image_id in enumerate(paths)}

  def read(image_id: str) -> Inputs:
    pixels = decoding.read(paths[image_id], source.resize) if source.side else None
    return Inputs(
      pixels, stores[source.reads][rows[image_id]] if source.reads else None
    )

  def make_records(ids: Sequence[str]) -> Iterator[Record]:
    images = grain.MapDataset.source(ids).map(read)
    return timer.timed(source(prefetching.in_background(images, _PHOTOS_AHEAD)))

  stores[source].write(list(paths), make_records, one_input_each=True)


def _report(parts: Sequence[Part], images: int, seconds_each: float, done: int) -> None:
  """Logs the time left for each phase of the run in `parts`.

  The first phase is under way, and has processed `done` of its `images` images.
  """
  seconds = seconds_each * max(0, images / hosts.count() - done)
  forecast.report([parts[0]._replace(seconds=seconds), *parts[1:]])


def _record_bytes(source: Source) -> int:
  """Estimates the bytes cached per image: a graph, or float16 features and boxes."""
  if source.kind == "graphs":
    return _GRAPH_BYTES
  count, width = source.settings["count"], source.settings["width"]
  return 2 * (count + 1) * width + 16 * count


def check_is_english(images: Iterable[Record]) -> None:
  if not retrieval.is_english_enough([image["captions"] for image in images]):
    raise UserError(
      "graphs.source=captions reads English, and fewer than a third of the training "
      "images have an English caption. Choose another graphs.source, such as spatial."
    )


def fill_retrieved(
  settings: GraphSettings,
  workdir: Workdir | None,
  files: Importer,
  images: Mapping[str, Record],
  regions: Store,
) -> tuple[Store, GraphIndex]:
  """Builds each image's graph from similar images' captions, and caches the graphs.

  Returns the cache and the retrieval index. An existing run reuses its saved index.
  """
  rows = {image_id: row for row, image_id in enumerate(regions.ids)}
  families = _families(files, {i: images[i] for i in regions.ids})
  network = network_settings(regions.fingerprint.settings)

  def feature(image_id: str) -> np.ndarray:
    return regions[rows[image_id]]["whole"]

  if workdir and workdir.is_started() and (index := workdir.graph_index()):
    workdir.require_inputs(index.settings, network)
  else:
    captions = _captions_to_index(images)
    entries = [(feature(i), retrieval.stated(x)) for i, x in captions.items()]
    index = GraphIndex.build(network, entries, _numbered(list(captions), families))

  source = RetrievedGraphs(settings, index)
  inputs = {"features": regions.fingerprint.key}
  if families:
    inputs["the images' groups and near copies"] = digests.of_value(families)
  fingerprint = Fingerprint(source.settings, inputs)
  store = Store(builders.SgcapGraphs, files.data_dir, fingerprint, files.origin)
  if not store.is_complete():
    # An image must not retrieve the captions of its near-duplicates, or of images in
    # its `group`. This applies to validation and test images too.
    barred = dict.fromkeys(regions.ids, np.zeros(0, int))
    for members in families:
      barred |= dict.fromkeys(members, index.rows_of(map(feature, members)))

    def records(ids: Sequence[str]) -> Iterator[Record]:
      inputs = (Inputs(None, regions[rows[i]]) for i in ids)
      return source(inputs, [barred[i] for i in ids])

    store.write(regions.ids, records)
  return store, index


def _captions_to_index(images: Mapping[str, Record]) -> dict[str, list[str]]:
  """Returns the English captions of up to `MOST_IMAGES` training images, by id."""
  ids = [i for i, image in images.items() if image["split"] == "train"]
  ids = sorted(ids, key=lambda i: hashed_fraction(i, "index"))[: retrieval.MOST_IMAGES]
  if not ids:
    raise UserError("graphs.source=captions needs training images, and there are none.")
  _log.info("Finding the objects and relations in %d images' captions.", len(ids))
  kept: dict[str, list[str]] = collections.defaultdict(list)
  others: list[str] = []
  for image_id in ids:
    for caption in images[image_id]["captions"]:
      (kept[image_id] if english.is_english(caption) else others).append(caption)
  if others:
    _log.warning(
      "%d of the %d captions are not English, and are not split into tuples (first: "
      "%s). The captioner still learns from them.",
      len(others),
      len(others) + sum(map(len, kept.values())),
      fields.shown(others[0]),
    )
  return dict(kept)


def _families(files: Importer, images: Mapping[str, Record]) -> list[list[str]]:
  """Groups the ids of related images, which must not retrieve each other's captions.

  Images are related if they share a `group` value or are near-duplicates.
  """
  groups = collections.defaultdict(list)
  for image_id, image in images.items():
    for group in image.get("group", ()):
      groups[group].append(image_id)
  joined = list(groups.values())
  if files.root:
    paths, _ = photo_files.search(files.root, images, data_dir=files.data_dir)
    joined += copies.find(paths, files.data_dir)
  sets = DisjointSet(images)
  for first, *others in joined:
    for image_id in others:
      sets.merge(first, image_id)
  return sorted(sorted(members) for members in sets.subsets() if len(members) > 1)


def _numbered(ids: Sequence[str], families: list[list[str]]) -> np.ndarray | None:
  """Returns a group number for each id, or None if no two ids share a group."""
  rows = {image_id: row for row, image_id in enumerate(ids)}
  numbers = np.arange(len(ids), dtype=np.int32)
  for members in families:
    if indexed := [rows[i] for i in members if i in rows]:
      numbers[indexed] = min(indexed)
  return numbers if len(np.unique(numbers)) < len(ids) else None
