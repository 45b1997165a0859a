"""Finds the Parquet files or tars that together make one data set."""

import collections
import logging
import re

from etils.epath import Path

from sgcap_jax._errors import UserError, some
from sgcap_jax.data._captions.formats import packed
from sgcap_jax.data._captions.formats.columns import CaptionSource
from sgcap_jax.data._io import containers, listing, names

_log = logging.getLogger(__name__)
_COUNT = re.compile(r"(\d+)-of-(\d+)")  # as in train-00000-of-00002
_HASH = re.compile(r"\b[0-9a-f]{8,}(?:-[0-9a-f]{4,})*\b")  # or a UUID


def is_shard(path: Path) -> bool:
  return containers.is_parquet(path) or containers.is_tar(path)


def with_photos(files: listing.Listing) -> list[Path]:
  """Returns the shards that hold photographs and their captions, if there are any."""
  sets = _sets(files).values()
  return _only_set(files, [x for x in sets if packed.has_photos(CaptionSource(x[0]))])


def tables(files: listing.Listing) -> list[Path]:
  """Returns the Parquet files that may be a table of captions, if there are any."""
  sets = (x for x in _sets(files).values() if containers.is_parquet(x[0]))
  return _only_set(files, [x for x in sets if not listing.is_output(x[0])])


def _only_set(files: listing.Listing, rivals: list[list[Path]]) -> list[Path]:
  held_out = [x for x in rivals if {*map(files.split_of, x)} <= {"val", "test"}]
  others = [shards for shards in rivals if shards not in held_out]
  if held_out and len(others) == 1 and "test" in map(files.split_of, others[0]):
    # They are further splits, as `qual_test` is beside `train` and `test`.
    _log.info("These further splits are not read: %s.", some([x[0] for x in held_out]))
    rivals = others
  if len(rivals) > 1:
    raise UserError(
      f"The captions in {files.root} could be in any of "
      f"{some([x[0] for x in rivals])}, each with the shards that are named like it. "
      "Name one with --config.data.captions=FILE."
    )
  return _whole(rivals[0]) if rivals else []


def containing(files: listing.Listing, path: Path) -> list[Path]:
  """Returns `path`, and the shards whose names differ only in number and split."""
  alike = next((x for x in _sets(files).values() if path in x), [])
  if files.split_of(path) not in (None, "train"):  # A held-out file brings no others.
    alike = [x for x in alike if files.split_of(x) == files.split_of(path)]
  return [path, *(other for other in alike if other != path)]


def _sets(files: listing.Listing) -> dict[tuple[str, ...], list[Path]]:
  sets = collections.defaultdict(list)
  for name in files.walk(files.root, listing.DEEPEST):
    if name.lower().endswith((*containers.PARQUET_SUFFIXES, *containers.TAR_SUFFIXES)):
      parts = (
        names.parse_split_name(x).rest
        for x in _HASH.sub("", _COUNT.sub("", name)).split("/")
      )
      words = (word for part in parts for word in part if not word.isdecimal())
      sets[tuple(words)].append(files.root / name)
  return sets


def _whole(shards: list[Path]) -> list[Path]:
  """Returns `shards`, and warns if their names show that others are missing."""
  present: collections.Counter[tuple[Path, str, int]] = collections.Counter()
  for path in shards:
    if match := _COUNT.search(path.name):
      present[path.parent, path.name[: match.start()], int(match[2])] += 1
  for (folder, start, total), count in present.items():
    if count < total:
      _log.warning("%s has only %d of the %d shards %s*.", folder, count, total, start)
  return shards
