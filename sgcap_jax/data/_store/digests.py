"""Hashes of values and files, fingerprints of prepared data, and caches by hash."""

import concurrent.futures
import dataclasses
import functools
import hashlib
import json
import logging
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

from etils.epath import Path

from sgcap_jax._errors import UserError, some
from sgcap_jax._runtime import hosts, storage
from sgcap_jax.data._io import packed_photos

_log = logging.getLogger(__name__)
# A file this young could change again within one tick of its file system's clock.
_SETTLE_NS = 3 * 10**9
T = TypeVar("T")
_READERS = 8  # threads
_DIGEST = re.compile("[0-9a-f]{24}")


def of_value(value: object) -> str:
  return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]


def read_cache(path: Path) -> dict[str, Any]:
  """Reads a JSON object that can be made again. A damaged file counts as empty."""
  try:
    found = storage.read_json(path) if path.exists() else None
  except (UserError, OSError):
    return {}
  return found if isinstance(found, dict) else {}


def write_cache(path: Path, value: object) -> None:
  """Writes a cache, unless the folder is read-only or full."""
  try:
    storage.write_json(path, value, indent=None)
  except UserError as error:
    _log.debug("%s", error)


def remembered(data_dir: Path, key: object, compute: Callable[[], Any]) -> Any:
  """A JSON value that `key` decides. The leader computes it, and only once."""
  path = _survey_path(data_dir, key)
  computed = functools.cache(lambda: _checked(compute()))
  hosts.on_leader(
    lambda: None if _read_checked(path) else write_cache(path, computed())
  )
  return (_read_checked(path) or computed())["value"]


def remembered_of_files(
  paths: Sequence[Path], cache_dir: Path, what: str, compute: Callable[[Path], T]
) -> Iterator[T]:
  """Yields a JSON value of each file, computed again only if the file was written.

  No host waits for another, so this may be called within `remembered`.
  """
  began, listed = time.time_ns(), functools.cache(storage.versions)
  stamps = {path: _stamp(_full_name(path), listed) for path in paths}
  caches = {x: _survey_path(cache_dir, [what, _full_name(x), stamps[x]]) for x in paths}
  if new := sum(not cache.exists() for cache in caches.values()):
    _log.info("Reading %d files for the %s, which %s keeps.", new, what, cache_dir)

  def value_of(path: Path) -> T:
    if not (entry := _read_checked(caches[path])):
      entry = _checked(compute(path))
      if began - stamps[path][-1] > _SETTLE_NS:
        write_cache(caches[path], entry)
    return cast(T, entry["value"])

  with concurrent.futures.ThreadPoolExecutor(_READERS) as pool:
    yield from pool.map(value_of, paths)


def _survey_path(cache_dir: Path, key: object) -> Path:
  return cache_dir / "sgcap_surveys" / f"{of_value(key)}.checked.json"


def _checked(value: object) -> dict[str, object]:
  """A value as JSON gives it back, with a hash that shows any later damage."""
  value = json.loads(json.dumps(value))
  return {"value": value, "digest": of_value(value)}


def _read_checked(path: Path) -> dict[str, object] | None:
  entry = read_cache(path)
  is_whole = "value" in entry and entry.get("digest") == of_value(entry["value"])
  return entry if is_whole else None


def joined(paths: Sequence[Path], cache_dir: Path | None) -> str:
  return "".join(of_files(paths, cache_dir))


def of_many(paths: Sequence[Path], cache_dir: Path) -> list[str]:
  """Hashes files as `of_files` does, but each host reads only its share."""
  counted = {"their number": len(paths), "names": of_value([p.name for p in paths])}
  hosts.check_same(counted, "their files")
  shares = hosts.gather(of_files(hosts.share(paths), cache_dir))
  return [shares[i % len(shares)][i // len(shares)] for i in range(len(paths))]


def of_files(paths: Sequence[Path], cache_dir: Path | None) -> list[str]:
  """Hashes files, reading only those that were written since the last call.

  The inode's change time is part of the test, so an edit that keeps size and
  modification time (`cp -p`, `rsync -t`) is still seen.

  A packed photograph is not read, since its path holds its hash.
  """
  packed = list(map(packed_photos.digest_in, paths))
  names = [_full_name(x) for x, digest in zip(paths, packed, strict=True) if not digest]
  key = of_value([hosts.index(), names])  # Hosts may see other inodes.
  cache = cache_dir and cache_dir / "sgcap_digests" / f"{key}.json"
  known = {k: v for k, v in read_cache(cache).items() if _is_entry(v)} if cache else {}
  began, listed = time.time_ns(), functools.cache(storage.versions)
  stamps = {name: _stamp(name, listed) for name in names}
  changed = [name for name in stamps if known.get(name, [None])[0] != stamps[name]]
  with concurrent.futures.ThreadPoolExecutor(_READERS) as pool:
    fresh = dict(zip(changed, pool.map(_of_file, changed), strict=True))
  found = {name: fresh.get(name) or known[name][1] for name in stamps}
  settled = {
    name: [stamp, found[name]]
    for name, stamp in stamps.items()
    if began - stamp[-1] > _SETTLE_NS
  }
  if cache and settled != known:
    write_cache(cache, settled)
  of_unpacked = (found[name] for name in names)
  return [digest or next(of_unpacked) for digest in packed]


def _full_name(path: Path) -> str:
  return str(path) if storage.is_remote(path) else os.path.abspath(path)


def _is_entry(entry: object) -> bool:
  match entry:
    case [list(), str(digest)]:
      return bool(_DIGEST.fullmatch(digest))
  return False


def _stamp(name: str, listed: Callable[[Path], dict[str, str]]) -> list[Any]:
  """A file's version. It ends with the time of any change that could go unseen."""
  if storage.is_remote(name):
    return [listed(Path(name).parent).get(Path(name).name), 0]
  status = os.stat(name)
  return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _of_file(name: str) -> str:
  with storage.open_binary(Path(name)) as file:
    return packed_photos.digest_of_file(file)


_MOST_NAMED = 20  # Of more input files than this, a fingerprint has one hash for all.


@dataclasses.dataclass(frozen=True)
class Fingerprint:
  """Everything that decides the contents of a store."""

  settings: dict[str, Any]  # includes the hash of any weights
  inputs: dict[str, str]  # the hash of each input file, by name

  @property
  def key(self) -> str:
    return of_value([self.settings, list(self.inputs.items())])

  def changes_since(self, old: "Fingerprint") -> list[str]:
    """What differs, in words."""
    changes = [
      f"{name} was {old.settings.get(name)!r} and is {self.settings.get(name)!r}"
      for name in sorted(self.settings | old.settings)
      if old.settings.get(name) != self.settings.get(name)
    ]
    new, before = self.inputs, old.inputs
    groups = {
      "changed": [name for name in new if before.get(name, new[name]) != new[name]],
      "added": [name for name in new if name not in before],
      "removed": [name for name in before if name not in new],
    }
    return changes + [f"{how}: {some(names)}" for how, names in groups.items() if names]


def input_hashes(paths: list[Path], data_dir: Path) -> dict[str, str]:
  """The `inputs` of a fingerprint: the hashes of these files, by name."""
  if len(paths) > _MOST_NAMED:
    hashes = of_many(paths, data_dir)
    return {"the files": of_value([[path.name for path in paths], hashes])}
  inputs: dict[str, str] = {}
  for path, digest in zip(paths, of_files(paths, data_dir), strict=True):
    inputs[path.name] = inputs.get(path.name, "") + digest
  return inputs
