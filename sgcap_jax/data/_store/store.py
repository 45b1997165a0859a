"""`Store`, an on-disk cache of prepared data with one ArrayRecord entry per image."""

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
_TFDS_SPLIT = "images"  # One TFDS split holds the train, val and test images alike.
# Readable names, for log messages, of the cache settings that are not config keys.
_INTERNAL_SETTINGS = {
  "as COCO": "the use of COCO's ids and splits",
  "count": "the number of regions",
  "grounder": "the training images or captions that the graphs are learned from",
  "labels": "the labels that the detector looks for",
  "index": "the training images or captions that the graphs come from",
  "parser": "the parser",
  "rules": "the way in which sgcap reads files",
  "tokenizer": "the tokeniser's version",
  "width": "the width of the features",
}


class ImagesLeft(NamedTuple):
  to_write: int
  to_compute: int  # The rest of `to_write` can be copied from an older cache.


class _Manifest(NamedTuple):
  """A cache's `manifest.json`: its settings, input hashes, image ids and issues."""

  fingerprint: Fingerprint
  origin: str
  ids: Sequence[str]
  issues: DataIssues

  def write(self, folder: Path) -> None:
    content = dataclasses.asdict(self.fingerprint)
    content |= {"origin": self.origin, "ids": self.ids}
    content["flaws"] = vars(self.issues)  # Existing caches use the key "flaws".
    content["digest"] = digests.of_value(content)
    storage.write_json(folder / _MANIFEST, content, indent=None)

  @classmethod
  def read(cls, folder: Path) -> "_Manifest | None":
    """Reads `manifest.json` in `folder`. Returns None if it is missing or corrupt."""
    content = digests.read_cache(folder / _MANIFEST)
    # The checksum is optional, since older releases wrote none.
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


def versions(
  builder: type[builders.Builder], data_dir: Path, origin: str
) -> list[Fingerprint]:
  """Lists the fingerprints of a data set's caches of one kind, complete or not."""
  folders = storage.children(data_dir / builder.name)
  manifests = (_Manifest.read(folder / str(builder.VERSION)) for folder in folders)
  return [x.fingerprint for x in manifests if x and x.origin == origin]


class _StoreShard(NamedTuple):
  """One ArrayRecord file. After it is fully written, a marker file records its size."""

  path: Path
  ids: list[str]

  @property
  def marker(self) -> Path:
    return self.path.parent / "done" / self.path.name

  def is_done(self) -> bool:
    """Tells whether the shard is fully written, by the size in its marker file.

    If the marker is corrupt, the shard's records are counted instead.
    """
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
  """An on-disk cache of prepared data, with one record per image.

  The folder is named by a hash of the settings and inputs (`fingerprint`), so stale
  data is never read. `manifest.json`, which lists the settings and image ids, is
  written first. The hosts then share the writing of the shards, and the TFDS metadata
  comes last. A corrupt file counts as not yet written.

  Stores with the same `origin` are versions of one data set. A new version logs what
  changed, and may copy records from older ones.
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
    """The problems found in the input files when this cache was written."""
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
    """Returns the records of `ids` by id, in stored order. Unknown ids are ignored."""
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
    """Counts the images in `ids` that are not cached yet.

    It also counts how many of those must be computed, as no older cache has a copy.
    """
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
    """Writes the cache, skipping shards that an interrupted run already finished.

    Args:
      ids: the images, in order.
      make_records: yields the records of the ids that it is given.
      one_input_each: True if the n-th record depends only on the n-th input file.
        Records can then be copied from an older cache with the same settings.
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
    """Yields (image id, shard path, row) for each record in a fully written shard."""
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
    """Lists the other cached versions of this data set, newest first."""
    builder = type(self._builder)
    others = versions(builder, self._data_dir, self._origin)
    stores = [
      Store(builder, self._data_dir, x) for x in others if x.key != self.fingerprint.key
    ]
    return sorted(stores, key=lambda x: -storage.modified(x.path / _MANIFEST))

  def _reusable_records(self, earlier: list["Store"]) -> dict[str, Callable[[], bytes]]:
    """Finds records in the `earlier` caches whose settings and input are unchanged.

    Returns a loader for each image id. It gives the record's bytes, or b"" if corrupt.
    """
    # One open shard is enough, since old and new caches list images in the same order.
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
  """Lists the changed settings and inputs in readable words, for a log message."""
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
