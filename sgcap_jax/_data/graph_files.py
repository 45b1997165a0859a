"""Finds the files of scene graphs, and tells their formats apart."""

import contextlib
import dataclasses
from collections.abc import Iterable

from etils.epath import Path

from sgcap_jax import _files
from sgcap_jax._data.formats import (
  benchmark,
  msdn,
  sgae,
  streams,
  table,
  vg150,
  vrd,
)
from sgcap_jax._data.formats import visual_genome as genome
from sgcap_jax._errors import UserError, some

DRAWN = ("VG150", "Visual Genome", "VRD", "MSDN", "GQA")  # by people, with boxes
WITHOUT_BOXES = ("SGAE", "table")
BENCHMARK = "Scene-Graph-Benchmark"
_NEEDED = {  # beside the file that holds the graphs
  "Visual Genome": (genome.IMAGE_DATA,),
  BENCHMARK: (benchmark.INFO,),
  "VRD": vrd.FILES,
}
_OPTIONAL = {
  "MSDN": (msdn.CATEGORIES, genome.IMAGE_DATA),
  "GQA": (genome.IMAGE_DATA,),
  "VRD": vrd.SIZE_FILES,
}


@dataclasses.dataclass(frozen=True)
class GraphFiles:
  format: str
  graphs: list[Path]
  beside: dict[str, Path] = dataclasses.field(default_factory=dict)  # by name

  def paths(self) -> list[Path]:
    return list(dict.fromkeys([*self.beside.values(), *self.graphs]))

  def complete(self) -> "GraphFiles":
    """With the files that lie beside the graphs and explain them."""
    first, folder = self.graphs[0], self.graphs[0].parent
    needed, optional = _NEEDED.get(self.format, ()), _OPTIONAL.get(self.format, ())
    if self.format == "VG150":
      needed = vg150.VARIANTS["attri" in first.name][1:]
    elif self.format == "SGAE":
      usual = sgae.VOCABULARIES["coco_img_sg"]
      needed = (sgae.VOCABULARIES.get(folder.name, usual),)
    elif self.format == "Visual Genome" and "objects" not in _first_entry(first):
      optional = (genome.OBJECTS,)
    places = [folder, folder.parent] if self.format == "SGAE" else [folder]
    paths = (place / name for place in places[::-1] for name in (*needed, *optional))
    beside = {path.name: path for path in paths if path.is_file()}
    if missing := [name for name in needed if name not in beside]:
      raise UserError(f"{places[-1]} has {self.format} graphs but no {some(missing)}.")
    return dataclasses.replace(self, beside=beside)


def find(place: Path) -> GraphFiles:
  """The graphs in a file, or in a folder that holds one set of them."""
  if place.is_file():
    return _in_file(place).complete()
  found = in_folder(place)
  if len({files.format for files in found}) > 1:
    raise UserError(
      f"{place} has several sets of graphs: {some([x.graphs[0] for x in found])}. "
      "Name one with --config.graphs.files=FILE."
    )
  if not found:
    raise UserError(
      f"Found no scene graphs in {place}. Point graphs.files at their file or folder "
      "(docs/data.md lists the formats), or choose another graphs.source."
    )
  return found[0].complete()


def in_folder(root: Path) -> list[GraphFiles]:
  """Those under their usual names."""
  inside = _files.children(root) + _files.children(root / "json_dataset")
  paths = {path.name: path for path in inside if not path.name.startswith(".")}

  def named(*names: str) -> list[Path]:
    return [paths[name] for name in names if name in paths]

  def ending(end: str, files: Iterable[Path] = paths.values()) -> list[Path]:
    return [x for x in files if x.name.lower().endswith(end) and x.name[0] != "."]

  folder = next(iter(named(*sgae.VOCABULARIES)), root)
  pickled = ending(".npy", _files.children(folder))
  found = {
    "VG150": named(*(variant[0] for variant in vg150.VARIANTS))[:1],
    "Visual Genome": named(genome.GRAPHS, genome.RELATIONSHIPS)[:1],
    "VRD": named(vrd.FILES[0]),
    "MSDN": named("train.json", "test.json") if msdn.CATEGORIES in paths else [],
    "GQA": ending("scenegraphs.json"),
    BENCHMARK: named(benchmark.PREDICTIONS),
    "SGAE": [x for x in pickled if x.name not in sgae.VOCABULARIES.values()],
    "JSON Lines": [x for x in ending(".jsonl") if not table.has_columns(x)],
  }
  return [GraphFiles(name, files) for name, files in found.items() if files]


def _in_file(path: Path) -> GraphFiles:
  suffix = path.suffix.lower()
  if suffix in (".h5", ".hdf5"):
    return GraphFiles("VG150", [path])
  if suffix == ".npy":
    raise UserError(f"{path} is one of SGAE's files. Name the folder of its graphs.")
  if path.name in vrd.FILES[:2]:
    return GraphFiles("VRD", [path])
  if table.is_json_lines(path) and not table.has_columns(path):
    return GraphFiles("JSON Lines", [path])
  if suffix != ".json":
    return GraphFiles("table", [path])
  keys = _first_entry(path).keys()
  for kind, marks in {
    BENCHMARK: {"bbox", "rel_pairs"},
    "MSDN": {"path", "relationships"},
    "Visual Genome": {"relationships"},
    "GQA": {"objects", "width"},
  }.items():
    if keys >= marks:
      return GraphFiles(kind, [path])
  raise UserError(
    f"{path} is in none of the formats of graphs in docs/data.md: its first entry has "
    f"the keys {some(keys) or 'none'}."
  )


def _first_entry(path: Path) -> dict[str, object]:
  with contextlib.closing(streams.json_items(path)) as items:
    _, entry = next(items)
  return entry if isinstance(entry, dict) else {}
