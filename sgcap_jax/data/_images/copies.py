"""Finds the files that show one photograph, perhaps cropped, resized or saved again."""

import collections
import concurrent.futures
import hashlib
import logging
from collections.abc import Hashable, Mapping

import numpy as np
from etils.epath import Path
from PIL import Image

from sgcap_jax._errors import UserError
from sgcap_jax.data._images import near_copies, photos
from sgcap_jax.data._store import digests

_log = logging.getLogger(__name__)


def find(paths: Mapping[str, Path], data_dir: Path) -> list[list[str]]:
  """The sets of images that show one photograph, in order."""
  by_bytes = collections.defaultdict(list)
  for image_id, digest in zip(
    paths, digests.of_many(list(paths.values()), data_dir), strict=True
  ):
    by_bytes[digest].append(image_id)
  files = {digest: paths[ids[0]] for digest, ids in sorted(by_bytes.items())}
  key = ["near copies", list(files)]
  for first, *others in digests.remembered(data_dir, key, lambda: _near_copies(files)):
    by_bytes[first] += (i for digest in others for i in by_bytes.pop(digest))
  return sorted(sorted(ids) for ids in by_bytes.values() if len(ids) > 1)


def pixel_hashes(files: Mapping[str, Path], data_dir: Path) -> dict[str, str]:
  """Hashes of pixels, which a lossless copy keeps, by the hash of each file."""

  def of_pixels(path: Path) -> str:
    return digests.of_value(repr(_reduced_pixels(path)))

  def survey() -> dict[str, str]:
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
      return dict(zip(files, pool.map(of_pixels, files.values()), strict=True))

  return (
    digests.remembered(data_dir, ["pixels", sorted(files)], survey) if files else {}
  )


def _near_copies(files: Mapping[str, Path]) -> list[list[str]]:
  keys = list(files)

  def load(position: int) -> np.ndarray | None:
    try:
      return photos.Decoding(side=1).read(files[keys[position]], near_copies.shrink)
    except UserError:  # Reading its features will name it.
      return None

  _log.info("Looking for near copies among %d photographs.", len(keys))
  return [[keys[i] for i in members] for members in near_copies.find(len(keys), load)]


def _reduced_pixels(path: Path) -> Hashable:
  return photos.Decoding(side=1).read(path, _digest)


def _digest(image: Image.Image) -> Hashable:
  return image.size, hashlib.sha256(image.tobytes()).digest()
