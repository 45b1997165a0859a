"""A store: ArrayRecord shards with one record for each image, and their manifest."""

import concurrent.futures
import contextlib
import copy
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow_datasets as tfds
from array_record.python import array_record_module as array_record
from etils.epath import Path

from sgcap_jax._errors import UserError
from sgcap_jax._runtime import hosts, storage, terminal
from sgcap_jax.data._io.issues import DataIssues
from sgcap_jax.data._records import Record
from sgcap_jax.data._store import digests
from sgcap_jax.data._store.builders import Builder
from sgcap_jax.data._store.digests import Fingerprint
from sgcap_jax.data._store.reader import Reader, open_shard, serialize

_MANIFEST = "manifest.json"


@dataclasses.dataclass(frozen=True)
class Manifest:
  fingerprint: Fingerprint
  origin: str
  ids: Sequence[str]
  issues: DataIssues


def _write_manifest(folder: Path, manifest: Manifest) -> None:
  content = dataclasses.asdict(manifest.fingerprint) | {
    "origin": manifest.origin,
    "ids": manifest.ids,
    "flaws": vars(manifest.issues),  # Released stores have them under this key.
  }
  storage.write_json(
    folder / _MANIFEST, content | {"digest": digests.of_value(content)}, None
  )


def _read_manifest(folder: Path) -> Manifest | None:
  """Reads a manifest; None if it is absent or damaged. Older ones have no digest."""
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
    }:
      fingerprint = Fingerprint(settings, inputs)
      if (
        fingerprint.key == folder.parent.name
        and all(isinstance(image_id, str) for image_id in ids)
        and issues.keys() <= vars(DataIssues()).keys()
      ):
        return Manifest(fingerprint, origin, ids, DataIssues(**issues))
  return None


_log = logging.getLogger(__name__)
_SPLIT = "images"  # The TFDS split. Ours are a field of the captions store.
_DESCRIPTION = ("features.json", "dataset_info.json")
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
  to_compute: int  # The others are copied from an earlier store.


