"""SGAE's graphs (Yang et al. 2019): a pickled `<id>.npy` each, without boxes."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from etils.epath import Path

from sgcap_jax._errors import UserError
from sgcap_jax._runtime import storage
from sgcap_jax.data._graphs.formats.graph_format import (
  GraphFiles,
  GraphFormat,
  Place,
  SizeOf,
)
from sgcap_jax.data._io import arrays, boxes, fields, limits, names
from sgcap_jax.data._io.issues import DataIssues
from sgcap_jax.data._records import AnnotatedImage, Annotations, Graph

# Each folder has its own numbering of the labels.
VOCABULARIES = {"coco_img_sg": "coco_pred_sg_rela.npy", "coco_pred_sg": "rela_dict.npy"}


def detect(place: Place) -> list[Path]:
  own = place.named(*VOCABULARIES)
  found = (Place(own[0]) if own else place).ending(".npy")
  found = [path for path in found if path.name not in VOCABULARIES.values()]
  return [] if found and not own and _holds_numbers(found[0]) else found


def read(files: GraphFiles, issues: DataIssues, size_of: SizeOf) -> Annotations:
  (vocabulary,) = files.beside.values()
  return Annotations(_images(vocabulary, files.graphs, issues))


def _holds_numbers(path: Path) -> bool:
  """Whether it holds plain numbers, as a file of features does."""
  with arrays.decoding(str(path), "an array"), storage.open_binary(path) as file:
    return not arrays.npy_header(file)[2].hasobject


def _complete(files: GraphFiles) -> GraphFiles:
  name = VOCABULARIES.get(files.graphs[0].parent.name, VOCABULARIES["coco_img_sg"])
  return files.with_beside([name], or_above=True)


def _images(
  vocabulary: Path, paths: Sequence[Path], issues: DataIssues
) -> Iterator[AnnotatedImage]:
  words = _read_words(vocabulary)
  for path in paths:
    graph = None
    with issues.record():
      graph = _parse_graph(arrays.load_dict(path), words, str(path))
    image_id = names.canonical_id(path.stem)
    yield AnnotatedImage.of_any_id(image_id, path.stem, graph, str(path))


def _read_words(path: Path) -> dict[Any, str]:
  content = arrays.load_dict(path)
  words = fields.get(content, fields.first_key(content, "i2w", "rela_dict"), str(path))
  if isinstance(words, list | np.ndarray):
    words = dict(
      enumerate(np.ravel(words).tolist() if isinstance(words, np.ndarray) else words)
    )
  if not isinstance(words, dict):
    raise UserError(f"{path} does not give a word for each number.")
  return {
    fields.identifier({"key": key}, "key", str(path)): fields.label(
      words, key, str(path)
    )
    for key in words
  }


def _parse_graph(content: dict[Any, Any], words: dict[Any, str], where: str) -> Graph:
  def array(key: str, width: int | None, what: str) -> np.ndarray:
    values = fields.get(content, key, where)
    found = arrays.numbers(values, (None, width), f"{where}: {key}")
    limits.check(len(found), what, where)
    return found

  def word(number: float) -> str:
    if (found := words.get(f"{number:g}")) is None:
      raise UserError(f"{where} has the label {number:g}, which its vocabulary lacks.")
    return found

  # A row is its own number, then candidates for its label, best first, then attributes.
  objects = array("obj_attr", None, "boxes")
  if len(objects) and objects.shape[1] < 2:
    raise UserError(f"{where}: obj_attr has no column of labels.")
  labels = [word(row[1]) for row in objects.tolist()]
  best = objects[:, 4:5].tolist()  # Of the three candidates; some files have none.
  attributes = [[words[key] for x in row if (key := f"{x:g}") in words] for row in best]
  found = array("rela_matrix", 3, "relations")
  pairs = arrays.indices(found[:, :2], 0, len(labels) - 1, f"{where}: rela_matrix")
  rows = zip(pairs.tolist(), found[:, 2].tolist(), strict=True)
  relations = [(s, word(predicate), o) for (s, o), predicate in rows]
  return Graph.certain(labels, boxes.whole(len(labels)), relations, attributes)


FORMAT = GraphFormat("SGAE", detect, read, _complete, has_boxes=False)
