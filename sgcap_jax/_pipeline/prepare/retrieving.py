"""Builds the index of `graphs.source=captions`, and fills the store of its graphs."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from sgcap_jax._errors import UserError
from sgcap_jax._pipeline.config.sources import Sources
from sgcap_jax._pipeline.prepare.importing import Importer
from sgcap_jax._pipeline.prepare.vision.retriever import Retriever, network_of
from sgcap_jax._pipeline.runs.workdir import Workdir
from sgcap_jax._text import english
from sgcap_jax.data._captions.splits import hashed_fraction
from sgcap_jax.data._graphs import retrieval
from sgcap_jax.data._graphs.retrieval import GraphIndex
from sgcap_jax.data._records import Record
from sgcap_jax.data._store import builders
from sgcap_jax.data._store.fingerprints import Fingerprint
from sgcap_jax.data._store.store import Store

_log = logging.getLogger(__name__)


def check_is_english(images: Iterable[Record]) -> None:
  words = [word for x in images for text in x["tokens"] for word in text.split()]
  if not english.is_likely(words):
    raise UserError(
      "graphs.source=captions reads English sentences, and the training captions have "
      "too few of its function words. Choose another graphs.source, such as spatial."
    )


def obtain_index(
  sources: Sources,
  workdir: Workdir | None,
  images: Mapping[str, Record],
  regions: Store,
) -> GraphIndex:
  """A started run's index, or else one of the training images and of no others."""
  if workdir and workdir.is_started() and (own := workdir.graph_index()):
    return own
  ids = [i for i, image in images.items() if image["split"] == "train"]
  ids = sorted(ids, key=lambda i: hashed_fraction(i, "index"))[: retrieval.MOST_IMAGES]
  if not ids:
    raise UserError("graphs.source=captions needs training images, and there are none.")
  _log.info("Splitting the captions of %d training images into tuples.", len(ids))
  rows = {image_id: row for row, image_id in enumerate(regions.ids)}
  entries: list[tuple[np.ndarray, retrieval.Shares]] = [
    (regions[rows[i]]["whole"], retrieval.stated(images[i]["captions"])) for i in ids
  ]
  return GraphIndex.of(network_of(regions.fingerprint.settings), entries)


def fill_store(retriever: Retriever, regions: Store, files: Importer) -> Store:
  """The store of the graphs of all the images in a store of regions."""
  fingerprint = Fingerprint(retriever.settings, {"features": regions.fingerprint.key})
  store = Store(builders.SgcapGraphs, files.data_dir, fingerprint, files.origin)
  rows = {image_id: row for row, image_id in enumerate(regions.ids)}

  def records(ids: Sequence[str]) -> Iterator[Record]:
    return (x._record() for x in retriever(regions[rows[i]] for i in ids))

  if not store.is_complete():
    store.write(regions.ids, records)
  return store
