"""Downloads COCO 2014 and Karpathy's splits, through pooch."""

import contextlib
import fcntl
import logging
import os
import pathlib
import shutil
import sys
import zipfile
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import pooch
import tensorflow_datasets as tfds
from etils.epath import Path

from sgcap_jax._errors import UserError
from sgcap_jax._runtime import storage
from sgcap_jax.data._datasets import tfds_coco

_log = logging.getLogger(__name__)

# Karpathy's splits download first, as their URL is the likeliest to fail. Each archive
# is deleted once unpacked, so taking train2014 before the smaller val2014 keeps the
# peak disk use lowest.
_ARCHIVES = {
  "dataset_coco.json": "caption_datasets.zip",
  "train2014": "train2014.zip",
  "val2014": "val2014.zip",
}
_SCRATCH, _LOCK = ".download", ".download.lock"
_RETRIES, _SILENT_SECONDS = 3, 60
_CHUNK = 2**20


class _Part(NamedTuple):
  """One archive to download."""

  name: str  # the file or folder to extract from the archive
  archive: str  # the archive's file name
  url: str
  size: int
  sha256: str


def coco(data_dir: Path, root: Path | None) -> Path:
  """Returns a folder with train2014/, val2014/ and dataset_coco.json.

  Missing parts are downloaded, unless `root` holds TFDS's `coco_captions`.
  """
  if root and tfds_coco.find(root):
    return root
  target = root or data_dir / "downloads" / "sgcap_coco"
  if storage.is_remote(target):
    raise UserError(
      f"data.download cannot unpack into {target}. Set data.root to a local folder; "
      "or, once COCO is in a bucket, set data.root to it and turn data.download off."
    )
  folder = pathlib.Path(target)
  try:
    is_whole = all(_is_unpacked(folder, name) for name in _ARCHIVES)
    if is_whole and not (folder / _SCRATCH).exists():
      return target  # Take no lock, since the folder may be read-only.
    with _locked(folder):
      missing = [part for part in _parts() if not _is_unpacked(folder, part.name)]
      _prepare(folder, missing)
      for part in missing:
        _unpack(_fetch(folder, part), folder, part.name)
      shutil.rmtree(folder / _SCRATCH, ignore_errors=True)
  except OSError as error:
    raise UserError(
      f"data.download: cannot write to {folder}: {error}. Make room there, or set "
      "data.root to another folder."
    ) from error
  return target


def _parts() -> list[_Part]:
  """Lists COCO's archives, with the URLs, sizes and checksums that TFDS publishes."""
  table = tfds.core.tfds_path("url_checksums/coco_captions.txt").read_text()
  rows = (line.split() for line in table.splitlines() if line.strip())
  known = {archive: (url, int(size), sha256) for url, size, sha256, archive in rows}
  return [_Part(name, archive, *known[archive]) for name, archive in _ARCHIVES.items()]


def _is_unpacked(folder: pathlib.Path, name: str) -> bool:
  """Tells whether `name` exists in `folder`, or in its images/ or annotations/."""
  return any(_has_content(folder / x / name) for x in ("", "images", "annotations"))


def _has_content(path: pathlib.Path) -> bool:
  return any(path.iterdir()) if path.is_dir() else path.exists()


@contextlib.contextmanager
def _locked(folder: pathlib.Path) -> Iterator[None]:
  """Locks `folder` against other downloads. The lock is freed if the process dies."""
  folder.mkdir(parents=True, exist_ok=True)
  with (folder / _LOCK).open("a") as lock:
    try:
      fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
      _log.info("Waiting for another job that is downloading COCO into %s.", folder)
      fcntl.flock(lock, fcntl.LOCK_EX)
    yield


