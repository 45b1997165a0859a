"""A store: ArrayRecord shards with one record for each image, and their manifest."""

import concurrent.futures
import contextlib
import copy
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import tensorflow_datasets as tfds
from array_record.python.array_record_module import ArrayRecordWriter
from etils.epath import Path

from sgcap_jax._errors import UserError
from sgcap_jax._runtime import hosts, storage, terminal
from sgcap_jax.data._io.issues import DataIssues
from sgcap_jax.data._records import Record
from sgcap_jax.data._store import builders, digests
from sgcap_jax.data._store.digests import Fingerprint

_log = logging.getLogger(__name__)
_MANIFEST = "manifest.json"
_TFDS_FILES = ("features.json", "dataset_info.json")
_TFDS_SPLIT = "images"  # TFDS sees one split. Train, val and test are in the records.
# What the log calls the settings of a fingerprint that are not config keys.
_INTERNAL_SETTINGS = {
  "as COCO": "the use of COCO's ids and splits",
  "count": "the number of regions",
  "index": "the training images or captions that the graphs come from",
  "parser": "the parser",
  "rules": "the way in which sgcap reads files",
  "tokenizer": "the tokeniser's version",
  "width": "the width of the features",
}


class ImagesLeft(NamedTuple):
  to_write: int
  to_compute: int  # The rest of `to_write` are copied from an earlier store.


class _Manifest(NamedTuple):
  """What a store was made from, and the images that it holds."""

  fingerprint: Fingerprint
  origin: str
  ids: Sequence[str]
  issues: DataIssues

  def write(self, folder: Path) -> None:
    content = dataclasses.asdict(self.fingerprint)
    content |= {"origin": self.origin, "ids": self.ids}
    content["flaws"] = vars(self.issues)  # Released stores have them under this key.
    content["digest"] = digests.of_value(content)
    storage.write_json(folder / _MANIFEST, content, indent=None)

  @classmethod
  def read(cls, folder: Path) -> "_Manifest | None":
    """Returns None if the file is missing or damaged. Older ones have no digest."""
    content = digests.read_cache(folder / _MANIFEST)
    if "digest" in content and content.pop("digest") != digests.of_value(content):
      return None
    match content:
      case {
        "settings": dict(settings),
        "inputs": dict(inputs),
        "origin": str(origin),
        "ids": list(ids),
        "flaws": {"handled": dict(), "skipped": list()} as issues,
      } if (
        Fingerprint(settings, inputs).key == folder.parent.name
        and all(isinstance(image_id, str) for image_id in ids)
        and issues.keys() <= vars(DataIssues()).keys()
      ):
        return cls(Fingerprint(settings, inputs), origin, ids, DataIssues(**issues))
    return None


class _StoreShard(NamedTuple):
  """One file of a store. Once it is whole, a marker file gives its size."""

  path: Path
  ids: list[str]

  @property
  def marker(self) -> Path:
    return self.path.parent / "done" / self.path.name

  def is_done(self) -> bool:
    """Checks the shard's size, or reads it through if its marker is damaged."""
    if not (self.marker.exists() and self.path.exists()):
      return False
    size = self.path.stat().length
    with contextlib.suppress(UserError):
      if isinstance(noted := storage.read_json(self.marker), int):
        return noted == size
    with contextlib.suppress(RuntimeError):
      if len(builders.open_shard(self.path).read_all()) == len(self.ids):
        digests.write_cache(self.marker, size)
        return True
    return False

  def write(self, records: Iterable[bytes]) -> None:
    with storage.replacing(self.path) as scratch:
      with self._naming_write_errors():
        writer = ArrayRecordWriter(str(scratch), "group_size:1,uncompressed")
      for record in records:
        with self._naming_write_errors():
          writer.write(record)
      with self._naming_write_errors():
        writer.close()
      size = scratch.stat().st_size
    storage.write_json(self.marker, size)

  @contextlib.contextmanager
  def _naming_write_errors(self) -> Iterator[None]:
    try:
      yield
    except RuntimeError as error:  # ArrayRecord raises this when the disk is full.
      raise UserError(f"Cannot write {self.path}: {error}.") from error


