"""Computes and caches the region features and scene graphs of every image."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

from etils.epath import Path

from sgcap_jax._pipeline import forecast
from sgcap_jax._pipeline.forecast import Part, TrainingForecast
from sgcap_jax._pipeline.prepare.importing import BUILDERS
from sgcap_jax._pipeline.sources.perception import Perception
from sgcap_jax._pipeline.sources.source import Inputs, Source
from sgcap_jax._runtime import hardware, hosts, prefetching
from sgcap_jax._runtime.prefetching import grain
from sgcap_jax.data._images import photo_files, photos
from sgcap_jax.data._records import Record
from sgcap_jax.data._store.digests import Fingerprint
from sgcap_jax.data._store.store import Store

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
    x: Store(BUILDERS[x.kind], data_dir, Fingerprint(x.settings, inputs), origin)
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

  def later(seconds_left: float) -> list[Part]:
    return plan.later_parts(regions, seconds_left) if plan else []

  forecast.check_disk(parts + later(0))
  for position, source in enumerate(waiting):
    images = left[source].to_compute
    report = functools.partial(_report, parts[position:], later, images)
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


def _report(
  parts: Sequence[Part],
  later: Callable[[float], list[Part]],
  images: int,
  seconds_each: float,
  done: int,
) -> None:
  """Logs the time left for each phase of the run in `parts`, and for `later` ones.

  The first phase is under way, and has processed `done` of its `images` images.
  """
  seconds = seconds_each * max(0, images / hosts.count() - done)
  forecast.report([parts[0]._replace(seconds=seconds), *parts[1:], *later(seconds)])


def _record_bytes(source: Source) -> int:
  """Estimates the bytes cached per image: a graph, or float16 features and boxes."""
  if source.kind == "graphs":
    return _GRAPH_BYTES
  count, width = source.settings["count"], source.settings["width"]
  return 2 * (count + 1) * width + 16 * count
