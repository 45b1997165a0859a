"""Prepares the three stores, and joins them by image id."""

import dataclasses
import logging
from collections.abc import Container
from typing import NamedTuple

from etils.epath import Path

from sgcap_jax._errors import UserError, some
from sgcap_jax._pipeline.config.sections import Sources
from sgcap_jax._pipeline.forecast import Forecast
from sgcap_jax._pipeline.parsing import load_parser
from sgcap_jax._pipeline.prepare import extraction, retrieving
from sgcap_jax._pipeline.prepare.importing import Importer, Kept
from sgcap_jax._pipeline.runs.parser import TrainedParser
from sgcap_jax._pipeline.runs.workdir import Workdir
from sgcap_jax._pipeline.sources.parsed import RunningParser
from sgcap_jax._pipeline.sources.perception import Perception
from sgcap_jax._runtime import hosts
from sgcap_jax.data._batches.batching import StoredExample
from sgcap_jax.data._captions.splits import hashed_fraction
from sgcap_jax.data._graphs import graph_files, graphs
from sgcap_jax.data._graphs.retrieval import GraphIndex
from sgcap_jax.data._images import photo_files
from sgcap_jax.data._io.issues import DataIssues
from sgcap_jax.data._records import SPLITS, Graph, Record, graph_from_record
from sgcap_jax.data._store import digests
from sgcap_jax.data._store.digests import Fingerprint
from sgcap_jax.data._store.store import Store

_log = logging.getLogger(__name__)
_NO_BOXES = "The {} came without boxes, so each has the whole image as its box."
Images = dict[str, Record]


@dataclasses.dataclass(frozen=True)
class Prepared:
  splits: dict[str, list[StoredExample]]
  stores: dict[str, Store]  # captions, and regions and graphs where they are used
  fingerprints: dict[str, Fingerprint]  # of the stores, and of the user's word vectors
  parser: TrainedParser | None
  notes: list[str]  # what a reader of the scores should know
  photos: dict[str, Path]  # where they are used
  photo_hashes: dict[str, str]
  issues: DataIssues
  data_dir: Path
  is_drawn: bool  # The scenes are the same bytes wherever they are drawn.
  index: GraphIndex | None  # that the graphs were retrieved from
  emptied: tuple[str, ...] = ()  # splits whose images were all trained on
  is_benchmark: bool = False  # Each split is the whole of another data set.


def prepare(
  sources: Sources,
  workdir: Workdir | None = None,
  files: Importer | None = None,
  plan: Forecast | None = None,
) -> Prepared:
  """Makes what is missing or stale. The cheap steps come first, to fail early.

  A `workdir` may carry the parser, which then need not be trained again.
  """
  files = files or Importer(sources)
  fingerprints = _word_vectors(sources, files.data_dir)
  is_stored = files.kept is not None and files.kept.is_whole
  if not is_stored:
    _check_can_prepare(sources, workdir, files)
  images, of_subset = files.subset()
  trained = {i for i, image in images.items() if image["split"] == "train"}
  held_out = {i: image for i, image in files.images.items() if i not in trained}
  if files.kept and is_stored:
    inputs = _stored_inputs(sources, files, files.kept, images)
  else:
    inputs = _imported_inputs(sources, files, images)
  images, stores, paths, issues, notes = inputs
  root, data_dir = files.root, files.data_dir
  issues.log(data_dir)
  used = {i: path for i, path in paths.items() if i in images}
  hashes = dict(zip(used, digests.of_many([*used.values()], data_dir), strict=True))
  notes += _notes_on_copies(images, hashes)

  parser = index = None
  features = stores.get("regions")
  if root and sources.reads_photos:
    parser, about_parser = load_parser.obtain_parser(sources, workdir, root, held_out)
    running = RunningParser.loaded(parser, sources, data_dir) if parser else None
    perception = Perception(sources, running, data_dir)
    if not is_stored:
      filled = extraction.fill_stores(
        perception, paths, data_dir, files.origin, plan, features
      )
      outputs = {"regions": perception.regions, "graphs": perception.graphs}
      stores |= {name: filled[x] for name, x in outputs.items() if x and x in filled}
      if perception.graphs and perception.graphs.reads:
        features = filled[perception.graphs.reads]
    notes += about_parser + [x for source in perception.steps for x in source.notes()]
  if sources.retrieves_graphs and features is not None and not is_stored:
    stores["graphs"], index = retrieving.fill_store(
      sources.graphs, workdir, files, images, features
    )
  for note in notes:
    _log.info("%s", note)
  fingerprints |= of_subset
  hosts.check_same({name: r.key for name, r in fingerprints.items()}, "their files")
  fingerprints |= {name: store.fingerprint for name, store in stores.items()}
  splits = _join(images, stores, sources)
  is_drawn = sources.data.source == "scenes"
  return Prepared(
    splits,
    stores,
    fingerprints,
    parser,
    notes,
    paths,
    hashes,
    issues,
    data_dir,
    is_drawn,
    index,
  )


