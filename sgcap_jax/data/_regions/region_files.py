"""Finds files of region features, matches them to images, and makes their records."""

import collections
from collections.abc import Collection

import numpy as np
from etils.epath import Path

from sgcap_jax._errors import UserError, some
from sgcap_jax.data._images import joining, sizes
from sgcap_jax.data._io import arrays, boxes
from sgcap_jax.data._io.issues import DataIssues
from sgcap_jax.data._records import Json, Record
from sgcap_jax.data._regions import region_formats
from sgcap_jax.data._regions.region_formats import RegionFiles

FORMATS: list[type[RegionFiles]] = [
  region_formats.BottomUpTsv,
  region_formats.NpzFolder,
  region_formats.MeshedMemoryHdf5,
  region_formats.NpyFolder,
]


def find(place: Path, captions: Collection[Path] = ()) -> RegionFiles:
  """Finds features in a file, a folder or its subfolders, ignoring `captions` files."""
  folder = region_formats.FeatureFolder(place, frozenset(captions))
  sets = [(*detected, kind) for kind in FORMATS for detected in kind.detect(folder)]
  if not sets:
    raise UserError(
      f"Found no region features in {place}. Set regions.files to one of these, "
      f"unpacked: {'; '.join(kind.description for kind in FORMATS)}."
    )
  least = min(nearness for nearness, _, _ in sets)
  nearest = [(paths, kind) for nearness, paths, kind in sets if nearness == least]
  if len(nearest) > 1:
    raise UserError(
      f"{place} has several sets of features: {some([x[0].name for x, _ in nearest])}. "
      "Name one with --config.regions.files."
    )
  paths, kind = nearest[0]
  return kind(paths)


def survey(
  files: RegionFiles,
  join: joining.Join,
  wanted: Collection[str],
  known_sizes: sizes.Sizes,
  issues: DataIssues,
  join_by: str = "auto",
) -> Record:
  """Finds the `wanted` images in the files, and checks their features' shapes.

  Returns:
    The `places` of the usable images by id, the largest `count` of regions that one
    has, and the features' `width`.
  """
  named = [(joining.keys_of_name(name), x) for name, x in files.places(issues)]
  places = join.match(named, "regions", join_by)
  source = some(files.paths(), 2)
  missing = [image_id for image_id in wanted if image_id not in places]
  if missing and not (issues.skips and places):
    examples = some([str(keys["id"]) for keys, _ in named], 3) or "none"
    raise issues.error(
      f"{len(missing):,} of {len(wanted):,} images have no features in {source}: "
      f"{some(missing)}. The images there are {examples}."
    )
  shapes = {}
  for image_id in wanted:
    with issues.record(image_id):
      if image_id not in places:
        raise UserError(f"Image {image_id} has no features in {source}.")
      place, *repeats = places[image_id]
      # A store lists its images before it starts, so those to skip must be found now.
      if repeats or issues.skips:
        first = record(files, place, image_id, known_sizes)
      for other in repeats:
        second = record(files, other, image_id, known_sizes)
        if not all(np.array_equal(first[key], second[key]) for key in first):
          raise UserError(
            f"{files.where(place)} and {files.where(other)} give image {image_id} "
            "different regions. Keep one, and do not mix fixed and adaptive files."
          )
        issues.note("repeats of an image's regions: left out", files.where(other))
      shapes[image_id] = files.shape(place)
  if not shapes:
    raise issues.error(f"No image has usable features in {source}.")
  usual = collections.Counter(d for _, d in shapes.values()).most_common(1)[0][0]
  for image_id, (_, width) in list(shapes.items()):
    if width != usual:
      where = files.where(places[image_id][0])
      why = f"{where} has features {width:,} wide, not {usual:,}. Is it cut short?"
      issues.refuse(why, image_id)
      del shapes[image_id]
  usable = {image_id: places[image_id][0] for image_id in shapes}
  return dict(places=usable, count=max(n for n, _ in shapes.values()), width=usual)


def record(
  files: RegionFiles, place: Json, image_id: str, known_sizes: sizes.Sizes
) -> dict[str, np.ndarray]:
  """Reads all of an image's regions: the files do not say which are the best."""
  features, pixels, size = files.load(place)
  where = f"{files.where(place)} (image {image_id})"
  most = np.finfo(np.float16).max
  if not (features.min() >= -most and features.max() <= most):
    raise UserError(f"{where} has a feature that is NaN, or beyond ±{most:,.0f}.")
  if pixels is None:
    fractions = boxes.whole(len(features))
  else:
    pixels = arrays.numbers(pixels, (len(features), 4), f"{where}: the array of boxes")
    size = size or sizes.of_image(known_sizes, image_id, where)
    fractions = boxes.checked(pixels, size, where)
  return {
    "features": features.astype(np.float16),
    "boxes": fractions,
    "whole": features.mean(axis=0, dtype=np.float32).astype(np.float16),
  }
