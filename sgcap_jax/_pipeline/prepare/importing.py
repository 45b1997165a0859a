"""Fills the stores of captions, graphs and regions from users' files."""

import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from etils.epath import Path

from sgcap_jax._errors import UserError, some
from sgcap_jax._pipeline.config.sources import Sources
from sgcap_jax._pipeline.prepare import caption_readers
from sgcap_jax._runtime import hosts
from sgcap_jax.data._captions.caption_files import CaptionFiles
from sgcap_jax.data._datasets import scenes, subsets
from sgcap_jax.data._graphs import graph_files, graphs
from sgcap_jax.data._graphs.formats import visual_genome
from sgcap_jax.data._images import joining, sizes
from sgcap_jax.data._io import names
from sgcap_jax.data._io.issues import DataIssues
from sgcap_jax.data._records import AnnotatedImage, Record, graph_to_record
from sgcap_jax.data._regions import region_files
from sgcap_jax.data._regions.formats.regions import RegionFiles
from sgcap_jax.data._store import builders, digests
from sgcap_jax.data._store.digests import Fingerprint, input_hashes
from sgcap_jax.data._store.store import Store

_log = logging.getLogger(__name__)


class Kept(NamedTuple):
  """A started run's own stores, which take the place of its files.

  Attributes:
    stores: its captions, and any of its regions and graphs.
    photos: those of its photographs that are still there, by image id.
    is_whole: these are all the stores that are needed, so no file is read.
  """

  stores: dict[str, Store]
  photos: dict[str, Path]
  is_whole: bool


