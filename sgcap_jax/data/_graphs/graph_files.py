"""Detects the format of scene-graph files, and reads them with that format's reader."""

from collections.abc import Iterable, Iterator

from etils.epath import Path

from sgcap_jax._errors import UserError, some
from sgcap_jax.data._graphs.formats.genome_subsets import Gqa, Msdn, Vg150
from sgcap_jax.data._graphs.formats.graph_format import GraphFiles, GraphFormat, SizeOf
from sgcap_jax.data._graphs.formats.graph_lines import GraphLines, TriplesTable
from sgcap_jax.data._graphs.formats.predictions import SceneGraphBenchmark, Sgae
from sgcap_jax.data._graphs.formats.relation_datasets import CocoRelations, Vrd
from sgcap_jax.data._graphs.formats.visual_genome import VisualGenome
from sgcap_jax.data._io import fields, listing, streams
from sgcap_jax.data._io.issues import DataIssues
from sgcap_jax.data._records import AnnotatedImage, Annotations

# A file is read by the first format here that detects it.
_ORDER: list[type[GraphFormat]] = [
  *(Vg150, VisualGenome, Vrd, Msdn, Gqa, CocoRelations),
  *(SceneGraphBenchmark, Sgae, GraphLines, TriplesTable),
]
FORMATS = {kind.name: kind for kind in _ORDER}
WITHOUT_BOXES = tuple(kind.name for kind in _ORDER if not kind.has_boxes)
BENCHMARK = SceneGraphBenchmark.name


def find(path: Path, with_attributes: bool = False) -> GraphFiles:
  """Detects the format and files of the graphs at `path`, which is a file or folder."""
  place = listing.Place(path)
  if place.suffix == ".npy":
    raise UserError(f"{path} is one of SGAE's files. Name the folder of its graphs.")
  detected = (GraphFiles(x.name, paths) for x in _ORDER if (paths := x.detect(place)))
  if (first := next(detected, None)) is None:
    keys = streams.first_keys(path) if place.suffix == ".json" else []
    problem = (
      f"{path} is in none of the formats of graphs in docs/features.md"
      + (f": its first entry has the keys {some(keys)}." if keys else ".")
      if place.is_file
      else f"Found no scene graphs in {path}. Point graphs.files at their file or "
      "folder (docs/features.md lists the formats), or choose another graphs.source."
    )
    raise UserError(f"{problem} {fields.OTHER_GRAPHS}")
  if not place.is_file and (others := list(detected)):
    raise UserError(
      f"{path} has several sets of graphs: "
      f"{some([x.graphs[0] for x in (first, *others)])}. Name one with "
      "--config.graphs.files=FILE."
    )
  kind = FORMATS[first.format]
  files = kind.with_side_files(first)
  if with_attributes and kind.attributes_file:
    return files.with_beside((), [kind.attributes_file])
  return files


def read(
  files: GraphFiles, issues: DataIssues, size_of: SizeOf = lambda *_: None
) -> Annotations:
  """Reads the graphs in these files, lazily where their format allows."""
  reader = FORMATS[files.format](files, issues, size_of)
  images = _refuse_repeats(reader.images(), issues)
  return Annotations(images, reader.classes or None, reader.predicates or None)


def _refuse_repeats(
  images: Iterable[AnnotatedImage], issues: DataIssues
) -> Iterator[AnnotatedImage]:
  seen = set()
  for image in images:
    if image.image_id in seen:
      issues.refuse(f"{image.where} is a second graph of that image. Keep one.")
    else:
      seen.add(image.image_id)
      yield image
