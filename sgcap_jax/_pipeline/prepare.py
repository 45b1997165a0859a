"""Prepares the three stores, and joins them by image id."""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any

import numpy as np
from etils.epath import Path
from ml_collections import ConfigDict

from sgcap_jax import _hosts
from sgcap_jax._data import builders, captions, digests, graphs, photos, scenes
from sgcap_jax._data.batching import Example
from sgcap_jax._data.formats import visual_genome
from sgcap_jax._data.recipes import Recipe
from sgcap_jax._data.records import SPLITS, Graph
from sgcap_jax._data.store import Record, Store
from sgcap_jax._errors import UserError, some
from sgcap_jax._pipeline.parsing import sourcing
from sgcap_jax._pipeline.parsing.trained import TrainedParser
from sgcap_jax._pipeline.vision import perception
from sgcap_jax._pipeline.workdir import Workdir
from sgcap_jax._text import tokenizer

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Prepared:
  splits: dict[str, list[Example]]
  stores: dict[str, Store]  # captions, and regions and graphs where they are used
  recipes: dict[str, Recipe]  # of the stores, and of the user's word vectors
  parser: TrainedParser | None
  notes: list[str]  # what a reader of the scores should know

  def summary(self) -> dict[str, Any]:
    counts = {
      split: {"images": len(examples), "captions": sum(len(e.tokens) for e in examples)}
      for split, examples in self.splits.items()
    }
    stores = {name: str(store.path) for name, store in self.stores.items()}
    return counts | {"stores": stores, "notes": self.notes}


def prepare(config: ConfigDict, workdir: Workdir | None = None) -> Prepared:
  """Makes what is missing or stale. The cheap steps come first, to fail early.

  A `workdir` may carry the parser, which then need not be trained again.
  """
  data = config.data
  data_dir = builders.data_dir(data.dir)
  root = Path(data.root) if data.root else None
  if data.source == "scenes":
    root = scenes.write(data_dir, data.scenes, data.split_seed)
  elif root and not root.is_dir():
    raise UserError(
      f"data.root is {root}, which is no folder.\n{captions.HOW_TO_GET_COCO}"
    )
  caption_files = captions.find(root, Path(data.captions) if data.captions else None)
  graph_files = _find_graphs(config, root)
  reads_photos = perception.reads_photos(config)
  sourcing.check_has_parser(config, workdir)
  if root is None and reads_photos:
    raise UserError("Set data.root to the folder that holds the photographs.")
  perception.check_settings(config)
  origin = str(root or data.captions)

  recipes = {}
  if config.graphs.source != "none" and config.vectors.file:
    if not (file := Path(config.vectors.file)).is_file():
      raise UserError(f"vectors.file is {file}, which is not a file.")
    recipes["vectors"] = Recipe(
      {}, {"vectors.file": digests.of_files([file], data_dir)[0]}
    )

  def from_files(
    builder: Any,
    paths: list[Path],
    settings: Any,
    read: Callable[[], dict[str, Record]],
  ) -> Store:
    hashes = zip(paths, digests.of_files(paths, data_dir), strict=True)
    recipe = Recipe(settings, {path.name: digest for path, digest in hashes})
    store = Store(builder, data_dir, recipe, origin)
    _log.info("%s: from %s.", builder.name, some(paths))
    if not store.is_complete():
      records = read()
      store.write(list(records), lambda ids: (records[image_id] for image_id in ids))
    return store

  split = {key: data[key] for key in ("split_seed", "val_fraction", "test_fraction")}
  stores = {
    "captions": from_files(
      builders.SgcapCaptions,
      caption_files.paths(),
      {f"data.{key}": split[key] for key in split} | {"tokenizer": tokenizer.VERSION},
      lambda: captions.read(caption_files, **split),
    )
  }
  images = _read(stores["captions"], stores["captions"].ids)
  held_out = {i for i, image in images.items() if image["split"] != "train"}
  if graph_files:
    stores["graphs"] = from_files(
      builders.SgcapGraphs,
      graph_files,
      {"graphs.source": "files"},
      lambda: {k: vars(g) for k, g in visual_genome.read_graphs(*graph_files).items()},
    )
    if config.graphs.missing == "skip":
      with_graph = set(stores["graphs"].ids)
      skipped = [image_id for image_id in images if image_id not in with_graph]
      _log.info("Skipping %d images without a graph: %s", len(skipped), some(skipped))
      images = {i: image for i, image in images.items() if i in with_graph}
  images = _select(images, data.max_images)
  if graph_files:
    _check_have_graphs(stores["graphs"], list(images), config.graphs.missing)
  parser = None
  notes: list[str] = []
  if root and reads_photos:
    paths = photos.locate(root, {i: image["file_name"] for i, image in images.items()})
    parser, notes = sourcing.obtain_parser(config, workdir, root, held_out)
    eyes = perception.Perception(config, parser, data_dir)
    stores |= eyes.fill_stores(paths, data_dir, origin)
    notes += eyes.notes()
  for note in notes:
    _log.info("%s", note)
  _hosts.check_same({name: r.key for name, r in recipes.items()}, "their files")
  return Prepared(
    _join(images, stores, config),
    stores,
    recipes | {name: store.recipe for name, store in stores.items()},
    parser,
    notes,
  )


