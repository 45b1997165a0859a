"""Hashes values and files, and caches computed results on disk.

Every cache here can be recomputed. A corrupt cache is treated as empty, and a failure
to write one is ignored.
"""

import concurrent.futures
import dataclasses
import functools
import hashlib
import json
import logging
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from etils.epath import Path

from sgcap_jax._errors import UserError, some
from sgcap_jax._runtime import file_versions, hosts, storage
from sgcap_jax.data._io import packed_photos

_log = logging.getLogger(__name__)
T = TypeVar("T")
# Nothing is cached for a file that changed in the last 3 seconds. A second change in
# the same clock tick would keep its timestamp, and leave the cache stale.
_SETTLE_NS = 3 * 10**9
_READING_THREADS = 8
_MOST_NAMED_FILES = 20  # A longer list of input files gets one combined hash.
_DIGEST = re.compile("[0-9a-f]{24}")


@dataclasses.dataclass(frozen=True)
class Fingerprint:
  """The settings and input hashes that together form prepared data's cache key."""

  settings: dict[str, Any]  # Pretrained weights appear here as their hash.
  inputs: dict[str, str]  # the hash of each input file, by its name

  @property
  def key(self) -> str:
    return of_value([self.settings, list(self.inputs.items())])

  def changes_since(self, old: "Fingerprint") -> list[str]:
    """Describes each setting and input that differs from the `old` fingerprint's."""
    return [*changes(old.settings, self.settings).values(), *self.input_changes(old)]

  def input_changes(self, old: "Fingerprint") -> list[str]:
    """Names the inputs that were changed, added or removed since `old`."""
    now, was = self.inputs, old.inputs
    groups = {
      "changed": [name for name in now if was.get(name, now[name]) != now[name]],
      "added": [name for name in now if name not in was],
      "removed": [name for name in was if name not in now],
    }
    return [f"{how}: {some(names)}" for how, names in groups.items() if names]


def changes(was: Mapping[str, object], now: Mapping[str, object]) -> dict[str, str]:
  """Returns "KEY was A and is B" for each key whose value differs, sorted by key."""
  return {
    key: f"{key} was {was.get(key)!r} and is {now.get(key)!r}"
    for key in sorted({*was, *now})
    if was.get(key) != now.get(key)
  }


def input_hashes(paths: list[Path], data_dir: Path) -> dict[str, str]:
  """Maps each file's name to its hash. A long list of files gets one combined hash."""
  if len(paths) > _MOST_NAMED_FILES:
    hashes = of_many(paths, data_dir)
    return {"the files": of_value([[path.name for path in paths], hashes])}
  inputs: dict[str, str] = {}
  for path, digest in zip(paths, of_files(paths, data_dir), strict=True):
    inputs[path.name] = inputs.get(path.name, "") + digest
  return inputs


def of_value(value: object) -> str:
  """Hashes a JSON-serialisable value."""
  return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]


def hashed_fraction(image_id: str, salt: str) -> float:
  """Draws a number in [0, 1) that depends only on the image's id and the salt."""
  digest = hashlib.sha256(f"{salt}:{image_id}".encode()).digest()
  return int.from_bytes(digest[:6]) / 2**48


def is_digest(value: object) -> bool:
  """Tells whether `value` is a string that starts with a 24-digit hexadecimal hash."""
  return isinstance(value, str) and bool(_DIGEST.match(value))


def joined(paths: Sequence[Path], cache_dir: Path | None) -> str:
  """Hashes each file, and joins the hashes into one string."""
  return "".join(of_files(paths, cache_dir))