class Store:
  """Records in a folder named by their fingerprint, so stale ones are never found.

  The manifest is written first, then each shard followed by a marker that holds its
  size, and TFDS's description last. Hosts share the shards out among them. What is
  damaged counts as not yet written.
  """

  def __init__(
    self,
    builder: type[Builder],
    data_dir: Path,
    fingerprint: Fingerprint,
    origin: str = "",
  ) -> None:
    """`origin` names the data set, to say what changed since its last store."""
    self.fingerprint = fingerprint
    self._origin = origin
    self._data_dir = data_dir
    self._builder = builder(data_dir, fingerprint.key, fingerprint.settings)
    self.path = Path(self._builder.data_dir)

  @functools.cached_property
  def _manifest(self) -> Manifest:
    if not (manifest := _read_manifest(self.path)):
      raise UserError(
        f"{self.path / _MANIFEST} is missing or damaged. `sgcap prepare` writes "
        "it again."
      )
    return manifest

  @functools.cached_property
  def ids(self) -> list[str]:
    return list(self._manifest.ids)

  @property
  def issues(self) -> DataIssues:
    """The issues that were met in its input files."""
    return copy.deepcopy(self._manifest.issues)

  @functools.cached_property
  def _reader(self) -> Reader:
    paths = [path for path, _ in self._shards()]
    return Reader(paths, self._builder.SHARD_SIZE, self._builder.info.features)

  def __len__(self) -> int:
    return len(self.ids)

  def __getitem__(self, position: int) -> Record:
    return self._reader[position]

  def read(self, ids: Sequence[str]) -> dict[str, Record]:
    """The records of those of the images that it has, in its own order."""
    wanted = set(ids)
    records = (self[row] for row, image_id in enumerate(self.ids) if image_id in wanted)
    return {record.pop("image_id"): record for record in records}

  def is_complete(self) -> bool:
    hosts.check_same({self._builder.name: self.fingerprint.key}, "the inputs of")
    return hosts.on_leader(lambda: self._is_described() and not self._missing())

  def images_left(self, ids: Sequence[str]) -> ImagesLeft:
    """What `write` has to do for these images, if each has one input."""
    self.ids = list(ids)

    def count() -> tuple[int, int]:
      shards, reusable = self._shards(), self._reusable_records(self._earlier_stores())
      missing = [i for number in self._missing() for i in shards[number][1]]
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
      one_input_each: the n-th input alone decides the n-th record, so that
        an earlier store with the same settings and input can supply it.
      issues: kept, so that a later command can report them without reading the files.
    """
    earlier = self._earlier_stores()
    if earlier:
      _log.info(
        "%s: making a new store, since the settings or inputs differ from those of the "
        "last one (%s).",
        self._builder.name,
        "; ".join(_plain_changes(earlier[0].fingerprint, self.fingerprint)),
      )
    manifest = Manifest(self.fingerprint, self._origin, ids, issues or DataIssues())
    hosts.on_leader(lambda: _write_manifest(self.path, manifest))
    self._manifest, self.ids = manifest, list(ids)
    reusable = self._reusable_records(earlier) if one_input_each else {}

    shards = self._shards()
    missing = [shards[number] for number in hosts.on_leader(self._missing)]
    done = len(ids) - sum(len(members) for _, members in missing)
    if done:
      _log.info(
        "%s: going on after %d of %d images.", self._builder.name, done, len(ids)
      )
    features = self._builder.info.features
    ours = hosts.share(missing)
    total = sum(len(members) for _, members in ours)
    with terminal.progress_bar(self._builder.name, total, "image") as bar:
      for path, members in ours:
        kept = {i: x for i in members if i in reusable and (x := reusable[i]())}
        fresh = make_records([i for i in members if i not in kept])
        with _writing(path) as add:
          for image_id in members:
            if image_id in kept:
              add(kept[image_id])
            else:
              add(serialize({"image_id": image_id, **next(fresh)}, features))
            bar.update()
    hosts.wait()
    hosts.on_leader(self._describe)

  def _is_described(self) -> bool:
    described = all(digests.read_cache(self.path / name) for name in _DESCRIPTION)
    return described and _read_manifest(self.path) is not None

  def _missing(self) -> list[int]:
    with concurrent.futures.ThreadPoolExecutor(16) as pool:  # They may be remote.
      are_done = pool.map(lambda shard: _is_done(*shard), self._shards())
      return [number for number, is_done in enumerate(are_done) if not is_done]

  def _describe(self) -> None:
    shards, info = self._shards(), self._builder.info
    split = tfds.core.SplitInfo(
      name=_SPLIT,
      shard_lengths=[len(members) for _, members in shards],
      num_bytes=sum(path.stat().length for path, _ in shards),
      filename_template=self._template,
    )
    info.set_splits(tfds.core.SplitDict([split]))
    storage.write_json(self.path / "features.json", info.features.to_json())
    with storage.replacing(self.path / "dataset_info.json") as scratch:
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
    found = []
    for folder in storage.children(self.path.parent.parent):
      path = folder / self.path.name
      manifest = _read_manifest(path) if path != self.path else None
      if manifest and manifest.origin == self._origin:
        found.append((storage.modified(path / _MANIFEST), manifest.fingerprint))
    found.sort(key=lambda pair: pair[0], reverse=True)
    return [
      Store(type(self._builder), self._data_dir, fingerprint)
      for _, fingerprint in found
    ]

  def _reusable_records(self, earlier: list["Store"]) -> dict[str, Callable[[], bytes]]:
    """For each image that a finished shard elsewhere holds, how to fetch its bytes.

    They are empty if the record is damaged.
    """
    # One reader at a time: neighbours here are neighbours there.
    reader = functools.lru_cache(maxsize=1)(open_shard)

    def fetch(path: Path, position: int) -> bytes:
      try:
        return reader(path).read([position])[0]
      except RuntimeError:
        return b""

    wanted = dict(zip(self.ids, self.fingerprint.inputs.values(), strict=True))
    reusable: dict[str, Callable[[], bytes]] = {}
    for store in earlier:
      is_alike = store.fingerprint.settings == self.fingerprint.settings
      if not is_alike or len(store) != len(store.fingerprint.inputs):
        continue
      held = dict(zip(store.ids, store.fingerprint.inputs.values(), strict=True))
      for path, members in filter(lambda shard: _is_done(*shard), store._shards()):
        for position, image_id in enumerate(members):
          if held[image_id] == wanted.get(image_id):
            reusable.setdefault(image_id, functools.partial(fetch, path, position))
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
  return described + new.input_changes(old)


@contextlib.contextmanager
def _writing(shard: Path) -> Iterator[Callable[[bytes], None]]:
  """Yields the function that adds a record."""

  def checked(action: Callable[..., Any], *arguments: Any) -> Any:
    try:
      return action(*arguments)
    except RuntimeError as error:  # ArrayRecord's kind for a full disk.
      raise UserError(f"Cannot write {shard}: {error}.") from error

  with storage.replacing(shard) as scratch:
    options = "group_size:1,uncompressed"
    writer = checked(array_record.ArrayRecordWriter, str(scratch), options)
    yield functools.partial(checked, writer.write)
    checked(writer.close)
    size = scratch.stat().st_size
  storage.write_json(_marker(shard), size)


def _marker(shard: Path) -> Path:
  return shard.parent / "done" / shard.name


def _is_done(shard: Path, members: Sequence[str]) -> bool:
  """Whether a shard is whole. Where its marker is damaged, it is read through."""
  marker = _marker(shard)
  if not (marker.exists() and shard.exists()):
    return False
  size = shard.stat().length
  with contextlib.suppress(UserError):
    if isinstance(noted := storage.read_json(marker), int):
      return noted == size
  try:
    is_whole = len(open_shard(shard).read_all()) == len(members)
  except RuntimeError:
    return False
  if is_whole:
    digests.write_cache(marker, size)
  return is_whole
