"""Gathers what the page shows, as JSON values."""

import base64
import io
import json
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from etils.epath import Path
from ml_collections import ConfigDict

from sgcap_jax import _boxes, _files, decoding
from sgcap_jax._data import photo_files, photos
from sgcap_jax._data.batching import Example
from sgcap_jax._errors import UserError
from sgcap_jax._pipeline import evaluate
from sgcap_jax._pipeline.assembly import Assembly
from sgcap_jax._pipeline.ensembles import Members
from sgcap_jax._pipeline.importing import Importer
from sgcap_jax._pipeline.vision import perception
from sgcap_jax._pipeline.workdir import Workdir
from sgcap_jax._training import logs
from sgcap_jax.metrics import _coco

_log = logging.getLogger(__name__)
_SIDE, _BATCH, _SAME_BOX = 640, 8, 0.7
# What an attention is over, by its name in the captioner.
_ITEMS = {
  "attend_regions": "regions",
  "attend_objects": "regions",
  "attend_nodes": "nodes",
  "attend_triples": "triples",
}
_CHOICES = {
  "attend_modalities": ["regions", "triples"],
  "attend_views": ["nodes", "triples"],
}


def gather(
  config: ConfigDict, workdir: Workdir, split: str, count: int
) -> dict[str, Any]:
  """The sample is evenly spaced in rank, from the best image to the worst."""
  members = Members(workdir)
  assembly, results = evaluate.evaluate(config, members, split, again=False)
  if not (names := [name for name in _coco.SCORES if name in results.scores]):
    raise UserError("None of evaluate.metrics could run, so images cannot be ranked.")
  examples = assembly.prepared.splits[split]
  scores = _files.read_json(results.folder / evaluate.PER_IMAGE)
  ranked_by = "CIDEr" if "CIDEr" in names else names[-1]
  order = np.argsort([-row[ranked_by] for row in scores], kind="stable")
  ranks = np.unique(np.linspace(0, len(order) - 1, count).round().astype(int))
  chosen = [examples[row] for row in order[ranks]]
  captions = [results.captions[example.image_id].split() for example in chosen]
  looks = _looks(assembly, members, split, order[ranks], captions)
  paths = _photo_paths(assembly, chosen)
  # Given boxes are in the frame that is stored, and computed ones in the upright one.
  turn = perception.reads_photos(assembly.config)
  images = [
    {
      "id": example.image_id,
      "file": example.file_name,
      "rank": int(rank) + 1,
      "scores": {name: scores[order[rank]][name] for name in names},
      "words": words,
      "references": example.captions,
      "photo": _embedded(paths.get(example.image_id), turn),
      **look,
    }
    for rank, example, words, look in zip(ranks, chosen, captions, looks, strict=True)
  ]
  return {
    "title": workdir.path.name,
    "model": config.model.target.rpartition(":")[2],
    "scores": results.scores,
    "metrics": names,
    "rankedBy": ranked_by,
    "log": [*map(json.loads, (workdir.path / logs.METRICS).read_bytes().splitlines())],
    "images": images,
  }


def _looks(
  assembly: Assembly,
  members: Members,
  split: str,
  rows: np.ndarray,
  captions: Sequence[Sequence[str]],
) -> list[dict[str, Any]]:
  """For each image, its regions, its graph, and the weights on them for each word."""
  captioning, params = members.load(assembly)
  data, found = assembly.batches(split), []
  tokens = np.zeros((len(rows), assembly.config.decode.max_length), np.int32)
  for own, words in zip(tokens, captions, strict=True):
    own[: len(words)] = assembly.lexicon.words.encode(words)

  @jax.jit
  def attend(params: Any, label_vectors: Any, batch: Any, tokens: Any) -> Any:
    inputs = captioning._inputs(label_vectors, batch)
    return decoding.attention_weights(captioning._decoder(params), *inputs, tokens)

  for start in range(0, len(rows), _BATCH):
    part = np.arange(start, min(start + _BATCH, len(rows)))
    batch = data.load(rows[filled := np.resize(part, _BATCH)])
    weights = attend(params, captioning.label_vectors, batch, tokens[filled])
    for place, position in enumerate(part.tolist()):
      image, on = jax.tree.map(lambda x, i=place: np.asarray(x[i]), (batch, weights))
      example = data.examples[rows[position]]
      found.append(look := _look(example, image, on, len(captions[position])))
      if look["regions"]:  # DETR's have its best guess at a label.
        record = assembly.prepared.stores["regions"][example.regions_row or 0]
        for region, label in zip(
          look["regions"], record.get("labels", ()), strict=False
        ):
          region["label"] = label
  return found


def _look(
  example: Example, batch: Any, weights: Mapping[str, np.ndarray], words: int
) -> dict[str, Any]:
  look: dict[str, Any] = dict(regions=[], objects=[], relations=[], choice=None)
  over = {_ITEMS[name]: x[:words] for name, x in weights.items() if name in _ITEMS}
  attention, graph = {}, example.graph
  if graph:
    look["objects"] = [
      {"label": label, "box": box}
      for label, box in zip(graph.labels, _rounded(graph.boxes), strict=True)
    ]
    look["relations"] = [
      [s, predicate, o]
      for (s, o), predicate in zip(graph.pairs.tolist(), graph.predicates, strict=True)
    ]
    mask = np.concatenate([batch.graph.object_mask, batch.graph.relation_mask])
    if "nodes" in over and over["nodes"].shape[1] == len(mask):
      attention["nodes"] = over["nodes"][:, mask]
    if "triples" in over and "triple_relations" in weights:
      by_relation = np.zeros((words, len(batch.graph.relation_mask)))
      by_relation[:, weights["triple_relations"]] = over["triples"]
      attention["triples"] = by_relation[:, batch.graph.relation_mask]
  regions = batch.regions
  if regions and "regions" in over and over["regions"].shape[1] == len(regions.mask):
    attention["regions"] = over["regions"][:, regions.mask]
    boxes = regions.boxes[regions.mask]
    # A region may be in the place of one of the graph's objects.
    same: list[int | None] = [None] * len(boxes)
    if graph and graph.labels:
      overlaps = np.asarray(_boxes.iou(boxes[:, None], graph.boxes))
      same = [int(x.argmax()) if x.max() > _SAME_BOX else None for x in overlaps]
    look["regions"] = [
      {"box": box, "object": i} for box, i in zip(_rounded(boxes), same, strict=True)
    ]
  for name in _CHOICES.keys() & weights.keys():
    look["choice"], attention["choice"] = _CHOICES[name], weights[name][:words]
  return look | {"attention": {name: _rounded(x) for name, x in attention.items()}}


def _rounded(array: np.ndarray) -> Any:
  return array.astype(float).round(4).tolist()


def _photo_paths(assembly: Assembly, examples: Sequence[Example]) -> dict[str, Path]:
  """A run on given features may have photographs too."""
  if assembly.prepared.photos or not (root := Importer(assembly.config).root):
    return assembly.prepared.photos
  images = {x.image_id: {"file_name": x.file_name, "split": ""} for x in examples}
  return photo_files.search(root, images)[0]


def _embedded(path: Path | None, turn: bool) -> dict[str, Any] | None:
  if path is None:
    return None
  try:
    image = photos.load(path, turn)
  except UserError as error:
    _log.warning("%s", error)
    return None
  image.thumbnail((_SIDE, _SIDE))
  image.save(file := io.BytesIO(), "JPEG", quality=88)
  url = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
  return {"url": url, "aspect": image.width / image.height}
