"""A store: ArrayRecord shards with one record for each image, written once."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import tensorflow_datasets as tfds
import tqdm
from array_record.python import array_record_module as array_record

from sgcap_jax import _files
from sgcap_jax._data.builders import Builder
from sgcap_jax._data.reader import Reader
from sgcap_jax._data.recipes import Recipe

_log = logging.getLogger(__name__)
Record = dict[str, Any]
_SPLIT = "images"  # The TFDS split. Ours are a field of the captions store.
_MANIFEST = "manifest.json"


class Store:
  """Records in a folder named by their recipe's key, so stale ones are never found.

  The manifest is written first, then each shard followed by a marker that holds its
  size, and TFDS's description last.
  """

  def __init__(
    self, builder: type[Builder], data_dir: Path, recipe: Recipe, origin: str = ""
  ) -> None:
    """`origin` names the data set, to say what changed since its last store."""
    self.recipe = recipe
    self._origin = origin
    self._data_dir = data_dir
    self._builder = builder(data_dir, recipe.key, recipe.settings)
    self.path = Path(self._builder.data_dir)

  @functools.cached_property
  def ids(self) -> list[str]:
    return _files.read_json(self.path / _MANIFEST)["ids"]

  @functools.cached_property
  def _reader(self) -> Reader:
    paths = [path for path, _ in self._shards()]
    return Reader(paths, self._builder.SHARD_SIZE, self._builder.info.features)

  def __len__(self) -> int:
    return len(self.ids)

  def __getitem__(self, position: int) -> Record:
    return self._reader[position]

  def is_complete(self) -> bool:
    described = (self.path / "dataset_info.json").exists()
    return described and all(_is_done(path) for path, _ in self._shards())

  def write(
    self,
    ids: Sequence[str],
    make_records: Callable[[Sequence[str]], Iterator[Record]],
    one_input_each: bool = False,
  ) -> None:
    """Writes the shards that are not there yet.

    Args:
      ids: the images, in order.
      make_records: yields the records of the ids that it is given.
      one_input_each: the recipe's n-th input alone decides the n-th record, so that
        an earlier store with the same settings and input can supply it.
    """
    earlier = self._earlier_stores()
    self._report_changes(earlier)
    manifest = dataclasses.asdict(self.recipe) | {"origin": self._origin, "ids": ids}
    _files.write_json(self.path / _MANIFEST, manifest, indent=None)
    reusable = self._reusable_records(earlier) if one_input_each else {}

    shards = self._shards()
    missing = [(path, members) for path, members in shards if not _is_done(path)]
    done = len(ids) - sum(len(members) for _, members in missing)
    if done:
      _log.info(
        "%s: going on after %d of %d images.", self._builder.name, done, len(ids)
      )
    serialize = self._builder.info.features.serialize_example
    with tqdm.tqdm(
      desc=self._builder.name, total=len(ids), initial=done, unit="image", mininterval=1
    ) as bar:
      for path, members in missing:
        fresh = make_records([i for i in members if i not in reusable])
        with _files.replacing(path) as scratch:
          writer = array_record.ArrayRecordWriter(
            str(scratch), "group_size:1,uncompressed"
          )
          for image_id in members:
            if image_id in reusable:
              writer.write(reusable[image_id]())
            else:
              writer.write(serialize({"image_id": image_id, **next(fresh)}))
            bar.update()
          writer.close()
        _files.write_json(_marker(path), path.stat().st_size)

    split = tfds.core.SplitInfo(
      name=_SPLIT,
      shard_lengths=[len(members) for _, members in shards],
      num_bytes=sum(path.stat().st_size for path, _ in shards),
      filename_template=self._template,
    )
    self._builder.info.set_splits(tfds.core.SplitDict([split]))
    self._builder.info.features.save_config(self.path)
    with _files.replacing(self.path / "dataset_info.json") as scratch:
      scratch.write_text(self._builder.info.as_json)

  @property
  def _template(self) -> tfds.core.ShardedFileTemplate:
    return tfds.core.ShardedFileTemplate(
      data_dir=self._builder.data_path,
      dataset_name=self._builder.name,
      split=_SPLIT,
      filetype_suffix="array_record",
    )

  def _shards(self) -> list[tuple[Path, list[str]]]:
    size = self._builder.SHARD_SIZE
    groups = [self.ids[start : start + size] for start in range(0, len(self), size)]
    paths = self._template.sharded_filepaths(len(groups))
    return [(Path(path), group) for path, group in zip(paths, groups, strict=True)]

  def _earlier_stores(self) -> list["Store"]:
    """Other stores of this kind and data set, newest first."""
    paths = self.path.parent.parent.glob(f"*/{self.path.name}/{_MANIFEST}")
    stores = []
    for path in sorted(paths, key=lambda path: -path.stat().st_mtime_ns):
      manifest = _files.read_json(path)
      if path.parent != self.path and manifest["origin"] == self._origin:
        recipe = Recipe(manifest["settings"], manifest["inputs"])
        stores.append(Store(type(self._builder), self._data_dir, recipe))
    return stores

  def _report_changes(self, earlier: list["Store"]) -> None:
    if earlier:
      changes = "; ".join(self.recipe.changes_since(earlier[0].recipe))
      _log.info("%s: preparing again (%s).", self._builder.name, changes)

  def _reusable_records(self, earlier: list["Store"]) -> dict[str, Callable[[], bytes]]:
    """For each image that a finished shard elsewhere holds, how to fetch its bytes."""
    # One reader at a time: neighbours here are neighbours there.
    reader = functools.lru_cache(maxsize=1)(array_record.ArrayRecordReader)

    def fetch(path: Path, position: int) -> bytes:
      return reader(str(path), "readahead_buffer_size:0").read([position])[0]

    wanted = dict(zip(self.ids, self.recipe.inputs.values(), strict=True))
    reusable: dict[str, Callable[[], bytes]] = {}
    for store in earlier:
      if store.recipe.settings != self.recipe.settings:
        continue
      held = dict(zip(store.ids, store.recipe.inputs.values(), strict=True))
      for path, members in filter(lambda shard: _is_done(shard[0]), store._shards()):
        for position, image_id in enumerate(members):
          if held[image_id] == wanted.get(image_id):
            reusable.setdefault(image_id, functools.partial(fetch, path, position))
    return reusable


def _marker(shard: Path) -> Path:
  return shard.parent / "done" / shard.name


def _is_done(shard: Path) -> bool:
  marker = _marker(shard)
  both_exist = marker.exists() and shard.exists()
  return both_exist and _files.read_json(marker) == shard.stat().st_size
