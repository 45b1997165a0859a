"""Fills the stores of regions and graphs from photographs."""

import functools
from collections.abc import Iterator, Mapping, Sequence

from etils.epath import Path

from sgcap_jax._pipeline import forecast
from sgcap_jax._pipeline.forecast import Forecast, Part
from sgcap_jax._pipeline.sources.perception import Perception
from sgcap_jax._pipeline.sources.source import Inputs, Source
from sgcap_jax._runtime import hardware, hosts, prefetching
from sgcap_jax._runtime.quiet_imports import grain
from sgcap_jax.data._images import photo_files, photos
from sgcap_jax.data._records import Record
from sgcap_jax.data._store import builders
from sgcap_jax.data._store.digests import Fingerprint
from sgcap_jax.data._store.store import Store

_BUILDERS = {
  "regions": builders.SgcapRegions,
  "detections": builders.SgcapDetections,
  "graphs": builders.SgcapGraphs,
}
_PHOTOS_AHEAD = 128
_GRAPH_BYTES = 2000  # about, for 36 objects and 50 relations
_SMALLER = (
  "Lower detector.image_size, regions.image_size or graphs.max_objects, or stop other "
  "programs that use the device."
)


def fill_stores(
  perception: Perception,
  paths: Mapping[str, Path],
  data_dir: Path,
  origin: str,
  plan: Forecast | None = None,
  imported_regions: Store | None = None,
) -> dict[Source, Store]:
  """Fills the store of each source whose records follow from a photograph alone.

  It first checks that they fit on the disk, with whatever the `plan` has after them,
  whose size `imported_regions` may decide.
  """
  plan = plan or Forecast()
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
  plan.check_disk(regions, parts)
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
  """Writes a source's store, while threads decode the photographs ahead of it."""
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
  """Logs the forecast, once `done` of the first part's images have been timed."""
  seconds = seconds_each * max(0, images / hosts.count() - done)
  forecast.report([parts[0]._replace(seconds=seconds), *parts[1:]])


def _record_bytes(source: Source) -> int:
  """The size of an image's record: float16 features, and float32 boxes."""
  if source.kind == "graphs":
    return _GRAPH_BYTES
  count, width = source.settings["count"], source.settings["width"]
  return 2 * (count + 1) * width + 16 * count
