"""Imports a user's caption, graph and region files into on-disk caches."""

import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypedDict

from etils.epath import Path

from sgcap_jax._errors import UserError, some
from sgcap_jax._pipeline.config import configs
from sgcap_jax._pipeline.config.sections import Sources
from sgcap_jax._pipeline.runs.workdir import RULES
from sgcap_jax._runtime import hosts
from sgcap_jax.data import _regions
from sgcap_jax.data._captions import caption_files, captions, shard_sets, splits
from sgcap_jax.data._captions.caption_files import CaptionFiles
from sgcap_jax.data._captions.formats import columns, triples
from sgcap_jax.data._datasets import scenes, subsets
from sgcap_jax.data._graphs import graph_files, graphs
from sgcap_jax.data._graphs.formats import visual_genome
from sgcap_jax.data._images import copies, joining, photo_files, sizes
from sgcap_jax.data._io import names
from sgcap_jax.data._io.issues import DataIssues
from sgcap_jax.data._records import AnnotatedImage, Graph, Record, graph_to_record
from sgcap_jax.data._regions import RegionFiles
from sgcap_jax.data._store import builders, digests
from sgcap_jax.data._store.digests import Fingerprint, input_hashes
from sgcap_jax.data._store.store import Store

_log = logging.getLogger(__name__)
BUILDERS = {
  "captions": builders.SgcapCaptions,
  "regions": builders.SgcapRegions,
  "detections": builders.SgcapDetections,
  "boxes": builders.SgcapBoxes,
  "graphs": builders.SgcapGraphs,
}
_SPLIT_KEYS = ("split_seed", "val_fraction", "test_fraction")


class _Survey(TypedDict):
  """A cached summary of the caption files, which saves parsing them again."""

  has_triples: bool
  # Each image's file name and split. It is empty if the files define all the splits.
  images: captions.Records
  open: list[str]  # the ids of the images that no file assigns to a split
  # Which files in `CaptionFiles.candidates` list the images of a split, by index.
  lists: list[int]


class Kept(NamedTuple):
  """An existing run's cached data, which are read instead of the original files.

  Attributes:
    stores: the caches of its captions and, if available, of its regions and graphs.
    photos: the paths of its photographs that still exist, by image id.
    is_whole: True if `stores` has everything that the run needs, so no file is read.
  """

  stores: dict[str, Store]
  photos: dict[str, Path]
  is_whole: bool


class _CaptionReader:
  """Finds a config's data folder and its caption files, and reads them."""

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
    self._split = {key: getattr(data, key) for key in _SPLIT_KEYS}

  def new_issues(self) -> DataIssues:
    return DataIssues(self._sources.data.skip_bad)

  @functools.cached_property
  def caption_files(self) -> CaptionFiles:
    data = self._sources.data
    named = Path(data.captions) if data.captions else None
    layout = "coco" if data.source == "scenes" else data.source
    naming = columns.CAPTIONS.choosing(data.file_column, data.caption_column)
    return caption_files.find(self.root, named, layout, naming)

  def _fingerprint(self) -> Fingerprint:
    data, photos = self._sources.data, self._photographs
    settings = {f"data.{key}": value for key, value in self._split.items()}
    settings |= {"rules": RULES, "as COCO": self.caption_files.is_coco}
    settings["tokenizer"] = self._sources.tokenizer().version
    settings |= configs.flatten({"data.tokenizer": data.tokenizer})
    facts = {"the photographs' folders": photos.folders, "their copies": photos.copies}
    hashes = {name: digests.of_value(value) for name, value in facts.items() if value}
    inputs = self._inputs | hashes
    # Of the files that might list a split's images, hash only those that do. The
    # others, such as logs, can then change without invalidating the cache.
    candidates = self.caption_files.candidates
    lists = [x.path for i, x in enumerate(candidates) if i in self.survey["lists"]]
    for name, digest in input_hashes(lists, self.data_dir).items():
      inputs[name] = inputs.get(name, "") + digest
    return Fingerprint(settings, inputs)

  def _records(self, issues: DataIssues) -> captions.Records:
    tokenizer, photos = self._sources.tokenizer(), self._photographs
    return captions.read(
      self.caption_files, issues, tokenizer=tokenizer, photos=photos, **self._split
    )

  def _triples_as_graphs(self, paths: list[Path]) -> list[AnnotatedImage]:
    """Builds scene graphs from the triples that the caption files contain.

    Returns [] if they contain none, or if `paths` are not the caption files.
    """
    if paths != self.caption_files.captions or not self.survey["has_triples"]:
      return []
    images = captions.read_files(self.caption_files, self.new_issues())
    return [
      AnnotatedImage.with_any_id(
        x.image_id, x.file_name, triples.as_graph(x.triples), x.where
      )
      for x in images
    ]

  @functools.cached_property
  def _inputs(self) -> dict[str, str]:
    inputs = input_hashes(self.caption_files.paths(), self.data_dir)
    files = [
      x for x in self.caption_files.files if x.path.name not in caption_files.COCO_NAMES
    ]
    if any(file.photo or file.folders for file in files):
      places = [[file.split, file.photo, file.folders] for file in files]
      inputs["the files' places"] = digests.of_value(places)
    if shards := [x.path for x in files if shard_sets.is_shard(x.path)]:
      inner = [str(path).removeprefix(f"{self.root}/") for path in shards]
      inputs["the files' paths"] = digests.of_value(inner)
    if chosen := self.caption_files.naming.chosen:
      inputs["the files' columns"] = digests.of_value(chosen)
    return inputs

  @functools.cached_property
  def survey(self) -> _Survey:
    candidates = [candidate.path for candidate in self.caption_files.candidates]

    def read() -> _Survey:
      given = captions.with_given_splits(self.caption_files, self.new_issues())
      is_split = given.is_final or {"val", "test"} <= {x.split for x in given.images}
      images = [] if is_split else given.images
      return _Survey(
        has_triples=any(image.triples for image in given.images),
        images={
          x.image_id: {"file_name": x.file_name, "split": x.split} for x in images
        },
        open=[x.image_id for x in images if x.image_id in given.open],
        lists=[i for i, path in enumerate(candidates) if path in given.lists],
      )

    data, files = self._sources.data, self.caption_files
    rules = [RULES, data.skip_bad, files.is_coco, files.is_named]
    hashes = digests.of_files(candidates, self.data_dir)
    others = [[x.name for x in candidates], [x.name for x in files.candidates], hashes]
    key = ["captions", rules, list(self._inputs.items()), others]
    return digests.remembered(self.data_dir, key, read)

  @functools.cached_property
  def _photographs(self) -> captions.Photographs:
    """The photographs' split folders and near-duplicates, used to assign splits.

    Both are empty if the caption files already define the splits.
    """
    data, root = self._sources.data, self.root
    if not root or data.source == "scenes" or not (images := self.survey["images"]):
      return captions.Photographs()
    fractions = {"val": data.val_fraction, "test": data.test_fraction}
    given = {image["split"] for image in images.values()}
    if not self.survey["open"] and not splits.wanted(given, fractions):
      return captions.Photographs()
    paths, _ = photo_files.search(root, images, self.data_dir)
    folders = splits.on_disk(self.survey["open"], paths, root)
    if not splits.wanted(given | set(folders.values()), fractions):
      return captions.Photographs(folders)
    return captions.Photographs(folders, copies.find(paths, self.data_dir))


