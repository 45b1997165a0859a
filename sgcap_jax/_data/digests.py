"""Content hashes of input files, remembered while a file stays untouched."""

import concurrent.futures
import hashlib
import json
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
  settled = {}

  def digest(name: str) -> str:
    status = Path(name).stat()
    stamp = [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    is_settled = time.time_ns() - status.st_ctime_ns > _SETTLE_NS
    old_stamp, value = known.get(name, (None, ""))
    if old_stamp != stamp:
      with open(name, "rb") as file:
        value = hashlib.file_digest(file, "sha256").hexdigest()[:24]
    if is_settled:
      settled[name] = [stamp, value]
    return value

  with concurrent.futures.ThreadPoolExecutor(8) as pool:
    digests = list(pool.map(digest, names))
  if cache and settled != known:
    _files.write_json(cache, settled, indent=None)
  return digests
