"""Reads the graphs predicted by two other projects: Scene-Graph-Benchmark and SGAE."""

from collections.abc import Iterator, Sequence

import numpy as np
from etils.epath import Path

from sgcap_jax._errors import UserError
from sgcap_jax._runtime import storage
from sgcap_jax.data._graphs.formats.graph_format import GraphFiles, GraphFormat
from sgcap_jax.data._io import arrays, boxes, fields, limits, names, streams
from sgcap_jax.data._io.listing import Place
from sgcap_jax.data._records import AnnotatedImage, Graph, Json

_BENCHMARK_INFO = "custom_data_info.json"
_SHORT_SIDE, _LONGEST_SIDE = 600, 1000
# Maps each of SGAE's graph folders to its vocabulary file.
_SGAE_WORDS = {"coco_img_sg": "coco_pred_sg_rela.npy", "coco_pred_sg": "rela_dict.npy"}


class SceneGraphBenchmark(GraphFormat):
  """Reads Scene-Graph-Benchmark's predictions for custom images (Tang et al. 2020)."""

  name = "Scene-Graph-Benchmark"
  needed_files = (_BENCHMARK_INFO,)

  @staticmethod
  def detect(place: Place) -> list[Path]:
    return place.with_keys("bbox", "rel_pairs") or place.named("custom_prediction.json")

  def images(self) -> Iterator[AnnotatedImage]:
    path, info_file = self.files.graphs[0], self.files.beside[_BENCHMARK_INFO]
    info = storage.read_json(info_file)
    photos = fields.field(info, "idx_to_files", list, str(info_file))
    self._labels = {
      "bbox_labels": fields.labels_under(info, "ind_to_classes", str(info_file)),
      "rel_labels": fields.labels_under(info, "ind_to_predicates", str(info_file)),
    }
    for key, entry in streams.json_items(path, dict):
      where = f"{path}, image {key:.40}"
      name = graph = None
      with self.issues.record():
        number = fields.index({"the key": key}, "the key", len(photos), where)
        name = fields.name({"file": photos[number]}, "file", f"{info_file}, {number}")
        where += f" ({name})"
        if (size := self.size_of(name, where)) is None:
          continue
        graph = self._parse_graph(entry, _benchmark_size(*size), where)
      if name:
        stem, coco_id = names.stem(name), names.coco_id(name)
        yield AnnotatedImage(
          names.id_of_photo(name), stem, graph, coco_id, where=where, file_name=name
        )

  def _parse_graph(self, entry: Json, size: Sequence[float], where: str) -> Graph:
    def array(key: str, *shape: int | None) -> np.ndarray:
      limit = "boxes" if "bbox" in key else "relations"
      values = fields.listed(entry, key, limit, where)
      return arrays.numbers(values, shape, f"{where}: {key}")

    def look_up(key: str, count: int) -> list[str]:
      labels, at = self._labels[key], f"{where}: {key}"
      numbers = arrays.indices(array(key, count), 1, len(labels) - 1, at)
      return [labels[number] for number in numbers]

    pixels, pairs = array("bbox", None, 4), array("rel_pairs", None, 2)
    pairs = arrays.indices(pairs, 0, len(pixels) - 1, f"{where}: rel_pairs")
    scores = array("bbox_scores", len(pixels)).clip(0, 1)
    # `rel_scores` covers only the predicate, so both objects' scores are multiplied in.
    predicate_scores = array("rel_scores", len(pairs)).clip(0, 1)
    return Graph(
      labels=look_up("bbox_labels", len(pixels)),
      boxes=boxes.checked(pixels, size, where),
      object_scores=scores.astype(np.float32),
      pairs=pairs,
      predicates=look_up("rel_labels", len(pairs)),
      relation_scores=(predicate_scores * scores[pairs].prod(1)).astype(np.float32),
    )


def _benchmark_size(width: float, height: float) -> tuple[int, int]:
  """Returns the size to which Scene-Graph-Benchmark resizes an image by default."""
  short, long = sorted((width, height))
  side = min(_SHORT_SIDE, max(1, round(_LONGEST_SIDE * short / long)))
  other = int(side * long / short)
  return (side, other) if width < height else (other, side)


class Sgae(GraphFormat):
  """Reads SGAE's graphs (Yang et al. 2019): a pickled `<id>.npy` for each image."""

  name = "SGAE"
  has_boxes = False

  @staticmethod
  def detect(place: Place) -> list[Path]:
    folders = place.named(*_SGAE_WORDS)
    paths = (Place(folders[0]) if folders else place).ending(".npy")
    paths = [path for path in paths if path.name not in _SGAE_WORDS.values()]
    return [] if paths and not folders and _holds_features(paths[0]) else paths

  @classmethod
  def with_side_files(cls, files: GraphFiles) -> GraphFiles:
    name = _SGAE_WORDS.get(files.graphs[0].parent.name, _SGAE_WORDS["coco_img_sg"])
    return files.with_beside([name], (), or_above=True)

  def images(self) -> Iterator[AnnotatedImage]:
    words = _read_sgae_words(*self.files.beside.values())
    for path in self.files.graphs:
      image_id, where, graph = names.canonical_id(path.stem), str(path), None
      with self.issues.record():
        graph = _parse_sgae_graph(arrays.load_dict(path), words, where)
      yield AnnotatedImage.with_any_id(image_id, path.stem, graph, where)


def _holds_features(path: Path) -> bool:
  """Tells whether an .npy file holds a numeric array rather than a pickled graph."""
  with arrays.decoding(str(path), "an array"), storage.open_binary(path) as file:
    return not arrays.npy_header(file)[2].hasobject


def _read_sgae_words(path: Path) -> dict[str, str]:
  content, where = arrays.load_dict(path), str(path)
  words = fields.get(content, fields.first_key(content, "i2w", "rela_dict"), where)
  if isinstance(words, np.ndarray):
    words = words.ravel().tolist()
  if isinstance(words, list):
    words = dict(enumerate(words))
  if not isinstance(words, dict):
    raise UserError(f"{path} does not give a word for each number.")
  return {
    fields.identifier({"key": key}, "key", where): fields.label(words, key, where)
    for key in words
  }


def _parse_sgae_graph(content: Json, words: dict[str, str], where: str) -> Graph:
  def table(key: str, width: int | None, limit: str) -> np.ndarray:
    values = fields.get(content, key, where)
    rows = arrays.numbers(values, (None, width), f"{where}: {key}")
    limits.check(len(rows), limit, where)
    return rows

  def word(number: float) -> str:
    if f"{number:g}" not in words:
      raise UserError(f"{where} has the label {number:g}, which its vocabulary lacks.")
    return words[f"{number:g}"]

  # Each row holds an object's index, its top three labels and, in most files, its top
  # three attributes. Only the top label and the top attribute are used.
  objects = table("obj_attr", None, "boxes")
  if len(objects) and objects.shape[1] < 2:
    raise UserError(f"{where}: obj_attr has no column of labels.")
  labels = [word(row[1]) for row in objects.tolist()]
  best = objects[:, 4:5].tolist()
  attributes = [[word(x) for x in row if f"{x:g}" in words] for row in best]
  matrix = table("rela_matrix", 3, "relations")
  pairs = arrays.indices(matrix[:, :2], 0, len(labels) - 1, f"{where}: rela_matrix")
  rows = zip(pairs.tolist(), matrix[:, 2].tolist(), strict=True)
  relations = [(s, word(predicate), o) for (s, o), predicate in rows]
  return Graph.certain(labels, boxes.whole(len(labels)), relations, attributes)
