"""Caches the graphs that are learned from training captions: grounded or retrieved."""

import collections
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import scipy  # It imports a subpackage, which is slow, only at its first use.

from sgcap_jax._errors import UserError
from sgcap_jax._pipeline.config.sections import GraphSettings, Sources
from sgcap_jax._pipeline.prepare import fit_grounder
from sgcap_jax._pipeline.prepare.importing import Importer
from sgcap_jax._pipeline.runs.exports import model_in
from sgcap_jax._pipeline.runs.grounder import FOLDS, Grounder
from sgcap_jax._pipeline.runs.workdir import Workdir
from sgcap_jax._pipeline.sources.grounded import GroundedGraphs
from sgcap_jax._pipeline.sources.owl_boxes import boxes_from_record
from sgcap_jax._pipeline.sources.scene_graphs import RetrievedGraphs, network_settings
from sgcap_jax._pipeline.sources.source import Inputs, Source
from sgcap_jax._runtime import hosts
from sgcap_jax._text import english
from sgcap_jax.data._graphs import retrieval, weak_labels
from sgcap_jax.data._graphs.retrieval import GraphIndex
from sgcap_jax.data._images import copies, photo_files
from sgcap_jax.data._io import fields
from sgcap_jax.data._records import Record
from sgcap_jax.data._store import builders, digests
from sgcap_jax.data._store.digests import Fingerprint, hashed_fraction
from sgcap_jax.data._store.store import Store

_log = logging.getLogger(__name__)
# A fine-tuned run keeps its parent's grounder if that knows this share of its nouns.
_LEAST_KNOWN = 2 / 3
_NO_IMAGES = (
  "Graphs are learned from training images with English captions, and there are none."
)


def fill_grounded(
  sources: Sources,
  workdir: Workdir | None,
  files: Importer,
  images: Mapping[str, Record],
  untrained: GroundedGraphs,
  stores: Mapping[Source, Store],
) -> tuple[Store, Grounder]:
  """Makes each image's graph from what `stores` hold of it, and caches the graphs.

  Returns the cache and the grounder. A training image's graph comes from networks that
  saw neither it nor its near copies, so it is no better than a new photograph's.
  """
  boxes, regions = stores[untrained.boxes], stores[untrained.backbone]
  rows = {image_id: row for row, image_id in enumerate(boxes.ids)}
  captions = _captions_to_learn_from(images) if _is_english(images) else {}
  is_own = not _has_other_photos(workdir, files, regions)
  usable = {i: images[i] for i in rows if i in images}
  folds = _folds(files, usable, captions) if is_own and captions else {}

  def train() -> Grounder:
    if not (ids := list(captions)):
      raise UserError(_NO_IMAGES)
    examples = fit_grounder.TrainingImages(
      [weak_labels.stated(x) for x in captions.values()],
      np.array([folds[i] for i in ids]),
      np.array([regions[rows[i]]["whole"] for i in ids], np.float32),
      lambda position: boxes_from_record(boxes[rows[ids[position]]]),
    )
    threshold, settings = sources.detector.threshold, untrained.input_settings
    return fit_grounder.fit(examples, untrained.boxes.queries, threshold, settings)

  features = digests.of_value([boxes.fingerprint.key, regions.fingerprint.key])
  if not (
    grounder := _earlier_grounder(sources, workdir, untrained.input_settings, captions)
  ):
    deciding = [captions, folds, sources.detector.threshold, fit_grounder.VERSION]
    key = digests.of_value([features, *deciding])
    file = files.data_dir / "sgcap_grounders" / f"{key}.safetensors"
    hosts.on_leader(lambda: Grounder.cache(file, train))
    grounder = Grounder.read(file)

  source = GroundedGraphs(sources, untrained.boxes, untrained.backbone, grounder)
  inputs = {
    "features": features,
    "the images' graph rules": digests.of_value(fit_grounder.VERSION),
    "the images' folds": digests.of_value(folds),
  }
  fingerprint = Fingerprint(source.settings, inputs)
  store = Store(builders.SgcapGraphs, files.data_dir, fingerprint, files.origin)

  def records(ids: Sequence[str]) -> Iterator[Record]:
    seen = (Inputs(None, boxes[rows[i]], regions[rows[i]]["whole"]) for i in ids)
    return source(seen, map(folds.get, ids))

  if not store.is_complete():
    store.write(boxes.ids, records)
  return store, grounder