def _prepare(folder: pathlib.Path, parts: list[_Part]) -> None:
  """Deletes partial downloads, logs what will be fetched, and checks disk space."""
  for leftover in list(folder.glob(f"{_SCRATCH}/*/*")):
    if leftover.is_dir():
      shutil.rmtree(leftover)
    elif leftover.suffix != ".zip":  # Only a completed download ends in .zip.
      leftover.unlink()
  to_fetch, unpacked, peak = [], 0, 0
  for part in parts:
    if (path := folder / part.name).is_symlink():
      raise UserError(f"data.download: the link {path} leads to no data. Remove it.")
    has_archive = (folder / part.archive).exists() or any(
      folder.glob(f"{_SCRATCH}/{part.name}/*.zip")
    )
    if not has_archive:
      to_fetch.append(part)
    unpacked += part.size  # JPEGs barely compress, so they unpack to about this size.
    peak = max(peak, unpacked + (0 if has_archive else part.size))
  if to_fetch:
    total = _gb_or_mb(sum(part.size for part in to_fetch))
    listed = "".join(f"\n  {part.url} ({_gb_or_mb(part.size)})" for part in to_fetch)
    _log.info("Downloading %s into %s:%s", total, folder, listed)
  if (free := shutil.disk_usage(folder).free) < peak:
    raise UserError(
      f"data.download needs {_gb_or_mb(peak)} in {folder} to unpack COCO, and "
      f"{_gb_or_mb(free)} is free. Make room there, or set data.root to another folder."
    )


def _gb_or_mb(count: int) -> str:
  return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"


def _fetch(folder: pathlib.Path, part: _Part) -> pathlib.Path:
  """Returns the path of a checksum-verified archive, downloading it if necessary."""
  manual, scratch = folder / part.archive, folder / _SCRATCH / part.name
  if manual.exists():
    if pooch.file_hash(str(manual)) != part.sha256:
      raise _wrong_checksum(manual, part, "Remove it")
    return manual
  # Version 0.1.0 saved archives under other names. Renaming one avoids a new download.
  for kept in list(scratch.glob("*.zip")):
    kept.rename(scratch / part.archive)
  fetcher = pooch.create(
    scratch,
    base_url="",
    registry={part.archive: f"sha256:{part.sha256}"},
    urls={part.archive: part.url},
    retry_if_failed=_RETRIES,
  )
  downloader = pooch.HTTPDownloader(
    progressbar=sys.stderr.isatty(), chunk_size=_CHUNK, timeout=_SILENT_SECONDS
  )
  try:
    return pathlib.Path(fetcher.fetch(part.archive, downloader=downloader))
  except OSError as error:
    raise UserError(
      f"data.download: cannot fetch {part.url}: {str(error).rstrip('.')}. Run the same "
      f"command again, or download the file yourself as {manual}."
    ) from error
  except ValueError as error:
    raise _wrong_checksum(part.url, part, "Check any proxy") from error


def _wrong_checksum(source: object, part: _Part, remedy: str) -> UserError:
  return UserError(
    f"data.download: {source} has the wrong checksum; it should be {part.size:,} bytes "
    f"with SHA-256 {part.sha256}. {remedy} and run the same command again."
  )


def _unpack(archive: pathlib.Path, folder: pathlib.Path, name: str) -> None:
  """Extracts the file or folder `name` from `archive` into `folder`, atomically."""
  _log.info("Unpacking %s.", folder / name)
  scratch = (folder / _SCRATCH / name).absolute()
  unzip = pooch.Unzip(members=[name], extract_dir=str(scratch / "unpacked"))
  try:
    unzip(str(archive), "download", None)
  except (zipfile.BadZipFile, zlib.error, EOFError) as error:
    shutil.rmtree(scratch)
    raise UserError(
      f"data.download: {archive} was damaged after it was checked: {error}. Run the "
      "same command again."
    ) from error
  os.sync()  # Flush before renaming, or a power cut could leave empty files.
  if not _has_content(folder / name):
    (scratch / "unpacked" / name).rename(folder / name)
  shutil.rmtree(scratch)
