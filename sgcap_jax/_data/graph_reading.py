"""Reads the scene graphs that `graph_files` has found, in whichever format."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator

from etils.epath import Path

from sgcap_jax._data import photo_folders
from sgcap_jax._data.flaws import Flaws
from sgcap_jax._data.formats import (
  benchmark,
  gqa,
  graph_lines,
  msdn,
  sgae,
  table,
  triples,
  vg150,
  vrd,
)
from sgcap_jax._data.formats import visual_genome as genome
from sgcap_jax._data.graph_files import BENCHMARK, GraphFiles
from sgcap_jax._data.records import AnnotatedImage, Annotations
from sgcap_jax._errors import UserError


def own_photos(root: Path) -> dict[str, Path]:
  return photo_folders.by_stem(
    root / x for x in (*genome.PHOTO_FOLDERS, *vrd.PHOTO_FOLDERS)
  )


def read(
  files: GraphFiles, flaws: Flaws, size_of: benchmark.SizeOf = lambda *_: None
) -> Annotations:
  """Where the format allows, the images are read as they are asked for."""
  found = _read(files, flaws, size_of)
  return dataclasses.replace(found, images=_distinct(found.images, flaws))


def _read(files: GraphFiles, flaws: Flaws, size_of: benchmark.SizeOf) -> Annotations:
  first, beside, kind = files.graphs[0], files.beside, files.format
  if kind == "VG150":
    dictionaries, image_data = beside.values()
    return vg150.read(first, dictionaries, image_data, flaws)
  if kind == "VRD":
    is_nested = first.parent.name == "json_dataset"
    return vrd.read(first.parent, own_photos(first.parents[is_nested]), flaws)
  if kind == "Visual Genome":
    others = beside[genome.IMAGE_DATA], beside.get(genome.OBJECTS)
    return Annotations(genome.read(first, *others, flaws))
  if kind == BENCHMARK:
    return Annotations(benchmark.read(first, beside[benchmark.INFO], size_of, flaws))
  if kind == "SGAE":
    (vocabulary,) = beside.values()
    return Annotations(sgae.read(vocabulary, files.graphs, flaws))
  if kind == "table":
    return Annotations(_of_table(first, flaws))
  chained = itertools.chain.from_iterable
  if kind == "JSON Lines":
    return Annotations(chained(graph_lines.read(x, flaws) for x in files.graphs))
  images = genome.read_image_data(x) if (x := beside.get(genome.IMAGE_DATA)) else {}
  if kind == "GQA":
    return Annotations(chained(gqa.read(x, images, flaws) for x in files.graphs))
  labels = msdn.read_categories(x) if (x := beside.get(msdn.CATEGORIES)) else None
  found = chained(msdn.read(x, labels, images, flaws) for x in files.graphs)
  return Annotations(found, *labels or ())


def _of_table(path: Path, flaws: Flaws) -> Iterator[AnnotatedImage]:
  # Its flaws are reported with its captions.
  images = table.read(path, Flaws(flaws.skips))
  if not any(image.triples for image in images):
    raise UserError(f"{path} has no triples. Add that column, or name graphs.files.")
  for image in images:
    graph = triples.as_graph(image.triples)
    yield AnnotatedImage.of_any_id(image.image_id, image.file_name, graph, image.where)


def _distinct(
  images: Iterable[AnnotatedImage], flaws: Flaws
) -> Iterator[AnnotatedImage]:
  seen = set()
  for image in images:
    if image.image_id in seen:
      flaws.refuse(f"{image.where} is a second graph of that image. Keep one.")
    else:
      seen.add(image.image_id)
      yield image