def _has_other_photos(workdir: Workdir | None, files: Importer, regions: Store) -> bool:
  """Tells whether most of these photographs are new to a run's grounder."""
  if not (workdir and workdir.is_started() and workdir.sources().grounds_graphs):
    return False
  stored, photos = workdir.fingerprints(), regions.fingerprint.inputs.items()
  if "regions" not in stored:  # A model of graphs alone keeps no list of photographs.
    return stored["captions"].inputs != files.captions.fingerprint.inputs
  return 2 * len(photos & stored["regions"].inputs.items()) < len(photos)


def _folds(
  files: Importer, images: Mapping[str, Record], learned: Iterable[str]
) -> dict[str, int]:
  """Draws a fold for each `learned` image, which all images related to it share."""
  first_of = {i: ids[0] for ids in _families(files, images) for i in ids}
  firsts = {first_of.get(i, i) for i in learned}
  return {
    i: int(FOLDS * hashed_fraction(first, "fold"))
    for i in images
    if (first := first_of.get(i, i)) in firsts
  }


def _earlier_grounder(
  sources: Sources,
  workdir: Workdir | None,
  settings: Record,
  captions: Mapping[str, Sequence[str]],
) -> Grounder | None:
  """Returns a started run's grounder, or a parent's that suits these captions."""
  if workdir and workdir.is_started():
    if grounder := workdir.grounder():
      workdir.require_inputs(grounder.settings, settings)
    return grounder
  grounder = model_in(sources.parent).grounder() if sources.parent else None
  if not grounder or grounder.settings != settings:
    return None
  known, stated = set(grounder.nouns), map(weak_labels.stated, captions.values())
  is_known = [
    parts[0] in known for image in stated for parts in image if len(parts) == 1
  ]
  if sum(is_known) < _LEAST_KNOWN * len(is_known):
    _log.info(
      "These captions name other things than the parent's, so graphs are relearned."
    )
    return None
  return grounder


def _is_english(images: Mapping[str, Record]) -> bool:
  captions = [x["captions"] for x in images.values() if x["split"] == "train"]
  return retrieval.is_english_enough(captions)


def check_can_learn(
  sources: Sources, workdir: Workdir | None, images: Mapping[str, Record]
) -> None:
  """Raises if graphs would have to be learned from captions that are not English."""
  if workdir and workdir.is_started():
    return
  parent = model_in(sources.parent).sources() if sources.parent else None
  if sources.grounds_graphs and parent and parent.grounds_graphs:
    return
  source = sources.graphs.source
  if not _is_english(images):
    raise UserError(
      f"graphs.source={source} reads English, and fewer than a third of the training "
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
    if not (captions := _captions_to_learn_from(images)):
      raise UserError(_NO_IMAGES)
    _log.info(
      "Finding the objects and relations in %d images' captions.", len(captions)
    )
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


def _captions_to_learn_from(images: Mapping[str, Record]) -> dict[str, list[str]]:
  """Returns the English captions of up to `MOST_IMAGES` training images, by id."""
  ids = [i for i, image in images.items() if image["split"] == "train"]
  ids = sorted(ids, key=lambda i: hashed_fraction(i, "index"))[: retrieval.MOST_IMAGES]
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
  """Groups the ids of related images, which must not learn from each other's captions.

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
  sets = scipy.cluster.hierarchy.DisjointSet(images)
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