class Store:
  """Records in a folder that their fingerprint names, so stale ones are never read.

  The manifest is written first, then the shards, which the hosts share out, and TFDS's
  description last. A damaged file counts as not yet written. Stores with one `origin`
  are versions of one data set: a new one logs what changed, and may reuse records.
  """

  def __init__(
    self,
    builder: type[builders.Builder],
    data_dir: Path,
    fingerprint: Fingerprint,
    origin: str = "",
  ) -> None:
    self.fingerprint = fingerprint
    self._origin = origin
    self._data_dir = data_dir
    self._builder = builder(data_dir, fingerprint.key, fingerprint.settings)
    self.path = Path(self._builder.data_dir)

  @functools.cached_property
  def _manifest(self) -> _Manifest:
    if not (manifest := _Manifest.read(self.path)):
      file = self.path / _MANIFEST
      raise UserError(f"{file} is missing or damaged. `sgcap prepare` writes it again.")
    return manifest

  @functools.cached_property
  def ids(self) -> list[str]:
    return list(self._manifest.ids)

  @property
  def issues(self) -> DataIssues:
    """The issues that were found in the input files when the store was written."""
    return copy.deepcopy(self._manifest.issues)

  @functools.cached_property
  def _reader(self) -> builders.RecordReader:
    paths, builder = [shard.path for shard in self._shards()], self._builder
    return builders.RecordReader(paths, builder.SHARD_SIZE, builder.info.features)

  def __len__(self) -> int:
    return len(self.ids)

  def __getitem__(self, position: int) -> Record:
    return self._reader[position]

  def read(self, ids: Sequence[str]) -> dict[str, Record]:
    """Reads these images' records, in the store's order. Unknown ids are ignored."""
    wanted = set(ids)
    records = (self[row] for row, image_id in enumerate(self.ids) if image_id in wanted)
    return {record.pop("image_id"): record for record in records}

  def is_complete(self) -> bool:
    def check() -> bool:
      is_described = all(digests.read_cache(self.path / name) for name in _TFDS_FILES)
      has_manifest = bool(_Manifest.read(self.path))
      return is_described and has_manifest and not self._missing()

    hosts.check_same({self._builder.name: self.fingerprint.key}, "the inputs of")
    return hosts.on_leader(check)

  def images_left(self, ids: Sequence[str]) -> ImagesLeft:
    """Counts the work that `write(ids, ..., one_input_each=True)` still has to do."""
    self.ids = list(ids)

    def count() -> tuple[int, int]:
      shards = self._shards()
      reusable = self._reusable_records(self._earlier_stores())
      missing = [i for number in self._missing() for i in shards[number].ids]
      return len(missing), sum(i not in reusable for i in missing)

    return ImagesLeft(*hosts.on_leader(count))

  def write(
    self,
    ids: Sequence[str],
    make_records: Callable[[Sequence[str]], Iterator[Record]],
    one_input_each: bool = False,
    issues: DataIssues | None = None,
  ) -> None:
    """Writes the shards that are not there yet.

    Args:
      ids: the images, in order.
      make_records: yields the records of the ids that it is given.
      one_input_each: whether the fingerprint's n-th input alone decides the n-th
        record. If so, an earlier store with the same settings may supply the record.
      issues: the flaws in the input files, stored for later commands to report.
    """
    name = self._builder.name
    if earlier := self._earlier_stores():
      changes = "; ".join(_plain_changes(earlier[0].fingerprint, self.fingerprint))
      _log.info("%s: making a new store, because %s.", name, changes)
    manifest = _Manifest(self.fingerprint, self._origin, ids, issues or DataIssues())
    hosts.on_leader(lambda: manifest.write(self.path))
    self._manifest, self.ids = manifest, list(ids)
    reusable = self._reusable_records(earlier) if one_input_each else {}
    features = self._builder.info.features

    def serialized(ids: list[str], on_each: Callable[[], object]) -> Iterator[bytes]:
      reused = {i: data for i in ids if i in reusable and (data := reusable[i]())}
      fresh = make_records([i for i in ids if i not in reused])
      for i in ids:
        record = {} if i in reused else {"image_id": i, **next(fresh)}
        yield reused.get(i) or builders.serialize(record, features)
        on_each()

    shards = self._shards()
    missing = [shards[number] for number in hosts.on_leader(self._missing)]
    if done := len(ids) - sum(len(shard.ids) for shard in missing):
      _log.info("%s: going on after %d of %d images.", name, done, len(ids))
    share = hosts.share(missing)
    with terminal.progress_bar(name, sum(len(x.ids) for x in share), "image") as bar:
      for shard in share:
        shard.write(serialized(shard.ids, bar.update))
    hosts.wait()
    hosts.on_leader(self._describe_to_tfds)

  def finished_records(self) -> Iterator[tuple[str, Path, int]]:
    """Yields the image id, shard and row of each record that is in a whole shard."""
    for shard in filter(_StoreShard.is_done, self._shards()):
      yield from ((image_id, shard.path, row) for row, image_id in enumerate(shard.ids))

  def _missing(self) -> list[int]:
    with concurrent.futures.ThreadPoolExecutor(16) as pool:  # Shards may be remote.
      are_done = pool.map(_StoreShard.is_done, self._shards())
      return [number for number, is_done in enumerate(are_done) if not is_done]

  def _describe_to_tfds(self) -> None:
    shards = self._shards()
    info = self._builder.info
    split = tfds.core.SplitInfo(
      name=_TFDS_SPLIT,
      shard_lengths=[len(shard.ids) for shard in shards],
      num_bytes=sum(shard.path.stat().length for shard in shards),
      filename_template=self._template(),
    )
    info.set_splits(tfds.core.SplitDict([split]))
    storage.write_json(self.path / "features.json", info.features.to_json())
    storage.write_text(self.path / "dataset_info.json", info.as_json)

  def _template(self) -> tfds.core.ShardedFileTemplate:
    return tfds.core.ShardedFileTemplate(
      data_dir=self._builder.data_path,
      dataset_name=self._builder.name,
      split=_TFDS_SPLIT,
      filetype_suffix="array_record",
    )

  def _shards(self) -> list[_StoreShard]:
    size = self._builder.SHARD_SIZE
    groups = [self.ids[start : start + size] for start in range(0, len(self), size)]
    paths = self._template().sharded_filepaths(len(groups))
    return list(map(_StoreShard, map(Path, paths), groups))

  def _earlier_stores(self) -> list["Store"]:
    """Lists the other stores of this kind and origin, newest first."""
    stores = []
    for folder in storage.children(self.path.parent.parent):
      path = folder / self.path.name
      manifest = _Manifest.read(path) if path != self.path else None
      if manifest and manifest.origin == self._origin:
        stores.append(Store(type(self._builder), self._data_dir, manifest.fingerprint))
    return sorted(stores, key=lambda x: -storage.modified(x.path / _MANIFEST))

  def _reusable_records(self, earlier: list["Store"]) -> dict[str, Callable[[], bytes]]:
    """Finds the records that earlier stores made from the same settings and input.

    Returns a function for each image id, which gives the bytes, or b"" if damaged.
    """
    # One open shard is enough, since the stores have their images in the same order.
    open_shard = functools.lru_cache(maxsize=1)(builders.open_shard)

    def fetch(path: Path, row: int) -> bytes:
      try:
        return open_shard(path).read([row])[0]
      except RuntimeError:
        return b""

    wanted = dict(zip(self.ids, self.fingerprint.inputs.values(), strict=True))
    reusable: dict[str, Callable[[], bytes]] = {}
    for store in earlier:
      settings, inputs = store.fingerprint.settings, store.fingerprint.inputs
      if settings == self.fingerprint.settings and len(store) == len(inputs):
        held = dict(zip(store.ids, inputs.values(), strict=True))
        for image_id, path, row in store.finished_records():
          if held[image_id] == wanted.get(image_id):
            reusable.setdefault(image_id, functools.partial(fetch, path, row))
    return reusable


def _plain_changes(old: Fingerprint, new: Fingerprint) -> list[str]:
  """Describes what differs for the log, without hashes and internal names."""
  described = []
  for key, change in digests.changes(old.settings, new.settings).items():
    was, now = old.settings.get(key), new.settings.get(key)
    if key in _INTERNAL_SETTINGS:
      change = f"{_INTERNAL_SETTINGS[key]} changed"
    elif was is None or now is None:
      change = f"{key} is {'now' if was is None else 'no longer'} used"
    elif digests.is_digest(was) or digests.is_digest(now):
      change = f"the weights that {key} names changed"
    described.append(change)
  return described + [f"these inputs were {x}" for x in new.input_changes(old)]