def _join(
  images: dict[str, Record], stores: dict[str, Store], config: ConfigDict
) -> dict[str, list[Example]]:
  best_graphs = (
    _best_graphs(stores["graphs"], list(images), config) if "graphs" in stores else {}
  )
  rows = (
    {i: row for row, i in enumerate(stores["regions"].ids)}
    if "regions" in stores
    else {}
  )
  splits: dict[str, list[Example]] = {split: [] for split in SPLITS}
  for i, image in images.items():
    example = Example(
      i, image["captions"], image["tokens"], best_graphs.get(i), rows.get(i)
    )
    splits[image["split"]].append(example)
  if best_graphs and (share := config.graphs.corrupt.predicates):
    for examples in splits.values():
      true = [best_graphs[example.image_id] for example in examples]
      shuffled = graphs.shuffle_predicates(true, share, config.seed)
      for example, graph in zip(examples, shuffled, strict=True):
        example.graph = graph
  return splits


def _find_graphs(config: ConfigDict, root: Path | None) -> list[Path]:
  """`scene_graphs.json` and `image_data.json`, if graphs are read from them."""
  if config.graphs.source != "files":
    if config.graphs.files and config.graphs.source != "none":
      raise UserError("graphs.files is read only with --config.graphs.source=files.")
    return []
  place = Path(config.graphs.files or root or ".")
  file = place / visual_genome.GRAPHS if place.is_dir() else place
  paths = [file, file.with_name(visual_genome.IMAGE_DATA)]
  if missing := [path for path in paths if not path.is_file()]:
    raise UserError(
      f"Found no {some(missing)}. Point graphs.files at the folder with Visual "
      "Genome's scene_graphs.json and image_data.json, or add "
      "--config.graphs.source=none."
    )
  return paths


def _read(store: Store, ids: list[str]) -> dict[str, Record]:
  """Those of the images that the store has."""
  wanted = set(ids)
  records = (store[row] for row, image_id in enumerate(store.ids) if image_id in wanted)
  return {record.pop("image_id"): record for record in records}


def _select(images: dict[str, Record], most: int | None) -> dict[str, Record]:
  """At most so many of each split, by a hash, so a larger sample holds a smaller."""
  kept: set[str] = set()
  for split in SPLITS:
    ids = [image_id for image_id, image in images.items() if image["split"] == split]
    kept.update(sorted(ids, key=lambda i: captions.hashed_fraction(i, "sample"))[:most])
  if not kept:
    raise UserError("No image has both captions and a graph: their ids do not match.")
  return {image_id: image for image_id, image in images.items() if image_id in kept}


def _check_have_graphs(store: Store, ids: list[str], if_missing: str) -> None:
  found = set(store.ids)
  missing = [image_id for image_id in ids if image_id not in found]
  if missing and if_missing == "error":
    raise UserError(
      f"{len(missing):,} of {len(ids):,} images have no scene graph: {some(missing)}. "
      "Set --config.graphs.missing=skip to leave them out of every split, or =empty "
      "to give them empty graphs."
    )
  if missing:
    _log.info("%d images get an empty graph: %s", len(missing), some(missing))


def _best_graphs(store: Store, ids: list[str], config: ConfigDict) -> dict[str, Graph]:
  found = _read(store, ids)
  limits = config.graphs.max_objects, config.graphs.max_relations
  empty = Graph.certain([], np.zeros(0), [])
  return {
    i: graphs.keep_best(Graph(**found[i]), *limits) if i in found else empty
    for i in ids
  }
