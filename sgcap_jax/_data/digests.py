"""Content hashes of input files, remembered while a file stays untouched."""

import concurrent.futures
import hashlib
import json
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sgcap_jax import _files

# A file this young could change again within one tick of its file system's clock.
_SETTLE_NS = 3 * 10**9


def of_value(value: Any) -> str:
  return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]


def joined(paths: Sequence[Path], cache_dir: Path | None) -> str:
  return "".join(of_files(paths, cache_dir))


def of_files(paths: Sequence[Path], cache_dir: Path | None) -> list[str]:
  """Hashes files, reading only those that were written since the last call.

  The inode's change time is part of the test, so an edit that keeps size and
  modification time (`cp -p`, `rsync -t`) is still seen.
  """
  names = [str(path.absolute()) for path in paths]
  cache = cache_dir and cache_dir / "sgcap_digests" / f"{of_value(names)}.json"
  known = _files.read_json(cache) if cache and cache.exists() else {}
  began, stamps = time.time_ns(), {name: _stamp(name) for name in names}
  changed = [name for name in stamps if known.get(name, [None])[0] != stamps[name]]
  with concurrent.futures.ThreadPoolExecutor(8) as pool:
    fresh = dict(zip(changed, pool.map(_of_file, changed), strict=True))
  found = {name: fresh.get(name) or known[name][1] for name in stamps}
  settled = {
    name: [stamp, found[name]]
    for name, stamp in stamps.items()
    if began - stamp[-1] > _SETTLE_NS
  }
  if cache and settled != known:
    _files.write_json(cache, settled, indent=None)
  return [found[name] for name in names]


def _stamp(name: str) -> list[int]:
  status = os.stat(name)
  return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _of_file(name: str) -> str:
  with open(name, "rb") as file:
    return hashlib.file_digest(file, "sha256").hexdigest()[:24]