class Importer(_CaptionReader):
  """Imports the user's caption, graph and region files into on-disk caches.

  Each cache also records the problems that were found in its files.
  """

  def find_graphs(self) -> graph_files.GraphFiles | None:
    settings = self._sources.graphs
    if settings.source != "files":
      if settings.files and self._sources.uses_graphs:
        raise UserError("graphs.files is read only with --config.graphs.source=files.")
      return None
    caption_paths = self.caption_files.captions
    may_hold_graphs = not settings.files or Path(settings.files) in caption_paths
    if may_hold_graphs and self.survey["has_triples"]:
      return graph_files.GraphFiles("table", caption_paths)
    return graph_files.find(self._place("graphs.files"), settings.attributes)

  def find_regions(self) -> RegionFiles | None:
    settings = self._sources.regions
    if settings.source == "files":
      return _regions.find(self._place("regions.files"), self.caption_files.paths())
    if settings.files and self._sources.uses_regions:
      raise UserError("regions.files is read only with --config.regions.source=files.")
    return None

  @functools.cached_property
  def captions(self) -> Store:
    if self.kept:
      return self.kept.stores["captions"]
    return self._store(builders.SgcapCaptions, self._fingerprint(), self._records)

  @functools.cached_property
  def images(self) -> dict[str, Record]:
    """Every captioned image's file name, split and captions, by image id."""
    return self.captions.read(self.captions.ids)

  def subset(self) -> tuple[dict[str, Record], dict[str, Fingerprint]]:
    """Returns the images in `data.subset`, and the hash of any file that defines it."""
    data, in_genome, fingerprints = self._sources.data, set(), {}
    if data.subset in subsets.OF_GENOME:
      file = self._image_data()
      in_genome = {x["coco_id"] for x in visual_genome.read_image_data(file).values()}
      fingerprints["subset"] = Fingerprint({}, input_hashes([file], self.data_dir))
    selected = subsets.select(self.images, data.subset, in_genome, data.split_seed)
    return selected, fingerprints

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
    """Imports and caches the graphs in `files`, keyed by the captions' image ids."""
    settings: Record = {"graphs.source": "files"}
    if self._sources.graphs.attributes:
      settings["graphs.attributes"] = True
    join_by = self._sources.graphs.join_by
    inputs = input_hashes(files.paths(), self.data_dir)
    inputs["the images' names"] = self._join.digest + join_by
    known: sizes.Sizes = {}
    if files.format == graph_files.BENCHMARK:
      known = sizes.known(self.images, self.root, self.data_dir)
      inputs["the images' sizes"] = digests.of_value(known)
      most = self._sources.graphs.limits
      settings |= {"graphs.max_objects": most[0], "graphs.max_relations": most[1]}

    def size_of(name: str, where: str) -> list[float] | None:
      keys = {"coco_id": names.coco_id(name), "file_name": name}
      image_id = next(iter(self._join.lookup(keys).values()), None)
      return sizes.look_up(known, image_id, where) if image_id else None

    def cleaned(issues: DataIssues) -> Iterator[tuple[joining.Keys, AnnotatedImage]]:
      triples = (
        self._triples_as_graphs(files.graphs) if files.format == "table" else None
      )
      for image in triples or graph_files.read(files, issues, size_of).images:
        if not self._join.lookup(keys := joining.keys_of(image)):
          issues.note("graphs of images without captions: left out", image.where)
        elif image.graph:
          image.graph = self._cleaned_graph(image, files.format, issues)
        yield keys, image

    def read(issues: DataIssues) -> dict[str, Record]:
      matches = self._join.match(cleaned(issues), "graphs", join_by)
      best = {
        i: joining.richest(i, matches[i], issues) for i in self.images if i in matches
      }
      if not any(best.values()):
        raise DataIssues(None, skipped=issues.skipped).error(
          f"No graph in {some(files.graphs, 2)} is of an image with captions, such as "
          f"{some(self.images, 3)}. Those with Visual Genome's ids are joined to COCO "
          "by the coco_id in an image_data.json beside them."
        )
      return {i: graph_to_record(image.graph) for i, image in best.items() if image}

    return self._store(builders.SgcapGraphs, Fingerprint(settings, inputs), read)

  def _cleaned_graph(
    self, image: AnnotatedImage, format: str, issues: DataIssues
  ) -> Graph:
    settings = self._sources.graphs
    graph = graphs.without_repeats(image.graph, image.where, issues)
    if settings.attributes and format == "table":
      graph = graphs.with_is_as_attributes(graph)
    if format == graph_files.BENCHMARK:
      # Scene-Graph-Benchmark writes 6,320 relations per image. Only the best are kept,
      # since the whole graphs would not fit in memory.
      graph = graphs.keep_best(graph, *settings.limits)
    return graph

  def regions(self, files: RegionFiles, images: Mapping[str, Record]) -> Store:
    """Imports and caches the regions of `images`. `data.skip_bad` may drop some."""
    known: sizes.Sizes = {}
    if files.has_boxes and not files.has_sizes:
      known = sizes.known(images, self.root, self.data_dir)
    inputs = input_hashes(files.paths(), self.data_dir)
    join_by = self._sources.regions.join_by
    about = [self._join.digest, join_by, list(images), known]
    inputs["the images"] = digests.of_value(about)

    def survey() -> Record:
      _log.info("Looking through %s.", some(files.paths(), 2))
      issues = self.new_issues()
      layout = _regions.survey(files, self._join, images, known, issues, join_by)
      return layout | {"flaws": vars(issues)}

    key = ["regions", list(inputs.items()), self._sources.data.skip_bad]
    layout = digests.remembered(self.data_dir, key, survey)
    issues, places = DataIssues(**layout["flaws"]), layout["places"]
    settings = {"regions.source": "files", **{x: layout[x] for x in ("count", "width")}}

    def records(ids: Sequence[str]) -> Iterator[Record]:
      for image_id in ids:
        with DataIssues(skips=False).record():
          yield _regions.record(files, places[image_id], image_id, known)

    store = self._open(builders.SgcapRegions, Fingerprint(settings, inputs))
    if not store.is_complete():
      store.write(list(places), records, issues=issues)
    return store

  @functools.cached_property
  def _join(self) -> joining.Join:
    return joining.Join(self.images)

  def _open(self, builder: type[builders.Builder], fingerprint: Fingerprint) -> Store:
    skipping = {"data.skip_bad": "on"} if self._sources.data.skip_bad else {}
    fingerprint = Fingerprint(fingerprint.settings, fingerprint.inputs | skipping)
    return Store(builder, self.data_dir, fingerprint, self.origin)

  def _place(self, key: str) -> Path:
    if not (name := self._sources[key] or self.root):
      raise UserError(f"Set {key} to the file or folder to read.")
    if not Path(name).exists():
      raise UserError(f"{key} is {name}, which does not exist.")
    return Path(name)

  def _store(
    self,
    builder: type[builders.Builder],
    fingerprint: Fingerprint,
    read: Callable[[DataIssues], dict[str, Record]],
  ) -> Store:
    store = self._open(builder, fingerprint)
    _log.info("%s: from %s.", builder.name, some(fingerprint.inputs))
    if not store.is_complete():
      records = read(issues := self.new_issues())
      store.write(list(records), lambda ids: (records[i] for i in ids), issues=issues)
    return store
