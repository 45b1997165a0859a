"""Fills the stores of regions and graphs from photographs."""

import functools
from collections.abc import Iterator, Mapping, Sequence

from etils.epath import Path

from sgcap_jax._pipeline import forecast
from sgcap_jax._pipeline.forecast import Forecast, Part
from sgcap_jax._pipeline.prepare.vision.extractor import Extractor
from sgcap_jax._pipeline.prepare.vision.perception import Perception
from sgcap_jax._pytrees import PyTree
from sgcap_jax._runtime import hardware, hosts, prefetching
from sgcap_jax._runtime.quiet_imports import grain
from sgcap_jax.data._images import photo_files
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
  networks: Perception,
  paths: Mapping[str, Path],
  data_dir: Path,
  origin: str,
  plan: Forecast | None = None,
  imported_regions: Store | None = None,
) -> dict[str, Store]:
  """The stores of regions and graphs, where they are computed.

  It first checks that they fit on the disk, with whatever the `plan` has after them,
  whose size `imported_regions` may decide.
  """
  plan = plan or Forecast()
  extractors = dict.fromkeys([networks.detector, networks.regions, networks.graphs])
  names = [f"{path.name} (image {image_id})" for image_id, path in paths.items()]
  hashes = photo_files.fingerprints(list(paths.values()), data_dir, networks.decoding)
  inputs = dict(zip(names, hashes, strict=True))
  stores = {
    x: Store(_BUILDERS[x.kind], data_dir, Fingerprint(x.settings, inputs), origin)
    for x in filter(None, extractors)
  }
  waiting = [x for x, store in stores.items() if not store.is_complete()]
  left = {x: stores[x].images_left(list(paths)) for x in waiting}
  regions = imported_regions.fingerprint.settings if imported_regions else None
  regions = networks.regions.settings if networks.regions else regions

  def part(extractor: Extractor) -> Part:
    size = left[extractor].to_write * _record_bytes(extractor)
    return Part(extractor.kind, None, size, data_dir)

  later: list[Part] = []
  if waiting:
    plan.check_disk(regions, [*map(part, waiting)])
    later = plan.later_parts(regions, sum(x.to_compute for x in left.values()))
  rows = {image_id: row for row, image_id in enumerate(paths)}

  def read(extractor: Extractor, image_id: str) -> PyTree:
    maker, path = networks.graphs, paths[image_id]
    if maker is None or extractor is not maker:
      return networks.decoding.read(path, extractor.resize)
    pixels = detections = None
    if maker.parser and maker.parser.reads_pixels:
      pixels = networks.decoding.read(path, maker.resize)
    if maker.detector:
      detections = stores[maker.detector][rows[image_id]]
    return pixels, detections

  def fill(extractor: Extractor, parts: list[Part]) -> None:
    def report(seconds_each: float, done: int) -> None:
      seconds = seconds_each * max(0, left[extractor].to_compute / hosts.count() - done)
      forecast.report([parts[0]._replace(seconds=seconds), *parts[1:]])

    timer = forecast.ImageTimer(report)

    def make_records(ids: Sequence[str]) -> Iterator[Record]:
      source = grain.MapDataset.source(ids).map(functools.partial(read, extractor))
      return timer.timed(extractor(prefetching.in_background(source, _PHOTOS_AHEAD)))

    with hardware.if_out_of_memory(_SMALLER):
      stores[extractor].write(list(paths), make_records, one_input_each=True)

  for position, extractor in enumerate(waiting):
    fill(extractor, [*map(part, waiting[position:]), *later])
  named = {"regions": networks.regions, "graphs": networks.graphs}
  return {name: stores[x] for name, x in named.items() if x}


def _record_bytes(extractor: Extractor) -> int:
  """The size of an image's record: float16 features, and float32 boxes."""
  if extractor.kind == "graphs":
    return _GRAPH_BYTES
  count, width = extractor.settings["count"], extractor.settings["width"]
  return 2 * (count + 1) * width + 16 * count
