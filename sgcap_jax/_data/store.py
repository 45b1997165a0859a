"""A store: ArrayRecord shards with one record for each image, written once."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow_datasets as tfds
import tqdm
from array_record.python import array_record_module as array_record
from etils.epath import Path

from sgcap_jax import _files, _hosts
from sgcap_jax._data.builders import Builder
from sgcap_jax._data.flaws import Flaws
from sgcap_jax._data.reader import Reader, open_shard, serialize
from sgcap_jax._data.recipes import Recipe
from sgcap_jax._errors import UserError

_log = logging.getLogger(__name__)
Record = dict[str, Any]
_SPLIT = "images"  # The TFDS split. Ours are a field of the captions store.
_MANIFEST = "manifest.json"


class Store:
  """Records in a folder named by their recipe's key, so stale ones are never found.

  The manifest is written first, then each shard followed by a marker that holds its
  size, and TFDS's description last. Hosts share the shards out among them.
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

  @property
  def flaws(self) -> Flaws:
    """Those that were met in its input files."""
    return Flaws(**_files.read_json(self.path / _MANIFEST)["flaws"])

  @functools.cached_property
  def _reader(self) -> Reader:
    paths = [path for path, _ in self._shards()]
    return Reader(paths, self._builder.SHARD_SIZE, self._builder.info.features)

  def __len__(self) -> int:
    return len(self.ids)

  def __getitem__(self, position: int) -> Record:
    return self._reader[position]

  def read(self, ids: Sequence[str]) -> dict[str, Record]:
    """Those of the images that it has, in its own order."""
    wanted = set(ids)
    records = (self[row] for row, image_id in enumerate(self.ids) if image_id in wanted)
    return {record.pop("image_id"): record for record in records}

  def is_complete(self) -> bool:
    _hosts.check_same({self._builder.name: self.recipe.key}, "the inputs of")
    info = self.path / "dataset_info.json"
    return _hosts.on_leader(lambda: info.exists() and not self._missing())

  def write(
    self,
    ids: Sequence[str],
    make_records: Callable[[Sequence[str]], Iterator[Record]],
    one_input_each: bool = False,
    flaws: Flaws | None = None,
  ) -> None:
    """Writes the shards that are not there yet.

    Args:
      ids: the images, in order.
      make_records: yields the records of the ids that it is given.
      one_input_each: the recipe's n-th input alone decides the n-th record, so that
        an earlier store with the same settings and input can supply it.
      flaws: kept, so that a later command can report them without reading the files.
    """
    earlier = self._earlier_stores()
    self._report_changes(earlier)
    manifest = dataclasses.asdict(self.recipe) | {"origin": self._origin, "ids": ids}
    manifest["flaws"] = vars(flaws or Flaws())
    _hosts.on_leader(lambda: _files.write_json(self.path / _MANIFEST, manifest, None))
    reusable = self._reusable_records(earlier) if one_input_each else {}

    shards = self._shards()
    missing = [shards[number] for number in _hosts.on_leader(self._missing)]
    done = len(ids) - sum(len(members) for _, members in missing)
    if done:
      _log.info(
        "%s: going on after %d of %d images.", self._builder.name, done, len(ids)
      )
    features = self._builder.info.features
    ours = _hosts.share(missing)
    with tqdm.tqdm(
      desc=self._builder.name,
      total=sum(len(members) for _, members in ours),
      unit="image",
      mininterval=1,
      disable=not _hosts.is_leader(),
    ) as bar:
      for path, members in ours:
        fresh = make_records([i for i in members if i not in reusable])
        with _writing(path) as add:
          for image_id in members:
            if image_id in reusable:
              add(reusable[image_id]())
            else:
              add(serialize({"image_id": image_id, **next(fresh)}, features))
            bar.update()
    _hosts.wait()
    _hosts.on_leader(self._describe)

  def _missing(self) -> list[int]:
    paths = (path for path, _ in self._shards())
    with concurrent.futures.ThreadPoolExecutor(16) as pool:  # They may be remote.
      return [n for n, is_done in enumerate(pool.map(_is_done, paths)) if not is_done]

  def _describe(self) -> None:
    shards, info = self._shards(), self._builder.info
    split = tfds.core.SplitInfo(
      name=_SPLIT,
      shard_lengths=[len(members) for _, members in shards],
      num_bytes=sum(path.stat().length for path, _ in shards),
      filename_template=self._template,
    )
    info.set_splits(tfds.core.SplitDict([split]))
    _files.write_json(self.path / "features.json", info.features.to_json())
    with _files.replacing(self.path / "dataset_info.json") as scratch:
      scratch.write_text(info.as_json)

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
    folders = _files.children(self.path.parent.parent)
    paths = (folder / self.path.name / _MANIFEST for folder in folders)
    stores = []
    for path in sorted((x for x in paths if x.exists()), key=_files.modified)[::-1]:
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
    reader = functools.lru_cache(maxsize=1)(open_shard)

    def fetch(path: Path, position: int) -> bytes:
      return reader(path).read([position])[0]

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


@contextlib.contextmanager
def _writing(shard: Path) -> Iterator[Callable[[bytes], None]]:
  """Yields the function that adds a record."""

  def checked(action: Callable[..., Any], *arguments: Any) -> Any:
    try:
      return action(*arguments)
    except RuntimeError as error:  # ArrayRecord's kind for a full disk.
      raise UserError(f"Cannot write {shard}: {error}.") from error

  with _files.replacing(shard) as scratch:
    options = "group_size:1,uncompressed"
    writer = checked(array_record.ArrayRecordWriter, str(scratch), options)
    yield functools.partial(checked, writer.write)
    checked(writer.close)
    size = scratch.stat().st_size
  _files.write_json(_marker(shard), size)


def _marker(shard: Path) -> Path:
  return shard.parent / "done" / shard.name


def _is_done(shard: Path) -> bool:
  marker = _marker(shard)
  both_exist = marker.exists() and shard.exists()
  return both_exist and _files.read_json(marker) == shard.stat().length