class _Inputs(NamedTuple):
  """The images that have all that they need, and what is known before networks run."""

  images: Images
  stores: dict[str, Store]
  photos: dict[str, Path]
  issues: DataIssues
  notes: list[str]


def _check_can_prepare(
  sources: Sources, workdir: Workdir | None, files: Importer
) -> None:
  files.find_graphs()  # These two refuse what is missing, before any file is read.
  files.find_regions()
  parser = load_parser.check_has_parser(sources, workdir)
  if files.root is None and sources.reads_photos:
    raise UserError("Set data.root to the folder that holds the photographs.")
  for source in Perception(sources, RunningParser(parser) if parser else None).steps:
    source.check()


def _imported_inputs(sources: Sources, files: Importer, images: Images) -> _Inputs:
  root, data_dir, issues = files.root, files.data_dir, files.new_issues()
  given_graphs, given_regions = files.find_graphs(), files.find_regions()
  stores = {"captions": files.captions}
  issues.add(files.captions.issues)
  notes: list[str] = []
  if sources.retrieves_graphs:
    retrieving.check_is_english(x for x in images.values() if x["split"] == "train")
  if given_graphs:
    stores["graphs"] = files.graphs(given_graphs)
    if given_graphs.format in graph_files.WITHOUT_BOXES:
      notes.append(_NO_BOXES.format("graphs' objects"))
  images = _chosen(images, stores.get("graphs"), sources, issues)
  paths: dict[str, Path] = {}
  if root and sources.reads_photos:
    source = some(files.caption_files.captions)
    paths = photo_files.locate(root, images, source, issues, data_dir)
    if issues.skips:
      paths = photo_files.readable(paths, data_dir, issues)
    images = _only(images, paths, issues)
  if given_regions:
    stores["regions"] = files.regions(given_regions, images)
    issues.add(stores["regions"].issues)
    images = _only(images, set(stores["regions"].ids), issues)
    notes += [] if given_regions.has_boxes else [_NO_BOXES.format("regions")]
  return _Inputs(images, stores, paths, issues, notes)


def _stored_inputs(
  sources: Sources, files: Importer, kept: Kept, images: Images
) -> _Inputs:
  """The images that a started run's own stores hold."""
  stores, issues = dict(kept.stores), files.new_issues()
  issues.add(stores["captions"].issues)
  given_graphs = stores["graphs"] if sources.graphs.source == "files" else None
  images = _chosen(images, given_graphs, sources, issues)
  for store in stores.values():
    if store is not given_graphs:
      images = _only(images, set(store.ids), issues)
  return _Inputs(images, stores, kept.photos, issues, [])


def _chosen(
  images: Images, given_graphs: Store | None, sources: Sources, issues: DataIssues
) -> Images:
  """The images that `graphs.missing` and `data.max_images` leave."""
  most, missing = sources.data.max_images, sources.graphs.missing
  if given_graphs is None:
    return _select(images, most)
  issues.add(of_graphs := given_graphs.issues)
  bad = {record["image_id"] for record in of_graphs.skipped}
  images = {i: image for i, image in images.items() if i not in bad}
  if missing == "skip":
    images = _with_graphs(images, given_graphs, missing, issues)
  return _with_graphs(_select(images, most), given_graphs, missing, issues)