class Importer:
  """Imports a captioner's files into stores, which keep the issues that were found."""

  def __init__(self, sources: Sources) -> None:
    self._sources, data = sources, sources.data
    self.data_dir = builders.data_dir(data.dir)
    self.root = root = Path(data.root) if data.root else None
    if data.source == "scenes":
      self.root = scenes.write(self.data_dir, data.scenes, data.split_seed)
    elif data.download:
      from sgcap_jax.data._datasets import download

      self.root = Path(hosts.on_leader(lambda: str(download.coco(self.data_dir, root))))
    self.origin = str(self.root or data.captions)
    self.kept: Kept | None = None

  @functools.cached_property
  def _reader(self) -> caption_readers.Reader:
    return caption_readers.Reader(self._sources, self.root, self.data_dir)

  @property
  def caption_files(self) -> CaptionFiles:
    return self._reader.files

  def new_issues(self) -> DataIssues:
    return DataIssues(self._sources.data.skip_bad)

  def has_triples(self) -> bool:
    return self._reader.has_triples()

  def find_graphs(self) -> graph_files.GraphFiles | None:
    settings = self._sources.graphs
    if not self._sources.imports_graphs:
      if settings.files and self._sources.uses_graphs:
        raise UserError("graphs.files is read only with --config.graphs.source=files.")
      return None
    own = self.caption_files.captions
    if (not settings.files or Path(settings.files) in own) and self.has_triples():
      return graph_files.GraphFiles("table", own)
    return graph_files.find(self._place("graphs.files"), settings.attributes)

  def find_regions(self) -> RegionFiles | None:
    settings = self._sources.regions
    if self._sources.imports_regions:
      return region_files.find(self._place("regions.files"), self.caption_files.paths())
    if settings.files and self._sources.uses_regions:
      raise UserError("regions.files is read only with --config.regions.source=files.")
    return None

  @functools.cached_property
  def captions(self) -> Store:
    if self.kept:
      return self.kept.stores["captions"]
    fingerprint = self._reader.fingerprint()
    return self._store(
      builders.SgcapCaptions,
      fingerprint.settings,
      fingerprint.inputs,
      self._reader.records,
    )

  @functools.cached_property
  def images(self) -> dict[str, Record]:
    """All the records of the captions store."""
    return self.captions.read(self.captions.ids)

  def subset(self) -> tuple[dict[str, Record], dict[str, Fingerprint]]:
    """The `images` in `data.subset`, and a fingerprint of the file that chose them."""
    data, in_genome, fingerprints = self._sources.data, set(), {}
    if data.subset in subsets.OF_GENOME:
      file = self._image_data()
      in_genome = {x["coco_id"] for x in visual_genome.read_image_data(file).values()}
      fingerprints["subset"] = Fingerprint({}, self._inputs([file]))
    return subsets.select(
      self.images, data.subset, in_genome, data.split_seed
    ), fingerprints

  def _image_data(self) -> Path:
    data, graphs = self._sources.data, self._sources.graphs
    if data.genome and Path(data.genome).is_file():
      return Path(data.genome)
    named = [data.genome] if data.genome else [graphs.root, graphs.files, self.root]
    for place in map(Path, filter(None, named)):
      file = (place.parent if place.is_file() else place) / visual_genome.IMAGE_DATA
      if file.is_file():
        return file
    raise UserError(
      f"data.subset={data.subset} needs Visual Genome's {visual_genome.IMAGE_DATA}. "
      "Set data.genome to that file or its folder."
    )

  def graphs(self, files: graph_files.GraphFiles) -> Store:
    """The store of the files' graphs, under the ids of the captions."""
    settings: dict[str, Any] = {"graphs.source": "files"}
    if has_attributes := self._sources.graphs.attributes:
      settings["graphs.attributes"] = True
    join_by = self._sources.graphs.join_by
    inputs = self._inputs(files.paths()) | {
      "the images' names": self._join.digest + join_by
    }
    known: sizes.Sizes = {}
    most = None
    if files.format == graph_files.BENCHMARK:
      known = sizes.known(self.images, self.root, self.data_dir)
      inputs["the images' sizes"] = digests.of_value(known)
      # With 6,320 relations for each image, whole graphs would not fit in memory.
      most = self._sources.graphs.max_objects, self._sources.graphs.max_relations
      settings |= {"graphs.max_objects": most[0], "graphs.max_relations": most[1]}

    def size_of(name: str, where: str) -> list[float] | None:
      keys = {"coco_id": names.coco_id(name), "file_name": name}
      image_id = next(iter(self._join.lookup(keys).values()), None)
      return sizes.of_image(known, image_id, where) if image_id else None

    def cleaned(issues: DataIssues) -> Iterator[tuple[joining.Keys, AnnotatedImage]]:
      own = self._reader.graphs(files.graphs) if files.format == "table" else None
      for image in own or graph_files.read(files, issues, size_of).images:
        if not self._join.lookup(keys := joining.keys_of(image)):
          issues.note("graphs of images without captions: left out", image.where)
        elif image.graph:
          graph = graphs.without_repeats(image.graph, image.where, issues)
          if has_attributes and files.format == "table":
            graph = graphs.with_is_as_attributes(graph)
          image.graph = graphs.keep_best(graph, *most) if most else graph
        yield keys, image

    def read(issues: DataIssues) -> dict[str, Record]:
      found = self._join.match(cleaned(issues), "graphs", join_by)
      best = {
        i: joining.richest(i, found[i], issues) for i in self.images if i in found
      }
      if not any(best.values()):
        raise DataIssues(None, skipped=issues.skipped).error(
          f"No graph in {some(files.graphs, 2)} is of an image with captions, such as "
          f"{some(self.images, 3)}. Those with Visual Genome's ids are joined to COCO "
          "by the coco_id in an image_data.json beside them."
        )
      return {i: graph_to_record(image.graph) for i, image in best.items() if image}

    return self._store(builders.SgcapGraphs, settings, inputs, read)

  def regions(self, files: RegionFiles, images: Mapping[str, Record]) -> Store:
    """The store of these images' regions. With `data.skip_bad`, it may lack some."""
    known: sizes.Sizes = {}
    if files.has_boxes and not files.has_sizes:
      known = sizes.known(images, self.root, self.data_dir)
    inputs = self._inputs(files.paths())
    join_by = self._sources.regions.join_by
    about = [self._join.digest, join_by, list(images), known]
    inputs["the images"] = digests.of_value(about)

    def survey() -> dict[str, Any]:
      _log.info("Looking through %s.", some(files.paths(), 2))
      issues = self.new_issues()
      found = region_files.survey(files, self._join, images, known, issues, join_by)
      return found | {"flaws": vars(issues)}

    key = ["regions", list(inputs.items()), self._sources.data.skip_bad]
    found = digests.remembered(self.data_dir, key, survey)
    issues, places = DataIssues(**found["flaws"]), found["places"]
    settings = {"regions.source": "files", **{x: found[x] for x in ("count", "width")}}

    def records(ids: Sequence[str]) -> Iterator[Record]:
      for image_id in ids:
        with DataIssues(skips=False).record():
          yield region_files.record(files, places[image_id], image_id, known)

    fingerprint = Fingerprint(settings, inputs | self._skipping)
    store = Store(builders.SgcapRegions, self.data_dir, fingerprint, self.origin)
    if not store.is_complete():
      store.write(list(places), records, issues=issues)
    return store

  @functools.cached_property
  def _join(self) -> joining.Join:
    return joining.Join(self.images)

  @property
  def _skipping(self) -> dict[str, str]:
    return {"data.skip_bad": "on"} if self._sources.data.skip_bad else {}

  def _place(self, key: str) -> Path:
    if not (name := self._sources[key] or self.root):
      raise UserError(f"Set {key} to the file or folder to read.")
    if not Path(name).exists():
      raise UserError(f"{key} is {name}, which does not exist.")
    return Path(name)

  def _inputs(self, paths: list[Path]) -> dict[str, str]:
    return input_hashes(paths, self.data_dir)

  def _store(
    self,
    builder: type[builders.Builder],
    settings: dict[str, Any],
    inputs: dict[str, str],
    read: Callable[[DataIssues], dict[str, Record]],
  ) -> Store:
    fingerprint = Fingerprint(settings, inputs | self._skipping)
    store = Store(builder, self.data_dir, fingerprint, self.origin)
    _log.info("%s: from %s.", builder.name, some(inputs))
    if not store.is_complete():
      records = read(issues := self.new_issues())
      store.write(list(records), lambda ids: (records[i] for i in ids), issues=issues)
    return store
