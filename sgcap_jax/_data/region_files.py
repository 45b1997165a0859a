"""Tells the formats of region features apart, and turns any of them into records."""

import collections
from collections.abc import Collection
from typing import Any

import numpy as np
from etils.epath import Path

from sgcap_jax import _files
from sgcap_jax._data import joining, sizes
from sgcap_jax._data.flaws import Flaws
from sgcap_jax._data.formats import arrays, bottom_up, boxes, cocobu, meshed_memory
from sgcap_jax._data.formats.regions import RegionFiles
from sgcap_jax._errors import UserError, some

_FORMATS = (
  "Name bottom-up .tsv files or their folder, a cocobu_att folder, or M2's .hdf5 file, "
  "unpacked."
)


def find(place: Path, captions: Collection[Path] = ()) -> RegionFiles:
  """In a file, or a folder or those just below it. The `captions` are passed over."""
  if place.is_file():
    if place.suffix.lower() in meshed_memory.SUFFIXES:
      return meshed_memory.Detections(place)
    if bottom_up.NAME.fullmatch(place.name):
      return bottom_up.BottomUp([place])
    raise UserError(
      f"regions.files is {place}, which is in no known format. {_FORMATS}"
    )
  inside = [x for x in _files.children(place) if x.name[0] != "." and x not in captions]
  if any(path.suffix == ".npz" for path in inside):
    return cocobu.Folders(place)
  folders = [path for path in inside if path.name.endswith("_att") and path.is_dir()]
  hdf5 = [x for x in inside if x.suffix.lower() in meshed_memory.SUFFIXES]
  hdf5 = [path for path in hdf5 if not path.name.startswith("VG-SGG")]
  tsv = [path for path in inside if bottom_up.NAME.fullmatch(path.name)]
  if not (found := folders + hdf5 + tsv[:1]):
    # The releases unpack into trainval/, test2014/ and so on.
    below = (x for path in inside if not path.suffix for x in _files.children(path))
    tsv = [path for path in below if bottom_up.NAME.fullmatch(path.name)]
  if len(found) > 1:
    raise UserError(
      f"{place} has several sets of features: {some([x.name for x in found])}. Name "
      "one with --config.regions.files."
    )
  if not found and not tsv:
    raise UserError(f"Found no region features in {place}. {_FORMATS}")
  return bottom_up.BottomUp(tsv) if tsv else find(found[0])


def survey(
  files: RegionFiles,
  join: joining.Join,
  wanted: Collection[str],
  known_sizes: sizes.Sizes,
  flaws: Flaws,
  join_by: str = "auto",
) -> dict[str, Any]:
  """The `places` of the images that are usable, their most regions, and the width."""
  named = [(joining.any_way(name), place) for name, place in files.places(flaws)]
  found = join.match(named, "regions", join_by)
  if (missing := [i for i in wanted if i not in found]) and not (flaws.skips and found):
    examples = some([str(keys["id"]) for keys, _ in named], 3) or "none"
    raise flaws.error(
      f"{len(missing):,} of {len(wanted):,} images have no features in "
      f"{some(files.paths(), 2)}: {some(missing)}. The images there are {examples}."
    )
  shapes = {}
  for image_id in wanted:
    with flaws.record(image_id):
      if image_id not in found:
        raise UserError(
          f"Image {image_id} has no features in {some(files.paths(), 2)}."
        )
      place, *repeats = found[image_id]
      if repeats or flaws.skips:  # A store must know its images before it starts.
        first = record(files, place, image_id, known_sizes)
      for other in repeats:
        second = record(files, other, image_id, known_sizes)
        if not all(np.array_equal(first[key], second[key]) for key in first):
          raise UserError(
            f"{files.where(place)} and {files.where(other)} give image {image_id} "
            "different regions. Keep one, and do not mix fixed and adaptive files."
          )
        flaws.note("repeats of an image's regions: left out", files.where(other))
      shapes[image_id] = files.shape(place)
  if not shapes:
    raise flaws.error(f"No image has usable features in {some(files.paths(), 2)}.")
  width = collections.Counter(d for _, d in shapes.values()).most_common(1)[0][0]
  for image_id, (_, own) in list(shapes.items()):
    if own != width:
      where = files.where(found[image_id][0])
      why = f"{where} has features {own:,} wide, not {width:,}. Is it cut short?"
      flaws.refuse(why, image_id)
      del shapes[image_id]
  places = {image_id: found[image_id][0] for image_id in shapes}
  return dict(places=places, count=max(n for n, _ in shapes.values()), width=width)


def record(
  files: RegionFiles, place: Any, image_id: str, known_sizes: sizes.Sizes
) -> dict[str, np.ndarray]:
  """In the file's order, which is not by confidence, so all of them are kept."""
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
