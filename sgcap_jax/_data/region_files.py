"""Finds the files of region features, and tells their formats apart."""

from collections.abc import Collection

from etils.epath import Path

from sgcap_jax import _files
from sgcap_jax._data.formats import bottom_up, cocobu, meshed_memory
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
