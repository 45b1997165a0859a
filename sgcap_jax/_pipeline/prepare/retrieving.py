"""Builds the index of `graphs.source=captions`, and fills the store of its graphs."""

import collections
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from sgcap_jax._errors import UserError
from sgcap_jax._pipeline.config.sections import GraphSettings
from sgcap_jax._pipeline.prepare.importing import Importer
from sgcap_jax._pipeline.runs.workdir import Workdir
from sgcap_jax._pipeline.sources.retrieved import RetrievedGraphs, network_settings
from sgcap_jax._pipeline.sources.source import Inputs
from sgcap_jax._text import english
from sgcap_jax.data._captions.splits import hashed_fraction
from sgcap_jax.data._graphs import retrieval
from sgcap_jax.data._graphs.retrieval import GraphIndex
from sgcap_jax.data._images import copies, photo_files
from sgcap_jax.data._io import fields
from sgcap_jax.data._records import Record
from sgcap_jax.data._store import builders, digests
from sgcap_jax.data._store.digests import Fingerprint
from sgcap_jax.data._store.store import Store

_log = logging.getLogger(__name__)


def check_is_english(images: Iterable[Record]) -> None:
  if not retrieval.is_english_enough([image["captions"] for image in images]):
    raise UserError(
      "graphs.source=captions reads English, and fewer than a third of the training "
      "images have an English caption. Choose another graphs.source, such as spatial."
    )


def fill_store(
  settings: GraphSettings,
  workdir: Workdir | None,
  files: Importer,
  images: Mapping[str, Record],
  regions: Store,
) -> tuple[Store, GraphIndex]:
  """Retrieves a graph for each image in a store of regions. Returns the index too.

  A started run uses its own index, and a new one indexes its training images.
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
    index = GraphIndex.of(network, entries, _numbered(list(captions), families))

  source = RetrievedGraphs(settings, index)
  inputs = {"features": regions.fingerprint.key}
  if families:
    inputs["the images' groups and near copies"] = digests.of_value(families)
  fingerprint = Fingerprint(source.settings, inputs)
  store = Store(builders.SgcapGraphs, files.data_dir, fingerprint, files.origin)
  if not store.is_complete():
    # An image that is not in the index, such as a held-out one, may have family there.
    barred = dict.fromkeys(regions.ids, np.zeros(0, int))
    for members in families:
      barred |= dict.fromkeys(members, index.rows_of(map(feature, members)))

    def records(ids: Sequence[str]) -> Iterator[Record]:
      inputs = (Inputs(None, regions[rows[i]]) for i in ids)
      return source(inputs, [barred[i] for i in ids])

    store.write(regions.ids, records)
  return store, index


def _captions_to_index(images: Mapping[str, Record]) -> dict[str, list[str]]:
  """Returns the English captions of as many training images as an index may hold."""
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
  """Gathers images that share a group or are near copies. None votes for another."""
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
  """Gives the images of each family one number. Returns None if all are apart."""
  rows = {image_id: row for row, image_id in enumerate(ids)}
  numbers = np.arange(len(ids), dtype=np.int32)
  for members in families:
    if indexed := [rows[i] for i in members if i in rows]:
      numbers[indexed] = min(indexed)
  return numbers if len(np.unique(numbers)) < len(ids) else None