def _word_vectors(sources: Sources, data_dir: Path) -> dict[str, Fingerprint]:
  if not sources.uses_graphs or not sources.vectors.file:
    return {}
  if not (file := Path(sources.vectors.file)).is_file():
    raise UserError(f"vectors.file is {file}, which is not a file.")
  return {
    "vectors": Fingerprint({}, {"vectors.file": digests.joined([file], data_dir)})
  }


def _notes_on_copies(images: Images, hashes: dict[str, str]) -> list[str]:
  """A hashed split has none, but an owner's may."""
  trained = {hashes[i] for i in hashes if images[i]["split"] == "train"}
  held_out = (i for i in hashes if images[i]["split"] != "train")
  if not (copies := [images[i]["file_name"] for i in held_out if hashes[i] in trained]):
    return []
  return [
    f"In the given splits, {len(copies):,} validation or test photographs are copies "
    f"of training photographs, which flatters the scores: {some(copies, 3)}."
  ]


def _only(images: Images, ids: Container[str], issues: DataIssues) -> Images:
  if kept := {i: image for i, image in images.items() if i in ids}:
    return kept
  raise issues.error("No image is left with everything that it needs.")


def _select(images: Images, most: int | None) -> Images:
  """At most so many of each split, by a hash, so a larger sample holds a smaller."""
  kept: set[str] = set()
  for split in SPLITS:
    ids = [image_id for image_id, image in images.items() if image["split"] == split]
    kept.update(sorted(ids, key=lambda i: hashed_fraction(i, "sample"))[:most])
  return {image_id: image for image_id, image in images.items() if image_id in kept}


def _with_graphs(images: Images, store: Store, how: str, issues: DataIssues) -> Images:
  """Treats the images without a graph as `graphs.missing`, which is `how`, says."""
  found = set(store.ids)
  missing = [image_id for image_id in images if image_id not in found]
  if missing and how == "error" and not issues.skips:
    raise UserError(
      f"{len(missing):,} of {len(images):,} images have no scene graph: "
      f"{some(missing)}. Set --config.graphs.missing=skip to leave them out of every "
      "split, or =empty to give them empty graphs."
    )
  for image_id in missing:
    if how == "empty":
      issues.note("images without a graph: given an empty one", f"image {image_id}")
    else:
      issues.skip(f"Image {image_id} has no scene graph.", image_id)
  return images if how == "empty" else _only(images, found, issues)


def _join(
  images: dict[str, Record], stores: dict[str, Store], sources: Sources
) -> dict[str, list[StoredExample]]:
  best_graphs = (
    _best_graphs(stores["graphs"], list(images), sources) if "graphs" in stores else {}
  )
  rows = (
    {i: row for row, i in enumerate(stores["regions"].ids)}
    if "regions" in stores
    else {}
  )
  splits: dict[str, list[StoredExample]] = {split: [] for split in SPLITS}
  for i, image in images.items():
    example = StoredExample(
      i,
      image["captions"],
      image["tokens"],
      best_graphs.get(i),
      rows.get(i),
      image["file_name"],
    )
    splits[image["split"]].append(example)
  if best_graphs:
    for examples in splits.values():
      true = [best_graphs[example.image_id] for example in examples]
      damaged = graphs.corrupt(true, sources.graphs.corrupt, sources.seed)
      for example, graph in zip(examples, damaged, strict=True):
        example.graph = graph
  return splits


def _best_graphs(store: Store, ids: list[str], sources: Sources) -> dict[str, Graph]:
  found = store.read(ids)
  limits = sources.graphs.limits
  empty = Graph.empty()
  return {
    i: graphs.keep_best(graph_from_record(found[i]), *limits) if i in found else empty
    for i in ids
  }
