"""Gathers what the report shows, with the attention for each word, as JSON values."""

import base64
import io
import logging
from collections.abc import Mapping, Sequence

import jax
import numpy as np
from etils.epath import Path

from sgcap_jax import _boxes, decoding, metrics
from sgcap_jax._errors import UserError
from sgcap_jax._pipeline.captioning.assembly import Assembly
from sgcap_jax._pipeline.captioning.evaluate import Evaluation, Results
from sgcap_jax._pipeline.prepare.importing import Importer
from sgcap_jax._pipeline.runs.workdir import STAGES, Workdir
from sgcap_jax._pytrees import Params, PyTree
from sgcap_jax._runtime import history
from sgcap_jax._runtime.checkpoints import Checkpoints
from sgcap_jax.data._batches.batching import StoredExample
from sgcap_jax.data._images import photo_files, photos
from sgcap_jax.data._records import Record
from sgcap_jax.structs import Batch

_log = logging.getLogger(__name__)
_BATCH, _SIDE = 8, 640
_SAME_BOX = 0.7  # A region and an object with this IoU are shown as one.
# These map an attention's name in a captioner to what it attends over.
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


def _attention(
  evaluation: Evaluation,
  split: str,
  rows: np.ndarray,
  captions: Sequence[Sequence[str]],
) -> list[Record]:
  """Returns each image's regions and graph, with each word's weights on them."""
  assembly, model = evaluation.assembly, evaluation.model
  captioning, params = model.captioning(), model.params()
  data, images = assembly.batches(split), []
  tokens = np.zeros((len(rows), assembly.settings.decode.max_length), np.int32)
  for row, words in zip(tokens, captions, strict=True):
    row[: len(words)] = assembly.lexicon.words.encode(words)

  @jax.jit
  def attend(
    params: Params, constants: PyTree, batch: Batch, tokens: jax.Array
  ) -> PyTree:
    bound = captioning.with_constants(constants)
    return decoding.attention_weights(
      bound.decoder(params), *bound.inputs(batch), tokens
    )

  for start in range(0, len(rows), _BATCH):
    part = np.arange(start, min(start + _BATCH, len(rows)))
    batch = data.load(rows[filled := np.resize(part, _BATCH)])
    weights = attend(params, captioning.constants, batch, tokens[filled])
    for place, position in enumerate(part.tolist()):
      image, on = jax.tree.map(lambda x, i=place: np.asarray(x[i]), (batch, weights))
      example = data.examples[rows[position]]
      seen = _image_attention(example, image, on, len(captions[position]))
      images.append(seen)
      if seen["regions"]:  # DETR's regions have labels too.
        record = assembly.prepared.stores["regions"][example.regions_row or 0]
        for region, label in zip(
          seen["regions"], record.get("labels", ()), strict=False
        ):
          region["label"] = label
  return images


def _image_attention(
  example: StoredExample, batch: PyTree, weights: Mapping[str, np.ndarray], words: int
) -> Record:
  seen: Record = dict(regions=[], objects=[], relations=[], choice=None)
  over = {_ITEMS[name]: x[:words] for name, x in weights.items() if name in _ITEMS}
  attention, graph = {}, example.graph
  if graph:
    has_boxes = (graph.boxes != (0, 0, 1, 1)).any()
    parts = zip(graph.labels, graph.attributes, _rounded(graph.boxes), strict=True)
    seen["objects"] = [
      {
        "label": label,
        "attributes": list(attributes),
        "box": box if has_boxes else None,
      }
      for label, attributes, box in parts
    ]
    seen["relations"] = [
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
    if graph and has_boxes:
      overlaps = np.asarray(_boxes.iou(boxes[:, None], graph.boxes))
      same = [int(x.argmax()) if x.max() > _SAME_BOX else None for x in overlaps]
    seen["regions"] = [
      {"box": box, "object": i} for box, i in zip(_rounded(boxes), same, strict=True)
    ]
  for name in _CHOICES.keys() & weights.keys():
    seen["choice"], attention["choice"] = _CHOICES[name], weights[name][:words]
  return seen | {"attention": {name: _rounded(x) for name, x in attention.items()}}


def _rounded(array: np.ndarray) -> list[list[float]]:
  return array.astype(float).round(4).tolist()


def gather(evaluation: Evaluation, results: Results, count: int) -> Record:
  """Gathers the page's content, for images spread evenly from best to worst."""
  assembly, workdir = evaluation.assembly, evaluation.model.folder
  split, sources = results.scores["split"], assembly.sources
  if not results.captions:
    raise UserError(f"The weights have been trained on every {split} image.")
  if not (names := [name for name in metrics.SCORES if name in results.scores]):
    raise UserError("None of evaluate.metrics could run, so images cannot be ranked.")
  examples = assembly.prepared.splits[split]
  scores = results.per_image
  ranked_by = "CIDEr" if "CIDEr" in names else names[-1]
  order = np.argsort([-row[ranked_by] for row in scores], kind="stable")
  ranks = np.unique(np.linspace(0, len(order) - 1, count).round().astype(int))
  chosen = [examples[row] for row in order[ranks]]
  captions = [
    assembly.tokenizer.split(results.captions[example.image_id]) for example in chosen
  ]
  captions = [words[: assembly.settings.decode.max_length] for words in captions]
  seen = _attention(evaluation, split, order[ranks], captions)
  paths = _photo_paths(assembly, chosen)
  # Given boxes are in the frame that is stored, and computed ones in the upright one.
  turn = sources.reads_photos
  decoding = photos.Decoding(_SIDE, sources.data.pixel_rules, turn)
  images = [
    {
      "id": example.image_id,
      "file": example.file_name,
      "rank": int(rank) + 1,
      "scores": {name: scores[order[rank]][name] for name in names},
      "words": words,
      "references": example.captions,
      "photo": _embedded(paths.get(example.image_id), decoding),
      **look,
    }
    for rank, example, words, look in zip(ranks, chosen, captions, seen, strict=True)
  ]
  return {
    "title": workdir.path.name,
    "model": assembly.settings.model["target"].rpartition(":")[2],
    "scores": results.scores,
    "metrics": names,
    "rankedBy": ranked_by,
    "log": history.read(workdir.path),
    "firstStageStep": _first_stage_step(workdir),
    "images": images,
  }


def _first_stage_step(workdir: Workdir) -> int:
  """Returns the cross-entropy step that self-critical training started from."""
  best = Checkpoints(workdir.checkpoints(STAGES[0])).best()
  return best[1] if best else 0


def _photo_paths(
  assembly: Assembly, examples: Sequence[StoredExample]
) -> dict[str, Path]:
  """Finds the images' photographs, even if the run itself read none."""
  if assembly.prepared.photos or not (root := Importer(assembly.sources).root):
    return assembly.prepared.photos
  images = {x.image_id: {"file_name": x.file_name, "split": ""} for x in examples}
  return photo_files.search(root, images)[0]


def _embedded(path: Path | None, decoding: photos.Decoding) -> Record | None:
  if path is None:
    return None
  try:
    image = decoding.load(path).image
  except UserError as error:
    _log.warning("%s", error)
    return None
  image.thumbnail((_SIDE, _SIDE))
  image.save(file := io.BytesIO(), "JPEG", quality=88)
  url = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
  return {"url": url, "aspect": image.width / image.height}
