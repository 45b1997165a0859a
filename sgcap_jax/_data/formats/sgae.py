"""SGAE's graphs (Yang et al. 2019): a pickled `<id>.npy` each, without boxes."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from etils.epath import Path

from sgcap_jax._data import limits, names
from sgcap_jax._data.flaws import Flaws
from sgcap_jax._data.formats import arrays, boxes, fields, pickles
from sgcap_jax._data.records import AnnotatedImage, Graph
from sgcap_jax._errors import UserError

# Each folder has its own numbering of the labels.
VOCABULARIES = {"coco_img_sg": "coco_pred_sg_rela.npy", "coco_pred_sg": "rela_dict.npy"}


def read(
  vocabulary: Path, paths: Sequence[Path], flaws: Flaws
) -> Iterator[AnnotatedImage]:
  words = _read_words(vocabulary)
  for path in paths:
    graph = None
    with flaws.record():
      graph = _parse_graph(pickles.load_dict(path), words, str(path))
    image_id = names.canonical_id(path.stem)
    yield AnnotatedImage.of_any_id(image_id, path.stem, graph, str(path))


def _read_words(path: Path) -> dict[Any, str]:
  content = pickles.load_dict(path)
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
  found = array("rela_matrix", 3, "relations")
  pairs = arrays.indices(found[:, :2], 0, len(labels) - 1, f"{where}: rela_matrix")
  rows = zip(pairs.tolist(), found[:, 2].tolist(), strict=True)
  relations = [(s, word(predicate), o) for (s, o), predicate in rows]
  return Graph.certain(labels, boxes.whole(len(labels)), relations)