def of_many(paths: Sequence[Path], cache_dir: Path) -> list[str]:
  """Returns each file's hash, dividing the reading among the hosts."""
  listing = {"their number": len(paths), "names": of_value([p.name for p in paths])}
  hosts.check_same(listing, "their files")
  shares = hosts.gather(of_files(hosts.share(paths), cache_dir))
  return [shares[i % len(shares)][i // len(shares)] for i in range(len(paths))]


def of_files(paths: Sequence[Path], cache_dir: Path | None) -> list[str]:
  """Returns each file's hash. Hashes of unchanged files are cached in `cache_dir`.

  A photograph inside a shard is not read, since its path contains its hash.
  """
  packed = list(map(packed_photos.digest_in, paths))
  names = [_full_name(x) for x, digest in zip(paths, packed, strict=True) if not digest]
  key = of_value([hosts.index(), names])  # Each host may see other inode numbers.
  cache = cache_dir and cache_dir / "sgcap_digests" / f"{key}.json"
  stored = read_cache(cache) if cache else {}
  entries = {name: entry for name, entry in stored.items() if _is_entry(entry)}
  began = time.time_ns()
  versions = _file_versions(names)
  changed = [x for x in versions if entries.get(x, [None])[0] != versions[x]]
  with concurrent.futures.ThreadPoolExecutor(_READING_THREADS) as pool:
    fresh = dict(zip(changed, pool.map(_hash_file, changed), strict=True))
  hashes = {name: fresh.get(name) or entries[name][1] for name in versions}
  settled = {
    name: [version, hashes[name]]
    for name, version in versions.items()
    if began - version[-1] > _SETTLE_NS
  }
  if cache and settled != entries:
    write_cache(cache, settled)
  unpacked = (hashes[name] for name in names)
  return [digest or next(unpacked) for digest in packed]


def _hash_file(name: str) -> str:
  with storage.open_binary(Path(name)) as file:
    return packed_photos.digest_of_file(file)


def _is_entry(entry: object) -> bool:
  """Tells whether a hash-cache entry has the valid form [file metadata, hash]."""
  match entry:
    case [list(), str(digest)]:
      return bool(_DIGEST.fullmatch(digest))
  return False


def _full_name(path: Path) -> str:
  return str(path) if storage.is_remote(path) else os.path.abspath(path)


def _file_versions(names: Sequence[str]) -> dict[str, list[Any]]:
  """Returns metadata for each file, as a list that changes when the file is written.

  The last item is the file's ctime, or 0 in a cloud bucket.
  """
  file_versions.note(names)
  list_folder = functools.cache(storage.versions)

  def version(name: str) -> list[Any]:
    if storage.is_remote(name):
      return [list_folder(Path(name).parent).get(Path(name).name), 0]
    return file_versions.of(name)

  return {name: version(name) for name in names}


def read_cache(path: Path) -> dict[str, Any]:
  """Reads a JSON object. A missing or damaged file gives an empty one."""
  try:
    content = storage.read_json(path) if path.exists() else None
  except (UserError, OSError):
    return {}
  return content if isinstance(content, dict) else {}


def write_cache(path: Path, value: object) -> None:
  """Writes `value` as JSON. A failure, such as a full disk, is only logged."""
  try:
    storage.write_json(path, value, indent=None)
  except UserError as error:
    _log.debug("%s", error)


def remembered(data_dir: Path, key: object, compute: Callable[[], object]) -> Any:
  """Returns the JSON value cached on disk under `key`, calling `compute` on a miss.

  In a multi-host run, host 0 calls `compute` while the other hosts wait.
  """
  path = _cache_path(data_dir, key)
  computed = functools.cache(lambda: _with_checksum(compute()))
  hosts.on_leader(
    lambda: None if _read_checked(path) else write_cache(path, computed())
  )
  return (_read_checked(path) or computed())["value"]


def remembered_of_files(
  paths: Sequence[Path], cache_dir: Path, what: str, compute: Callable[[Path], T]
) -> Iterator[T]:
  """Yields `compute(path)` for each file, from a cache unless the file has changed.

  Hosts do not synchronise here, so code that runs on only one host may call this.
  """
  began = time.time_ns()
  names = {path: _full_name(path) for path in paths}
  versions = _file_versions(list(names.values()))
  caches = {p: _cache_path(cache_dir, [what, x, versions[x]]) for p, x in names.items()}
  if new := sum(not cache.exists() for cache in caches.values()):
    _log.info("Reading %d files for the %s. It is cached in %s.", new, what, cache_dir)

  def read_or_compute(path: Path) -> T:
    if not (entry := _read_checked(caches[path])):
      entry = _with_checksum(compute(path))
      if began - versions[names[path]][-1] > _SETTLE_NS:
        write_cache(caches[path], entry)
    return entry["value"]

  with concurrent.futures.ThreadPoolExecutor(_READING_THREADS) as pool:
    yield from pool.map(read_or_compute, paths)


def _cache_path(cache_dir: Path, key: object) -> Path:
  return cache_dir / "sgcap_surveys" / f"{of_value(key)}.checked.json"


def _with_checksum(value: object) -> dict[str, Any]:
  """Returns `value` after a JSON round trip, with a checksum to detect corruption."""
  value = json.loads(json.dumps(value))
  return {"value": value, "digest": of_value(value)}


def _read_checked(path: Path) -> dict[str, Any] | None:
  """Reads a cached {"value", "digest"} dict, or returns None if missing or corrupt."""
  entry = read_cache(path)
  is_whole = "value" in entry and entry.get("digest") == of_value(entry["value"])
  return entry if is_whole else None
