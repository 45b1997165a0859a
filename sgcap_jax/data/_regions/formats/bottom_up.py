"""Bottom-up attention's TSV files (Anderson et al. 2018), and LXMERT's wider ones."""

import functools
import itertools
import re
from collections.abc import Iterator

import numpy as np
import pybase64
from etils.epath import Path

from sgcap_jax._errors import UserError
from sgcap_jax._runtime import storage
from sgcap_jax.data._io import arrays, fields, limits
from sgcap_jax.data._io.issues import DataIssues
from sgcap_jax.data._records import Json
from sgcap_jax.data._regions.formats.regions import (
  Found,
  Listing,
  Match,
  RegionFiles,
  RegionFormat,
  Regions,
)

_NAME = re.compile(r"[^.].*\.tsv(\.\d+)?", re.IGNORECASE)
_ROW = re.compile(rb"^[^\t\n]+\t\d+\t\d+\t(?:\d+\t)?[\w+/=']{12}", re.MULTILINE)
_COLUMNS = ("image_id", "width", "height", "num_boxes", "boxes", "features")
# By their number. A seventh column holds the classes' probabilities.
_LAYOUTS = {
  6: _COLUMNS,
  7: (*_COLUMNS, ""),
  10: ("image_id", "height", "width", "", "", "", "", *_COLUMNS[3:]),
}
_BROKEN = ("300104", "147295", "321486")  # in the release's adaptive test2014


def holds_features(path: Path) -> bool:
  """Whether a TSV file starts as these do: an id, two sizes, and then base64."""
  if not _NAME.fullmatch(path.name):
    return False
  with storage.open_binary(path) as file:
    return bool(_ROW.search(file.read(1000)))


class BottomUp(RegionFiles):
  """TSV files. A place is a file's number, and a row's offset, length, line, shape."""

  has_sizes = True

  def __init__(self, paths: list[Path]) -> None:
    self._paths = paths
    self._local = functools.cache(lambda number: storage.local(paths[number]))

  def paths(self) -> list[Path]:
    return self._paths

  def places(self, issues: DataIssues) -> Iterator[tuple[str, Json]]:
    for number in range(len(self._paths)):
      with self._local(number).open("rb", buffering=2**22) as file:
        for line in itertools.count(1):
          if not (row := file.readline(limits.most(limits.RECORD) + 1)):
            break
          place = [number, file.tell() - len(row), len(row), line]
          limits.check(len(row), limits.RECORD, self.where(place))
          name = _text(row[:1000].partition(b"\t")[0])
          if row.isspace() or name.lower() in ("image_id", "img_id"):
            continue
          if name in _BROKEN and not self._is_whole(place):
            issues.note("rows that the release has broken: left out", self.where(place))
            continue
          with issues.record():
            yield (
              name,
              [*place, *_shape(_cells(row, self.where(place)), self.where(place))],
            )

  def where(self, place: Json) -> str:
    return f"{self._paths[place[0]]}, line {place[3]}"

  def shape(self, place: Json) -> tuple[int, int]:
    return place[4], place[5]

  def load(self, place: Json) -> Regions:
    with self._local(place[0]).open("rb", buffering=0) as file:
      file.seek(place[1])
      cells = _cells(file.read(place[2]), where := self.where(place))
    count, _ = _shape(cells, where)
    with arrays.decoding(where, "a row of base64"):
      features, pixels = (
        np.frombuffer(pybase64.b64decode(cells[key], validate=True), "<f4")
        for key in ("features", "boxes")
      )
      sides = {side: float(_text(cells[side])) for side in ("width", "height")}
      found = features.reshape(count, -1), pixels.reshape(count, 4)
    return Regions(*found, fields.size(sides, where))

  def _is_whole(self, place: Json) -> bool:
    try:
      return bool(self.load(place))
    except UserError:
      return False


def detect(place: Listing) -> list[Found]:
  """Finds the TSV files. The releases unpack into trainval/, test2014/ and so on."""
  if paths := [x for x in place.files if _NAME.fullmatch(x.name)]:
    return [Found(Match.INSIDE, paths)]
  paths = [
    x for folder in place.below for x in folder.inside if _NAME.fullmatch(x.name)
  ]
  return [Found(Match.BELOW, paths)] if paths else []


def _text(cell: bytes) -> str:
  return cell.decode("utf-8-sig", "replace").strip(' \r\n"')


def _cells(row: bytes, where: str) -> dict[str, bytes]:
  row, tabs = row.rstrip(), [-1]  # `split` would look at one byte at a time.
  while len(tabs) <= max(_LAYOUTS) and (tab := row.find(b"\t", tabs[-1] + 1)) >= 0:
    tabs.append(tab)
  cells = [row[a + 1 : b] for a, b in itertools.pairwise([*tabs, len(row)])]
  if len(cells) not in _LAYOUTS:
    raise UserError(
      f"{where} is cut short, or is not a row of features: it has {len(cells)} "
      f"columns, not {', '.join(_COLUMNS)} with tabs between them."
    )
  named = dict(zip(_LAYOUTS[len(cells)], cells, strict=True))
  for key in ("boxes", "features"):  # Python 3 writes bytes as b'...'.
    named[key] = named[key].removeprefix(b"b'").strip(b" '\"")
  return named


def _shape(cells: dict[str, bytes], where: str) -> tuple[int, int]:
  def numbers(key: str) -> float:
    return (len(cells[key]) * 3 / 4 - cells[key][-2:].count(b"=")) / 4

  where += f" (image {_text(cells['image_id'][:100])})"
  count = fields.identifier(
    {"num_boxes": _text(cells["num_boxes"])}, "num_boxes", where
  )
  if not count.isdecimal() or not 0 < 4 * int(count) == numbers("boxes"):
    raise UserError(
      f"{where}: num_boxes is {count}, for {numbers('boxes') / 4:g} boxes."
    )
  if (width := numbers("features") / int(count)) % 1:
    raise UserError(f"{where} is cut short: its features do not fill {count} rows.")
  return arrays.check_regions((int(count), int(width)), np.dtype("f4"), where)


FORMAT = RegionFormat("bottom-up .tsv files or their folder", detect, BottomUp)
